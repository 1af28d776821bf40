"""Compares models on the same images, with a paired bootstrap over images."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eadnet.datasets.dataset import Dataset, Progress
from eadnet.evaluation.evaluator import Evaluation, evaluate
from eadnet.segmenter import Segmenter

RESAMPLE_COUNT = 2000
INTERVAL_PERCENTILES = 2.5, 97.5
MIN_IMAGE_COUNT = 5
"""With fewer images there is no interval, because a bootstrap would understate the noise."""
_RESAMPLES_PER_CHUNK = 50


class Difference(NamedTuple):
    """A score minus the baseline's, in points, with its 95% interval if there is one."""

    value: float
    interval: tuple[float, float] | None

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes zero."""
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


class ModelDifference(NamedTuple):
    """A model's differences from the baseline. None means that one of the two has no score."""

    miou: Difference | None
    iou: Mapping[str, Difference | None]


@dataclass(frozen=True)
class Comparison:
    """The results of several models, by name. The first model is the baseline."""

    evaluations: Mapping[str, Evaluation]
    differences: Mapping[str, ModelDifference]
    """For each model but the baseline."""

    @property
    def classes(self) -> list[str]:
        """The classes of all models, in order of first occurrence."""
        evaluations = self.evaluations.values()
        return list(dict.fromkeys(name for each in evaluations for name in each.classes))


def compare_models(
    segmenters: Mapping[str, Segmenter],
    dataset: Dataset,
    split: str,
    *,
    progress: Progress | None = None,
) -> Comparison:
    """Score each of `segmenters` on the same images of `split`, as `evaluate` does.

    In "val" and "test", an image that any of the models was trained on is left out for all.
    """
    digest_sets = [each.model.provenance.trained_digests for each in segmenters.values()]
    trained_digests = frozenset[int]().union(*digest_sets)
    evaluations = {
        name: evaluate(each, dataset, split, progress=progress, trained_digests=trained_digests)
        for name, each in segmenters.items()
    }
    baseline_name, *other_names = evaluations
    baseline = evaluations[baseline_name]
    differences = {name: compute_differences(evaluations[name], baseline) for name in other_names}
    return Comparison(evaluations, differences)


def compute_differences(evaluation: Evaluation, baseline: Evaluation) -> ModelDifference:
    """Return the differences of two evaluations of the same samples."""
    (miou, iou), (baseline_miou, baseline_iou) = map(_resample_scores, (evaluation, baseline))
    has_interval = len(baseline.samples) >= MIN_IMAGE_COUNT
    return ModelDifference(
        _summarize(miou - baseline_miou, has_interval),
        {
            name: _summarize(iou[name] - baseline_iou[name], has_interval)
            for name in iou
            if name in baseline_iou
        },
    )


def _resample_scores(
    evaluation: Evaluation,
) -> tuple[NDArray[np.float64], dict[str, NDArray[np.float64]]]:
    """Return the mIoU and each class's IoU: first as measured, and then for each resample.

    The seed is fixed, so that evaluations of the same samples get the same resamples.
    """
    image_count = len(evaluation.samples)
    overlaps = evaluation.overlaps.reshape(image_count, -1).astype(np.float64)
    generator = np.random.default_rng(0)
    probabilities = np.full(image_count, 1 / image_count)
    totals = [overlaps.sum(0, keepdims=True)]
    for _ in range(RESAMPLE_COUNT // _RESAMPLES_PER_CHUNK):
        image_weights = generator.multinomial(image_count, probabilities, _RESAMPLES_PER_CHUNK)
        totals.append(image_weights @ overlaps)
    intersection, union = np.split(np.concatenate(totals), 2, axis=1)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NaN is no score.
        iou = 100 * intersection / union
        return np.nanmean(iou, axis=1), dict(zip(evaluation.classes, iou.T, strict=True))


def _summarize(differences: NDArray[np.float64], has_interval: bool) -> Difference | None:
    measured, resampled = differences[0], differences[1:]
    if np.isnan(measured):
        return None
    low, high = np.nanpercentile(resampled, INTERVAL_PERCENTILES).tolist()
    return Difference(float(measured), (low, high) if has_interval else None)
