"""`eadnet predict`."""

from __future__ import annotations

import logging
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eadnet.cli.options import (
    RUNNABLE_MODEL_HELP,
    DeviceOption,
    PrecisionOption,
    SizeOption,
    ThreadsOption,
    parse_roi,
    parse_size,
)
from eadnet.cli.output import escape_control_characters, print_diagnostic, print_json, progress_bar
from eadnet.errors import OptionError

if TYPE_CHECKING:
    from eadnet.prediction import Frame, Outcome
    from eadnet.regions import Region

_STOP_SIGNAL_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"
_FILE_SUFFIXES = ".png", ".jpg", ".jpeg"


def command(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE",
            help="Images, directories, videos, a camera (0, /dev/video0) or a URL (rtsp://...).",
            show_default="the bundled sample",
        ),
    ] = None,
    out: Annotated[
        Path, typer.Option(help="The directory for labels/ and overlays/. Nothing is overwritten.")
    ] = Path("out"),
    confidence: Annotated[
        bool, typer.Option("--confidence", help="Also write confidence/, as greyscale PNGs.")
    ] = False,
    frame_labels: Annotated[
        bool, typer.Option("--frame-labels", help="Also write the labels of each video frame.")
    ] = False,
    no_overlays: Annotated[bool, typer.Option("--no-overlays", help="Draw no overlays.")] = False,
    opacity: Annotated[
        float, typer.Option(help="The weight of the class colours in overlays, from 0 to 1.")
    ] = 0.5,
    regions: Annotated[
        bool, typer.Option("--regions", help="Add connected regions to each line. Implies --json.")
    ] = False,
    roi: Annotated[
        str | None,
        typer.Option(metavar="X,Y,W,H", help="Segment only this part, at the whole frame's scale."),
    ] = None,
    smooth: Annotated[
        bool, typer.Option("--smooth", help="Keep labels steady over consecutive frames.")
    ] = False,
    seconds: Annotated[
        float | None, typer.Option(help="Stop a video or a stream after this many seconds.")
    ] = None,
    reconnect: Annotated[
        float, typer.Option(help="Seconds to keep reconnecting to a lost stream, or inf.")
    ] = 60,
    camera_mode: Annotated[
        str | None,
        typer.Option(
            metavar="WxH@RATE:FORMAT",
            help="A camera's mode or part of it, such as 1920x1080@30:mjpeg or 640x480.",
            show_default="the first that works of 1280x720 MJPEG and 640x480",
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            help=f"{RUNNABLE_MODEL_HELP} If it is repeated, each model writes to its own "
            "subdirectory of --out.",
            show_default="camvid",
        ),
    ] = None,
    size: SizeOption = None,
    precision: PrecisionOption = "auto",
    threads: ThreadsOption = None,
    device: DeviceOption = "cpu",
    json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each file and each frame.")
    ] = False,
) -> None:
    """Segment images, directories, videos and live cameras."""
    from eadnet.media.sample import SAMPLE_PATH
    from eadnet.prediction import PredictOptions, predict
    from eadnet.segmenter import load

    if out.suffix.lower() in _FILE_SUFFIXES and not out.is_dir():
        raise OptionError(f"--out is a directory for labels/ and overlays/, not a file: {out}.")
    options = PredictOptions(
        confidence=confidence,
        frame_labels=frame_labels,
        overlays=not no_overlays,
        opacity=opacity,
        seconds=seconds,
        reconnect_s=reconnect,
        regions=regions,
        roi_xywh=parse_roi(roi),
        smooth=smooth,
        camera_mode=camera_mode,
    )
    sources = sources or [str(SAMPLE_PATH)]
    output_directories = _assign_output_directories(model or ["camvid"], sources, out)
    segmenters = {
        name: load(name, parse_size(size), precision, threads, device)
        for name in output_directories
    }
    logging.getLogger("tifffile").disabled = True  # A damaged file gets one line, from eadnet.
    _set_stop_handler(_interrupt_once)
    failures = []
    for name, segmenter in segmenters.items():
        printer = _Printer(json or regions, name if len(segmenters) > 1 else None)
        with progress_bar("Segmenting") as progress:
            failures += predict(
                segmenter,
                sources,
                output_directories[name],
                options,
                on_outcome=printer.print_outcome,
                on_frame=printer.print_frame,
                progress=progress,
            )
    if failures:
        raise typer.Exit(1)


def _assign_output_directories(models: list[str], sources: list[str], out: Path) -> dict[str, Path]:
    """Return `out` for a single model, and otherwise a distinct subdirectory for each."""
    from eadnet.media.addresses import is_camera, is_url

    models = list(dict.fromkeys(models))
    if len(models) == 1:
        return {models[0]: out}
    if any(is_camera(source) or is_url(source) for source in sources):
        raise OptionError("A camera or a URL takes one --model. Run a command for each model.")
    paths = [Path(model).resolve() for model in models]
    names = [path.parent.name if path.stem == "model" else path.stem for path in paths]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    return {model: out / name for model, name in zip(models, names, strict=True)}


def _set_stop_handler(handler: Any) -> None:
    for name in _STOP_SIGNAL_NAMES:
        number = getattr(signal, name, None)
        # Under nohup, SIGHUP is ignored and must stay so.
        if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
            signal.signal(number, handler)


def _interrupt_once(*_: object) -> None:
    """Raise KeyboardInterrupt, and ignore further signals while the video is finished."""
    _set_stop_handler(signal.SIG_IGN)
    raise KeyboardInterrupt


@dataclass(frozen=True)
class _Printer:
    """Prints outcomes as text, or outcomes and frames as JSON lines."""

    as_json: bool
    model_name: str | None
    """Added to each JSON line when there are several models."""

    def print_outcome(self, outcome: Outcome) -> None:
        if outcome.error:
            print_diagnostic(outcome.error)
        files = {kind: str(path) for kind, path in outcome.files.items()}
        counts = {"frames": outcome.frames, "dropped": outcome.dropped} if outcome.frames else {}
        if self.as_json:
            line = self._start_line(outcome.source)
            line |= {} if outcome.page is None else {"page": outcome.page}
            line |= files | counts | _encode_contents(outcome.shares, outcome.regions)
            print_json(line | {"error": outcome.error})
        elif files or counts:
            notes = [f"{count} {name}" for name, count in counts.items() if count]
            notes += [] if files else ["no files (give --frame-labels or --json for the results)"]
            text = f"{outcome.source} -> {', '.join([*files.values(), *notes])}"
            print(escape_control_characters(text))

    def print_frame(self, frame: Frame) -> None:
        from eadnet.prediction import get_class_fractions

        if self.as_json:
            line = self._start_line(frame.source)
            line |= {"frame": frame.index, "time_s": frame.time_s, "dropped": frame.dropped}
            print_json(line | _encode_contents(get_class_fractions(frame.result), frame.regions))

    def _start_line(self, source: str) -> dict[str, Any]:
        return {"source": source} | ({"model": self.model_name} if self.model_name else {})


def _encode_contents(
    fractions: Mapping[str, float], regions: Sequence[Region] | None
) -> dict[str, Any]:
    from eadnet.regions import encode_region

    contents: dict[str, Any] = {}
    if fractions:
        contents["shares"] = {name: round(fraction, 6) for name, fraction in fractions.items()}
    if regions is not None:
        contents["regions"] = list(map(encode_region, regions))
    return contents
