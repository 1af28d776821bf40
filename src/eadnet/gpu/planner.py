"""Turns a program into kernel launches for one batch shape, with buffers in one arena."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import AsyncCompileMode

from eadnet.gpu.kernels.resampling import compute_pixels, compute_results
from eadnet.gpu.lowering import Arguments, Op, Program
from eadnet.gpu.packing import Activation
from eadnet.model.architecture import get_feature_size
from eadnet.model.bands import Bands

ALIGNMENT = 256
COMPILER_OPTIONS = {"enable_fp_fusion": True}
"""Triton 3.10 no longer emits fused multiply-adds by default."""
_PIXEL_TILE = 64
_RESULT_TILE = 128


class Geometry(NamedTuple):
    """The sizes of one call, from the input to the labels."""

    batch_size: int
    image_hw: tuple[int, int]
    working_hw: tuple[int, int]
    padded_hw: tuple[int, int]
    """The working size, rounded up to the network's stride."""
    output_hw: tuple[int, int]


class Conversion(NamedTuple):
    """How raw samples become pixels. The tensors are arguments of `compute_pixels`."""

    dtype: torch.dtype
    band_count: int
    band_indices: Tensor
    ranges: Tensor | None
    is_identity: bool


def make_conversion(bands: Bands, is_reversed: bool, device: torch.device) -> Conversion:
    """Return the conversion of `bands`. A single band is repeated in all channels."""
    channel_bands = np.arange(4) % bands.count
    indices = bands.count - 1 - channel_bands if is_reversed else channel_bands
    ranges = np.stack([bands.offsets[channel_bands], bands.gains[channel_bands]])
    return Conversion(
        dtype=getattr(torch, bands.dtype),
        band_count=bands.count,
        band_indices=torch.tensor(indices, dtype=torch.int32, device=device),
        ranges=None if bands.is_identity else torch.tensor(ranges, device=device),
        is_identity=bands.is_identity and bands.count > 1 and not is_reversed,
    )


class Launch(NamedTuple):
    """One kernel launch."""

    layer_name: str
    kernel: Any
    grid: tuple[int, ...]
    arguments: Arguments

    def enqueue(self) -> None:
        self.kernel[self.grid](**self.arguments, **COMPILER_OPTIONS)


class Plan(NamedTuple):
    """Launches that read `images` and write `logits` and `labels`. All are views of the arena."""

    launches: list[Launch]
    images: Tensor
    logits: Tensor
    labels: Tensor

    def enqueue(self) -> None:
        for launch in self.launches:
            launch.enqueue()

    def compile_kernels(self) -> None:
        """Compile in parallel what `enqueue` would compile in turn. Errors recur at the launch."""
        with ThreadPoolExecutor() as executor, AsyncCompileMode(executor, ignore_errors=True):
            for launch in self.launches:
                launch.kernel.warmup(grid=launch.grid, **launch.arguments, **COMPILER_OPTIONS)


class _Buffer(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def view_arena(self, arena: Tensor) -> Tensor:
        return arena[self.offset : self.end].view(self.dtype).view(self.shape)


class Planner:
    """Assigns arena offsets. An activation's memory is reused after the last op that reads it."""

    def __init__(
        self, program: Program, conversion: Conversion, geometry: Geometry, class_count: int
    ) -> None:
        self._program = program
        self._conversion = conversion
        self._geometry = geometry
        self._class_count = class_count
        self._live_buffers: list[_Buffer] = []
        self.arena_size = 0
        """The number of bytes that `build_plan` needs."""

        batch_size, pixels = geometry.batch_size, program.pixels
        images_shape = batch_size, *geometry.image_hw, conversion.band_count
        self._images = self._allocate_buffer(images_shape, conversion.dtype)
        self._buffers = {pixels: self._images}
        if not conversion.is_identity or geometry.working_hw != geometry.image_hw:
            pixels_shape = batch_size, *geometry.working_hw, pixels.channels
            self._buffers[pixels] = self._allocate_buffer(pixels_shape, torch.uint8)
        self._allocate_activations()
        self._labels = self._allocate_buffer((batch_size, *geometry.output_hw), torch.uint8)

    def build_plan(self, arena: Tensor) -> Plan:
        """Return the launches, on a uint8 `arena` of at least `arena_size` bytes."""
        views = {key: buffer.view_arena(arena) for key, buffer in self._buffers.items()}
        images, labels = self._images.view_arena(arena), self._labels.view_arena(arena)
        launches = [self._plan_op(op, views) for op in self._program.ops]
        if self._buffers[self._program.pixels] is not self._images:
            launches.insert(0, self._plan_pixels(images, views[self._program.pixels]))
        logits = views[self._program.logits].squeeze(4)
        launches.append(plan_results(logits, labels, self._geometry, self._class_count, None))
        return Plan(launches, images, logits, labels)

    def _allocate_activations(self) -> None:
        ops = self._program.ops
        last_users = {activation: op for op in ops for activation in _get_activations(op)}
        del last_users[self._program.logits]
        for op in ops:
            for activation in _get_activations(op):
                if activation not in self._buffers:
                    self._buffers[activation] = self._allocate_activation(activation)
            for activation in _get_activations(op):
                if last_users.get(activation) is op:
                    self._live_buffers.remove(self._buffers[activation])

    def _allocate_activation(self, activation: Activation) -> _Buffer:
        height, width = self._get_size(activation.level)
        group_count = activation.channels // activation.group
        shape = self._geometry.batch_size, height, group_count, width, activation.group
        return self._allocate_buffer(shape, torch.float16)

    def _allocate_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> _Buffer:
        """Return a buffer in the first gap between the live buffers that is large enough."""
        buffer = _Buffer(0, shape, dtype)
        for other in sorted(self._live_buffers, key=lambda live: live.offset):
            if buffer.end <= other.offset:
                break
            buffer = _Buffer(other.end + -other.end % ALIGNMENT, shape, dtype)
        self._live_buffers.append(buffer)
        self.arena_size = max(self.arena_size, buffer.end)
        return buffer

    def _get_size(self, level: int) -> tuple[int, int]:
        if level == 0:
            return self._geometry.working_hw  # The stem pads as it reads.
        return get_feature_size(self._geometry.padded_hw, level)

    def _plan_op(self, op: Op, views: dict[Activation, Tensor]) -> Launch:
        arguments: Arguments = {
            name: views[value] if isinstance(value, Activation) else value
            for name, value in op.arguments.items()
        }
        height, width = self._get_size(op.level)
        arguments.update(height=height, width=width)
        if "source_height" in op.kernel.arg_names:
            source_height, source_width = self._get_size(op.arguments["source"].level)
            arguments.update(source_height=source_height, source_width=source_width)
        tile_count = _count_tiles(self._geometry.batch_size * height, width, arguments["TILE"])
        return Launch(op.layer_name, op.kernel, (tile_count, op.grid_depth), arguments)

    def _plan_pixels(self, images: Tensor, pixels: Tensor) -> Launch:
        batch_size, source_height, source_width, band_count = images.shape
        _, height, width, channels = pixels.shape
        arguments = {
            "source": images,
            "band_indices": self._conversion.band_indices,
            "ranges": self._conversion.ranges,
            "output": pixels,
            "source_height": source_height,
            "source_width": source_width,
            "height": height,
            "width": width,
            "row_tap_count": _count_filter_taps(source_height, height),
            "column_tap_count": _count_filter_taps(source_width, width),
            "BANDS": band_count,
            "CHANNELS": channels,
            "TILE": _PIXEL_TILE,
        }
        tile_count = _count_tiles(batch_size * height, width, _PIXEL_TILE)
        return Launch("pixels", compute_pixels, (tile_count,), arguments)


def plan_results(
    logits: Tensor, output: Tensor, geometry: Geometry, class_count: int, class_index: int | None
) -> Launch:
    """Return the launch of `compute_results`, which documents `class_index`.

    `logits` is float16 (N, height, planes, width). Planes from `class_count` on are ignored.
    """
    batch_size, source_height, plane_count, source_width = logits.shape
    height, width = geometry.output_hw
    # The logits also cover the padding, which has no output pixels.
    covered_height = height * geometry.padded_hw[0] / geometry.working_hw[0]
    covered_width = width * geometry.padded_hw[1] / geometry.working_hw[1]
    arguments = {
        "logits": logits,
        "output": output,
        "source_height": source_height,
        "source_width": source_width,
        "height": height,
        "width": width,
        "row_scale": covered_height / source_height,
        "column_scale": covered_width / source_width,
        "class_index": class_index,
        "CLASSES": class_count,
        "PLANES": plane_count,
        "TILE": _RESULT_TILE,
    }
    tile_count = _count_tiles(batch_size * (source_height + 1), width, _RESULT_TILE)
    return Launch("results", compute_results, (tile_count,), arguments)


def _get_activations(op: Op) -> list[Activation]:
    """Return the distinct activations that `op` reads or writes."""
    return list(dict.fromkeys(v for v in op.arguments.values() if isinstance(v, Activation)))


def _count_tiles(row_count: int, width: int, tile: int) -> int:
    return row_count * math.ceil(width / tile)


def _count_filter_taps(source_size: int, size: int) -> int:
    return 1 if source_size == size else math.ceil(2 * max(source_size / size, 1))
