"""Parsing the rows of a class list: bare names, or names with values and colors."""

import csv
import re
from collections.abc import Sequence

from eadnet.datasets.classes.class_list import ClassEntry, ClassList, parse_color, remove_quotes
from eadnet.errors import DataError

Lines = dict[int, str]
"""Text by line number."""
Rows = dict[int, list[str]]
"""Cells by line number."""
Records = dict[int, dict[str, str]]
"""Cells by line number and column. The columns are the keys of `_HEADING_PATTERNS`."""

_HEADING_PATTERNS = {
    "name": "(class|label|category)?(name|title)s?|class(es)?|labels?|category|categories",
    "value": "(pixel|class|label|mask|gr[ae]y|category)?(value|id|index|idx)s?|pixel",
    "red": "r|red",
    "green": "g|green",
    "blue": "b|blue",
    "color": "(rgb|hex)?colou?r(rgb|hex)?|rgb|hex",
}
_INTEGER_PATTERN = r"(-?[0-9]{1,9})(?:[.,]0+)?"
_RGB = r"[0-9]+[ ,;]+[0-9]+[ ,;]+[0-9]+"
_CVAT_ROW_PATTERN = rf"(?P<name>.+):\s*(?P<color>{_RGB})?\s*:[^:]*:[^:]*"
_ROW_PATTERNS = (
    r"(?P<color>[0-9]+\s+[0-9]+\s+[0-9]+)\s+(?P<name>.+)",
    rf"(?P<name>.+?)(?:\s*:\s*(?={_RGB})|\s+(?=[0-9]+ +[0-9]+ ))(?P<color>{_RGB}):?",
    r"(?P<value>-?[0-9]+)\s*[:=]\s*(?P<name>.*[^0-9].*)",
    r"(?P<name>.*[^0-9].*?)\s*:\s*(?P<value>-?[0-9]+)",
)
_SPACED_ROW_PATTERN = r"(?P<value>[0-9]+) +(?P<name>.+)"


def parse_table(lines: Lines, file: str) -> ClassList:
    """Return the classes on `lines`, which are stripped and neither blank nor comments."""
    records = (
        _parse_by_pattern(lines, [_CVAT_ROW_PATTERN], file)
        or _parse_delimited(lines, file)
        or _parse_by_pattern(lines, _ROW_PATTERNS, file)
        or _parse_spaced(lines)
        or _parse_names(lines, file)
    )
    first_name = next(iter(records.values()))["name"]
    first_index = -1 if first_name == "__ignore__" else 0  # LabelMe numbers its list from -1.
    entries = [
        _make_entry(record, index, f"{file}, line {number}")
        for index, (number, record) in enumerate(records.items(), first_index)
    ]
    has_values = all("value" in record for record in records.values())
    return ClassList(entries, file, has_explicit_values=has_values)


def _parse_by_pattern(lines: Lines, patterns: Sequence[str], file: str) -> Records:
    """Use the first pattern that matches most lines. Every other line must be a header."""
    for pattern in patterns:
        records = _match_lines(lines, pattern)
        if 2 * len(records) > len(lines):
            for number, text in lines.items():
                if number not in records and not _is_header(text):
                    raise _make_missing_columns_error(file, number, text)
            return records
    return {}


def _parse_spaced(lines: Lines) -> Records:
    """`0 road` is a value and a name, but `1 euro` and `2 euro` are two names."""
    body = {number: text for number, text in lines.items() if not _is_header(text)}
    records = _match_lines(body, _SPACED_ROW_PATTERN)
    names = {record["name"] for record in records.values()}
    return records if len(names) == len(body) else {}


def _match_lines(lines: Lines, pattern: str) -> Records:
    return {
        number: {column: remove_quotes(cell) for column, cell in match.groupdict("").items()}
        for number, text in lines.items()
        if (match := re.fullmatch(pattern, text))
    }


def _parse_delimited(lines: Lines, file: str) -> Records:
    for delimiter in "\t;,|":
        rows = {number: _split_cells(text, delimiter) for number, text in lines.items()}
        header_number = next((number for number in rows if _has_headings(rows[number])), None)
        if header_number is not None:
            header = rows[header_number]
            body = {n: cells for n, cells in rows.items() if n > header_number and cells != header}
            if any(len(cells) > 1 for cells in body.values()):
                return _make_records(body, _read_columns(header, body), delimiter, file)
        elif 2 * sum(map(_is_table_row, rows.values())) > len(rows):
            body = {n: cells for n, cells in rows.items() if not _is_header(lines[n])}
            return _make_records(body, _infer_columns(body, file), delimiter, file)
    return {}


def _split_cells(text: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells if delimiter != "\t" or cell.strip()]


def _parse_heading(cell: str) -> str:
    """Return the column that `cell` is a heading for, or an empty string."""
    word = re.sub(r"[\W_]", "", cell.lower())
    columns = (key for key, pattern in _HEADING_PATTERNS.items() if re.fullmatch(pattern, word))
    return next(columns, "")


def _has_headings(cells: list[str]) -> bool:
    return sum(bool(_parse_heading(cell)) for cell in cells) > 1


def _is_header(text: str) -> bool:
    return _has_headings(re.split(r"[\s,;:]+", text)) and not re.search("[0-9]", text)


def _is_table_row(cells: list[str]) -> bool:
    return len(cells) > 1 and any(_classify_cell(cell) != "name" for cell in cells)


def _classify_cell(cell: str) -> str:
    if re.fullmatch(_INTEGER_PATTERN, cell):
        return "value"
    return "color" if parse_color(cell) else "name"


def _classify_columns(rows: Rows) -> list[str]:
    """Return each column's most frequent cell type. One column is always taken as the names."""
    width = min(len(cells) for cells in rows.values() if len(cells) > 1)
    full_rows = [cells for cells in rows.values() if len(cells) >= width]
    cell_types = [[_classify_cell(cells[index]) for cells in full_rows] for index in range(width)]
    columns = [max(("value", "color", "name"), key=types.count) for types in cell_types]
    if "name" not in columns:
        indices_with_names = [index for index, types in enumerate(cell_types) if "name" in types]
        columns[max(indices_with_names, default=-1)] = "name"
    return columns


def _read_columns(header: list[str], rows: Rows) -> list[str]:
    columns = [_parse_heading(cell) for cell in header]
    if columns.count("name") > 1 and "value" not in columns:  # As in `label,name` over `0,road`.
        pairs = zip(columns, _classify_columns(rows), strict=False)
        return [inferred if column == "name" else column for column, inferred in pairs]
    return columns


def _infer_columns(rows: Rows, file: str) -> list[str]:
    columns = _classify_columns(rows)
    numeric_indices = [index for index, column in enumerate(columns) if column == "value"]
    if len(numeric_indices) not in (0, 1, 3, 4) or columns.count("name") > 1:
        raise DataError(f"{file}: its columns are ambiguous. Add the header value, name, r, g, b.")
    if len(numeric_indices) > 1:
        for index, channel in zip(numeric_indices[-3:], ("red", "green", "blue"), strict=True):
            columns[index] = channel
    return columns


def _make_records(rows: Rows, columns: list[str], delimiter: str, file: str) -> Records:
    for key in _HEADING_PATTERNS:
        if columns.count(key) > 1 or (key == "name" and key not in columns):
            raise DataError(f"{file}: it needs one column of {key}s, not {columns.count(key)}.")
    records = {}
    for number, cells in rows.items():
        record = dict(zip(columns, cells, strict=False))
        if len(cells) > len(columns) and columns[-1] in ("name", "color"):
            record[columns[-1]] = f"{delimiter} ".join(cells[len(columns) - 1 :])
        if not record.keys() >= set(columns) - {"", "color"}:
            raise _make_missing_columns_error(file, number, delimiter.join(cells))
        records[number] = record
    return records


def _parse_names(lines: Lines, file: str) -> Records:
    first_number, first_line = next(iter(lines.items()))
    if len(lines) == 1:
        if _is_header(first_line):
            raise DataError(f"{file}: it has headings, but lists no classes.")
        names = _split_cells(first_line, ";" if ";" in first_line else ",")
        return {number: {"name": name} for number, name in enumerate(names, first_number)}
    is_heading = _parse_heading(first_line) == "name"
    if is_heading and file.lower().endswith(".csv"):
        lines = {number: text for number, text in lines.items() if number != first_number}
    elif is_heading or first_line.endswith(":") or _is_header(first_line):
        raise DataError(
            f"{file}, line {first_number}: {first_line!r} may be a heading or the first class. "
            "Delete it, or put each class's value before its name, as in `0, road`."
        )
    return {number: {"name": remove_quotes(text)} for number, text in lines.items()}


def _make_entry(record: dict[str, str], index: int, location: str) -> ClassEntry:
    value = re.fullmatch(_INTEGER_PATTERN, record.get("value", str(index)))
    channels = " ".join(record[key] for key in ("red", "green", "blue") if key in record)
    color_text = re.sub(r"\.0+\b", "", channels) or record.get("color", "")
    if not value:
        raise DataError(f"{location}: the value {record['value']!r} is not an integer.")
    if color_text and not parse_color(color_text):
        raise DataError(f"{location}: {color_text!r} is not a color such as 128,64,128 or #804080.")
    if not record["name"]:
        raise DataError(f"{location}: the class has no name.")
    return ClassEntry(record["name"], int(value[1]), parse_color(color_text))


def _make_missing_columns_error(file: str, number: int, text: str) -> DataError:
    return DataError(f"{file}, line {number}: {text!r} lacks the columns that the others have.")
