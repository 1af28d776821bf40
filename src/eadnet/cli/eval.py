"""`eadnet eval`."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import eadnet
from eadnet.cli.data_options import (
    ClassesOption,
    DataArgument,
    ImagesOption,
    LayoutOption,
    MasksOption,
    open_checked,
)
from eadnet.cli.options import (
    RUNNABLE_MODEL_HELP,
    DeviceOption,
    JsonOption,
    PrecisionOption,
    SizeOption,
    ThreadsOption,
    parse_size,
)
from eadnet.cli.output import (
    escape_control_characters,
    print_diagnostic,
    print_json,
    print_table,
    progress_bar,
)

if TYPE_CHECKING:
    from eadnet.datasets import DataOptions
    from eadnet.evaluation import Comparison, Evaluation
    from eadnet.segmenter import Segmenter


def command(
    data: DataArgument,
    model: Annotated[
        list[str] | None,
        typer.Option(
            help=f"{RUNNABLE_MODEL_HELP} Repeat it to compare models.",
            show_default="camvid",
        ),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(help="train, val, test or all.", show_default="test if labelled, else val"),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html", help="Write a page with curves, confusions and worst images."
        ),
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write the scores by class.")
    ] = None,
    image_csv: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write the scores of each image.")
    ] = None,
    submission: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write predictions for the Cityscapes scorer and server."),
    ] = None,
    size: SizeOption = None,
    precision: PrecisionOption = "auto",
    threads: ThreadsOption = None,
    device: DeviceOption = "cpu",
    layout: LayoutOption = None,
    classes: ClassesOption = None,
    images: ImagesOption = None,
    masks: MasksOption = None,
    json: JsonOption = False,
) -> None:
    """Score one or more models on labelled images."""
    from eadnet.datasets import HELD_OUT, DataOptions
    from eadnet.evaluation import Comparison, compare_models, evaluate, output
    from eadnet.evaluation.submission import make_submission_writer

    names = list(dict.fromkeys(model or ["camvid"]))
    if submission and len(names) > 1:
        raise eadnet.OptionError(f"--submission takes one --model, not {len(names)}.")
    _check_outputs(report, csv, image_csv, submission)
    segmenters = {
        name: eadnet.load(name, parse_size(size), precision, threads, device) for name in names
    }
    options = _apply_run_options(DataOptions(layout, classes, images, masks), segmenters, data)
    dataset = open_checked(data, options, splits=[split or HELD_OUT], threads=threads)
    split = next(iter(dataset.splits)) if len(dataset.splits) == 1 and split != "all" else "all"
    if not submission and not any(dataset.statistics([split]).class_pixels):
        raise eadnet.DataError(f"The {split} split has no labelled pixels. Choose another --split.")

    last_segmenter = segmenters[names[-1]]
    with progress_bar("Scoring") as progress:
        if submission:
            save = make_submission_writer(submission, dataset, last_segmenter.classes)
            evaluation = evaluate(last_segmenter, dataset, split, progress=progress, save=save)
            comparison = Comparison({names[0]: evaluation}, {})
        else:
            comparison = compare_models(segmenters, dataset, split, progress=progress)
    _warn_about_trained_images(segmenters.values(), comparison.evaluations[names[0]])

    if csv:
        output.write_class_csv(comparison, csv)
    if image_csv:
        output.write_image_csv(comparison, image_csv)
    if report:
        from eadnet.evaluation.report import write_report

        write_report(comparison, last_segmenter, report)
    if json:
        print_json(output.encode_comparison(comparison))
    else:
        _print_comparison(comparison)


def _check_outputs(
    report: Path | None, csv: Path | None, image_csv: Path | None, submission: Path | None
) -> None:
    from eadnet.files import check_unused

    outputs = (report, (".html",)), (csv, (".csv",)), (image_csv, (".csv",)), (submission, ())
    for path, suffixes in outputs:
        if path:
            check_unused(path, suffixes)
    if csv and image_csv and csv.resolve() == image_csv.resolve():
        raise eadnet.OptionError(f"--csv and --image-csv must be different files, not both {csv}.")


def _apply_run_options(
    options: "DataOptions", segmenters: dict[str, "Segmenter"], data: Path
) -> "DataOptions":
    """Complete `options` from the first of the models that was trained on `data`."""
    from eadnet.model.file import is_bundled
    from eadnet.training.run_directory import read_data_options

    for name, segmenter in segmenters.items():
        if is_bundled(name):
            continue
        if stored := read_data_options(name, data):
            options = replace(
                stored,
                layout=options.layout or stored.layout,
                classes=options.classes or stored.classes,
                images=options.images or stored.images,
                masks=options.masks or stored.masks,
            )
            break
        provenance = segmenter.model.provenance
        if "splits" in provenance.recipe and not provenance.trained_digests:
            # A model of format 1 does not record its images, so only its own split is held out.
            options = replace(options, split_version=1)
    return options


def _warn_about_trained_images(segmenters: Iterable["Segmenter"], evaluation: "Evaluation") -> None:
    protocol = evaluation.protocol
    if protocol.excluded_images:
        message = (
            f"{protocol.excluded_images:,} images were trained on, and are not scored. If the "
            "others are frames of the same video, the score is still too high."
        )
        print_diagnostic(message, "warning")
    if protocol.trained_images and protocol.split != "train":
        message = f"{protocol.trained_images:,} of the scored images were trained on."
        print_diagnostic(message, "warning")
    for segmenter in segmenters:
        provenance = segmenter.model.provenance
        trained_splits = {*provenance.recipe.get("splits", ())} - {"train"}
        is_unrecorded = not provenance.trained_digests
        if is_unrecorded and trained_splits & {"all", protocol.split}:
            message = f"The model was trained on a split named {protocol.split} too."
            print_diagnostic(message, "warning")


def _print_comparison(comparison: "Comparison") -> None:
    from eadnet.evaluation import output

    if comparison.differences:
        print_table(output.list_comparison_rows(comparison))
        print(output.INTERVAL_NOTE)
    for name, evaluation in comparison.evaluations.items():
        if not comparison.differences:
            _print_class_scores(evaluation)
        print(output.describe_scores(evaluation))
        print(escape_control_characters(f"{name} on {output.describe_protocol(evaluation)}"))


def _print_class_scores(evaluation: "Evaluation") -> None:
    from eadnet.evaluation.output import format_score, list_class_rows

    if evaluation.scores.miou is None:
        return
    rows = []
    for row in list_class_rows(evaluation):
        scores = row.iou, row.precision, row.recall, row.area
        rows.append((row.name, *(f"{format_score(score):>6}" for score in scores)))
    print_table(rows, ("Class", "   IoU", "Precision", "Recall", "Predicted area"))
