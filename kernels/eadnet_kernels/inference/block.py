"""The MMRFC block: a 1x1 reduction, four branches of 3x1 and 1x3 convs, and a 1x1 mix.

Each branch is a separate plane: a flat row of pixels with C/8 channels each. That way 8-channel
branches also fill vectors, and a tap of any dilation is just another row pointer.
"""

from functools import partial

import halide as hl

from eadnet_kernels.abi import BLOCK_WIDTHS, DEPTHWISE_ROW_BYTES, PANEL
from eadnet_kernels.inference.arithmetic import TYPES, to_depthwise_type
from eadnet_kernels.inference.builder import InferenceBuilder, c, round_up, x
from eadnet_kernels.inference.gemm import (
    Gemm,
    Operand,
    channel_tile,
    get_load_size,
    make_operand,
    pixel_tile,
)

i, plane = hl.Var("i"), hl.Var("plane")

BRANCH_COUNT = 4
CHUNK_BYTES = 12288
"""The size of the operands that `mix` prepares at a time: they fit in L1 with a weight panel."""


def generate_reduce(builder: InferenceBuilder, channels: int) -> None:
    """The four branches' 1x1 convs as one product, stored as four planes. Reads one row."""
    branch_channels, output_count = channels // 8, channels // 2
    epilogue = builder.get_epilogue(c, output_count)
    operand = make_operand(builder.add_row(), channels, channels)
    gemm = Gemm(builder, [operand], output_count)
    activations, output = hl.Func("stored"), hl.Func("reduced")
    activations[c, x] = epilogue.to_activation(gemm.narrow())
    output[c, x, plane] = activations[plane * branch_channels + c, x]

    pixel, part = hl.Var("pixel"), hl.Var("part")
    shape = gemm.tile_channels // branch_channels, gemm.tile_pixels
    output.tile(plane, x, channel_tile, pixel_tile, part, pixel, *shape, hl.TailStrategy.RoundUp)
    output.reorder(c, part, pixel, channel_tile, pixel_tile).vectorize(c).unroll(part).unroll(pixel)
    activations.compute_at(output, pixel).store_in(hl.MemoryType.Register)
    gemm.vectorize_channels(activations, c)
    gemm.accumulators.compute_at(output, channel_tile)
    builder.set_output(
        output, (branch_channels, 1), (gemm.padded_width, branch_channels), (BRANCH_COUNT, None)
    )


def generate_dense_branch(builder: InferenceBuilder, channels: int, *, vertical: bool) -> None:
    """The first branch's 3x1 conv with PReLU, or its 1x3 conv. Reads one row for each tap."""
    branch_channels = channels // 8
    epilogue = builder.get_epilogue(c, branch_channels)
    operands = [make_operand(row, branch_channels, branch_channels) for row in builder.add_rows(3)]
    gemm = Gemm(builder, operands, branch_channels)
    output = hl.Func("dense")
    if vertical:
        output[c, x] = epilogue.to_activation(gemm.narrow(), prelu=True)
    else:
        output[c, x] = gemm.narrow()
    gemm.schedule_output(output)
    builder.set_output(output, (branch_channels, 1), (gemm.padded_width, branch_channels))


def generate_depthwise_branches(builder: InferenceBuilder, *, vertical: bool) -> None:
    """The other three branches' depthwise 3x1 convs with PReLU, or their 1x3 convs.

    Reads three taps for each branch, and writes three planes. Constant: one branch's channels.
    """
    lanes, columns = builder.depthwise_lanes, _count_table_columns(builder)
    plane_count = BRANCH_COUNT - 1
    planes = []
    for index in range(plane_count):
        epilogue = builder.get_epilogue(index * columns + c, plane_count * columns)
        rows = builder.add_rows(3, None if vertical else builder.variant.depthwise)
        values = [row[i * lanes + c] for row in rows]
        if vertical:
            accumulator = epilogue.accumulate_taps([to_depthwise_type(each) for each in values])
            planes.append(epilogue.rescale(accumulator, prelu=True))
        else:
            planes.append(epilogue.accumulate_taps(values))
    output = hl.Func("taps")
    output[c, i, plane] = hl.mux(plane, planes)
    output.reorder(c, plane, i).vectorize(c).unroll(plane)
    vector_count = round_up(builder.width * builder.constants[0], lanes) // lanes
    builder.set_output(output, (lanes, 1), (vector_count, lanes), (plane_count, None))


def generate_mix(builder: InferenceBuilder, channels: int) -> None:
    """The depthwise 3x3, the C to C product, the residual and PReLU.

    Reads three rows of each branch, then the block's input. The depthwise table has the columns
    of each plane of operands, and then those of the output.
    """
    branch_channels = channels // 8
    plane_columns = 2 * BRANCH_COUNT * _count_table_columns(builder)
    operands = _define_mix_operands(builder, branch_channels, plane_columns + channels)

    def read_operand(k: hl.Expr, member: hl.Expr, run: hl.Expr, x: hl.Expr) -> hl.Expr:
        # The min never changes the value, but it keeps Halide's inferred bounds tight.
        channel = hl.min(k % branch_channels, branch_channels - get_load_size(builder.variant))
        plane_index = run * (PANEL // branch_channels) + k // branch_channels
        return hl.Expr(operands[x * branch_channels + channel + member, plane_index])

    epilogue = builder.get_epilogue(plane_columns + c, plane_columns + channels)
    gemm = Gemm(builder, [Operand(read_operand, PANEL, channels // PANEL)], channels)
    accumulator = epilogue.add_addend(gemm.narrow(), builder.add_row()[x * channels + c])
    output = hl.Func("mixed")
    output[c, x] = epilogue.to_activation(accumulator, prelu=True)
    _schedule_mix(builder, output, operands, gemm, channels)
    builder.set_output(output, (channels, 1), (gemm.padded_width, channels))


def _define_mix_operands(
    builder: InferenceBuilder, branch_channels: int, table_columns: int
) -> hl.Func:
    """Define eight planes of activations: the four branches, then the depthwise 3x3 of each."""
    lanes, columns = builder.depthwise_lanes, _count_table_columns(builder)
    epilogues = [
        builder.get_epilogue(index * columns + i % lanes, table_columns)
        for index in range(2 * BRANCH_COUNT)
    ]
    copies, convs = [], []
    for copy, conv in zip(epilogues[:BRANCH_COUNT], epilogues[BRANCH_COUNT:], strict=True):
        rows = builder.add_rows(3, builder.variant.depthwise)
        window = [row[i + dx * branch_channels] for row in rows for dx in (-1, 0, 1)]
        copies.append(copy.to_activation(rows[1][i]))
        convs.append(conv.to_activation(conv.accumulate_taps(window)))
    operands = hl.Func("operands")
    operands[i, plane] = hl.mux(plane, copies + convs)
    return operands


def _schedule_mix(
    builder: InferenceBuilder, output: hl.Func, operands: hl.Func, gemm: Gemm, channels: int
) -> None:
    """Process a chunk of pixels at a time, and load each weight panel once for each chunk."""
    tile_bytes = channels * TYPES[builder.variant.activation].bytes() * gemm.tile_pixels
    tile_count = CHUNK_BYTES // tile_bytes // 2 * 2  # Even, so that operands fill whole vectors.
    chunk, lane = hl.Var("chunk"), hl.Var("lane")
    gemm.schedule_output(output)
    output.split(pixel_tile, chunk, pixel_tile, tile_count, hl.TailStrategy.GuardWithIf)
    output.reorder(pixel_tile, channel_tile, chunk).never_partition_all()
    gemm.accumulators.compute_at(output, pixel_tile)

    operands.compute_at(output, chunk).store_in(hl.MemoryType.Stack)
    operands.bound(plane, 0, 2 * BRANCH_COUNT).unroll(plane)
    # With AVX2, narrowing two vectors at a time saves a shuffle.
    lanes = 4 * builder.lanes if builder.variant.pairwise else builder.depthwise_lanes
    operands.split(i, i, lane, lanes, hl.TailStrategy.RoundUp).vectorize(lane)


def _count_table_columns(builder: InferenceBuilder) -> int:
    """Return the number of columns that each plane has in a depthwise table."""
    return DEPTHWISE_ROW_BYTES // TYPES[builder.variant.depthwise].bytes()


GENERATORS = {
    "depthwise_vertical": partial(generate_depthwise_branches, vertical=True),
    "depthwise_horizontal": partial(generate_depthwise_branches, vertical=False),
    **{
        f"{name}_{channels}": partial(generator, channels=channels)
        for channels in BLOCK_WIDTHS
        for name, generator in {
            "reduce": generate_reduce,
            "dense_vertical": partial(generate_dense_branch, vertical=True),
            "dense_horizontal": partial(generate_dense_branch, vertical=False),
            "mix": generate_mix,
        }.items()
    },
}
