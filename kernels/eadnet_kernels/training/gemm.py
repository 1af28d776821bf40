"""The matrix products of dense convs. The runner passes a row chunk as one long row.

The chunk is already in the cache, and stays there for the next kernel. A BLAS call would first
copy its operands and clear its result, which takes a third longer at these sizes.
"""

import halide as hl

from eadnet_kernels.abi import CHANNEL_GROUP
from eadnet_kernels.targets import AVX512_BF16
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
    xi,
    xo,
    y,
)

ACCUMULATOR_COUNT = 12
"""With their operands, this many vectors fill sixteen registers."""

half = hl.Var("half")


def generate_product(builder: TrainingBuilder) -> None:
    """Outputs `addend + source @ weights`.

    The weights have the layout [output / CHANNEL_GROUP, input, output % CHANNEL_GROUP].
    """
    source, addend, weights = builder.add_features(), builder.add_features(), builder.add_weights()
    depth, last = source.dim(0).extent(), source.dim(1).extent() - 1
    term, prefetch = hl.RDom([(0, depth)]), _define_prefetch(builder, depth)
    accumulator = define_func(prefetch[()], c, x)
    weight = weights[(c / CHANNEL_GROUP * depth + term.x) * CHANNEL_GROUP + c % CHANNEL_GROUP]
    accumulator[c, x] += weight * source[term.x, hl.min(x, last), 0]
    output = builder.add_output(accumulator[c, x] + addend[c, x, 0])

    _schedule_product(builder, output, accumulator, prefetch)
    accumulator.update().reorder(c, x, term.x).vectorize(c).unroll(x)


def generate_weight_gradient(builder: TrainingBuilder) -> None:
    """Sums `source` times `grad_output` over the pixels, in the layout of `product`'s weights."""
    grad_output, source = builder.add_features(), builder.add_features()
    depth = source.dim(0).extent()
    pixel = hl.RDom([(0, source.dim(1).extent())])
    # Copy the panel, because a power-of-two stride would map it to a few sets of the L1 cache.
    panel = define_func(grad_output[y * CHANNEL_GROUP + c, x, 0], c, x, y)
    prefetch = _define_prefetch(builder, source.dim(1).extent())
    accumulator = define_func(prefetch[()], c, k, y)
    accumulator[c, k, y] += panel[c, pixel.x, y] * source[hl.min(k, depth - 1), pixel.x, 0]

    _add_weight_gradient(builder, accumulator, panel, prefetch)
    accumulator.update().reorder(c, k, pixel.x).vectorize(c).unroll(k)


def generate_bfloat16_product(builder: TrainingBuilder) -> None:
    """Outputs `addend + (source - center) @ weights`, with both factors rounded to bfloat16.

    The number of inputs is a multiple of 2 * CHANNEL_GROUP.
    """
    source, addend = builder.add_features(), builder.add_features()
    weights, center = builder.add_weights(), builder.add_weights()
    depth, last = source.dim(0).extent(), source.dim(1).extent() - 1
    index = (y * depth + 2 * k + half) * CHANNEL_GROUP + c
    weight_pairs = _define_pairs(weights[index], c, k, y).compute_root()
    weight_pairs.bound(c, 0, CHANNEL_GROUP).vectorize(c)
    rounded = define_func(_round_to_bfloat16(source[k, hl.min(x, last), 0] - center[k]), k, x)
    term, prefetch = hl.RDom([(0, 2), (0, depth / 2)]), _define_prefetch(builder, depth)
    accumulator = define_func(prefetch[()], c, x)
    weight = weight_pairs[term.x, c % CHANNEL_GROUP, term.y, c / CHANNEL_GROUP]
    accumulator[c, x] += _widen(rounded[2 * term.y + term.x, x]) * _widen(weight)
    output = builder.add_output(accumulator[c, x] + addend[c, x, 0])

    pixel_count = _schedule_product(builder, output, accumulator, prefetch)
    rounded.compute_at(output, xo).hoist_storage_root().bound_storage(x, pixel_count)
    rounded.vectorize(k, 2 * CHANNEL_GROUP, EXACT)
    _schedule_dot_products(builder, accumulator, term, x)


def generate_bfloat16_weight_gradient(builder: TrainingBuilder) -> None:
    """Sums `source - center` times `grad_output`, with both factors rounded to bfloat16."""
    grad_output, source = builder.add_features(), builder.add_features()
    center = builder.add_weights()
    depth, pixel_count = source.dim(0).extent(), source.dim(1).extent()
    is_valid, column = clamp_index(2 * x + half, pixel_count)
    gradient = grad_output[y * CHANNEL_GROUP + c, column, 0] * hl.f32(is_valid)
    panel = _define_pairs(gradient, c, x, y)
    rounded = _define_pairs(source[k, column, 0] - center[k], k, x)
    pixel = hl.RDom([(0, 2), (0, (pixel_count + 1) / 2)])
    prefetch = _define_prefetch(builder, pixel_count)
    accumulator = define_func(prefetch[()], c, k, y)
    value = rounded[pixel.x, hl.min(k, depth - 1), pixel.y]
    accumulator[c, k, y] += _widen(value) * _widen(panel[pixel.x, c, pixel.y, y])

    _add_weight_gradient(builder, accumulator, panel, prefetch)
    # An odd number of cache lines for each pair of pixels spreads a column over the cache's sets.
    rounded.compute_root().vectorize(k, CHANNEL_GROUP, EXACT).never_partition_all()
    rounded.bound_storage(k, depth + CHANNEL_GROUP)
    _schedule_dot_products(builder, accumulator, pixel, k)


def _schedule_product(
    builder: TrainingBuilder, output: hl.Func, accumulator: hl.Func, prefetch: hl.Func
) -> int:
    """Schedule all but the accumulator's update, and return the number of pixels in a tile."""
    pixel_count = _get_tile_height(builder)
    output.split(c, co, ci, CHANNEL_GROUP, EXACT)
    output.split(x, xo, xi, pixel_count, hl.TailStrategy.GuardWithIf)
    output.reorder(ci, xi, co, xo).vectorize(ci).unroll(xi)
    accumulator.compute_at(output, co).store_in(hl.MemoryType.Register).bound_extent(x, pixel_count)
    accumulator.vectorize(c).unroll(x)
    prefetch.compute_at(output, co)
    return pixel_count


def _add_weight_gradient(
    builder: TrainingBuilder, accumulator: hl.Func, panel: hl.Func, prefetch: hl.Func
) -> None:
    """Declare the sum of `accumulator`, and schedule all but the accumulator's update."""
    output = builder.add_sum(accumulator[c, k, y], (c, k, y))
    output.output_buffer().dim(0).set_extent(CHANNEL_GROUP)
    output.output_buffer().dim(1).set_min(0).set_stride(CHANNEL_GROUP)

    input_count = _get_tile_height(builder)
    output.update().split(k, xo, xi, input_count, hl.TailStrategy.GuardWithIf)
    output.update().vectorize(c).unroll(xi)
    panel.compute_at(output, y).hoist_storage_root().vectorize(c)
    accumulator.compute_at(output, xo).store_in(hl.MemoryType.Register).bound_extent(k, input_count)
    accumulator.vectorize(c).unroll(k)
    prefetch.compute_at(output, xo)


def _schedule_dot_products(
    builder: TrainingBuilder, accumulator: hl.Func, term: hl.RDom, row: hl.Var
) -> None:
    """Sum over pairs with `vdpbf16ps` in the AVX-512 variant. The others emulate it, for tests."""
    update = accumulator.update().reorder(term.x, c, row, term.y).vectorize(c).unroll(row)
    update.atomic().vectorize(term.x)
    if builder.lanes == AVX512_BF16.lanes:
        builder.target_features += AVX512_BF16.features


def _define_pairs(value: hl.Expr, *variables: hl.Var) -> hl.Func:
    """Define the bfloat16 bits of `value` at [half, *variables], where `half` is 0 or 1."""
    pairs = define_func(_round_to_bfloat16(value), half, *variables)
    return pairs.bound(half, 0, 2).unroll(half)


def _round_to_bfloat16(value: hl.Expr) -> hl.Expr:
    """Return the bits. With 0x8000, Halide would emulate an overflow-safe rounding shift."""
    return hl.u16((hl.reinterpret(hl.UInt(32), value) + 0x7FFF) >> 16)


def _widen(bits: hl.Expr) -> hl.Expr:
    return hl.f32(hl.reinterpret(hl.BFloat(16), bits))


def _define_prefetch(builder: TrainingBuilder, term_count: hl.Expr) -> hl.Func:
    """Define a zero whose computation makes the runner prefetch a part of the next row chunk.

    A tile sums `term_count` products. It leaves the memory bus idle, and the other kernels of
    its pass would otherwise wait for that bus.
    """
    builder.arguments.append(prefetcher := hl.Param(hl.Handle()))
    arguments = [hl.ExternFuncArgument(value) for value in (hl.Expr(prefetcher), term_count)]
    prefetch = hl.Func()
    prefetch.define_extern("eadnet_prefetch", arguments, hl.Float(32), 0)
    return prefetch


def _get_tile_height(builder: TrainingBuilder) -> int:
    return ACCUMULATOR_COUNT * builder.lanes // CHANNEL_GROUP


GENERATORS = {
    "product": generate_product,
    "weight_gradient": generate_weight_gradient,
    "product_bfloat16": generate_bfloat16_product,
    "weight_gradient_bfloat16": generate_bfloat16_weight_gradient,
}
