"""Step 4: decide which class each value in the label files stands for."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from eadnet.datasets.classes.class_list import (
    BACKGROUND,
    IGNORED,
    ClassEntry,
    ClassList,
    ClassRule,
    apply_name_rules,
    get_rule_values,
)
from eadnet.datasets.classes.mask_values import ValueSets, canonicalize_values, check_encodings
from eadnet.datasets.dataset import IGNORE, Labels, normalize_class_name, relabel
from eadnet.datasets.problems import Problem, make_error, make_warning
from eadnet.datasets.values import (
    BLACK,
    COLOR_FLAG,
    NODATA,
    TRANSPARENT,
    Values,
    convert_gray_to_id,
    format_value,
    unpack_color,
)
from eadnet.errors import DataError
from eadnet.media.run_length import run_length_encode
from eadnet.model.colors import Color, make_distinct_colors
from eadnet.model.validation import MAX_CLASSES


@dataclass(frozen=True)
class LabelMap:
    """The classes of a data set, and the mapping from file values to their ids."""

    classes: tuple[str, ...]
    colors: tuple[Color, ...]
    class_ids: Mapping[int, int]
    """The class id, or IGNORE, of each value that has a meaning."""
    original_names: Mapping[int, str] = field(default_factory=dict)
    """The name that each value had before it was merged, renamed or ignored."""
    has_names: bool = True
    """False if no file names the classes, so that each value became a class."""
    problems: Sequence[Problem] = ()

    def map_values(self, values: Values) -> Labels:
        """Return uint8 class ids in the shape of `values`. Values of no class become IGNORE."""
        if values.dtype == np.uint8:
            return relabel(values, self._byte_table)
        run_values, run_lengths = run_length_encode(values)
        distinct, indices = np.unique(run_values, return_inverse=True)
        ids = np.array([self.class_ids.get(value, IGNORE) for value in distinct.tolist()], np.uint8)
        return ids[indices].repeat(run_lengths).reshape(values.shape)

    def count_class_pixels(self, pixel_counts: Mapping[int, int]) -> dict[int, int]:
        """Convert pixel counts by value to counts by class id or IGNORE."""
        counts: dict[int, int] = {}
        for value, pixel_count in pixel_counts.items():
            class_id = self.class_ids.get(value, IGNORE)
            counts[class_id] = counts.get(class_id, 0) + pixel_count
        return counts

    @cached_property
    def _byte_table(self) -> bytes:
        return bytes(self.class_ids.get(value, IGNORE) for value in range(256))


def is_mapping_final(classes: ClassList, mask_values: Collection[int]) -> bool:
    """Return whether no value in an unread split could change the meaning of `mask_values`."""
    if not classes.entries or {convert_gray_to_id(value) for value in mask_values} <= {0, 255}:
        return False
    if classes.is_optional or min(mask_values) < -COLOR_FLAG:
        return False
    listed_values = {entry.value for entry in classes.entries if not entry.is_ignored}
    is_by_color = all(entry.color for entry in classes.entries) and min(mask_values) >= COLOR_FLAG
    return classes.has_explicit_values or is_by_color or listed_values <= set(mask_values)


def build_label_map(
    classes: ClassList,
    value_sets: ValueSets,
    rare_values: Collection[int],
    *,
    is_shapes: bool,
) -> LabelMap:
    """Map each value in `value_sets`, which has one set for each image, to a class id.

    `rare_values` have few pixels and may be annotation errors. `is_shapes` says that the values
    were painted from named shapes, and not read from masks.
    """
    classes, problems = _discard_display_colors(classes, value_sets, rare_values)
    canonical = canonicalize_values(classes, value_sets, rare_values)
    rule_values = get_rule_values(classes, is_shapes=is_shapes)
    rule_values = {canonical.get(value, value): name for value, name in rule_values.items()}
    common_values = {canonical[value] for value in canonical if value not in rare_values}
    free_values = sorted(common_values - rule_values.keys() - {NODATA})
    rules_name_classes = any(not ClassEntry(name).is_ignored for name in rule_values.values())
    has_names = bool(classes.entries) or rules_name_classes
    if not is_shapes:
        problems += check_encodings(value_sets, canonical, free_values, has_names)
    entries = list(classes.entries)
    if not has_names:
        free_rare_values = {canonical[value] for value in rare_values} - rule_values.keys()
        entries = _make_unnamed_entries(free_values, free_rare_values)
    elif entries and not is_shapes and (fitted := _fit_entries(classes, free_values, rule_values)):
        entries = fitted
        pairs = ", ".join(f"{e.value} is {e.name!r}" for e in entries if not e.is_ignored)
        problems.append(make_warning(f"The masks' values take the names in rising order: {pairs}."))
    entries = apply_name_rules(entries, classes, is_shapes=is_shapes)
    entries = _apply_value_rules(entries, rule_values)
    by_canonical = _index_entries(entries, set(canonical.values()), classes)
    by_value = {v: by_canonical[key] for v, key in canonical.items() if key in by_canonical}
    return _number_classes(entries, by_value, has_names, problems)


def _number_classes(
    entries: list[ClassEntry],
    by_value: Mapping[int, ClassEntry],
    has_names: bool,
    problems: list[Problem],
) -> LabelMap:
    """Number the classes in the order of their first entries."""
    first_entries: dict[str, ClassEntry] = {}
    for entry in entries:
        if not entry.is_ignored:
            first_entries.setdefault(normalize_class_name(entry.name), entry)
    if len(first_entries) > MAX_CLASSES:
        message = (
            f"There are {len(first_entries):,} classes, and a model has {MAX_CLASSES} at most."
        )
        problems = [*problems, make_error(message)]
    kept = list(first_entries.values())[:MAX_CLASSES]
    ids = {normalize_class_name(entry.name): index for index, entry in enumerate(kept)}
    default_colors = make_distinct_colors(len(kept))
    return LabelMap(
        tuple(unicodedata.normalize("NFC", entry.name) for entry in kept),
        tuple(entry.color or color for entry, color in zip(kept, default_colors, strict=True)),
        {v: ids.get(normalize_class_name(entry.name), IGNORE) for v, entry in by_value.items()},
        {value: entry.original_name for value, entry in by_value.items() if entry.original_name},
        has_names,
        problems,
    )


def _discard_display_colors(
    classes: ClassList, value_sets: ValueSets, rare_values: Collection[int]
) -> tuple[ClassList, list[Problem]]:
    """Drop an optional list whose colors the masks do not use.

    Its class count still holds. If that leaves out exactly black, and most masks have no black,
    then black is what the tool left unpainted, and it is ignored.
    """
    colors = set().union(*value_sets) - {*rare_values, BLACK, TRANSPARENT}
    listed_colors = {value for entry in classes.entries for value in entry.values}
    if not classes.is_optional or colors <= listed_colors:
        return classes, []
    message = f"{classes.origin}: its colors are not those of the masks, so its names are not used."
    message += " Name the values in classes.txt, as in `road = #804080`."
    rules = list(classes.rules)
    black_count = sum(BLACK in values for values in value_sets)
    is_unpainted = len(colors) == len(classes.entries) - 1 and 0 < 2 * black_count < len(value_sets)
    if is_unpainted and BLACK not in get_rule_values(classes, is_shapes=False):
        message += f" It lists {len(colors)} classes, so the extra color, #000000, is ignored."
        rules.append(ClassRule(IGNORED, (format_value(BLACK),), str(classes.origin)))
    return ClassList(rules=rules), [make_warning(message)]


def _make_unnamed_entries(values: list[int], rare_values: Collection[int]) -> list[ClassEntry]:
    """Make each value a class. A rare value is one only if it continues a sequence of ids."""
    if values == [0, 255]:
        return [ClassEntry(BACKGROUND, 0), ClassEntry("foreground", 255)]
    is_gray_scale = len(values) > 2 and values[0] == 0 and _is_evenly_spaced(values)
    kept = {value for value in values if value >= 0 and (value != 255 or is_gray_scale)}
    for value in sorted(rare_values):
        if 0 <= value < 255 and kept.issuperset(range(1, value)) and max(kept | {0}) < 255:
            kept.add(value)
    entries = [_make_entry(f"class_{format_value(v).lstrip('#')}", v) for v in sorted(kept)]
    if TRANSPARENT in values:
        entries.insert(0, ClassEntry(BACKGROUND, TRANSPARENT))
    return entries + [ClassEntry(IGNORED, value) for value in values if -COLOR_FLAG < value < 0]


def _make_entry(name: str, value: int) -> ClassEntry:
    is_color = value >= COLOR_FLAG
    return ClassEntry(name, color=unpack_color(value)) if is_color else ClassEntry(name, value)


def _fit_entries(
    classes: ClassList, values: list[int], rule_values: Collection[int]
) -> list[ClassEntry]:
    """Return the entries with the masks' `values` instead of their own, if only those can fit.

    That is so for 0 and 255 under one or two names, and for evenly spaced values such as 0, 10, 20
    under as many bare names. Otherwise the result is empty.
    """
    entries = [entry for entry in classes.entries if not entry.is_ignored]
    void_entries = [entry for entry in classes.entries if entry.is_ignored]
    listed_values = {entry.value for entry in classes.entries}
    values = [value for value in values if value not in {entry.value for entry in void_entries}]
    if listed_values.issuperset(values) or max(values) >= COLOR_FLAG:
        return []
    if len(entries) == 1 and values in ([0, 1], [0, 255]):
        entries = [ClassEntry(BACKGROUND), *entries]
    elif values != [0, 255] or classes.is_assumed:
        if not len(values) == len(entries) > 2:
            values = [value for value in values if value != 255]
        is_fixed = classes.has_explicit_values or listed_values.issuperset(values)
        if is_fixed or not _is_evenly_spaced(values):
            return []
    elif 1 in rule_values:
        return []
    if len(values) != len(entries):
        return []
    entries.sort(key=lambda entry: -1 if entry.value is None else entry.value)
    fitted = [replace(entry, value=value) for entry, value in zip(entries, values, strict=True)]
    return fitted + void_entries


def _is_evenly_spaced(values: Sequence[int]) -> bool:
    """Large steps may differ by 1 through rounding, as in 0, 127, 255."""
    steps = np.diff(values)
    return len(values) > 1 and bool(np.ptp(steps) <= (1 if steps.min() > 8 else 0))


def _apply_value_rules(
    entries: list[ClassEntry], rule_values: Mapping[int, str]
) -> list[ClassEntry]:
    """Rename the entries whose values the rules mention, and add one for each other such value."""
    remaining = dict(rule_values)
    renamed = []
    for entry in entries:
        names = [remaining.pop(value) for value in entry.values if value in remaining]
        renamed.append(entry.rename(names[0] if names else None))
    new_values = sorted(remaining, key=lambda value: min(value, COLOR_FLAG))
    return renamed + [_make_entry(remaining[value], value) for value in new_values]


def _index_entries(
    entries: list[ClassEntry], values: set[int], classes: ClassList
) -> dict[int, ClassEntry]:
    """Return the entry of each of `values` that has one. 255 and nodata are ignored by default."""
    by_value: dict[int, ClassEntry] = {}
    for entry in entries:
        for value in values.intersection(entry.values):
            first = by_value.setdefault(value, entry)
            if normalize_class_name(first.name) != normalize_class_name(entry.name):
                raise DataError(
                    f"{classes.origin}: {first.name!r} and {entry.name!r} both have the value "
                    f"{format_value(value)}."
                )
    return {255: ClassEntry(IGNORED), NODATA: ClassEntry(IGNORED), **by_value}
