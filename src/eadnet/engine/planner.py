"""Decides which tensors are fused into their readers, and when and where the rest are stored.

A fused tensor exists only as a ring buffer of a few rows in each thread. The others are roots,
which are stored whole. Threads compute one stage of roots at a time, with a barrier after each.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from eadnet.engine.graph import Role, RowAccess, RowMapping, Tensor
from eadnet.engine.structs import ENUMERATORS

MAX_RING = ENUMERATORS["MAX_RING"]
MAX_FUSED_LAYERS = 2
"""A thread that starts a row chunk recomputes the rows above it for every fused 3x3 in a chain."""


@dataclass
class Placement:
    """A tensor's storage: `ring_rows` in each thread, a shared `slot`, or else a binding."""

    ring_rows: int = 0
    slot: int = -1
    stage: int = 0


class Schedule:
    """The placement of each tensor.

    Args:
        tensors: The graph, in execution order.
        fused: False keeps every tensor of the network whole after a run, for calibration.
    """

    def __init__(self, tensors: list[Tensor], *, fused: bool = True) -> None:
        self.placements = {tensor: Placement() for tensor in tensors}
        self._accesses: dict[Tensor, list[RowAccess]] = {tensor: [] for tensor in tensors}
        self._readers: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in tensors}
        for tensor in tensors:
            for read in tensor.reads:
                self._accesses[read.tensor].append(read)
            for source in {read.tensor for read in tensor.reads}:
                self._readers[source].append(tensor)
        for tensor in tensors:
            if self._should_fuse(tensor, fused):
                self.placements[tensor].ring_rows = self._get_row_span(tensor)
        roots = [tensor for tensor in tensors if tensor.op and not self._is_fused(tensor)]
        self.stage_count = self._assign_stages(roots)
        self.slot_count = self._assign_slots(roots, reuse=fused)

    def get_halo(self, tensor: Tensor) -> int:
        """Return the padding pixels that the tensor's readers need on each side of a row."""
        return max((abs(read.column) + read.halo for read in self._accesses[tensor]), default=0)

    def needs_padding(self, tensor: Tensor) -> bool:
        """Return whether any reader goes beyond the tensor's rows or columns."""
        has_padded_rows = any(
            read.mapping == RowMapping.PADDED and read.offset for read in self._accesses[tensor]
        )
        return has_padded_rows or self.get_halo(tensor) > 0

    def _should_fuse(self, tensor: Tensor, fuse_network: bool) -> bool:
        if tensor.binding is not None:
            return False
        if tensor.role == Role.PRE_OR_POSTPROCESSING:
            return True
        if not fuse_network:
            return False
        if tensor.level == 0:
            return True
        if tensor.role == Role.BLOCK_INTERMEDIATE:
            return self._get_row_span(tensor) <= MAX_RING  # Dilated taps are too far apart.
        if self._is_forked(tensor):
            return tensor.level == 1 and self._has_readers_in_one_stage(tensor)
        if any(map(self._is_forked, self._get_fused_sources(tensor))):
            return False
        return self._count_fused_layers(tensor) <= MAX_FUSED_LAYERS

    def _get_row_span(self, tensor: Tensor) -> int:
        offsets = [read.offset for read in self._accesses[tensor]]
        return max(offsets) - min(offsets) + 1

    def _is_fused(self, tensor: Tensor) -> bool:
        return self.placements[tensor].ring_rows > 0

    def _is_forked(self, tensor: Tensor) -> bool:
        return len(self._readers[tensor]) > 1

    def _get_fused_sources(self, tensor: Tensor) -> set[Tensor]:
        return {read.tensor for read in tensor.reads if self._is_fused(read.tensor)}

    def _has_readers_in_one_stage(self, tensor: Tensor) -> bool:
        """Return whether its readers are consecutive, read nothing else, and have stride 2."""
        readers, tensors = self._readers[tensor], list(self.placements)
        first = tensors.index(readers[0])
        are_consecutive = tensors[first : first + len(readers)] == readers
        reads = (read for reader in readers for read in reader.reads)
        return are_consecutive and all(read.tensor is tensor and read.stride == 2 for read in reads)

    def _count_fused_layers(self, tensor: Tensor) -> int:
        """Return the length of the longest fused chain to `tensor`. A block counts as one."""
        upstream = max(map(self._count_fused_layers, self._get_fused_sources(tensor)), default=0)
        return upstream + (tensor.role != Role.BLOCK_INTERMEDIATE)

    def _iterate_dependencies(
        self, tensor: Tensor, is_same_row: bool = True
    ) -> Iterator[tuple[Tensor, bool]]:
        """Yield each tensor that a row reads, also through fusion, and whether at that row only."""
        for source, is_aligned in {(read.tensor, read.is_same_row) for read in tensor.reads}:
            yield source, is_same_row and is_aligned
            if self._is_fused(source):
                yield from self._iterate_dependencies(source, is_same_row and is_aligned)

    def _assign_stages(self, roots: list[Tensor]) -> int:
        """Return the stage count. A root joins the last stage unless it reads its other rows."""
        members: list[Tensor] = []
        stage = -1
        for root in roots:
            dependencies = list(self._iterate_dependencies(root))
            needs_barrier = any(
                source in members and not is_same_row for source, is_same_row in dependencies
            )
            if not members or needs_barrier or root.level != members[0].level:
                members = []
                stage += 1
            members.append(root)
            self.placements[root].stage = stage
            for source, _ in dependencies:
                if self._is_fused(source):
                    self.placements[source].stage = stage
        return stage + 1

    def _assign_slots(self, roots: list[Tensor], reuse: bool) -> int:
        """Return the slot count. With `reuse`, a slot is free after its tensor's last reader."""
        occupants: dict[int, Tensor] = {}
        for root in roots:
            if self._readers[root]:
                slot = self._find_reusable_slot(root, occupants) if reuse else None
                slot = len(occupants) if slot is None else slot
                occupants[slot] = root
                self.placements[root].slot = slot
        return len(occupants)

    def _find_reusable_slot(self, root: Tensor, occupants: dict[int, Tensor]) -> int | None:
        """Return the residual's slot, or else the free slot of the most similar size."""
        if residual := self._find_overwritable_residual(root):
            return self.placements[residual].slot
        size_differences = {
            slot: abs(_get_relative_size(occupant) - _get_relative_size(root))
            for slot, occupant in occupants.items()
            if self._run_before(self._readers[occupant], root)
        }
        return min(size_differences, key=size_differences.__getitem__, default=None)

    def _find_overwritable_residual(self, root: Tensor) -> Tensor | None:
        """Return the residual if `root` can overwrite it, which halves the memory traffic."""
        if not (root.op and root.op.in_place):
            return None
        residual = root.op.reads[-1].tensor
        other_readers = [reader for reader in self._readers[residual] if reader is not root]
        has_slot = self.placements[residual].slot >= 0
        has_same_layout = self.get_halo(residual) == self.get_halo(root)
        is_free = self._run_before(other_readers, root)
        return residual if has_slot and has_same_layout and is_free else None

    def _run_before(self, tensors: list[Tensor], root: Tensor) -> bool:
        """Return whether all of `tensors` are in earlier stages than `root`."""
        stage = self.placements[root].stage
        return all(self.placements[tensor].stage < stage for tensor in tensors)


def _get_relative_size(tensor: Tensor) -> float:
    """Return the tensor's bytes for each pixel of the working size."""
    return tensor.pixel_bytes * tensor.plane_count / 4.0**tensor.level
