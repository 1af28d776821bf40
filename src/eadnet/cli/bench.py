"""`eadnet bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eadnet.cli import options
from eadnet.cli.output import print_json, print_markdown_table, print_table
from eadnet.errors import OptionError

if TYPE_CHECKING:
    from eadnet.latency import Latency

DEFAULT_FRAMES = ["640x480", "1280x720", "1920x1080"]
_HEADER = ["image", "working size", "GMAC", "median ms", "95% ms", "frames/s"]


def command(
    frame: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WxH",
            help="An image size to time. Repeat the option for more sizes.",
            show_default=", ".join(DEFAULT_FRAMES),
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each size.")] = 1,
    model: options.RunnableModelOption = "camvid",
    size: options.SizeOption = None,
    precision: options.PrecisionOption = "auto",
    threads: options.ThreadsOption = None,
    device: options.DeviceOption = "cpu",
    as_json: options.JsonOption = False,
    report: Annotated[
        bool,
        typer.Option(
            "--report",
            help="Print Markdown that also describes this machine, to paste in a report.",
        ),
    ] = False,
) -> None:
    """Time a model on this machine, from pixels to labels."""
    from eadnet.latency import measure_latency
    from eadnet.segmenter import load

    if report and as_json:
        raise OptionError("Give --report or --json, not both.")
    sizes_hw = [options.parse_frame(text) for text in frame or DEFAULT_FRAMES]
    segmenter = load(model, options.parse_size(size), precision, threads, device)
    latencies = [measure_latency(segmenter, size_hw, seconds) for size_hw in sizes_hw]
    setup = {
        "model": model,
        "backend": segmenter.backend,
        "precision": segmenter.precision,
        "threads": segmenter.threads,
    }
    if as_json:
        print_json({**setup, "frames": [_encode_latency(latency) for latency in latencies]})
    elif report:
        _print_report({**setup, "model": Path(model).name}, latencies)
    else:
        print_table(setup.items())
        print()
        print_table(map(_format_row, latencies), _HEADER)


def _print_report(setup: dict[str, object], latencies: list["Latency"]) -> None:
    from eadnet.cli.machine import describe_machine

    print_markdown_table({**describe_machine(), **setup}.items(), ["setting", "value"])
    print()
    print_markdown_table(map(_format_row, latencies), _HEADER)


def _encode_latency(latency: "Latency") -> dict[str, Any]:
    return {
        "image_hw": latency.image_hw,
        "working_hw": latency.working_hw,
        "gmac": latency.gmac,
        "runs": latency.runs,
        "median_ms": latency.median_ms,
        "p95_ms": latency.p95_ms,
        "fps": latency.fps,
    }


def _format_row(latency: "Latency") -> list[str]:
    sizes = map(options.format_frame, (latency.image_hw, latency.working_hw))
    gmac = "unknown" if latency.gmac is None else f"{latency.gmac:.2f}"
    speeds = (f"{value:.1f}" for value in (latency.median_ms, latency.p95_ms, latency.fps))
    return [*sizes, gmac, *speeds]
