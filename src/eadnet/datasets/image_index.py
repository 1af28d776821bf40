"""Finding an image by the path that a label file or a split list stores for it."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from urllib.parse import unquote

from eadnet.datasets.dataset import normalize_class_name
from eadnet.datasets.files import Directory, File, get_stem, parse_directory, split_path

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
"""Label Studio adds this to the names of uploaded files."""


def normalize_file_name(name: str) -> str:
    """Return a key that ignores letter case, Unicode composition and percent-encoding."""
    return normalize_class_name(unquote(name))


def remove_upload_prefix(name: str) -> str:
    return _UPLOAD_PREFIX.sub("", name)


def split_stored_path(path: str) -> tuple[str, ...]:
    """Return the components of a stored path or URL, percent-decoded and without its query."""
    path = re.sub(r"^.*\?d=", "", path)  # Label Studio's local storage
    if "://" in path:
        path = path.partition("?")[0]
    return split_path(unquote(path))


class ImageIndex:
    """Resolves paths that may have been written on another machine, in constant time for each."""

    def __init__(self) -> None:
        self._by_name: dict[str, list[File]] = defaultdict(list)
        self._by_key: dict[str, list[File]] = defaultdict(list)
        self._by_alias: dict[str, list[File]] = defaultdict(list)
        self._partitions: dict[tuple[int, Hashable], dict[Hashable, list[File]]] = {}

    def add_image(self, file: File, aliases: Iterable[str] = ()) -> None:
        """Add `file`, also under `aliases`, which apply only if no name or stem matches."""
        name = file[1]
        self._by_name[name].append(file)
        for key in {normalize_file_name(name), normalize_file_name(get_stem(name))}:
            self._by_key[key].append(file)
        for key in set(map(normalize_file_name, (*aliases, remove_upload_prefix(name)))):
            self._by_alias[key].append(file)

    def find_candidates(self, stored_path: str, referrer: File, split: str | None) -> list[File]:
        """Return the best matches for `stored_path`, which the file `referrer` holds.

        Among files with that name it prefers, in order: a longer match with the stored
        directories, the referrer's directory, `split`, a directory that the referrer is named
        after, a directory closer to the referrer, and one that does not hold masks.
        """
        parts, files = self._find_by_name(stored_path)
        if len(files) < 2:
            return files
        referrer_directory, referrer_name = referrer
        for depth in range(1, len(parts)):
            files = self._narrow(files, partial(_get_tail, depth), -depth, parts[-depth - 1 : -1])
        files = self._narrow(files, lambda directory: directory, "directory", referrer_directory)
        files = self._narrow(files, lambda d: parse_directory(d).split, "split", split)
        subset = get_stem(referrer_name).partition("_")[2]  # As in instances_SUBSET.json.
        files = self._narrow(files, partial(_get_tail, 1), -1, (subset,))
        for depth in range(1, len(referrer_directory) + 1):
            files = self._narrow(
                files, partial(_get_head, depth), depth, referrer_directory[:depth]
            )
        return self._narrow(files, lambda d: parse_directory(d).role == "mask", "role", False)

    def _find_by_name(self, stored_path: str) -> tuple[tuple[str, ...], list[File]]:
        parts = split_path(stored_path)
        if parts and parts[-1] in self._by_name:
            return parts, self._by_name[parts[-1]]
        parts = split_stored_path(stored_path) or ("",)
        key = normalize_class_name(parts[-1])
        files = self._by_key.get(key) or self._by_alias.get(key)
        return parts, files or self._by_key.get(remove_upload_prefix(key), [])

    def _narrow(
        self,
        files: list[File],
        get_property: Callable[[Directory], Hashable],
        property_id: Hashable,
        expected: Hashable,
    ) -> list[File]:
        """Return the `files` whose directory has the `expected` property, or all if none has.

        Each list is partitioned once for each `property_id`. The index owns every list, so that
        its `id` is a stable key.
        """
        cache_key = id(files), property_id
        if cache_key not in self._partitions:
            partition = self._partitions[cache_key] = defaultdict(list)
            for file in files:
                partition[get_property(file[0])].append(file)
        return self._partitions[cache_key].get(expected, files)


def _get_head(depth: int, directory: Directory) -> Directory:
    return directory[:depth]


def _get_tail(depth: int, directory: Directory) -> Directory:
    return directory[-depth:]
