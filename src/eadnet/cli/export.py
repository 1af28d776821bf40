"""`eadnet export`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from eadnet.cli import options
from eadnet.cli.output import print_diagnostic, print_json, print_table
from eadnet.errors import OptionError
from eadnet.model.geometry import get_working_scale, get_working_size

if TYPE_CHECKING:
    from eadnet.model.file import Model

_MAX_SCALE_RATIO = 1.4
"""A --frame further than this from the working size gets a warning. Training crops are scaled by
up to 1.5, and few come near that."""


class Format(StrEnum):
    ONNX = "onnx"
    C = "c"
    NCNN = "ncnn"


_FORMAT_OPTIONS = {
    Format.ONNX: ("--precision", "--frame", "--float-input", "--logits"),
    Format.C: ("--precision", "--size", "--target"),
    Format.NCNN: ("--frame",),
}


def command(
    export_format: Annotated[Format, typer.Option("--format", help="ONNX, a C library, or ncnn.")],
    out: Annotated[Path, typer.Option(help="The .onnx file, or the new directory for C or ncnn.")],
    model: options.ModelOption = "camvid",
    precision: Annotated[
        str,
        typer.Option(
            help="float32 or int8, and for C also bfloat16. auto is float32 for ONNX, and the "
            "fastest that fits for C."
        ),
    ] = "auto",
    as_json: options.JsonOption = False,
    size: Annotated[
        str | None,
        typer.Option(
            metavar="N|native",
            help=options.SIZE_HELP,
            show_default="the model's",
            rich_help_panel="C",
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            help="x86-64 or aarch64 Linux.", show_default="this machine", rich_help_panel="C"
        ),
    ] = None,
    frame: Annotated[
        str | None,
        typer.Option(
            metavar="WxH",
            help="Take one image of this size, in a static graph for TensorRT and NPU compilers.",
            rich_help_panel="ONNX and ncnn",
        ),
    ] = None,
    float_input: Annotated[
        bool,
        typer.Option(
            "--float-input",
            help="Take float32 (N, bands, H, W), with 8-bit samples divided by 255.",
            rich_help_panel="ONNX",
        ),
    ] = False,
    logits: Annotated[
        bool, typer.Option("--logits", help="Output logits, not labels.", rich_help_panel="ONNX")
    ] = False,
) -> None:
    """Write a model for a device with no Python, and check it against the engine."""
    from eadnet.model.exported import get_license_notice
    from eadnet.segmenter import read_segmentation_model

    given_options = {
        "--precision": precision not in ("auto", "float32"),
        "--size": size,
        "--target": target,
        "--frame": frame,
        "--float-input": float_input,
        "--logits": logits,
    }
    _check_options(export_format, [name for name, value in given_options.items() if value])
    fixed_hw = options.parse_frame(frame) if frame else None
    loaded_model = read_segmentation_model(model)
    match export_format:
        case Format.C:
            from eadnet.export.c import export_c

            working_size = options.parse_size(size)
            agreement = export_c(
                loaded_model, out, target=target, size=working_size, precision=precision
            )
        case Format.ONNX:
            from eadnet.export.onnx import Interface, export_onnx

            interface = Interface(fixed_hw, float_input, logits)
            onnx_precision = "float32" if precision == "auto" else precision
            agreement = export_onnx(loaded_model, out, interface, onnx_precision)
        case Format.NCNN:
            if fixed_hw is None:
                raise OptionError("--format ncnn needs --frame, such as --frame 960x720.")
            from eadnet.export.ncnn import export_ncnn

            agreement = export_ncnn(loaded_model, out, fixed_hw)

    advice = None if export_format is Format.C else _describe_resizing(loaded_model, fixed_hw)
    if fixed_hw:
        _warn_about_frame(loaded_model, fixed_hw)
    if notice := get_license_notice(loaded_model.provenance):
        print_diagnostic(notice, "notice")
    if as_json:
        print_json({"path": str(out), "agreement": agreement, "notice": notice})
        return
    check = f"{agreement:.2f}% of the sample's labels agree with the engine's"
    if export_format is Format.ONNX and precision == "int8":
        check += " in float32; `eadnet eval` scores the file"
    if target:
        check += ", in a build for this machine"
    print_table(
        [("written", out), ("checked", check), *([("before use", advice)] if advice else [])]
    )


def _check_options(export_format: Format, given_names: list[str]) -> None:
    supported_names = _FORMAT_OPTIONS[export_format]
    if unsupported_names := [name for name in given_names if name not in supported_names]:
        raise OptionError(
            f"--format {export_format} does not take {' or '.join(unsupported_names)}. "
            f"Its options are {', '.join(supported_names)}."
        )


def _describe_resizing(model: "Model", fixed_hw: tuple[int, int] | None) -> str | None:
    """Return how to resize images for the exported graph, or None if they need no resizing."""
    if model.size == "native" or model.tile_side:
        factor = get_working_scale((1, 1), model.size, model.tile_side)
        steps = [] if factor == 1 else [f"resize images by a factor of {factor:.3g}"]
        steps += [f"cut images into tiles of {options.format_frame(fixed_hw)}"] if fixed_hw else []
        advice = ", then ".join(steps)
    elif fixed_hw:
        advice = f"resize frames to {options.format_frame(fixed_hw)}"
    else:
        advice = f"resize frames to a short side of {model.size}"
    return f"{advice}: the graph does not" if advice else None


def _warn_about_frame(model: "Model", fixed_hw: tuple[int, int]) -> None:
    if model.size == "native" or model.tile_side:
        return
    if not 1 / _MAX_SCALE_RATIO <= min(fixed_hw) / model.size <= _MAX_SCALE_RATIO:
        working_frame = options.format_frame(get_working_size(fixed_hw, model.size))
        print_diagnostic(
            f"The model works at {working_frame} for such frames, and is less accurate at "
            f"{options.format_frame(fixed_hw)}. Export with --frame {working_frame} instead.",
            "warning",
        )
