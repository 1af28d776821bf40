"""Geometric augmentation: cropping, scaling, flipping, rotation and copy-paste."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from eadnet.datasets.dataset import IGNORE
from eadnet.model.geometry import SIZE_MULTIPLE
from eadnet.training.data import LoadedSample
from eadnet.training.distillation import FEATURE_STRIDE

PADDING_VALUE = 0.5


class Crop(NamedTuple):
    """A square training example. A batch is the same with a leading dimension."""

    image: Tensor
    """float32 (3 or 4, side, side) in [0, 1]."""
    labels: Tensor
    """uint8 (side, side)."""
    teacher_features: Tensor | None
    """float32 (side / FEATURE_STRIDE, side / FEATURE_STRIDE, channels)."""


class CropParams(NamedTuple):
    """The geometry of a crop, in units that apply to a sample of any size."""

    side: int
    scale_hw: NDArray[np.float64]
    """The scale factors relative to the working size."""
    position_yx: NDArray[np.float64]
    """In [0, 1]: the position of the crop in the sample, or of a smaller sample in the crop."""
    flip: bool
    vertical_flip: bool = False
    angle: float = 0
    """The rotation in radians, which is applied last, about the crop's center."""

    def get_unrotated_side(self) -> int:
        """Return the side of the square that is cropped, which contains the rotated crop."""
        if not self.angle:
            return self.side
        extent = self.side * (abs(math.cos(self.angle)) + abs(math.sin(self.angle)))
        return math.ceil(round(extent, 6) / SIZE_MULTIPLE) * SIZE_MULTIPLE

    def get_span_hw(self, sample: LoadedSample) -> NDArray[np.int64]:
        """Return the unrotated size in pixels of `sample`. It may exceed the sample's size."""
        span_hw = np.rint(self.get_unrotated_side() / (sample.working_scale * self.scale_hw))
        return np.maximum(1, span_hw).astype(np.int64)


class CropWindow(NamedTuple):
    """The rectangle of a sample that a crop shows, and the rectangle of the crop that it fills."""

    source_yx: NDArray[np.int64]
    source_hw: NDArray[np.int64]
    target_yx: NDArray[np.int64]
    target_hw: NDArray[np.int64]

    def get_source_slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.source_yx, self.source_yx + self.source_hw))


def locate_window(sample: LoadedSample, params: CropParams) -> CropWindow:
    """Resolve `params` to whole pixels of `sample`, before flipping and rotation."""
    side = params.get_unrotated_side()
    sample_hw, span_hw = np.array(sample.labels.shape), params.get_span_hw(sample)
    source_hw = np.minimum(sample_hw, span_hw)
    target_hw = np.maximum(1, np.rint(side * source_hw / span_hw)).astype(np.int64)
    source_yx = np.rint(params.position_yx * (sample_hw - source_hw)).astype(np.int64)
    target_yx = np.rint(params.position_yx * (side - target_hw)).astype(np.int64)
    return CropWindow(source_yx, source_hw, target_yx, target_hw)


def crop_sample(
    sample: LoadedSample,
    params: CropParams,
    preprocess: Callable[[Tensor], Tensor] = lambda pixels: pixels,
) -> Crop:
    """Return a crop of `sample`. Where it extends past the sample, its labels are IGNORE.

    `preprocess` transforms the window's uint8 pixels, (H, W, C), before they are resized.
    """
    window, side = locate_window(sample, params), params.get_unrotated_side()
    slices = window.get_source_slices()
    image = resize_image(preprocess(sample.image[slices]), window.target_hw.tolist())
    labels = _resize_labels(sample.labels[slices], window.target_hw.tolist())
    if (window.target_hw < side).any():
        top, left = window.target_yx
        bottom, right = side - window.target_hw - window.target_yx
        image = functional.pad(image, (left, right, top, bottom), value=PADDING_VALUE)
        labels = functional.pad(labels, (left, right, top, bottom), value=IGNORE)
    if params.flip:
        image, labels = image.flip(2), labels.flip(1)
    if params.vertical_flip:
        image, labels = image.flip(1), labels.flip(0)
    crop = Crop(image, labels, crop_teacher_features(sample, params, window))
    return _rotate_crop(crop, params.angle, params.side) if params.angle else crop


def copy_paste(crop: Crop, source: Crop, is_pasted: NDArray[np.bool_]) -> Crop:
    """Overlay on `crop` each pixel of `source` whose label is true in `is_pasted`, (256,)."""
    mask = torch.from_numpy(is_pasted).to(source.labels.device)[source.labels.int()]
    alpha, features = mask.float(), crop.teacher_features
    if features is not None and source.teacher_features is not None:
        features = blend_features(features, source.teacher_features, mask)
    return Crop(
        crop.image.lerp(source.image, alpha), source.labels.where(mask, crop.labels), features
    )


def blend_features(features: Tensor, source: Tensor, mask: Tensor) -> Tensor:
    """Blend `source` into each cell of `features` by its fraction of `mask`, bool (side, side)."""
    cell_alpha = functional.avg_pool2d(mask.float()[None], FEATURE_STRIDE, ceil_mode=True)
    return features.lerp(source, cell_alpha[0, ..., None])


def _rotate_crop(crop: Crop, angle: float, side: int) -> Crop:
    """Rotate `crop` about its center, and return the central square of `side` pixels."""
    cos, sin = (side / len(crop.labels) * value for value in (math.cos(angle), math.sin(angle)))
    rotation = crop.image.new_tensor([[cos, sin], [-sin, cos]])
    grid = _build_rotated_grid(rotation, side)
    image = _sample_grid(crop.image, grid, "bilinear")
    labels = _sample_grid(crop.labels[None].float(), grid, "nearest")[0].byte()
    if (features := crop.teacher_features) is not None:
        feature_grid = _build_rotated_grid(rotation, side // FEATURE_STRIDE)
        features = _sample_grid(features.movedim(2, 0), feature_grid, "bilinear").movedim(0, 2)
    return Crop(image, labels, features)


def _build_rotated_grid(rotation: Tensor, side: int) -> Tensor:
    """Return the (x, y) of each cell center times `rotation`, (1, side, side, 2), in [-1, 1]."""
    centers = (torch.arange(side, device=rotation.device)[:, None] + 0.5) * (2 / side) - 1
    return ((centers * rotation[0])[None] + (centers * rotation[1])[:, None])[None]


def _sample_grid(planes: Tensor, grid: Tensor, mode: str) -> Tensor:
    return functional.grid_sample(planes[None], grid, mode, "border", align_corners=False)[0]


def resize_image(pixels: Tensor, size_hw: list[int]) -> Tensor:
    """Resize uint8 (H, W, C) with the engine's antialiased filter, to float32 (C, h, w)."""
    planes = resize_planes(pixels, size_hw)
    return torch.empty(planes.shape, device=pixels.device).copy_(planes).div_(255)


def resize_planes(pixels: Tensor, size_hw: list[int]) -> Tensor:
    """Resize uint8 (H, W, C) to (C, h, w) in [0, 255], which is uint8 on the CPU."""
    planes = pixels.contiguous()[None].permute(0, 3, 1, 2)
    planes = planes if pixels.is_cpu else planes.float()  # Only the CPU kernel accepts uint8.
    resized: Tensor = functional.interpolate(planes, size_hw, mode="bilinear", antialias=True)
    return resized[0]


def _resize_labels(labels: Tensor, size_hw: list[int]) -> Tensor:
    resized: Tensor = functional.interpolate(labels[None, None], size_hw, mode="nearest-exact")
    return resized[0, 0]


def crop_teacher_features(
    sample: LoadedSample, params: CropParams, window: CropWindow
) -> Tensor | None:
    """Return the `teacher_features` of the unrotated crop, if `sample` has any."""
    if (features := sample.teacher_features) is None:
        return None
    side = params.get_unrotated_side()
    cell_centers = (np.arange(0, side, FEATURE_STRIDE) + FEATURE_STRIDE / 2)[:, None]
    offsets_yx = (cell_centers - window.target_yx) * window.source_hw / window.target_hw
    positions_yx = (window.source_yx + offsets_yx) / np.array(sample.labels.shape)
    row_matrix = _build_interpolation_matrix(positions_yx[:, 0], features, axis=0)
    column_matrix = _build_interpolation_matrix(positions_yx[:, 1], features, axis=1)
    if params.vertical_flip:
        row_matrix = row_matrix.flip(0)
    rows = (row_matrix @ features.flatten(1)).view(-1, *features.shape[1:])
    return (column_matrix.flip(0) if params.flip else column_matrix) @ rows


def _build_interpolation_matrix(positions: NDArray[np.float64], grid: Tensor, axis: int) -> Tensor:
    """Return the matrix that samples an axis of `grid` at `positions`, with zero outside [0, 1]."""
    cell_count = grid.shape[axis]
    coordinates = np.clip(positions * cell_count - 0.5, 0, cell_count - 1)
    distances = abs(coordinates[:, None] - np.arange(cell_count))
    is_inside = (positions >= 0) & (positions <= 1)
    return grid.new_tensor(np.maximum(0, 1 - distances) * is_inside[:, None])
