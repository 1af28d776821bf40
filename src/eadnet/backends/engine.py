"""The back end that runs a model on the fused CPU engine."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eadnet.backends.base import Inference
from eadnet.engine.abi import OVERRUN
from eadnet.engine.graph import Binding
from eadnet.engine.library import Library
from eadnet.engine.runtime import Session, set_image_format
from eadnet.engine.structs import RunArgs
from eadnet.engine.variants import Variant, filter_variants
from eadnet.model.file import Float32Array, Model
from eadnet.native.loader import apply_isa_limit


def choose_variant(library: Library, model: Model, precision: str) -> Variant:
    """Return the fastest kernels for `precision` on this CPU."""
    return filter_variants(apply_isa_limit(library.variants), model, precision)[0]


class EngineBackend:
    """Implements `Backend`. `threads` is the thread count of each call."""

    is_engine = True

    def __init__(self, library: Library, model: Model, variant: Variant, threads: int) -> None:
        self.name = f"engine ({variant.isa.name})"
        self.precision = variant.precision
        self._model = model
        self._session = Session(library, model, variant, threads)

    def run(
        self,
        image: NDArray[Any],
        working_hw: tuple[int, int],
        output_hw: tuple[int, int],
        bgr: bool,
    ) -> Inference:
        session, bands = self._session, self._model.bands
        if bands.is_rgb and image.strides[2] < 0:  # Read image[..., ::-1] without a copy.
            image, bgr = image[..., ::-1], not bgr
        args = session.make_args((image.shape[0], image.shape[1]), working_hw, output_hw)
        args.bgr = bgr
        if args.strip_rows and _is_view_of_mutable_memory(image):
            image = image.copy()
        arrays = {Binding.IMAGE: set_image_format(args, image, bands)}
        if args.strip_rows:
            # The logits of a streamed image can be too large to keep, so each later output
            # reruns the network on the image.
            source = Binding.IMAGE
        else:
            source = Binding.LOGITS
            arrays[source] = session.allocate_logits(args)
        labels = np.empty(output_hw, np.uint8)
        session.run(args, {**arrays, Binding.LABELS: labels})
        decoder = _Decoder(session, args, len(self._model.classes), source, arrays[source])
        return decoder.make_inference(labels)


def _is_view_of_mutable_memory(image: NDArray[Any]) -> bool:
    """Return whether `image` is a read-only view of memory that its owner may still overwrite.

    The segmenter copies writable arrays, but a camera driver lends its buffers as read-only ones.
    """
    owner: Any = image
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    is_frozen = not owner.flags.writeable if isinstance(owner, np.ndarray) else type(owner) is bytes
    return not image.flags.writeable and not is_frozen


@dataclass(frozen=True, eq=False)
class _Decoder:
    """Computes one image's outputs on demand, from `array`, which is its logits or the image."""

    session: Session
    args: RunArgs
    class_count: int
    source: Binding
    array: NDArray[Any]

    def make_inference(self, labels: NDArray[np.uint8]) -> Inference:
        return Inference(
            labels,
            self.compute_confidence,
            self.compute_probability,
            self.get_logits,
            self.decode,
            self.session.get_softmax_size(self.args),
        )

    def compute_confidence(self) -> Float32Array:
        return self._compute_output(Binding.CONFIDENCE, np.float32)

    def compute_probability(self, class_index: int) -> Float32Array:
        if not 0 <= class_index < self.class_count:  # The kernel has no bounds check.
            raise IndexError(f"class_index must be below {self.class_count}, got {class_index}.")
        return self._compute_output(Binding.PROBABILITY, np.float32, class_index)

    def get_logits(self) -> Float32Array:
        if self.source == Binding.LOGITS:
            return self._remove_padding(self.array)
        buffer = self.session.allocate_logits(self.args)
        self.session.run(self.args, {self.source: self.array, Binding.LOGITS: buffer})
        return self._remove_padding(buffer)

    def decode(self, logits: Float32Array) -> Inference:
        buffer = self.session.allocate_logits(self.args)
        self._remove_padding(buffer)[...] = logits
        decoder = replace(self, source=Binding.LOGITS, array=buffer)
        return decoder.make_inference(decoder._compute_output(Binding.LABELS, np.uint8))

    def _compute_output(self, binding: Binding, dtype: type, class_index: int = 0) -> NDArray[Any]:
        args = RunArgs.from_buffer_copy(self.args)
        args.class_index = class_index
        output: NDArray[Any] = np.empty(tuple(args.output_hw), dtype)
        self.session.run(args, {self.source: self.array, binding: output})
        return output

    def _remove_padding(self, buffer: Float32Array) -> Float32Array:
        return buffer[:, :-OVERRUN, : self.class_count]
