"""Training. `trainer` has the public functions, and `loop.Trainer` runs the steps.

`preparation` opens the data and builds the initial model, and `teacher` adds a teacher's labels and
features. In each step, `augmentation.sampling` draws the random parameters of a batch, and a back
end renders that batch, computes the `loss` and applies the `optimizer`. `loop.create_backend`
selects among the CPU kernels in `fused`, the Triton kernels in `cuda`, and `pytorch_model`.
"""
