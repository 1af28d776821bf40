"""The confusion matrix, and the scores that are computed from it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eadnet.datasets.dataset import Labels
from eadnet.media.run_length import run_length_encode

ConfusionMatrix = NDArray[np.int64]
"""Pixel counts, (classes, classes). Rows are true classes, and columns are predicted classes."""


@dataclass(frozen=True)
class Scores:
    """Percentages. Tuples are indexed by class. A score is None if its denominator is zero."""

    miou: float | None
    """The mean IoU over the classes that occur in the truth or in the prediction."""
    miou_in_truth: float | None
    """The mean IoU over the classes that occur in the truth."""
    pixel_accuracy: float | None
    iou: tuple[float | None, ...]
    precision: tuple[float | None, ...]
    recall: tuple[float | None, ...]
    area: tuple[float | None, ...]
    """The predicted pixel count, as a percentage of the true pixel count."""

    @property
    def scored_class_count(self) -> int:
        return sum(iou is not None for iou in self.iou)


def compute_confusion_matrix(truth: Labels, predicted: Labels, class_count: int) -> ConfusionMatrix:
    """Count the pixels of two uint8 (H, W) arrays. True labels >= `class_count` are ignored."""
    if truth.shape != predicted.shape:
        raise ValueError(f"truth has shape {truth.shape}, but predicted has {predicted.shape}.")
    cell_indices = np.minimum(truth, class_count).astype(np.uint16) * class_count + predicted
    run_indices, run_lengths = run_length_encode(cell_indices)
    cell_count = class_count * class_count
    counts = np.bincount(run_indices, run_lengths, minlength=cell_count)
    return counts[:cell_count].astype(np.int64).reshape(class_count, class_count)


def count_overlap(matrix: ConfusionMatrix) -> NDArray[np.int64]:
    """Return each class's intersection and union in pixels, (2, classes)."""
    intersection = matrix.diagonal()
    return np.stack([intersection, matrix.sum(0) + matrix.sum(1) - intersection])


def compute_iou(overlap: NDArray[np.int64]) -> tuple[float | None, ...]:
    """Return each class's IoU in percent, from the result of `count_overlap`."""
    return tuple(map(_to_percent, *overlap.tolist()))


def compute_mean(scores: Iterable[float | None]) -> float | None:
    """Return the mean of the scores that are not None, or None if there are none."""
    values = [score for score in scores if score is not None]
    return sum(values) / len(values) if values else None


def compute_scores(matrix: ConfusionMatrix) -> Scores:
    """Return every score of a confusion matrix."""
    correct = matrix.diagonal().tolist()
    true = matrix.sum(1).tolist()
    predicted = matrix.sum(0).tolist()
    iou = compute_iou(count_overlap(matrix))
    return Scores(
        miou=compute_mean(iou),
        miou_in_truth=compute_mean(value for value, count in zip(iou, true, strict=True) if count),
        pixel_accuracy=_to_percent(sum(correct), sum(true)),
        iou=iou,
        precision=tuple(map(_to_percent, correct, predicted)),
        recall=tuple(map(_to_percent, correct, true)),
        area=tuple(map(_to_percent, predicted, true)),
    )


def _to_percent(numerator: int, denominator: int) -> float | None:
    return 100 * numerator / denominator if denominator else None
