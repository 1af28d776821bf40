"""Segments the frames of images and videos, and writes a directory for a labeling tool."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from eadnet.datasets.dataset import Progress
from eadnet.errors import ImageError, OptionError
from eadnet.files import atomic_write, check_unused, claim_directory, compute_file_digest
from eadnet.labeling.polygons import trace_polygons
from eadnet.labeling.selection import FrameSummary, select_frames, summarize_frame
from eadnet.labeling.writers import FORMATS, Classes, LabeledImage
from eadnet.media.frames import read_source
from eadnet.media.samples import Samples
from eadnet.media.saving import write_frame
from eadnet.media.sources import Location, Source, find_sources
from eadnet.model.colors import find_background
from eadnet.parallel import map_ordered
from eadnet.segmenter import Segmenter, get_single_threaded

_IGNORE_GAPS = """\
# The model has no background class, so pixels that no polygon covers are not trained on.
ignore = background
"""


@dataclass
class LabelingResult:
    image_paths: list[Path] = field(default_factory=list)
    polygon_count: int = 0
    errors: list[str] = field(default_factory=list)
    """One message for each source that could not be read to its end."""


class _FrameKey(NamedTuple):
    source: Source
    frame_index: int | None


class _Frame(NamedTuple):
    key: _FrameKey
    samples: Samples


def label_sources(
    segmenter: Segmenter,
    locations: Iterable[Location],
    output_directory: str | os.PathLike[str],
    format_name: str = "labelme",
    *,
    pick: int | None = None,
    video_step: int = 1,
    blank: bool = False,
    progress: Progress | None = None,
) -> LabelingResult:
    """Write frames with the model's labels as polygons. `open_dataset` reads the result too.

    Args:
        segmenter: The model whose labels are written.
        locations: Image files, video files and directories of them.
        output_directory: A new or empty directory.
        format_name: "labelme", "coco", "cvat" or "label-studio".
        pick: Write only this many frames, chosen by `select_frames`. The default is all frames.
        video_step: Consider only every nth frame of a video.
        blank: Write no polygons, for a model that does not know the classes yet.
        progress: Receives the number of finished frames and, if it is known, the total.
    """
    if format_name not in FORMATS:
        raise OptionError(f"format must be one of {', '.join(FORMATS)}, not {format_name!r}.")
    if video_step < 1 or (pick is not None and pick < 1):
        raise OptionError(f"pick and video_step must be positive, not {pick} and {video_step}.")
    directory, label_format = Path(output_directory), FORMATS[format_name]
    check_unused(directory)
    labeler = _Labeler(segmenter, video_step, progress)
    sources = find_sources(locations)
    keys = None if pick is None else labeler.pick_frames(sources, pick)
    image_directory = directory / label_format.image_directory
    background = find_background(segmenter.classes)

    def label_frame(frame: _Frame) -> LabeledImage:
        path = _write_frame(frame, image_directory)
        size_hw = frame.samples.shape[0], frame.samples.shape[1]
        if blank:
            return LabeledImage(path, size_hw, [])
        labels = labeler.segmenter(frame.samples).labels
        polygons = trace_polygons(labels, background, on_edges=label_format.on_edges)
        return LabeledImage(path, size_hw, polygons)

    def iterate_images() -> Iterator[LabeledImage]:
        for image in labeler.map_frames(label_frame, sources, keys):
            labeler.result.image_paths.append(image_directory / image.path)
            labeler.result.polygon_count += len(image.polygons)
            yield image
        if not labeler.result.image_paths:
            raise ImageError(next(iter(labeler.result.errors), "The sources contain no frames."))

    classes = Classes((), ()) if blank else Classes(segmenter.classes, segmenter.colours)
    with claim_directory(directory):
        label_format.write(directory, iterate_images(), classes)
        if not blank and background is None:
            (directory / "classes.txt").write_text(_IGNORE_GAPS, "utf-8")
    return labeler.result


class _Labeler:
    """Runs functions on the frames of sources, and collects the sources' errors."""

    def __init__(self, segmenter: Segmenter, video_step: int, progress: Progress | None) -> None:
        self.segmenter = get_single_threaded(segmenter)
        self.result = LabelingResult()
        self._thread_count = segmenter.threads
        self._video_step = video_step
        self._progress = progress

    def pick_frames(self, sources: list[Source], count: int) -> set[_FrameKey]:
        """Pick frames that the model was trained on only if there are too few others."""

        def summarize(frame: _Frame) -> tuple[_FrameKey, FrameSummary, bool]:
            is_trained = bool(digests) and _compute_frame_digest(frame) in digests
            return frame.key, summarize_frame(self.segmenter(frame.samples)), is_trained

        digests = self.segmenter.model.provenance.trained_digests
        new, trained = dict[_FrameKey, FrameSummary](), dict[_FrameKey, FrameSummary]()
        for key, summary, is_trained in self.map_frames(summarize, sources, None):
            (trained if is_trained else new)[key] = summary
        picked = set[_FrameKey]()
        for summaries in (new, trained):
            if remaining_count := count - len(picked):
                keys = list(summaries)
                indices = select_frames(list(summaries.values()), remaining_count)
                picked.update(keys[index] for index in indices)
        if trained_count := len(picked & trained.keys()):
            warnings.warn(
                f"The model was trained on {trained_count:,} of the {len(picked):,} picked frames, "
                "because there are too few others. Delete those that you have labelled before.",
                stacklevel=1,
            )
        return picked

    def map_frames[Output](
        self,
        function: Callable[[_Frame], Output],
        sources: list[Source],
        keys: set[_FrameKey] | None,
    ) -> Iterator[Output]:
        """Yield `function(frame)` for the frames in `keys`, or for every frame if that is None."""
        if keys is not None:
            selected_sources = {key.source for key in keys}
            sources = [source for source in sources if source in selected_sources]
        frames = (f for f in self._read_frames(sources) if keys is None or f.key in keys)
        for done_count, output in enumerate(map_ordered(function, frames, self._thread_count), 1):
            if self._progress:
                self._progress(done_count, len(keys) if keys else None)
            yield output

    def _read_frames(self, sources: list[Source]) -> Iterator[_Frame]:
        band_count = self.segmenter.model.bands.count
        for source in sources:
            try:
                for index, samples in read_source(source, band_count, self._video_step):
                    yield _Frame(_FrameKey(source, index), samples)
            except ImageError as error:
                if str(error) not in self.result.errors:
                    self.result.errors.append(str(error))


def _compute_frame_digest(frame: _Frame) -> int:
    """Return the digest of the file that `_write_frame` writes."""
    if frame.key.frame_index is None:
        return compute_file_digest(frame.key.source.location)
    with tempfile.TemporaryDirectory() as directory:
        return compute_file_digest(write_frame(frame.samples, Path(directory, "frame")))


def _write_frame(frame: _Frame, directory: Path) -> PurePosixPath:
    """Copy an image file, or encode one frame or page. Return its path relative to `directory`."""
    (source, index), samples = frame
    if index is None:
        path = directory / (source.output_name + Path(source.location).suffix)
        with atomic_write(path, overwrite=False) as temporary_path:
            shutil.copyfile(source.location, temporary_path)
    else:
        stem_path = directory / f"{source.output_name}_{index:06d}"
        path = write_frame(samples, stem_path, overwrite=False)
    return PurePosixPath(path.relative_to(directory).as_posix())
