"""`eadnet quantize`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eadnet.cli import data_options, options
from eadnet.cli.info import describe_int8
from eadnet.cli.output import print_json, print_table, progress_bar
from eadnet.files import check_unused

if TYPE_CHECKING:
    from eadnet.evaluation import Evaluation


def command(
    data: data_options.DataArgument,
    out: Annotated[
        Path, typer.Option(help="The model file to write: a new one, or the one in --model.")
    ],
    model: options.ModelOption = "camvid",
    size: Annotated[
        str | None,
        typer.Option(metavar="N|native", help="A new working size to calibrate at and to store."),
    ] = None,
    threads: options.ThreadsOption = None,
    as_json: options.JsonOption = False,
    layout: data_options.LayoutOption = None,
    classes: data_options.ClassesOption = None,
    images: data_options.ImagesOption = None,
    masks: data_options.MasksOption = None,
) -> None:
    """Calibrate a model for int8 on training images, and report the change on val."""
    from eadnet.datasets import DataOptions
    from eadnet.model.file import locate_model, write_model
    from eadnet.model.summary import summarise
    from eadnet.quantization import quantize
    from eadnet.segmenter import read_segmentation_model

    float_model, model_path = read_segmentation_model(model), locate_model(model)
    working_size = options.parse_size(size) or float_model.size
    if working_size != float_model.size:  # The recorded scores hold only for the old size.
        provenance = replace(float_model.provenance, scores={})
        float_model = replace(float_model, size=working_size, provenance=provenance)
    is_in_place = out.exists() and (out.samefile(model_path) or out == Path(model))
    if is_in_place:
        out = model_path.resolve()
    else:
        check_unused(out, (".safetensors",))

    dataset_options = DataOptions(layout, classes, images, masks)
    dataset = data_options.open_checked(
        data, dataset_options, splits=["train", "val"], threads=threads
    )
    with progress_bar("Scoring") as progress:
        result = quantize(float_model, dataset, threads=threads, progress=progress)
    write_model(result.model, out, overwrite=is_in_place)

    int8 = summarise(result.model)["int8"]
    float32_scores, int8_scores = _encode_scores(result.float32), _encode_scores(result.int8)
    if as_json:
        print_json({"model": str(out), **int8, "float32": float32_scores, "int8": int8_scores})
        return
    if float32_scores and int8_scores:
        _print_comparison(float32_scores, int8_scores)
    print_table([("int8", describe_int8(int8)), ("written", out)])


def _encode_scores(evaluation: "Evaluation | None") -> dict[str, Any] | None:
    if evaluation is None:
        return None
    iou = dict(zip(evaluation.classes, evaluation.scores.iou, strict=True))
    return {"miou": evaluation.scores.miou, "iou": iou}


def _print_comparison(float32: dict[str, Any], int8: dict[str, Any]) -> None:
    scores = [(name, iou, int8["iou"][name]) for name, iou in float32["iou"].items()]
    scores.append(("mIoU", float32["miou"], int8["miou"]))
    rows = [
        (name, f"{before:.2f}", f"{after:.2f}", f"{after - before:+.2f}")
        for name, before, after in scores
        if before is not None and after is not None
    ]
    print_table(rows, ["class", "float32", "int8", "change"])
