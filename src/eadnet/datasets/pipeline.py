"""The pipeline that reads and checks a data set for `data`, `train`, `eval` and `quantize`.

1. Find the files (`files`, `archives`).
2. Read their format into an index of images and annotations (`formats`, `split_lists`).
3. Scan every image and its labels (`scan`).
4. Map the values in the labels to classes (`classes`).
5. Assign each image to a split (`splits`, `duplicates`).
6. Validate the result (`validation`, `inventory`).
"""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from eadnet.datasets.archives import extract_archive
from eadnet.datasets.classes.label_map import LabelMap, build_label_map, is_mapping_final
from eadnet.datasets.dataset import (
    IGNORE,
    SPLIT_NAMES,
    SPLITS,
    DataOptions,
    Dataset,
    Labels,
    Progress,
    Sample,
    Statistics,
    select_splits,
)
from eadnet.datasets.files import list_tree
from eadnet.datasets.formats import read_format
from eadnet.datasets.formats.ultralytics import YAML_SUFFIXES
from eadnet.datasets.index import AnnotatedImage, DatasetIndex
from eadnet.datasets.inventory import DirectoryUsage, take_inventory
from eadnet.datasets.problems import Problem
from eadnet.datasets.scan import (
    ScannedImage,
    ScannedSplits,
    flatten_splits,
    resolve_palettes,
    scan_images,
    sum_pixel_counts,
)
from eadnet.datasets.split_lists import apply_stated_splits
from eadnet.datasets.splits import assign_splits, name_splits
from eadnet.datasets.validation import find_rare_values, validate_labels
from eadnet.datasets.values import format_value
from eadnet.errors import DataError

HELD_OUT = "held-out"
"""A name for `splits` that means test if that split has labels, and otherwise val."""


@dataclass(frozen=True)
class ValueRow:
    """One row of the table from file value to class."""

    value: str
    original_name: str
    """The value's name in the data, if it was merged, renamed or ignored."""
    class_id: int | None
    """IGNORE for an ignored value, and None for one that no class has."""
    pixels: int
    percent: float


@dataclass(frozen=True)
class Check:
    """A data set, the meaning of each value in its label files, and its problems."""

    dataset: Dataset
    values: tuple[ValueRow, ...] = field(repr=False)
    errors: tuple[Problem, ...]
    warnings: tuple[Problem, ...]
    directories: tuple[DirectoryUsage, ...] = field(repr=False)
    """How many files of each directory were used, and why the others were skipped."""

    def get_valid_dataset(self) -> Dataset:
        """Return the data set, or raise its first error as a DataError."""
        if self.errors:
            hint = f" `eadnet data` lists all {len(self.errors):,} errors."
            raise DataError(f"{self.errors[0]}{hint if len(self.errors) > 1 else ''}")
        return self.dataset


def open_dataset(
    root: str | os.PathLike[str],
    options: DataOptions | None = None,
    *,
    splits: Sequence[str] | None = None,
    threads: int | None = None,
) -> Dataset:
    """Return the data set in `root`. Raises DataError if `check_dataset` finds an error."""
    return check_dataset(root, options, splits=splits, threads=threads).get_valid_dataset()


def check_dataset(
    root: str | os.PathLike[str],
    options: DataOptions | None = None,
    *,
    splits: Sequence[str] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Check:
    """Read the data set in `root`, open each image and its labels, and collect the problems.

    Args:
        root: A directory, a zip file or an Ultralytics YAML file.
        options: Resolves a directory that can be read in more than one way.
        splits: The splits to return. The default is all. Others are scanned only if the meaning
            of a value depends on them.
        threads: The number of CPU threads. The default is all that the process may use.
        progress: Called with the number of scanned images and the total.

    Raises:
        DataError: The format of `root` is unknown or ambiguous.
    """
    path, options = Path(root), options or DataOptions()
    if not (path.suffix.lower() == ".zip" and path.is_file()):
        return _run_pipeline(path, options, splits, threads, progress)
    directory, data_root = extract_archive(path)
    try:
        check = _run_pipeline(data_root, options, splits, threads, progress)
    except DataError as error:
        raise DataError(str(error).replace(str(directory), str(path))) from error
    return _show_archive_paths(check, directory, path)


def _run_pipeline(
    root: Path,
    options: DataOptions,
    split_names: Sequence[str] | None,
    thread_count: int | None,
    progress: Progress | None,
) -> Check:
    # 1. Find the files.
    yaml_file = root if root.suffix.lower() in YAML_SUFFIXES and root.is_file() else None
    tree = list_tree(root.parent if yaml_file else root)

    # 2. Read their format.
    index = apply_stated_splits(tree, read_format(tree, options, yaml_file, thread_count))
    stated, problems = name_splits(index.splits)
    problems += index.problems
    if not stated:
        raise DataError(" ".join([f"{root}: no image has labels.", *map(str, problems[:1])]))

    # 3. Scan the images.
    selected = _select_splits(split_names, stated, index)
    scanned = _scan_splits(stated, selected, index, thread_count, progress)

    # 4. Map values to classes.
    resolve_palettes(scanned, index.classes)
    rare_values = find_rare_values(scanned)
    value_sets = [frozenset(scan.pixel_counts) for scan in flatten_splits(scanned)]
    is_shapes = bool(index.shape_names)
    label_map = build_label_map(index.classes, value_sets, rare_values, is_shapes=is_shapes)

    # 5. Assign the splits.
    needs_val = "train" in stated and "val" not in stated and list(split_names or ()) != ["all"]
    scanned, split_problems = assign_splits(
        scanned, tree, needs_val=needs_val, version=options.split_version
    )

    # 6. Validate.
    statistics = {name: _compute_statistics(scans, label_map) for name, scans in scanned.items()}
    all_images = [image for images in stated.values() for image in images]
    directories, unused_file_problems = take_inventory(tree, index, all_images, problems)
    problems += [*unused_file_problems, *split_problems, *label_map.problems]
    problems += validate_labels(index, scanned, label_map, rare_values, statistics)

    selected = [name for name in selected if name in scanned]
    dataset = Dataset(
        tree.root,
        index.layout,
        label_map.classes,
        label_map.colors,
        {name: tuple(_make_sample(scan, label_map) for scan in scanned[name]) for name in selected},
        index.credit,
        index.license,
        {name: statistics[name] for name in selected},
    )
    return Check(
        dataset,
        _make_value_rows(sum_pixel_counts(scanned), label_map, index),
        tuple(problem for problem in problems if problem.severity == "error"),
        tuple(problem for problem in problems if problem.severity == "warning"),
        tuple(directories),
    )


def _scan_splits(
    stated: Mapping[str, Sequence[AnnotatedImage]],
    selected: Collection[str],
    index: DatasetIndex,
    thread_count: int | None,
    progress: Progress | None,
) -> ScannedSplits:
    """Scan the `selected` splits, and the others too if the meaning of a value depends on them."""
    if "val" in selected and "val" not in stated:  # It will be taken from train.
        selected = [*selected, "train"]
    required = {name: images for name, images in stated.items() if name in selected}
    remaining = {name: images for name, images in stated.items() if name not in selected}

    def scan_splits(splits: Mapping[str, Sequence[AnnotatedImage]]) -> ScannedSplits:
        # Thumbnails need each image decoded, so make them only to choose val or to compare splits.
        # A benchmark's official splits are not compared.
        compares_splits = len(splits) > 1 and not index.has_unlabeled_test
        with_thumbnails = "train" in splits and ("val" not in stated or compares_splits)
        return scan_images(splits, thread_count, progress, with_thumbnails=with_thumbnails)

    scanned = scan_splits(required)
    has_palettes = any(scan.palette for scan in flatten_splits(scanned))
    is_final = not has_palettes and is_mapping_final(index.classes, sum_pixel_counts(scanned))
    return scanned if is_final or index.shape_names else scanned | scan_splits(remaining)


def _show_archive_paths(check: Check, directory: Path, archive: Path) -> Check:
    """Replace the temporary `directory` with `archive` wherever the user reads a path."""

    def convert(text: str) -> str:
        return text.replace(str(directory), str(archive))

    def convert_problem(problem: Problem) -> Problem:
        return Problem(
            problem.severity, convert(problem.message), tuple(map(convert, problem.files))
        )

    return Check(
        replace(check.dataset, root=archive),
        check.values,
        tuple(map(convert_problem, check.errors)),
        tuple(map(convert_problem, check.warnings)),
        tuple(replace(usage, path=convert(usage.path)) for usage in check.directories),
    )


def _select_splits(
    names: Sequence[str] | None, stated: Mapping[str, Sequence[AnnotatedImage]], index: DatasetIndex
) -> list[str]:
    """A request for a missing val split is dropped, because a single image cannot have one."""
    can_make_val = len(stated.get("train", ())) > 1
    available = [name for name in SPLITS if name in stated or (name == "val" and can_make_val)]
    if names is None:
        return list(available)
    labeled = [name for name in available if name != "test" or not index.has_unlabeled_test]
    names = [(labeled or ["test"])[-1] if name == HELD_OUT else name for name in names]
    required = [name for name in names if SPLIT_NAMES.get(name) != "val" or "val" in available]
    selected = select_splits(required or names, available)
    return [name for name in available if name in selected]


@dataclass(frozen=True, slots=True)
class _LabelReader:
    """A picklable implementation of `Sample.read_labels`."""

    image: AnnotatedImage
    size_hw: tuple[int, int]
    label_map: LabelMap = field(repr=False)

    def __call__(self) -> Labels:
        if not all(self.size_hw):
            raise DataError(f"{self.image.image_file}: it did not pass the check.")
        return self.label_map.map_values(self.image.read_values(self.size_hw))


def _make_sample(scan: ScannedImage, label_map: LabelMap) -> Sample:
    class_ids = set(label_map.count_class_pixels(scan.pixel_counts))
    reader = _LabelReader(scan.image, scan.size_hw, label_map)
    return Sample(scan.image.image_file, reader, bytes(sorted(class_ids - {IGNORE})), scan.digest)


def _compute_statistics(scans: Sequence[ScannedImage], label_map: LabelMap) -> Statistics:
    class_pixels = [0] * (IGNORE + 1)
    for scan in scans:
        for value, pixel_count in scan.pixel_counts.items():
            class_pixels[label_map.class_ids.get(value, IGNORE)] += pixel_count
    sizes_hw = Counter(scan.size_hw for scan in scans if not scan.error)
    bands = Counter(scan.bands for scan in scans if not scan.error)
    class_count = len(label_map.classes)
    return Statistics(tuple(class_pixels[:class_count]), class_pixels[IGNORE], sizes_hw, bands)


def _make_value_rows(
    pixel_counts: dict[int, int], label_map: LabelMap, index: DatasetIndex
) -> tuple[ValueRow, ...]:
    total = sum(pixel_counts.values())
    rows = (
        ValueRow(
            index.shape_names.get(value, format_value(value)),
            label_map.original_names.get(value, ""),
            label_map.class_ids.get(value),
            pixel_count,
            100 * pixel_count / total,
        )
        for value, pixel_count in pixel_counts.items()
    )
    return tuple(sorted(rows, key=lambda row: IGNORE + 1 if row.class_id is None else row.class_id))
