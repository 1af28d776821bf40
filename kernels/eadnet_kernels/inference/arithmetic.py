"""The kernels' arithmetic, for every number format.

A kernel computes an accumulator for each output value, and `Epilogue` scales it and applies PReLU.
Both use float32 or, for int8, int16 with Q15 multipliers, which doubles the lanes and needs no
conversions. An int8 matrix product accumulates in int32, and is then shifted down to int16.
"""

from collections.abc import Sequence

import halide as hl

from eadnet_kernels.abi import DEPTHWISE_SHIFT, EpilogueField
from eadnet_kernels.targets import AVX512, Variant

type Index = hl.Expr | int

TYPES = {
    "float32": hl.Float(32),
    "uint16": hl.UInt(16),
    "int16": hl.Int(16),
    "uint8": hl.UInt(8),
    "int8": hl.Int(8),
}


class Epilogue:
    """One output channel's column of a table whose rows are the `EpilogueField`s."""

    def __init__(
        self, variant: Variant, table: hl.ImageParam, channel: Index, channel_count: Index
    ) -> None:
        self._variant = variant
        self._table = table
        self._channel = channel
        self._channel_count = channel_count

    def __getitem__(self, field: int) -> hl.Expr:
        return self._table[self._channel + int(field) * self._channel_count]

    def add_addend(self, accumulator: hl.Expr, activation: hl.Expr) -> hl.Expr:
        """Add a residual or pooled `activation` to `accumulator`."""
        scale = self[EpilogueField.ADDEND_SCALE]
        return accumulator + multiply(self._variant, to_depthwise_type(activation), scale)

    def accumulate_taps(self, values: Sequence[hl.Expr]) -> hl.Expr:
        """Return the accumulator of a depthwise conv. `values` have the table's type."""
        accumulator = self[EpilogueField.BIAS]
        for index, value in enumerate(values):
            accumulator += multiply(self._variant, value, self[EpilogueField.TAPS + index])
        return accumulator

    def rescale(self, accumulator: hl.Expr, *, prelu: bool = False) -> hl.Expr:
        """Convert to the output's units. PReLU only selects another scale for negative values."""
        if not prelu and not self._variant.quantized:
            return hl.f32(accumulator)
        scale = self[EpilogueField.SCALE]
        if prelu:
            scale = hl.select(accumulator < 0, self[EpilogueField.NEGATIVE_SCALE], scale)
        return multiply(self._variant, accumulator, scale)

    def to_activation(self, accumulator: hl.Expr, *, prelu: bool = False) -> hl.Expr:
        """Rescale `accumulator`, and convert it to the variant's activation type."""
        value = self.rescale(accumulator, prelu=prelu)
        if self._variant.quantized:
            value = hl.saturating_add(value, self[EpilogueField.ZERO_POINT])
            if self._variant.isa.lanes == AVX512.lanes:
                return _narrow_full_vectors(value, TYPES["uint8"], 0, 255)
        return encode_activation(value, self._variant.activation)


def multiply(variant: Variant, value: hl.Expr, weight: hl.Expr) -> hl.Expr:
    """Multiply `value` by a float32 or Q15 `weight`."""
    if weight.type().is_float():
        return hl.f32(value) * weight
    # Each form is one instruction. They differ only for a weight of -1, which packing avoids.
    if variant.isa.machine == "aarch64":
        return hl.rounding_mul_shift_right(value, weight, 15)
    return hl.i16(hl.rounding_shift_right(hl.widening_mul(value, weight), 15))


def to_unsigned(activation: hl.Expr) -> hl.Expr:
    """Return an int8 variant's `activation` in the range 0 to 255."""
    return hl.u8(activation) ^ 128 if activation.type() == TYPES["int8"] else activation


def to_depthwise_type(activation: hl.Expr) -> hl.Expr:
    """Convert `activation` to float32 or, if it is quantized, to a shifted int16."""
    if activation.type() in (TYPES["float32"], TYPES["uint16"]):
        return decode_activation(activation)
    return hl.i16(to_unsigned(activation)) << DEPTHWISE_SHIFT


def decode_activation(activation: hl.Expr) -> hl.Expr:
    """Convert `activation` to float32."""
    if activation.type() == TYPES["uint16"]:
        return hl.reinterpret(hl.Float(32), hl.u32(activation) << 16)
    return hl.f32(to_unsigned(activation))


def encode_activation(value: hl.Expr, dtype: str) -> hl.Expr:
    """Convert `value` to an activation. Integer types truncate, and saturate at 0 and 255."""
    if dtype == "float32":
        return hl.f32(value)
    if dtype == "uint16":  # With 0x8000, Halide would emulate an overflow-safe rounding shift.
        return hl.u16((hl.reinterpret(hl.UInt(32), hl.f32(value)) + 0x7FFF) >> 16)
    if value.type().is_float():
        value = hl.i16_sat(hl.i32(value))
    if value.type() == TYPES["int16"]:
        value = hl.clamp(value, 0, 255) if dtype == "int16" else hl.u8_sat(value)
    return hl.cast(TYPES[dtype], value ^ 128 if dtype == "int8" else value)


def _narrow_full_vectors(value: hl.Expr, narrow_type: hl.Type, low: int, high: int) -> hl.Expr:
    """A saturating cast for AVX-512, where Halide's own casts operate on half vectors.

    Toggling a discarded bit defeats Halide's pattern matching, and LLVM then emits two
    instructions instead of five.
    """
    return hl.cast(narrow_type, hl.clamp(value, low, high) ^ (1 << narrow_type.bits()))
