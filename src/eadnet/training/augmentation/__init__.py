"""Data augmentation, in two stages.

`sampling` draws every random parameter of a batch as plain data, and `rendering` applies those
parameters to the samples, through `geometric` and `photometric`. On a CPU, `fused` replaces most of
`geometric` with one kernel. To add an augmentation:

1. Add its setting to `config.Recipe`, and its key to `run_format`, with "off" for older runs.
2. Add its parameters to `sampling.AugmentationParams`. Draw nothing while it is off, so that the
   batches of a stored run do not change.
3. Apply it in `rendering`, and also in `eadnet.training.cuda`, whose `rendering` and
   `degradation` kernels apply the same parameters to a whole batch on a GPU.
"""
