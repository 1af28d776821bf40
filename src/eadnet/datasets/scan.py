"""Step 3: open every image and its labels once, and record what the later steps need."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import IO

from eadnet.datasets.bands import RGB_SUMMARY, BandSummary, summarize_bands
from eadnet.datasets.classes.class_list import ClassList
from eadnet.datasets.classes.mask_values import should_use_palette_indices
from eadnet.datasets.dataset import Progress
from eadnet.datasets.duplicates import THUMBNAIL_SIDE, make_thumbnail, shrink_image
from eadnet.datasets.index import AnnotatedImage, check_label_size
from eadnet.datasets.interpolation import Hairline, find_hairline
from eadnet.datasets.mask_files import MaskFile, get_png_raw_mode
from eadnet.datasets.processes import map_files
from eadnet.datasets.values import (
    COLOR_FLAG,
    Palette,
    Values,
    convert_gray_to_id,
    count_runs,
    describe_blur,
)
from eadnet.errors import DataError, EadnetError
from eadnet.files import compute_file_digest
from eadnet.media.formats import is_tiff, open_binary, parse_header
from eadnet.media.images import get_oriented_size, read_bands
from eadnet.media.run_length import run_length_encode

MAX_VALUE_COUNT = 512
"""A mask with more distinct values than this is a photograph, or has been smoothed."""

_JPEG_END_MARKER = b"\xff\xd9"


@dataclass(slots=True)
class ScannedImage:
    image: AnnotatedImage
    size_hw: tuple[int, int] = (0, 0)
    """The upright size, or zeros if there is an error."""
    digest: int = 0
    bands: BandSummary = RGB_SUMMARY
    thumbnail: bytes = b""
    """See `duplicates`. It is empty if it was not requested."""
    pixel_counts: dict[int, int] = field(default_factory=dict)
    """The number of pixels of each value in the labels."""
    palette: Palette = ()
    hairline: Hairline | None = None
    error: str = ""
    """Why the image or its labels cannot be read."""

    @property
    def area(self) -> int:
        return self.size_hw[0] * self.size_hw[1]


ScannedSplits = dict[str, list[ScannedImage]]


def flatten_splits(splits: ScannedSplits) -> list[ScannedImage]:
    return [scan for scans in splits.values() for scan in scans]


def sum_pixel_counts(splits: ScannedSplits) -> dict[int, int]:
    """Return the total pixel count of each value, in ascending order of value."""
    totals: Counter[int] = Counter()
    for scan in flatten_splits(splits):
        totals.update(scan.pixel_counts)
    return dict(sorted(totals.items()))


def scan_images(
    splits: Mapping[str, Sequence[AnnotatedImage]],
    thread_count: int | None,
    progress: Progress | None,
    *,
    with_thumbnails: bool = False,
) -> ScannedSplits:
    all_images = [image for images in splits.values() for image in images]
    scan_image = partial(_scan_image, with_thumbnails)
    scans = list(map_files(scan_image, all_images, thread_count, progress))
    for scan, image in zip(scans, all_images, strict=True):
        scan.image = image  # A worker process returns a copy.
    remaining = iter(scans)
    return {name: list(islice(remaining, len(images))) for name, images in splits.items()}


def resolve_palettes(splits: ScannedSplits, classes: ClassList) -> None:
    """Switch all palette masks from indices to colors, in place, if the data set needs it."""
    scans = flatten_splits(splits)
    palettes = {id(scan.palette): scan.palette for scan in scans if scan.palette}.values()
    indices = {value for scan in scans if scan.palette for value in scan.pixel_counts}
    other_values = {value for scan in scans if not scan.palette for value in scan.pixel_counts}
    if not palettes or should_use_palette_indices(palettes, indices, other_values, classes):
        return
    for scan in scans:
        if scan.palette and isinstance(mask := scan.image.annotation, MaskFile):
            pixel_counts: Counter[int] = Counter()
            for index, count in scan.pixel_counts.items():
                pixel_counts[scan.palette[index] if index >= 0 else index] += count
            scan.pixel_counts, scan.hairline = dict(pixel_counts), None
            scan.image = replace(scan.image, annotation=replace(mask, uses_palette_colors=True))


def _scan_image(with_thumbnail: bool, image: AnnotatedImage) -> ScannedImage:
    scan = ScannedImage(image)
    try:
        with open_binary(image.image_file) as file:
            is_scanned = not is_tiff(file) and _scan_8_bit_image(scan, file, with_thumbnail)
        if not is_scanned:
            _scan_any_image(scan, with_thumbnail)
        _scan_labels(scan)
    except EadnetError as cause:
        return ScannedImage(image, error=str(cause))
    scan.digest = compute_file_digest(image.image_file)
    return scan


def _scan_8_bit_image(scan: ScannedImage, file: IO[bytes], with_thumbnail: bool) -> bool:
    """Scan a gray or RGB JPEG or PNG, decoding as little as possible. Return false for others."""
    image = parse_header(file)
    is_png = get_png_raw_mode(image) in ("RGB", "L")
    if not is_png and (image.format != "JPEG" or image.mode not in ("RGB", "L")):
        return False
    scan.size_hw = get_oriented_size(image)
    if with_thumbnail or not (is_png or _has_jpeg_end_marker(file)):
        image.draft("L", (4 * THUMBNAIL_SIDE, 4 * THUMBNAIL_SIDE))
        scan.thumbnail = shrink_image(image).tobytes()
    elif is_png:
        image.verify()
    return True


def _has_jpeg_end_marker(file: IO[bytes]) -> bool:
    file.seek(-len(_JPEG_END_MARKER), os.SEEK_END)
    return file.read() == _JPEG_END_MARKER


def _scan_any_image(scan: ScannedImage, with_thumbnail: bool) -> None:
    samples = read_bands(scan.image.image_file)
    scan.size_hw = samples.shape[0], samples.shape[1]
    scan.bands = summarize_bands(samples)
    if with_thumbnail:
        scan.thumbnail = make_thumbnail(samples).tobytes()


def _scan_labels(scan: ScannedImage) -> None:
    annotation = scan.image.annotation
    if isinstance(annotation, MaskFile):
        values, scan.palette = annotation.read_stored_values(scan.size_hw)
    else:
        values = annotation.read_values(scan.size_hw)
    check_label_size(annotation.file, (values.shape[0], values.shape[1]), scan.size_hw)
    run_values, run_lengths = run_length_encode(values)
    scan.pixel_counts = count_runs(run_values, run_lengths)
    if len(scan.pixel_counts) > MAX_VALUE_COUNT:
        raise DataError(f"{annotation.file}: it is blurred, or no mask: {describe_blur(values)}.")
    if scan.palette and max(scan.pixel_counts) >= len(scan.palette):
        scan.palette = ()  # A palette that is too short for the indices says nothing about them.
    if isinstance(annotation, MaskFile) and _holds_several_ids(scan.pixel_counts):
        scan.hairline = find_hairline(_get_ids(values), _get_ids(run_values), run_lengths)


def _holds_several_ids(pixel_counts: dict[int, int]) -> bool:
    return len(pixel_counts) > 2 and max(map(convert_gray_to_id, pixel_counts)) < COLOR_FLAG


def _get_ids(values: Values) -> Values:
    """Return the levels of gray colors. Ids are returned as they are."""
    return values & 255 if values.flat[0] >= COLOR_FLAG else values
