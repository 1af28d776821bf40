"""Class lists, and the rules in classes.txt that merge, rename and ignore classes."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from eadnet.datasets.dataset import normalize_class_name
from eadnet.datasets.values import NAMED_VALUES, pack_color
from eadnet.errors import DataError
from eadnet.model.colors import Color

IGNORED = "ignore"
"""The name of the entries whose pixels belong to no class."""
BACKGROUND = "background"

_VOID_NAMES = ("void", "unlabelled", "unlabeled")
_RGB_PATTERN = r"[(\[]?([0-9]{1,3})[\s,;]+([0-9]{1,3})[\s,;]+([0-9]{1,3})[)\]]?"
_VALUE_RANGE_PATTERN = r"(?:value )?(-?[0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?"


@dataclass(frozen=True)
class ClassEntry:
    """An id or color in the label files, and the name of the class that it belongs to."""

    name: str
    value: int | None = None
    color: Color | None = None
    original_name: str = ""
    """The name before the entry was merged, renamed or ignored."""

    @property
    def is_ignored(self) -> bool:
        return normalize_class_name(self.name).strip("_") == IGNORED

    @property
    def values(self) -> list[int]:
        """The id and the packed color, as far as the entry has them."""
        values = self.value, self.color and pack_color(self.color)
        return [value for value in values if value is not None]

    def rename(self, name: str | None) -> ClassEntry:
        """Return the entry under `name`, or unchanged if `name` is None."""
        if not name:
            return self
        return replace(self, name=name, original_name=self.original_name or self.name)


@dataclass(frozen=True)
class ClassRule:
    """A line of the form `name = source, source`. A source is a class name, an id or a color."""

    name: str
    sources: tuple[str, ...]
    location: str
    """The file and line, for error messages."""


@dataclass(frozen=True)
class ClassList:
    entries: Sequence[ClassEntry] = ()
    origin: str | os.PathLike[str] = ""
    """The file or standard that the list comes from."""
    has_explicit_values: bool = True
    """False if each value is only the entry's index in the list."""
    is_assumed: bool = False
    """Whether the entries come from the format's convention, and not from a file."""
    rules: Sequence[ClassRule] = ()
    files: Sequence[str] = ()
    """Every file that the list was read from."""
    is_optional: bool = False
    """Whether the colors are a tool's display colors, which the masks may or may not use."""


def get_class_key(name: str) -> str:
    """Return `normalize_class_name(name)`, treating LabelMe's `_background_` as the background."""
    key = normalize_class_name(name)
    return BACKGROUND if key.strip("_") == BACKGROUND else key


def parse_class_name(name: object) -> str:
    """Return a name from JSON or XML as text. Raises ValueError if it is null or empty."""
    text = str(name).strip() if isinstance(name, str | int | float) else ""
    if not text:
        raise ValueError("a class or shape has no name")
    return text


def parse_color(text: str) -> Color | None:
    """Return the color in text such as `#804080` or `128, 64, 128`, or None."""
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        red, green, blue = bytes.fromhex(text[1:])
    elif match := re.fullmatch(_RGB_PATTERN, text):
        red, green, blue = map(int, match.groups())
    else:
        return None
    return (red, green, blue) if max(red, green, blue) < 256 else None


def remove_quotes(text: str) -> str:
    text = text.strip()
    if len(text) > 1 and text[0] + text[-1] in ('""', "''", "“”"):
        return text[1:-1].replace('""', '"').strip()
    return text


def merge_class_lists(
    data_classes: ClassList, user_classes: ClassList, *, is_shapes: bool
) -> ClassList:
    """Apply the user's list: it orders the data's classes if they have names, or else names them.

    `is_shapes` says that the format stores named shapes, so that the values are internal.
    """
    has_values = user_classes.has_explicit_values or any(e.color for e in user_classes.entries)
    has_names = data_classes.entries and not (data_classes.is_assumed or data_classes.is_optional)
    if not user_classes.entries:
        merged = data_classes
    elif is_shapes or (has_names and not has_values):
        merged = _reorder_entries(data_classes, user_classes)
    else:
        merged = _replace_entries(data_classes, user_classes)
    return replace(merged, rules=user_classes.rules)


def _replace_entries(data_classes: ClassList, user_classes: ClassList) -> ClassList:
    """The format's void value stays ignored, unless the user's list makes it a class."""
    void_entries: dict[int | None, ClassEntry]
    void_entries = {entry.values[0]: entry for entry in data_classes.entries if entry.is_ignored}
    for entry in user_classes.entries:
        void_entries.pop(entry.color and pack_color(entry.color), None)
    entries = []
    for entry in user_classes.entries:
        void_entry = void_entries.pop(entry.value, None)
        is_void = normalize_class_name(entry.name) in _VOID_NAMES
        entries.append(void_entry if void_entry and is_void else entry)
    return replace(user_classes, entries=(*entries, *void_entries.values()))


def _reorder_entries(data_classes: ClassList, user_classes: ClassList) -> ClassList:
    listed = {get_class_key(entry.name): entry for entry in user_classes.entries}
    indices = {key: index for index, key in enumerate(listed)}
    targets = {
        get_class_key(remove_quotes(source)): get_class_key(rule.name)
        for rule in user_classes.rules
        for source in rule.sources
    }
    for entry in data_classes.entries:
        key = get_class_key(entry.name)
        if entry.is_ignored or key in indices or key == BACKGROUND:
            continue
        if key not in targets:
            raise DataError(
                f"{user_classes.origin} does not list {entry.name!r}, a class of "
                f"{data_classes.origin}. Add it, or write `new name = {entry.name}` or "
                f"`ignore = {entry.name}`."
            )
        indices[key] = indices.get(targets[key], len(listed))
    data_keys = {get_class_key(entry.name) for entry in data_classes.entries}
    unused = [ClassEntry(entry.name) for key, entry in listed.items() if key not in data_keys]
    entries = [*data_classes.entries, *unused]
    entries.sort(key=lambda entry: indices.get(get_class_key(entry.name), -1))
    return replace(data_classes, entries=entries)


def get_rule_values(classes: ClassList, *, is_shapes: bool) -> dict[int, str]:
    """Return the class name that the rules assign to each id or color that they mention."""
    names: dict[int, str] = {}
    for rule in () if is_shapes else classes.rules:
        for source in rule.sources:
            for value in _parse_source(source, rule, classes.entries):
                if names.setdefault(value, rule.name) != rule.name:
                    raise DataError(f"{rule.location}: {source} is already in {names[value]!r}.")
    return names


def _parse_source(source: str, rule: ClassRule, entries: Sequence[ClassEntry]) -> Sequence[int]:
    """Return the values that `source` stands for. There are none if it is a class name."""
    if color := parse_color(source):
        return [pack_color(color)]
    if source in NAMED_VALUES and all(entry.name != source for entry in entries):
        return [NAMED_VALUES[source]]
    match = re.fullmatch(_VALUE_RANGE_PATTERN, source)
    if match and any(entry.name == source != str(entry.value) for entry in entries):
        raise DataError(
            f"{rule.location}: {source} is both a value and a class's name. "
            f'Write `value {source}` or `"{source}"`.'
        )
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()


def apply_name_rules(
    entries: Sequence[ClassEntry], classes: ClassList, *, is_shapes: bool
) -> list[ClassEntry]:
    """Return `entries` after those rules of `classes` whose sources are class names."""
    new_names: dict[str, str] = {}
    for rule in classes.rules:
        for source in rule.sources:
            if is_shapes or not _parse_source(source, rule, classes.entries):
                key = _find_source_key(source, rule, entries)
                if new_names.setdefault(key, rule.name) != rule.name:
                    raise DataError(f"{rule.location}: {source} is already in {new_names[key]!r}.")
    return [
        entry.rename(
            new_names.get(normalize_class_name(entry.original_name))
            or new_names.get(normalize_class_name(entry.name))
        )
        for entry in entries
    ]


def _find_source_key(source: str, rule: ClassRule, entries: Sequence[ClassEntry]) -> str:
    key = normalize_class_name(remove_quotes(source))
    known_names = (name for entry in entries for name in (entry.name, entry.original_name))
    if key not in map(normalize_class_name, known_names):
        names = ", ".join(dict.fromkeys(entry.name for entry in entries if not entry.is_ignored))
        raise DataError(f"{rule.location}: the data has no class {source!r}. It has: {names}.")
    return key
