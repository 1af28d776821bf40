"""`Result`, the segmentation of one image."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eadnet.backends.base import Inference
from eadnet.engine.overlay import blend
from eadnet.errors import OptionError
from eadnet.inputs import RetainedSamples
from eadnet.media.samples import Pixels
from eadnet.model.bands import Bands, scale_to_pixels
from eadnet.model.colors import Color, find_background
from eadnet.model.file import Float32Array
from eadnet.model.geometry import Box, Window
from eadnet.regions import Region, find_regions


@dataclass(frozen=True, eq=False)
class ResultContext:
    """What a result needs to know of the call that made it.

    The network sees a window of the image: all of it, or a region of interest with a margin.
    """

    classes: tuple[str, ...]
    colours: tuple[Color, ...]
    bands: Bands
    thread_count: int
    retained: RetainedSamples
    """The window's raw samples. The bands of an 8-bit RGB model are in the caller's order."""
    bgr: bool
    padding_hw: tuple[int, int]
    """The rows and columns beyond the window that the logits cover."""
    roi_xywh: Box | None
    crop: Window
    """The region of interest within the window's labels."""

    @property
    def pixels(self) -> Pixels:
        """The window as uint8 (H, W, 3), in the caller's channel order."""
        pixels = scale_to_pixels(self.retained.read(), self.bands)[..., :3]
        return pixels[..., ::-1] if self.bgr and not self.bands.is_rgb else pixels


class Result:
    """The segmentation of one image. Everything but `labels` is computed when it is first used.

    Reusing the image's array does not change it, and it can be pickled.

    Attributes:
        labels: Class indices, uint8 (H, W), at the size of the image or the region of interest.
        classes: The class names, by index.
        colours: The RGB color of each class.
        roi_xywh: The region of interest that the labels cover, or None for the whole image.
    """

    def __init__(self, context: ResultContext, inference: Inference) -> None:
        self.context = context
        self.inference = inference
        self.labels: NDArray[np.uint8] = self._crop(inference.labels)
        self.classes = context.classes
        self.colours = context.colours
        self.roi_xywh = context.roi_xywh

    def __repr__(self) -> str:
        return f"<Result of {self.labels.shape[1]}x{self.labels.shape[0]} labels>"

    def __reduce__(self) -> tuple[Any, ...]:
        # A back end cannot be pickled, so the coarse logits replace it.
        logits = np.ascontiguousarray(self.inference.logits())
        labels, softmax_hw = self.inference.labels, self.inference.softmax_hw
        return _restore_result, (self.context, labels, logits, softmax_hw)

    @cached_property
    def confidence(self) -> Float32Array:
        """The softmax probability of each pixel's label, float32 (H, W) in [0, 1]."""
        return self._crop(self.inference.confidence())

    @property
    def image(self) -> Pixels:
        """The pixels that `overlay` draws on, uint8 (H, W, 3), in the input's channel order.

        Raw samples are scaled by the model's band ranges, and a fourth band is left out.
        """
        pixels = self.context.pixels
        return (
            pixels[self.context.crop] if pixels.shape[:2] == self.inference.labels.shape else pixels
        )

    def probability(self, *names: str) -> Float32Array:
        """Return the probability that a pixel has any of the classes, float32 (H, W) in [0, 1]."""
        planes = map(self.inference.probability, self._find_class_indices(names))
        total = self._crop(reduce(np.add, planes))
        np.minimum(total, 1, out=total)
        return total

    def mask(self, *names: str, threshold: float | None = None) -> NDArray[np.bool_]:
        """Return where any of the classes is, bool (H, W).

        Args:
            names: One or more class names, in any letter case.
            threshold: In [0, 1]. Select the pixels whose `probability` of the classes is higher
                than this, whatever their label. By default, select pixels by their label.
        """
        if threshold is None:
            masks = (self.labels == index for index in self._find_class_indices(names))
            return np.asarray(reduce(np.logical_or, masks))
        if not 0 <= threshold <= 1:
            raise OptionError(f"threshold must be from 0 to 1, not {threshold}.")
        return self.probability(*names) > threshold

    def regions(self, *names: str, min_area: float = 1) -> list[Region]:
        """Return the 8-connected regions of each class, largest first.

        Args:
            names: Class names, in any letter case. The default is every class.
            min_area: Regions with fewer pixels than this are left out.
        """
        class_indices = self._find_class_indices(names) if names else range(len(self.classes))
        return find_regions(self, class_indices, min_area)

    def overlay(self, opacity: float = 0.5) -> Pixels:
        """Return `image` blended with the classes' colors, uint8 (H, W, 3).

        A class named "background" is left clear. `opacity` is the colors' weight, in [0, 1].
        """
        colors = [color[::-1] for color in self.colours] if self.context.bgr else self.colours
        background, thread_count = find_background(self.classes), self.context.thread_count
        return blend(self.image, self.labels, colors, opacity, thread_count, background)

    def _crop(self, window_values: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(window_values[self.context.crop])

    def _find_class_indices(self, names: Sequence[str]) -> list[int]:
        if not names:
            raise OptionError(f"Give at least one class name: {', '.join(self.classes)}.")
        return sorted({index for name in names for index in _match_class(name, self.classes)})


def _match_class(name: str, classes: Sequence[str]) -> list[int]:
    """Return the indices of the class `name`. An exact match precedes one in another case."""
    if not isinstance(name, str):
        raise OptionError(
            f"Class names must be separate string arguments, not {name!r}. Pass min_area and "
            "threshold by keyword."
        )
    matches = {name} & set(classes) or {c for c in classes if _fold_case(c) == _fold_case(name)}
    if not matches:
        raise OptionError(f"There is no class {name!r}. Classes: {', '.join(classes)}.")
    if len(matches) > 1:
        raise OptionError(f"The class name {name!r} is ambiguous: {', '.join(sorted(matches))}.")
    return [index for index, class_name in enumerate(classes) if class_name in matches]


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _restore_result(
    context: ResultContext,
    labels: NDArray[np.uint8],
    logits: Float32Array,
    softmax_hw: tuple[int, int] | None,
) -> Result:
    from eadnet.backends.decoding import LogitDecoder

    output_hw = labels.shape[0], labels.shape[1]
    decoder = LogitDecoder(logits, output_hw, context.padding_hw, softmax_hw)
    return Result(context, decoder.make_inference(labels))
