"""Step 1: find the files of a data set, and interpret the names of their directories."""

import json
import os
import re
import sys
import zlib
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

from eadnet.datasets.dataset import SPLIT_NAMES
from eadnet.errors import DataError, EadnetError, ImageError
from eadnet.files import walk_directories
from eadnet.media.label_files import find_result_directories

Directory = tuple[str, ...]
"""The components of a directory's path, relative to the root of its tree."""
File = tuple[Directory, str]
"""A directory and a file name."""
Role = Literal["image", "mask"]

_PARSE_ERRORS = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError),
    *(ElementTree.ParseError, zlib.error),
)

_IMAGE_WORDS = ("jpegimages", "image", "img", "photo", "picture", "frame", "rgb", "stillsraw")
_MASK_WORDS = (
    *("mask", "annotation", "annot", "ann", "label", "labeledapproved", "gt", "groundtruth"),
    *("segmentationclass", "segmentation", "seg", "target", "trimap", "semantic"),
)
_FILLER_WORDS = ("dir", "data", "set", "full", "png", "machine", "s")
_KNOWN_WORDS = (*SPLIT_NAMES, *_IMAGE_WORDS, *_MASK_WORDS, *_FILLER_WORDS)
_KNOWN_WORD_PATTERN = re.compile("|".join(sorted(_KNOWN_WORDS, key=len, reverse=True)))


@dataclass(frozen=True)
class FileTree:
    """Sorted file names by directory, without hidden files and eadnet's own output."""

    root: Path
    directories: Mapping[Directory, list[str]]
    skipped: Mapping[str, str]
    """The reason for each directory that was not entered, by path."""

    @cached_property
    def _prefix(self) -> str:
        return os.fspath(self.root).rstrip(os.sep) + os.sep

    @cached_property
    def _suffixes(self) -> list[tuple[File, str]]:
        files = (
            (directory, name) for directory, names in self.directories.items() for name in names
        )
        return [(file, sys.intern(get_suffix(file[1]))) for file in files]

    def get_path(self, directory: Directory, name: str) -> str:
        # Joining strings is several times faster than pathlib, and this runs for every file.
        return self._prefix + os.sep.join((*directory, name))  # noqa: PTH118

    def get_file(self, path: str, label_path: str) -> File:
        """Invert `get_path`. An image outside the tree takes the directory of its `label_path`."""
        inside = path if path.startswith(self._prefix) else label_path
        parts = inside.removeprefix(self._prefix).split(os.sep)  # noqa: PTH206
        directory = tuple(parts[:-1]) if inside.startswith(self._prefix) else ()
        return directory, path.rpartition(os.sep)[2]

    def find_files(self, suffixes: Container[str]) -> list[File]:
        """Return the files whose lower-case suffix is in `suffixes`."""
        return [file for file, suffix in self._suffixes if suffix in suffixes]


def list_tree(root: Path) -> FileTree:
    """List the files under `root`. Raises DataError if any directory cannot be listed."""
    if not root.is_dir():
        raise DataError(f"{root}: {'not a directory' if root.exists() else 'no such directory'}.")
    directories, skipped = {}, {}
    for listing in walk_directories(root):
        if listing.error:
            raise DataError(f"{listing.path}: {listing.error}.")
        if listing.parts and listing.is_training_run:
            listing.directory_names.clear()
            skipped[str(listing.path)] = "A training run"
            continue
        for name in find_result_directories(listing):
            listing.directory_names.remove(name)
            skipped[str(listing.path / name)] = "Output of `eadnet predict`"
        directories[listing.parts] = listing.file_names
    return FileTree(root, directories, skipped)


def get_suffix(name: str) -> str:
    """Return the lower-case suffix of `name`, with its dot."""
    return name[name.rfind(".") :].lower()


def get_stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def get_common_prefix(texts: list[str]) -> str:
    first, last = min(texts), max(texts)
    return first[: next((i for i, letter in enumerate(first) if letter != last[i]), len(first))]


def split_path(path: str) -> tuple[str, ...]:
    """Return the components of a path that was stored in a file, on Windows or elsewhere."""
    return tuple(part for part in path.replace("\\", "/").split("/") if part not in ("", "."))


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the text of a UTF-8 file, with "\\n" line endings."""
    encoding_error = DataError(f"{path}: its encoding is not UTF-8. Save it as UTF-8.")
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise encoding_error from None
    except OSError as cause:
        raise DataError(f"{path}: {cause.strerror}.") from cause
    if "\0" in text:
        raise encoding_error
    return text


@contextmanager
def wrap_parse_errors(file: str, format_name: str) -> Iterator[None]:
    """Convert the error for a missing or mistyped field to a DataError that names `file`."""
    try:
        yield
    except ImageError as cause:
        raise DataError(f"{file}: {cause}") from cause
    except EadnetError:
        raise
    except OSError as cause:
        raise DataError(f"{file}: {cause.strerror or cause}.") from cause
    except KeyError as cause:
        raise DataError(f"{file}: not valid {format_name}: {cause} is missing.") from cause
    except _PARSE_ERRORS as cause:
        raise DataError(f"{file}: not valid {format_name}: {cause}.") from cause
    except RecursionError as cause:
        raise DataError(f"{file}: not valid {format_name}: it is nested too deeply.") from cause


def read_json(path: str) -> Any:
    with wrap_parse_errors(path, "JSON"):
        return json.loads(Path(path).read_bytes())


def read_xml(path: str) -> ElementTree.Element:
    """Return the root element. The parser loads no external entity, and bounds internal ones."""
    with wrap_parse_errors(path, "XML"):
        return ElementTree.parse(path).getroot()


@dataclass(frozen=True)
class PathInfo:
    """What the names in a directory's path say about its files."""

    split: str | None
    role: Role | None
    group: Directory
    """The names that state neither split nor role, such as a site or a recording."""


@lru_cache(maxsize=4096)
def parse_directory(
    directory: Directory, images: str | None = None, masks: str | None = None
) -> PathInfo:
    """Interpret `directory`. If given, `images` and `masks` name the only ones with those roles."""
    split, role = None, None
    group = []
    options: dict[Role, str | None] = {"image": images, "mask": masks}
    for depth, name in enumerate(directory, 1):
        words = _split_known_words(name)
        split = _get_only_split(words) or split
        chosen_roles = (key for key, text in options.items() if _ends_with(directory[:depth], text))
        chosen_role, default_role = next(chosen_roles, None), _get_role(words)
        is_overridden = default_role is not None and options[default_role] is not None
        if chosen_role:
            role = chosen_role
        elif is_overridden and role != default_role:
            group.append(name)
        else:
            role = default_role or role
            is_descriptive = set(words) - set(_FILLER_WORDS)
            group.append(re.sub("[^0-9]", "", name) if is_descriptive else name)
    return PathInfo(split, role, tuple(filter(None, group)))


def find_split_in_name(name: str) -> str | None:
    """Return the split in a name such as `instances_train2017.json`, if it has exactly one."""
    return _get_only_split(re.findall("[a-z]+", name.lower()))


def _get_only_split(words: list[str]) -> str | None:
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def _ends_with(directory: Directory, path: str | None) -> bool:
    parts = split_path(path.lower()) if path else ()
    return bool(parts) and tuple(name.lower() for name in directory[-len(parts) :]) == parts


def _split_known_words(name: str) -> list[str]:
    """Return the words of a name such as `train_masks` or `valannot`, if all of them are known."""
    letters = re.sub(r"[\W\d_]", "", name.lower())
    words = _KNOWN_WORD_PATTERN.findall(letters)
    return words if "".join(words) == letters else []


def _get_role(words: list[str]) -> Role | None:
    if any(word in _MASK_WORDS for word in words):
        return "mask"
    return "image" if any(word in _IMAGE_WORDS for word in words) else None
