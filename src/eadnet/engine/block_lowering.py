"""Lowers an MMRFC block to tensors and ops."""

from typing import Any

import numpy as np

from eadnet.engine.fixed_point import DepthwiseValues, join_tables, make_plane_tables
from eadnet.engine.graph import Op, QuantizationParams, Role, RowAccess, Tensor, read_3x3_rows
from eadnet.engine.packing import Addend, get_quantization, pack_gemm
from eadnet.engine.variants import Variant
from eadnet.model.architecture import BRANCH_COUNT, Block, get_branch_dilations
from eadnet.model.file import Model
from eadnet.model.folding import Conv, LayerWeights

_DEPTHWISE_BRANCHES = range(1, BRANCH_COUNT)
"""Branch 0 is dense."""


def lower_block(model: Model, variant: Variant, block: Block, source: Tensor) -> list[Tensor]:
    """Return the block's tensors in execution order. The last is its output."""
    builder = _BlockBuilder(model, variant, block, source)
    reduced = builder.add_reduction()
    widened = get_quantization(model, variant, get_widened_name(block.name), source.channels)
    plane_targets = widened.split(2 * BRANCH_COUNT)
    dense, dense_values = builder.add_dense_branch(reduced)
    depthwise, depthwise_values = builder.add_depthwise_branches(reduced)
    builder.add_mix([dense, depthwise], [dense_values, *depthwise_values], plane_targets)
    return builder.tensors


def get_widened_name(block_name: str) -> str:
    """Return the name of the range of the branches concatenated with their depthwise 3x3."""
    return f"{block_name}.widened"


class _BlockBuilder:
    """Appends one block's tensors to `tensors`. Model files store ranges under their names."""

    def __init__(self, model: Model, variant: Variant, block: Block, source: Tensor) -> None:
        self.tensors: list[Tensor] = []
        self._model = model
        self._variant = variant
        self._name = block.name
        self._source = source
        self._weights = LayerWeights(model.weights, block.name)
        self._dilations_hw = get_branch_dilations(block.dilation)
        self._branch_channels = source.channels // (2 * BRANCH_COUNT)

    def add_reduction(self) -> Tensor:
        """Add the branches' 1x1 convolutions as one product, with a plane for each branch."""
        source, name = self._source, f"{self._name}.reduced"
        output = self._get_quantization(name, BRANCH_COUNT * self._branch_channels)
        convs = [self._weights.get_conv(f"branches.{i}.reduce") for i in range(BRANCH_COUNT)]
        conv = Conv(*map(np.concatenate, zip(*convs, strict=True)))
        matrix, table, values = pack_gemm(self._variant, conv, source.quantization, len(conv.bias))
        values = values.requantize(output)
        op = Op(
            f"reduce_{source.channels}", [RowAccess(source)], matrix, table, values.make_table()
        )
        dtype, output = self._variant.activation, values.quantization
        return self._add(name, dtype, output, op, plane_count=BRANCH_COUNT, has_range=True)

    def add_dense_branch(self, reduced: Tensor) -> tuple[Tensor, DepthwiseValues]:
        """Add branch 0, whose output stays in the depthwise type."""
        variant, channels = self._variant, self._source.channels
        name = f"{self._name}.vertical0"
        operands = reduced.quantization.split(BRANCH_COUNT)[0]
        conv = self._weights.get_conv("branches.0.vertical")
        matrix, table, values = pack_gemm(variant, conv, operands, self._branch_channels)
        values = values.apply_prelu(self._weights.get_slopes("branches.0.prelu"))
        values = values.requantize(self._get_quantization(name, self._branch_channels))
        reads = self._read_vertical_taps(reduced, 0)
        op = Op(f"dense_vertical_{channels}", reads, matrix, table, values.make_table())
        vertical = self._add(name, variant.activation, values.quantization, op, has_range=True)

        conv = self._weights.get_conv("branches.0.horizontal")
        matrix, table, values = pack_gemm(variant, conv, values.quantization, self._branch_channels)
        reads = self._read_horizontal_taps(vertical, 0, plane=0)
        op = Op(f"dense_horizontal_{channels}", reads, matrix, table)
        output = self._add(f"{self._name}.branch0", variant.depthwise, values.quantization, op)
        return output, values

    def add_depthwise_branches(self, reduced: Tensor) -> tuple[Tensor, list[DepthwiseValues]]:
        """Add the other branches. They share each call, which costs as much as a short row."""
        operands = reduced.quantization.split(BRANCH_COUNT)
        vertical_values, horizontal_values, reads = [], [], []
        for branch in _DEPTHWISE_BRANCHES:
            prefix = f"branches.{branch}"
            values = DepthwiseValues.from_activations(self._variant, operands[branch])
            values = values.apply_conv(self._weights.get_conv(f"{prefix}.vertical"))
            values = values.apply_prelu(self._weights.get_slopes(f"{prefix}.prelu"))
            vertical_values.append(values)
            values = values.apply_conv(self._weights.get_conv(f"{prefix}.horizontal"))
            horizontal_values.append(values)
            reads += self._read_vertical_taps(reduced, branch)
        vertical = self._add_depthwise("depthwise_vertical", reads, vertical_values)

        reads = []
        for plane, branch in enumerate(_DEPTHWISE_BRANCHES):
            reads += self._read_horizontal_taps(vertical, branch, plane)
        output = self._add_depthwise("depthwise_horizontal", reads, horizontal_values)
        return output, horizontal_values

    def add_mix(
        self,
        branch_tensors: list[Tensor],
        branches: list[DepthwiseValues],
        plane_targets: list[QuantizationParams],
    ) -> None:
        """Add the block's output: the depthwise 3x3, the 1x1, the residual and PReLU."""
        variant, source, weights = self._variant, self._source, self._weights
        convs = map(Conv, *(np.split(part, BRANCH_COUNT) for part in weights.get_conv("depthwise")))
        planes = [*branches, *map(DepthwiseValues.apply_conv, branches, convs)]
        planes = list(map(DepthwiseValues.requantize, planes, plane_targets))

        operands = QuantizationParams.concatenate([plane.quantization for plane in planes])
        conv, residual = weights.fold_block_conv(), Addend(source.quantization)
        matrix, table, values = pack_gemm(variant, conv, operands, source.channels, addend=residual)
        values = values.apply_prelu(weights.get_slopes())
        values = values.requantize(self._get_quantization(self._name, source.channels))
        depthwise_table = join_tables([make_plane_tables(planes), values.make_table()])

        reads = []
        for tensor in branch_tensors:
            for plane in range(tensor.plane_count):
                reads += read_3x3_rows(tensor, plane=plane)
        reads.append(RowAccess(source))
        kernel = f"mix_{source.channels}"
        op = Op(kernel, reads, matrix, table, depthwise_table, in_place=True)
        output = values.quantization
        self._add(self._name, variant.activation, output, op, Role.LAYER_OUTPUT, has_range=True)

    def _add(
        self,
        name: str,
        dtype: str,
        quantization: QuantizationParams,
        op: Op,
        role: Role = Role.BLOCK_INTERMEDIATE,
        **fields: Any,
    ) -> Tensor:
        tensor = Tensor(name, role, self._source.level, dtype, quantization, op, **fields)
        self.tensors.append(tensor)
        return tensor

    def _add_depthwise(
        self, kernel: str, reads: list[RowAccess], planes: list[DepthwiseValues]
    ) -> Tensor:
        table = make_plane_tables(planes)
        op = Op(kernel, reads, depthwise_table=table, constants=(self._branch_channels,))
        output = QuantizationParams.concatenate([plane.quantization for plane in planes])
        name = f"{self._name}.{kernel}"
        return self._add(name, self._variant.depthwise, output, op, plane_count=len(planes))

    def _get_quantization(self, name: str, channels: int) -> QuantizationParams:
        return get_quantization(self._model, self._variant, name, channels)

    def _read_vertical_taps(self, reduced: Tensor, branch: int) -> list[RowAccess]:
        dilation, _ = self._dilations_hw[branch]
        return [RowAccess(reduced, tap * dilation, plane=branch) for tap in (-1, 0, 1)]

    def _read_horizontal_taps(self, tensor: Tensor, branch: int, plane: int) -> list[RowAccess]:
        _, dilation = self._dilations_hw[branch]
        return [RowAccess(tensor, plane=plane, column=tap * dilation) for tap in (-1, 0, 1)]
