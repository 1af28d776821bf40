"""Iterating over the frames of images, directories and video files, without a model."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from eadnet.errors import ImageError
from eadnet.media.images import read_pages
from eadnet.media.samples import Samples
from eadnet.media.sources import Location, Source, find_sources


@dataclass(frozen=True, eq=False)
class SourceFrame:
    """An image, a page of a multi-page image, or a frame of a video."""

    name: str
    """A relative path without a suffix: "trip/photo", or "drive_000012" for a frame or page."""
    samples: Samples
    """The upright raw samples, (H, W, bands), as `read_bands` returns them."""
    path: Path
    index: int | None
    """The index of the frame or page in its file, or None if the file holds a single image."""


def read_frames(
    locations: Iterable[Location], band_count: int = 3, video_step: int = 1
) -> Generator[SourceFrame, None, None]:
    """Yield the frames of image files, video files and directories, in order.

    Raises ImageError for a camera or a URL, and at the first file that cannot be read.

    Args:
        locations: Paths, which are expanded as `find_sources` does.
        band_count: 1, 3 or 4: the number of bands of each frame.
        video_step: Yield only every nth frame of each video.
    """
    for source in find_sources(locations):
        for index, samples in read_source(source, band_count, video_step):
            name = source.output_name if index is None else f"{source.output_name}_{index:06d}"
            yield SourceFrame(name, samples, Path(source.location), index)


def read_source(
    source: Source, band_count: int = 3, video_step: int = 1
) -> Iterator[tuple[int | None, Samples]]:
    """Return an iterator of (index, samples) over one file, as `SourceFrame` describes them."""
    if source.kind == "invalid":
        raise ImageError(source.error)
    if source.kind == "stream":
        raise ImageError(f"{source.display_name}: a file is needed here, not a camera or a URL.")
    if source.kind == "image":
        return read_pages(source.location, band_count)
    from eadnet.media.video.reading import read_video_samples

    return read_video_samples(source, band_count, video_step)
