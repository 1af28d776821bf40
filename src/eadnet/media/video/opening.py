"""Opening video files and URLs, and translating FFmpeg's errors."""

from __future__ import annotations

import errno
import shutil
import ssl
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import av
from av import Packet
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from eadnet.errors import ImageError
from eadnet.media.addresses import get_public_address
from eadnet.media.video.http_resource import HttpResource

OPEN_TIMEOUT_S = 10.0
"""How long a stream may take to open, and then to send its first frame."""

READ_TIMEOUT_S = 5.0
"""How long a stream may then go without a frame before it counts as lost."""

LOW_LATENCY_OPTIONS = {"analyzeduration": "200000", "fpsprobesize": "0"}
"""By default FFmpeg analyzes a stream for five seconds before it returns the first frame."""

_MP4_FORMAT = "mov,mp4,m4a,3gp,3g2,mj2"
_MATROSKA_FORMAT = "matroska,webm"
_FILE_OR_LIVE_FORMATS = (_MP4_FORMAT, _MATROSKA_FORMAT, "mpegts", "flv", "avi", "asf", "ogg")
_RATE_PROBE_S = 1.0
_MAX_LIVE_BACKLOG_S = 15.0


class Connection:
    """An open container, its first video stream, and its packets."""

    def __init__(self, container: InputContainer) -> None:
        self.container = container
        try:
            self.video_stream = _find_video_stream(container)
        except ImageError:
            container.close()
            raise
        self.packets: Iterator[Packet[Any]] = container.demux()
        self.resources = ExitStack()
        """Closed after the container."""

    def close(self) -> None:
        self.packets = iter(())
        with self.resources:
            self.container.close()


def open_file(path: Path) -> Connection:
    """Open a video file."""
    # Without the protocol, FFmpeg would parse "12:30.mp4" as a URL.
    return Connection(av.open(f"file:{path}", "r"))


def open_url(url: str) -> Connection:
    """Open a stream or a remote file, with certificate verification."""
    url = url.strip()
    try:
        connection = Connection(_open_container(url))
    except av.FFmpegError as error:
        is_unreadable = (
            isinstance(error, av.InvalidDataError | EOFError) or error.errno == errno.EIO
        )
        if not (url.startswith("https:") and is_unreadable):
            raise
        return Connection(_open_https_playlist(url))
    if not url.startswith("http"):
        return connection
    if (connection.container.size or 0) <= 0:
        connection.packets = _end_at_disconnect(connection.packets)
    if _is_indexed_mp4(connection) and not _can_read(connection):
        connection.close()
        return _download_file(url)
    return connection


def is_finite(connection: Connection) -> bool:
    """Return whether a URL serves a file, of which every frame is needed, or is live."""
    container = connection.container
    format_name = container.format.name
    if format_name in ("hls", "dash"):
        return container.duration is not None
    if (container.size or 0) > 0 or _is_indexed_mp4(connection):
        return True
    if not container.name.startswith("http") or format_name not in _FILE_OR_LIVE_FORMATS:
        return False
    declares_duration = format_name in (_MATROSKA_FORMAT, "flv") and bool(container.duration)
    return declares_duration or _arrives_faster_than_live(connection)


@contextmanager
def wrap_open_errors(location: str, display_name: str) -> Iterator[None]:
    """Convert errors in the block to ImageErrors, without FFmpeg's text, which quotes the URL."""
    try:
        yield
    except ImageError as error:
        raise ImageError(f"{display_name}: {error}.") from None
    except (av.FFmpegError, OSError) as error:
        raise ImageError(f"{display_name}: {_describe_error(error, location)}.") from None


def _find_video_stream(container: InputContainer) -> VideoStream:
    for stream in container.streams.video:
        if Disposition.attached_pic not in stream.disposition and stream.codec_context is not None:
            return stream
    raise ImageError("it has no video stream that eadnet can decode")


def _open_container(url: str) -> InputContainer:
    options = LOW_LATENCY_OPTIONS | {"rtsp_flags": "prefer_tcp", "tls_verify": "1"}
    if ca_file := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = ca_file
    if url.startswith("rtsp"):  # The session description makes probing unnecessary.
        options["probesize"] = "32"
    return av.open(url, "r", options=options, timeout=(OPEN_TIMEOUT_S, READ_TIMEOUT_S))


def _download_file(url: str) -> Connection:
    """An MP4 whose index follows its frames needs a local copy if the server cannot seek."""
    with ExitStack() as resources:
        file = resources.enter_context(tempfile.TemporaryFile())
        with closing(HttpResource(url)) as response:
            shutil.copyfileobj(response, file)
        file.seek(0)
        connection = Connection(av.open(file, "r"))
        connection.resources.push(resources.pop_all())
        return connection


def _open_https_playlist(url: str) -> InputContainer:
    """FFmpeg does not pass `ca_file` on to a playlist's segments, so fetch them in Python."""
    with closing(HttpResource(url)) as playlist:
        final_url = playlist.url
    return av.open(
        final_url,
        "r",
        options={"http_persistent": "0", "http_multiple": "0"},
        timeout=(OPEN_TIMEOUT_S, READ_TIMEOUT_S),
        io_open=lambda resource_url, _, options: HttpResource(resource_url, options),
    )


def _end_at_disconnect(packets: Iterator[Packet[Any]]) -> Iterator[Packet[Any]]:
    """A response without a length ends when its connection closes, which FFmpeg reports as EIO."""
    try:
        yield from packets
    except av.FFmpegError as error:
        if error.errno != errno.EIO:
            raise


def _is_indexed_mp4(connection: Connection) -> bool:
    """A fragmented MP4, which may be live, declares no frames in its header."""
    return connection.container.format.name == _MP4_FORMAT and connection.video_stream.frames > 0


def _can_read(connection: Connection) -> bool:
    try:
        first_packet = next(connection.packets)
    except (av.FFmpegError, StopIteration):
        return False
    connection.packets = chain([first_packet], connection.packets)
    return first_packet.size > 0


def _arrives_faster_than_live(connection: Connection) -> bool:
    """Read ahead briefly: a file ends, or outruns the backlog that a live server sends first."""
    start_s = time.monotonic()
    prefetched, media_times_s = [], []
    media_span_s, has_ended = 0.0, True
    for packet in connection.packets:
        prefetched.append(packet)
        if packet.stream_index == connection.video_stream.index and packet.dts is not None:
            media_times_s.append(float(packet.dts * packet.time_base))
            media_span_s = media_times_s[-1] - media_times_s[0]
        if media_span_s > _MAX_LIVE_BACKLOG_S or time.monotonic() - start_s > _RATE_PROBE_S:
            has_ended = False
            break
    connection.packets = chain(prefetched, connection.packets)
    if has_ended:
        return media_span_s > 2 * (time.monotonic() - start_s) + 0.3
    return media_span_s > _MAX_LIVE_BACKLOG_S


def _describe_error(error: av.FFmpegError | OSError, location: str) -> str:
    scheme, host = get_public_address(location)
    if "://" in location and host == "hidden" and "@" in location:
        return f"{error.strerror}. In a password, write / ? # as %2F %3F %23"
    if scheme in ("https", "rtsps", "rtmps") and error.errno == errno.EIO:
        return "the TLS handshake failed. To trust your own certificate, set SSL_CERT_FILE to it"
    if isinstance(error, av.InvalidDataError | EOFError):
        return "not a video, or truncated before its index was written"
    return "the connection timed out" if isinstance(error, av.ExitError) else str(error.strerror)
