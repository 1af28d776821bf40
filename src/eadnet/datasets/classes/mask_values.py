"""Deciding, once for a whole data set, which values in its masks are the same value.

Editors and optimizers store one drawing in many ways, file by file: as gray or RGB, in 1, 8 or 16
bits, with a renumbered palette, or on a transparent background.
"""

from collections.abc import Collection, Iterator

from eadnet.datasets.classes.class_list import (
    BACKGROUND,
    ClassList,
    get_class_key,
    get_rule_values,
)
from eadnet.datasets.problems import Problem, make_error, make_warning
from eadnet.datasets.values import (
    BLACK,
    COLOR_FLAG,
    NODATA,
    SET_BIT,
    TRANSPARENT,
    Palette,
    convert_gray_to_id,
    pack_color,
)

ValueSets = Collection[frozenset[int]]
"""The values of each mask."""

_WHITE_16_BIT = 65535


def should_use_palette_indices(
    palettes: Collection[Palette],
    used_indices: Collection[int],
    other_values: Collection[int],
    classes: ClassList,
) -> bool:
    """Return whether palette masks stand for their indices, and not for their colors.

    They do if they share one palette that is not just gray levels, unless other masks
    (`other_values`) or the class list refer to the classes by those colors.
    """
    palette = max(palettes, key=len)
    if any(palette[: len(other)] != other for other in palettes):
        return False
    if len(set(palette)) == 1:
        return True
    if all(convert_gray_to_id(value) < COLOR_FLAG for value in palette):
        return False
    other_ids = {convert_gray_to_id(value) for value in other_values} - {0, 255}
    if any(
        v >= COLOR_FLAG or (0 < v < 255 and pack_color((v, v, v)) in palette) for v in other_ids
    ):
        return False
    used_colors = {palette[index] for index in used_indices if 0 <= index < len(palette)}
    if used_colors & get_rule_values(classes, is_shapes=False).keys():
        return False
    is_by_color = classes.is_assumed or not classes.has_explicit_values
    is_listed = used_colors <= _get_listed_values(classes) | {TRANSPARENT}
    return not (
        is_by_color and is_listed and len(used_colors) == len(used_indices) and not other_ids
    )


def canonicalize_values(
    classes: ClassList, value_sets: ValueSets, rare_values: Collection[int]
) -> dict[int, int]:
    """Map each value in the masks to the one value that all its spellings share."""
    values = set().union(*value_sets)
    resolved = {value: value for value in values}
    resolved |= _resolve_bit_depths(values, classes)
    if TRANSPARENT in values:
        resolved |= _resolve_transparency(value_sets, values - set(rare_values), classes)
    common_values = {resolved[value] for value in values if value not in rare_values}
    unified = _unify_grays(set(resolved.values()), common_values - {NODATA}, classes)
    return {value: unified[resolved[value]] for value in sorted(values)}


def _get_listed_values(classes: ClassList) -> set[int]:
    return {value for entry in classes.entries for value in entry.values}


def _resolve_bit_depths(values: set[int], classes: ClassList) -> dict[int, int]:
    """A set bit is 1 if other masks have that id, and otherwise white. 16-bit white is 255."""
    resolved = {SET_BIT: 1 if 1 in map(convert_gray_to_id, values) else 255}
    if _WHITE_16_BIT not in _get_listed_values(classes):
        resolved[_WHITE_16_BIT] = 255
    return {value: target for value, target in resolved.items() if value in values}


def _resolve_transparency(
    value_sets: ValueSets, common_values: set[int], classes: ClassList
) -> dict[int, int]:
    """Transparent pixels are the background, which is black unless black is drawn on them."""
    if TRANSPARENT in get_rule_values(classes, is_shapes=False):
        return {}
    backgrounds = [e for e in classes.entries if get_class_key(e.name) == BACKGROUND and e.color]
    background = backgrounds[0].values[-1] if backgrounds else BLACK
    blacks = {0, BLACK} & common_values
    is_black_drawn = any(TRANSPARENT in values and blacks & values for values in value_sets)
    if not is_black_drawn or background != BLACK:
        return {TRANSPARENT: background}
    if common_values <= {0, BLACK, TRANSPARENT}:  # Only the alpha channel was drawn.
        return {TRANSPARENT: 0} | dict.fromkeys(blacks, 255)
    return {}


def _unify_grays(values: set[int], common_values: set[int], classes: ClassList) -> dict[int, int]:
    """Gray RGB is an id in a set of ids, and an id is a gray level in a set of colors."""
    listed_values = _get_listed_values(classes)
    common_ids = set(map(convert_gray_to_id, common_values))
    grays = {convert_gray_to_id(v): v for v in listed_values if v >= COLOR_FLAG}
    if all(value < COLOR_FLAG for value in common_ids):
        fits_ids = classes.has_explicit_values and common_ids <= listed_values
        is_listed_gray = len(common_ids) > 1 and common_ids <= grays.keys() and not fits_ids
        ids = {value: convert_gray_to_id(value) for value in values}
        return {v: grays.get(i, i) for v, i in ids.items()} if is_listed_gray else ids
    gray_colors = [v for v in values if v >= COLOR_FLAG]
    if not classes.entries:
        gray_colors += [BLACK, pack_color((255, 255, 255))]
    grays |= {convert_gray_to_id(value): value for value in gray_colors}
    listed_ids = listed_values if classes.has_explicit_values else set()
    return {value: value if value in listed_ids else grays.get(value, value) for value in values}


def check_encodings(
    value_sets: ValueSets, canonical: dict[int, int], free_values: Collection[int], has_names: bool
) -> Iterator[Problem]:
    """Yield the mixtures of encodings that cannot be resolved from the files.

    `free_values` are the common canonical values that no rule mentions.
    """
    canonical_sets = {frozenset(map(canonical.__getitem__, values)) for values in value_sets}
    if set(free_values) - {0} == {1, 255} and not any({1, 255} <= s for s in canonical_sets):
        yield make_warning(
            "No mask holds both 1 and 255, so they may be one class that was saved in two ways. "
            "255 is ignored. To merge them, write `background = 0` and `foreground = 1, 255` in "
            "classes.txt."
        )
    elif canonical.get(SET_BIT) == 1 and set(free_values) - {0, 1}:
        yield make_warning("Some masks have 1 bit, and their set pixels are read as value 1.")
    ids = [value for value in free_values if 0 <= value < COLOR_FLAG]
    if not has_names and ids and max(free_values) >= COLOR_FLAG:
        yield make_error(
            f"Some masks hold colors, and others hold ids such as {ids[0]}. Say which belong "
            f"together in classes.txt, as in `name = {ids[0]}, #ff0000`."
        )
