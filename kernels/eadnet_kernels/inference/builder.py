"""The signature that every inference kernel has."""

import halide as hl

from eadnet_kernels.abi import CONSTANT_ARGUMENT_COUNT, INTEGER_ARGUMENTS, LEAD_BYTES, PANEL
from eadnet_kernels.inference.arithmetic import TYPES, Epilogue, Index
from eadnet_kernels.targets import Variant

c, x = hl.Var("c"), hl.Var("x")
"""The channel and the pixel of an output row."""


class InferenceBuilder:
    """Records the arguments of one kernel: scalars, three weight buffers, input rows, the output.

    Attributes:
        y, width, height: The index of the output row, and the output tensor's size in pixels.
        source_width, source_height, source_pitch: The first input's size, and its planes' stride
            in bytes.
        fraction: In a vertical bilinear resize, the weight of the lower input row.
        bgr: Nonzero if the image's channel order is BGR.
        padding: The number of pixels that were appended to each row of the network's input.
        constants: Integers that are fixed for each op, such as channel counts.
        table, depthwise_table: A `Gemm`'s biases, and the fields of each `Epilogue`.
    """

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.lanes = variant.isa.lanes
        self.depthwise_lanes = max(PANEL, self.lanes * 4 // TYPES[variant.depthwise].bytes())
        # Without reassociation or fused multiply-adds, all int8 variants give identical results.
        self.target_features = ["strict_float"] if variant.quantized else []
        self.outputs: list[hl.Func] = []
        self.has_matrix_product = False

        self.fraction = hl.Param(hl.Float(32), "fraction")
        integers = {name: hl.Param(hl.Int(32), f"arg_{name}") for name in INTEGER_ARGUMENTS}
        self.y, self.width, self.height = integers["y"], integers["width"], integers["height"]
        self.source_width, self.source_height = integers["source_width"], integers["source_height"]
        self.source_pitch = integers["source_pitch"]
        self.bgr, self.padding = integers["bgr"], integers["padding"]
        self.constants = [
            hl.Param(hl.Int(32), f"constant{index}") for index in range(CONSTANT_ARGUMENT_COUNT)
        ]

        self.matrix = hl.ImageParam(TYPES[variant.weight], 1, "matrix")
        self.table = hl.ImageParam(TYPES["float32"], 1, "table")
        self.depthwise_table = hl.ImageParam(TYPES[variant.depthwise], 1, "depthwise_table")
        weight_buffers = [self.matrix, self.table, self.depthwise_table]
        for buffer in weight_buffers:
            buffer.dim(0).set_min(0)
        self.arguments = [self.fraction, *integers.values(), *self.constants, *weight_buffers]

    def add_row(self, dtype: str | None = None, dimensions: int = 1) -> hl.ImageParam:
        """Declare the next input row, indexed from pixel 0. By default it holds activations."""
        buffer = hl.ImageParam(TYPES[dtype or self.variant.activation], dimensions)
        buffer.dim(0).set_min(-LEAD_BYTES // buffer.type().bytes())
        self.arguments.append(buffer)
        return buffer

    def add_rows(self, count: int, dtype: str | None = None) -> list[hl.ImageParam]:
        return [self.add_row(dtype) for _ in range(count)]

    def set_output(self, output: hl.Func, *dimensions: tuple[Index, int | None]) -> None:
        """Declare the output, with (extent, stride) for each dimension.

        A stride of None comes from the runner: the pixel stride in dimension 1, and the plane
        stride in dimension 2.
        """
        for index, (extent, stride) in enumerate(dimensions):
            output.bound(output.args()[index], 0, extent)
            dimension = output.output_buffer().dim(index).set_min(0)
            if stride:
                dimension.set_stride(stride)
        self.outputs = [output]

    def get_epilogue(self, channel: Index, channel_count: Index) -> Epilogue:
        """Return one column of the depthwise table, which has `channel_count` columns."""
        return Epilogue(self.variant, self.depthwise_table, channel, channel_count)

    def get_source_position(self, column: hl.Expr, width: hl.Expr) -> hl.Expr:
        """Return the center of pixel `column` of `width`, in the first input's pixels."""
        scale = hl.f32(self.source_width) / hl.f32(width)
        return hl.clamp((column + 0.5) * scale - 0.5, 0.0, hl.f32(self.source_width - 1))


def round_up(value: Index, multiple: int) -> Index:
    return (value + (multiple - 1)) // multiple * multiple
