"""Serializes a scheduled graph to a plan, the bytes that the C runner executes."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eadnet.engine.abi import KERNELS
from eadnet.engine.graph import Op, RowAccess, Tensor
from eadnet.engine.packing import encode_values
from eadnet.engine.planner import Schedule
from eadnet.engine.structs import ENUMERATORS, OpRecord, PlanHeader, RowAccessRecord, TensorRecord
from eadnet.engine.variants import Variant

ALIGNMENT = ENUMERATORS["ALIGNMENT"]

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Plan:
    """A serialized graph. It is valid for every image size, with the kernels of `variant`."""

    variant: Variant
    tensors: list[Tensor]
    data: Bytes


class DataSection:
    """Aligned arrays that follow a header of `header_size` bytes."""

    def __init__(self, header_size: int) -> None:
        self._size = header_size
        self._arrays: dict[int, NDArray[Any]] = {}

    def add(self, array: NDArray[Any] | None) -> int:
        """Return the offset that `array` will have, or 0 for None."""
        if array is None:
            return 0
        offset = self._size + -self._size % ALIGNMENT
        self._arrays[offset] = array
        self._size = offset + array.nbytes
        return offset

    def serialize(self, header: bytes) -> Bytes:
        """Return `header` followed by the arrays, in aligned memory."""
        data = allocate_aligned(self._size)
        data.fill(0)
        data[: len(header)] = np.frombuffer(header, np.uint8)
        for offset, array in self._arrays.items():
            data[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
        return data


def allocate_aligned(byte_count: int) -> Bytes:
    """Return uninitialized memory that starts on a cache line. NumPy aligns only to 16 bytes."""
    memory = np.empty(byte_count + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + byte_count]


def make_plan(variant: Variant, tensors: list[Tensor], *, fused: bool = True) -> Plan:
    """Schedule and serialize `tensors`, which are in execution order."""
    schedule = Schedule(tensors, fused=fused)
    ops = [op for tensor in tensors for op in tensor.ops]
    reads = [read for op in ops for read in op.reads]
    tensor_indices = {tensor: index for index, tensor in enumerate(tensors)}
    op_indices = {op: index for index, op in enumerate(ops)}
    header = PlanHeader(
        tensor_count=len(tensors),
        op_count=len(ops),
        read_count=len(reads),
        stage_count=schedule.stage_count,
        slot_count=schedule.slot_count,
    )
    arrays = TensorRecord * len(tensors), OpRecord * len(ops), RowAccessRecord * len(reads)
    section = DataSection(sum(map(ctypes.sizeof, (header, *arrays))))

    records = [header]
    records += [_encode_tensor(tensor, schedule, op_indices, section) for tensor in tensors]
    first_read = 0
    for op in ops:
        records.append(_encode_op(op, first_read, section))
        first_read += len(op.reads)
    records += [_encode_read(read, tensor_indices[read.tensor]) for read in reads]
    return Plan(variant, tensors, section.serialize(b"".join(records)))


def _encode_tensor(
    tensor: Tensor, schedule: Schedule, op_indices: dict[Op, int], section: DataSection
) -> Any:
    placement = schedule.placements[tensor]
    padding_value = None
    if schedule.needs_padding(tensor):
        padding_value = encode_values(tensor.quantization.zero_point, tensor.dtype)
    indices = [op_indices[op] for op in tensor.ops] or [-1]
    return TensorRecord(
        height_extent=tensor.level,
        width_extent=tensor.level if tensor.width_level is None else tensor.width_level,
        plane_count=tensor.plane_count,
        pixel_bytes=tensor.pixel_bytes,
        value_bytes=np.dtype(tensor.dtype).itemsize,
        halo=schedule.get_halo(tensor),
        padding_offset=section.add(padding_value),
        binding=-1 if tensor.binding is None else tensor.binding,
        slot=placement.slot,
        ring_rows=placement.ring_rows,
        stage=placement.stage,
        op=indices[0],
        op_if_resized=indices[-1],
    )


def _encode_op(op: Op, first_read: int, section: DataSection) -> Any:
    return OpRecord(
        kernel=KERNELS.index(op.kernel),
        matrix_offset=section.add(op.matrix),
        table_offset=section.add(op.table),
        depthwise_table_offset=section.add(op.depthwise_table),
        table_stride=_get_edge_stride(op.table),
        depthwise_table_stride=_get_edge_stride(op.depthwise_table),
        constants=op.constants,
        first_read=first_read,
        read_count=len(op.reads),
    )


def _get_edge_stride(table: NDArray[Any] | None) -> int:
    return table[0].nbytes if table is not None and table.ndim == 3 else 0


def _encode_read(read: RowAccess, tensor_index: int) -> Any:
    return RowAccessRecord(
        tensor=tensor_index,
        plane=read.plane,
        mapping=read.mapping,
        stride=read.stride,
        offset=read.offset,
        column=read.column,
    )
