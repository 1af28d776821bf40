"""The options and the check of the commands that read a labeled data set."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from eadnet.cli.output import escape_control_characters, print_diagnostic, progress_bar

if TYPE_CHECKING:
    from eadnet.datasets import DataOptions, Dataset

_PANEL = "Reading the data"
_MAX_PROBLEM_COUNT = 20

DataArgument = Annotated[
    Path,
    typer.Argument(metavar="DATA", help="A directory or zip file of labelled images, as exported."),
]
LayoutOption = Annotated[
    str | None,
    typer.Option(
        help="masks, cityscapes, coco, cvat, label-studio, labelme, supervisely or ultralytics.",
        show_default="detected",
        rich_help_panel=_PANEL,
    ),
]
ClassesOption = Annotated[
    Path | None,
    typer.Option(
        help="A file that names, merges and ignores classes.",
        show_default="DATA/classes.txt",
        rich_help_panel=_PANEL,
    ),
]
ImagesOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The name of the images' directories.", rich_help_panel=_PANEL
    ),
]
MasksOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The name of the masks' directories, or how label files' names start.",
        rich_help_panel=_PANEL,
    ),
]


def open_checked(
    root: Path,
    options: "DataOptions",
    *,
    splits: Sequence[str] | None = None,
    threads: int | None = None,
) -> "Dataset":
    """Check the data, print a summary and the problems to stderr, and raise on errors."""
    from eadnet.datasets import check_dataset

    with progress_bar("Checking") as progress:
        check = check_dataset(root, options, splits=splits, threads=threads, progress=progress)
    print(escape_control_characters(describe_dataset(check.dataset)), file=sys.stderr)
    for problems in (check.warnings, check.errors[1:]):
        for problem in problems[:_MAX_PROBLEM_COUNT]:
            print_diagnostic(problem, problem.severity)
    if len(check.warnings) > _MAX_PROBLEM_COUNT:
        print_diagnostic(f"`eadnet data` lists all {len(check.warnings):,} warnings.", "warning")
    return check.get_valid_dataset()


def describe_dataset(dataset: "Dataset") -> str:
    """Return a one-line summary of the format, splits and classes."""
    splits = ", ".join(f"{name} {len(samples):,}" for name, samples in dataset.splits.items())
    classes = f"{len(dataset.classes)} classes ({', '.join(dataset.classes)})"
    return f"{dataset.root}: {dataset.layout}; {splits} images; {classes}"
