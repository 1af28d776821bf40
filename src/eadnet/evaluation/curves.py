"""Each class's precision and recall as a function of a probability threshold."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eadnet.datasets.dataset import IGNORE, Sample, select_evenly
from eadnet.evaluation.evaluator import Evaluation
from eadnet.segmenter import Segmenter

THRESHOLD_COUNT = 100
MAX_IMAGE_COUNT = 200
MAX_PROBABILITY_COUNT = 1_000_000_000
"""With MAX_IMAGE_COUNT, the limit on pixels times classes, which bounds the time."""
_MAX_PIXELS_PER_IMAGE = 200_000


class CurvePoint(NamedTuple):
    """The scores, in percent, of `Result.mask(name, threshold=threshold)`."""

    threshold: float
    precision: float
    recall: float
    iou: float


class Curves(NamedTuple):
    points: dict[int, list[CurvePoint]]
    """By class index, for the classes that occur in the truth. Thresholds ascend."""
    image_count: int


def compute_curves(evaluation: Evaluation, segmenter: Segmenter) -> Curves:
    """Run `segmenter` again on evenly spaced images of `evaluation`, at a grid of their pixels."""
    class_indices = np.flatnonzero(evaluation.matrix.sum(1)).tolist()
    if not class_indices:
        return Curves({}, 0)
    samples = _select_samples(evaluation, len(class_indices))
    histograms = np.zeros((len(class_indices), 2, THRESHOLD_COUNT + 1), np.int64)
    for sample in samples:
        truth = evaluation.read_truth(sample)
        stride = max(1, round((truth.size / _MAX_PIXELS_PER_IMAGE) ** 0.5))
        truth = truth[::stride, ::stride]
        is_labeled = truth != IGNORE
        truth = truth[is_labeled]
        result = segmenter(sample.image_file)
        for histogram, index in zip(histograms, class_indices, strict=True):
            probability = result.probability(segmenter.classes[index])[::stride, ::stride]
            histogram += _count_bins(probability[is_labeled], truth == index)
    points = dict(zip(class_indices, map(_compute_points, histograms), strict=True))
    return Curves({index: curve for index, curve in points.items() if curve}, len(samples))


def _select_samples(evaluation: Evaluation, class_count: int) -> tuple[Sample, ...]:
    samples = evaluation.samples
    affordable_fraction = MAX_PROBABILITY_COUNT / (int(evaluation.matrix.sum()) * class_count)
    count = max(1, min(MAX_IMAGE_COUNT, int(len(samples) * affordable_fraction)))
    return select_evenly(samples, count)


def _count_bins(probability: NDArray[np.float32], is_class: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return counts, (2, bins), for other classes and this class.

    Bin i holds the pixels whose probability is higher than exactly i of the thresholds.
    """
    bin_count = THRESHOLD_COUNT + 1
    bins = np.ceil(probability * THRESHOLD_COUNT).astype(np.intp)
    return np.bincount(bins + bin_count * is_class, minlength=2 * bin_count).reshape(2, -1)


def _compute_points(histogram: NDArray[np.int64]) -> list[CurvePoint]:
    true_count = int(histogram[1].sum())
    counts_above = histogram.sum(1, keepdims=True) - histogram.cumsum(1)
    points = []
    for index, (false_positives, true_positives) in enumerate(counts_above.T.tolist()):
        if index and true_positives:
            points.append(
                CurvePoint(
                    threshold=index / THRESHOLD_COUNT,
                    precision=100 * true_positives / (true_positives + false_positives),
                    recall=100 * true_positives / true_count,
                    iou=100 * true_positives / (true_count + false_positives),
                )
            )
    return points
