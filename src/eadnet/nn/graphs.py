"""CUDA graph capture."""

import threading
from collections.abc import Callable
from functools import cache

import torch

_capture_lock = threading.Lock()
"""PyTorch supports one capture at a time in a process."""


def capture_graph(
    enqueue: Callable[[], object], stream: torch.cuda.Stream | None = None
) -> torch.cuda.CUDAGraph:
    """Record, without running them, the kernels that `enqueue` launches on the current device.

    `enqueue` must have run before, so that its kernels are loaded. Unlike `torch.cuda.graph`, this
    neither waits for the device nor empties PyTorch's cache, and other threads may use the device.
    """
    graph = torch.cuda.CUDAGraph()
    stream = stream or _get_capture_stream(torch.cuda.current_device())
    with _capture_lock, torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            enqueue()
        finally:
            graph.capture_end()
    return graph


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """A capture would also record what another thread enqueues on the same stream.

    PyTorch hands out each priority's 32 streams in turn, so take one of a rarely used priority.
    """
    return torch.cuda.Stream(device_index, priority=-1)  # type: ignore[no-untyped-call]
