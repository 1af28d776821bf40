"""Decoded video frames: orientation, display shape, and conversion to arrays."""

import threading
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from av import VideoFrame
from av.filter import Graph
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from eadnet.media.formats import check_pixel_count
from eadnet.media.samples import Samples, match_band_count, normalize_dtype
from eadnet.media.video.hdr import HDR_TRANSFERS, convert_to_sdr

# FFmpeg's filters, by the signs of the display matrix (a, b, c, d), which displays the stored
# point (x, y) at (ax + cy, bx + dy).
_ORIENTATION_FILTERS: dict[tuple[int, ...], tuple[tuple[str, ...], ...]] = {
    (-1, 0, 0, 1): (("hflip",),),
    (1, 0, 0, -1): (("vflip",), ("copy",)),
    (-1, 0, 0, -1): (("vflip",), ("hflip",)),
    (0, 1, 1, 0): (("transpose", "cclock_flip"),),
    (0, 1, -1, 0): (("transpose", "clock"),),
    (0, -1, 1, 0): (("transpose", "cclock"),),
    (0, -1, -1, 0): (("transpose", "clock_flip"),),
}
_MAX_PIXEL_ASPECT = 4


@dataclass(frozen=True, eq=False)
class DecodedFrame:
    """An upright frame as the decoder stores it."""

    pixels: VideoFrame
    pixel_aspect: Fraction
    """A pixel's displayed width over its height."""
    dropped_count: int = 0
    """How many earlier frames of a live source were dropped."""

    @property
    def display_hw(self) -> tuple[int, int]:
        """The (height, width) in square pixels. Neither side is smaller than the stored one."""
        height, width = self.pixels.height, self.pixels.width
        if self.pixel_aspect >= 1:
            return height, round(width * self.pixel_aspect)
        return round(height / self.pixel_aspect), width

    @property
    def is_hdr(self) -> bool:
        return self.pixels.color_trc in HDR_TRANSFERS

    @property
    def has_raw_samples(self) -> bool:
        """Whether the frame is gray or RGB with over 8 bits, as sensors record measurements."""
        pixel_format = self.pixels.format
        is_yuv = len(pixel_format.components) >= 3 and not pixel_format.is_rgb
        return pixel_format.components[0].bits > 8 and not is_yuv and not self.is_hdr


class FrameRotator:
    """Rotates the frames of one video upright, by the display matrix of its first frame."""

    def __init__(self, stream: VideoStream, first_frame: VideoFrame) -> None:
        self._stream = stream
        self._initial_codec_aspect = stream.codec_context.sample_aspect_ratio
        self._filters = _get_orientation_filters(first_frame)
        self._graph = Graph()
        self._graph_input = (0, 0, "")

    def rotate(self, frame: VideoFrame) -> DecodedFrame:
        """Return `frame`, which must be the stream's latest, upright and with its pixel aspect."""
        pixel_aspect = self._get_pixel_aspect()
        if not self._filters:
            return DecodedFrame(frame, pixel_aspect)
        graph_input = (frame.width, frame.height, frame.format.name)
        if graph_input != self._graph_input:
            self._graph, self._graph_input = self._build_graph(frame), graph_input
        self._graph.vpush(frame)
        is_transposed = self._filters[0][0] == "transpose"
        return DecodedFrame(
            self._graph.vpull(), 1 / pixel_aspect if is_transposed else pixel_aspect
        )

    def _get_pixel_aspect(self) -> Fraction:
        """The container's value overrides the codec's, until the codec's changes in mid-stream."""
        aspect = self._stream.codec_context.sample_aspect_ratio
        if aspect == self._initial_codec_aspect:
            aspect = self._stream.sample_aspect_ratio or aspect
        if not aspect or not 1 / _MAX_PIXEL_ASPECT <= aspect <= _MAX_PIXEL_ASPECT:
            return Fraction(1)
        return Fraction(aspect.numerator, aspect.denominator)

    def _build_graph(self, frame: VideoFrame) -> Graph:
        graph = Graph()
        source = graph.add(
            "buffer",
            video_size=f"{frame.width}x{frame.height}",
            pix_fmt=frame.format.name,
            time_base=str(frame.time_base or Fraction(1, 1000)),
            colorspace=str(frame.colorspace),
            range=str(frame.color_range),
        )
        filters = [graph.add(*arguments) for arguments in self._filters]
        graph.link_nodes(source, *filters, graph.add("buffersink")).configure()
        return graph


class SampleConverter(threading.local):
    """Converts frames to arrays of `band_count` bands. Each thread gets its own scaler."""

    def __init__(self, band_count: int) -> None:
        self._band_count = band_count
        self._reformatter = VideoReformatter()

    def convert(self, frame: DecodedFrame) -> Samples:
        """Return the frame as (H, W, band_count) at its display size, and HDR as BT.709 SDR."""
        height, width = frame.display_hw
        check_pixel_count(height, width)
        pixel_format, padding_bits = self._choose_format(frame)
        pixels = frame.pixels
        converted = self._reformatter.reformat(pixels, width, height, pixel_format, threads=1)
        samples = normalize_dtype(np.atleast_3d(converted.to_ndarray()))
        if converted is pixels:  # The decoder may still use it as a reference frame.
            samples = samples.copy()
        if frame.is_hdr:
            samples = convert_to_sdr(samples, pixels.color_trc, pixels.color_primaries)
        if padding_bits:
            samples >>= padding_bits
        return match_band_count(samples, self._band_count)

    def _choose_format(self, frame: DecodedFrame) -> tuple[str, int]:
        """Return a packed pixel format, and the number of low bits that it adds to raw samples."""
        if frame.is_hdr:
            return "rgb48le", 0
        stored_format = frame.pixels.format
        components = stored_format.components
        has_fourth_band = self._band_count == len(components) == 4
        if not frame.has_raw_samples:
            return "rgba" if has_fourth_band else "gray" if self._band_count == 1 else "rgb24", 0
        if stored_format.name.startswith("gray") or "f32" in stored_format.name:
            return stored_format.name.removesuffix("be").removesuffix("le") + "le", 0
        return "rgba64le" if has_fourth_band else "rgb48le", max(0, 16 - components[0].bits)


def _get_orientation_filters(frame: VideoFrame) -> tuple[tuple[str, ...], ...]:
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return ()
    matrix = np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]].astype(float)
    is_dominant = 2 * np.abs(matrix) > np.abs(matrix).max()
    signs = np.sign(matrix) * is_dominant
    return _ORIENTATION_FILTERS.get(tuple(signs.astype(int)), ())
