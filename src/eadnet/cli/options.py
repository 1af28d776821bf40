"""Options that mean the same in every command."""

from typing import Annotated

import typer

from eadnet.errors import OptionError
from eadnet.model.geometry import Box, Size, check_size

SIZE_HELP = "The working size: the short side to which images are resized."
PRECISION_HELP = "float32, bfloat16, int8, float16 on a GPU, or auto for the fastest that fits."
_MODEL_HELP = "A bundled model (camvid, camvid-paper), a model file or a run directory."
RUNNABLE_MODEL_HELP = f"{_MODEL_HELP} It may also be an ONNX export."

ModelOption = Annotated[str, typer.Option(help=_MODEL_HELP)]
RunnableModelOption = Annotated[str, typer.Option(help=RUNNABLE_MODEL_HELP)]
SizeOption = Annotated[
    str | None, typer.Option(metavar="N|native", help=SIZE_HELP, show_default="the model's")
]
PrecisionOption = Annotated[str, typer.Option(help=PRECISION_HELP)]
ThreadsOption = Annotated[
    int | None, typer.Option(min=1, help="CPU threads.", show_default="all that are allowed")
]
DeviceOption = Annotated[str, typer.Option(help="cpu, or a PyTorch device such as cuda.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def parse_size(text: str | None) -> Size | None:
    """Parse the value of `--size`."""
    return None if text is None else check_size(int(text) if text.isdecimal() else text)


def parse_roi(text: str | None) -> Box | None:
    """Parse the value of `--roi`, which is X,Y,W,H."""
    if text is None:
        return None
    match [int(part) if part.strip().isdecimal() else None for part in text.split(",")]:
        case [int(x), int(y), int(width), int(height)] if width and height:
            return x, y, width, height
    raise OptionError(f"--roi is X,Y,W,H in pixels, such as 0,540,1920,540, not {text!r}.")


def parse_frame(text: str) -> tuple[int, int]:
    """Parse WIDTHxHEIGHT, and return (height, width)."""
    width, _, height = text.lower().partition("x")
    if not (width.isdecimal() and height.isdecimal() and int(width) and int(height)):
        raise OptionError(f"A frame size is WIDTHxHEIGHT, such as 1280x720, not {text!r}.")
    return int(height), int(width)


def format_frame(size_hw: tuple[int, int]) -> str:
    """Invert `parse_frame`."""
    return f"{size_hw[1]}x{size_hw[0]}"
