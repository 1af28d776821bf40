"""The `eadnet` command. Each subcommand is a thin call into a public function."""

from __future__ import annotations

import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

import eadnet
from eadnet.cli.output import print_diagnostic

if TYPE_CHECKING:
    import typer

COMMANDS = ("predict", "data", "label", "train", "eval", "quantize", "export", "bench", "info")
"""Each is a module of this package with a function `command`."""

_SINGLE_MODEL_COMMANDS = ("quantize", "export", "bench", "info", "label")


def main() -> None:
    """Run the command in `sys.argv`, and report an expected failure in one line."""
    _configure_output()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up, as for Ctrl-C.
    try:
        _run_command(sys.argv[1:])
    except BrokenPipeError:
        sys.exit(1)
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}." if error.filename else error)
    except eadnet.EadnetError as error:
        _exit_with_error(error)
    except MemoryError as error:
        _exit_with_error(f"Out of memory. {error}")
    finally:
        # Skip the interpreter's last collection, unless Triton would report its objects as leaked.
        if "triton" not in sys.modules:
            gc.freeze()


def make_app(command_names: Sequence[str] = COMMANDS) -> typer.Typer:
    """Return the Typer application with the subcommands `command_names`."""
    import typer

    from eadnet.cli.help import Command, Group

    def print_version(is_requested: bool) -> None:
        if is_requested:
            print(eadnet.__version__)
            raise typer.Exit

    version_option = typer.Option(
        False, "--version", callback=print_version, help="Print the version."
    )

    def run_top_level(version: bool = version_option) -> None:
        pass

    app = typer.Typer(
        cls=Group,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(help=eadnet.__doc__)(run_top_level)
    for name in command_names:
        app.command(name, cls=Command)(import_module(f"eadnet.cli.{name}").command)
    return app


def _run_command(arguments: list[str]) -> None:
    name = arguments[0] if arguments else None
    model_count = sum(argument.partition("=")[0] == "--model" for argument in arguments)
    if name in _SINGLE_MODEL_COMMANDS and model_count > 1:
        raise eadnet.OptionError(f"`eadnet {name}` takes one --model, but got {model_count}.")
    if name == "train" and model_count:
        raise eadnet.OptionError("`eadnet train` has no --model. To fine-tune one, give --init.")
    # Registering only the chosen command saves importing and inspecting the others.
    app = make_app([name] if name in COMMANDS else COMMANDS)
    try:
        app(arguments, prog_name="eadnet")
    finally:
        _flush_stdout()


def _configure_output() -> None:
    # Python sets a stream to None if its file descriptor is closed at start-up.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class name may not fit the encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: print_diagnostic(message, "warning")
    # eadnet applies its own pixel limit. Pillow's is less than some phones' photos have.
    warnings.filterwarnings("ignore", ".*decompression bomb", module="PIL")


def _flush_stdout() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Redirect it to the null device, so that the flush at exit cannot fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _exit_with_error(problem: object) -> NoReturn:
    print_diagnostic(problem)
    sys.exit(1)
