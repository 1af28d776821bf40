"""Cropping, flipping, padding and copy-paste in one CPU kernel, for crops without rotation."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eadnet.datasets.dataset import IGNORE
from eadnet.training.augmentation import geometric
from eadnet.training.augmentation.geometric import Crop, CropParams, CropWindow
from eadnet.training.data import LoadedSample
from eadnet.training.fused.runner import KernelCall, KernelPass

_ALL_LABELS = np.ones(256, np.bool_)
_PADDING = torch.tensor([geometric.PADDING_VALUE, IGNORE], dtype=torch.float32)

Preprocess = Callable[[Tensor], Tensor]


def crop_sample(sample: LoadedSample, params: CropParams, preprocess: Preprocess) -> Crop:
    """Return the same as `geometric.crop_sample`."""
    image = torch.empty(sample.image.shape[2], params.side, params.side, dtype=torch.float32)
    labels = torch.empty(params.side, params.side, dtype=torch.uint8)
    window = geometric.locate_window(sample, params)
    crop = Crop(image, labels, geometric.crop_teacher_features(sample, params, window))
    _paste_pixels(crop, sample, params, window, preprocess, _ALL_LABELS)
    return crop


def paste_sample(
    crop: Crop,
    sample: LoadedSample,
    params: CropParams,
    preprocess: Preprocess,
    is_pasted: NDArray[np.bool_],
) -> Crop:
    """Return `geometric.copy_paste` of the crop of `sample`. This overwrites `crop`."""
    window = geometric.locate_window(sample, params)
    features = geometric.crop_teacher_features(sample, params, window)
    _paste_pixels(crop, sample, params, window, preprocess, is_pasted)
    if features is None or crop.teacher_features is None:
        return crop
    _, _, columns, rows = _compute_indices(params, window)
    mask = is_pasted.take(sample.labels.numpy()[window.get_source_slices()].take(rows, 0))
    mask = np.where((rows >= 0)[:, None] & (columns >= 0), mask.take(columns, 1), is_pasted[IGNORE])
    blended = geometric.blend_features(crop.teacher_features, features, torch.from_numpy(mask))
    return crop._replace(teacher_features=blended)


def _paste_pixels(
    crop: Crop,
    sample: LoadedSample,
    params: CropParams,
    window: CropWindow,
    preprocess: Preprocess,
    is_pasted: NDArray[np.bool_],
) -> None:
    slices = window.get_source_slices()
    planes = geometric.resize_planes(preprocess(sample.image[slices]), window.target_hw.tolist())
    pixels = planes.permute(1, 2, 0).contiguous()[None]
    labels = sample.labels[slices][None, :, :, None]
    indices = torch.from_numpy(_compute_indices(params, window))[None, None]
    outputs = [crop.image.transpose(0, 1)[None], crop.labels[None, :, None]]
    weights = [torch.from_numpy(is_pasted.astype(np.float32)), _PADDING]
    call = KernelCall("paste", [pixels, labels, indices, *outputs], weights, outputs=outputs)
    thread_count = torch.get_num_threads()
    KernelPass(1, min(thread_count, params.side), thread_count, [call])()


def _compute_indices(params: CropParams, window: CropWindow) -> NDArray[np.int32]:
    """Return the crop's columns and rows in the resized pixels, then in the labels, (4, side).

    The padding has -1. The labels' indices are rounded as in PyTorch's "nearest-exact" mode.
    """
    source_wh, target_wh = window.source_hw[::-1, None], window.target_hw[::-1, None]
    positions = np.arange(params.side)
    flips = params.flip, params.vertical_flip
    offsets = np.stack([positions[::-1] if flip else positions for flip in flips])
    offsets -= window.target_yx[::-1, None]
    scales = source_wh.astype(np.float32) / target_wh.astype(np.float32)
    nearest = np.minimum(((offsets + 0.5) * scales).astype(np.float32), source_wh - 1)
    is_inside = (offsets >= 0) & (offsets < target_wh)
    return np.where(is_inside, [offsets, nearest], -1).astype(np.int32).reshape(4, -1)
