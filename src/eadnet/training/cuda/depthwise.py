"""A depthwise 3x3 conv and its gradients. `height` and `width` are the output's."""

# Triton's kernel language is not typed Python, and the formatter would spread its signatures.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# fmt: off
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eadnet.gpu.kernels.tiles import is_inside, load_vector
from eadnet.training.cuda.launch import (
    count_pixels,
    count_tiles,
    get_pixels,
    jit_kernel,
    launch_kernel,
    load_pixels,
    store_pixels,
    store_sum,
)

_TILE_ELEMENTS = 2048
_MAX_PARTIAL_COUNT = 128
"""Lower than for other kernels, because each partial sum takes ten programs."""
BIAS = tl.constexpr(9)
"""The row of `table` after the nine taps."""


@triton.jit
def split_pixels(pixels, height, width):
    """Return the index in the batch, the row and the column of each pixel."""
    batch_rows = pixels // width
    return batch_rows // height, batch_rows % height, pixels % width


@triton.jit
def load_positions(features, images, rows, columns, mask, height, width, CHANNELS: tl.constexpr):
    pixels = (images * height + rows) * width + columns
    return load_pixels(features, pixels, mask & is_inside(rows, columns, height, width), CHANNELS)


@jit_kernel
def compute_depthwise(features, table, output, pixel_count, source_height, source_width, height,
                      width, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    pixels = get_pixels(tl.program_id(0), TILE)
    images, rows, columns = split_pixels(pixels, height, width)
    mask = pixels < pixel_count
    total = tl.zeros((TILE, CHANNELS), tl.float32) + load_vector(table, BIAS, CHANNELS)
    for tap in tl.static_range(9):
        values = load_positions(features, images, STRIDE * rows + (tap // 3 - 1),
                                STRIDE * columns + (tap % 3 - 1), mask, source_height, source_width,
                                CHANNELS)
        total += values * load_vector(table, tap, CHANNELS)
    store_pixels(output, pixels, total, mask)


@jit_kernel
def compute_depthwise_gradient(grad_output, table, grad_features, pixel_count, source_height,
                               source_width, height, width,
                               STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    """`pixel_count` is that of the features."""
    pixels = get_pixels(tl.program_id(0), TILE)
    images, rows, columns = split_pixels(pixels, source_height, source_width)
    total = tl.zeros((TILE, CHANNELS), tl.float32)
    for tap in tl.static_range(9):
        center_rows, center_columns = rows + (1 - tap // 3), columns + (1 - tap % 3)
        mask = (pixels < pixel_count) & ((center_rows | center_columns) & (STRIDE - 1) == 0)
        gradient = load_positions(grad_output, images, center_rows // STRIDE,
                                  center_columns // STRIDE, mask, height, width, CHANNELS)
        total += gradient * load_vector(table, tap, CHANNELS)
    store_pixels(grad_features, pixels, total, pixels < pixel_count)


@jit_kernel
def sum_tap_gradients(features, grad_output, partials, pixel_count, source_height, source_width,
                      height, width,
                      STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    """Store partial sums of the gradient of the row of `table` that program axis 0 selects."""
    tap = tl.program_id(0)  # Adjacent programs read the same pixels, which the cache then holds.
    total = tl.zeros((TILE, CHANNELS), tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(pixel_count, TILE), tl.num_programs(1)):
        pixels = get_pixels(tile, TILE)
        images, rows, columns = split_pixels(pixels, height, width)
        mask = pixels < pixel_count
        values = load_positions(features, images, STRIDE * rows + (tap // 3 - 1),
                                STRIDE * columns + (tap % 3 - 1), mask, source_height, source_width,
                                CHANNELS)
        gradient = load_pixels(grad_output, pixels, mask, CHANNELS)
        total += gradient * tl.where(tap == BIAS, 1.0, values)
    store_sum(partials, tl.program_id(1) * (BIAS + 1) + tap, total)


# fmt: on
def apply_depthwise(features: Tensor, table: Tensor, stride: int) -> Tensor:
    """Convolve (N, H, W, C) `features`. `table` is float32 (10, C): nine taps and the bias."""
    output: Tensor = _Depthwise.apply(features.contiguous(), table, stride)
    return output


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, table: Tensor, stride: int) -> Tensor:
        batch_size, source_height, source_width, channels = features.shape
        height, width = count_tiles(source_height, stride), count_tiles(source_width, stride)
        tile = _TILE_ELEMENTS // channels
        context.sizes = source_height, source_width, height, width, stride, channels, tile
        output = features.new_empty((batch_size, height, width, channels))
        pixel_count = count_pixels(output)
        grid = (count_tiles(pixel_count, tile),)
        launch_kernel(compute_depthwise, grid, features, table, output, pixel_count, *context.sizes)
        context.save_for_backward(features, table)
        return output

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        features, table = context.saved_tensors
        grad_output, grad_features = grad_output.contiguous(), torch.empty_like(features)
        sizes, tile = context.sizes, context.sizes[-1]
        arguments = grad_output, table, grad_features, count_pixels(features), *sizes
        grid = (count_tiles(count_pixels(features), tile),)
        launch_kernel(compute_depthwise_gradient, grid, *arguments)
        partial_count = min(count_tiles(count_pixels(grad_output), tile), _MAX_PARTIAL_COUNT)
        partials = table.new_empty((partial_count, *table.shape))
        arguments = features, grad_output, partials, count_pixels(grad_output), *sizes
        launch_kernel(sum_tap_gradients, (len(table), partial_count), *arguments)
        return grad_features, partials.sum(0), None
