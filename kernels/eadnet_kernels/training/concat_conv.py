"""ConcatConv's max-pool, and the patches (im2col) that turn its conv into a matrix product."""

from functools import partial
from itertools import product

import halide as hl

from eadnet_kernels.abi import CHANNEL_GROUP, CONCAT_CONV_WIDTHS, IMAGE_CHANNEL_COUNTS
from eadnet_kernels.training.builder import TrainingBuilder, c, ci, clamp_index, co, x, y

POOL_OFFSETS = [(dx, dy) for dy in (0, 1) for dx in (0, 1)]


def generate_patches(builder: TrainingBuilder, channels: int) -> None:
    """Outputs the nine taps of each output pixel, concatenated along the channels."""
    source = builder.add_features()
    tap = c / channels
    is_x_valid, column = clamp_index(2 * x + tap % 3 - 1, source.dim(1).extent())
    is_y_valid, row = clamp_index(2 * y + tap / 3 - 1, source.dim(2).extent())
    value = hl.select(is_x_valid, hl.likely(source[c % channels, column, row]), 0.0)
    output = builder.add_output(value * hl.f32(is_y_valid)).bound(c, 0, 9 * channels)

    output.split(c, co, ci, channels).unroll(co).never_partition([y])
    if channels % 4 == 0:
        output.vectorize(ci, min(channels, CHANNEL_GROUP))
    else:
        output.unroll(ci)


def generate_pool(builder: TrainingBuilder, channels: int) -> None:
    output = builder.add_output(hl.max(*_read_pool_window(builder.add_features(), x, y)))
    output.bound(c, 0, channels).vectorize(c, min(channels, CHANNEL_GROUP))


def generate_backward(builder: TrainingBuilder, channels: int) -> None:
    """Outputs the source's gradient, from those of its patches and of its max-pool."""
    grad_patches, grad_pooled, source = (builder.add_features() for _ in range(3))
    window = _read_pool_window(source, x / 2, y / 2)
    maximum = hl.max(*window)
    argmax = hl.i32(len(window) - 1)
    for index in reversed(range(len(window) - 1)):  # The first maximum wins, as in PyTorch.
        argmax = hl.select(window[index] == maximum, index, argmax)
    grad_source = hl.select(argmax == y % 2 * 2 + x % 2, grad_pooled[c, x / 2, y / 2], 0.0)
    columns = _find_patches(x, grad_patches.dim(1).extent())
    rows = _find_patches(y, grad_patches.dim(2).extent())
    for (column, x_tap, x_mask), (row, y_tap, y_mask) in product(columns, rows):
        channel = (3 * y_tap + x_tap) * channels + c
        grad_source += grad_patches[channel, column, row] * (x_mask * y_mask)
    builder.add_output(grad_source).bound(c, 0, channels).vectorize(c, CHANNEL_GROUP)


def _read_pool_window(source: hl.ImageParam, column: hl.Expr, row: hl.Expr) -> list[hl.Expr]:
    last_x, last_y = source.dim(1).extent() - 1, source.dim(2).extent() - 1
    return [
        source[c, hl.min(2 * column + dx, last_x), hl.min(2 * row + dy, last_y)]
        for dx, dy in POOL_OFFSETS
    ]


def _find_patches(index: hl.Var, extent: hl.Expr) -> list[tuple[hl.Expr, hl.Expr, hl.Expr]]:
    """Return (patch index, tap, 1.0 if it contains `index` else 0.0) for both candidate patches."""
    next_patch = (index + 1) / 2
    return [
        (hl.min(next_patch, extent - 1), (index + 1) % 2, hl.f32(next_patch < extent)),
        (index / 2, hl.i32(2), hl.f32(index % 2)),
    ]


GENERATORS = {
    f"{name}_{channels}": partial(generator, channels=channels)
    for channels, _ in CONCAT_CONV_WIDTHS
    for name, generator in {
        "patches": generate_patches,
        "pool": generate_pool,
        "concat_conv_backward": generate_backward,
    }.items()
    # The image needs no gradient.
    if not (generator is generate_backward and channels in IMAGE_CHANNEL_COUNTS)
}
