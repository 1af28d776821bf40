"""Copying or transcoding a source's audio stream into an MP4 file."""

from __future__ import annotations

import io
from fractions import Fraction
from typing import Any

import av
from av import AudioFrame, AudioResampler, Packet
from av.audio.stream import AudioStream
from av.container import OutputContainer

from eadnet.media.video.file_reader import FREE_CLOCK_FORMATS

_BROWSER_CODECS = ("aac", "mp3", "opus")
_DEFAULT_SAMPLE_RATE = 48_000


class AudioTrack:
    """The output stream for one source stream: a copy if browsers play it, and otherwise AAC."""

    def __init__(self, container: OutputContainer, source: AudioStream) -> None:
        self._last_pts: int | None = None
        self._is_copy = _can_copy(source)
        self._resampler: AudioResampler | None = None
        self._resampler_input: tuple[str, str, int] | None = None
        if self._is_copy:
            self._stream = container.add_stream_from_template(source, opaque=True)
            return
        context = source.codec_context
        is_supported = context.sample_rate in (av.Codec("aac", "w").audio_rates or ())
        sample_rate = context.sample_rate if is_supported else _DEFAULT_SAMPLE_RATE
        layout = "mono" if context.channels == 1 else "stereo"
        self._stream = container.add_stream("aac", sample_rate, layout=layout)
        self._stream.codec_context.time_base = Fraction(1, sample_rate)

    def convert_packet(self, packet: Packet[Any]) -> list[Packet[Any]]:
        """Return the output packets for one packet of the source."""
        if self._is_copy:
            packet.stream = self._stream
            return self._drop_overlaps([packet])
        frames = [resampled for frame in packet.decode() for resampled in self._resample(frame)]
        return self._drop_overlaps([out for frame in frames for out in self._stream.encode(frame)])

    def flush(self) -> list[Packet[Any]]:
        """Return the packets that the encoder still holds."""
        return [] if self._is_copy else self._drop_overlaps(self._stream.encode(None))

    def _resample(self, frame: AudioFrame) -> list[AudioFrame]:
        """The encoder takes one input format, but a source's rate and layout can change."""
        frame_input = frame.format.name, frame.layout.name, frame.sample_rate
        context = self._stream.codec_context
        if self._resampler is None or frame_input != self._resampler_input:
            self._resampler = AudioResampler(context.format, context.layout, context.sample_rate)
            self._resampler_input = frame_input
        frames = self._resampler.resample(frame)
        for resampled in frames:
            if resampled.time is not None:
                resampled.pts = round(resampled.time * context.sample_rate)
            resampled.time_base = context.time_base
        return frames

    def _drop_overlaps(self, packets: list[Packet[Any]]) -> list[Packet[Any]]:
        """MP4 requires rising timestamps."""
        rising = []
        for packet in packets:
            if self._last_pts is None or (packet.pts or 0) > self._last_pts:
                self._last_pts = packet.pts or 0
                rising.append(packet)
        return rising


def _can_copy(source: AudioStream) -> bool:
    """Return whether browsers play the codec, and the MP4 muxer accepts its parameters."""
    is_playable = source.codec_context.codec.canonical_name in _BROWSER_CODECS
    if not is_playable or source.container.format.name in FREE_CLOCK_FORMATS:
        return False
    try:
        with av.open(io.BytesIO(), "w", "mp4") as trial:
            trial.add_stream_from_template(source, opaque=True)
            trial.start_encoding()
    except (av.FFmpegError, ValueError):
        return False
    return True
