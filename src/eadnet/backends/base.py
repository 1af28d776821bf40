"""The interface between a segmenter and a back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from eadnet.model.file import Float32Array


class Inference(NamedTuple):
    """One image's labels, and functions that compute the other outputs on demand.

    The functions stay valid after later runs. They may read the image again only if the working
    size has over 2**21 pixels, where `inputs.retain_samples` always copies a writable array.
    """

    labels: NDArray[np.uint8]
    """Class indices, of shape `output_hw`."""
    confidence: Callable[[], Float32Array]
    """Returns the softmax probability of each pixel's label, of shape `output_hw`."""
    probability: Callable[[int], Float32Array]
    """Returns the softmax probability of one class index, of shape `output_hw`."""
    logits: Callable[[], Float32Array]
    """Returns the classifier's output for the padded working size, (height, width, classes).
    It may be a strided view, and callers do not modify it."""
    decode: Callable[[Float32Array], Inference]
    """Returns the inference for other logits of the same shape, such as smoothed ones."""
    softmax_hw: tuple[int, int] | None = None
    """If set, probabilities are computed at this size, and are then resized to `output_hw`."""


class Backend(Protocol):
    """Runs one model. Several threads may call it at once."""

    name: str
    precision: str
    is_engine: bool
    """Whether this is the CPU engine, whose throughput is highest with one image per thread."""

    def run(
        self,
        image: NDArray[Any],
        working_hw: tuple[int, int],
        output_hw: tuple[int, int],
        bgr: bool,
    ) -> Inference:
        """Scale `image` to pixels, resize it, run the network, and resize the logits.

        Args:
            image: Raw samples, (H, W, model.bands.count) of `model.bands.dtype`, with any strides.
                `bands.scale_to_pixels` defines their scaling, which precedes the resizing.
            working_hw: The network's input size. One that needs `geometry.get_padding` is also
                `output_hw`.
            output_hw: The size of the labels.
            bgr: Whether the bands are in reverse order. Only 8-bit RGB models receive True.
        """
