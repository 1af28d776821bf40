"""The options that `predict` and `stream` take, and the records that they return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from eadnet.errors import EadnetError, OptionError
from eadnet.media.camera_mode import CameraMode
from eadnet.media.run_length import run_length_encode
from eadnet.media.samples import Pixels
from eadnet.model.geometry import Box
from eadnet.regions import Region
from eadnet.result import Result

DEFAULT_RECONNECT_TIMEOUT_S = 60.0

_CHUNK_PIXELS = 1 << 22


@dataclass(frozen=True)
class PredictOptions:
    """How to segment each source, and what to write beyond labels and overlays."""

    confidence: bool = False
    """Also write each pixel's confidence as a gray PNG, in which 255 is a probability of 1."""
    frame_labels: bool = False
    """Also write the labels of each frame of a video."""
    overlays: bool = True
    opacity: float = 0.5
    """The weight of the class colors in an overlay, from 0 to 1."""
    seconds: float | None = None
    """Stop each video or stream after this duration."""
    reconnect_s: float = DEFAULT_RECONNECT_TIMEOUT_S
    """How long to keep reconnecting to a lost camera or stream."""
    regions: bool = False
    """Fill in `Outcome.regions` for each image and `Frame.regions` for each frame."""
    roi_xywh: Box | None = None
    """Segment only this region of interest, at the whole frame's scale. Results have its size."""
    smooth: bool = False
    """Smooth labels over a video's frames, and over consecutive images of one directory."""
    camera_mode: str | None = None
    """A local camera's "WIDTHxHEIGHT@RATE:FORMAT", or part of it."""

    def __post_init__(self) -> None:
        if not 0 <= self.opacity <= 1:
            raise OptionError(f"opacity must be from 0 to 1, not {self.opacity}.")
        if self.seconds is not None and not self.seconds > 0:
            raise OptionError(f"seconds must be above 0, not {self.seconds}.")
        if not self.reconnect_s >= 0:
            raise OptionError(f"reconnect must be 0 or more seconds, not {self.reconnect_s}.")
        self.parse_camera_mode()

    def parse_camera_mode(self) -> CameraMode | None:
        return None if self.camera_mode is None else CameraMode.parse(self.camera_mode)


@dataclass(frozen=True)
class Outcome:
    """The report on one source, or on one page of it. A damaged video has `files` and `error`."""

    source: str
    files: Mapping[str, Path] = field(default_factory=dict)
    """By kind, such as "labels", "overlay" or "confidence". A video's labels are a directory."""
    shares: Mapping[str, float] = field(default_factory=dict)
    """The fraction of an image's pixels that each class has. Empty for a video."""
    frames: int | None = None
    """The number of a video's frames that were segmented and kept."""
    dropped: int = 0
    error: str | None = None
    page: int | None = None
    """The page's index, if the image file has several."""
    regions: Sequence[Region] | None = None
    """An image's regions, if `PredictOptions.regions` is set."""


@dataclass(frozen=True, eq=False)
class Frame:
    """An image, or one frame of a video, with its segmentation."""

    source: str
    """The file or the address that it came from, without any password."""
    result: Result
    index: int = 0
    """The number of earlier frames or pages of this source, not counting dropped frames."""
    time_s: float | None = None
    """Its timestamp in a file, or its arrival time since a live source's first frame."""
    dropped: int = 0
    """The number of frames of a live source that have been dropped so far."""
    regions: Sequence[Region] | None = None
    """Its regions, if they were requested."""

    @cached_property
    def image(self) -> Pixels:
        """A copy of the upright frame or its region of interest, as uint8 (H, W, 3) RGB."""
        return self.result.image.copy()


def get_class_fractions(result: Result) -> dict[str, float]:
    """Return the fraction of the pixels, from 0 to 1, that each class has, by class name."""
    labels = result.labels.ravel()
    pixel_counts = np.zeros(len(result.classes))
    for start in range(0, labels.size, _CHUNK_PIXELS):
        values, run_lengths = run_length_encode(labels[start : start + _CHUNK_PIXELS])
        pixel_counts += np.bincount(values, run_lengths, len(pixel_counts))
    return dict(zip(result.classes, (pixel_counts / labels.size).tolist(), strict=True))


def describe_failure(display_name: str, error: Exception) -> str:
    """Return one line, without a final period, that names the source and the cause of `error`."""
    if isinstance(error, EadnetError):
        cause = str(error).removeprefix(f"{display_name}: ")
    elif isinstance(error, MemoryError):
        cause = "there is not enough memory"
    elif isinstance(error, OSError):
        cause = f"its results cannot be written: {error.strerror or error}"
    else:  # The text of an FFmpeg error quotes the URL, but its `strerror` does not.
        cause = f"{type(error).__name__}: {getattr(error, 'strerror', None) or error}"
    return f"{display_name}: {cause.rstrip('.')}"
