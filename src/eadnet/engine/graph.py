"""The engine's graph: tensors, and the op that computes each row of one.

native/engine/abi.h documents the extents, bindings and row mappings.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eadnet.engine.structs import ENUMERATORS
from eadnet.model.folding import Float64Array

IMAGE_EXTENT = ENUMERATORS["EXTENT_IMAGE"]
OUTPUT_EXTENT = ENUMERATORS["EXTENT_OUTPUT"]
UNPADDED_EXTENT = ENUMERATORS["EXTENT_UNPADDED"]
FILTER_EXTENT = ENUMERATORS["EXTENT_FILTER"]
EDGE_COUNT = ENUMERATORS["EDGE_COUNT"]
CLASS_INDEX_PLACEHOLDER = ENUMERATORS["CLASS_INDEX_PLACEHOLDER"]


class Binding(IntEnum):
    """The caller's buffers."""

    IMAGE = ENUMERATORS["BINDING_IMAGE"]
    LOGITS = ENUMERATORS["BINDING_LOGITS"]
    LABELS = ENUMERATORS["BINDING_LABELS"]
    CONFIDENCE = ENUMERATORS["BINDING_CONFIDENCE"]
    PROBABILITY = ENUMERATORS["BINDING_PROBABILITY"]
    OVERLAY = ENUMERATORS["BINDING_OVERLAY"]


class RowMapping(IntEnum):
    """How an output row selects a source row."""

    PADDED = ENUMERATORS["MAPPING_PADDED"]
    CLAMPED = ENUMERATORS["MAPPING_CLAMPED"]
    SCALED = ENUMERATORS["MAPPING_SCALED"]
    FILTERED = ENUMERATORS["MAPPING_FILTERED"]


class Role(Enum):
    """A tensor's part in the network, which decides how the planner fuses it."""

    LAYER_OUTPUT = auto()
    BLOCK_INTERMEDIATE = auto()
    PRE_OR_POSTPROCESSING = auto()


class QuantizationParams(NamedTuple):
    """For each channel, a stored value represents `(stored - zero_point) * scale`."""

    scale: Float64Array
    zero_point: Float64Array

    @classmethod
    def identity(cls, channels: int) -> QuantizationParams:
        return cls(np.ones(channels), np.zeros(channels))

    @classmethod
    def symmetric(cls, scale: Float64Array) -> QuantizationParams:
        return cls(scale, np.zeros_like(scale))

    @classmethod
    def concatenate(cls, parts: Sequence[QuantizationParams]) -> QuantizationParams:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def split(self, count: int) -> list[QuantizationParams]:
        """Return the parameters of `count` equal groups of consecutive channels."""
        return list(map(QuantizationParams, *(values.reshape(count, -1) for values in self)))


@dataclass(frozen=True)
class RowAccess:
    """One row pointer that a kernel receives. Output row y reads row `y * stride + offset`.

    Attributes:
        column: The pixels by which the pointer is moved to the right.
        halo: The pixels that the kernel itself reads beyond each end of the row.
    """

    tensor: Tensor
    offset: int = 0
    stride: int = 1
    mapping: RowMapping = RowMapping.PADDED
    plane: int = 0
    column: int = 0
    halo: int = 0

    @property
    def is_same_row(self) -> bool:
        return (self.offset, self.stride, self.mapping) == (0, 1, RowMapping.PADDED)


@dataclass(frozen=True, eq=False)
class Op:
    """A kernel and its arguments. If `in_place`, the output may overwrite the last read.

    A table with three dimensions holds one table for each `enum edge`.
    """

    kernel: str
    reads: list[RowAccess]
    matrix: NDArray[Any] | None = None
    table: NDArray[Any] | None = None
    depthwise_table: NDArray[Any] | None = None
    constants: tuple[int, ...] = ()
    in_place: bool = False


@dataclass(eq=False)
class Tensor:
    """An activation. Each row holds `plane_count` planes, which divide the channels equally.

    Attributes:
        name: A label for debugging, and the name of its int8 range if `has_range`.
        level: The height's extent: how many times the working size is halved, or an `*_EXTENT`.
        op: What computes a row. An input has none.
        op_if_resized: Replaces `op` when the image does not have the working size or, for an
            output, when `Library.is_enlarged`.
        width_level: The width's extent, if it is not `level`.
        has_range: Whether calibration records its range.
        offset: A constant for each channel that was subtracted before quantization, if any.
    """

    name: str
    role: Role
    level: int
    dtype: str
    quantization: QuantizationParams = field(repr=False)
    op: Op | None = field(default=None, repr=False)
    op_if_resized: Op | None = field(default=None, repr=False)
    width_level: int | None = None
    plane_count: int = 1
    binding: Binding | None = None
    has_range: bool = False
    offset: Float64Array | None = field(default=None, repr=False)

    @property
    def channels(self) -> int:
        return len(self.quantization.scale)

    @property
    def pixel_bytes(self) -> int:
        """The size of one pixel of one plane."""
        return self.channels // self.plane_count * np.dtype(self.dtype).itemsize

    @property
    def ops(self) -> list[Op]:
        return [op for op in (self.op, self.op_if_resized) if op]

    @property
    def reads(self) -> list[RowAccess]:
        return [read for op in self.ops for read in op.reads]


def make_io_tensor(
    name: str, level: int, dtype: str, channels: int, op: Op | None = None, **fields: Any
) -> Tensor:
    """Return an unquantized tensor that comes before or after the network."""
    quantization = QuantizationParams.identity(channels)
    return Tensor(name, Role.PRE_OR_POSTPROCESSING, level, dtype, quantization, op, **fields)


def read_3x3_rows(
    tensor: Tensor, stride: int = 1, halo: int = 1, plane: int = 0
) -> list[RowAccess]:
    """Return accesses to the three rows under a 3x3 convolution."""
    return [RowAccess(tensor, offset, stride, plane=plane, halo=halo) for offset in (-1, 0, 1)]


def read_bilinear_rows(tensor: Tensor, halo: int = 0) -> list[RowAccess]:
    """Return accesses to the two rows that a bilinear resize interpolates."""
    return [RowAccess(tensor, offset, mapping=RowMapping.SCALED, halo=halo) for offset in (0, 1)]
