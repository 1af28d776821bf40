"""Stores benchmark results as data, and writes the tables of the manual from them.

    python benchmarks/tables.py

A benchmark's `--json FILE` option writes one result. A page shows benchmarks/results/NAME.json
between the lines `<!-- results: NAME -->` and `<!-- end -->`.
"""

import argparse
import json
import platform
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import eadnet
from eadnet.cli.output import print_table
from eadnet.native.threads import get_cpu_count

RESULTS_DIRECTORY = Path(__file__).with_name("results")
DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
_TABLE_PATTERN = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)

Row = Sequence[object]


def add_result_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, help="also write the result to this file")
    default = f"{get_cpu_count()} {platform.machine()} cores"
    parser.add_argument("--hardware", default=default, help="a description of this machine")


def report_result(args: argparse.Namespace, header: Row, rows: Sequence[Row]) -> None:
    """Print a table, and write it to `args.json` with its command, hardware and version."""
    print_table([header, *rows])
    if args.json:
        arguments = sys.argv[1:]
        for option in {"--json", "--hardware"} & set(arguments):
            index = arguments.index(option)
            del arguments[index : index + 2]
        command = shlex.join(["python", f"benchmarks/{Path(sys.argv[0]).name}", *arguments])
        write_result(args.json, command, args.hardware, eadnet.__version__, [header, *rows])


def write_result(path: Path, command: str, hardware: str, version: str, rows: list[Row]) -> None:
    """Write one result, with each row on its own line. The first row is the header."""
    fields = json.dumps({"command": command, "hardware": hardware, "version": version}, indent=1)
    lines = ",\n".join(f"  {json.dumps(list(row))}" for row in rows)
    path.write_text(f'{fields[:-2]},\n "rows": [\n{lines}\n ]\n}}\n', "utf-8")


def format_table(name: str) -> str:
    """Return the result `name` as a Markdown table, with its method as a caption."""
    result = json.loads((RESULTS_DIRECTORY / f"{name}.json").read_text("utf-8"))
    header, *rows = result["rows"]
    columns = zip(*rows, strict=True)
    alignments = ["---" if all(isinstance(cell, str) for cell in c) else "--:" for c in columns]
    lines = [
        "| " + " | ".join("" if cell is None else str(cell) for cell in row) + " |"
        for row in (header, alignments, *rows)
    ]
    caption = f"Measured with eadnet {result['version']} on {result['hardware']}"
    return "\n".join(lines) + f"\n\n{caption}, by `{result['command']}`.\n"


def fill_tables(page: str) -> str:
    return _TABLE_PATTERN.sub(lambda match: match[1] + format_table(match[2]) + match[3], page)


if __name__ == "__main__":
    for page_path in DOCS_DIRECTORY.glob("*.md"):
        page_path.write_text(fill_tables(page_path.read_text("utf-8")), "utf-8")
