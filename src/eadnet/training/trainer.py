"""The public training functions. Under `torchrun`, every process must call them.

This module does not import PyTorch, so that a run's request is saved before that slow import.
The loop itself is `eadnet.training.loop.Trainer`.
"""

import os
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

from eadnet.datasets import Dataset, open_dataset
from eadnet.errors import OptionError, require_extra
from eadnet.model.file import read_model
from eadnet.training.config import RECIPES, Budget, Phase, Recipe, Request, TrainingError
from eadnet.training.run_directory import RunDirectory
from eadnet.training.status import StageCallback, Status, TrainingResult

__all__ = [
    "RECIPES",
    "Budget",
    "Phase",
    "Recipe",
    "Request",
    "Status",
    "TrainingError",
    "TrainingResult",
    "is_leader",
    "resume",
    "train",
    "train_or_resume",
]

StatusCallback = Callable[[Status], None]
DatasetOpener = Callable[..., Dataset]


def train(
    request: Request,
    out: str | os.PathLike[str],
    *,
    report: StatusCallback = lambda status: None,
    report_stage: StageCallback = lambda description, progress: None,
    opener: DatasetOpener = open_dataset,
) -> TrainingResult:
    """Train a model. A budget in minutes covers this whole call.

    out: a new or empty directory for the run's files.
    report: called after each step.
    report_stage: called while a teacher runs, before the first step.
    opener: replaces `eadnet.datasets.open_dataset`, and takes the same arguments.
    """
    start_time, run = time.monotonic(), RunDirectory(Path(out))
    with run.create(request) if is_leader() else nullcontext():
        return _run_trainer(
            request, run, report, report_stage, opener, start_time, is_prepared=False
        )


def resume(
    run_directory: str | os.PathLike[str],
    *,
    device: str | None = None,
    threads: int | None = None,
    budget: Budget | None = None,
    batch: int | None = None,
    report: StatusCallback = lambda status: None,
    report_stage: StageCallback = lambda description, progress: None,
    opener: DatasetOpener = open_dataset,
) -> TrainingResult:
    """Spend the rest of a run's budget. A finished run is unchanged unless `budget` extends it.

    device, threads: override the run's own, for this call.
    budget: a larger total for the run, in the same unit. The schedule continues from the fraction
        of it that is already spent, and a finished model is kept as model-N.safetensors.
    batch: a new batch size, for example after running out of memory.
    report, report_stage, opener: as in `train`.
    """
    start_time, run = time.monotonic(), RunDirectory(Path(run_directory))
    stored_request = run.read_request()
    request = _update_request(stored_request, budget, batch)
    is_extended = request.budget != stored_request.budget
    with run.lock() if is_leader() else nullcontext():
        if run.model_path.exists() and not is_extended:
            return TrainingResult(run.model_path, read_model(run.model_path), None)
        is_prepared = run.frames_path.exists() or run.checkpoint_path.exists()
        if run.model_path.exists() and not run.checkpoint_path.exists():
            raise TrainingError(
                f"{run.path}: cannot be extended without {run.checkpoint_path.name}. Start a new "
                "run with this one as --init."
            )
        if is_leader() and request != stored_request:
            if run.model_path.exists():
                run.archive_model()
            run.write_request(request)
        request = replace(
            request, device=device or request.device, threads=threads or request.threads
        )
        return _run_trainer(request, run, report, report_stage, opener, start_time, is_prepared)


def train_or_resume(
    request: Request,
    out: str | os.PathLike[str],
    *,
    report: StatusCallback = lambda status: None,
    report_stage: StageCallback = lambda description, progress: None,
    opener: DatasetOpener = open_dataset,
) -> TrainingResult:
    """Call `resume` if `out` holds a run, and otherwise `train`."""
    if RunDirectory(Path(out)).request_path.exists():
        return resume(out, report=report, report_stage=report_stage, opener=opener)
    return train(request, out, report=report, report_stage=report_stage, opener=opener)


def is_leader() -> bool:
    """Return whether this is the process of rank 0, which writes the run's files."""
    return os.environ.get("RANK", "0") == "0"


def _update_request(request: Request, budget: Budget | None, batch: int | None) -> Request:
    if batch is not None:
        request = replace(request, recipe=replace(request.recipe, batch=batch))
    if budget is None:
        return request
    old = request.budget
    if (budget.minutes or 0) < (old.minutes or 0) or (budget.epochs or 0) < (old.epochs or 0):
        option, amount = ("--minutes", old.minutes) if old.minutes else ("--epochs", old.epochs)
        raise OptionError(
            f"The run's budget is {option} {amount:g}. To extend it, give {option} with a larger "
            "total."
        )
    return replace(request, budget=budget)


def _run_trainer(
    request: Request,
    run: RunDirectory,
    report: StatusCallback,
    report_stage: StageCallback,
    opener: DatasetOpener,
    start_time: float,
    is_prepared: bool,
) -> TrainingResult:
    with require_extra("train"):
        from eadnet.training.distributed import init_distributed
        from eadnet.training.loop import Trainer
        from eadnet.training.preparation import prepare_run
        from eadnet.training.teacher.stage import add_teacher_outputs, find_teacher_inputs

    with init_distributed(request.device, request.threads) as context:
        teacher_inputs = find_teacher_inputs(request, run, context)
        setup = prepare_run(request, run, context, opener, is_prepared)
        setup = add_teacher_outputs(setup, teacher_inputs, run, context, report_stage)
        with closing(Trainer(setup, run, context, start_time)) as trainer:
            return trainer.train(report)
