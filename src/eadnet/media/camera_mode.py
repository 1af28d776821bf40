"""The capture mode of a local camera. This module does not need PyAV."""

from __future__ import annotations

import re
from dataclasses import dataclass

from eadnet.errors import OptionError

_MODE_PATTERN = re.compile(
    r"(?:(?P<width>[1-9]\d{0,4})x(?P<height>[1-9]\d{0,4}))?"
    r"(?:@(?P<rate>[1-9]\d{0,3}(?:\.\d+)?))?"
    r"(?:(?:^|:)(?P<format>[a-z]\w*))?",
    re.ASCII,
)
# V4L2's names, as v4l2-ctl lists them, for the formats that FFmpeg spells differently.
_V4L2_FORMAT_NAMES = {
    "mjpg": "mjpeg",
    "yuyv": "yuyv422",
    "uyvy": "uyvy422",
    "grey": "gray",
    "y16": "gray16le",
}


@dataclass(frozen=True)
class CameraMode:
    """A frame size, a rate in frames a second and a pixel format. None leaves it to the driver."""

    size_hw: tuple[int, int] | None = None
    rate: float | None = None
    pixel_format: str | None = None

    @classmethod
    def parse(cls, text: str) -> CameraMode:
        """Parse "WIDTHxHEIGHT@RATE:FORMAT", in which each of the three parts is optional."""
        match = _MODE_PATTERN.fullmatch(text.strip().lower())
        if not match or not match[0]:
            raise OptionError(
                "A camera mode is WIDTHxHEIGHT@RATE:FORMAT or part of it, such as "
                f"1280x720@30:mjpeg, 640x480 or yuyv422, not {text!r}."
            )
        size_hw = (int(match["height"]), int(match["width"])) if match["width"] else None
        rate = float(match["rate"]) if match["rate"] else None
        return cls(size_hw, rate, _V4L2_FORMAT_NAMES.get(match["format"], match["format"]))

    def __str__(self) -> str:
        size = f"{self.size_hw[1]}x{self.size_hw[0]}" if self.size_hw else ""
        rate = f"@{self.rate:g}" if self.rate else ""
        return f"{size}{rate}:{self.pixel_format or ''}".strip(":")
