"""Segmenting image files, and writing their results."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from pathlib import Path

import numpy as np
from PIL import Image

from eadnet.media.georeference import GeoTiffPosition, WorldFile, read_georeference
from eadnet.media.images import read_oriented_size, read_pages
from eadnet.media.legend import LegendEntry, draw_legend
from eadnet.media.samples import Pixels
from eadnet.media.saving import write_jpeg, write_labels
from eadnet.media.sources import Source
from eadnet.model.colors import Color, find_background
from eadnet.parallel import map_ordered
from eadnet.prediction.outputs import OutputDirectory
from eadnet.prediction.records import Outcome, PredictOptions, describe_failure, get_class_fractions
from eadnet.result import Result
from eadnet.segmenter import Segmenter, get_single_threaded
from eadnet.smoothing import TemporalSmoother

_LARGE_PIXEL_COUNT = 25_000_000
"""Larger images are processed one at a time, on all threads, to bound the peak memory."""

_CONFIDENCE_CHUNK_ROWS = 64


class ImageReader:
    """Reads and segments image files. Threads may share it unless `options.smooth` is set."""

    def __init__(self, options: PredictOptions) -> None:
        self._options = options
        self._smoother: TemporalSmoother | None = None
        self._smoothed_directory: Path | None = None

    def segment(self, segmenter: Segmenter, source: Source) -> Iterator[tuple[int | None, Result]]:
        """Yield the page index, or None for a single image, and the result of each page."""
        for page_index, samples in read_pages(source.location, segmenter.model.bands.count):
            samples.flags.writeable = False  # The segmenter would copy a writable array.
            result = segmenter(samples, roi_xywh=self._options.roi_xywh)
            yield page_index, self._smooth(result, source) if self._options.smooth else result

    def _smooth(self, result: Result, source: Source) -> Result:
        directory = Path(source.location).parent
        if self._smoother is None or directory != self._smoothed_directory:
            self._smoother, self._smoothed_directory = TemporalSmoother(), directory
        return self._smoother.smooth(result)


def predict_images(
    segmenter: Segmenter,
    sources: Sequence[Source],
    directory: OutputDirectory,
    options: PredictOptions,
) -> Generator[list[Outcome], None, None]:
    """Write the results of each image file, and yield the outcomes of its pages, in order."""
    worker_count = 1 if options.smooth else max(1, min(segmenter.threads, len(sources)))
    is_one_per_core = worker_count == segmenter.threads
    worker_segmenter = get_single_threaded(segmenter) if is_one_per_core else segmenter
    reader = ImageReader(options)
    large_image_lock, cancel_event = threading.Lock(), threading.Event()

    def predict_file(source: Source) -> list[Outcome]:
        outcomes = []
        try:
            is_large = worker_count > 1 and _is_large(source)
            with large_image_lock if is_large else nullcontext():
                georeference = read_georeference(Path(source.location))
                pages = reader.segment(segmenter if is_large else worker_segmenter, source)
                for page, result in pages:
                    outcomes.append(
                        _write_results(result, source, page, georeference, directory, options)
                    )
                    if cancel_event.is_set():
                        break
        except Exception as error:  # No failure of one source may stop the others.
            message = describe_failure(source.display_name, error)
            outcomes.append(Outcome(source.display_name, error=f"{message}."))
        return outcomes

    retain_freed_memory()
    with closing(map_ordered(predict_file, sources, worker_count)) as outcomes_by_file:
        try:
            for outcomes in outcomes_by_file:  # noqa: UP028 - `yield from` would close it first
                yield outcomes
        finally:
            cancel_event.set()


def retain_freed_memory() -> None:
    """Make glibc reuse one image's pages for the next, instead of returning them to the kernel.

    It retains twice the largest block ever freed, up to 32 MiB, so free one such block untouched.
    Otherwise page faults take a fifth of the time of a 1080p JPEG.
    """
    np.empty(31 << 20, np.uint8)


def draw_overlay(result: Result, fractions: Mapping[str, float], opacity: float) -> Image.Image:
    """Return the overlay with a legend of the classes that occur, in descending `fractions`."""
    overlay = Image.fromarray(result.overlay(opacity))
    entries = get_legend_entries(result.classes, result.colours)
    entries = [entry for entry in entries if fractions[entry[0]]]
    entries.sort(key=lambda entry: -fractions[entry[0]])
    if legend := draw_legend(entries, (overlay.height, overlay.width)):
        overlay.paste(legend, (0, overlay.height - legend.height))
    return overlay


def get_legend_entries(classes: Sequence[str], colors: Sequence[Color]) -> list[LegendEntry]:
    """Return the name and color of each class that an overlay tints: all but the background."""
    background_index = find_background(classes)
    entries = zip(classes, colors, strict=True)
    return [entry for index, entry in enumerate(entries) if index != background_index]


def write_label_maps(result: Result, paths: Mapping[str, Path]) -> None:
    """Write the labels and the confidence as PNGs, each if `paths` has its kind."""
    if "labels" in paths:
        write_labels(paths["labels"], result.labels, result.colours)
    if "confidence" in paths:
        write_labels(paths["confidence"], _quantize_confidence(result))


def _is_large(source: Source) -> bool:
    height, width = read_oriented_size(source.location)
    return height * width > _LARGE_PIXEL_COUNT


def _write_results(
    result: Result,
    source: Source,
    page: int | None,
    georeference: GeoTiffPosition | WorldFile | None,
    directory: OutputDirectory,
    options: PredictOptions,
) -> Outcome:
    fractions = get_class_fractions(result)
    regions = result.regions() if options.regions else None
    name = source.output_name if page is None else f"{source.output_name}/{page:06d}"
    with directory.make_temporary_paths(_get_suffixes(options, georeference)) as paths:
        if options.overlays:
            write_jpeg(paths["overlay"], draw_overlay(result, fractions, options.opacity))
        write_label_maps(result, paths)
        if georeference:
            _write_georeferenced(result, georeference, paths)
        files = directory.publish(name, paths)
    return Outcome(source.display_name, files, fractions, page=page, regions=regions)


def _get_suffixes(
    options: PredictOptions, georeference: GeoTiffPosition | WorldFile | None
) -> dict[str, str]:
    """Return the suffix of each kind of file to write."""
    suffixes = {"labels": ".png"}
    suffixes |= {"overlay": ".jpg"} if options.overlays else {}
    suffixes |= {"confidence": ".png"} if options.confidence else {}
    for kind in [kind for kind in suffixes if kind != "overlay"]:
        if isinstance(georeference, GeoTiffPosition):
            suffixes[f"{kind}_geotiff"] = ".tif"
        elif georeference:
            suffixes[f"{kind}_world_file"] = ".pgw"
            suffixes |= {f"{kind}_projection": ".prj"} if georeference.projection else {}
    return suffixes


def _write_georeferenced(
    result: Result, georeference: GeoTiffPosition | WorldFile, paths: Mapping[str, Path]
) -> None:
    for kind, path in paths.items():
        if isinstance(georeference, WorldFile):
            if kind.endswith("_world_file"):
                georeference.write(path, result.roi_xywh)
            elif kind.endswith("_projection"):
                path.write_bytes(georeference.projection or b"")
        elif kind == "labels_geotiff":
            georeference.write(path, result.labels, result.colours, result.roi_xywh)
        elif kind == "confidence_geotiff":
            georeference.write(path, _quantize_confidence(result), None, result.roi_xywh)


def _quantize_confidence(result: Result) -> Pixels:
    quantized = np.empty(result.labels.shape, np.uint8)
    for top in range(0, len(quantized), _CONFIDENCE_CHUNK_ROWS):
        rows = slice(top, top + _CONFIDENCE_CHUNK_ROWS)
        quantized[rows] = result.confidence[rows] * 255 + 0.5
    return quantized
