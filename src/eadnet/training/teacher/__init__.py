"""Learning from a pretrained teacher.

`backbone` extracts DINOv2 features, and `head` is fitted on those of the labeled images. `frames`
selects unlabeled frames, `pipeline` labels them, and `cache` stores the results in the run.
`stage` has the functions that a run calls.
"""
