"""Training on the CPU: a network's forward and backward passes as a recorded list of kernel calls.

`network` records each layer (`block`, `layers`, `norm`) on a `tape`, and `runner` executes the
recorded calls. `grad_NAME` is the gradient of the loss with respect to NAME.
"""
