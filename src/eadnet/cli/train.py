"""`eadnet train`."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eadnet.cli.data_options import (
    ClassesOption,
    ImagesOption,
    LayoutOption,
    MasksOption,
    open_checked,
)
from eadnet.cli.info import describe_int8
from eadnet.cli.options import SIZE_HELP, JsonOption, ThreadsOption, parse_size
from eadnet.cli.output import escape_control_characters, print_diagnostic, print_json, print_table
from eadnet.errors import DataError, OptionError

if TYPE_CHECKING:
    from eadnet.training.trainer import Recipe, Status, TrainingResult

_RESUME_PARAMETERS = "resume", "minutes", "epochs", "batch", "device", "threads", "as_json"


def _make_recipe_option(
    help_text: str, default: str | bool = "from the data", *names: str, **settings: Any
) -> Any:
    return typer.Option(
        *names, help=help_text, show_default=default, rich_help_panel="The recipe", **settings
    )


def command(
    context: typer.Context,
    data: Annotated[
        Path | None,
        typer.Argument(metavar="DATA", help="A directory or zip file of labelled images."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new directory for the run.")] = None,
    minutes: Annotated[
        float | None, typer.Option(help="Time for the whole command.", show_default="10")
    ] = None,
    epochs: Annotated[
        int | None,
        typer.Option(help="Crops for each training image, in place of --minutes."),
    ] = None,
    init: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="base, none for random weights, or a model to fine-tune.",
            show_default="base",
        ),
    ] = None,
    unlabeled: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="SOURCE",
            help="An image, directory or video without labels, for a teacher to label. "
            "The option can be repeated.",
        ),
    ] = None,
    teacher: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A DINOv2 to learn from: a Hugging Face name or a directory.",
            show_default="with --unlabeled, facebook/dinov2-base or -small",
        ),
    ] = None,
    splits: Annotated[
        str, typer.Option(help="The splits to train on, such as train,val.")
    ] = "train",
    seed: Annotated[int, typer.Option(help="The seed of the initial weights and the crops.")] = 0,
    resume: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN",
            help="Continue a stopped run, or extend one to a larger --minutes or --epochs.",
        ),
    ] = None,
    recipe: Annotated[
        str, _make_recipe_option("default, or paper for the published one.", True)
    ] = "default",
    network: Annotated[str | None, _make_recipe_option("pyramid or paper.", "pyramid")] = None,
    size: Annotated[str | None, _make_recipe_option(SIZE_HELP, metavar="N|native")] = None,
    crop: Annotated[int | None, _make_recipe_option("The side of a training crop.")] = None,
    batch: Annotated[
        int | None, _make_recipe_option("Crops in a step, over all processes.", "4, or 16 on a GPU")
    ] = None,
    rate: Annotated[
        float | None,
        _make_recipe_option(
            "The peak learning rate.", "0.016, or less for a model that knows the data"
        ),
    ] = None,
    flip: Annotated[
        bool | None,
        _make_recipe_option("Mirror half of the crops.", "unless a class is left or right"),
    ] = None,
    vertical_flip: Annotated[
        bool,
        _make_recipe_option(
            "Also mirror crops vertically, for overhead and microscope images.",
            False,
            "--vertical-flip",
        ),
    ] = False,
    rotation: Annotated[
        float,
        _make_recipe_option(
            "The largest rotation of a crop. 180 gives every angle.", True, metavar="DEGREES"
        ),
    ] = 0,
    tiled: Annotated[
        bool | None,
        _make_recipe_option("The images are tiles of larger ones, so inference keeps their scale."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, or a PyTorch device such as cuda.", show_default="cpu")
    ] = None,
    cuda_graphs: Annotated[
        bool, typer.Option("--cuda-graphs", help="Replay each step as a CUDA graph.")
    ] = False,
    threads: ThreadsOption = None,
    layout: LayoutOption = None,
    classes: ClassesOption = None,
    images: ImagesOption = None,
    masks: MasksOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a model on labelled images, and write RUN/model.safetensors."""
    from eadnet.datasets import DataOptions, open_dataset
    from eadnet.training import trainer

    budget = None if (minutes, epochs) == (None, None) else trainer.Budget(minutes, epochs)
    is_leader = trainer.is_leader()
    opener: Any = open_checked if is_leader else open_dataset
    with _show_progress(resume or out, is_visible=is_leader) as display:
        if resume:
            _refuse_new_settings(context)
            result = trainer.resume(
                resume,
                device=device,
                threads=threads,
                budget=budget,
                batch=batch,
                report=display.report_status,
                report_stage=display.report_stage,
                opener=opener,
            )
        elif data and out:
            changes: dict[str, Any] = {
                "network": network,
                "size": parse_size(size),
                "crop": crop,
                "batch": batch,
            }
            changes |= {"rate": rate, "tiled": tiled, "flip": flip}
            changes |= {"vertical_flip": vertical_flip, "rotation": rotation}
            request = trainer.Request(
                data,
                recipe=_build_recipe(recipe, init, **changes),
                splits=tuple(name.strip() for name in splits.split(",") if name.strip()),
                init=init,
                seed=seed,
                options=DataOptions(layout, classes, images, masks),
                device=device or "cpu",
                threads=threads,
                cuda_graphs=cuda_graphs,
                unlabeled=tuple(unlabeled or ()),
                teacher=teacher,
            )
            request = replace(request, budget=budget or request.budget)
            if not data.exists():  # The trainer would first take seconds to import PyTorch.
                raise DataError(f"{data}: no such directory.")
            result = trainer.train(
                request,
                out,
                report=display.report_status,
                report_stage=display.report_stage,
                opener=opener,
            )
        elif data:
            raise OptionError("Give --out RUN, a new directory for the run.")
        else:
            raise OptionError("Give DATA and --out RUN for a new run, or --resume RUN.")
    if is_leader:
        _print_result(result, as_json)


def _build_recipe(name: str, init: str | None, **changes: Any) -> "Recipe":
    from eadnet.training.config import NO_INIT, RECIPES

    if name not in RECIPES:
        raise OptionError(f"There is no recipe {name!r}. Choose from {', '.join(RECIPES)}.")
    if name == "paper" and (
        init not in (None, NO_INIT) or changes["network"] not in (None, "paper")
    ):
        raise OptionError("--recipe paper trains the paper's network from scratch.")
    return replace(RECIPES[name], **{k: v for k, v in changes.items() if v is not None})


def _refuse_new_settings(context: typer.Context) -> None:
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        is_allowed = parameter.name in _RESUME_PARAMETERS
        if source and source.name == "COMMANDLINE" and not is_allowed:
            name = "DATA" if parameter.name == "data" else parameter.opts[0]
            raise OptionError(f"--resume keeps the run's own settings. Leave out {name}.")


class _ProgressDisplay:
    """A progress bar on a terminal, and otherwise a line for each 10% of the run."""

    def __init__(self, is_visible: bool) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._console = Console(
            stderr=True, quiet=not is_visible, markup=False, highlight=False, soft_wrap=True
        )
        columns = BarColumn(20), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=2)
        self._task = self._bar.add_task("", total=1)
        self._last_line_key: object = None
        self._has_described_run = False

    def report_stage(self, description: str, progress: float) -> None:
        self._update(f"{progress:4.0%}  {description}", progress, (description, int(4 * progress)))

    def report_status(self, status: "Status") -> None:
        if not self._has_described_run:
            self._has_described_run = True
            self._console.print(_describe_run(status))
        self._update(_format_status(status), status.progress, int(10 * status.progress))

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _update(self, text: str, progress: float, line_key: object) -> None:
        """Without a terminal, print `text` only if `line_key` has changed."""
        if self._console.is_terminal:
            self._bar.update(self._task, completed=progress, description=text)
            self._bar.start()
        elif line_key != self._last_line_key:
            self._console.print(text)
        self._last_line_key = line_key


@contextmanager
def _show_progress(run: Path | None, *, is_visible: bool) -> Iterator[_ProgressDisplay]:
    """Yield a display, and turn Ctrl-C into the command that resumes `run`."""
    try:
        with closing(_ProgressDisplay(is_visible)) as display:
            yield display
    except KeyboardInterrupt:
        if is_visible:
            command = f"eadnet train --resume {shlex.quote(str(run))}"
            print_diagnostic(f"continue with: {command}", "stopped")
        sys.exit(130)


def _describe_run(status: "Status") -> str:
    recipe = status.recipe
    return (
        f"Training {escape_control_characters(recipe.network)} at size {recipe.size}, "
        f"on batches of {recipe.batch} "
        f"crops of {recipe.crop}, at a rate of {recipe.rate}, with {status.backend_name}."
    )


def _format_status(status: "Status") -> str:
    score = ""
    if status.val_miou is not None:
        score = f", mIoU {status.val_miou:.1f}"
        score += f" on {status.val_image_count} val images" if status.val_image_count else " on val"
    left = timedelta(seconds=round(status.seconds_left))
    return f"{status.progress:4.0%}  step {status.step}, loss {status.loss:.3f}{score}, {left} left"


def _print_result(result: "TrainingResult", as_json: bool) -> None:
    from eadnet.model.summary import summarise

    provenance = result.model.provenance
    steps, val = provenance.recipe.get("steps"), provenance.scores.get("val")
    initial_miou = provenance.recipe.get("initial_miou")
    for notice in result.notices:
        print_diagnostic(notice, "warning")
    if as_json:
        fields = {"model": str(result.path), "steps": steps, "val": val}
        print_json(fields | {"initial_miou": initial_miou})
        return
    if val:
        rows = [*val["iou"].items(), (f"mean, on {val['images']} images", val["miou"])]
        if initial_miou is not None:
            rows.append(("mean before this run", initial_miou))
        cells = [(name, "-" if iou is None else f"{iou:.1f}") for name, iou in rows]
        print_table(cells, ("class", "val IoU in float32"))
    int8 = describe_int8(summarise(result.model)["int8"])
    teacher_rows = []
    if teacher := provenance.recipe.get("teacher"):
        frame_count = provenance.recipe.get("model_labelled_frames", 0)
        teacher_rows = [("teacher", f"{teacher}, with {frame_count:,} model-labelled frames")]
    print_table([("steps", steps), *teacher_rows, ("int8", int8), ("model", result.path)])
