"""`eadnet info`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from eadnet.cli.options import JsonOption, ModelOption, SizeOption, parse_size
from eadnet.cli.output import print_json, print_table

Rows = Iterator[tuple[str, object]]


def command(
    model_argument: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")
    ] = None,
    model: ModelOption = "camvid",
    size: SizeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's size, cost, classes and origin."""
    from eadnet.model.summary import summarise

    summary = summarise(model_argument or model, parse_size(size))
    if as_json:
        print_json(summary)
    else:
        print_table([*_describe_network(summary), *_describe_provenance(summary)])


def describe_int8(int8: Mapping[str, Any] | None) -> str:
    """Return a sentence for the field "int8" of a model's summary."""
    if int8 is None:
        return "not calibrated; run `eadnet quantize`"
    match int8:
        case {"miou_change": None}:
            score = "not scored"
        case {"miou_change": change, "check": {"split": split, "images": image_count}}:
            kind = "training" if split == "train" else split
            score = f"{change:+.2f} mIoU on {image_count} {kind} images"
        case _:
            score = f"{int8['miou_change']:+.2f} mIoU on val"
    return f"{score}, so precision auto {'uses' if int8['auto'] else 'avoids'} it"


def _describe_network(summary: Mapping[str, Any]) -> Rows:
    yield "network", summary["network"]
    yield "parameters", f"{summary['parameters']:,}"
    yield "working size", summary["size"]
    if (scale := summary["training_scale"]) and scale["tiled"]:
        yield "tiles", f"the working size is that of a tile of {scale['short_side']} pixels"
    yield (
        "GMAC",
        f"{summary['gmac']} for a 2048x1024 frame; {summary['gmac_native']} at native size",
    )
    ranges = ", ".join(f"{low:g} to {high:g}" for low, high in summary["bands"]["ranges"])
    yield "bands", f"{summary['bands']['dtype']}: {ranges}"
    if not summary["classes"]:
        yield "classes", "none; it is a pretrained start for `eadnet train`"
        return
    yield "classes", ", ".join(f"{index} {name}" for index, name in enumerate(summary["classes"]))
    yield "int8", describe_int8(summary["int8"])


def _describe_provenance(summary: Mapping[str, Any]) -> Rows:
    yield from ((key, summary[key]) for key in ("data", "licence") if summary[key])
    for split, scores in summary["scores"].items():
        match scores:
            case {"miou": float(miou), "images": image_count}:
                yield f"{split} mIoU", f"{miou:.1f} in float32, on {image_count} images"
    match summary["recipe"]:
        case {"steps": step_count, "splits": [*splits]} as recipe:
            start = "an earlier model" if recipe.get("init") else "random weights"
            teacher = f", with the teacher {recipe['teacher']}" if recipe.get("teacher") else ""
            training = f"{step_count} steps on {' and '.join(map(str, splits))}, from {start}"
            yield "training", f"{training}{teacher}; --json has the recipe"
