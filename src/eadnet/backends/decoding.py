"""Decodes coarse logits with OpenCV, for ONNX Runtime and for results that were unpickled."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from eadnet.backends.base import Inference
from eadnet.model.file import Float32Array


@dataclass(frozen=True, eq=False)
class LogitDecoder:
    """Resizes one class's logits at a time, so that memory does not grow with the class count.

    Attributes:
        logits: The classifier's output, (height, width, classes).
        output_hw: The size of the labels.
        padding_hw: The rows and columns beyond `output_hw` that the logits also cover.
        softmax_hw: As in `Inference`.
    """

    logits: Float32Array
    output_hw: tuple[int, int]
    padding_hw: tuple[int, int]
    softmax_hw: tuple[int, int] | None = None

    def make_inference(self, labels: NDArray[np.uint8] | None = None) -> Inference:
        """Return the inference for these logits. Pass `labels` if they are already known."""
        return Inference(
            labels=self.compute_labels() if labels is None else labels,
            confidence=self.compute_probability,
            probability=self.compute_probability,
            logits=lambda: self.logits,
            decode=lambda logits: replace(self, logits=logits).make_inference(),
            softmax_hw=self.softmax_hw,
        )

    def compute_labels(self) -> NDArray[np.uint8]:
        """Return the index of each pixel's largest logit. Ties go to the lowest index."""
        labels = np.zeros(self.output_hw, np.uint8)
        maximum = np.full(self.output_hw, -np.inf, np.float32)
        for class_index, plane in enumerate(self._iterate_planes()):
            labels[plane > maximum] = class_index
            np.maximum(maximum, plane, out=maximum)
        return labels

    def compute_probability(self, class_index: int | None = None) -> Float32Array:
        """Return the softmax probability of `class_index`, or by default of each pixel's label."""
        if self.softmax_hw:
            decoder = replace(self, output_hw=self.softmax_hw, softmax_hw=None)
            resized = cv2.resize(decoder.compute_probability(class_index), self.output_hw[::-1])
            return np.asarray(resized, np.float32)
        if class_index is None:
            reference = np.full(self.output_hw, -np.inf, np.float32)
            for plane in self._iterate_planes():
                np.maximum(reference, plane, out=reference)
        else:
            reference = self._resize_plane(class_index)
        total = np.zeros(self.output_hw, np.float32)
        with np.errstate(over="ignore"):  # An infinite total gives the probability 0.
            for plane in self._iterate_planes():
                total += np.exp(plane - reference)
        return np.reciprocal(total, out=total)

    def _iterate_planes(self) -> Iterator[Float32Array]:
        return map(self._resize_plane, range(self.logits.shape[2]))

    def _resize_plane(self, class_index: int) -> Float32Array:
        height, width = self.output_hw
        covered_wh = width + self.padding_hw[1], height + self.padding_hw[0]
        plane = np.ascontiguousarray(self.logits[..., class_index])
        return np.asarray(cv2.resize(plane, covered_wh), np.float32)[:height, :width]
