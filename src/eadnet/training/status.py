"""What a run reports to its caller."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from eadnet.evaluation import Evaluation
from eadnet.model.file import Model
from eadnet.training.config import Recipe

StageCallback = Callable[[str, float], None]
"""Receives the description of a stage before the first step, and its progress from 0 to 1."""


@dataclass(frozen=True)
class Status:
    """The state of a run after a step."""

    recipe: Recipe
    """The recipe with every default filled in."""
    backend_name: str
    step: int
    """The number of completed steps."""
    progress: float
    """From 0 to 1."""
    seconds_left: float
    loss: float
    val_miou: float | None
    """The latest point of the validation curve, in percent."""
    val_image_count: int | None
    """The number of images that `val_miou` is from. The final score may be from more."""


@dataclass(frozen=True)
class TrainingResult:
    """A finished run."""

    path: Path
    """The model file."""
    model: Model
    evaluation: Evaluation | None
    """The scores on val, or None if val is missing or was trained on."""
    notices: tuple[str, ...] = ()
    """Sentences about the run that the user should read, such as that val peaked early."""
