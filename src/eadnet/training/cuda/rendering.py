"""`augmentation.rendering.render_batch` for a whole batch at once, with no host synchronization.

The kernels read each sample through an address in a table, so samples may have any sizes and need
not stay on the device between steps. A rotated crop is interpolated once, where the CPU path
interpolates twice, so it is slightly sharper.
"""

# Triton's kernel language is not typed Python, and the formatter would spread its signatures.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# fmt: off
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from eadnet.datasets import dataset
from eadnet.gpu.kernels.resampling import compute_filter_weight, locate_filter
from eadnet.gpu.kernels.tiles import interpolate_loads, is_inside, load_vector
from eadnet.training import distillation
from eadnet.training.augmentation import geometric
from eadnet.training.augmentation.geometric import Crop, CropParams, CropWindow, locate_window
from eadnet.training.augmentation.photometric import ColorJitter
from eadnet.training.augmentation.sampling import AugmentationParams
from eadnet.training.cuda.degradation import degrade_windows, load_address, load_field
from eadnet.training.cuda.launch import (
    count_tiles,
    get_pixels,
    jit_kernel,
    launch_kernel,
    upload_array,
)
from eadnet.training.data import LoadedSample, SampleCache

IGNORE = tl.constexpr(dataset.IGNORE)
PADDING_VALUE = tl.constexpr(geometric.PADDING_VALUE)
FEATURE_STRIDE = tl.constexpr(distillation.FEATURE_STRIDE)
_TILE = 256
_FEATURE_TILE = 16


class _Window(NamedTuple):
    """A record of the kernels' `windows`, which is (N, 2): a crop's sample and its paste source."""

    pixels: int
    pixel_pitch: int
    labels: int
    features: int
    feature_height: int
    feature_width: int
    sample_height: int
    sample_width: int
    source_y: int
    source_x: int
    source_height: int
    source_width: int
    target_y: int
    target_x: int
    target_height: int
    target_width: int
    unrotated_side: int
    # The flips and the rotation, as a matrix of multiples of 1 / MATRIX_SCALE.
    row_per_y: int
    row_per_x: int
    column_per_y: int
    column_per_x: int


WINDOW_SIZE = tl.constexpr(len(_Window._fields))
# Each pair is two fields: the vertical, then the horizontal.
(PIXELS, PIXEL_PITCH, LABELS, FEATURES, FEATURE_HW, SAMPLE_HW, SOURCE_YX, SOURCE_HW, TARGET_YX,
 TARGET_HW, UNROTATED_SIDE, MATRIX) = (tl.constexpr(_Window._fields.index(name)) for name in (
    "pixels", "pixel_pitch", "labels", "features", "feature_height", "sample_height", "source_y",
    "source_height", "target_y", "target_height", "unrotated_side", "row_per_y"))
MATRIX_SCALE = tl.constexpr(1 << 24)

# The rows of a crop's `jitter`, which is (7, 4). The color matrix comes first.
SKY_ATTENUATION = tl.constexpr(4)
NOISE_CHANNELS = tl.constexpr(5)
"""The channel whose noise each channel receives."""
SCALARS = tl.constexpr(6)
"""The sky's class id, the sky tint's strength in the top row, the tone and the noise amplitude."""


@triton.jit
def load_pair(window, index):
    return load_field(window, index), load_field(window, index + 1)


@triton.jit
def undo_orientation(window, rows, columns, side):
    """Return the fractional coordinates that pixels had before the flips and the rotation."""
    y = (rows - 0.5 * (side - 1)) * (1.0 / MATRIX_SCALE)
    x = (columns - 0.5 * (side - 1)) * (1.0 / MATRIX_SCALE)
    center = 0.5 * (load_field(window, UNROTATED_SIDE) - 1)
    row_per_y, row_per_x = load_pair(window, MATRIX)
    column_per_y, column_per_x = load_pair(window, MATRIX + 2)
    return center + y * row_per_y + x * row_per_x, center + y * column_per_y + x * column_per_x


@triton.jit
def locate_nearest(indices, size, source_size):
    scale = tl.div_rn(source_size.to(tl.float32), size.to(tl.float32))
    return tl.minimum(((indices + 0.5) * scale).to(tl.int32), source_size - 1)


@triton.jit
def sample_window(window, rows, columns, CHANNELS: tl.constexpr):
    """Return the (TILE, 4) pixels in [0, 1] and the (TILE, 1) labels at positions in the crop."""
    source_y, source_x = load_pair(window, SOURCE_YX)
    source_height, source_width = load_pair(window, SOURCE_HW)
    target_y, target_x = load_pair(window, TARGET_YX)
    height, width = load_pair(window, TARGET_HW)
    rows, columns = rows - target_y, columns - target_x
    nearest_rows, nearest_columns = tl.floor(rows + 0.5), tl.floor(columns + 0.5)
    mask = is_inside(nearest_rows.to(tl.int32), nearest_columns.to(tl.int32), height, width)
    label_rows = source_y + locate_nearest(nearest_rows, height, source_height)
    label_columns = source_x + locate_nearest(nearest_columns, width, source_width)
    label_offsets = label_rows * load_field(window, SAMPLE_HW + 1) + label_columns
    labels = tl.load(load_address(window, LABELS) + label_offsets, mask, 0).to(tl.int32)

    channels = tl.arange(0, 4)[None, :]
    pixels, pitch = load_address(window, PIXELS) + channels, load_field(window, PIXEL_PITCH)
    first_rows, row_centers, row_radius = locate_filter(rows, height, source_height)
    first_columns, column_centers, column_radius = locate_filter(columns, width, source_width)
    total = tl.zeros((rows.shape[0], 4), tl.float32)
    total_weight = tl.zeros((rows.shape[0], 1), tl.float32)
    for y in range(tl.ceil(2 * row_radius).to(tl.int32)):
        row_weight = compute_filter_weight(first_rows + y, row_centers, row_radius, source_height)
        for x in range(tl.ceil(2 * column_radius).to(tl.int32)):
            weight = row_weight * compute_filter_weight(first_columns + x, column_centers,
                                                        column_radius, source_width)
            offsets = (first_rows + y) * pitch + (first_columns + x) * CHANNELS
            values = tl.load(pixels + offsets, mask & (weight > 0) & (channels < CHANNELS), 0)
            total += values.to(tl.float32) * weight
            total_weight += weight
    image = tl.where(mask, total / (255 * tl.where(mask, total_weight, 1.0)), PADDING_VALUE)
    return image, tl.where(mask, labels, IGNORE)


@triton.jit
def extract_channel(image, index):
    return tl.sum(tl.where(tl.arange(0, 4)[None, :] == index, image, 0.0), 1, keep_dims=True)


@triton.jit
def clamp_to_unit(values):
    return tl.minimum(tl.maximum(values, 0.0), 1.0)


@triton.jit
def apply_jitter(image, labels, jitter, row_fractions, noise):
    scalars = jitter + 4 * SCALARS
    top_strength = tl.load(scalars + 1)
    strengths = (top_strength + (0.1 - top_strength) * row_fractions) * extract_channel(image, 0)
    strengths = tl.where(labels.to(tl.float32) == tl.load(scalars), strengths, 0.0)
    image -= image * load_vector(jitter, SKY_ATTENUATION, 4) * strengths
    mixed = tl.zeros(image.shape, tl.float32)
    for index in tl.static_range(4):
        mixed += extract_channel(image, index) * load_vector(jitter, index, 4)
    mixed = clamp_to_unit(mixed)
    tones = tl.where(tl.arange(0, 4)[None, :] < 3, tl.load(scalars + 2), 0.0)
    mixed += (mixed * mixed - mixed) * tones
    return clamp_to_unit(mixed + (noise - 0.5) * tl.load(scalars + 3))


@jit_kernel
def render_crops(windows, is_pasted, jitters, images, labels, paste_masks, side, seed,
                 CHANNELS: tl.constexpr, TILE: tl.constexpr):
    """Render TILE pixels of the crop that program axis 1 selects. `images` is NHWC."""
    crop, pixels = tl.program_id(1), get_pixels(tl.program_id(0), TILE)
    window = windows + crop * (2 * WINDOW_SIZE)
    rows, columns = undo_orientation(window, pixels // side, pixels % side, side)
    image, class_ids = sample_window(window, rows, columns, CHANNELS)
    paste_mask = tl.zeros((TILE, 1), tl.float32)
    if tl.load(window + WINDOW_SIZE + PIXELS) != 0:
        pasted_image, pasted_ids = sample_window(window + WINDOW_SIZE, rows, columns, CHANNELS)
        paste_mask = tl.load(is_pasted + crop * 256 + pasted_ids).to(tl.float32)
        image = tl.where(paste_mask > 0, pasted_image, image)
        class_ids = tl.where(paste_mask > 0, pasted_ids, class_ids)
    channels = tl.arange(0, 4)[None, :]
    offsets, mask = crop.to(tl.int64) * side * side + pixels, pixels < side * side
    jitter = jitters + crop * (4 * SCALARS + 4)
    noise_channels = load_vector(jitter, NOISE_CHANNELS, 4).to(tl.int32)
    noise = tl.rand(seed, (offsets * 4 + noise_channels).to(tl.int32))
    image = apply_jitter(image, class_ids, jitter, (pixels // side) / (side - 1), noise)
    tl.store(images + offsets * CHANNELS + channels, image, mask & (channels < CHANNELS))
    tl.store(labels + offsets, class_ids.to(tl.uint8), mask)
    if paste_masks is not None:
        tl.store(paste_masks + offsets, paste_mask, mask)


@triton.jit
def locate_features(window, centers, axis):
    """Return two feature indices along `axis`, the second one's weight, and the inside mask."""
    offsets = centers + 0.5 - load_field(window, TARGET_YX + axis)
    scale = load_field(window, SOURCE_HW + axis) / load_field(window, TARGET_HW + axis)
    positions = load_field(window, SOURCE_YX + axis) + offsets * scale
    sample_size, size = load_field(window, SAMPLE_HW + axis), load_field(window, FEATURE_HW + axis)
    coordinates = tl.minimum(tl.maximum(positions / sample_size * size - 0.5, 0.0), size - 1.0)
    first = coordinates.to(tl.int32)
    mask = (positions >= 0) & (positions <= sample_size + 0.001)  # Allows for rounding.
    return first, tl.minimum(first + 1, size - 1), coordinates - first, mask


@jit_kernel
def render_features(windows, output, side, CHANNELS: tl.constexpr, PADDED: tl.constexpr,
                    TILE: tl.constexpr):
    """Sample the teacher features of the window that program axis 1 selects. `side` is in cells."""
    window, cells = windows + tl.program_id(1) * WINDOW_SIZE, get_pixels(tl.program_id(0), TILE)
    channels = tl.minimum(tl.arange(0, PADDED), CHANNELS - 1)[None, :]
    values = tl.zeros((TILE, PADDED), tl.float32)
    if tl.load(window + FEATURES) != 0:
        features = tl.load(window + FEATURES).to(tl.pointer_type(tl.float32)) + channels
        rows = (cells // side + 0.5) * FEATURE_STRIDE - 0.5
        columns = (cells % side + 0.5) * FEATURE_STRIDE - 0.5
        rows, columns = undo_orientation(window, rows, columns, side * FEATURE_STRIDE)
        top, bottom, row_weight, row_mask = locate_features(window, rows, 0)
        left, right, column_weight, column_mask = locate_features(window, columns, 1)
        pitch = load_field(window, FEATURE_HW + 1) * CHANNELS
        left, right = features + left * CHANNELS, features + right * CHANNELS
        upper = interpolate_loads(left + top * pitch, right + top * pitch, column_weight)
        lower = interpolate_loads(left + bottom * pitch, right + bottom * pitch, column_weight)
        values = tl.where(row_mask & column_mask, upper + (lower - upper) * row_weight, 0.0)
    offsets = (tl.program_id(1).to(tl.int64) * side * side + cells) * CHANNELS + channels
    tl.store(output + offsets, values, cells < side * side)


# fmt: on
def render_batch(cache: SampleCache, batch: Sequence[AugmentationParams]) -> Crop:
    """Return the stacked crops that `batch` describes. PyTorch's seed determines the noise."""
    # These references keep the addresses in `windows` valid until the kernels are enqueued.
    sources = _locate_sources(cache, batch)
    degradations = [batch[slot // 2].degradation for slot in sources]
    pixels = degrade_windows([source.get_pixels() for source in sources.values()], degradations)
    records = np.zeros((2 * len(batch), len(_Window._fields)), np.int64)
    for (slot, source), window_pixels in zip(sources.items(), pixels, strict=True):
        records[slot] = _encode_window(source, window_pixels, batch[slot // 2].crop)
    sample = sources[0].sample
    return _render_windows(upload_array(records, np.int64, sample.image.device), batch, sample)


class _Source(NamedTuple):
    sample: LoadedSample
    window: CropWindow

    def get_pixels(self) -> Tensor:
        (top, left), (height, width) = (
            self.window.source_yx.tolist(),
            self.window.source_hw.tolist(),
        )
        return self.sample.image[top : top + height, left : left + width]


def _locate_sources(cache: SampleCache, batch: Sequence[AugmentationParams]) -> dict[int, _Source]:
    """Return the source of slot 2 * i for each crop i, and of the next slot if it has a paste."""
    sources = {}
    for crop_index, params in enumerate(batch):
        indices = [params.sample_index, *([params.paste.sample_index] if params.paste else [])]
        for slot, sample_index in enumerate(indices, 2 * crop_index):
            sample = cache.get_sample(sample_index)
            sources[slot] = _Source(sample, locate_window(sample, params.crop))
    return sources


def _encode_window(source: _Source, pixels: Tensor, params: CropParams) -> _Window:
    labels, features = source.sample.labels, source.sample.teacher_features
    assert labels.is_contiguous() and source.sample.image.is_contiguous()
    assert features is None or (features.is_contiguous() and features.dtype == torch.float32)
    feature_fields = (0, 0, 0) if features is None else (features.data_ptr(), *features.shape[:2])
    addresses = pixels.data_ptr(), pixels.stride(0), labels.data_ptr()
    geometry = np.concatenate(source.window).tolist()
    orientation = _encode_orientation(params)
    return _Window._make([*addresses, *feature_fields, *labels.shape, *geometry, *orientation])


def _encode_orientation(params: CropParams) -> list[int]:
    cos, sin = (round(MATRIX_SCALE.value * f(params.angle)) for f in (math.cos, math.sin))
    row_sign, column_sign = -1 if params.vertical_flip else 1, -1 if params.flip else 1
    matrix = row_sign * cos, row_sign * sin, column_sign * -sin, column_sign * cos
    return [params.get_unrotated_side(), *matrix]


def _encode_jitter(jitter: ColorJitter | None) -> NDArray[np.float64]:
    rows = np.eye(SCALARS.value + 1, 4)
    rows[SCALARS.value, 0] = -1  # No pixel has this class id.
    if jitter is None:
        return rows
    rows[:3, :3] = jitter.color_matrix
    rows[NOISE_CHANNELS.value] = 0 if jitter.is_gray else range(4)
    rows[SCALARS.value, 2:] = jitter.tone, jitter.noise_amplitude or 0
    if tint := jitter.sky_tint:
        rows[SKY_ATTENUATION.value, :3] = tint.attenuation_rgb
        rows[SCALARS.value, :2] = tint.class_id, tint.top_strength
    return rows


def _render_windows(
    windows: Tensor, batch: Sequence[AugmentationParams], example: LoadedSample
) -> Crop:
    side, channels, device = batch[0].crop.side, example.image.shape[2], windows.device
    no_paste = np.zeros(256, bool)
    is_pasted = [params.paste.is_pasted if params.paste else no_paste for params in batch]
    jitters = [_encode_jitter(params.color_jitter) for params in batch]
    tables = upload_array(is_pasted, np.uint8, device), upload_array(jitters, np.float32, device)
    images = torch.empty((len(batch), side, side, channels), dtype=torch.float32, device=device)
    labels = torch.empty((len(batch), side, side), dtype=torch.uint8, device=device)
    masks = None if example.teacher_features is None else images.new_empty(labels.shape)
    grid, seed = (count_tiles(side * side, _TILE), len(batch)), torch.initial_seed() % 2**31
    outputs = images, labels, masks
    launch_kernel(render_crops, grid, windows, *tables, *outputs, side, seed, channels, _TILE)
    features = None
    if masks is not None and example.teacher_features is not None:
        features = _render_features(windows, masks, example.teacher_features.shape[2])
    return Crop(images.permute(0, 3, 1, 2), labels, features)


def _render_features(windows: Tensor, paste_masks: Tensor, channels: int) -> Tensor:
    """Blend the features of each crop's two windows by the pasted fraction of each cell."""
    fractions = functional.avg_pool2d(paste_masks, distillation.FEATURE_STRIDE)
    batch_size, side, _ = fractions.shape
    features = fractions.new_empty((batch_size, 2, side, side, channels))
    grid = count_tiles(side * side, _FEATURE_TILE), 2 * batch_size
    sizes = side, channels, triton.next_power_of_2(channels), _FEATURE_TILE
    launch_kernel(render_features, grid, windows, features, *sizes)
    return features[:, 0].lerp(features[:, 1], fractions[..., None])
