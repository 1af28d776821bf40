"""The back end of the fused GPU engine, and its check against the PyTorch back end."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eadnet.backends.base import Inference
from eadnet.backends.pytorch import PyTorchBackend
from eadnet.errors import ModelError
from eadnet.gpu import BatchResult, GpuEngine
from eadnet.model.bands import Bands
from eadnet.model.file import Float32Array, Model

MAX_CONFIDENCE_ERROR = 0.01
"""The largest accepted mean absolute error of the confidence."""
MAX_LABEL_ERROR = 0.02
"""The largest accepted fraction of differing labels."""
_CHECK_IMAGE_HW = 150, 333
_CHECK_WORKING_HW = 96, 272


class GpuBackend:
    """Copies pixels and results through pinned memory, which PyTorch caches between calls."""

    precision = "float16"
    is_engine = False

    def __init__(self, model: Model, device: str) -> None:
        self._engine = GpuEngine(model, device=device)
        self.name = f"triton ({self._engine.device})"

    def run(
        self,
        image: NDArray[Any],
        working_hw: tuple[int, int],
        output_hw: tuple[int, int],
        bgr: bool,
    ) -> Inference:
        # Reversing the bands on the host would take longer than the inference.
        if image.shape[2] == 3 and image.strides[2] < 0:
            image, bgr = image[..., ::-1], not bgr
        images = self._stage_image(image)
        result = self._engine(images, bgr=bgr, working_hw=working_hw, output_hw=output_hw)
        return _download_result(result)

    def _stage_image(self, image: NDArray[np.generic]) -> Tensor:
        """Return a batch of one that the device can copy asynchronously."""
        samples = np.require(image, requirements=["C", "W"]).reshape(-1)
        images = torch.from_numpy(samples).view(1, *image.shape)
        return images.pin_memory() if self._engine.device.type == "cuda" else images


def check_backend(backend: GpuBackend, model: Model) -> None:
    """Raise ModelError unless `backend` agrees with float32 PyTorch on a synthetic image."""
    arguments = _make_check_image(model.bands), _CHECK_WORKING_HW, _CHECK_IMAGE_HW, False
    expected = PyTorchBackend(model, "float32", "cpu").run(*arguments)
    for _ in range(2):  # The first call launches each kernel, and the second replays the graph.
        actual = backend.run(*arguments)
        label_error = np.mean(actual.labels != expected.labels)
        confidence_error = np.mean(abs(actual.confidence() - expected.confidence()))
        if not (label_error <= MAX_LABEL_ERROR and confidence_error <= MAX_CONFIDENCE_ERROR):
            raise ModelError(
                f"The GPU engine differs from PyTorch in {label_error:.1%} of the labels, and by "
                f"{confidence_error:.3f} in confidence."
            )


def _make_check_image(bands: Bands) -> NDArray[Any]:
    """Return squares of random samples within the range of each band."""
    (height, width), (lows, highs) = _CHECK_IMAGE_HW, np.transpose(bands.ranges)
    colors = np.random.default_rng(0).uniform(lows, highs, (height, width, bands.count))
    return colors[np.arange(height)[:, None] // 24, np.arange(width) // 24].astype(bands.dtype)


def _download_result(result: BatchResult) -> Inference:
    def decode_logits(logits: Float32Array) -> Inference:
        batch = torch.from_numpy(logits.copy()).permute(2, 0, 1)[None]
        return _download_result(result.replace_logits(batch))

    return Inference(
        _download(result.labels),
        confidence=lambda: _download(result.compute_confidence()),
        probability=lambda class_index: _download(result.compute_probability(class_index)),
        logits=lambda: _download(result.logits.permute(0, 2, 3, 1).float()),
        decode=decode_logits,
    )


def _download(batch: Tensor) -> NDArray[Any]:
    """Return the only item of `batch`, in an array that does not keep pinned memory."""
    staged = batch[0].to("cpu", non_blocking=True)
    if batch.is_cuda:
        torch.cuda.current_stream(batch.device).synchronize()
    return staged.numpy().copy()
