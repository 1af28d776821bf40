"""Finding and reading the files that name classes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from eadnet.datasets.classes.class_list import (
    BACKGROUND,
    ClassEntry,
    ClassList,
    ClassRule,
    parse_class_name,
    parse_color,
    remove_quotes,
)
from eadnet.datasets.classes.tables import Lines, parse_table
from eadnet.datasets.dataset import DataOptions, normalize_class_name
from eadnet.datasets.files import FileTree, read_json, read_text, wrap_parse_errors
from eadnet.datasets.values import COLOR_FLAG, convert_gray_to_id, pack_color
from eadnet.errors import DataError

USER_FILE_NAME = "classes.txt"
SUPERVISELY_FILE_NAME = "obj_class_to_machine_color.json"
TOOL_FILE_NAMES = (
    *("_classes.csv", "labelmap.txt", "class_dict.csv", "label_colors.txt", "label_colours.txt"),
    *("classes.csv", "class_names.txt", "labels.txt", USER_FILE_NAME, "dataset_meta.json"),
    *(SUPERVISELY_FILE_NAME, "id2label.json", "meta.json", "classes.json"),
)
"""The names that labeling tools give their class lists, in order of precedence."""

_MAX_FILE_BYTES = 1 << 20
_MAX_LINE_LENGTH = 500


def read_user_classes(tree: FileTree, options: DataOptions) -> ClassList:
    """Read `options.classes`, or else classes.txt in the root of `tree` if it exists."""
    paths = (tree.root / name for name in tree.directories[()] if name.lower() == USER_FILE_NAME)
    path = options.classes or next(paths, None)
    return read_class_file(Path(path), with_rules=True) if path else ClassList()


def read_tool_classes(tree: FileTree, file_names: Sequence[str] = TOOL_FILE_NAMES) -> ClassList:
    """Read the first of `file_names` that exists anywhere in `tree`. All its copies must agree."""
    files = [
        file for file in tree.find_files({".txt", ".csv", ".json"}) if file[1].lower() in file_names
    ]
    for file_name in file_names:
        class_lists = [
            _read_tool_file(Path(tree.get_path(directory, name)))
            for directory, name in files
            if name.lower() == file_name and (directory or file_name != USER_FILE_NAME)
        ]
        if class_lists := [classes for classes in class_lists if classes.entries]:
            paths = [str(classes.origin) for classes in class_lists]
            return replace(_select_superset(class_lists), files=paths)
    return ClassList()


def _read_tool_file(path: Path) -> ClassList:
    if path.suffix.lower() != ".json":
        return read_class_file(path)
    content = read_json(str(path))
    with wrap_parse_errors(str(path), "class list"):
        if path.name.lower() == SUPERVISELY_FILE_NAME:
            return ClassList(_parse_machine_colors(content), path)
        if path.name.lower() == "dataset_meta.json":
            names = content.get("label_map") or content["labels"]
            return ClassList(_parse_label_map(names, content.get("segmentation_colors", ())), path)
        if path.name.lower() == "id2label.json":
            return ClassList(_parse_label_map(content, ()), path)
        entries = _parse_supervisely_classes(content)
        return ClassList(entries, path, has_explicit_values=False, is_optional=True)


def _parse_label_map(names: Any, colors: Sequence[Any]) -> list[ClassEntry]:
    """`names` is a list, or an object by id. `colors` is in the same order, or empty."""
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    entries = [
        ClassEntry(parse_class_name(name), int(value), parse_color(str(color)))
        for (value, name), color in zip(pairs, colors or [None] * len(names), strict=True)
    ]
    return sorted(entries, key=lambda entry: entry.value or 0)


def _parse_machine_colors(content: Any) -> list[ClassEntry]:
    """Supervisely's masks have 0 for the background, and gray levels or colors for the classes."""
    entries = [ClassEntry(BACKGROUND, 0, (0, 0, 0))]
    for name, stored in content.items():
        color = parse_color(str(stored))
        value = convert_gray_to_id(pack_color(color)) if color else int(stored)
        is_id = value < COLOR_FLAG
        entries.append(
            ClassEntry(parse_class_name(name), value if is_id else None, None if is_id else color)
        )
    return entries


def _parse_supervisely_classes(content: Any) -> list[ClassEntry]:
    """Return the titles and display colors. Other tools use these file names too."""
    items = content.get("classes") if isinstance(content, dict) else None
    if not isinstance(items, list) or not all(isinstance(i, dict) and "title" in i for i in items):
        return []
    entries = [
        ClassEntry(parse_class_name(i["title"]), None, parse_color(i["color"])) for i in items
    ]
    return [ClassEntry(BACKGROUND, None, (0, 0, 0)), *entries]


def _select_superset(class_lists: list[ClassList]) -> ClassList:
    def get_key(entry: ClassEntry) -> object:
        return entry.value, entry.color, normalize_class_name(entry.name)

    longest = max(class_lists, key=lambda classes: len(classes.entries))
    keys = set(map(get_key, longest.entries))
    for classes in class_lists:
        for entry in classes.entries:
            if get_key(entry) not in keys:
                raise DataError(
                    f"{classes.origin} gives value {entry.value} to {entry.name!r}, but "
                    f"{longest.origin} does not. Export all splits with one class list."
                )
    return longest


def read_class_file(path: Path, *, with_rules: bool = False) -> ClassList:
    """Read names or a table, and with `with_rules` also lines such as `name = source, source`."""
    lines = _read_lines(path)
    if not lines:
        raise DataError(f"{path}: it lists no classes.")
    rules = _parse_rules(lines, path) if with_rules else {}
    rows = {number: text for number, text in lines.items() if number not in rules}
    classes = parse_table(rows, str(path)) if rows else ClassList(origin=path)
    return replace(classes, rules=tuple(rules.values()), files=[str(path)])


def _read_lines(path: Path) -> Lines:
    """Return the stripped lines of `path` that are neither blank nor comments."""
    if path.suffix.lower() in (".yaml", ".yml", ".json", ".xlsx", ".xls", ".ods"):
        raise DataError(f"{path}: a class list must be plain text or CSV, with one class a line.")
    if path.is_file() and path.stat().st_size > _MAX_FILE_BYTES:
        raise DataError(f"{path}: a class list may have at most {_MAX_FILE_BYTES:,} bytes.")
    lines = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        text = _strip_line(line)
        if len(text) > _MAX_LINE_LENGTH:
            raise DataError(f"{path}, line {number}: longer than {_MAX_LINE_LENGTH} characters.")
        is_comment = re.match(r'"?#+(\s|$)|sep=.?$', text)
        if not is_comment and re.match(r"#(?![0-9a-fA-F]{6}\b)", text):
            raise DataError(
                f"{path}, line {number}: {text!r} may be a comment or a class. "
                "Put a space after a comment's #, or quotes around a name."
            )
        if text.strip('",; \t') and not is_comment:
            lines[number] = text
    return lines


def _strip_line(line: str) -> str:
    """Remove invisible characters, and the empty cells that spreadsheets append."""
    line = line.replace("\xa0", " ").strip().strip("\ufeff\u200b\x1a")
    ends_with_html_entity = re.search(r"&#?\w{1,8};$", line)
    return line if ends_with_html_entity else line.rstrip(",; \t")


def _parse_rules(lines: Lines, path: Path) -> dict[int, ClassRule]:
    """A name may contain `=`, so a rule needs spaces around it unless every line is a rule."""
    equals = r"\s*=\s*" if all("=" in text[1:] for text in lines.values()) else r"\s+=\s+"
    rules = {}
    for number, text in lines.items():
        match = re.fullmatch(rf'("[^"]+"|[^"=]+?){equals}(.+)', text)
        match = match or re.fullmatch(r"(ignore)\s*=\s*(.+)", text, re.IGNORECASE)
        location = f"{path}, line {number}"
        if match and match[1].isdecimal() and match[2].isdecimal():
            raise DataError(f"{location}: either number could be the name. Put the name in quotes.")
        if match and not match[1].isdecimal():  # `0 = road` is a row of a table.
            sources = map(str.strip, re.findall(r'\s*("[^"]*"|[^,;]+)', match[2]))
            rules[number] = ClassRule(remove_quotes(match[1]), tuple(sources), location)
    return rules
