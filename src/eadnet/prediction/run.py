"""`predict`, which writes results to a directory, and `stream`, which yields them."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from eadnet.errors import ImageError, MissingExtraError, OptionError
from eadnet.media.sources import Location, Source, find_sources
from eadnet.model.geometry import Box
from eadnet.prediction.images import ImageReader, predict_images
from eadnet.prediction.outputs import SUBDIRECTORY_NAMES, open_output_directory
from eadnet.prediction.records import DEFAULT_RECONNECT_TIMEOUT_S, Frame, Outcome, PredictOptions
from eadnet.segmenter import Segmenter


def predict(
    segmenter: Segmenter,
    sources: Location | Iterable[Location],
    out: str | os.PathLike[str],
    options: PredictOptions | None = None,
    *,
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
    on_frame: Callable[[Frame], None] = lambda frame: None,
    progress: Callable[[int, int | None], None] = lambda done, total: None,
) -> list[Outcome]:
    """Write labels and overlays for `sources`, and return the outcomes that have an error.

    A source that fails does not stop the others, and nothing in `out` is replaced.

    Args:
        segmenter: The loaded model.
        sources: Images, directories and videos, and at most one camera or URL.
        out: The output directory, which is created if necessary.
        options: The default is `PredictOptions()`.
        on_outcome: Called with each outcome: images first, then videos, then a live source.
        on_frame: Called with each frame of a video.
        progress: Called with (done, total), counting the images and then each video's frames.
    """
    options = options or PredictOptions()
    locations = [sources] if isinstance(sources, str | int | os.PathLike) else sources
    found = find_sources(locations, [Path(out, name) for name in SUBDIRECTORY_NAMES.values()])
    invalid, images, videos, streams = (
        [source for source in found if source.kind == kind]
        for kind in ("invalid", "image", "video", "stream")
    )
    if len(streams) > 1:
        raise OptionError("Only one camera or URL can be read at a time. Run a command for each.")
    failures = []

    def report(outcome: Outcome) -> None:
        if outcome.error:
            failures.append(outcome)
        on_outcome(outcome)

    with open_output_directory(Path(out), (source.output_name for source in found)) as directory:
        for source in invalid:
            report(Outcome(source.display_name, error=source.error))
        with closing(predict_images(segmenter, images, directory, options)) as outcomes_by_file:
            for done_count, outcomes in enumerate(outcomes_by_file, 1):
                for outcome in outcomes:
                    report(outcome)
                progress(done_count, len(images))
        for source in videos + streams:
            try:
                from eadnet.prediction.videos import predict_video
            except MissingExtraError as error:
                report(Outcome(source.display_name, error=str(error)))
                continue
            with closing(predict_video(segmenter, source, directory, options, report)) as frames:
                for frame, frame_count in frames:
                    on_frame(frame)
                    progress(frame.index + 1, frame_count)
    return failures


def stream(
    segmenter: Segmenter,
    *sources: Location | list[Location],
    reconnect_s: float = DEFAULT_RECONNECT_TIMEOUT_S,
    regions: bool = False,
    roi_xywh: Box | None = None,
    smooth: bool = False,
    camera_mode: str | None = None,
) -> Generator[Frame, None, None]:
    """Segment images, directories, videos, cameras and streams frame by frame. Writes nothing.

    A file yields every frame, and a live source its newest each time. A source that is invalid,
    truncated or lost for over `reconnect_s` raises ImageError after its last frame. The keyword
    arguments are those of `PredictOptions`.
    """
    options = PredictOptions(
        reconnect_s=reconnect_s,
        regions=regions,
        roi_xywh=roi_xywh,
        smooth=smooth,
        camera_mode=camera_mode,
    )
    image_reader = ImageReader(options)
    locations = chain.from_iterable(s if isinstance(s, list) else [s] for s in sources)
    for source in find_sources(locations):
        if source.kind == "invalid":
            raise ImageError(source.error)
        if source.kind == "image":
            yield from _stream_pages(segmenter, source, image_reader, regions)
        else:
            from eadnet.prediction.videos import stream_video

            yield from stream_video(segmenter, source, options)


def _stream_pages(
    segmenter: Segmenter, source: Source, reader: ImageReader, with_regions: bool
) -> Iterator[Frame]:
    for page_index, result in reader.segment(segmenter, source):
        regions = result.regions() if with_regions else None
        yield Frame(source.display_name, result, page_index or 0, regions=regions)
