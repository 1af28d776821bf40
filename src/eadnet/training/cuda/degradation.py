"""Blur, sharpening and JPEG artifacts for all the windows of a batch, in two launches.

The results approximate Pillow's in `augmentation.photometric`. They differ in intermediate
rounding, and JPEG's chroma is not interpolated across the borders of its 16x16 blocks.
"""

# Triton's kernel language is not typed Python, and the formatter would spread its signatures.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# fmt: off
import io
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from eadnet.gpu.kernels.resampling import round_half_even
from eadnet.gpu.kernels.tiles import load_matrix
from eadnet.training.augmentation.photometric import Degradation
from eadnet.training.cuda.launch import count_tiles, launch_kernel, upload_array

BLOCK = tl.constexpr(16)
SHARPEN_THRESHOLD = tl.constexpr(3)
"""Pillow's default: smaller differences from the blurred image are not amplified."""


class _Job(NamedTuple):
    source: int
    source_pitch: int
    output: int
    height: int
    width: int
    radius: int
    sharpen_percent: int
    jpeg_quality: int


JOB_SIZE = tl.constexpr(len(_Job._fields))
SOURCE, SOURCE_PITCH, OUTPUT, HEIGHT, WIDTH, RADIUS, SHARPEN_PERCENT, JPEG_QUALITY = map(
    tl.constexpr, range(len(_Job._fields)))
FILTER_RADIUS = tl.constexpr(3)


@triton.jit
def load_field(record, index):
    return tl.load(record + index).to(tl.int32)


@triton.jit
def load_address(record, index):
    return tl.load(record + index).to(tl.pointer_type(tl.uint8))


@triton.jit
def round_pixels(values):
    return round_half_even(tl.minimum(tl.maximum(values, 0.0), 255.0))


@triton.jit
def reflect_indices(indices, size):
    indices = tl.maximum(indices, -1 - indices)
    return tl.maximum(tl.minimum(indices, 2 * size - 1 - indices), 0)


@triton.jit
def filter_windows(jobs, filters, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    """Copy the window that program axis 1 selects, with its blur or sharpening."""
    job = jobs + tl.program_id(1) * JOB_SIZE
    height, width = load_field(job, HEIGHT), load_field(job, WIDTH)
    source, pitch = load_address(job, SOURCE), load_field(job, SOURCE_PITCH)
    weights = filters + tl.program_id(1) * (2 * FILTER_RADIUS + 1) + FILTER_RADIUS
    radius, percent = load_field(job, RADIUS), load_field(job, SHARPEN_PERCENT)
    offsets = tl.program_id(0) * TILE + tl.arange(0, TILE)
    rows, columns = offsets // CHANNELS // width, offsets // CHANNELS % width
    source, mask = source + offsets % CHANNELS, rows < height
    total = tl.zeros((TILE,), tl.float32)
    for y in range(-radius, radius + 1):
        row_pointers = source + reflect_indices(rows + y, height) * pitch
        for x in range(-radius, radius + 1):
            values = tl.load(row_pointers + reflect_indices(columns + x, width) * CHANNELS, mask, 0)
            total += values.to(tl.float32) * (tl.load(weights + y) * tl.load(weights + x))
    result = round_pixels(total)
    if percent > 0:
        center = tl.load(source + rows * pitch + columns * CHANNELS, mask, 0).to(tl.float32)
        detail = tl.where(tl.abs(center - result) > SHARPEN_THRESHOLD, center - result, 0.0)
        result = round_pixels(center + (detail * percent / 100).to(tl.int32))
    tl.store(load_address(job, OUTPUT) + offsets, result.to(tl.uint8), mask)


@triton.jit
def transform_block(block, matrices, index):
    """Return `matrix @ block @ matrix.T`."""
    matrix = load_matrix(matrices, index, BLOCK, BLOCK)
    product = tl.dot(matrix, block, input_precision="ieee")
    return tl.dot(product, tl.trans(matrix), input_precision="ieee")


@triton.jit
def quantize_plane(block, transforms, steps, IS_CHROMA: tl.constexpr):
    """Encode and decode a zero-centered plane."""
    step = load_matrix(steps, IS_CHROMA, BLOCK, BLOCK)
    coefficients = transform_block(block, transforms, 2 * IS_CHROMA)
    quantized = tl.floor(coefficients / step + 0.5) * step
    return transform_block(quantized, transforms, 2 * IS_CHROMA + 1)


@triton.jit
def compress_windows(jobs, transforms, step_tables, CHANNELS: tl.constexpr):
    """Apply JPEG's loss in place to the first three channels of one block of one window."""
    job = jobs + tl.program_id(1) * JOB_SIZE
    height, width = load_field(job, HEIGHT), load_field(job, WIDTH)
    quality, block_count = load_field(job, JPEG_QUALITY), tl.cdiv(width, BLOCK)
    top, left = tl.program_id(0) // block_count * BLOCK, tl.program_id(0) % block_count * BLOCK
    if (quality > 0) & (top < height):
        rows, columns = top + tl.arange(0, BLOCK)[:, None], left + tl.arange(0, BLOCK)[None, :]
        pixels = tl.minimum(rows, height - 1) * width + tl.minimum(columns, width - 1)
        pointers = load_address(job, OUTPUT) + pixels * CHANNELS
        red = tl.load(pointers).to(tl.float32)
        green, blue = tl.load(pointers + 1).to(tl.float32), tl.load(pointers + 2).to(tl.float32)
        steps = step_tables + quality * (2 * BLOCK * BLOCK)
        luma = 0.299 * red + 0.587 * green + 0.114 * blue
        blue_difference = 1.772 * quantize_plane((blue - luma) / 1.772, transforms, steps, 1)
        red_difference = 1.402 * quantize_plane((red - luma) / 1.402, transforms, steps, 1)
        luma = round_pixels(quantize_plane(round_pixels(luma) - 128, transforms, steps, 0) + 128)
        green = luma - (0.299 * red_difference + 0.114 * blue_difference) / 0.587
        mask = (rows < height) & (columns < width)
        tl.debug_barrier()  # Other warps may not have loaded these pixels yet.
        tl.store(pointers, round_pixels(luma + red_difference).to(tl.uint8), mask)
        tl.store(pointers + 1, round_pixels(green).to(tl.uint8), mask)
        tl.store(pointers + 2, round_pixels(luma + blue_difference).to(tl.uint8), mask)


# fmt: on
def degrade_windows(windows: Sequence[Tensor], degradations: Sequence[Degradation]) -> list[Tensor]:
    """Return each uint8 (H, W, C) window with its degradation. Only rows may be strided."""
    results, jobs, filters = [], [], []
    for window, degradation in zip(windows, degradations, strict=True):
        if not any(degradation):
            results.append(window)
            continue
        results.append(window.new_empty(window.shape))
        sharpen_radius, percent = degradation.unsharp_mask or (0, 0)
        deviation = degradation.blur_radius or sharpen_radius
        height, width, _ = window.shape
        addresses = window.data_ptr(), window.stride(0), results[-1].data_ptr()
        radius = FILTER_RADIUS.value if deviation else 0
        jobs.append(_Job(*addresses, height, width, radius, percent, degradation.jpeg_quality or 0))
        filters.append(_build_gaussian_filter(deviation))
    if jobs:
        _launch_jobs(jobs, filters, windows[0].shape[2], windows[0].device)
    return results


def _launch_jobs(
    jobs: list[_Job], filters: list[NDArray[np.float64]], channels: int, device: torch.device
) -> None:
    records, tile = upload_array(jobs, np.int64, device), 1024
    tile_count = max(count_tiles(job.height * job.width * channels, tile) for job in jobs)
    weights = upload_array(filters, np.float32, device)
    launch_kernel(filter_windows, (tile_count, len(jobs)), records, weights, channels, tile)
    if any(job.jpeg_quality for job in jobs):
        side = BLOCK.value
        count = max(count_tiles(job.height, side) * count_tiles(job.width, side) for job in jobs)
        tables = _get_jpeg_tables(device)
        launch_kernel(compress_windows, (count, len(jobs)), records, *tables, channels)


def _build_gaussian_filter(deviation: float) -> NDArray[np.float64]:
    """Return Pillow's three passes of a fractional box filter, for a deviation up to 1.41."""
    box = np.array([1, -2, 1]) * deviation**2 / 6 + [0, 1, 0]
    return np.convolve(np.convolve(box, box), box)


@cache
def _get_jpeg_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the transforms (4, 16, 16) and each quality's quantization steps (101, 2, 16, 16).

    Luma has four 8x8 DCTs. Chroma has one, of 2x2 means, and is upsampled by a triangle filter.
    """
    dct = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8) / 2
    dct[0] /= np.sqrt(2)
    positions = np.clip(np.arange(16) / 2 - 0.25, 0, 7)
    upsampling = np.maximum(0, 1 - abs(positions[:, None] - np.arange(8)))
    luma = np.kron(np.eye(2), dct)
    chroma_forward = np.pad(dct.repeat(2, axis=1) / 2, ((0, 8), (0, 0)))
    chroma_inverse = np.pad(upsampling @ dct.T, ((0, 0), (0, 8)))
    transforms = [luma, luma.T, chroma_forward, chroma_inverse]
    steps = [_read_quantization_steps(quality) for quality in range(101)]
    return upload_array(transforms, np.float32, device), upload_array(steps, np.float32, device)


def _read_quantization_steps(quality: int) -> NDArray[np.int64]:
    encoded = io.BytesIO()
    Image.new("RGB", (1, 1)).save(encoded, "JPEG", quality=quality)
    tables = Image.open(encoded).quantization  # type: ignore[attr-defined]
    return np.tile(np.reshape([tables[0], tables[1]], (2, 8, 8)), (1, 2, 2))
