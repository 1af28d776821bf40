"""`eadnet data`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eadnet.cli.data_options import (
    ClassesOption,
    DataArgument,
    ImagesOption,
    LayoutOption,
    MasksOption,
)
from eadnet.cli.options import JsonOption, ThreadsOption
from eadnet.cli.output import (
    escape_control_characters,
    print_diagnostic,
    print_json,
    print_table,
    progress_bar,
)
from eadnet.files import check_unused

if TYPE_CHECKING:
    from eadnet.datasets import Check, Problem, Statistics
    from eadnet.datasets.inventory import DirectoryUsage
    from eadnet.datasets.pipeline import ValueRow
    from eadnet.model.bands import Bands

_MAX_UNKNOWN_ROW_COUNT = 10
_MAX_DIRECTORY_ROW_COUNT = 30


def command(
    data: DataArgument,
    sheet: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.jpg", help="Write a contact sheet of images under their labels."
        ),
    ] = None,
    write_labels: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write one PNG of class ids for each image.")
    ] = None,
    layout: LayoutOption = None,
    classes: ClassesOption = None,
    images: ImagesOption = None,
    masks: MasksOption = None,
    threads: ThreadsOption = None,
    json: JsonOption = False,
) -> None:
    """Report what a directory of labelled images holds, and what is wrong with it."""
    from eadnet.datasets import DataOptions, check_dataset
    from eadnet.datasets.visualization import SHEET_SUFFIXES, write_contact_sheet
    from eadnet.datasets.writing import write_dataset_labels

    if sheet:
        check_unused(sheet, SHEET_SUFFIXES)
    if write_labels:
        check_unused(write_labels)
    options = DataOptions(layout, classes, images, masks)
    with progress_bar("Checking") as progress:
        check = check_dataset(data, options, threads=threads, progress=progress)
    if write_labels and not check.errors:
        with progress_bar("Writing") as progress:
            write_dataset_labels(check.dataset, write_labels, threads, progress)
    if sheet:
        write_contact_sheet(check.dataset, sheet)
    if json:
        print_json(_encode_check(check))
    else:
        _print_splits(check)
        _print_directories(check)
        _print_values(check)
        _print_problems(check)
    if check.errors:
        note = " No labels were written." if write_labels else ""
        print_diagnostic(f"{data} cannot be used until its errors are fixed.{note}")
        raise typer.Exit(1)


def _encode_check(check: "Check") -> dict[str, Any]:
    dataset, bands = check.dataset, _get_training_bands(check)
    return {
        "layout": dataset.layout,
        "classes": dataset.classes,
        "colours": dataset.colours,
        "splits": {name: len(samples) for name, samples in dataset.splits.items()},
        "class_pixels": {name: part.class_pixels for name, part in dataset.counted.items()},
        "values": [
            {
                "value": row.value,
                "former": row.original_name,
                "class_id": row.class_id,
                "pixels": row.pixels,
                "percent": row.percent,
            }
            for row in check.values
        ],
        "bands": {"dtype": bands.dtype, "ranges": bands.ranges},
        "directories": [_encode_directory(usage) for usage in check.directories],
        "credit": dataset.credit,
        "licence": dataset.license,
        "errors": [_encode_problem(problem) for problem in check.errors],
        "warnings": [_encode_problem(problem) for problem in check.warnings],
    }


def _get_training_bands(check: "Check") -> "Bands":
    return next(iter(check.dataset.counted.values())).bands


def _encode_directory(usage: "DirectoryUsage") -> dict[str, Any]:
    return {
        "path": usage.path,
        "images": usage.image_count,
        "label_files": usage.label_file_count,
        "skipped": [{"reason": reason, "files": names} for reason, names in usage.skipped.items()],
    }


def _encode_problem(problem: "Problem") -> dict[str, Any]:
    return {"severity": problem.severity, "message": problem.message, "files": problem.files}


def _print_splits(check: "Check") -> None:
    dataset = check.dataset
    properties = {"Layout": dataset.layout, "Credit": dataset.credit, "Licence": dataset.license}
    bands = _get_training_bands(check)
    if not bands.is_identity or bands.count != 3:
        ranges = ", ".join(f"{low:.6g} to {high:.6g}" for low, high in bands.ranges)
        properties["Bands"] = f"{bands.count} of {bands.dtype}: {ranges}"
    print_table((name, text) for name, text in properties.items() if text)
    print()
    rows = (
        (name, f"{len(dataset.splits[name]):,}", _format_sizes(statistics))
        for name, statistics in dataset.counted.items()
    )
    print_table(rows, ("Split", "Images", "Sizes"))


def _format_sizes(statistics: "Statistics") -> str:
    counts = Counter(statistics.sizes_hw)
    text = ", ".join(
        f"{width}x{height}" + (f" ({count:,})" if len(counts) > 1 else "")
        for (height, width), count in counts.most_common(3)
    )
    return f"{text} and {len(counts) - 3:,} more" if len(counts) > 3 else text


def _print_directories(check: "Check") -> None:
    usages = check.directories
    if len(usages) > _MAX_DIRECTORY_ROW_COUNT:
        usages = tuple(sorted(usages, key=lambda usage: not usage.skipped))
    rows = (
        (
            usage.path,
            f"{usage.image_count:,}",
            f"{usage.label_file_count:,}",
            _format_skipped(usage),
        )
        for usage in usages[:_MAX_DIRECTORY_ROW_COUNT]
    )
    print()
    print_table(rows, ("Directory", "Images", "Label files", "Skipped"))
    if len(usages) > _MAX_DIRECTORY_ROW_COUNT:
        print(f"and {len(usages) - _MAX_DIRECTORY_ROW_COUNT:,} more, which --json lists")


def _format_skipped(usage: "DirectoryUsage") -> str:
    return ". ".join(
        f"{reason}: {names[0]}" + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
        for reason, names in usage.skipped.items()
    )


def _print_values(check: "Check") -> None:
    names = dict(enumerate(check.dataset.classes))
    known = [row for row in check.values if row.class_id is not None]
    unknown = [row for row in check.values if row.class_id is None]
    unknown.sort(key=lambda row: -row.pixels)
    rows = [_format_value_row(row, names) for row in known + unknown[:_MAX_UNKNOWN_ROW_COUNT]]
    used_ids = {row.class_id for row in known}
    rows += [("-", i, name, "    none") for i, name in names.items() if i not in used_ids]
    print()
    print_table(rows, ("File value", "Id", "Class", "  Pixels"))
    if len(unknown) > _MAX_UNKNOWN_ROW_COUNT:
        print(f"and {len(unknown) - _MAX_UNKNOWN_ROW_COUNT:,} more values of no class")


def _format_value_row(row: "ValueRow", names: dict[int, str]) -> tuple[object, ...]:
    is_renamed = row.original_name not in ("", row.value)
    return (
        f"{row.value} ({row.original_name})" if is_renamed else row.value,
        row.class_id if row.class_id in names else "-",
        "(no class)" if row.class_id is None else names.get(row.class_id, "(ignored)"),
        f"{row.percent:7.3f}%" if row.percent >= 0.001 else " <0.001%",
    )


def _print_problems(check: "Check") -> None:
    print()
    for problem in (*check.warnings, *check.errors):
        print(f"{problem.severity}: {escape_control_characters(problem.message)}")
        for file in problem.files:
            print(f"  {escape_control_characters(file)}")
    print(f"Errors: {len(check.errors):,}. Warnings: {len(check.warnings):,}.")
