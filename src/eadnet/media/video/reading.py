"""Choosing the reader for a video source."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from eadnet.errors import ImageError
from eadnet.media.addresses import is_url
from eadnet.media.camera_mode import CameraMode
from eadnet.media.formats import wrap_decode_errors
from eadnet.media.samples import Samples
from eadnet.media.sources import Source
from eadnet.media.video.cameras import open_camera
from eadnet.media.video.file_reader import FileReader
from eadnet.media.video.frames import SampleConverter
from eadnet.media.video.live_reader import LiveReader
from eadnet.media.video.opening import is_finite, open_file, open_url, wrap_open_errors

VideoReader = FileReader | LiveReader


def open_reader(
    source: Source,
    thread_count: int,
    reconnect_timeout_s: float = 0,
    camera_mode: CameraMode | None = None,
) -> VideoReader:
    """Open a video file, a URL or a camera and decode its first frame. The caller closes it."""
    location = source.location
    with wrap_open_errors(location, source.display_name), ExitStack() as on_failure:
        if source.kind == "stream" and not is_url(location):
            connect = partial(open_camera, location, camera_mode)
            return LiveReader(connect(), connect, reconnect_timeout_s)
        connection = open_file(Path(location)) if source.kind == "video" else open_url(location)
        on_failure.callback(connection.close)
        if source.kind == "stream" and not is_finite(connection):
            on_failure.pop_all()  # The reader's thread closes the connection.
            return LiveReader(connection, partial(open_url, location), reconnect_timeout_s)
        reader = FileReader(connection, thread_count)
        on_failure.pop_all()
        return reader


def read_video_samples(source: Source, band_count: int, step: int) -> Iterator[tuple[int, Samples]]:
    """Yield (index, samples) for every `step`th frame of a file, then raise if it is damaged."""
    converter = SampleConverter(band_count)
    with (
        closing(open_reader(source, thread_count=2)) as reader,
        wrap_decode_errors(source.display_name),
    ):
        for index, frame in enumerate(reader.read_frames()):
            if index % step == 0:
                yield index, converter.convert(frame)
        if reader.error:
            raise ImageError(reader.error)
