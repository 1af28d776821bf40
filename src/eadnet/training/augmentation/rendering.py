"""Applying drawn augmentation parameters, one crop at a time."""

from collections.abc import Sequence
from functools import partial

import torch

from eadnet.training.augmentation import fused
from eadnet.training.augmentation.geometric import Crop, copy_paste, crop_sample
from eadnet.training.augmentation.photometric import apply_color_jitter, apply_degradation
from eadnet.training.augmentation.sampling import AugmentationParams
from eadnet.training.data import SampleCache
from eadnet.training.library import load_library


def render_batch(cache: SampleCache, batch: Sequence[AugmentationParams]) -> Crop:
    """Return the stacked crops that `batch` describes."""
    images, labels, features = zip(*(render_crop(cache, params) for params in batch), strict=True)
    stacked_features = None if features[0] is None else torch.stack(features)
    return Crop(torch.stack(images), torch.stack(labels), stacked_features)


def render_crop(cache: SampleCache, params: AugmentationParams) -> Crop:
    """Return the crop that `params` describes."""
    is_fused = cache.device.type == "cpu" and load_library() and not params.crop.angle
    crop = _render_geometry_fused(cache, params) if is_fused else _render_geometry(cache, params)
    if params.color_jitter:
        crop = crop._replace(image=apply_color_jitter(crop.image, crop.labels, params.color_jitter))
    return crop


def _render_geometry(cache: SampleCache, params: AugmentationParams) -> Crop:
    degrade = partial(apply_degradation, degradation=params.degradation)
    crop = crop_sample(cache.get_sample(params.sample_index), params.crop, degrade)
    if params.paste:
        source = crop_sample(cache.get_sample(params.paste.sample_index), params.crop, degrade)
        crop = copy_paste(crop, source, params.paste.is_pasted)
    return crop


def _render_geometry_fused(cache: SampleCache, params: AugmentationParams) -> Crop:
    degrade = partial(apply_degradation, degradation=params.degradation)
    crop = fused.crop_sample(cache.get_sample(params.sample_index), params.crop, degrade)
    if params.paste:
        source = cache.get_sample(params.paste.sample_index)
        crop = fused.paste_sample(crop, source, params.crop, degrade, params.paste.is_pasted)
    return crop
