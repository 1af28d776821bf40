"""Launching and indexing that the training kernels share.

Activations are contiguous (N, H, W, C) tensors, which the kernels index as (pixels, C). A kernel
that reduces over pixels runs at most MAX_PARTIAL_COUNT programs, each of which loops over tiles and
writes one partial sum.
"""

# Triton's kernel language is not typed Python, and the formatter would spread its signatures.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# fmt: off
import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import ArrayLike
from torch import Tensor

from eadnet.gpu.planner import COMPILER_OPTIONS

MAX_PARTIAL_COUNT = 512

jit_kernel = triton.jit(do_not_specialize=[
    "pixel_count", "image_size", "partial_count", "height", "width", "source_height",
    "source_width", "axis_stride", "axis_size", "class_count", "channel_count",
    "side", "seed",
])
"""One compiled kernel serves every value of these integers, and so every phase of a run."""


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernel[grid](*arguments, **constants, **COMPILER_OPTIONS)


def upload_array(array: ArrayLike, dtype: type[np.generic], device: torch.device) -> Tensor:
    """Copy `array` to `device`. A copy from pageable memory would wait for the device."""
    tensor = torch.from_numpy(np.array(array, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def count_pixels(features: Tensor) -> int:
    return math.prod(features.shape[:-1])


def count_tiles(element_count: int, tile: int) -> int:
    return -(-element_count // tile)


@triton.jit
def get_pixels(tile_index, TILE: tl.constexpr):
    """Return a tile's pixel indices, as (TILE, 1)."""
    return tile_index * TILE + tl.arange(0, TILE)[:, None]


@triton.jit
def locate_pixels(features, pixels, CHANNELS: tl.constexpr):
    return features + pixels.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[None, :]


@triton.jit
def load_pixels(features, pixels, mask, CHANNELS: tl.constexpr):
    """Load float32 (TILE, CHANNELS) values, which are zero where `mask` is false."""
    return tl.load(locate_pixels(features, pixels, CHANNELS), mask, 0.0).to(tl.float32)


@triton.jit
def store_pixels(features, pixels, values, mask):
    tl.store(locate_pixels(features, pixels, values.shape[1]), values, mask)


@triton.jit
def store_sum(vectors, index, values):
    """Store the sum of (TILE, C) `values` over the tile in row `index` of (n, C) `vectors`."""
    CHANNELS: tl.constexpr = values.shape[1]
    tl.store(vectors + index * CHANNELS + tl.arange(0, CHANNELS), tl.sum(values, 0))
