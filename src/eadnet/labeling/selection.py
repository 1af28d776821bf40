"""Chooses the frames to label: those that the model is unsure of, and that differ."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from eadnet.result import Result

_COLOR_GRID_WH = 8, 6
_ITERATION_COUNT = 15
_MIN_UNCERTAINTY = 1e-6


class FrameSummary(NamedTuple):
    uncertainty: float
    """One minus the mean confidence."""
    colors: NDArray[np.float32]
    class_weights: NDArray[np.float32]
    """The square root of each class's pixel fraction, so that small classes count."""


def summarize_frame(result: Result) -> FrameSummary:
    """Return the under 2 kB that `select_frames` needs of a frame."""
    colors = cv2.resize(result.image, _COLOR_GRID_WH, interpolation=cv2.INTER_AREA)
    labels = result.labels[::4, ::4]
    fractions = np.bincount(labels.ravel(), minlength=len(result.classes)) / labels.size
    uncertainty = max(_MIN_UNCERTAINTY, 1 - float(result.confidence.mean()))
    return FrameSummary(
        uncertainty, colors.ravel().astype(np.float32), np.sqrt(fractions, dtype=np.float32)
    )


def select_frames(summaries: Sequence[FrameSummary], count: int) -> list[int]:
    """Return the indices of `count` frames, or of all frames if there are no more than that.

    The frames are clustered by k-means, weighted by their uncertainty. Each cluster gives the
    frame that best combines a high uncertainty with being typical of the cluster.
    """
    if len(summaries) <= count:
        return list(range(len(summaries)))
    uncertainties, *feature_groups = map(np.array, zip(*summaries, strict=True))
    features = np.hstack([_normalize_features(group) for group in feature_groups])
    centroids = _initialize_centroids(features, uncertainties, count)
    for _ in range(_ITERATION_COUNT):
        clusters = _compute_squared_distances(features, centroids).argmin(1)
        for cluster in np.unique(clusters):
            members = clusters == cluster
            centroids[cluster] = np.average(features[members], 0, uncertainties[members])
    distances = _compute_squared_distances(features, centroids)
    priorities = uncertainties[:, None] / (distances + distances.min(1).mean() + 1e-9)
    selected = []
    for cluster in range(count):
        selected.append(int(priorities[:, cluster].argmax()))
        priorities[selected[-1]] = -1
    return sorted(selected)


def _normalize_features(features: NDArray[np.float32]) -> NDArray[np.float32]:
    """Center a group of features and give it a total variance of 1."""
    centered = features - features.mean(0)
    return np.asarray(centered / (np.sqrt(centered.var(0).sum()) + 1e-9), np.float32)


def _initialize_centroids(
    features: NDArray[np.float32], uncertainties: NDArray[np.float64], count: int
) -> NDArray[np.float32]:
    """Draw centroids as k-means++ does, with a fixed seed."""
    generator = np.random.default_rng(0)
    indices = [int(uncertainties.argmax())]
    distances = np.full(len(features), np.inf)
    while len(indices) < count:
        distances = np.minimum(distances, np.square(features - features[indices[-1]]).sum(1))
        odds = uncertainties * distances + 1e-30
        indices.append(int(generator.choice(len(features), p=odds / odds.sum())))
    return features[indices]


def _compute_squared_distances(
    features: NDArray[np.float32], centroids: NDArray[np.float32]
) -> NDArray[np.float32]:
    norms = np.square(features).sum(1, keepdims=True) + np.square(centroids).sum(1)
    return np.asarray(np.maximum(norms - 2 * features @ centroids.T, 0))
