"""Reading every frame of a video file."""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from typing import Any

import av
from av import Packet, VideoFrame

from eadnet.errors import ImageError
from eadnet.media.video.frames import DecodedFrame, FrameRotator
from eadnet.media.video.opening import Connection
from eadnet.media.video.timeline import AudioSink, Timeline

FREE_CLOCK_FORMATS = ("mpegts", "mpeg", "hls")
"""Formats whose files can be concatenated, so that clock and codec parameters may change."""

MAX_CODEC_THREAD_COUNT = 16

_TS_PACKET_SIZES = (188, 192, 204)


class FileReader:
    """Reads the upright frames of a video, in order and with rising timestamps. It drops none.

    Once the frames of a damaged file have been read, `error` describes the damage.
    """

    is_live = False

    def __init__(self, connection: Connection, thread_count: int) -> None:
        self._connection = connection
        self._container = container = connection.container
        self._stream = stream = connection.video_stream
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = min(thread_count, MAX_CODEC_THREAD_COUNT)
        self.rate = stream.guessed_rate or stream.average_rate or Fraction(25)
        self.time_base = stream.time_base or 1 / self.rate
        duration_s = (container.duration or 0) / av.time_base
        self.frame_count = stream.frames or round(duration_s * self.rate) or None
        self.audio_streams = [s for s in container.streams.audio if s.codec_context is not None]
        self.error: str | None = None
        self._demuxed_end_s = 0.0
        self._damaged_count = 0
        self._frame_ticks = max(1, round(1 / self.rate / self.time_base))
        self._timeline = Timeline(
            start_s=(container.start_time or 0) / av.time_base,
            tick_s=float(self.time_base),
            frame_ticks=self._frame_ticks,
            has_free_clock=container.format.name in FREE_CLOCK_FORMATS,
        )
        self._frames = self._orient_and_retime(self._decode_frames())
        first_frame = next(self._frames, None)
        if first_frame is None:
            raise ImageError("it has no frame that can be decoded")
        self.first_frame = first_frame

    def read_frames(
        self, seconds: float | None = None, on_audio: AudioSink | None = None
    ) -> Iterator[DecodedFrame]:
        """Yield the first `seconds` of frames, once, and pass the audio packets to `on_audio`."""
        end_pts = (self.first_frame.pixels.pts or 0) + (seconds or math.inf) / self.time_base
        for frame in chain([self.first_frame], self._frames):
            self._deliver_audio(on_audio)
            if (frame.pixels.pts or 0) >= end_pts:
                break
            yield frame
        self._timeline.flush_audio()
        self._deliver_audio(on_audio)

    def close(self) -> None:
        self._connection.close()

    def _deliver_audio(self, on_audio: AudioSink | None) -> None:
        packets, self._timeline.audio_packets = self._timeline.audio_packets, []
        if on_audio:
            for packet in packets:
                on_audio(packet)

    def _orient_and_retime(self, frames: Iterator[VideoFrame]) -> Iterator[DecodedFrame]:
        is_avi = self._container.format.name == "avi"  # AVI stores no presentation timestamps.
        rotator, first_dts = None, None
        for frame in frames:
            timestamp = frame.dts if is_avi else frame.pts
            if is_avi and timestamp is not None:
                first_dts = timestamp if first_dts is None else first_dts
                timestamp -= first_dts
            frame.pts = self._timeline.retime_frame(timestamp)
            frame.time_base = self.time_base
            frame.duration = frame.duration or self._frame_ticks
            self._damaged_count += frame.is_corrupt
            rotator = rotator or FrameRotator(self._stream, frame)
            yield rotator.rotate(frame)
        if self._damaged_count and not self.error:
            self.error = f"the video is damaged in {self._damaged_count} of its frames"

    def _decode_frames(self) -> Iterator[VideoFrame]:
        video_packet_count = 0
        for packet in self._read_packets():
            if packet.stream_index == self._stream.index:
                video_packet_count += 1
                yield from self._decode_packet(packet)
            elif packet.stream in self.audio_streams and packet.pts is not None:
                self._timeline.add_audio_packet(packet, video_packet_count)
        yield from self._decode_packet(None)

    def _decode_packet(self, packet: Packet[Any] | None) -> list[VideoFrame]:
        try:
            return self._stream.decode(packet)
        except av.FFmpegError:
            self._damaged_count += 1
            return []

    def _read_packets(self) -> Iterator[Packet[Any]]:
        file_size, is_truncated = self._container.size or 0, False
        try:
            for packet in self._connection.packets:
                if packet.is_corrupt and 0 < file_size <= (packet.pos or 0) + packet.size:
                    is_truncated = True
                elif packet.size:  # An empty packet would tell the decoder that the video ended.
                    end = (packet.pts or packet.dts or 0) + (packet.duration or 0)
                    self._demuxed_end_s = max(self._demuxed_end_s, float(end * packet.time_base))
                    yield packet
        except (av.FFmpegError, OSError):
            is_truncated = True
        if is_truncated or self._declares_more_frames():
            self.error = "the video is truncated"

    def _declares_more_frames(self) -> bool:
        """Return whether the container's structure implies frames after the last one read."""
        format_name, file_size = self._container.format.name, self._container.size or 0
        if "mp4" in format_name and file_size > 0:
            return any(file_size < last.pos + last.size for last in self._stream.index_entries[-1:])
        if format_name == "mpegts":
            return file_size > 0 and all(file_size % size for size in _TS_PACKET_SIZES)
        if format_name == "avi":
            declared_s = float(self._stream.frames * self.time_base)
        elif "mp4" in format_name or format_name in ("matroska,webm", "flv"):
            declared_s = (self._container.duration or 0) / av.time_base
        else:
            return False
        return bool(declared_s - self._demuxed_end_s > max(0.1, 2.5 / self.rate))
