"""Mapping a file's timestamps to one rising timeline, with audio and video in sync.

Joined recordings and broadcast captures restart their clock. The video stream decides the new
offset at each restart, and each audio stream adopts it when its own clock restarts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from av import Packet

AudioSink = Callable[["Packet[Any]"], None]

_MAX_START_S = 10
"""A video that starts later than this carries a broadcast's clock, and is moved to zero."""

_MAX_FORWARD_JUMP_S = 10
_MAX_REORDERED_FRAME_COUNT = 8
_SYNC_TOLERANCE_S = 0.1
_MAX_INTERLEAVE_FRAME_COUNT = 12
_MAX_HELD_PACKET_COUNT = 500


@dataclass
class _AudioClock:
    offset_s: float
    """Subtracted from the stream's timestamps."""
    segment_index: int | None = None
    """The video segment whose offset the stream has adopted."""
    last_input_s: float | None = None
    output_end_s: float | None = None
    held_packets: list[Packet[Any]] = field(default_factory=list)
    """Packets after a restart, which wait for the video's new offset."""
    release_frame_count: int = 0
    """When this many frames are decoded, the video has passed the point of that restart."""


class Timeline:
    """Retimes the video frames and audio packets of one file.

    Args:
        start_s: The container's start time.
        tick_s: The video's time base.
        frame_ticks: The nominal duration of a frame.
        has_free_clock: Whether the format lets the clock jump forward, as MPEG streams do. In
            other formats a long gap is a pause in the recording, and is kept.
    """

    def __init__(
        self, start_s: float, tick_s: float, frame_ticks: int, has_free_clock: bool
    ) -> None:
        self.audio_packets: list[Packet[Any]] = []
        """Retimed packets, in order, for the caller to remove."""
        self._tick_s = tick_s
        self._frame_ticks = frame_ticks
        self._max_jump_s = _MAX_FORWARD_JUMP_S if has_free_clock else float("inf")
        self._offset_s = start_s if start_s > _MAX_START_S else 0.0
        self._has_free_clock = has_free_clock
        self._segment_index = 0
        self._frame_count = 0
        self._last_pts: int | None = None
        self._clocks: dict[int, _AudioClock] = defaultdict(lambda: _AudioClock(self._offset_s))

    def retime_frame(self, timestamp: int | None) -> int:
        """Return the next frame's output timestamp, which exceeds the last one, in ticks."""
        last_pts = self._last_pts
        if timestamp is None:
            pts = 0 if last_pts is None else last_pts + self._frame_ticks
        else:
            pts = timestamp - round(self._offset_s / self._tick_s)
            if last_pts is not None:
                is_restart = self._is_restart(pts - last_pts)
                pts = self._start_segment(timestamp, last_pts) if is_restart else pts
                pts = max(pts, last_pts + 1)
        self._last_pts = pts
        self._frame_count += 1
        for clock in self._clocks.values():
            if self._frame_count >= clock.release_frame_count:
                self._release_held_packets(clock)
        return pts

    def add_audio_packet(self, packet: Packet[Any], video_packet_count: int) -> None:
        """Retime a packet that follows `video_packet_count` video packets in the file."""
        clock = self._clocks[packet.stream_index]
        input_s = _get_time_s(packet)
        last_input_s, clock.last_input_s = clock.last_input_s, input_s
        if last_input_s is None:
            # In joined files, a stream's first packet may belong to any segment.
            starts_segment = self._has_free_clock
        else:
            starts_segment = not -_SYNC_TOLERANCE_S <= input_s - last_input_s <= self._max_jump_s
        if starts_segment:
            self._release_held_packets(clock)
            clock.release_frame_count = video_packet_count + _MAX_INTERLEAVE_FRAME_COUNT
        if starts_segment or clock.held_packets:
            clock.held_packets.append(packet)
        else:
            self._emit_packet(clock, packet)
        if len(clock.held_packets) > _MAX_HELD_PACKET_COUNT:
            self._release_held_packets(clock)

    def flush_audio(self) -> None:
        """Release the packets that still wait for the video's clock to restart."""
        for clock in self._clocks.values():
            self._release_held_packets(clock)

    def _is_restart(self, step_ticks: int) -> bool:
        runs_backward = step_ticks < -_MAX_REORDERED_FRAME_COUNT * self._frame_ticks
        return runs_backward or step_ticks * self._tick_s > self._max_jump_s

    def _start_segment(self, timestamp: int, last_pts: int) -> int:
        """Continue after the last frame, or after the audio if that runs noticeably longer."""
        pts = last_pts + self._frame_ticks
        for clock in self._clocks.values():
            audio_end_s = clock.output_end_s or 0
            is_in_last_segment = clock.segment_index == self._segment_index
            if is_in_last_segment and audio_end_s > pts * self._tick_s + _SYNC_TOLERANCE_S:
                pts = round(audio_end_s / self._tick_s)
        self._offset_s = (timestamp - pts) * self._tick_s
        self._segment_index += 1
        return pts

    def _release_held_packets(self, clock: _AudioClock) -> None:
        if not clock.held_packets:
            return
        offsets_s = []
        if clock.segment_index != self._segment_index:
            offsets_s.append(self._offset_s)
        if clock.output_end_s is not None:  # Never overlap the stream's earlier packets.
            offsets_s.append(_get_time_s(clock.held_packets[0]) - clock.output_end_s)
        clock.offset_s, clock.segment_index = min(offsets_s), self._segment_index
        for packet in clock.held_packets:
            self._emit_packet(clock, packet)
        clock.held_packets.clear()

    def _emit_packet(self, clock: _AudioClock, packet: Packet[Any]) -> None:
        tick_s = float(packet.time_base)
        packet.pts = packet.dts = (packet.pts or 0) - round(clock.offset_s / tick_s)
        clock.output_end_s = (packet.pts + (packet.duration or 0)) * tick_s
        self.audio_packets.append(packet)


def _get_time_s(packet: Packet[Any]) -> float:
    return (packet.pts or 0) * float(packet.time_base)
