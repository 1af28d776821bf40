"""The splits that a data set states: in list files, in directory names or in file names."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from eadnet.datasets.dataset import SPLIT_NAMES, SPLITS
from eadnet.datasets.files import (
    File,
    FileTree,
    find_split_in_name,
    get_common_prefix,
    get_stem,
    get_suffix,
    read_json,
    read_text,
    split_path,
)
from eadnet.datasets.formats.pairing import get_untagged_stem
from eadnet.datasets.image_index import ImageIndex
from eadnet.datasets.index import AnnotatedImage, DatasetIndex
from eadnet.datasets.problems import Problem, group_problems, make_error, make_warning
from eadnet.errors import DataError
from eadnet.media.formats import IMAGE_SUFFIXES

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")
_LIST_WORDS = re.compile(
    rf"({'|'.join(SPLIT_NAMES)}|(list|id|file|name|image|img|set|split|seg|sample)s?|[\W_])+"
)
_TABLE_NAME = re.compile(r"(.*splits?|metadata)\.(csv|tsv|json)")
_OTHER_VOC_TASKS = {"Main", "Layout", "Action"}
_SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES))
_FIRST_IMAGE_PATH = re.compile(rf"[^,;\t\"]*?({_SUFFIX_PATTERN})(?=$|[\s,;\"])", re.IGNORECASE)


class _SplitList(NamedTuple):
    file: File
    split: str
    entries: list[str]
    is_certain: bool
    """False if the file could be something else, such as train_log.txt or a table of scores."""


def apply_stated_splits(tree: FileTree, index: DatasetIndex) -> DatasetIndex:
    """Return `index` with the splits that list files state, or else those that names suggest."""
    if index.has_final_splits:
        return index
    matcher = _ListMatcher(tree, index)
    for split_list in sorted(_read_lists(tree, index), key=lambda item: SPLITS.index(item.split)):
        matcher.add_list(split_list)
    splits = matcher.get_splits()
    if not matcher.used_files:
        splits = _split_by_words(tree, splits)
    return replace(
        index,
        splits=splits,
        problems=[*index.problems, *matcher.list_problems()],
        used_files=[*index.used_files, *matcher.used_files],
        skip_reasons={**index.skip_reasons, **matcher.skip_reasons},
    )


def _read_lists(tree: FileTree, index: DatasetIndex) -> Iterator[_SplitList]:
    label_files = {image.annotation.path for images in index.splits.values() for image in images}
    label_files.update(index.used_files)
    for directory, name in tree.find_files({*_LIST_SUFFIXES, ".json"}):
        path, stem = tree.get_path(directory, name), get_stem(name).lower()
        if path in label_files or ("ImageSets" in directory and directory[-1] in _OTHER_VOC_TASKS):
            continue
        is_list_name = bool(_LIST_WORDS.fullmatch(stem)) and "trainval" not in stem
        words = " ".join(re.findall("|".join(SPLIT_NAMES), stem)) if is_list_name else stem
        if get_suffix(name) != ".json" and (split := find_split_in_name(words)):
            entries = list(filter(None, map(_parse_line, read_text(path).split("\n"))))
            yield _SplitList((directory, name), split, entries, is_list_name)
        elif _TABLE_NAME.fullmatch(name.lower()):
            table = _read_table(path)
            if not table and stem in ("split", "splits"):
                raise DataError(f"{path}: it assigns no image to train, val or test.")
            for split, entries in table.items():
                yield _SplitList((directory, name), split, entries, "split" in stem)


def _parse_line(line: str) -> str:
    """A line holds a stem, an image's path, or that and other fields such as its mask's path."""
    text = line.strip()
    if text.startswith("# "):
        return ""
    match = _FIRST_IMAGE_PATH.search(text)
    return (match[0] if match else text).strip('",; \t')


def _read_table(path: str) -> dict[str, list[str]]:
    """Read a JSON object of lists by split, or rows that hold an image and its split."""
    entries: dict[str, list[str]] = defaultdict(list)
    if get_suffix(path) == ".json":
        content = read_json(path)
        for key, names in content.items() if isinstance(content, dict) else ():
            if key.lower() in SPLIT_NAMES and isinstance(names, list):
                entries[SPLIT_NAMES[key.lower()]] += map(str, names)
        return entries
    for line in read_text(path).split("\n"):
        cells = [cell.strip('" ') for cell in re.split("[,;\t]", line)]
        splits = [SPLIT_NAMES[cell.lower()] for cell in cells if cell.lower() in SPLIT_NAMES]
        if splits and len(cells) > len(splits):
            other_cells = (cell for cell in cells if cell.lower() not in SPLIT_NAMES)
            has_path = _FIRST_IMAGE_PATH.search(line)
            entries[splits[0]].append(_parse_line(line) if has_path else next(other_cells))
    return entries


class _ListMatcher:
    """Matches the entries of split lists with labeled images. Lists must be added train first."""

    def __init__(self, tree: FileTree, index: DatasetIndex) -> None:
        self.used_files: list[str] = []
        self.skip_reasons: dict[str, str] = {}
        self._tree, self._directory_splits = tree, index.splits
        self._images: dict[File, tuple[AnnotatedImage, str | None]] = {}
        self._image_index = ImageIndex()
        self._listed: dict[File, tuple[str, str]] = {}
        self._problems: list[Problem] = []
        self._list_counts: Counter[str] = Counter()
        self._repeated: list[str] = []
        self._missing: list[str] = []

    def add_list(self, split_list: _SplitList) -> None:
        path, split = self._tree.get_path(*split_list.file), split_list.split
        matches = {entry: self._find_images(entry, split_list) for entry in split_list.entries}
        missing = [entry for entry, files in matches.items() if not files]
        if 2 * len(missing) <= len(matches):
            self.used_files.append(path)
            self._list_counts[split] += 1
            self._missing += (entry for entry in missing if not _is_heading(entry, split_list))
            for file in dict.fromkeys(file for files in matches.values() for file in files):
                self._assign_image(file, split, path)
        elif split in self._directory_splits:
            self.skip_reasons[path] = "Its entries match no images, and directories give the split"
        elif split_list.is_certain or len(missing) < len(matches):
            message = f"{path}: {len(missing):,} of its {len(matches):,} entries match no labeled "
            message += f"image, such as {missing[0]!r}. Correct the list, or remove it."
            self._problems.append(make_error(message))

    def get_splits(self) -> dict[str | None, list[AnnotatedImage]]:
        """An image that no list mentions keeps the split of its directory."""
        if not self._listed:
            return {split: list(images) for split, images in self._directory_splits.items()}
        splits = defaultdict(list)
        for file, (image, split) in self._images.items():
            splits[self._listed[file][0] if file in self._listed else split].append(image)
        return splits

    def list_problems(self) -> Iterator[Problem]:
        yield from self._problems
        for message, files in (
            ("Images listed in two splits are kept in the first", self._repeated),
            ("Images that a split lists, but that are missing or have no labels", self._missing),
        ):
            yield from group_problems(make_warning(message), files)

    def _assign_image(self, file: File, split: str, list_path: str) -> None:
        image, directory_split = self._images[file]
        if split == "train" and directory_split in ("val", "test"):
            raise DataError(f"{list_path} lists {image.image_file}, which is in {directory_split}.")
        first_split, first_path = self._listed.setdefault(file, (split, list_path))
        if first_split == split:
            return
        if self._list_counts[first_split] > 1:
            raise DataError(
                f"{first_path} and {list_path} both list {image.image_file}. If they belong to "
                "different folds, keep the lists of one fold."
            )
        self._repeated.append(image.image_file)

    def _find_images(self, entry: str, split_list: _SplitList) -> list[File]:
        """A bare name stands for all images with that name. A path must identify one image."""
        if not self._images:
            self._index_images()
        stem = get_stem(entry) if get_suffix(entry) in IMAGE_SUFFIXES else entry
        for text in dict.fromkeys((entry, stem, re.split(r"[\s,;]", entry)[0])):
            if files := self._image_index.find_candidates(text, split_list.file, split_list.split):
                return files if len(files) == 1 or len(split_path(text)) == 1 else []
        return []

    def _index_images(self) -> None:
        for split, images in self._directory_splits.items():
            for image in images:
                file = self._tree.get_file(image.image_file, image.annotation.path)
                stem = get_stem(file[1])
                label_stem = get_stem(image.annotation.path.rpartition(os.sep)[2])
                shared_stem = get_common_prefix([stem, label_stem])
                is_whole_word = shared_stem.endswith(("_", "-", ".", " "))
                aliases = [get_untagged_stem(file[1]), label_stem, *file[0]]
                self._images[file] = image, split
                self._image_index.add_image(file, aliases + [shared_stem[:-1]] * is_whole_word)


def _is_heading(entry: str, split_list: _SplitList) -> bool:
    return entry == split_list.entries[0] and get_suffix(split_list.file[1]) in (".csv", ".tsv")


def _split_by_words(
    tree: FileTree, splits: dict[str | None, list[AnnotatedImage]]
) -> dict[str | None, list[AnnotatedImage]]:
    """Split the unassigned images by a word in their path, as in `test_night/` or `train_7.png`.

    A word that all of them share says nothing. A word in a file's name counts only if every file
    has one, since it may be a subject such as `train_station.jpg`.
    """
    images = splits.get(None, [])
    files = [tree.get_file(image.image_file, image.annotation.path) for image in images]
    by_directory = {d: find_split_in_name(" ".join(d)) for d in {file[0] for file in files}}
    inferred = [by_directory[directory] for directory, _ in files]
    if len(splits) == 1 and len(set(inferred)) == 1:
        inferred = [find_split_in_name(name) for _, name in files]
        if None in inferred or len(set(inferred)) == 1:
            return splits
    has_train = "train" in splits or None not in inferred
    result: dict[str | None, list[AnnotatedImage]]
    result = {split: list(items) for split, items in splits.items() if split}
    for image, split in zip(images, inferred, strict=True):
        # An explicit train split would exclude the images that have no word.
        result.setdefault(split if has_train or split != "train" else None, []).append(image)
    return result
