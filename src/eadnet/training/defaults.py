"""Choosing a recipe's unspecified fields from the data and the device."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eadnet.datasets.dataset import IGNORE, Dataset, Sample, select_evenly
from eadnet.errors import OptionError
from eadnet.media.georeference import read_georeference
from eadnet.model.file import Model
from eadnet.model.geometry import MAX_SIZE, SIZE_MULTIPLE, Size
from eadnet.training.config import MIN_CROP, Recipe


class DeviceDefaults(NamedTuple):
    """The largest default working size and crop, and the default batch size."""

    size: int
    crop: int
    batch: int


CPU_DEFAULTS = DeviceDefaults(size=384, crop=256, batch=4)
ACCELERATOR_DEFAULTS = DeviceDefaults(size=720, crop=512, batch=16)
DEFAULT_NETWORK = "pyramid"
DEFAULT_RATE = 0.016
MIN_FINE_TUNING_RATE = 0.001
FINE_TUNING_MIOU_RANGE = 30, 70
"""The initial mIoU over which the rate falls from DEFAULT_RATE to MIN_FINE_TUNING_RATE."""
MIN_THICKNESS = 3
"""The thinnest class's width in pixels at the working size. Logits are 4 or 8 pixels apart."""
THICKNESS_IMAGE_COUNT = 24
THICKNESS_IMAGES_PER_CLASS = 8
MIN_PERIMETER = 200
"""The perimeter, in pixels, below which a class's thickness estimate is too noisy to use."""

_TILE_NAME = re.compile(
    r"(?<![a-z])(x_?\d+[_-]?y_?\d+|y_?\d+[_-]?x_?\d+|r(ow)?_?\d+[_-]?c(ol)?_?\d+"
    r"|(tile|patch|chip)[_-]?\d+[_-]\d+)",
    re.IGNORECASE,
)
_LEFT_OR_RIGHT = re.compile(
    r"(?<![a-z])(left|right|Left|Right|LEFT|RIGHT)(?![a-z])|(?<=[a-z])(Left|Right)(?![a-z])"
)


def resolve_recipe(
    recipe: Recipe,
    dataset: Dataset,
    splits: Sequence[str],
    init: Model | None,
    *,
    on_accelerator: bool,
    world_size: int,
) -> Recipe:
    """Return `recipe` with no field that is None, for training `init` on `splits` of `dataset`."""
    if init and recipe.network not in (None, init.network):
        raise OptionError(f"--init has the network {init.network!r}, not {recipe.network!r}.")
    if recipe.batch and recipe.batch % world_size:
        raise OptionError(
            f"A batch of {recipe.batch} cannot be split among {world_size} processes."
        )
    defaults = ACCELERATOR_DEFAULTS if on_accelerator else CPU_DEFAULTS
    image_side = get_image_side(dataset, splits)
    init_size = init.size if init and init.classes == dataset.classes else None
    size = recipe.size or init_size or _choose_size(dataset.samples(splits), image_side, defaults)
    working_side = image_side if size == "native" else size
    whole_image_crop = working_side - working_side % SIZE_MULTIPLE
    crop = recipe.crop or max(MIN_CROP, min(defaults.crop, whole_image_crop))
    max_crop_factor = max(1, working_side / crop)  # A larger crop would only add padding.
    phases = (replace(phase, crop=min(phase.crop, max_crop_factor)) for phase in recipe.phases)
    # Flipping would swap classes such as "left lane" and "right lane".
    has_sided_class = any(map(_LEFT_OR_RIGHT.search, dataset.classes))
    return replace(
        recipe,
        network=init.network if init else recipe.network or DEFAULT_NETWORK,
        size=size,
        rate=recipe.rate or DEFAULT_RATE,
        tiled=_is_tiled(dataset, splits, init) if recipe.tiled is None else recipe.tiled,
        crop=crop,
        phases=tuple(phases),
        batch=recipe.batch or world_size * max(2, -(-defaults.batch // world_size)),
        flip=not has_sided_class if recipe.flip is None else recipe.flip,
    )


def adapt_to_initial_score(resolved: Recipe, requested: Recipe, miou: float) -> Recipe:
    """Adapt the defaults in `resolved` to a model that already scores `miou` on the training data.

    A high rate and low-resolution phases would first undo what such a model has learned.
    """
    low, high = FINE_TUNING_MIOU_RANGE
    fraction = min(1, max(0, (miou - low) / (high - low)))
    rate = DEFAULT_RATE * (MIN_FINE_TUNING_RATE / DEFAULT_RATE) ** fraction
    phases = resolved.phases
    if fraction >= 0.5 and requested.phases == Recipe().phases:
        phases = tuple(phase for phase in phases if phase.zoom == 1)
    return replace(resolved, rate=requested.rate or float(f"{rate:.2g}"), phases=phases)


def get_image_side(dataset: Dataset, splits: Sequence[str]) -> int:
    """Return the median short side of the images, in pixels."""
    sizes_hw = Counter(dataset.statistics(splits).sizes_hw).elements()
    return statistics.median_low(map(min, sizes_hw))


def _is_tiled(dataset: Dataset, splits: Sequence[str], init: Model | None) -> bool:
    """Return whether the images are equal tiles: georeferenced, or named by a grid position."""
    samples = dataset.samples(splits)
    if max(dataset.statistics(splits).sizes_hw.values()) < 0.8 * len(samples):
        return False
    return (
        (init is not None and init.tile_side == get_image_side(dataset, splits))
        or all(_TILE_NAME.search(sample.image_path.stem) for sample in samples)
        or all(read_georeference(sample.image_path) for sample in select_evenly(samples, 3))
    )


def _choose_size(samples: Sequence[Sample], image_side: int, defaults: DeviceDefaults) -> Size:
    """Return `image_side`, reduced towards `defaults.size` as far as the thinnest class allows."""
    if image_side <= defaults.size:
        return image_side
    thickness = _measure_min_thickness(_select_covering_classes(samples))
    required_size = SIZE_MULTIPLE * round(MIN_THICKNESS / thickness / SIZE_MULTIPLE)
    return min(image_side, MAX_SIZE, max(defaults.size, required_size))


def _select_covering_classes(samples: Sequence[Sample]) -> list[Sample]:
    """Return evenly spaced samples, plus enough others that several contain each class."""
    indices_by_class = defaultdict(list)
    for index, sample in enumerate(samples):
        for class_id in sample.class_ids:
            indices_by_class[class_id].append(index)
    selected = set(select_evenly(range(len(samples)), THICKNESS_IMAGE_COUNT))
    for indices in sorted(indices_by_class.values(), key=len):
        if len(selected.intersection(indices)) < THICKNESS_IMAGES_PER_CLASS:
            selected.update(select_evenly(indices, THICKNESS_IMAGES_PER_CLASS))
    return [samples[index] for index in sorted(selected)]


def _measure_min_thickness(samples: Sequence[Sample]) -> float:
    """Return the smallest 2 * area / perimeter of any class, as a fraction of the short side."""
    areas, perimeters = np.zeros((2, IGNORE + 1))
    for sample in samples:
        labels = sample.read_labels()
        areas += np.bincount(labels.ravel(), minlength=len(areas)) / min(labels.shape)
        for first, second in ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])):
            is_edge = first != second
            edge_labels = np.append(first[is_edge], second[is_edge])
            perimeters += np.bincount(edge_labels, minlength=len(areas))
    class_ids = np.flatnonzero(perimeters[:IGNORE] >= MIN_PERIMETER)
    return float(np.min(2 * areas[class_ids] / perimeters[class_ids], initial=1))
