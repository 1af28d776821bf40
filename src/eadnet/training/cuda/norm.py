"""BatchNorm in training mode, fused with channel dropout, a residual connection and PReLU."""

# Triton's kernel language is not typed Python, and the formatter would spread its signatures.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# fmt: off
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from eadnet.gpu.kernels.tiles import apply_prelu, load_vector
from eadnet.training.cuda.launch import (
    MAX_PARTIAL_COUNT,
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
_STATISTICS_CHANNELS = 4

# The rows of `table`, and of its gradient. A norm without PReLU has no third row.
SCALE = tl.constexpr(0)
BIAS = tl.constexpr(1)
SLOPES = tl.constexpr(2)


@jit_kernel
def sum_moments(features, partials, pixel_count, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    """Sum the differences from the first pixel and their squares, which avoids cancellation."""
    origin = load_vector(features, 0, CHANNELS).to(tl.float32)
    total, squares = tl.zeros((TILE, CHANNELS), tl.float32), tl.zeros((TILE, CHANNELS), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(pixel_count, TILE), tl.num_programs(0)):
        pixels = get_pixels(tile, TILE)
        mask = pixels < pixel_count
        values = tl.where(mask, load_pixels(features, pixels, mask, CHANNELS) - origin, 0.0)
        total += values
        squares += values * values
    store_sum(partials, 2 * tl.program_id(0), total)
    store_sum(partials, 2 * tl.program_id(0) + 1, squares)


@jit_kernel
def compute_statistics(features, partials, statistics, running_mean, running_variance,
                       partial_count, pixel_count, momentum, epsilon, channel_count,
                       MAX_PARTIALS: tl.constexpr, TILE: tl.constexpr):
    """Store TILE channels' means and inverse deviations, and update their running statistics."""
    channels = tl.program_id(0) * TILE + tl.arange(0, TILE)
    indices = tl.arange(0, MAX_PARTIALS)[:, None]
    pointers = partials + 2 * indices * channel_count + channels[None, :]
    shift = tl.sum(tl.load(pointers, indices < partial_count, 0.0), 0) / pixel_count
    squares = tl.sum(tl.load(pointers + channel_count, indices < partial_count, 0.0), 0)
    mean = tl.load(features + channels).to(tl.float32) + shift
    variance = tl.maximum(squares / pixel_count - shift * shift, 0.0)
    tl.store(statistics + channels, mean)
    tl.store(statistics + channel_count + channels, tl.rsqrt(variance + epsilon))
    unbiased = variance * pixel_count / tl.maximum(pixel_count - 1, 1)
    old_mean, old_variance = tl.load(running_mean + channels), tl.load(running_variance + channels)
    tl.debug_barrier()  # Several warps load each value, and must do so before one replaces it.
    tl.store(running_mean + channels, old_mean + momentum * (mean - old_mean))
    tl.store(running_variance + channels, old_variance + momentum * (unbiased - old_variance))


@triton.jit
def evaluate_norm(features, statistics, table, dropout_mask, residual, pixels, mask, image_size,
                  CHANNELS: tl.constexpr):
    """Return the standardized features, the dropout factors, and PReLU's input."""
    centered = load_pixels(features, pixels, mask, CHANNELS) - load_vector(statistics, 0, CHANNELS)
    standardized = centered * load_vector(statistics, 1, CHANNELS)
    factors = tl.full((1, 1), 1.0, tl.float32)
    if dropout_mask is not None:
        factors = load_pixels(dropout_mask, pixels // image_size, mask, CHANNELS)
    values = standardized * load_vector(table, SCALE, CHANNELS) + load_vector(table, BIAS, CHANNELS)
    values *= factors
    if residual is not None:
        values += load_pixels(residual, pixels, mask, CHANNELS)
    return standardized, factors, values


@jit_kernel
def compute_norm(features, statistics, table, dropout_mask, residual, output, pixel_count,
                 image_size, ACTIVATED: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    pixels = get_pixels(tl.program_id(0), TILE)
    mask = pixels < pixel_count
    _, _, values = evaluate_norm(features, statistics, table, dropout_mask, residual, pixels, mask,
                                 image_size, CHANNELS)
    if ACTIVATED:
        values = apply_prelu(values, load_vector(table, SLOPES, CHANNELS))
    store_pixels(output, pixels, values, mask)


@jit_kernel
def sum_norm_gradients(features, statistics, table, dropout_mask, residual, grad_output, partials,
                       pixel_count, image_size,
                       ACTIVATED: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    grad_scale = tl.zeros((TILE, CHANNELS), tl.float32)
    grad_bias = tl.zeros((TILE, CHANNELS), tl.float32)
    grad_slopes = tl.zeros((TILE, CHANNELS), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(pixel_count, TILE), tl.num_programs(0)):
        pixels = get_pixels(tile, TILE)
        mask = pixels < pixel_count
        standardized, factors, values = evaluate_norm(features, statistics, table, dropout_mask,
                                                      residual, pixels, mask, image_size, CHANNELS)
        gradient = load_pixels(grad_output, pixels, mask, CHANNELS)
        if ACTIVATED:
            grad_slopes += gradient * tl.minimum(values, 0.0)
            gradient *= tl.where(values > 0, 1.0, load_vector(table, SLOPES, CHANNELS))
        grad_scale += gradient * factors * standardized
        grad_bias += gradient * factors
    first_row = tl.program_id(0) * (3 if ACTIVATED else 2)
    store_sum(partials, first_row + SCALE, grad_scale)
    store_sum(partials, first_row + BIAS, grad_bias)
    if ACTIVATED:
        store_sum(partials, first_row + SLOPES, grad_slopes)


@jit_kernel
def compute_norm_gradient(features, statistics, table, dropout_mask, residual, grad_output,
                          grad_table, grad_features, grad_residual, pixel_count, image_size,
                          ACTIVATED: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    pixels = get_pixels(tl.program_id(0), TILE)
    mask = pixels < pixel_count
    standardized, factors, values = evaluate_norm(features, statistics, table, dropout_mask,
                                                  residual, pixels, mask, image_size, CHANNELS)
    gradient = load_pixels(grad_output, pixels, mask, CHANNELS)
    if ACTIVATED:
        gradient *= tl.where(values > 0, 1.0, load_vector(table, SLOPES, CHANNELS))
    if residual is not None:
        store_pixels(grad_residual, pixels, gradient, mask)
    sums = load_vector(grad_table, BIAS, CHANNELS)
    sums = sums + standardized * load_vector(grad_table, SCALE, CHANNELS)
    gain = load_vector(table, SCALE, CHANNELS) * load_vector(statistics, 1, CHANNELS)
    store_pixels(grad_features, pixels, gain * (gradient * factors - sums / pixel_count), mask)


# fmt: on
def apply_norm(
    features: Tensor,
    table: Tensor,
    norm: nn.BatchNorm2d,
    dropout_mask: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Return PReLU(BatchNorm(features) * dropout_mask + residual).

    Args:
        features: (N, H, W, C), where C is a power of two.
        table: float32 (2 or 3, C): the scales, the biases and, if there is a PReLU, its slopes.
        norm: The module whose running statistics are updated. Its parameters are not read.
        dropout_mask: float32 (N, C) factors.
        residual: The shape and dtype of `features`.
    """
    features = features.contiguous()
    statistics = _measure_statistics(features.detach(), norm)
    output: Tensor = _Norm.apply(features, statistics, table, dropout_mask, residual)
    return output


def _measure_statistics(features: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """Return float32 (2, C): each channel's mean and inverse standard deviation."""
    pixel_count, channels = count_pixels(features), features.shape[3]
    tile = _TILE_ELEMENTS // channels
    partial_count = min(count_tiles(pixel_count, tile), MAX_PARTIAL_COUNT)
    partials = features.new_empty((partial_count, 2, channels), dtype=torch.float32)
    statistics = partials.new_empty((2, channels))
    launch_kernel(sum_moments, (partial_count,), features, partials, pixel_count, channels, tile)
    launch_kernel(
        compute_statistics,
        (channels // _STATISTICS_CHANNELS,),
        *(features, partials, statistics, norm.running_mean, norm.running_var),
        *(partial_count, pixel_count, norm.momentum, norm.eps, channels),
        MAX_PARTIALS=MAX_PARTIAL_COUNT,
        TILE=_STATISTICS_CHANNELS,
    )
    return statistics


def _get_sizes(features: Tensor, table: Tensor) -> tuple[int, dict[str, Any]]:
    """Return the tile count and the size arguments of the kernels."""
    _, height, width, channels = features.shape
    pixel_count, tile = count_pixels(features), _TILE_ELEMENTS // channels
    sizes = {"pixel_count": pixel_count, "image_size": height * width}
    constants = {"ACTIVATED": len(table) == 3, "CHANNELS": channels, "TILE": tile}
    return count_tiles(pixel_count, tile), sizes | constants


class _Norm(torch.autograd.Function):
    """Its inputs are the first five arguments of `compute_norm`."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Tensor:
        features, _, table, _, _ = inputs
        tile_count, sizes = _get_sizes(features, table)
        output = torch.empty_like(features)
        launch_kernel(compute_norm, (tile_count,), *inputs, output, **sizes)
        context.save_for_backward(*inputs)
        return output

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        features, _, table, _, residual = context.saved_tensors
        inputs = *context.saved_tensors, grad_output.contiguous()
        tile_count, sizes = _get_sizes(features, table)
        partials = table.new_empty((min(tile_count, MAX_PARTIAL_COUNT), *table.shape))
        launch_kernel(sum_norm_gradients, (len(partials),), *inputs, partials, **sizes)
        grad_table, grad_features = partials.sum(0), torch.empty_like(features)
        grad_residual = None if residual is None else torch.empty_like(residual)
        gradients = grad_table, grad_features, grad_residual
        launch_kernel(compute_norm_gradient, (tile_count,), *inputs, *gradients, **sizes)
        return grad_features, None, grad_table, None, grad_residual
