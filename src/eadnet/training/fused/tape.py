"""Recording a pass through a network once, over buffers at fixed addresses.

Replaying the recorded operations allocates nothing and runs almost no Python. Without it, that
overhead would be a third of a training step on two cores.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eadnet.training.fused.runner import KernelCall, KernelPass, Scratch
from eadnet.training.library import CHANNEL_GROUP

ROW_CHUNK_VALUES = 16384
"""The values of one tensor in a row chunk, chosen so that a pass's tensors fit in the L2 cache."""

_ARENA_VALUES = 1 << 23
_GAP_VALUES = 17 * CHANNEL_GROUP
"""Padding between buffers, so that those of a power-of-two size map to different cache sets."""

Operation = Callable[[], object]
RecordBackward = Callable[[Tensor], tuple[Tensor, ...]]
"""Records a layer's backward pass. It takes ownership of the gradient of the layer's output, and
returns the gradient of each source."""


class _Partition(NamedTuple):
    """The division of a tensor into tasks."""

    image_count: int
    height: int
    chunk_count: int


class Tape:
    """Records operations, and owns the buffers that they use."""

    def __init__(self, use_bfloat16: bool) -> None:
        self.use_bfloat16 = use_bfloat16
        """Whether the blocks' 1x1 convs multiply in bfloat16. All buffers are float32."""
        self._thread_count = torch.get_num_threads()
        self._prologue: list[Operation] = []
        self._body: list[Operation] = []
        self._epilogue: list[Operation] = []
        self._pending_calls: list[KernelCall] = []
        self._pending_partition = _Partition(0, 0, 0)
        self._pending_releases: list[Tensor] = []
        self._arena = torch.empty(0)
        self._free_buffers: dict[int, list[Tensor]] = defaultdict(list)

    def allocate(self, *shape: int) -> Tensor:
        """Return an uninitialized buffer, preferring the last released one, which is in cache."""
        value_count = math.prod(shape)
        if self._free_buffers[value_count]:
            return self._free_buffers[value_count].pop().view(shape)
        if len(self._arena) < value_count:
            self._arena = _allocate_aligned(max(value_count + CHANNEL_GROUP, _ARENA_VALUES))
        buffer = self._arena[:value_count]
        self._arena = self._arena[value_count + -value_count % CHANNEL_GROUP + _GAP_VALUES :]
        return buffer.view(shape)

    def allocate_scratch(self, like: Tensor, channels: int) -> Scratch:
        """Return features that are valid only within one pass over `like`."""
        _, height, chunk_count = _partition_rows(like)
        chunk_height = -(-height // chunk_count)
        storage = self.allocate(self._thread_count, chunk_height, like.shape[2], channels)
        return Scratch(storage, height)

    def release(self, *buffers: Tensor) -> None:
        """Allow the passes after the current one to reuse `buffers`."""
        self._pending_releases += buffers

    def add_pass(self, like: Tensor, *calls: KernelCall, row_local: bool = False) -> None:
        """Record a pass that makes `calls` on each row chunk of `like`.

        `row_local` means that the calls read only their own rows of the previous pass's outputs,
        so the two passes may be merged.
        """
        partition = _partition_rows(like)
        if not (row_local and partition == self._pending_partition):
            self._end_pass()
        self._pending_partition = partition
        self._pending_calls += calls

    def add_operation(self, operation: Operation) -> None:
        """Record a Python callable, which ends the current pass."""
        self._end_pass()
        self._body.append(operation)

    def add_prologue(self, operation: Operation) -> None:
        """Record an operation that reads no features. It runs first, and so ends no pass."""
        self._prologue.append(operation)

    def add_epilogue(self, operation: Operation) -> None:
        """Record an operation whose result no other operation reads. It runs last."""
        self._epilogue.append(operation)

    def pop_operations(self) -> list[Operation]:
        """Remove and return the recorded operations, in execution order."""
        self._end_pass()
        operations = [*self._prologue, *self._body, *self._epilogue]
        self._prologue, self._body, self._epilogue = [], [], []
        return operations

    def _end_pass(self) -> None:
        if calls := self._pending_calls:
            image_count, _, chunk_count = self._pending_partition
            self._body.append(KernelPass(image_count, chunk_count, self._thread_count, calls))
        for buffer in self._pending_releases:
            self._free_buffers[buffer.numel()].append(buffer)
        self._pending_calls, self._pending_releases = [], []


@dataclass(frozen=True)
class WeightScope:
    """The parameters, buffers and gradients whose names start with `prefix`."""

    values: Mapping[str, Tensor]
    gradients: Mapping[str, Tensor]
    prefix: str = ""

    def __getitem__(self, name: str) -> Tensor:
        return self.values[self.prefix + name]

    def get_child(self, name: str) -> WeightScope:
        return WeightScope(self.values, self.gradients, f"{self.prefix}{name}.")

    def get_values(self, *names: str) -> list[Tensor]:
        return [self[name] for name in names]

    def get_gradients(self, *names: str) -> list[Tensor]:
        return [self.gradients[self.prefix + name] for name in names]


def _allocate_aligned(value_count: int) -> Tensor:
    """Allocate through NumPy, which requests huge pages, and skip to a CHANNEL_GROUP boundary."""
    memory = torch.from_numpy(np.empty(value_count, np.float32))
    return memory[-memory.data_ptr() // memory.itemsize % CHANNEL_GROUP :]


def _partition_rows(features: Tensor) -> _Partition:
    image_count, height, width, channels = features.shape
    chunk_count = max(1, min(height, height * width * channels // ROW_CHUNK_VALUES))
    return _Partition(image_count, height, chunk_count)
