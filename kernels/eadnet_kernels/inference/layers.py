"""The layers outside the blocks."""

from functools import partial

import halide as hl

from eadnet_kernels.abi import CONCAT_CONV_WIDTHS, IMAGE_CHANNEL_COUNTS, MAX_SOURCES, OVERRUN, PANEL
from eadnet_kernels.inference.arithmetic import decode_activation, multiply, to_depthwise_type
from eadnet_kernels.inference.builder import InferenceBuilder, c, round_up, x
from eadnet_kernels.inference.gemm import Gemm, channel_tile, make_operand, pixel_tile

L1_BYTES = 32768
"""The size of the data cache in most CPUs that have AVX2 but no VNNI."""


def generate_concat_conv(builder: InferenceBuilder, input_count: int, output_count: int) -> None:
    """A 3x3 conv of stride 2, concatenated with a 2x2 max-pool, then PReLU.

    Reads the conv's three rows, then the pool's lower row, which is clamped at the bottom edge.
    """
    *conv_rows, lower_row = builder.add_rows(4)
    epilogue, conv_count = builder.get_epilogue(c, output_count), output_count - input_count
    right = 2 * x + 1
    if input_count not in IMAGE_CHANNEL_COUNTS:  # Only the image is padded to an even width.
        right = hl.min(right, builder.source_width - 1)
    window = [
        row[column * input_count + c - conv_count]
        for row in (conv_rows[1], lower_row)
        for column in (2 * x, right)
    ]
    pooled = hl.max(*(window if builder.variant.quantized else map(decode_activation, window)))
    operands = [
        make_operand(row, 3 * input_count, 2 * input_count, -input_count) for row in conv_rows
    ]
    # A pairwise product loads its weights for each pixel, so each pass's must fit in L1.
    has_passes = builder.variant.pairwise and 9 * input_count * conv_count > L1_BYTES
    gemm = Gemm(builder, operands, output_count, 2 * PANEL if has_passes else None)
    output = hl.Func("concat_conv")
    value = gemm.narrow(hl.select(c < round_up(conv_count, PANEL), gemm.result[c, x], gemm.bias))
    accumulator = hl.select(c < conv_count, value, epilogue.add_addend(value, pooled))
    output[c, x] = epilogue.to_activation(accumulator, prelu=True)

    gemm.schedule_output(output)
    if has_passes:
        output.reorder(pixel_tile, channel_tile)
        gemm.accumulators.compute_at(output, pixel_tile)
    output.unroll(channel_tile).never_partition_all()  # Resolves the selects at compile time.
    builder.set_output(output, (output_count, 1), (gemm.padded_width, output_count))


def generate_pointwise(
    builder: InferenceBuilder, channel_multiple: int, *, is_classifier: bool = False
) -> None:
    """A 1x1 conv of concatenated sources, with PReLU or, for the classifier, to float32 logits.

    Reads MAX_SOURCES rows. Constants: the output's channels, then each source's, 0 if unused.
    """
    # The rounding changes no value. It tells Halide that the counts are multiples.
    output_count = builder.constants[0] // channel_multiple * channel_multiple
    depths = [count // PANEL * PANEL for count in builder.constants[1:]]
    rows = builder.add_rows(MAX_SOURCES)
    operands = [make_operand(row, depth, depth) for row, depth in zip(rows, depths, strict=True)]
    gemm = Gemm(builder, operands, output_count, channel_multiple)
    output = hl.Func("pointwise")
    if is_classifier:
        output[c, x] = gemm.get_logit()
    else:
        epilogue = builder.get_epilogue(c, output_count)
        output[c, x] = epilogue.to_activation(gemm.narrow(), prelu=True)
    gemm.schedule_output(output)
    builder.set_output(output, (output_count, 1), (gemm.padded_width, None))


def generate_depthwise(builder: InferenceBuilder) -> None:
    """A depthwise 3x3 conv. Reads three rows. Constants: channels and stride."""
    channels, stride = builder.constants[:2]
    epilogue = builder.get_epilogue(c, channels)
    window = [
        to_depthwise_type(row[(x * stride + dx) * channels + c])
        for row in builder.add_rows(3)
        for dx in (-1, 0, 1)
    ]
    value = epilogue.to_activation(epilogue.accumulate_taps(window))
    _set_channelwise_output(builder, value, channels)


def generate_merge(builder: InferenceBuilder) -> None:
    """The sum of a fine tensor and a bilinearly upsampled coarse one, then PReLU.

    Reads the coarse rows above and below, then the fine row. Constant: channels.
    """
    channels, last = builder.constants[0], builder.source_width - 1
    above, below, fine = builder.add_rows(3)
    epilogue = builder.get_epilogue(c, channels)
    position, taps = builder.get_source_position(x, builder.width), hl.Func("taps")
    taps[x] = (hl.i32(position), _to_weight(builder, position - hl.i32(position)))
    left, x_weight = hl.unsafe_promise_clamped(taps[x][0], 0, last), hl.Expr(taps[x][1])
    y_weight = _to_weight(builder, builder.fraction)

    def interpolate_column(column: hl.Expr) -> hl.Expr:
        ends = [to_depthwise_type(row[column * channels + c]) for row in (above, below)]
        return _lerp(builder, *ends, y_weight)

    sides = interpolate_column(left), interpolate_column(hl.min(left + 1, last))
    addends = [to_depthwise_type(fine[x * channels + c]), _lerp(builder, *sides, x_weight)]
    value = epilogue.to_activation(epilogue.accumulate_taps(addends), prelu=True)
    output = _set_channelwise_output(builder, value, channels)
    taps.compute_at(output, pixel_tile).store_in(hl.MemoryType.Stack).vectorize(x)


def _to_weight(builder: InferenceBuilder, fraction: hl.Expr) -> hl.Expr:
    return hl.i16(hl.i32(fraction * 32767)) if builder.variant.quantized else fraction


def _lerp(builder: InferenceBuilder, start: hl.Expr, end: hl.Expr, weight: hl.Expr) -> hl.Expr:
    return start + multiply(builder.variant, end - start, weight)


def _set_channelwise_output(
    builder: InferenceBuilder, value: hl.Expr, channels: hl.Expr
) -> hl.Func:
    """Compute a run of pixels for each vector of channels, so its weights stay in registers."""
    output, pixel, lane = hl.Func("channelwise"), hl.Var("pixel"), hl.Var("lane")
    lanes, tail = builder.depthwise_lanes, hl.TailStrategy.RoundUp
    output[c, x] = value
    output.split(x, pixel_tile, pixel, OVERRUN, tail).reorder(pixel, c, pixel_tile)
    output.never_partition_all()
    if lanes > PANEL:
        wide = output.specialize(channels % lanes == 0)
        wide.split(c, c, lane, lanes, tail).reorder(lane, pixel).vectorize(lane)
    output.split(c, c, lane, PANEL, tail).reorder(lane, pixel).vectorize(lane)
    padded_width = round_up(builder.width, OVERRUN)
    builder.set_output(output, (channels // PANEL * PANEL, 1), (padded_width, None))
    return output


GENERATORS = {
    **{
        f"concat_conv_{input_count}_{output_count}": partial(
            generate_concat_conv, input_count=input_count, output_count=output_count
        )
        for input_count, output_count in CONCAT_CONV_WIDTHS
    },
    "depthwise": generate_depthwise,
    "pointwise_16": partial(generate_pointwise, channel_multiple=16),
    "pointwise_32": partial(generate_pointwise, channel_multiple=32),
    "classifier": partial(generate_pointwise, channel_multiple=16, is_classifier=True),
    "merge": generate_merge,
}
