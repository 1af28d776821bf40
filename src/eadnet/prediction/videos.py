"""Segmenting video files and live sources, and recording their results."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from eadnet.engine.overlay import blend
from eadnet.errors import ImageError
from eadnet.media.formats import wrap_decode_errors
from eadnet.media.samples import Pixels
from eadnet.media.sources import Source
from eadnet.media.video.frames import DecodedFrame, SampleConverter
from eadnet.media.video.overlay import Canvas, OverlayRenderer
from eadnet.media.video.reading import VideoReader, open_reader
from eadnet.media.video.writer import VideoWriter
from eadnet.model.colors import find_background
from eadnet.parallel import map_ordered
from eadnet.prediction.images import get_legend_entries, retain_freed_memory, write_label_maps
from eadnet.prediction.outputs import OutputDirectory
from eadnet.prediction.records import Frame, Outcome, PredictOptions, describe_failure
from eadnet.segmenter import Segmenter, get_single_threaded
from eadnet.smoothing import TemporalSmoother

if TYPE_CHECKING:
    from av import VideoFrame


def stream_video(segmenter: Segmenter, source: Source, options: PredictOptions) -> Iterator[Frame]:
    """Yield each segmented frame, then raise ImageError if the source was damaged or lost."""
    with closing(_open_reader(segmenter, source, options)) as reader:
        decoded_frames = reader.read_frames(options.seconds)
        pipeline = _Pipeline(segmenter, source, reader, options)
        with closing(pipeline.run(decoded_frames, lambda frame, _: frame)) as frames:
            yield from frames
    if reader.error:
        raise ImageError(f"{source.display_name}: {reader.error}.")


def predict_video(
    segmenter: Segmenter,
    source: Source,
    directory: OutputDirectory,
    options: PredictOptions,
    on_outcome: Callable[[Outcome], None],
) -> Generator[tuple[Frame, int | None], None, None]:
    """Write one video's results, and yield each frame with the expected frame count.

    However the generator ends, the frames so far are published and `on_outcome` is called once.
    A failure of the source, of any type, is reported there and not raised.
    """
    recording = _Recording(segmenter, source, options)
    try:
        yield from recording.run(directory)
    except Exception as error:  # No failure of one source may stop the others.
        recording.error = describe_failure(source.display_name, error)
    finally:
        on_outcome(recording.get_outcome())


def _open_reader(segmenter: Segmenter, source: Source, options: PredictOptions) -> VideoReader:
    return open_reader(source, segmenter.threads, options.reconnect_s, options.parse_camera_mode())


class _Pipeline:
    """Converts, segments and smooths decoded frames.

    A file gets one frame per core, for throughput. A live source gets all cores on one frame, for
    latency.
    """

    def __init__(
        self, segmenter: Segmenter, source: Source, reader: VideoReader, options: PredictOptions
    ) -> None:
        self._worker_count = 1 if reader.is_live else segmenter.threads
        self._segmenter = segmenter if reader.is_live else get_single_threaded(segmenter)
        self._converter = SampleConverter(segmenter.model.bands.count)
        self._display_name = source.display_name
        self._options = options

    def run[Output](
        self,
        decoded_frames: Iterable[DecodedFrame],
        postprocess: Callable[[Frame, DecodedFrame], Output],
    ) -> Generator[Output, None, None]:
        """Yield `postprocess(frame, decoded)` in order. It runs on the workers where possible."""

        def process(item: tuple[int, DecodedFrame]) -> Output:
            frame, decoded = self._segment(item)
            return postprocess(self._add_regions(frame), decoded)

        retain_freed_memory()
        items = enumerate(decoded_frames)
        if not self._options.smooth:
            yield from map_ordered(process, items, self._worker_count)
            return
        smoother = TemporalSmoother()
        with closing(map_ordered(self._segment, items, self._worker_count)) as segmented:
            for frame, decoded in segmented:
                smoothed = replace(frame, result=smoother.smooth(frame.result))
                yield postprocess(self._add_regions(smoothed), decoded)

    def _segment(self, item: tuple[int, DecodedFrame]) -> tuple[Frame, DecodedFrame]:
        index, decoded = item
        with wrap_decode_errors(self._display_name):
            samples = self._converter.convert(decoded)
        samples.flags.writeable = False  # The segmenter would copy a writable array.
        result = self._segmenter(samples, roi_xywh=self._options.roi_xywh)
        time_s = decoded.pixels.time
        return Frame(self._display_name, result, index, time_s, decoded.dropped_count), decoded

    def _add_regions(self, frame: Frame) -> Frame:
        return replace(frame, regions=frame.result.regions()) if self._options.regions else frame


class _Recording:
    """The results of one video while they are written."""

    def __init__(self, segmenter: Segmenter, source: Source, options: PredictOptions) -> None:
        self.error: str | None = None
        self._segmenter = segmenter
        self._source = source
        self._options = options
        self._frame_count = 0
        self._dropped_count = 0
        self._files: dict[str, Path] = {}
        self._frame_directories: dict[str, Path] = {}
        self._writer: VideoWriter | None = None
        self._renderer: OverlayRenderer | None = None

    def run(self, directory: OutputDirectory) -> Iterator[tuple[Frame, int | None]]:
        name = self._source.output_name
        suffixes = self._get_suffixes()
        with (
            closing(_open_reader(self._segmenter, self._source, self._options)) as reader,
            directory.make_temporary_paths(suffixes, name if reader.is_live else None) as paths,
        ):
            self._prepare_outputs(reader, paths)
            # An interrupt is the normal end of a live source, but leaves a file unfinished.
            self._set_error(None if reader.is_live else "it was stopped early")
            try:
                yield from self._record_frames(reader)
                audio_error = self._writer.audio_error if self._writer else None
                self._set_error(reader.error or audio_error)
            finally:
                self._finish_outputs()
                if self._frame_count:
                    self._files = directory.publish(name, paths)

    def get_outcome(self) -> Outcome:
        name, error = self._source.display_name, self.error
        if self._frame_count and (self._files or not self._get_suffixes()):
            error = error and f"{error}; {self._frame_count} frames were kept."
            return Outcome(name, self._files, {}, self._frame_count, self._dropped_count, error)
        return Outcome(name, error=f"{error or f'{name}: it was stopped before its first frame'}.")

    def _set_error(self, cause: str | None) -> None:
        self.error = cause and f"{self._source.display_name}: {cause}"

    def _get_suffixes(self) -> dict[str, str]:
        """Return the suffix of each kind of result. A directory of frames has none."""
        suffixes = {"labels": ""} if self._options.frame_labels else {}
        suffixes |= {"overlay": ".mp4"} if self._options.overlays else {}
        suffixes |= {"confidence": ""} if self._options.confidence else {}
        return suffixes

    def _prepare_outputs(self, reader: VideoReader, paths: Mapping[str, Path]) -> None:
        self._frame_directories = {kind: path for kind, path in paths.items() if kind != "overlay"}
        if not self._options.overlays:
            return
        canvas = Canvas.from_frame(reader.first_frame)
        if self._options.roi_xywh:
            # The frame's size bounds the canvas until the segmenter has validated the region.
            height, width = reader.first_frame.display_hw
            _, _, roi_width, roi_height = self._options.roi_xywh
            canvas = Canvas((min(roi_height, height), min(roi_width, width)))
        segmenter = self._segmenter
        entries = get_legend_entries(segmenter.classes, segmenter.colours)
        self._renderer = OverlayRenderer(canvas, segmenter.colours, entries, self._blend_plane)
        self._writer = VideoWriter(paths["overlay"], canvas, reader, segmenter.threads)

    def _record_frames(self, reader: VideoReader) -> Iterator[tuple[Frame, int | None]]:
        on_audio = self._writer.write_audio if self._writer else None
        decoded_frames = reader.read_frames(self._options.seconds, on_audio)

        def prepare(
            frame: Frame, decoded: DecodedFrame
        ) -> tuple[Frame, DecodedFrame, VideoFrame | None]:
            # A live frame is reported before it is rendered, which lowers its latency.
            return frame, decoded, None if reader.is_live else self._render(frame, decoded)

        pipeline = _Pipeline(self._segmenter, self._source, reader, self._options)
        with closing(pipeline.run(decoded_frames, prepare)) as prepared_frames:
            for frame, decoded, overlay in prepared_frames:
                yield frame, reader.frame_count
                if reader.is_live:
                    overlay = self._render(frame, decoded)
                self._frame_count, self._dropped_count = frame.index + 1, frame.dropped
                if self._writer and overlay is not None:
                    self._writer.write_frame(overlay)

    def _render(self, frame: Frame, decoded: DecodedFrame) -> VideoFrame | None:
        """Write the frame's label maps, and return its overlay if there is to be one."""
        result = frame.result
        write_label_maps(result, self._get_frame_paths(frame.index))
        if self._renderer is None:
            return None
        is_converted = decoded.is_hdr or decoded.has_raw_samples or result.roi_xywh is not None
        return self._renderer.render(
            decoded.pixels, result.labels, result.image if is_converted else None
        )

    def _blend_plane(self, plane: Pixels, labels: Pixels, colors: ArrayLike) -> Pixels:
        background_index = find_background(self._segmenter.classes)
        return blend(plane, labels, colors, self._options.opacity, clear_label=background_index)

    def _finish_outputs(self) -> None:
        if self._writer:
            try:
                self._writer.close()
            except Exception as error:  # The writer has kept the frames that reached the disk.
                self.error = describe_failure(self._source.display_name, error)
            self._frame_count = self._writer.frame_count
        # Workers run ahead, so there may be label maps of frames that the overlay lacks.
        for frame_directory in self._frame_directories.values():
            for path in list(frame_directory.glob("[0-9]*.png")):
                if int(path.stem) >= self._frame_count:
                    path.unlink()

    def _get_frame_paths(self, index: int) -> dict[str, Path]:
        return {kind: path / f"{index:06d}.png" for kind, path in self._frame_directories.items()}
