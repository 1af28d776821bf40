"""Computes the outputs from coarse logits. Logits of the image's size are never stored."""

import math
from collections.abc import Callable
from functools import partial

import halide as hl

from eadnet_kernels.abi import MAX_RUN, UPSAMPLE_CLASS_GROUP
from eadnet_kernels.inference.arithmetic import Index
from eadnet_kernels.inference.builder import InferenceBuilder, c, round_up, x

lane, run = hl.Var("lane"), hl.Var("run")

type LogitReader = Callable[[hl.Expr, Index], hl.Expr]
"""Maps (column, class index) to a logit."""

_UNROLLED_TAP_COUNTS = (3, 4)
"""The tap counts of `upsample_width` when it enlarges at least fourfold, with 8 lanes."""
_ONE_BITS = 0x3F800000
"""The bits of 1.0 as a float32."""
_EXP2_COEFFICIENTS = (0.0135424278, -0.00211489363, 0.166459902, 0.312288133, 0.509824431)
"""A least-squares fit of 2 ** (m - 1) for m in [1, 2], exact at both ends. Highest degree first."""


def generate_upsample_width(builder: InferenceBuilder, *, is_plane: bool = False) -> None:
    """Resizes a row of logits to the output's width, with one plane for each class.

    A vector of pixels depends on few coarse pixels, so a weighted sum of their broadcasts needs
    no gather and no transpose. Constants: the class count, and the logits' channel count.
    With `is_plane`, the row has one value for each pixel, and there are no constants.
    """
    class_count, channels = (1, 1) if is_plane else builder.constants[:2]
    class_group = 1 if is_plane else UPSAMPLE_CLASS_GROUP
    logits, lanes = builder.add_row("float32"), builder.lanes
    padded_width = builder.width + builder.padding  # The width that the logits cover.
    span = (lanes - 1) * hl.f32(builder.source_width) / hl.f32(padded_width)
    tap_count = hl.i32(span + 1 / 64) + 3
    tap = hl.RDom([(0, tap_count)])
    column = hl.i32(builder.get_source_position(x * lanes, padded_width)) + tap.x
    position = builder.get_source_position(x * lanes + lane, padded_width)
    weight = hl.max(1 - hl.abs(position - column), 0.0)
    accumulator, output = hl.Func("accumulator"), hl.Func("upsampled")
    logit = logits[hl.min(column, builder.source_width - 1) * channels + c]
    accumulator[lane, x, c] += logit * weight
    output[lane, x, c] = accumulator[lane, x, c]

    member = hl.Var("member")
    output.split(c, c, member, class_group, hl.TailStrategy.RoundUp)
    output.reorder(lane, member, c, x).vectorize(lane).unroll(member).never_partition_all()
    accumulator.compute_at(output, c).store_in(hl.MemoryType.Register).vectorize(lane).unroll(c)
    update = accumulator.update().reorder(lane, c, tap.x).vectorize(lane).unroll(c)
    update.never_partition_all()
    for count in _UNROLLED_TAP_COUNTS:  # Unrolling lets LLVM compute a weight once for all classes.
        output.specialize(tap_count == count)
        update.specialize(tap_count == count).unroll(tap.x, count, hl.TailStrategy.GuardWithIf)
    builder.set_output(
        output,
        (lanes, 1),
        (round_up(builder.width, lanes) // lanes, lanes),
        (round_up(class_count, class_group), None),
    )


def generate_upsample_height(builder: InferenceBuilder) -> None:
    """Interpolates probabilities between the `upsample_plane_width` rows above and below."""
    output = hl.Func("upsampled")
    output[x] = hl.min(_add_logit_rows(builder)(x, 0), 1.0)
    _schedule_runs(builder, output)
    builder.set_output(output, (builder.width, 1))


def generate_row_labels(builder: InferenceBuilder) -> None:
    """The argmax of one row from `upsample_width`. Constant: the class count."""
    row = builder.add_row("float32")
    _set_argmax_output(builder, lambda column, label: row[_get_index(builder, column, label)])


def generate_labels(builder: InferenceBuilder) -> None:
    """The labels of an output row. Constant: the class count.

    Reads the `upsample_width` rows above and below, then their `row_labels`. A class that is the
    argmax of both rows is also the argmax between them, so most runs of pixels need no logits.
    """
    read_logit = _add_logit_rows(builder)
    above, below = builder.add_rows(2, "uint8")
    differs = _define_any_nonzero(builder, lambda column: above[column] ^ below[column])
    _set_argmax_output(builder, read_logit, differs, above)


def generate_confidence(builder: InferenceBuilder) -> None:
    """The highest softmax probability. Constant: the class count.

    Reads the `upsample_width` rows above and below.
    """
    maximum, total = _define_softmax(builder, _add_logit_rows(builder))
    output = hl.Func("confidence")
    output[x] = hl.min(1 / total[_split_column(builder)], 1.0)
    _schedule_runs(builder, output, maximum, total)
    builder.set_output(output, (builder.width, 1))


def generate_probability(builder: InferenceBuilder) -> None:
    """One class's softmax probability. Constants: the class count, unused, and the class index.

    Reads the `upsample_width` rows above and below.
    """
    read_logit, site = _add_logit_rows(builder), _split_column(builder)
    maximum, total = _define_softmax(builder, read_logit)
    output = hl.Func("probability")
    exponential = _exp(read_logit(x, builder.constants[2]) - maximum[site])
    output[x] = hl.min(exponential / total[site], 1.0)
    _schedule_runs(builder, output, maximum, total)
    builder.set_output(output, (builder.width, 1))


def generate_blend(builder: InferenceBuilder, channels: int) -> None:
    """Blends each label's color into an image.

    Constants: the opacity from 0 to 256, and one more than a label to leave unblended, or 0.
    Reads the image, then the labels. The table has each label's color packed into 32 bits. Most
    runs of pixels have one label, and need only one lookup.
    """
    image, label_row = builder.add_rows(2, "uint8")
    run_size, clear_label = _get_run_size(builder), hl.i16(builder.constants[1] - 1)
    opacity = hl.select(hl.i16(label_row[x]) == clear_label, 0, hl.u16(builder.constants[0]))

    def read_label(column: hl.Expr) -> hl.Expr:
        return label_row[hl.min(hl.likely(column), builder.width - 1)]

    def read_color(column: hl.Expr) -> hl.Expr:
        word = hl.reinterpret(hl.UInt(32), builder.table[hl.i32(read_label(column))])
        return hl.u8(word) if channels == 1 else word

    start = run * run_size
    differs = _define_any_nonzero(builder, lambda column: read_label(column) ^ read_label(start))
    colors, output, member = hl.Func("colors"), hl.Func("blended"), hl.RDom([(0, run_size)])
    member.where(differs[run])
    colors[lane, run] = read_color(start)
    colors[member.x, run] = read_color(start + member.x)
    color = hl.u16(hl.u8(colors[_split_column(builder)] >> hl.u32(8 * c)))
    weighted_sum = hl.u16(image[x * channels + c]) * (256 - opacity) + color * opacity
    output[c, x] = hl.u8((weighted_sum + 128) >> 8)

    _schedule_runs(builder, output.unroll(c))
    differs.compute_at(output, run)
    colors.compute_at(output, run).store_in(hl.MemoryType.Stack)
    colors.bound(lane, 0, run_size).vectorize(lane).update().unscheduled()
    builder.set_output(output, (channels, 1), (builder.width, channels))


def _define_softmax(builder: InferenceBuilder, read_logit: LogitReader) -> tuple[hl.Func, hl.Func]:
    """Define, at [lane, run], the maximum logit and the sum of exp(logit - maximum)."""
    builder.target_features.clear()  # No label depends on a softmax, so it need not be bit-exact.
    classes, column = hl.RDom([(0, builder.constants[0])]), _get_column(builder)
    maximum, total, logit = hl.Func("maximum"), hl.Func("total"), read_logit(column, classes.x)
    maximum[lane, run] = read_logit(column, 0)
    maximum[lane, run] = hl.max(maximum[lane, run], logit)
    total[lane, run] += _exp(logit - maximum[lane, run])
    return maximum, total


def _exp(exponent: hl.Expr) -> hl.Expr:
    """Approximate exp(`exponent`) for `exponent` <= 0, with a relative error of about 1e-5.

    In fixed point with 23 fractional bits, log2 of the result has the layout of a float32, so two
    masks split it into a power of two and a mantissa. `hl.fast_exp` takes more instructions.
    """
    bits = hl.i32(hl.max(exponent, -30.0) * hl.f32(2**23 / math.log(2)) + hl.f32(_ONE_BITS))
    power = hl.reinterpret(hl.Float(32), bits & 0x7F800000)
    mantissa = hl.reinterpret(hl.Float(32), bits & 0x007FFFFF | _ONE_BITS)
    polynomial = hl.f32(_EXP2_COEFFICIENTS[0])
    for coefficient in _EXP2_COEFFICIENTS[1:]:
        polynomial = polynomial * mantissa + hl.f32(coefficient)
    return power * polynomial


def _set_argmax_output(
    builder: InferenceBuilder,
    read_logit: LogitReader,
    is_needed: hl.Func | None = None,
    known_labels: hl.ImageParam | None = None,
) -> None:
    """Output the first class with the highest logit, or `known_labels` where not `is_needed`."""
    best, column = hl.Func("best"), _get_column(builder)
    classes = hl.RDom([(0, builder.constants[0])])
    if is_needed is not None:
        classes.where(is_needed[run])
    # The index comes first, because with strict_float Halide 21 updates tuple elements in order.
    initial_label = 0 if known_labels is None else known_labels[column]
    best[lane, run] = (hl.i32(initial_label), hl.f32(-(2.0**127)))
    label, maximum, logit = best[lane, run][0], best[lane, run][1], read_logit(column, classes.x)
    best[lane, run] = (hl.select(logit > maximum, classes.x, label), hl.max(maximum, logit))
    output = hl.Func("labels")
    output[x] = hl.u8(best[_split_column(builder)][0])

    _schedule_runs(builder, output, best)
    if is_needed is not None:
        is_needed.compute_at(output, run)
    builder.set_output(output, (builder.width, 1))


def _define_any_nonzero(builder: InferenceBuilder, read: Callable[[hl.Expr], hl.Expr]) -> hl.Func:
    """Define, for each run of pixels, whether `read(column)` is nonzero for any of them."""
    run_size = _get_run_size(builder)
    member, result = hl.RDom([(0, run_size)]), hl.Func("any_nonzero")
    result[run] = hl.cast(hl.Bool(), 0)
    result[run] = result[run] | (read(run * run_size + member.x) != 0)
    result.store_in(hl.MemoryType.Register).update().atomic().vectorize(member.x)
    return result


def _add_logit_rows(builder: InferenceBuilder) -> LogitReader:
    """Declare the `upsample_width` rows above and below, and interpolate between them."""
    above, below = builder.add_rows(2, "float32")

    def read_logit(column: hl.Expr, label: Index) -> hl.Expr:
        index = _get_index(builder, column, label)
        return above[index] + (below[index] - above[index]) * builder.fraction

    return read_logit


def _get_index(builder: InferenceBuilder, column: hl.Expr, label: Index) -> hl.Expr:
    return label * (builder.source_pitch // 4) + column


def _get_run_size(builder: InferenceBuilder) -> int:
    return min(4 * builder.lanes, MAX_RUN)


def _get_column(builder: InferenceBuilder) -> hl.Expr:
    return run * _get_run_size(builder) + lane


def _split_column(builder: InferenceBuilder) -> tuple[hl.Expr, hl.Expr]:
    """Return the (lane, run) of pixel `x`."""
    return x % _get_run_size(builder), x // _get_run_size(builder)


def _schedule_runs(builder: InferenceBuilder, output: hl.Func, *reductions: hl.Func) -> None:
    """Vectorize by runs. The caller's rows have no margin, so the last store is guarded."""
    run_size = _get_run_size(builder)
    output.split(x, run, lane, run_size, hl.TailStrategy.GuardWithIf).vectorize(lane)
    for reduction in reductions:
        reduction.compute_at(output, run).store_in(hl.MemoryType.Register).bound(lane, 0, run_size)
        reduction.vectorize(lane)
        reduction.update().vectorize(lane)


GENERATORS = {
    "upsample_width": generate_upsample_width,
    "upsample_plane_width": partial(generate_upsample_width, is_plane=True),
    "upsample_plane_height": generate_upsample_height,
    "row_labels": generate_row_labels,
    "labels": generate_labels,
    "confidence": generate_confidence,
    "probability": generate_probability,
    "blend_1": partial(generate_blend, channels=1),
    "blend_3": partial(generate_blend, channels=3),
}
