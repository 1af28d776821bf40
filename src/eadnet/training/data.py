"""Decoded training samples: cached while they fit in memory, and otherwise prefetched."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from eadnet.datasets.dataset import IGNORE, Sample
from eadnet.inputs import load_samples, resize_pixels
from eadnet.model.bands import RGB_BANDS, Bands, scale_to_pixels
from eadnet.model.file import Model
from eadnet.model.geometry import Size, get_working_scale
from eadnet.training.config import Recipe
from eadnet.training.distillation import FeatureReader

CACHE_BYTES = 2 << 30
CUDA_CACHE_FRACTION = 0.4
"""The fraction of a CUDA device's free memory that is used instead of CACHE_BYTES."""
LOCATIONS_PER_CLASS = 32


@dataclass(frozen=True)
class LoadedSample:
    """A decoded sample."""

    image: Tensor
    """uint8 (H, W, 3 or 4): the network's pixels, scaled by the model's bands."""
    labels: Tensor
    """uint8 (H, W)."""
    working_scale: float
    """The factor from (H, W) to the working size."""
    class_locations: dict[int, NDArray[np.int64]]
    """For each class in `labels`, the (y, x) of LOCATIONS_PER_CLASS of its pixels."""
    teacher_features: Tensor | None = None
    """float32 (rows, columns, channels), on a grid that spans the whole image."""

    @property
    def nbytes(self) -> int:
        feature_bytes = 0 if self.teacher_features is None else self.teacher_features.nbytes
        return self.image.nbytes + self.labels.nbytes + feature_bytes

    def to(self, device: torch.device) -> LoadedSample:
        """Return the sample with its tensors on `device`."""
        move = partial(Tensor.to, device=device, non_blocking=device.type == "cuda")
        features = None if self.teacher_features is None else move(self.teacher_features)
        image, labels = move(self.image), move(self.labels)
        return replace(self, image=image, labels=labels, teacher_features=features)


class SampleCache:
    """Loads `samples` onto `device`, downscaled to at most `max_scale` times the working `size`."""

    def __init__(
        self,
        samples: Sequence[Sample],
        size: Size,
        max_scale: float,
        device: torch.device,
        cache_bytes: int | None = None,
        teacher_features: FeatureReader | None = None,
        bands: Bands = RGB_BANDS,
        tile_side: int | None = None,
    ) -> None:
        self.samples = samples
        self.teacher_features = teacher_features
        self.bands = bands
        self._size = size
        self._tile_side = tile_side
        self._max_scale = max_scale
        self.device = device
        self._free_bytes = _get_cache_bytes(device) if cache_bytes is None else cache_bytes
        self._cached: dict[int, LoadedSample] = {}
        self._pending: dict[int, Future[LoadedSample]] = {}
        self._executor = ThreadPoolExecutor(torch.get_num_threads())

    @classmethod
    def for_model(
        cls,
        model: Model,
        samples: Sequence[Sample],
        recipe: Recipe,
        device: torch.device,
        teacher_features: FeatureReader | None = None,
    ) -> SampleCache:
        """Return a cache with the working size and the bands of `model`."""
        return cls(
            samples,
            model.size,
            recipe.scales[1],
            device,
            teacher_features=teacher_features,
            bands=model.bands,
            tile_side=model.tile_side,
        )

    def prefetch(self, indices: Iterable[int]) -> None:
        """Start reading `indices`, and discard the uncached results of earlier calls."""
        self._pending = {
            index: self._pending.get(index) or self._executor.submit(self.read_sample, index)
            for index in dict.fromkeys(indices)
            if index not in self._cached
        }

    def get_sample(self, index: int) -> LoadedSample:
        """Return the sample at `index`, on the device."""
        if index in self._cached:
            return self._cached[index]
        future = self._pending.get(index)
        sample = (future.result() if future else self.read_sample(index)).to(self.device)
        if sample.nbytes <= self._free_bytes:
            self._cached[index] = sample
            self._free_bytes -= sample.nbytes
        return sample

    def read_sample(self, index: int) -> LoadedSample:
        """Decode the sample at `index` on the CPU, bypassing the cache. It is thread-safe."""
        sample = self.samples[index]
        image, labels = read_pixels(sample.image_path, self.bands), sample.read_labels()
        height, width = labels.shape
        working_scale = get_working_scale((height, width), self._size, self._tile_side)
        if (factor := working_scale * self._max_scale) < 1:
            size_wh = max(1, round(width * factor)), max(1, round(height * factor))
            image = resize_pixels(image, size_wh[::-1])
            labels = np.asarray(Image.fromarray(labels).resize(size_wh, Image.Resampling.NEAREST))
            working_scale /= factor
        features = self.teacher_features(sample) if self.teacher_features else None
        # Run no PyTorch operator on a worker thread. It would start a second OpenMP team, and with
        # more threads than cores, OpenMP's threads sleep between passes instead of spinning.
        return LoadedSample(
            torch.from_numpy(image.copy()),
            torch.from_numpy(labels.copy()),
            working_scale,
            _find_class_locations(labels),
            None if features is None else torch.from_numpy(features),
        )

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


def read_pixels(path: Path, bands: Bands) -> NDArray[np.uint8]:
    """Return an image file as the network's input, uint8 (H, W, bands.image_channels)."""
    return scale_to_pixels(load_samples(path, bands), bands)


def _get_cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(CUDA_CACHE_FRACTION * torch.cuda.mem_get_info(device)[0])
    return CACHE_BYTES


def _find_class_locations(labels: NDArray[np.uint8]) -> dict[int, NDArray[np.int64]]:
    pixels_by_class = np.argsort(labels.ravel(), kind="stable")
    pixel_counts = np.bincount(labels.ravel())[:IGNORE]
    class_starts = np.cumsum(pixel_counts) - pixel_counts
    locations = {}
    for class_id in np.flatnonzero(pixel_counts):
        offsets = np.arange(LOCATIONS_PER_CLASS) * pixel_counts[class_id] // LOCATIONS_PER_CLASS
        pixel_indices = pixels_by_class[class_starts[class_id] + offsets]
        locations[int(class_id)] = np.stack(np.divmod(pixel_indices, labels.shape[1]), 1)
    return locations
