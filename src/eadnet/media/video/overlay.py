"""Rendering overlay frames in 8-bit 4:2:0 YUV, which halves the bytes that RGB would blend."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import ArrayLike
from PIL import Image

from eadnet.media.legend import LegendEntry, draw_legend
from eadnet.media.samples import Pixels
from eadnet.media.video.frames import DecodedFrame
from eadnet.model.colors import Color

BlendFunction = Callable[[Pixels, Pixels, ArrayLike], Pixels]
"""Returns an (H, W) plane blended with `colors[labels]`, given (plane, labels, colors)."""

# By a frame's `colorspace` tag. FFmpeg treats every other tag as BT.601.
_MATRICES = {1: Colorspace.ITU709, 9: Colorspace.BT2020, 10: Colorspace.BT2020}
_BT709_TAG, _UNSPECIFIED_TAG = 1, 2
_BLACK_YUV = (16, 128, 128)
_SWATCH_SIDE = 16


@dataclass(frozen=True)
class Canvas:
    """The geometry and the color tags that all frames of an overlay video share."""

    size_hw: tuple[int, int]
    pixel_aspect: Fraction = Fraction(1)
    colorspace: int = _BT709_TAG
    color_trc: int = _BT709_TAG
    color_primaries: int = _BT709_TAG

    @classmethod
    def from_frame(cls, frame: DecodedFrame) -> "Canvas":
        """Return a canvas with the stored size and the tags of `frame`, but BT.709 for HDR."""
        pixels = frame.pixels
        size_hw = pixels.height, pixels.width
        if frame.is_hdr:
            return cls(size_hw, frame.pixel_aspect)
        tags = pixels.colorspace, pixels.color_trc, pixels.color_primaries
        return cls(size_hw, frame.pixel_aspect, *(tag or _UNSPECIFIED_TAG for tag in tags))

    @property
    def padded_hw(self) -> tuple[int, int]:
        """The encoded size: 4:2:0 video needs even sides."""
        height, width = self.size_hw
        return height + height % 2, width + width % 2

    def fit_image(self, image_hw: tuple[int, ...]) -> tuple[int, int]:
        """Return the largest size on the canvas that shows square pixels `image_hw` undistorted."""
        height, width = self.size_hw
        aspect = Fraction(image_hw[1], image_hw[0]) / self.pixel_aspect
        if abs(aspect * height - width) <= 1 + aspect:  # The shapes differ only by rounding.
            return height, width
        return max(1, min(height, round(width / aspect))), max(
            1, min(width, round(height * aspect))
        )


class OverlayRenderer:
    """Draws labels and a legend over frames. Threads may share it."""

    def __init__(
        self,
        canvas: Canvas,
        colors: Sequence[Color],
        legend_entries: list[LegendEntry],
        blend: BlendFunction,
    ) -> None:
        self._canvas = canvas
        self._blend = blend
        self._converter = _YuvConverter(_get_matrix(canvas.colorspace))
        swatches = np.array([colors], np.uint8)
        luma, *chroma = self._convert_rgb(swatches.repeat(_SWATCH_SIDE, 0).repeat(_SWATCH_SIDE, 1))
        center = _SWATCH_SIDE // 2
        self._plane_colors = [luma[center, center::_SWATCH_SIDE]]
        self._plane_colors += [plane[center // 2, center // 2 :: center] for plane in chroma]
        legend = draw_legend(legend_entries, canvas.size_hw)
        self._legend_planes = [] if legend is None else self._convert_rgb(np.asarray(legend))

    def render(self, frame: VideoFrame, labels: Pixels, image: Pixels | None = None) -> VideoFrame:
        """Return a new frame on the canvas, with the timestamp of `frame`.

        A frame of another shape than the canvas is centered between black bars.

        Args:
            frame: The decoded frame.
            labels: uint8 (H, W), at the frame's display size.
            image: uint8 (H, W, 3) RGB to draw on instead of the pixels of `frame`.
        """
        fitted_hw = self._canvas.fit_image(labels.shape)
        background = frame if image is None else _make_rgb_frame(image)
        source_planes = self._converter.convert(background, fitted_hw)
        labels = _resize_labels(labels, fitted_hw)
        chroma_labels = np.ascontiguousarray(labels[::2, ::2])
        plane_labels = labels, chroma_labels, chroma_labels
        blended = list(map(self._blend, source_planes, plane_labels, self._plane_colors))
        output = self._compose(blended)
        output.pts, output.time_base, output.duration = frame.pts, frame.time_base, frame.duration
        return output

    def _compose(self, planes: list[Pixels]) -> VideoFrame:
        height, width = self._canvas.padded_hw
        output = VideoFrame(width, height, "yuv420p")
        targets = _get_planes(output)
        if planes[0].shape == self._canvas.size_hw:
            for plane, target in zip(planes, targets, strict=True):
                _copy_with_edge_padding(plane, target)
        else:
            _copy_centered(planes, targets)
        for target, legend in zip(targets, self._legend_planes, strict=False):
            target[-legend.shape[0] :, : legend.shape[1]] = legend
        return output

    def _convert_rgb(self, image: Pixels) -> list[Pixels]:
        return self._converter.convert(_make_rgb_frame(image), (image.shape[0], image.shape[1]))


class _YuvConverter(threading.local):
    """Converts frames to limited-range yuv420p planes. Each thread gets its own scaler."""

    def __init__(self, matrix: Colorspace) -> None:
        self._matrix = matrix
        self._reformatter = VideoReformatter()

    def convert(self, frame: VideoFrame, size_hw: tuple[int, int]) -> list[Pixels]:
        format_name = frame.format.name
        is_limited_by_default = format_name.startswith(("yuv", "nv")) and "yuvj" not in format_name
        default_range = ColorRange.MPEG if is_limited_by_default else None
        converted = self._reformatter.reformat(
            frame,
            size_hw[1],
            size_hw[0],
            "yuv420p",
            src_colorspace=_get_matrix(frame.colorspace),
            dst_colorspace=self._matrix,
            src_color_range=frame.color_range or default_range,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        return _get_planes(converted)


def _get_matrix(colorspace_tag: int) -> Colorspace:
    return _MATRICES.get(colorspace_tag, Colorspace.ITU601)


def _make_rgb_frame(image: Pixels) -> VideoFrame:
    return VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")


def _get_planes(frame: VideoFrame) -> list[Pixels]:
    """Return a writable (H, W) view of each plane of an 8-bit planar frame."""
    return [
        np.ndarray(
            (plane.height, plane.width), np.uint8, memoryview(plane), 0, (plane.line_size, 1)
        )
        for plane in frame.planes
    ]


def _resize_labels(labels: Pixels, size_hw: tuple[int, int]) -> Pixels:
    if labels.shape == size_hw:
        return labels
    return np.asarray(Image.fromarray(labels).resize(size_hw[::-1], Image.Resampling.NEAREST))


def _copy_with_edge_padding(plane: Pixels, target: Pixels) -> None:
    height, width = plane.shape
    target[:height, :width] = plane
    target[:, width:] = target[:, width - 1 : width]
    target[height:] = target[height - 1]


def _copy_centered(planes: list[Pixels], targets: list[Pixels]) -> None:
    chroma_top, chroma_left = np.subtract(targets[1].shape, planes[1].shape) // 2
    for plane, target, black, scale in zip(planes, targets, _BLACK_YUV, (2, 1, 1), strict=True):
        top, left = scale * chroma_top, scale * chroma_left
        target[:] = black
        target[top : top + plane.shape[0], left : left + plane.shape[1]] = plane
