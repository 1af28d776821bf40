"""The back end for any PyTorch device. It is also the GPU engine's reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eadnet.backends.base import Inference
from eadnet.errors import OptionError, require_extra
from eadnet.model.bands import scale_to_pixels
from eadnet.model.file import Float32Array, Model
from eadnet.nn.devices import find_device
from eadnet.nn.folded import load_folded
from eadnet.nn.layers import resize

with require_extra("train"):
    import torch
    from torch import Tensor
    from torch.nn import functional

MAX_CHUNK_ELEMENTS = 1 << 24
"""The most upsampled logits that exist at once, unless a single row has more."""
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class PyTorchBackend:
    """Only uint8 pixels are copied to the device, and only the requested results back."""

    is_engine = False

    def __init__(self, model: Model, precision: str, device: str) -> None:
        self._device = find_device(device)
        if precision == "auto":
            precision = "float16" if self._device.type == "cuda" else "float32"
        if precision not in _DTYPES:
            raise OptionError(f"{precision} runs on the CPU engine only, not on {device}.")
        self.name = f"pytorch ({self._device})"
        self.precision = precision
        self._bands = model.bands
        self._network = load_folded(model, _DTYPES[precision]).to(self._device)

    @torch.inference_mode()
    def run(
        self,
        image: NDArray[Any],
        working_hw: tuple[int, int],
        output_hw: tuple[int, int],
        bgr: bool,
    ) -> Inference:
        pixels = scale_to_pixels(image, self._bands)
        padded = self._network.pad_to_stride(self._prepare_input(pixels, working_hw, bgr))
        logits = self._network.coarse_logits(padded)
        covered_height, covered_width = np.add(output_hw, padded.shape[2:]) - working_hw
        covered_hw = int(covered_height), int(covered_width)
        return _LogitDecoder(logits, covered_hw, output_hw).decode_logits()

    def _prepare_input(
        self, image: NDArray[np.uint8], working_hw: tuple[int, int], bgr: bool
    ) -> Tensor:
        """Return float32 (1, channels, *working_hw) in [0, 1]."""
        pixels = torch.from_numpy(image.copy()).to(self._device).permute(2, 0, 1)[None].float()
        if bgr:
            pixels = pixels.flip(1)
        if working_hw != image.shape[:2]:
            pixels = functional.interpolate(pixels, working_hw, mode="bilinear", antialias=True)
        return pixels.round() / 255


@dataclass(frozen=True)
class _LogitDecoder:
    """Resizes (1, classes, h, w) `logits` to `covered_hw` and crops them to `output_hw`."""

    logits: Tensor
    covered_hw: tuple[int, int]
    output_hw: tuple[int, int]

    def decode_logits(self) -> Inference:
        labels = self._reduce_classes(lambda logits: logits.max(0).indices, torch.uint8)
        return Inference(
            labels,
            confidence=lambda: self._reduce_classes(lambda logits: logits.softmax(0).amax(0)),
            probability=lambda index: self._reduce_classes(lambda logits: logits.softmax(0)[index]),
            logits=lambda: self.logits[0].permute(1, 2, 0).float().cpu().numpy(),
            decode=self._decode_array,
        )

    def _decode_array(self, array: Float32Array) -> Inference:
        logits = torch.from_numpy(array.copy()).to(self.logits.device).permute(2, 0, 1)[None]
        return replace(self, logits=logits).decode_logits()

    def _reduce_classes(
        self, reduce: Callable[[Tensor], Tensor], dtype: torch.dtype = torch.float32
    ) -> NDArray[Any]:
        output = self.logits.new_empty(self.output_hw, dtype=dtype)
        for rows, logits in self._iterate_row_chunks():
            output[rows] = reduce(logits)
        return output.cpu().numpy()

    def _iterate_row_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield output rows and their float32 (classes, rows, width) logits."""
        _, class_count, source_height, source_width = self.logits.shape
        (height, width), (covered_height, covered_width) = self.output_hw, self.covered_hw
        centers = torch.arange(height, device=self.logits.device) + 0.5
        positions = (centers * (source_height / covered_height) - 0.5).clamp(0, source_height - 1)
        row_count = max(1, MAX_CHUNK_ELEMENTS // (class_count * max(covered_width, source_width)))
        for start in range(0, height, row_count):
            rows = slice(start, start + row_count)
            upper = self.logits[:, :, positions[rows].floor().long()].float()
            lower = self.logits[:, :, positions[rows].ceil().long()].float()
            chunk = upper.lerp(lower, positions[rows, None].frac())
            yield rows, resize(chunk, (chunk.shape[2], covered_width))[0, :, :, :width]
