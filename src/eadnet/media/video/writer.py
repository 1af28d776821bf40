"""Writing H.264 video that browsers play, and that survives a crash or a full disk."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
from av import Packet, VideoFrame
from av.video.reformatter import ColorRange
from av.video.stream import VideoStream

from eadnet.files import atomic_write
from eadnet.media.mp4 import trim_to_complete_fragments
from eadnet.media.video.audio import AudioTrack
from eadnet.media.video.file_reader import MAX_CODEC_THREAD_COUNT
from eadnet.media.video.overlay import Canvas
from eadnet.media.video.reading import VideoReader

# The next preset takes twice as long, and rate control a fifth longer than a fixed quantizer.
# Deblocking and CABAC, which "ultrafast" turns off, are worth their small cost.
_X264_OPTIONS = {"preset": "ultrafast", "qp": "30", "x264-params": "deblock=1:cabac=1"}
# The movie's time scale limits the precision of the start offset. Its default is milliseconds.
_TIMESCALE_OPTIONS = {"movie_timescale": "90000"}
# A fragment is written every half second, so the file plays up to the last complete one.
_FRAGMENTED_OPTIONS = _TIMESCALE_OPTIONS | {
    "movflags": "frag_keyframe+delay_moov+default_base_moof+skip_trailer",
    "frag_duration": "500000",
    "flush_packets": "1",
    "max_interleave_delta": "1000000",
}
_INDEXED_OPTIONS = _TIMESCALE_OPTIONS | {"movflags": "faststart"}


class VideoWriter:
    """Writes frames on `canvas` to an MP4 file, with the timing and the audio of `reader`.

    Attributes:
        frame_count: The number of frames written. After `close`, the number that the file holds.
        audio_error: What is missing from the audio, or None.
    """

    def __init__(self, path: Path, canvas: Canvas, reader: VideoReader, thread_count: int) -> None:
        self.frame_count = 0
        self.audio_error: str | None = None
        self._path = path
        self._is_live = reader.is_live
        self._container = av.open(f"file:{path}", "w", "mp4", container_options=_FRAGMENTED_OPTIONS)
        self._video_stream = self._add_video_stream(canvas, reader, thread_count)
        self._audio_tracks = {s.index: AudioTrack(self._container, s) for s in reader.audio_streams}
        self._durations_by_pts: dict[int | None, int] = {}
        self._write_error: OSError | None = None
        self._encoder_thread = ThreadPoolExecutor(1)

    def write_frame(self, frame: VideoFrame) -> None:
        """Encode a yuv420p frame of the canvas's padded size."""
        self._durations_by_pts[frame.pts] = frame.duration
        # On another thread, KeyboardInterrupt cannot come between encoding and muxing.
        self._encoder_thread.submit(self._encode_frame, frame).result()

    def write_audio(self, packet: Packet[Any]) -> None:
        """Write a packet of one of the reader's audio streams. Damaged audio is left out."""
        try:
            self._mux(self._audio_tracks[packet.stream_index].convert_packet(packet))
        except OSError:
            raise
        except (av.FFmpegError, ValueError):
            self.audio_error = "part of the audio is damaged"

    def close(self) -> None:
        """Finish the file. If a write failed, keep its complete fragments and raise the OSError."""
        self._encoder_thread.shutdown()
        try:
            self._flush_and_close()
        except (OSError, av.FFmpegError) as error:
            has_fragments = self._path.exists() and trim_to_complete_fragments(self._path)
            self.frame_count = _count_frames(self._path) if has_fragments else 0
            raise self._write_error or error from None
        if self.frame_count and not self._is_live:
            # Without space for a second copy the file stays fragmented, and plays as it is.
            with suppress(OSError, av.FFmpegError):
                _remux_with_index(self._path)

    def _add_video_stream(
        self, canvas: Canvas, reader: VideoReader, thread_count: int
    ) -> VideoStream:
        stream = self._container.add_stream("libx264", reader.rate, dict(_X264_OPTIONS))
        context = stream.codec_context
        context.height, context.width = canvas.padded_hw
        stream.time_base = context.time_base = reader.time_base
        context.sample_aspect_ratio = canvas.pixel_aspect
        context.thread_type = "FRAME"
        context.thread_count = min(thread_count, MAX_CODEC_THREAD_COUNT)
        context.gop_size = max(1, round(2 * reader.rate))
        context.colorspace = canvas.colorspace
        context.color_range = ColorRange.MPEG
        context.color_trc = canvas.color_trc
        context.color_primaries = canvas.color_primaries
        return stream

    def _encode_frame(self, frame: VideoFrame | None) -> None:
        packets = self._video_stream.encode(frame)
        for packet in packets:
            packet.duration = self._durations_by_pts.pop(packet.pts, 0)
        self._mux(packets)
        self.frame_count += frame is not None

    def _mux(self, packets: list[Packet[Any]]) -> None:
        if self._write_error:
            raise self._write_error
        try:
            self._container.mux(packets)
        except OSError as error:
            self._write_error = error
            raise

    def _flush_and_close(self) -> None:
        with self._container:
            self._encode_frame(None)
            for track in self._audio_tracks.values():
                self._mux(track.flush())


def _count_frames(path: Path) -> int:
    with av.open(f"file:{path}") as container:
        return sum(packet.size > 0 for packet in container.demux(video=0))


def _remux_with_index(path: Path) -> None:
    """Replace a fragmented MP4 with one whose index comes first, so that any player can seek."""
    with (
        atomic_write(path) as temporary_path,
        av.open(f"file:{path}") as source,
        av.open(f"file:{temporary_path}", "w", "mp4", container_options=_INDEXED_OPTIONS) as target,
    ):
        streams = [target.add_stream_from_template(s, opaque=True) for s in source.streams]
        for packet in source.demux():
            if packet.size:
                packet.stream = streams[packet.stream_index]
                target.mux(packet)
