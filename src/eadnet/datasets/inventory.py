"""Accounting for every file of a data set: each is used, or skipped for a stated reason."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from eadnet.datasets.files import FileTree, get_suffix
from eadnet.datasets.index import AnnotatedImage, DatasetIndex
from eadnet.datasets.problems import Problem, group_problems, make_warning
from eadnet.media.formats import IMAGE_SUFFIXES

_UNLABELED = "Images that have no labels are left out"
_UNREADABLE_IMAGE = "Images of a type that eadnet does not read are left out"
_ARCHIVE = "Archives inside the data are not opened"
_WARNING_BY_SUFFIX = {
    **dict.fromkeys(IMAGE_SUFFIXES, _UNLABELED),
    **dict.fromkeys((".heic", ".heif", ".dng", ".exr", ".dcm", ".jxl"), _UNREADABLE_IMAGE),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), _ARCHIVE),
}


@dataclass(frozen=True)
class DirectoryUsage:
    """What became of the files in one directory."""

    path: str
    image_count: int
    label_file_count: int
    """Masks, annotation files, class lists and split lists."""
    skipped: Mapping[str, Sequence[str]]
    """The names of the other entries, by the reason for skipping them."""


def take_inventory(
    tree: FileTree,
    index: DatasetIndex,
    images: Sequence[AnnotatedImage],
    problems: Iterable[Problem],
) -> tuple[list[DirectoryUsage], list[Problem]]:
    """Return the usage of each directory, and warnings for data that `problems` do not explain.

    `images` are those of all splits. They may lie outside `tree`.
    """
    used_images = _group_by_directory(dict.fromkeys(image.image_file for image in images))
    label_files = (*(image.annotation.path for image in images), *index.used_files)
    used_labels = _group_by_directory(dict.fromkeys(label_files))
    explained = {file: problem.summary for problem in problems for file in problem.files}
    reasons = _group_by_directory({**explained, **index.skip_reasons})
    usages, unexplained = [], defaultdict(list)
    for path, names in _list_directories(tree, [*used_images, *used_labels]):
        key = os.path.abspath(path)  # noqa: PTH100
        skipped = defaultdict(list)
        for name in names:
            if name not in used_images[key] and name not in used_labels[key]:
                reason = reasons[key].get(name)
                if not reason and (reason := _WARNING_BY_SUFFIX.get(get_suffix(name))):
                    unexplained[reason].append(f"{path}{os.sep}{name}")
                skipped[reason or "Not a label file of this format"].append(name)
        usages.append(DirectoryUsage(path, len(used_images[key]), len(used_labels[key]), skipped))
    usages += [DirectoryUsage(path, 0, 0, {why: ["*"]}) for path, why in tree.skipped.items()]
    warnings = [group_problems(make_warning(why), files) for why, files in unexplained.items()]
    return usages, [warning for group in warnings for warning in group]


def _group_by_directory(by_path: Mapping[str, str | None]) -> dict[str, dict[str, str | None]]:
    """Return the same values by absolute directory and file name."""
    get_absolute_path = cache(os.path.abspath)
    grouped: dict[str, dict[str, str | None]] = defaultdict(dict)
    for path, value in by_path.items():
        directory, _, name = path.rpartition(os.sep)
        grouped[get_absolute_path(directory)][name] = value
    return grouped


def _list_directories(tree: FileTree, used: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory of `tree` that has files, and then the `used` ones outside it."""
    outside = dict.fromkeys(used)
    for directory, names in tree.directories.items():
        path = os.fspath(tree.root.joinpath(*directory))
        outside.pop(os.path.abspath(path), None)  # noqa: PTH100
        if names:
            yield path, names
    yield from ((path, []) for path in outside)
