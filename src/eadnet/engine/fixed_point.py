"""Builds the tables of depthwise convs and of every epilogue, in float32 or 16-bit fixed point.

Each of int8's scales covers the worst case of its inputs, so no sum can overflow and none needs
calibration. That still leaves several more bits than the 8-bit activations on either side have.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eadnet.engine.abi import DEPTHWISE_ROW_BYTES, DEPTHWISE_SHIFT, EpilogueField
from eadnet.engine.graph import QuantizationParams
from eadnet.engine.variants import Variant
from eadnet.model.folding import Conv, Float64Array

Q15_ONE = 2**15
"""The multiplier 1.0 in Q15 fixed point, which is just beyond int16."""
MAX_MAGNITUDE = Q15_ONE - 16
"""Leaves headroom for the rounding of every tap."""

_ADDITIVE_FIELDS = (EpilogueField.BIAS, EpilogueField.ZERO_POINT)
"""The other fields of a table are multipliers."""


@dataclass(frozen=True)
class DepthwiseValues:
    """Describes the values in a chain of depthwise operations. Each method appends an operation.

    Attributes:
        variant: The kernels that compute them.
        quantization: How they are stored.
        bound: The largest real magnitude that each channel can have.
        fields: The rows of the table that computes them, by EpilogueField.
    """

    variant: Variant
    quantization: QuantizationParams
    bound: Float64Array
    fields: dict[int, Float64Array] = field(default_factory=dict)

    @classmethod
    def from_activations(cls, variant: Variant, source: QuantizationParams) -> DepthwiseValues:
        """Describe activations after a kernel has widened them to the depthwise type."""
        bound = source.scale * np.maximum(source.zero_point, 255 - source.zero_point)
        factor = 2**DEPTHWISE_SHIFT if variant.quantized else 1
        widened = QuantizationParams(source.scale / factor, source.zero_point * factor)
        return cls(variant, widened, bound)

    def apply_conv(self, conv: Conv) -> DepthwiseValues:
        """Apply a depthwise convolution, in a new table. Each tap may have its own scale.

        A bias of shape (EDGE_COUNT, channels) gives a table for each edge.
        """
        source_scale, source_zero_point = self.quantization
        weight = conv.weight.reshape(len(conv.weight), -1).T
        bound = (abs(weight) * self.bound).sum(0) + np.atleast_2d(abs(conv.bias)).max(0)
        scale = self._get_scale_above(bound / MAX_MAGNITUDE, (abs(weight) * source_scale).max(0))
        taps = weight * source_scale / scale
        if self.variant.quantized:
            taps = np.rint(taps * Q15_ONE) / Q15_ONE
        fields = {EpilogueField.TAPS + index: tap for index, tap in enumerate(taps)}
        fields[EpilogueField.BIAS] = conv.bias / scale - (taps * source_zero_point).sum(0)
        return DepthwiseValues(self.variant, QuantizationParams.symmetric(scale), bound, fields)

    def apply_prelu(self, slopes: Float64Array) -> DepthwiseValues:
        """Apply PReLU with one slope for each channel."""
        max_slopes = np.maximum(abs(slopes), 1)
        scale = self._get_scale_above(max_slopes * self.quantization.scale)
        multiplier = self.quantization.scale / scale
        fields = dict(self.fields)
        fields[EpilogueField.SCALE] = multiplier
        fields[EpilogueField.NEGATIVE_SCALE] = multiplier * slopes
        quantization = QuantizationParams.symmetric(scale)
        return DepthwiseValues(self.variant, quantization, self.bound * max_slopes, fields)

    def requantize(self, target: QuantizationParams) -> DepthwiseValues:
        """Convert to activations. A multiplier must be below 1, so the scale cannot decrease."""
        scale = np.maximum(target.scale, self._get_scale_above(self.quantization.scale))
        fields = self.fields | {EpilogueField.ZERO_POINT: target.zero_point}
        for index in (EpilogueField.SCALE, EpilogueField.NEGATIVE_SCALE):
            fields[index] = fields.get(index, 1) * self.quantization.scale / scale
        quantization = QuantizationParams(scale, target.zero_point)
        return replace(self, quantization=quantization, fields=fields)

    def make_table(self) -> NDArray[Any]:
        """Return the kernel's table, ([edges,] fields, channels), in float32 or int16."""
        edge_shape = np.shape(self.fields.get(EpilogueField.BIAS, 0))[:-1]
        table = np.zeros((*edge_shape, max(self.fields) + 1, len(self.bound)))
        for index, values in self.fields.items():
            is_q15 = self.variant.quantized and index not in _ADDITIVE_FIELDS
            table[..., index, :] = values * Q15_ONE if is_q15 else values
        if not self.variant.quantized:
            return table.astype(np.float32)
        # The bias may wrap around, as the kernel's sum does.
        return np.rint(table).astype(np.int64).astype(np.int16)

    def _get_scale_above(self, *lower_bounds: Float64Array) -> Float64Array:
        """Return the scale that slightly exceeds all of `lower_bounds`, or 1 for floats."""
        if not self.variant.quantized:
            return np.ones_like(lower_bounds[0])
        scale: Float64Array = np.max(lower_bounds, 0) * (Q15_ONE / MAX_MAGNITUDE) + 1e-30
        return scale


def make_plane_tables(planes: Sequence[DepthwiseValues]) -> NDArray[Any]:
    """Return the tables of a block's narrow planes side by side, each repeated to fill a vector."""
    tables = [plane.make_table() for plane in planes]
    return join_tables([np.tile(each, DEPTHWISE_ROW_BYTES // each[0].nbytes) for each in tables])


def join_tables(tables: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Return `tables` side by side, with zeros in the rows that some of them lack."""
    row_count = max(map(len, tables))
    return np.hstack([pad_with_zeros(table, (row_count, table.shape[1])) for table in tables])


def pad_with_zeros(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Return `values` extended to `shape` with zeros at the end of each axis."""
    result = np.zeros(shape, values.dtype)
    result[tuple(map(slice, values.shape))] = values
    return result
