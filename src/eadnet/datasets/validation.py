"""Step 6: find the problems that show only in the scanned labels of a whole data set."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from eadnet.datasets.bands import get_majority_format
from eadnet.datasets.classes.class_list import BACKGROUND, ClassList, get_class_key, get_rule_values
from eadnet.datasets.classes.label_map import LabelMap
from eadnet.datasets.dataset import IGNORE, Statistics
from eadnet.datasets.index import DatasetIndex
from eadnet.datasets.mask_files import MaskFile
from eadnet.datasets.problems import Problem, group_problems, make_error, make_warning
from eadnet.datasets.scan import ScannedImage, ScannedSplits, flatten_splits
from eadnet.datasets.values import (
    BOX,
    NODATA,
    count_solid_and_thin,
    describe_blur,
    format_value,
    get_stray_pixel_limit,
)
from eadnet.errors import ImageError
from eadnet.media.images import read_bands, read_oriented_size

_MAX_THIN_VALUE_COUNT = 32
_MIN_SMOOTHED_FRACTION = 0.05
"""If fewer of the masks look smoothed, thin regions may be the cause, so it is only a warning."""
_MIN_OUTLIER_RATIO = 4
_MIN_TYPICAL_MASK_COUNT = 5
_MIN_NAME_SIMILARITY = 0.75
"""The `difflib` ratio of two four-letter names that differ by one letter or one transposition."""
_MIN_CORRECT_SPELLING_RATIO = 4
"""A name counts as the correct spelling of another if it is in this many times as many images."""


def find_rare_values(splits: ScannedSplits) -> set[int]:
    """Return the values that have only a few pixels, in only a few files."""
    scans = flatten_splits(splits)
    file_counts = Counter(value for scan in scans for value in scan.pixel_counts)
    max_file_count = max(3, len(scans) // 10)
    rare_values = {value for value, count in file_counts.items() if count <= max_file_count}
    for scan in scans:
        for value in rare_values.intersection(scan.pixel_counts):
            if scan.pixel_counts[value] > get_stray_pixel_limit(scan.area):
                rare_values.remove(value)
    return rare_values


def validate_labels(
    index: DatasetIndex,
    splits: ScannedSplits,
    label_map: LabelMap,
    rare_values: set[int],
    statistics: Mapping[str, Statistics],
) -> Iterator[Problem]:
    """Yield the problems of the scanned `splits`."""
    yield from (make_error(scan.error) for scan in flatten_splits(splits) if scan.error)
    scans = [scan for scan in flatten_splits(splits) if not scan.error]
    if not scans:
        return
    if index.shape_names:
        yield from _check_boxes(scans)
        yield from _check_misspelled_classes(scans, label_map)
    if not label_map.has_names:
        yield from _check_blur(scans)
    yield from _check_unknown_values(scans, label_map, rare_values)
    yield from _check_interpolation(scans, index.classes)
    yield from _check_bands(scans)
    yield from _check_foreground_outliers(scans, label_map)
    if len(label_map.classes) < 2:
        hint = " If nodata pixels are a class, write `background = nodata` in classes.txt."
        has_nodata = NODATA in label_map.class_ids
        yield make_error(f"The labels need at least two classes.{hint if has_nodata else ''}")
    labeled = {n: s for n, s in splits.items() if n != "test" or not index.has_unlabeled_test}
    yield from _check_blank_labels(flatten_splits(labeled), label_map)
    yield from _check_single_class(label_map.classes, statistics.get("train"))
    yield from _check_missing_classes(label_map.classes, statistics)


def _check_boxes(scans: Sequence[ScannedImage]) -> list[Problem]:
    files = [scan.image.image_file for scan in scans if BOX in scan.pixel_counts]
    if files and all(max(scan.pixel_counts) <= 0 for scan in scans):
        return [make_error("The labels are bounding boxes, which are not masks. Export polygons.")]
    message = "Images with bounding boxes that have no outline, whose pixels are ignored"
    return group_problems(make_warning(message), files)


def _check_misspelled_classes(
    scans: Sequence[ScannedImage], label_map: LabelMap
) -> Iterator[Problem]:
    """Where each shape's name is typed by hand, a misspelling becomes a class of its own."""
    files_by_name = defaultdict(list)
    for scan in scans:
        for class_id in label_map.count_class_pixels(scan.pixel_counts).keys() - {IGNORE}:
            files_by_name[label_map.classes[class_id]].append(scan.image.annotation.file)
    for name, files in sorted(files_by_name.items()):
        candidates = {
            get_class_key(other): other
            for other, other_files in files_by_name.items()
            if len(other_files) >= _MIN_CORRECT_SPELLING_RATIO * len(files)
            and re.findall(r"\d+", other) == re.findall(r"\d+", name)
        }
        for key in difflib.get_close_matches(
            get_class_key(name), candidates, 1, _MIN_NAME_SIMILARITY
        ):
            message = (
                f"The class {name!r} may be a misspelling of {candidates[key]!r}. If so, write "
                f"`{candidates[key]} = {name}` in classes.txt, or correct the files that have it"
            )
            yield from group_problems(make_warning(message), files)


def _check_blur(scans: Sequence[ScannedImage]) -> Iterator[Problem]:
    """Without class names, each intermediate value on a smoothed edge would become a class."""
    scan = max(scans, key=lambda scan: len(scan.pixel_counts))
    values = scan.image.read_values(scan.size_hw)
    solid, thin = count_solid_and_thin(values)
    low, high = min(solid, default=0), max(solid, default=0)
    edge_counts = [count for value, count in thin.items() if low < value < high]
    has_many_edge_values = len(edge_counts) >= max(2, len(solid) / 2)
    is_smoothed = has_many_edge_values and sum(edge_counts) > get_stray_pixel_limit(scan.area)
    if is_smoothed or len(thin) > _MAX_THIN_VALUE_COUNT:
        yield make_error(
            f"{scan.image.annotation.file}: it looks blurred: {describe_blur(values)}. "
            "Resize masks by nearest neighbor, or name each value in classes.txt."
        )


def _check_interpolation(scans: Sequence[ScannedImage], classes: ClassList) -> list[Problem]:
    """A rule that names a value declares its hairlines to be real."""
    declared = get_rule_values(classes, is_shapes=False) if any(s.hairline for s in scans) else {}
    smoothed = [scan for scan in scans if scan.hairline and scan.hairline.value not in declared]
    hairline = smoothed[0].hairline if smoothed else None
    if not hairline:
        return []
    message = (
        f"Value {hairline.value} forms hairlines between a lower and a higher id, on "
        f"{hairline.edge_count:,} edge pixels of the first mask below. Resize masks by nearest "
        f"neighbor, or write `name = {hairline.value}` in classes.txt if the lines are real. "
        "Masks that look blurred by a smooth resize"
    )
    is_error = len(smoothed) >= _MIN_SMOOTHED_FRACTION * len(scans)
    problem = make_error(message) if is_error else make_warning(message)
    return group_problems(problem, (scan.image.annotation.file for scan in smoothed))


def _check_bands(scans: Sequence[ScannedImage]) -> Iterator[Problem]:
    """A model has one dtype and band count, so every image must convert to the majority's."""
    dtype, count = get_majority_format(Counter(scan.bands for scan in scans))
    files_by_problem = defaultdict(list)
    for scan in scans:
        if (scan.bands.dtype, scan.bands.band_count) != (dtype, count):
            message = f"Most images have {count} bands of {dtype}. Images with "
            message += f"{scan.bands.band_count} bands of {scan.bands.dtype}"
            if dtype not in ("uint8", scan.bands.dtype) or not _has_band_count(scan, count):
                files_by_problem[make_error(message)].append(scan.image.image_file)
            elif dtype != scan.bands.dtype or scan.bands.band_count == 4:
                warning = make_warning(f"{message}, which are reduced to that")
                files_by_problem[warning].append(scan.image.image_file)
    for problem, files in files_by_problem.items():
        yield from group_problems(problem, files)


def _has_band_count(scan: ScannedImage, band_count: int) -> bool:
    """A fourth band may have looked like alpha, and gray may be stored as three equal bands."""
    try:
        read_bands(scan.image.image_file, band_count)
    except ImageError:
        return False
    return True


def _check_foreground_outliers(scans: Sequence[ScannedImage], label_map: LabelMap) -> list[Problem]:
    """Warn of a few masks with several times the foreground of any other: they may be inverted."""
    counts = [label_map.count_class_pixels(scan.pixel_counts) for scan in scans]
    background = Counter(max(c, key=c.__getitem__) for c in counts).most_common(1)[0][0]
    foreground = [sum(n for key, n in c.items() if key not in (background, IGNORE)) for c in counts]
    fractions = np.divide(foreground, [scan.area for scan in scans])
    order = np.argsort(-fractions)[: np.count_nonzero(fractions)]
    max_count = min(max(3, len(order) // 5), len(order) - _MIN_TYPICAL_MASK_COUNT)
    ratios = fractions[order[:-1]] / fractions[order[1:]]
    gaps = np.flatnonzero(ratios[: max(0, max_count)] >= _MIN_OUTLIER_RATIO)
    if background == IGNORE or not len(gaps):
        return []
    message = f"Labels with {ratios[gaps[-1]]:.0f} times the foreground of any other, or more"
    files = (scans[index].image.annotation.file for index in sorted(order[: gaps[-1] + 1]))
    return group_problems(make_warning(f"{message}, so perhaps inverted or drawn wrongly"), files)


def _check_unknown_values(
    scans: Sequence[ScannedImage], label_map: LabelMap, rare_values: set[int]
) -> Iterator[Problem]:
    """Yield one problem for each file with values that no class has."""
    for scan in scans:
        counts = {
            v: count for v, count in scan.pixel_counts.items() if v not in label_map.class_ids
        }
        if not counts:
            continue
        value, total = max(counts, key=counts.__getitem__), sum(counts.values())
        text = format_value(value)
        message = f"{scan.image.annotation.file}: {counts[value]:,} pixels have value {text}, "
        message += "which no class has"
        if len(counts) > 1:
            message += f" ({total:,} pixels have {len(counts)} such values; is the mask blurred?)"
        if total <= get_stray_pixel_limit(scan.area) and rare_values.issuperset(counts):
            yield make_warning(f"{message}. They are ignored.")
        else:
            fix = f"Write `name = {text}` or `ignore = {text}` in classes.txt, or repaint it."
            yield make_error(f"{message}. {fix}")


def _check_blank_labels(scans: Sequence[ScannedImage], label_map: LabelMap) -> Iterator[Problem]:
    """Warn of images that are all ignored or all background: they were probably never labeled."""
    by_only_class = defaultdict(list)
    for scan in scans:
        class_ids = set(label_map.count_class_pixels(scan.pixel_counts))
        if len(class_ids) == 1:
            by_only_class[class_ids.pop()].append(scan)
    ignored_files = (scan.image.image_file for scan in by_only_class[IGNORE])
    yield from group_problems(make_warning("Images whose every pixel is ignored"), ignored_files)
    for class_id, name in enumerate(label_map.classes):
        if get_class_key(name) in (BACKGROUND, "class_0"):
            yield from _report_blank_images(by_only_class[class_id], name)


def _report_blank_images(scans: Collection[ScannedImage], class_name: str) -> Iterator[Problem]:
    files_by_message = defaultdict(list)
    for scan in scans:
        mask = scan.image.annotation
        message = f"Images that are all {class_name}, so perhaps never labeled"
        if (
            isinstance(mask, MaskFile)
            and mask.is_roboflow
            and read_oriented_size(mask.file) != scan.size_hw
        ):
            message += ". Roboflow wrote their empty masks at another size"
        files_by_message[message].append(scan.image.image_file)
    for message, files in sorted(files_by_message.items()):
        yield from group_problems(make_warning(message), files)


def _check_single_class(classes: Sequence[str], train: Statistics | None) -> Iterator[Problem]:
    """With masks of 0 and 255 under three names, only the first class would be trained."""
    if train and train.ignored_pixels and np.count_nonzero(train.class_pixels) == 1:
        name = classes[int(np.argmax(train.class_pixels))]
        yield make_error(
            f"Every training pixel is {name!r} or ignored, so there is nothing to tell apart. "
            "If 255 is a class, write `name = 255` in classes.txt."
        )


def _check_missing_classes(
    classes: Sequence[str], statistics: Mapping[str, Statistics]
) -> Iterator[Problem]:
    """Yield one warning for the classes that each combination of labeled splits lacks."""
    labeled = {split: part for split, part in statistics.items() if any(part.class_pixels)}
    names_by_splits = defaultdict(list)
    for class_id, name in enumerate(classes):
        if splits := [split for split, part in labeled.items() if not part.class_pixels[class_id]]:
            names_by_splits[" and ".join(splits)].append(repr(name))
    for text, names in names_by_splits.items():
        yield make_warning(
            f"Classes missing from {text}, with no pixels there: {', '.join(names)}."
        )
