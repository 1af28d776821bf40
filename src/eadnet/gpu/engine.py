"""Runs a model's kernels on batches, with one arena and a bounded cache of CUDA graphs."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from eadnet.errors import ImageError, ModelError, OptionError
from eadnet.gpu.lowering import lower_model
from eadnet.gpu.planner import Geometry, Plan, Planner, make_conversion, plan_results
from eadnet.model.file import ModelSource, read_model
from eadnet.model.geometry import Size, check_size, get_padding, get_stride, get_working_size
from eadnet.nn.devices import find_device
from eadnet.nn.graphs import capture_graph

MAX_CACHED_PLANS = 16
MAX_SIDE = 1 << 18
"""Offsets between the rows of one conv are 32-bit."""
_HIGHEST_CLASS = -1


@dataclass(frozen=True, eq=False)
class BatchResult:
    """The segmentation of a batch. Its tensors are on the device. No later call changes them."""

    labels: Tensor
    """Class ids, uint8 (N, H, W)."""
    _logits: Tensor
    _geometry: Geometry

    @property
    def logits(self) -> Tensor:
        """The classifier's output for the padded working size, float16 (N, classes, h, w)."""
        return self._logits.transpose(1, 2)

    def replace_logits(self, logits: Tensor) -> BatchResult:
        """Return the result for other `logits` of the same shape, such as smoothed ones."""
        result = BatchResult(
            torch.empty_like(self.labels), torch.empty_like(self._logits), self._geometry
        )
        result.logits.copy_(logits)
        result._reduce_classes(result.labels, None)
        return result

    def compute_confidence(self) -> Tensor:
        """Return the softmax probability of each pixel's label, float32 (N, H, W) in [0, 1]."""
        return self._compute_softmax(_HIGHEST_CLASS)

    def compute_probability(self, class_index: int) -> Tensor:
        """Return the softmax probability of one class, float32 (N, H, W) in [0, 1]."""
        class_count = self._logits.shape[2]
        if class_index not in range(class_count):
            raise OptionError(
                f"class_index must be from 0 to {class_count - 1}, got {class_index}."
            )
        return self._compute_softmax(int(class_index))

    def _compute_softmax(self, class_index: int) -> Tensor:
        output = torch.empty_like(self.labels, dtype=torch.float32)
        self._reduce_classes(output, class_index)
        return output

    def _reduce_classes(self, output: Tensor, class_index: int | None) -> None:
        class_count = self._logits.shape[2]
        with torch.cuda.device_of(output):  # type: ignore[no-untyped-call]
            plan_results(self._logits, output, self._geometry, class_count, class_index).enqueue()


@dataclass
class _CacheEntry:
    plan: Plan
    has_run: bool = False
    graph: torch.cuda.CUDAGraph | None = None


class GpuEngine:
    """Segments batches on an NVIDIA GPU, in float16. Threads and streams may share it.

    All input shapes share one arena, so memory is that of the largest batch so far. Triton compiles
    the kernels during the first call, and caches them on disk.

    Args:
        model: A bundled name, a model file, a run directory or a `Model`.
        size: The working size's short side, or "native". The default is the model's own.
        device: A CUDA device. "cpu" works only in Triton's interpreter.
    """

    def __init__(
        self, model: ModelSource = "camvid", size: Size | None = None, device: str = "cuda"
    ) -> None:
        self.model = read_model(model)
        if not self.model.classes:
            raise ModelError("The model has no classes: it is only a start for training.")
        self.size = self.model.size if size is None else check_size(size)
        self._arena = torch.empty(0, dtype=torch.uint8, device=find_device(device))
        self.device = self._arena.device
        self._program = lower_model(self.model, self.device)
        self._conversions = {
            bgr: make_conversion(self.model.bands, bgr, self.device) for bgr in (False, True)
        }
        self._stride = get_stride(self.model.architecture)
        self._cache: OrderedDict[tuple[Geometry, bool], _CacheEntry] = OrderedDict()
        self._needs_compilation = self._arena.is_cuda
        self._lock = threading.Lock()
        self._arena_released = torch.cuda.Event() if self._arena.is_cuda else None  # type: ignore[no-untyped-call]

    @property
    def arena_size(self) -> int:
        """The bytes of device memory that the engine holds for inputs and activations."""
        return len(self._arena)

    def __call__(
        self,
        images: Tensor,
        *,
        bgr: bool = False,
        working_hw: tuple[int, int] | None = None,
        output_hw: tuple[int, int] | None = None,
    ) -> BatchResult:
        """Enqueue the segmentation of `images` on the current stream, without waiting for it.

        Args:
            images: Raw samples, (N, H, W, bands), in the dtype of `model.bands`, on any device.
            bgr: Whether the bands are in reverse order.
            working_hw: The size at which the network runs. The default follows from `size`.
            output_hw: The size of the labels. The default is (H, W).
        """
        geometry = self._get_geometry(images, working_hw, output_hw)
        with self._acquire_arena():
            entry = self._get_entry(geometry, bgr)
            entry.plan.images.copy_(images.detach(), non_blocking=self._arena.is_cuda)
            self._run_entry(entry)
            logits = entry.plan.logits[:, :, : len(self.model.classes)]
            logits = logits.clone(memory_format=torch.contiguous_format)
            return BatchResult(entry.plan.labels.clone(), logits, geometry)

    def build_plan(self, images: Tensor, *, bgr: bool = False) -> Plan:
        """Return the launches that segment `images`, for profiling. They use the shared arena."""
        geometry = self._get_geometry(images, None, None)
        with self._acquire_arena():
            return self._get_entry(geometry, bgr).plan

    def _get_geometry(
        self, images: Tensor, working_hw: tuple[int, int] | None, output_hw: tuple[int, int] | None
    ) -> Geometry:
        if not isinstance(images, Tensor) or images.ndim != 4 or not images.numel():
            actual = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
            raise ImageError(f"images must be a nonempty (N, H, W, bands) tensor, got {actual}.")
        batch_size, height, width, band_count = images.shape
        bands = self.model.bands
        if (band_count, images.dtype) != (bands.count, getattr(torch, bands.dtype)):
            raise ImageError(
                f"images must have {bands.count} bands of {bands.dtype}, "
                f"got {band_count} of {images.dtype}."
            )
        output_hw = _check_sides("output_hw", output_hw or (height, width))
        working_hw = _check_sides(
            "working_hw", working_hw or get_working_size(output_hw, self.size, self.model.tile_side)
        )
        bottom, right = get_padding(working_hw, self._stride)
        padded_hw = working_hw[0] + bottom, working_hw[1] + right
        image_hw = _check_sides("The size of images", (height, width))
        return Geometry(batch_size, image_hw, working_hw, padded_hw, output_hw)

    @contextmanager
    def _acquire_arena(self) -> Iterator[None]:
        """Order this use of the arena after the previous one, on the host and on the device."""
        device_guard = torch.cuda.device_of(self._arena)  # type: ignore[no-untyped-call]
        # Tensors that are created in inference mode could not be updated outside it.
        with self._lock, device_guard, torch.inference_mode(False):
            if self._arena_released is None:
                yield
                return
            self._arena_released.wait()
            try:
                yield
            finally:
                self._arena_released.record()

    def _get_entry(self, geometry: Geometry, bgr: bool) -> _CacheEntry:
        key = geometry, bgr
        if key not in self._cache:
            conversion = self._conversions[bgr]
            planner = Planner(self._program, conversion, geometry, len(self.model.classes))
            self._make_room(planner.arena_size)
            self._cache[key] = _CacheEntry(planner.build_plan(self._arena))
        self._cache.move_to_end(key)
        return self._cache[key]

    def _make_room(self, arena_size: int) -> None:
        """Make the arena at least `arena_size` bytes, and the cache one entry short of full."""
        if self._arena_released is not None:
            self._arena_released.synchronize()  # Another stream may still use what is freed here.
        if arena_size > self.arena_size:
            self._cache.clear()  # The graphs hold addresses in the old arena.
            # PyTorch caches freed blocks, so grow geometrically to bound their sum.
            arena_size = max(arena_size, self.arena_size * 3 // 2)
            self._arena = self._arena.new_empty(0)
            self._arena = self._arena.new_empty(arena_size)
        if len(self._cache) == MAX_CACHED_PLANS:
            self._cache.popitem(last=False)

    def _run_entry(self, entry: _CacheEntry) -> None:
        """Capture a graph at a shape's second call, so that a shape seen only once costs none."""
        if self._needs_compilation:
            entry.plan.compile_kernels()
            self._needs_compilation = False
        if entry.has_run and entry.graph is None and self._arena.is_cuda:
            entry.graph = capture_graph(entry.plan.enqueue)
        if entry.graph is None:
            entry.plan.enqueue()
        else:
            entry.graph.replay()
        entry.has_run = True


def _check_sides(name: str, size_hw: tuple[int, int]) -> tuple[int, int]:
    if len(size_hw) != 2 or not all(0 < side <= MAX_SIDE for side in size_hw):
        raise OptionError(f"{name} must be two sides from 1 to {MAX_SIDE}, got {size_hw}.")
    return int(size_hw[0]), int(size_hw[1])
