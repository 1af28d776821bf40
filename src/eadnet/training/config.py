"""The settings of a run: its data, its budget and its recipe."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from eadnet.datasets.dataset import DataOptions
from eadnet.errors import EadnetError, OptionError
from eadnet.model.geometry import SIZE_MULTIPLE, Size, check_size

DEFAULT_MINUTES = 10
MIN_CROP, MAX_CROP = 32, 4096
MAX_BATCH = 4096
POLY_EXPONENT = 0.9
NO_INIT = "none"
"""The value of `Request.init` for random weights."""


class TrainingError(EadnetError):
    """A run cannot start, resume or continue."""


@dataclass(frozen=True)
class Budget:
    """The length of a run: `minutes` in total, or `epochs` of one crop per training image."""

    minutes: float | None = None
    epochs: int | None = None

    def __post_init__(self) -> None:
        amounts = [amount for amount in (self.minutes, self.epochs) if amount is not None]
        if not amounts:
            raise OptionError("Give a budget in minutes or in epochs.")
        if len(amounts) > 1:
            raise OptionError("Give a budget in minutes or in epochs, not both.")
        if not 0 < amounts[0] < math.inf:
            raise OptionError(f"The budget must be more than zero, not {amounts[0]}.")


@dataclass(frozen=True)
class Phase:
    """A part of a run, which ends when the run's progress reaches `until`.

    `zoom` multiplies the working size, `crop` the crop's side, and `jitter` the strength of the
    augmentation.
    """

    until: float = 1
    zoom: float = 1
    crop: float = 1
    jitter: float = 1


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters. `defaults.resolve_recipe` fills in the fields that are None."""

    network: str | None = None
    size: Size | None = None
    crop: int | None = None
    """The side of a square crop, in pixels at the working size."""
    batch: int | None = None
    """The number of crops in a step, over all processes."""
    tiled: bool | None = None
    """Whether the images are tiles of larger images, whose scale inference must then keep."""

    optimiser: Literal["muon", "adam"] = "muon"
    rate: float | None = None
    """The peak learning rate. By default it is lower the better the initial model already is."""
    adam_lr_ratio: float = 0.5
    """With Muon, the learning rate of the Adam parameters as a fraction of `rate`."""
    weight_decay: float = 0.05
    warm_up_steps: int = 50
    residual_scale_init: float = 0.1
    """The initial scale of each block's last BatchNorm."""
    balanced_loss: bool = True
    """Whether to weight the classes and add a soft IoU loss to the cross-entropy."""
    logit_adjustment: float = 0.5
    """Class weights enlarge the predicted area of rare classes. To correct that, this multiple of
    log(class weight) is subtracted from each class's logit."""
    match_areas: bool = True
    """Whether to finish by fitting the logits' bias, so that predicted areas match the labels."""
    distillation_weight: float = 4
    """The weight of the mean squared error on the teacher's features, in a run that has them."""

    scales: tuple[float, float] = (0.75, 1.5)
    """The range of the random scale factor, which is drawn log-uniformly."""
    aspect_jitter: float = 0.1
    """The largest log factor by which a crop's height grows and width shrinks, or vice versa."""
    flip: bool | None = None
    """Whether to mirror half of the crops horizontally."""
    vertical_flip: bool = False
    """Whether to mirror half of the crops vertically."""
    rotation: float = 0
    """The largest angle by which a crop is rotated in either direction, in degrees up to 180."""
    rare_class_crop_prob: float = 0.5
    """The probability of positioning a crop on a rare class. If it is positive, images that
    contain a rare class are also sampled more often."""
    copy_paste_prob: float = 0.5
    """The probability of pasting the rare classes of another image over a crop."""
    camera_jitter: float = 1
    """The strength of the changes in exposure, color, sharpness, noise and compression."""
    blur_prob: float = 0.15
    """The probability of blurring or sharpening a crop, at a `camera_jitter` of 1."""
    jpeg_prob: float = 0.15
    """The probability of compressing a crop as a JPEG, at a `camera_jitter` of 1."""
    phases: tuple[Phase, ...] = (
        # Low resolution first makes early steps cheap. Large crops last reduce the fraction of
        # pixels near a border to about that of a whole image.
        Phase(0.25, zoom=0.6, crop=0.625),
        Phase(0.55, zoom=0.8, crop=0.75),
        Phase(0.88),
        Phase(1, crop=1.375, jitter=0.5),
    )
    bn_update_steps: int = 24
    """The number of batches on which BatchNorm statistics are recomputed after the last step."""

    def __post_init__(self) -> None:
        if self.size is not None:
            check_size(self.size)
        if self.crop is not None and not MIN_CROP <= self.crop <= MAX_CROP:
            raise OptionError(f"The crop must be {MIN_CROP} to {MAX_CROP} pixels, not {self.crop}.")
        if self.batch is not None and not 1 <= self.batch <= MAX_BATCH:
            raise OptionError(f"The batch must hold 1 to {MAX_BATCH} crops, not {self.batch}.")
        if not 0 <= self.rotation <= 180:
            raise OptionError(f"The rotation must be 0 to 180 degrees, not {self.rotation}.")
        if self.rate is not None and not 0 < self.rate < math.inf:
            raise OptionError(f"The learning rate must be more than zero, not {self.rate}.")

    def get_phase(self, progress: float) -> Phase:
        """Return the phase that contains `progress`, which is in [0, 1]."""
        return next((phase for phase in self.phases if progress < phase.until), self.phases[-1])

    def get_crop_side(self, phase: Phase) -> int:
        """Return the side of the crops in `phase`, in pixels."""
        assert self.crop
        return max(MIN_CROP, round(self.crop * phase.crop / SIZE_MULTIPLE) * SIZE_MULTIPLE)

    def get_learning_rate(self, step: int, progress: float) -> float:
        """Return the rate of the paper's polynomial schedule, after a linear warm-up."""
        assert self.rate
        warm_up_factor = min(1, (step + 1) / (self.warm_up_steps + 1))
        return self.rate * warm_up_factor * math.pow(max(0, 1 - progress), POLY_EXPONENT)


RECIPES = {
    "default": Recipe(),
    # The paper does not state its learning rate, batch size, crop size or augmentation.
    "paper": Recipe(
        network="paper",
        optimiser="adam",
        rate=0.001,
        weight_decay=0,
        warm_up_steps=0,
        residual_scale_init=1,
        balanced_loss=False,
        logit_adjustment=0,
        match_areas=False,
        aspect_jitter=0,
        rare_class_crop_prob=0,
        copy_paste_prob=0,
        camera_jitter=0,
        phases=(Phase(),),
        bn_update_steps=0,
    ),
}


@dataclass(frozen=True)
class Request:
    """Everything that the caller specifies about a run."""

    data: str | os.PathLike[str]
    budget: Budget = field(default_factory=lambda: Budget(minutes=DEFAULT_MINUTES))
    recipe: Recipe = field(default_factory=Recipe)
    splits: tuple[str, ...] = ("train",)
    """The splits to train on."""
    init: str | os.PathLike[str] | None = None
    """The model to start from, or NO_INIT. The default is "base" if it has the recipe's network."""
    seed: int = 0
    options: DataOptions = field(default_factory=DataOptions)
    device: str = "cpu"
    threads: int | None = None
    cuda_graphs: bool = False
    unlabeled: Sequence[str | os.PathLike[str]] = ()
    """Images, directories and videos without labels, which the teacher labels."""
    teacher: str | os.PathLike[str] | None = None
    """A DINOv2's directory or Hugging Face name. With `unlabeled`, the device selects a default."""
    stored_teacher_features: str | None = None
    """The file that a run of format 1 was given as --hints. Only its migration sets this."""

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise OptionError(f"The seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        if not self.splits:
            raise OptionError("Name at least one split to train on.")
        if isinstance(self.unlabeled, str | os.PathLike):
            raise OptionError(f"unlabeled must be a list of paths, got {self.unlabeled!r}.")
