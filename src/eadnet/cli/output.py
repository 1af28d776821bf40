"""Printing. Results go to stdout, and progress and diagnostics go to stderr."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

_UNWRAPPED_WIDTH = 1000


def escape_control_characters(text: object) -> str:
    """Return `text` with unprintable characters escaped, so that it cannot control a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def print_diagnostic(problem: object, kind: str = "error") -> None:
    """Print `problem` as one line on stderr, prefixed with `kind`."""
    print(f"{kind}: {escape_control_characters(problem)}", file=sys.stderr)


def print_json(result: object) -> None:
    """Print `result` as one line of strict JSON."""
    print(json.dumps(result, allow_nan=False), flush=True)


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Print `rows` in aligned columns. Cells are plain text, never Rich markup."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    titles = (Column(Text(escape_control_characters(title))) for title in header)
    table = Table(*titles, box=None, pad_edge=False, show_header=bool(header))
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell), overflow="fold") for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED_WIDTH)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def print_markdown_table(rows: Iterable[Sequence[object]], header: Sequence[str]) -> None:
    """Print `rows` as a Markdown table. Cells are plain text, so any markup in them is escaped."""
    for row in (header, ["---"] * len(header), *rows):
        cells = (
            re.sub(r"[][\\|<>*`&~]", r"\\\g<0>", escape_control_characters(cell)) for cell in row
        )
        print(f"| {' | '.join(cells)} |")


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a callback of (done, total) that updates a progress bar, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    is_terminal = sys.stdout.isatty()
    with Progress(*columns, console=console, transient=True, redirect_stdout=is_terminal) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
