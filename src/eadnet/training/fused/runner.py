"""Calling the training kernels. Features are float32 (N, H, W, C), with contiguous channels."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eadnet.training.library import get_kernel_address, list_instruction_sets, run_pass


class Scratch(NamedTuple):
    """Features that exist only while their row chunk is processed, and so stay in the cache."""

    storage: Tensor
    """One row chunk for each thread."""
    height: int


Features = Tensor | Scratch


class KernelCall(NamedTuple):
    """A kernel's name and its arguments."""

    kernel: str
    features: Sequence[Features]
    weights: Sequence[Tensor] = ()
    scalars: Sequence[int] = ()
    outputs: Sequence[Features] = ()
    sums: Sequence[Tensor] = ()
    """Outputs that are reduced over all pixels of all images."""
    flatten_rows: bool = False
    """Whether the kernel sees each row chunk as one long row."""


class KernelPass:
    """A callable that makes `calls` in order on each row chunk of each image.

    A call may therefore read an earlier call's output only within the same rows.
    """

    def __init__(
        self, image_count: int, chunk_count: int, thread_count: int, calls: Sequence[KernelCall]
    ) -> None:
        self._calls = calls  # The encoding holds raw addresses, so keep the tensors alive.
        sums = [tensor for call in calls for tensor in call.sums]
        prefetched = _list_prefetched_features(calls)
        header = image_count, chunk_count, thread_count, len(sums), len(prefetched)
        self._words = array("q", [*header, *_encode_vectors(sums), *_encode_features(prefetched)])
        for call in calls:
            self._words.extend(_encode_call(call))

    def __call__(self) -> None:
        run_pass(self._words)


def broadcast_vector(vector: Tensor) -> Tensor:
    """Return features with zero strides, which equal `vector` at every pixel of any size."""
    return vector.expand(2, 2, 2, -1)


def make_constant(value: float, channels: int) -> Tensor:
    """Return constant features, to pass for an operand that a layer does not have."""
    return broadcast_vector(torch.full((channels,), value, dtype=torch.float32))


def _list_prefetched_features(calls: Sequence[KernelCall]) -> list[Tensor]:
    """Return one channel slice of each tensor that `calls` access, except scratch and constants."""
    result: list[Tensor] = []
    for features in (each for call in calls for each in (*call.features, *call.outputs)):
        if isinstance(features, Scratch) or not features.stride(1):
            continue
        pixel_bytes = features.stride(2) * features.itemsize
        if all(abs(features.data_ptr() - other.data_ptr()) >= pixel_bytes for other in result):
            result.append(features)
    return result


def _encode_call(call: KernelCall) -> list[int]:
    arguments = call.features, call.weights, call.scalars, call.outputs, call.sums
    return [
        get_kernel_address(call.kernel, list_instruction_sets()[0]),
        *map(len, arguments),
        call.flatten_rows,
        *_encode_features(call.features),
        *_encode_vectors(call.weights),
        *call.scalars,
        *_encode_features(call.outputs),
        *(tensor.numel() for tensor in call.sums),
    ]


def _encode_vectors(tensors: Sequence[Tensor]) -> list[int]:
    assert all(t.is_contiguous() and t.dtype == torch.float32 and t.is_cpu for t in tensors)
    return [word for tensor in tensors for word in (tensor.data_ptr(), tensor.numel())]


def _encode_features(arguments: Sequence[Features]) -> list[int]:
    words: list[int] = []
    for features in arguments:
        is_scratch = isinstance(features, Scratch)
        tensor, height = features if isinstance(features, Scratch) else (features, features.size(1))
        assert tensor.stride(3) == 1 or tensor.size(3) == 1
        words += tensor.data_ptr(), tensor.itemsize, is_scratch, height, *tensor.shape[2:]
        words += tensor.stride()[:3]
    return words
