"""Reading the newest frame of a camera or a stream, and reconnecting when it is lost."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction

import av
from av.audio.stream import AudioStream

from eadnet.errors import ImageError
from eadnet.media.video import opening
from eadnet.media.video.frames import DecodedFrame, FrameRotator
from eadnet.media.video.opening import Connection
from eadnet.media.video.timeline import AudioSink

_RETRY_INTERVAL_S = 0.5
_JOIN_TIMEOUT_S = 1.0
_MAX_RATE = 240


class LiveReader:
    """Decodes frames on a thread as they arrive, and keeps only the newest.

    A frame's timestamp is its arrival time, which continues across reconnections. `error` is set
    once the source has been lost for `reconnect_timeout_s`.
    """

    is_live = True
    time_base = Fraction(1, 1000)
    frame_count = None

    def __init__(
        self,
        connection: Connection,
        reconnect: Callable[[], Connection],
        reconnect_timeout_s: float,
    ) -> None:
        guessed_rate = connection.video_stream.guessed_rate
        self.rate = guessed_rate if guessed_rate and guessed_rate <= _MAX_RATE else Fraction(30)
        self.audio_streams: list[AudioStream] = []
        self.error: str | None = None
        self._reconnect = reconnect
        self._reconnect_timeout_s = reconnect_timeout_s
        self._state_changed = threading.Condition()
        self._stop_event = threading.Event()
        self._newest_frame: DecodedFrame | None = None
        self._dropped_count = 0
        self._last_arrival_ms = -1
        self._frame_interval_ms = 0
        self._start_time_s: float | None = None
        self._thread = threading.Thread(target=self._run_receiver, args=[connection], daemon=True)
        self._thread.start()
        self.first_frame = self._wait_for_first_frame()

    def read_frames(
        self, seconds: float | None = None, on_audio: AudioSink | None = None
    ) -> Iterator[DecodedFrame]:
        """Yield the newest frame each time, for `seconds` or until the source stays lost."""
        end_ms = 1000 * (seconds or math.inf)
        # The limit is checked last, so that even a very short one yields a frame.
        while (frame := self._take_newest_frame(end_ms)) is not None:
            yield frame
            if self._get_elapsed_ms() >= end_ms:
                return

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join(_JOIN_TIMEOUT_S)  # A driver or a server may block the thread for longer.

    def _wait_for_first_frame(self) -> DecodedFrame:
        with self._state_changed:
            self._state_changed.wait_for(self._has_frame_or_stopped, 2 * opening.OPEN_TIMEOUT_S)
            if self._newest_frame is None:
                self._stop_event.set()
                raise ImageError("it sends no frame that can be decoded")
            return self._newest_frame

    def _take_newest_frame(self, end_ms: float) -> DecodedFrame | None:
        # A camera's driver has no read timeout, so the receiver thread may never report the loss.
        stall_timeout_s = self._reconnect_timeout_s + 2 * opening.OPEN_TIMEOUT_S
        remaining_s = (end_ms - self._get_elapsed_ms()) / 1000
        with self._state_changed:
            timeout_s = min(remaining_s, stall_timeout_s, threading.TIMEOUT_MAX)
            if not self._state_changed.wait_for(self._has_frame_or_stopped, timeout_s):
                if timeout_s == stall_timeout_s:
                    self._report_loss()
                return None
            self._wait_for_imminent_frame()
            frame, self._newest_frame = self._newest_frame, None
        return frame

    def _has_frame_or_stopped(self) -> bool:
        return self._newest_frame is not None or self._stop_event.is_set()

    def _wait_for_imminent_frame(self) -> None:
        """Wait for the next frame if it is nearly due, which saves most of a frame's latency."""
        due_in_ms = self._last_arrival_ms + self._frame_interval_ms - self._get_elapsed_ms()
        if 0 <= due_in_ms < self._frame_interval_ms / 3 < 50:
            self._state_changed.wait(self._frame_interval_ms / 2000)

    def _run_receiver(self, connection: Connection) -> None:
        # Whatever fails in a demuxer or a decoder, the connection is lost and can be retried.
        try:
            with suppress(Exception):
                self._receive_frames(connection)
            while self._start_time_s is not None and not self._stop_event.wait(_RETRY_INTERVAL_S):
                silence_ms = self._get_elapsed_ms() - self._last_arrival_ms
                if silence_ms > 1000 * self._reconnect_timeout_s:
                    self._report_loss()
                    return
                with suppress(Exception):
                    self._receive_frames(self._reconnect())
        finally:
            with self._state_changed:
                self._stop_event.set()
                self._state_changed.notify_all()

    def _receive_frames(self, connection: Connection) -> None:
        """Publish frames until the connection ends, or its packets stop decoding to frames."""
        with closing(connection):
            stream, rotator = connection.video_stream, None
            if not stream.codec_context.is_open:
                stream.codec_context.thread_type = "SLICE"  # Each frame thread delays one frame.
            deadline_s = time.monotonic() + opening.OPEN_TIMEOUT_S
            for packet in connection.packets:
                if self._stop_event.is_set() or time.monotonic() > deadline_s:
                    return
                # An empty packet, which V4L2 sends for a damaged frame, would end the decoder.
                if packet.stream_index != stream.index or not packet.size:
                    continue
                with suppress(av.FFmpegError):  # Errors are normal until the first key frame.
                    for frame in stream.decode(packet):
                        rotator = rotator or FrameRotator(stream, frame)
                        self._publish_frame(rotator.rotate(frame))
                        deadline_s = time.monotonic() + opening.READ_TIMEOUT_S

    def _publish_frame(self, frame: DecodedFrame) -> None:
        self._frame_interval_ms = max(1, self._get_elapsed_ms() - self._last_arrival_ms)
        self._last_arrival_ms += self._frame_interval_ms
        frame.pixels.pts, frame.pixels.time_base = self._last_arrival_ms, self.time_base
        frame.pixels.duration = round(1000 / self.rate)
        with self._state_changed:
            self._dropped_count += self._newest_frame is not None
            self._newest_frame = replace(frame, dropped_count=self._dropped_count)
            self._state_changed.notify_all()

    def _report_loss(self) -> None:
        self.error = f"the stream was lost for over {self._reconnect_timeout_s:g} seconds"

    def _get_elapsed_ms(self) -> int:
        """Return the time since the first call, which is the first frame's arrival."""
        self._start_time_s = self._start_time_s or time.monotonic()
        return round(1000 * (time.monotonic() - self._start_time_s))
