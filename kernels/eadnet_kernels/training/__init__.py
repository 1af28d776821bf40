"""Training kernels: the forward and backward passes of a training step, in float32.

A kernel sees one image and computes one chunk of its rows. native/training calls it for each chunk.
"""
