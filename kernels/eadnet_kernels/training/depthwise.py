"""The depthwise 3x3 conv."""

from collections.abc import Callable
from functools import partial

import halide as hl

from eadnet_kernels.abi import CHANNEL_GROUP
from eadnet_kernels.training.builder import (
    EXACT,
    TrainingBuilder,
    c,
    ci,
    clamp_index,
    co,
    define_func,
    k,
    x,
    y,
)

OFFSETS = [(dx, dy) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]


def generate_forward(builder: TrainingBuilder, stride: int) -> None:
    source, weights, bias = builder.add_features(), builder.add_weights(), builder.add_weights()
    read = _define_padded(builder, source, source, 1)
    window = [read(stride * x + dx, stride * y + dy) for dx, dy in OFFSETS]
    _add_conv_output(builder, bias[c], window, weights)


def generate_backward(builder: TrainingBuilder, stride: int) -> None:
    """Outputs `addend` plus the source's gradient. Sums the weights' and the bias's gradients."""
    grad_output, source, addend = (builder.add_features() for _ in range(3))
    read = _define_padded(builder, grad_output, source, stride)
    window = [read(x - dx, y - dy) for dx, dy in OFFSETS]
    _add_conv_output(builder, addend[c, x, y], window, builder.add_weights())
    terms = [*(value * source[c, x, y] for value in window), read(x, y)]
    sums = builder.sum_over_chunk(terms, source, builder.lanes)
    tap_count = len(OFFSETS)
    builder.add_sum(sums[c / tap_count, c % tap_count]).update().unroll(c, tap_count, EXACT)
    builder.add_sum(sums[c, tap_count]).update().vectorize(c, CHANNEL_GROUP, EXACT)


def _define_padded(
    builder: TrainingBuilder, values: hl.ImageParam, source: hl.ImageParam, spacing: int
) -> Callable[[hl.Expr, hl.Expr], hl.Expr]:
    """Put `values` at every `spacing`-th pixel of `source`, with zeros between and around them.

    Return a function that reads channel `c` at (x, y). Each vector of channels has its own plane,
    so a row of it is contiguous.
    """
    lanes = builder.lanes
    is_x_valid, column = clamp_index(x, source.dim(1).extent())
    is_y_valid, row = clamp_index(y, source.dim(2).extent())
    is_valid = is_x_valid & is_y_valid & (x % spacing == 0) & (y % spacing == 0)
    value = values[co * lanes + ci, column / spacing, row / spacing] * hl.f32(is_valid)
    padded = define_func(value, ci, x, y, co).compute_root().never_partition_all()
    padded.bound(ci, 0, lanes).reorder(ci, co, x, y).vectorize(ci)
    padded.unroll(co, CHANNEL_GROUP // lanes, EXACT)
    return lambda x, y: padded[c % lanes, x, y, c / lanes]


def _add_conv_output(
    builder: TrainingBuilder, initial: hl.Expr, window: list[hl.Expr], weights: hl.ImageParam
) -> None:
    table = define_func(weights[c * len(OFFSETS) + k], c, k).compute_root()
    table.bound(k, 0, len(OFFSETS)).reorder(k, c).unroll(k)
    products = (table[c, index] * value for index, value in enumerate(window))
    output = builder.add_output(sum(products, initial))
    # Traverse a row with one vector of channels, so that the nine weights stay in registers.
    output.split(c, co, ci, builder.lanes, EXACT).reorder(ci, x, co, y).vectorize(ci)


GENERATORS = {
    f"{name}_{stride}": partial(generator, stride=stride)
    for name, generator in {
        "depthwise": generate_forward,
        "depthwise_backward": generate_backward,
    }.items()
    for stride in (1, 2)
}
