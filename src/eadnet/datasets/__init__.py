"""Labeled images, read as their labeling tool exported them. `pipeline` shows the steps."""

from eadnet.datasets.dataset import IGNORE, DataOptions, Dataset, Sample, Statistics
from eadnet.datasets.pipeline import HELD_OUT, Check, check_dataset, open_dataset
from eadnet.datasets.problems import Problem

__all__ = [
    "HELD_OUT",
    "IGNORE",
    "Check",
    "DataOptions",
    "Dataset",
    "Problem",
    "Sample",
    "Statistics",
    "check_dataset",
    "open_dataset",
]
