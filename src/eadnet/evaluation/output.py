"""Evaluations and comparisons as JSON values, sentences, table rows and CSV files."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from eadnet.evaluation.comparison import Comparison, Difference
from eadnet.evaluation.evaluator import Evaluation
from eadnet.files import atomic_write, check_unused

INTERVAL_NOTE = (
    "Each difference is from the first model, with its 95% bootstrap interval over images. "
    "A * marks an interval that excludes zero; any other difference may be noise."
)


class ClassRow(NamedTuple):
    name: str
    iou: float | None
    precision: float | None
    recall: float | None
    pixels: int
    area: float | None


def list_class_rows(evaluation: Evaluation) -> list[ClassRow]:
    scores, pixel_counts = evaluation.scores, evaluation.matrix.sum(1).tolist()
    columns = scores.iou, scores.precision, scores.recall, pixel_counts, scores.area
    return list(map(ClassRow, evaluation.classes, *columns))


def list_comparison_rows(comparison: Comparison) -> list[list[str]]:
    """Return a table as text: a header, a row for each class, and a row for the mIoU."""
    classes = comparison.classes
    columns = [["Class", *classes, "mIoU"]]
    for name, evaluation in comparison.evaluations.items():
        iou = dict(zip(evaluation.classes, evaluation.scores.iou, strict=True))
        columns.append([name, *map(format_score, [*map(iou.get, classes), evaluation.scores.miou])])
        if difference := comparison.differences.get(name):
            differences = [*map(difference.iou.get, classes), difference.miou]
            columns.append(["Difference", *map(_format_difference, differences)])
    return list(map(list, zip(*columns, strict=True)))


def encode_evaluation(evaluation: Evaluation) -> dict[str, Any]:
    """Return the JSON object of `eval --json` for one model."""
    scores, protocol = evaluation.scores, evaluation.protocol

    def key_by_class(values: Sequence[float | None]) -> dict[str, float | None]:
        return dict(zip(evaluation.classes, values, strict=True))

    return {
        "miou": scores.miou,
        "scored_classes": scores.scored_class_count,
        "miou_in_truth": scores.miou_in_truth,
        "pixel_accuracy": scores.pixel_accuracy,
        "iou": key_by_class(scores.iou),
        "precision": key_by_class(scores.precision),
        "recall": key_by_class(scores.recall),
        "area": key_by_class(scores.area),
        "classes": evaluation.classes,
        "confusion": evaluation.matrix.tolist(),
        "protocol": {
            "data": protocol.data,
            "layout": protocol.layout,
            "split": protocol.split,
            "images": protocol.images,
            "trained_images": protocol.trained_images,
            "excluded_images": protocol.excluded_images,
            "network": protocol.network,
            "size": protocol.size,
            "precision": protocol.precision,
            "backend": protocol.backend,
        },
        "images": [
            {"image": score.sample.image_file, "miou": score.miou, "iou": key_by_class(score.iou)}
            for score in evaluation.iterate_image_scores()
        ],
    }


def encode_comparison(comparison: Comparison) -> dict[str, Any]:
    """Return the JSON object of `eval --json`. Several models are a list under "models"."""
    models = []
    for name, evaluation in comparison.evaluations.items():
        fields = {"model": name, **encode_evaluation(evaluation)}
        if difference := comparison.differences.get(name):
            fields["difference"] = {
                "miou": _encode_difference(difference.miou),
                "iou": {key: _encode_difference(each) for key, each in difference.iou.items()},
            }
        models.append(fields)
    return {"models": models} if comparison.differences else models[0]


def format_score(percent: float | None) -> str:
    return "-" if percent is None else f"{percent:.2f}"


def describe_scores(evaluation: Evaluation) -> str:
    """Return the mIoU, the classes that it is over, and the pixel accuracy, as a sentence."""
    scores = evaluation.scores
    if scores.miou is None:
        return "The split has no labelled pixels, so there is no score."
    text = f"mIoU {scores.miou:.2f} over {scores.scored_class_count} of {len(scores.iou)} classes"
    true_class_count = sum(recall is not None for recall in scores.recall)
    if true_class_count < scores.scored_class_count:
        text += f" ({scores.miou_in_truth:.2f} over the {true_class_count} that the truth has)"
    return f"{text}, pixel accuracy {scores.pixel_accuracy:.2f}"


def describe_protocol(evaluation: Evaluation) -> str:
    protocol = evaluation.protocol
    images = f"{protocol.images:,} images of split {protocol.split} in {protocol.data}"
    images += f" ({protocol.layout})"
    if protocol.trained_images:
        images += f", of which {protocol.trained_images:,} were trained on"
    if protocol.excluded_images:
        images += f", without {protocol.excluded_images:,} that were trained on"
    size = "native size" if protocol.size == "native" else f"short side {protocol.size}"
    return (
        f"{images}. Network {protocol.network} at {size}, {protocol.precision}, "
        f"{protocol.backend}. One scale, no flipping, scored at the labels' size on one confusion "
        "matrix, without ignored pixels."
    )


def write_class_csv(comparison: Comparison, path: Path) -> None:
    """Write one row for each class of each model."""
    rows = (
        (*row, name)
        for name, evaluation in comparison.evaluations.items()
        for row in list_class_rows(evaluation)
    )
    _write_csv(path, ("class", "iou", "precision", "recall", "pixels", "area", "model"), rows)


def write_image_csv(comparison: Comparison, path: Path) -> None:
    """Write one row for each image and model, with its mIoU and each class's IoU."""
    classes = comparison.classes

    def iterate_rows() -> Iterator[Sequence[object]]:
        for name, evaluation in comparison.evaluations.items():
            for score in evaluation.iterate_image_scores():
                iou = dict(zip(evaluation.classes, score.iou, strict=True))
                yield score.sample.image_file, name, score.miou, *map(iou.get, classes)

    _write_csv(path, ("image", "model", "miou", *(f"iou {c}" for c in classes)), iterate_rows())


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    check_unused(path, (".csv",))
    with (
        atomic_write(path, overwrite=False) as temporary_path,
        temporary_path.open(
            "w", encoding="utf-8-sig", errors="backslashreplace", newline=""
        ) as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(header)
        writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def _format_difference(difference: Difference | None) -> str:
    if difference is None:
        return "-"
    if difference.interval is None:
        return f"{difference.value:+.2f} (too few images for an interval)"
    low, high = difference.interval
    marker = " *" if difference.is_significant else ""
    return f"{difference.value:+.2f} [{low:+.2f}, {high:+.2f}]{marker}"


def _encode_difference(difference: Difference | None) -> dict[str, Any] | None:
    return (
        None if difference is None else {"value": difference.value, "interval": difference.interval}
    )
