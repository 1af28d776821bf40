"""The Triton kernels of the GPU engine.

Activations are float16 and accumulators are float32. An activation buffer has the shape
(batch, height, CHANNELS // GROUP, width, GROUP). A layer's output has one group, so it is NHWC.
A block's internal buffers have one group per branch, so that each branch reads contiguous memory.
The logits have one group per class.

A program computes TILE consecutive pixels of one row. Its epilogue can also apply a projection:
the 1x1 conv of the next layer, which is either a block's four reductions or a plain Pointwise.

These modules turn the formatter off, since it would put each kernel parameter on its own line.
"""
