"""`eadnet label`."""

from pathlib import Path
from typing import Annotated

import typer

import eadnet
from eadnet.cli.options import (
    DeviceOption,
    JsonOption,
    ModelOption,
    PrecisionOption,
    SizeOption,
    ThreadsOption,
    parse_size,
)
from eadnet.cli.output import escape_control_characters, print_diagnostic, print_json, progress_bar


def command(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE", help="Images, videos or directories.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty directory.")],
    format_name: Annotated[
        str, typer.Option("--format", help="labelme, coco, cvat or label-studio.")
    ] = "labelme",
    model: ModelOption = "camvid",
    pick: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Write only N frames, which are uncertain and unlike each other.",
            show_default="every frame",
        ),
    ] = None,
    every: Annotated[
        int, typer.Option(min=1, metavar="N", help="Consider only every Nth frame of a video.")
    ] = 1,
    blank: Annotated[
        bool, typer.Option("--blank", help="Write the frames without shapes, to label by hand.")
    ] = False,
    size: SizeOption = None,
    precision: PrecisionOption = "auto",
    threads: ThreadsOption = None,
    device: DeviceOption = "cpu",
    json: JsonOption = False,
) -> None:
    """Write a model's labels as polygons, to correct in a labelling tool."""
    from eadnet.labeling import label_sources

    segmenter = eadnet.load(model, parse_size(size), precision, threads, device)
    with progress_bar("Labelling") as progress:
        result = label_sources(
            segmenter,
            sources,
            out,
            format_name,
            pick=pick,
            video_step=every,
            blank=blank,
            progress=progress,
        )
    for message in result.errors:
        print_diagnostic(message)
    if json:
        images = list(map(str, result.image_paths))
        print_json({"images": images, "polygons": result.polygon_count, "errors": result.errors})
    else:
        counts = f"{len(result.image_paths):,} frames and {result.polygon_count:,} polygons"
        print(escape_control_characters(f"Wrote {counts} to {out}, in the {format_name} format."))
        if pick and len(result.image_paths) < pick:
            advice = f" Give a smaller --every than {every}." if every > 1 else ""
            print_diagnostic(f"There are fewer frames than --pick {pick}.{advice}", "warning")
    if result.errors:
        raise typer.Exit(1)
