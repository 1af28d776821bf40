"""Parsing Ultralytics' data.yaml. Its `download` field is never used."""

import os
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from eadnet.datasets.dataset import SPLIT_NAMES
from eadnet.datasets.files import split_path, wrap_parse_errors
from eadnet.errors import DataError

_YAML_NULLS = ("~", "null", "Null", "NULL")
_EMPTY_VALUES = ("", "None", *_YAML_NULLS)


class _TextLoader(yaml.BaseLoader):
    """Keeps scalars as text, so that classes named `no`, `007` or `1.10` keep their names."""

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in _YAML_NULLS
        return "" if is_null else super().construct_scalar(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = set()
        for key, _ in node.value:
            if key.value in keys:
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            keys.add(key.value)
        return super().construct_mapping(node, deep)


@dataclass(frozen=True)
class DataYaml:
    path: Path
    names: Mapping[int, str]
    splits: Mapping[str, list[str]]
    """Directories, images, or text files that list images, as the file spells them."""
    base_path: str = ""
    masks_directory: str = ""
    label_mapping: Mapping[int, int | None] = field(default_factory=dict)
    """From a mask's value to a class number, or to None for a value that is ignored."""
    credit: str = ""
    license: str = ""

    @property
    def stated_root(self) -> Path:
        """The directory that the splits are relative to, according to the file."""
        return self.path.parent / self.base_path.replace("\\", "/")

    def locate(self, stored_path: str, list_directory: Path | None = None) -> Path | None:
        """Return what `stored_path` means if it exists: literally, or without Roboflow's `../`.

        A line of a list file may also be relative to `list_directory`.
        """
        stored_path = stored_path.replace("\\", "/")
        root = self.stated_root if self.stated_root.is_dir() else self._find_moved_root()
        roots = [root] if list_directory is None else [list_directory, root]
        if ".." not in split_path(self.base_path) and not Path(self.base_path).is_absolute():
            roots.append(self.path.parent)  # `path` may be relative to another directory.
        spellings = (stored_path, stored_path.removeprefix("../"))
        paths = (root / spelling for spelling in spellings for root in roots)
        return next(filter(os.path.exists, paths), None)

    def guess_location(self, stored_path: str) -> Path | None:
        """Return the longest end of a path from another machine that exists beside the file."""
        parts = split_path(stored_path)
        if ".." in parts:
            return None
        paths = (self.path.parent.joinpath(*parts[start:]) for start in range(1, len(parts) - 1))
        return next(filter(os.path.exists, paths), None)

    def _find_moved_root(self) -> Path:
        namesake = self.path.parent.joinpath(*split_path(self.base_path)[-1:])
        return namesake if namesake.is_dir() else self.path.parent


def read_data_yaml(path: Path) -> DataYaml:
    with wrap_parse_errors(str(path), "Ultralytics YAML"):
        try:
            content = yaml.load(path.read_bytes(), _TextLoader)
        except yaml.reader.ReaderError as cause:
            raise DataError(f"{path}: its encoding is not UTF-8. Save it as UTF-8.") from cause
        except yaml.YAMLError as cause:
            without_excerpts = re.sub(r"(?m)^    .*", "", str(cause))
            raise ValueError(" ".join(without_excerpts.split())) from cause
        if not isinstance(content, dict):
            raise ValueError("it must have the keys train and names")
        fields = {k.strip().lower(): v for k, v in content.items() if v not in _EMPTY_VALUES}
        return _parse_fields(path, fields)


def _parse_fields(path: Path, fields: dict[str, Any]) -> DataYaml:
    if "kpt_shape" in fields:
        raise DataError(f"{path}: it describes key points, which are not masks.")
    names = _parse_names(fields["names"])
    if "nc" in fields and _parse_integer(fields["nc"], "nc") != len(names):
        raise ValueError(f"nc is {fields['nc']}, but there are {len(names)} names")
    splits: dict[str, list[str]] = {}
    for key in filter(SPLIT_NAMES.__contains__, fields):
        entries = [fields[key]] if isinstance(fields[key], str) else fields[key]
        splits.setdefault(SPLIT_NAMES[key], []).extend(_parse_text(item, key) for item in entries)
    roboflow = fields.get("roboflow", {})
    return DataYaml(
        path,
        names,
        splits,
        _parse_text(fields.get("path", ""), "path"),
        _parse_text(fields.get("masks_dir", ""), "masks_dir"),
        _parse_label_mapping(fields.get("label_mapping", {})),
        _parse_text(roboflow.get("url", ""), "url"),
        _parse_text(roboflow.get("license", ""), "license"),
    )


def _parse_label_mapping(mapping: Any) -> dict[int, int | None]:
    ignored_targets = (*_EMPTY_VALUES, "ignore_label", "255")
    return {
        _parse_integer(value, "label_mapping"): (
            None if target in ignored_targets else _parse_integer(target, "label_mapping")
        )
        for value, target in mapping.items()
    }


def _parse_names(content: Any) -> dict[int, str]:
    if isinstance(content, str):
        raise ValueError("names must be a list, or a mapping from number to name")
    pairs = content.items() if isinstance(content, dict) else enumerate(content)
    names = {_parse_integer(str(key), "names"): _parse_text(name, "names") for key, name in pairs}
    if "" in names.values():
        raise ValueError("a class has no name; one that is null or starts with # needs quotes")
    return dict(sorted(names.items()))


def _parse_text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key} holds a list or mapping instead of text; put the text in quotes")
    return value.replace("\xa0", " ").strip()


def _parse_integer(value: Any, key: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,7}(\.0*)?", _parse_text(value, key)):
        raise ValueError(f"{key} has {value!r} instead of an integer")
    return int(float(value))
