"""Drawing the random parameters of a batch, for every back end.

The parameters depend only on the seed, the step and the phase, so a resumed run repeats them.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from eadnet.datasets.dataset import IGNORE, Sample, normalize_class_name
from eadnet.training.augmentation.geometric import CropParams
from eadnet.training.augmentation.photometric import ColorJitter, Degradation, SkyTint
from eadnet.training.config import Phase, Recipe
from eadnet.training.data import LoadedSample, SampleCache

PREFETCH_STEPS = 2
REPEAT_THRESHOLD = 0.5
"""An image whose rarest class is in a fraction f of the images repeats sqrt(this / f) times."""
PASTE_CLASS_PROB = 0.7
"""The probability of pasting each class that has less than an equal fraction of the pixels."""
SKY_TINT_PROB = 0.3
NOISE_PROB = 0.15
RIGHT_ANGLE_PROB = 0.5
"""With rotation by every angle, the probability of rounding the angle to a multiple of 90 degrees.
Such a crop is as sharp as the images at inference, and has no padding in its corners."""
EQUAL_WEIGHT_LABEL_COUNT = 40
"""From this many labeled images on, they are drawn as often as all model-labeled frames together.
Fewer get proportionally fewer draws, because the network would memorize them."""
MIN_MODEL_LABELED_FRACTION = 0.2
MEASUREMENT_JITTER_FACTOR = 0.2
"""Scales exposure and tone changes of a single deep band, whose absolute level has a meaning."""

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_ORDER_STREAM, _CROP_STREAM, _PASTE_STREAM = range(3)


class Paste(NamedTuple):
    """The sample whose pixels are pasted over a crop. It uses that crop's CropParams."""

    sample_index: int
    is_pasted: NDArray[np.bool_]
    """(256,), indexed by label."""


class AugmentationParams(NamedTuple):
    """All that determines one crop, except for the values of its noise."""

    sample_index: int
    crop: CropParams
    degradation: Degradation
    paste: Paste | None
    color_jitter: ColorJitter | None


class _CropIndices(NamedTuple):
    sample_index: int
    paste_source_index: int | None


class BatchSampler:
    """Draws this process's part of each batch. `shard` is (rank, world_size).

    The last `model_labeled_count` samples of `cache` have a teacher's labels. They make up at
    most about `max_model_labeled_fraction` of the crops.
    """

    def __init__(
        self,
        cache: SampleCache,
        recipe: Recipe,
        classes: Sequence[str],
        class_pixels: Sequence[int],
        seed: int,
        shard: tuple[int, int] = (0, 1),
        model_labeled_count: int = 0,
        max_model_labeled_fraction: float = 1,
    ) -> None:
        assert recipe.batch
        self._cache = cache
        self._recipe = recipe
        self._seed = seed
        self._batch_size = recipe.batch
        rank, world_size = shard
        shard_size = recipe.batch // world_size
        self._slots = range(rank * shard_size, (rank + 1) * shard_size)
        self._class_fractions = np.array(class_pixels) / max(1, sum(class_pixels))
        self._is_rare = np.zeros(IGNORE + 1, bool)
        self._is_rare[: len(classes)] = self._class_fractions < 1 / len(classes)
        repeat_counts = _count_repeats(cache.samples) if recipe.rare_class_crop_prob else 1
        label_weights = _weight_labeled_samples(
            len(cache.samples), model_labeled_count, max_model_labeled_fraction
        )
        self._sample_indices = np.repeat(
            np.arange(len(cache.samples)), label_weights * repeat_counts
        )
        names = [normalize_class_name(name) for name in classes]
        self._sky_id = names.index("sky") if "sky" in names and cache.bands.count == 3 else None
        self._get_indices = lru_cache(2 * PREFETCH_STEPS)(self._draw_indices)

    def draw_batch(self, step: int, phase: Phase) -> list[AugmentationParams]:
        """Return the parameters of each crop of `step`, and prefetch the next steps' samples."""
        steps = range(step, step + 1 + PREFETCH_STEPS)
        batches = [self._get_indices(each_step, phase) for each_step in steps]
        self._cache.prefetch(
            index for batch in batches for crop in batch for index in crop if index is not None
        )
        return [
            self._draw_params(indices, phase, self._make_rng(_CROP_STREAM, step, slot))
            for slot, indices in zip(self._slots, batches[0], strict=True)
        ]

    def _make_rng(self, stream: int, step: int, slot: int) -> Generator:
        return np.random.default_rng([self._seed, stream, step, slot])

    def _draw_indices(self, step: int, phase: Phase) -> list[_CropIndices]:
        epoch_length, crop_indices = len(self._sample_indices), []
        for slot in self._slots:
            epoch, offset = divmod(step * self._batch_size + slot, epoch_length)
            order = _draw_epoch_order(self._seed, epoch, epoch_length)
            rng = self._make_rng(_PASTE_STREAM, step, slot)
            has_paste = rng.random() < self._recipe.copy_paste_prob * phase.jitter
            paste_source = int(rng.choice(self._sample_indices)) if has_paste else None
            crop_indices.append(
                _CropIndices(int(self._sample_indices[order[offset]]), paste_source)
            )
        return crop_indices

    def _draw_params(
        self, indices: _CropIndices, phase: Phase, rng: Generator
    ) -> AugmentationParams:
        sample_index, paste_source = indices
        on_rare_class = paste_source is not None or rng.random() < self._recipe.rare_class_crop_prob
        # Both samples share one crop, so pasted objects keep their usual position and size.
        reference = self._cache.get_sample(sample_index if paste_source is None else paste_source)
        crop = self._draw_crop(reference, phase, on_rare_class, rng)
        # Do not scale blur_prob or jpeg_prob by phase.jitter: the last phase would lose the
        # robustness to blur and JPEG.
        degradation = draw_degradation(self._recipe, rng)
        if self._cache.bands.count != 3:  # JPEG is a codec for color photos.
            degradation = degradation._replace(jpeg_quality=None)
        paste = None if paste_source is None else self._draw_paste(paste_source, rng)
        strength = self._recipe.camera_jitter * phase.jitter
        color_jitter = self._draw_color_jitter(strength, rng) if strength else None
        return AugmentationParams(sample_index, crop, degradation, paste, color_jitter)

    def _draw_crop(
        self, sample: LoadedSample, phase: Phase, on_rare_class: bool, rng: Generator
    ) -> CropParams:
        recipe = self._recipe
        log_aspect_hw = rng.uniform(-1, 1) * recipe.aspect_jitter * np.array([1, -1])
        log_scale = rng.uniform(*np.log(recipe.scales))
        scale_hw = phase.zoom * np.exp(phase.jitter * (log_scale + log_aspect_hw))
        flip = bool(recipe.flip) and rng.random() < 0.5
        crop = CropParams(recipe.get_crop_side(phase), scale_hw, rng.random(2), flip)
        if recipe.vertical_flip:
            crop = crop._replace(vertical_flip=rng.random() < 0.5)
        if recipe.rotation:
            crop = crop._replace(angle=_draw_angle(recipe.rotation, rng))
        span_hw = crop.get_span_hw(sample)
        max_corner_yx = np.array(sample.labels.shape) - span_hw
        if on_rare_class and sample.class_locations:
            location_yx = self._draw_class_location(sample, rng)
            corner_yx = location_yx - span_hw * rng.uniform(0.15, 0.85, 2)
        else:  # Overshooting and clipping raises the frequency of the pixels near the border.
            corner_yx = rng.uniform(-span_hw / 8, np.maximum(max_corner_yx, 0) + span_hw / 8)
        position_yx = np.clip(corner_yx / np.maximum(max_corner_yx, 1), 0, 1)
        return crop._replace(position_yx=np.where(max_corner_yx > 0, position_yx, crop.position_yx))

    def _draw_class_location(self, sample: LoadedSample, rng: Generator) -> NDArray[np.int64]:
        """Return the (y, x) of a pixel of `sample`, preferring classes with few pixels overall."""
        class_ids = list(sample.class_locations)
        weights = 1 / np.sqrt(self._class_fractions[class_ids] + 1e-9)
        class_id = rng.choice(class_ids, p=weights / weights.sum())
        locations = sample.class_locations[int(class_id)]
        location_yx: NDArray[np.int64] = locations[rng.choice(len(locations))]
        return location_yx

    def _draw_paste(self, sample_index: int, rng: Generator) -> Paste:
        is_selected = rng.random(len(self._is_rare)) < PASTE_CLASS_PROB
        return Paste(sample_index, self._is_rare & is_selected)

    def _draw_color_jitter(self, strength: float, rng: Generator) -> ColorJitter:
        sky_tint = None
        if self._sky_id is not None and rng.random() < SKY_TINT_PROB * strength:
            attenuation_rgb = rng.uniform((0.3, 0.15, 0), (0.7, 0.35, 0.1))
            sky_tint = SkyTint(self._sky_id, attenuation_rgb, rng.uniform(0.3, 1))
        saturation = np.exp(strength * rng.uniform(-0.4, 0.6))
        is_gray = self._cache.bands.count == 1
        level_strength = strength * MEASUREMENT_JITTER_FACTOR if is_gray else strength
        log_white_balance = rng.normal(0, 0 if is_gray else 0.05, 3)
        gains = np.exp(level_strength * (log_white_balance + rng.uniform(-0.5, 0.35)))
        color_matrix = (saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS[:, None]) * gains
        tone = level_strength * rng.uniform(-0.8, 0.5)
        noise_amplitude = rng.uniform(0, 0.1) if rng.random() < NOISE_PROB * strength else None
        return ColorJitter(sky_tint, color_matrix, tone, noise_amplitude, is_gray)


def draw_degradation(recipe: Recipe, rng: Generator) -> Degradation:
    """Draw a blur or a sharpening, and independently a JPEG quality."""
    radius, sharpen_percent = rng.uniform(0.4, 1.2), int(rng.integers(30, 160))
    degradation = Degradation()
    if rng.random() < recipe.blur_prob * recipe.camera_jitter:
        sharpening = Degradation(unsharp_mask=(radius + 0.2, sharpen_percent))
        degradation = sharpening if rng.integers(2) else Degradation(blur_radius=radius)
    if rng.random() < recipe.jpeg_prob * recipe.camera_jitter:
        degradation = degradation._replace(jpeg_quality=int(rng.integers(30, 80)))
    return degradation


def _draw_angle(max_degrees: float, rng: Generator) -> float:
    """Return an angle in radians, of at most `max_degrees` in either direction."""
    degrees = rng.uniform(-1, 1) * max_degrees
    if max_degrees == 180 and rng.random() < RIGHT_ANGLE_PROB:
        degrees = 90 * round(degrees / 90)
    return math.radians(degrees)


def _count_repeats(samples: Sequence[Sample]) -> list[int]:
    """Return how often each sample occurs in one pass over the data (repeat factor sampling)."""
    image_counts = Counter(class_id for sample in samples for class_id in sample.class_ids)
    rarest_counts = (
        min((image_counts[class_id] for class_id in sample.class_ids), default=len(samples))
        for sample in samples
    )
    threshold = REPEAT_THRESHOLD * len(samples)
    return [max(1, round(math.sqrt(threshold / count))) for count in rarest_counts]


def _weight_labeled_samples(
    sample_count: int, model_labeled_count: int, max_fraction: float
) -> NDArray[np.int64]:
    """Return each sample's integer sampling weight, which is 1 for a model-labeled one."""
    labeled_count = sample_count - model_labeled_count
    min_odds = 1 / max(max_fraction, MIN_MODEL_LABELED_FRACTION) - 1
    labeled_odds = max(min_odds, min(1, labeled_count / EQUAL_WEIGHT_LABEL_COUNT))
    weight = max(1, round(labeled_odds * model_labeled_count / labeled_count))
    return np.repeat([weight, 1], [labeled_count, model_labeled_count])


@lru_cache(maxsize=4)
def _draw_epoch_order(seed: int, epoch: int, length: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, _ORDER_STREAM, epoch]).permutation(length)
