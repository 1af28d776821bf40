"""Opening a local camera through V4L2 (Linux), AVFoundation (macOS) or DirectShow (Windows)."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import av
from av import Packet

from eadnet.errors import ImageError
from eadnet.media.camera_mode import CameraMode
from eadnet.media.video.opening import LOW_LATENCY_OPTIONS, Connection

# The modes to try, in order, when the user gives none. USB 2 carries 30 frames a second at
# 1280x720 only as MJPEG, and uncompressed only up to 640x480.
_DEFAULT_MODES = {
    "linux": (CameraMode((720, 1280), 30, "mjpeg"), CameraMode((480, 640), 30), CameraMode()),
    "win32": (CameraMode((720, 1280), 30), CameraMode((480, 640), 30), CameraMode()),
    # AVFoundation refuses any frame rate that the camera does not list.
    "darwin": tuple(CameraMode(rate=rate) for rate in (30, 25, 60, 24, 20, 15, 10, 5)),
}
_TRIAL_PACKET_COUNT = 6


def open_camera(device: str, mode: CameraMode | None = None) -> Connection:
    """Open a camera by its index or device path, in `mode` or the first default that works."""
    if mode is not None:
        return _open_in_requested_mode(device, mode)
    *preferred_modes, last_mode = _DEFAULT_MODES.get(sys.platform, _DEFAULT_MODES["linux"])
    for preferred_mode in preferred_modes:
        with suppress(av.FFmpegError, ImageError):
            return _open_in_mode(device, preferred_mode)
    return _open_in_mode(device, last_mode)


def get_open_arguments(device: str, mode: CameraMode) -> tuple[str, str, dict[str, str]]:
    """Return FFmpeg's input name, input format and options for a camera on this platform."""
    options = dict(LOW_LATENCY_OPTIONS)
    if mode.size_hw:
        options["video_size"] = f"{mode.size_hw[1]}x{mode.size_hw[0]}"
    if mode.rate or sys.platform == "darwin":
        options["framerate"] = f"{mode.rate or 30:g}"
    if sys.platform not in ("darwin", "win32"):
        options |= {"input_format": mode.pixel_format} if mode.pixel_format else {}
        return f"/dev/video{device}" if device.isdecimal() else device, "v4l2", options
    # These two choose MJPEG themselves when the size and the rate require it.
    if mode.pixel_format not in (None, "mjpeg"):
        options["pixel_format"] = str(mode.pixel_format)
    if sys.platform == "darwin":
        return device, "avfoundation", options
    return f"video={_find_directshow_name(device)}", "dshow", options


def _find_directshow_name(device: str) -> str:
    names = [d.name for d in av.enumerate_input_devices("dshow") if "video" in d.media_types]
    if not device.isdecimal() or int(device) >= len(names):
        raise ImageError(f"no such camera; {len(names)} are connected, numbered from 0")
    return names[int(device)]


def _open_in_requested_mode(device: str, mode: CameraMode) -> Connection:
    try:
        connection = _open_in_mode(device, mode)
    except (av.ArgumentError, av.InvalidDataError) as error:
        raise ImageError(f"it does not support the camera mode {mode}") from error
    context = connection.video_stream.codec_context
    if mode.size_hw in (None, (context.height, context.width)):
        return connection
    # V4L2 substitutes the nearest size without an error.
    message = f"it does not support the camera mode {mode}. The nearest size is "
    message += f"{context.width}x{context.height}"
    connection.close()
    raise ImageError(message)


def _open_in_mode(device: str, mode: CameraMode) -> Connection:
    name, input_format, options = get_open_arguments(device, mode)
    connection = Connection(av.open(name, "r", input_format, container_options=options))
    connection.packets = _copy_packets(connection.packets)
    try:
        _check_decodes(connection)
    except BaseException:
        connection.close()
        raise
    return connection


def _copy_packets(packets: Iterator[Packet[Any]]) -> Iterator[Packet[Any]]:
    """Yield a copy of each packet, and release the original before anything can close the device.

    A V4L2 packet, and a raw frame decoded from it, points into the driver's buffers. Closing the
    device unmaps them, after which reading or even freeing that packet is a segmentation fault.
    """
    for packet in packets:
        copy: Packet[Any] = Packet(packet.size)
        copy.update(packet)
        copy.stream, copy.pts, copy.dts = packet.stream, packet.pts, packet.dts
        del packet
        yield copy


def _check_decodes(connection: Connection) -> None:
    """Raise ImageError unless one of the first packets decodes. That packet is read again."""
    for packet in islice(connection.packets, _TRIAL_PACKET_COUNT):
        with suppress(av.FFmpegError):
            if packet.size and connection.video_stream.decode(packet):
                connection.packets = chain([packet], connection.packets)
                return
    raise ImageError("it sends no frame that can be decoded")
