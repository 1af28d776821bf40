"""The 3x1 or 1x3 convs of a block's four branches, as one conv with block-diagonal matrices.

Each channel is read at its own branch's dilation. A depthwise branch's matrices are diagonal, which
wastes arithmetic, but tensor cores finish it in less time than the loads take.
"""

# Triton's kernel language is not typed Python, and the formatter would spread its signatures.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# fmt: off
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eadnet.gpu.kernels.block import BRANCH_COUNT
from eadnet.gpu.kernels.tiles import apply_prelu, load_matrix, load_vector
from eadnet.training.cuda.launch import (
    count_pixels,
    count_tiles,
    get_pixels,
    jit_kernel,
    launch_kernel,
    load_pixels,
    locate_pixels,
    store_pixels,
    store_sum,
)

_TILE = 64
_MAX_PARTIAL_COUNT = 256
"""Lower than for other kernels, because each partial sum has three matrices."""


@triton.jit
def load_tap(features, dilations, pixels, direction, pixel_count, axis_stride, axis_size,
             CHANNELS: tl.constexpr):
    """Load each channel at `direction` times its dilation along the axis, with zero padding."""
    branches = tl.arange(0, CHANNELS)[None, :] // (CHANNELS // BRANCH_COUNT)
    shifts = direction * tl.load(dilations + branches)
    positions = pixels // axis_stride % axis_size + shifts
    mask = (pixels < pixel_count) & (positions >= 0) & (positions < axis_size)
    return tl.load(locate_pixels(features, pixels + shifts * axis_stride, CHANNELS), mask, 0.0)


@jit_kernel
def compute_branch_conv(features, table, dilations, output, pixel_count, axis_stride, axis_size,
                        ACTIVATED: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    pixels = get_pixels(tl.program_id(0), TILE)
    dtype: tl.constexpr = features.dtype.element_ty
    total = tl.zeros((TILE, CHANNELS), tl.float32)
    for tap in tl.static_range(3):
        values = load_tap(features, dilations, pixels, tap - 1, pixel_count, axis_stride, axis_size,
                          CHANNELS)
        if ACTIVATED:
            slopes = load_vector(table, 3 * CHANNELS + 1, CHANNELS)
            values = apply_prelu(values.to(tl.float32), slopes).to(dtype)
        total = tl.dot(values, load_matrix(table, tap, CHANNELS, CHANNELS).to(dtype), total)
    total += load_vector(table, 3 * CHANNELS, CHANNELS)
    store_pixels(output, pixels, total, pixels < pixel_count)


@jit_kernel
def compute_branch_gradient(features, table, dilations, grad_output, grad_features, partials,
                            pixel_count, axis_stride, axis_size,
                            ACTIVATED: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    """Store the gradient of the features, and partial sums of the gradient of the two vectors."""
    dtype: tl.constexpr = features.dtype.element_ty
    grad_bias = tl.zeros((TILE, CHANNELS), tl.float32)
    grad_slopes = tl.zeros((TILE, CHANNELS), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(pixel_count, TILE), tl.num_programs(0)):
        pixels = get_pixels(tile, TILE)
        mask = pixels < pixel_count
        total = tl.zeros((TILE, CHANNELS), tl.float32)
        for tap in tl.static_range(3):
            gradient = load_tap(grad_output, dilations, pixels, 1 - tap, pixel_count, axis_stride,
                                axis_size, CHANNELS)
            matrix = load_matrix(table, tap, CHANNELS, CHANNELS).to(dtype)
            total = tl.dot(gradient, tl.trans(matrix), total)
        grad_bias += load_pixels(grad_output, pixels, mask, CHANNELS)
        if ACTIVATED:
            values = load_pixels(features, pixels, mask, CHANNELS)
            grad_slopes += total * tl.minimum(values, 0.0)
            total *= tl.where(values > 0, 1.0, load_vector(table, 3 * CHANNELS + 1, CHANNELS))
        store_pixels(grad_features, pixels, total, mask)
    first_row = tl.program_id(0) * (3 * CHANNELS + 2) + 3 * CHANNELS
    store_sum(partials, first_row, grad_bias)
    store_sum(partials, first_row + 1, grad_slopes)


@jit_kernel
def sum_matrix_gradients(features, table, dilations, grad_output, partials,
                         pixel_count, axis_stride, axis_size,
                         ACTIVATED: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    """Store partial sums of the gradient of the matrix that program axis 1 selects."""
    tap = tl.program_id(1)
    total = tl.zeros((CHANNELS, CHANNELS), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(pixel_count, TILE), tl.num_programs(0)):
        pixels = get_pixels(tile, TILE)
        values = load_tap(features, dilations, pixels, tap - 1, pixel_count, axis_stride, axis_size,
                          CHANNELS)
        gradient = tl.load(locate_pixels(grad_output, pixels, CHANNELS), pixels < pixel_count, 0.0)
        if ACTIVATED:
            slopes = load_vector(table, 3 * CHANNELS + 1, CHANNELS)
            values = apply_prelu(values.to(tl.float32), slopes).to(gradient.dtype)
        total = tl.dot(tl.trans(values), gradient, total)
    first_row = tl.program_id(0) * (3 * CHANNELS + 2) + tap * CHANNELS
    tl.store(locate_pixels(partials, first_row + tl.arange(0, CHANNELS)[:, None], CHANNELS), total)


# fmt: on
def apply_branch_convs(
    features: Tensor, vertical: Tensor, horizontal: Tensor, dilations: Tensor
) -> Tensor:
    """Apply each branch's 3x1 conv, PReLU and 1x3 conv to its quarter of (N, H, W, C) `features`.

    Args:
        features: The concatenated reductions.
        vertical: float32 (3 * C + 2, C): three (inputs, outputs) matrices, the bias and a row of
            padding. Only the diagonal blocks of the matrices' gradient are meaningful.
        horizontal: The same, but its last row is the slopes of the PReLU.
        dilations: int32 (2, branches): the vertical and the horizontal dilations.
    """
    hidden = _BranchConv.apply(features.contiguous(), vertical, dilations[0], False)
    output: Tensor = _BranchConv.apply(hidden, horizontal, dilations[1], True)
    return output


class _BranchConv(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, features: Tensor, table: Tensor, dilations: Tensor, is_horizontal: bool
    ) -> Tensor:
        _, height, width, channels = features.shape
        context.tile_count = count_tiles(count_pixels(features), _TILE)
        context.sizes = {
            "pixel_count": count_pixels(features),
            "axis_stride": 1 if is_horizontal else width,
            "axis_size": width if is_horizontal else height,
            "ACTIVATED": is_horizontal,
            "CHANNELS": channels,
            "TILE": _TILE,
        }
        inputs, output = (features, table, dilations), torch.empty_like(features)
        launch_kernel(compute_branch_conv, (context.tile_count,), *inputs, output, **context.sizes)
        context.save_for_backward(*inputs)
        return output

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        features, table, _ = context.saved_tensors
        inputs, sizes = (*context.saved_tensors, grad_output.contiguous()), context.sizes
        count = min(context.tile_count, _MAX_PARTIAL_COUNT)
        grad_features, partials = torch.empty_like(features), table.new_empty((count, *table.shape))
        # Without pipelining, the loop's loads fit the shared memory of every supported GPU.
        options = sizes | {"num_stages": 1}
        launch_kernel(
            compute_branch_gradient, (count,), *inputs, grad_features, partials, **options
        )
        launch_kernel(sum_matrix_gradients, (count, 3), *inputs, partials, **sizes)
        return grad_features, partials.sum(0), None, None
