"""The training back end for CUDA devices, whose host runs ahead of the device."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eadnet.nn.graphs import capture_graph
from eadnet.training.augmentation.geometric import Crop
from eadnet.training.backend import BackendConfig, BatchParams, EagerBackend, check_step_sums
from eadnet.training.cuda.launch import upload_array
from eadnet.training.cuda.network import TritonModel, is_supported
from eadnet.training.cuda.rendering import render_batch
from eadnet.training.pytorch_model import PyTorchModel

MAX_PENDING_STEPS = 2
"""The host waits only for steps older than these, so the device always has work."""
WARMUP_CALL_COUNT = 2


class CudaBackend(EagerBackend):
    """Renders a batch in a few launches, and replays the step and its update as one CUDA graph.

    Several processes run the same step without a graph, because it contains their communication.
    """

    def __init__(self, config: BackendConfig) -> None:
        device = config.context.device
        is_cuda = device.type == "cuda"  # The CPU runs the kernels in Triton's interpreter.
        if is_supported(config.network.architecture):
            model = TritonModel(
                config.network, device, torch.bfloat16 if is_cuda else torch.float32
            )
            super().__init__("the Triton kernels", model, config)
        else:
            super().__init__("plain PyTorch", PyTorchModel(config.network, device), config)
        self._graph = GraphRunner() if is_cuda and config.context.world_size == 1 else None
        self._pending_steps: deque[tuple[Tensor, torch.Event | None]] = deque()
        self._last_loss = math.nan

    def run_step(self, step: int, batch: BatchParams, learning_rate: float) -> float:
        coefficients = self._optimizer.get_coefficients(step, learning_rate)
        uploaded = upload_array(coefficients, np.float32, self._context.device)
        inputs = uploaded, *self._render_batch(step, batch)
        sums = (
            self._graph.run(self._run_update, inputs) if self._graph else self._run_update(*inputs)
        )
        host_sums = sums.to("cpu", non_blocking=True)
        event = torch.cuda.current_stream().record_event() if sums.is_cuda else None
        self._pending_steps.append((host_sums, event))
        self._retire_steps(0 if math.isnan(self._last_loss) else MAX_PENDING_STEPS)
        return self._last_loss

    def synchronize(self) -> None:
        self._retire_steps(0)

    def _render_crops(self, batch: BatchParams) -> Crop:
        return render_batch(self._config.cache, batch)

    def _run_update(self, coefficients: Tensor, *crop_fields: Any) -> Tensor:
        return self._update_parameters(Crop(*crop_fields), coefficients.unbind())

    def _retire_steps(self, remaining_count: int) -> None:
        while len(self._pending_steps) > remaining_count:
            sums, event = self._pending_steps.popleft()
            if event is not None:
                event.synchronize()
            self._last_loss = check_step_sums(sums)


class GraphRunner:
    """Replays one function of tensors as a CUDA graph, which it captures again for new shapes."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._inputs: list[Tensor | None] = []
        self._output = torch.empty(0)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._call_count = 0

    def run(self, function: Callable[..., Tensor], inputs: Sequence[Tensor | None]) -> Tensor:
        """Run `function(*inputs)` exactly once. The next call may overwrite the result."""

        def store_output() -> None:
            self._output = function(*self._inputs)

        self._copy_inputs(inputs)
        self._call_count += 1
        if self._call_count <= WARMUP_CALL_COUNT:
            self._warm_up(store_output)
            return self._output
        if self._graph is None:
            torch.cuda.empty_cache()  # The graph's memory pool cannot reuse the warm-up's blocks.
            self._graph = capture_graph(store_output, self._stream)
        self._graph.replay()
        return self._output

    def _copy_inputs(self, inputs: Sequence[Tensor | None]) -> None:
        if _get_shapes(inputs) != _get_shapes(self._inputs):
            torch.cuda.synchronize()
            self._graph, self._output, self._call_count = None, torch.empty(0), 0
            self._inputs = [None if item is None else torch.empty_like(item) for item in inputs]
            torch.cuda.empty_cache()
        for static, tensor in zip(self._inputs, inputs, strict=True):
            if static is not None and tensor is not None:
                static.copy_(tensor)

    def _warm_up(self, enqueue: Callable[[], None]) -> None:
        """Compile kernels and create the libraries' workspaces, on the stream of the capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            enqueue()
        torch.cuda.current_stream().wait_stream(self._stream)


def _get_shapes(tensors: Sequence[Tensor | None]) -> list[torch.Size | None]:
    return [None if tensor is None else tensor.shape for tensor in tensors]
