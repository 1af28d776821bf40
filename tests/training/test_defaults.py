"""The recipe fields that are chosen from the data."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from eadnet.datasets import Dataset, Sample, Statistics
from eadnet.errors import OptionError
from eadnet.training.config import Budget, Recipe
from eadnet.training.defaults import resolve_recipe


def resolve_for_labels(labels, classes=("a", "b"), recipe=None, on_accelerator=False, world_size=1):
    statistics = {"train": Statistics((1, 1), 0, {labels.shape: 1})}
    splits = {"train": (Sample("unread.png", lambda: labels),)}
    dataset = Dataset(Path(), "masks", classes, (), splits, counted=statistics)
    options = {"on_accelerator": on_accelerator, "world_size": world_size}
    return resolve_recipe(recipe or Recipe(tiled=False), dataset, ["train"], None, **options)


@pytest.mark.parametrize(
    ("side", "thickness", "on_accelerator", "expected"),
    [
        (20, 5, False, (20, 32)),
        (100, 30, False, (100, 96)),
        (360, 1, False, (360, 256)),
        (1200, 200, False, (384, 256)),
        (1200, 200, True, (720, 512)),
        (1200, 6, False, (608, 256)),
        (1200, 2, False, (1200, 256)),
    ],
)
def test_size_preserves_thin_classes_and_never_upscales(side, thickness, on_accelerator, expected):
    labels = np.zeros((side, side + 10), np.uint8)
    labels[:, 10 : 10 + thickness] = 1
    recipe = resolve_for_labels(labels, on_accelerator=on_accelerator)
    assert (recipe.size, recipe.crop) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("left_lane", False), ("Turn Right", False), ("laneLeft", False), ("bright", True)],
)
def test_left_or_right_in_a_class_name_disables_flipping(name, expected):
    assert resolve_for_labels(np.zeros((8, 8), np.uint8), ("road", name)).flip is expected


def test_batch_size_is_global_and_divisible_by_the_world_size():
    labels = np.zeros((8, 8), np.uint8)
    assert [resolve_for_labels(labels, world_size=size).batch for size in (1, 2, 3)] == [4, 4, 6]
    with pytest.raises(OptionError, match="cannot be split"):
        resolve_for_labels(labels, recipe=Recipe(batch=5, tiled=False), world_size=2)


def make_dataset(samples, size_hw):
    statistics = {"train": Statistics((1, 1), 0, {size_hw: len(samples)})}
    return Dataset(Path(), "masks", ("a", "b"), (), {"train": tuple(samples)}, counted=statistics)


def resolve_for_dataset(dataset, tiled=None):
    return resolve_recipe(
        Recipe(tiled=tiled), dataset, ["train"], None, on_accelerator=False, world_size=1
    )


def test_thin_class_in_few_images_is_measured_at_any_index():
    empty, cracked = np.zeros((2, 600, 600), np.uint8)
    cracked[:, 10:12] = 1
    for index in (0, 1, 95):
        samples = [Sample("unread.png", lambda: empty, b"\0")] * 96
        samples[index] = Sample("unread.png", lambda: cracked, b"\0\1")
        assert resolve_for_dataset(make_dataset(samples, (600, 600)), tiled=False).size == 600


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("map_x{0}_y512", True),
        ("row{0}_col3", True),
        ("Tile_{0}_7", True),
        ("tile_{0}", False),
        ("IMG_20270101_12000{0}", False),
    ],
)
def test_equal_images_with_grid_positions_in_their_names_are_tiles(tmp_path, pattern, expected):
    paths = [tmp_path / f"{pattern.format(index)}.png" for index in range(3)]
    for path in paths:
        Image.new("RGB", (64, 64)).save(path)
    dataset = make_dataset([Sample(str(path), None) for path in paths], (64, 64))
    assert resolve_for_dataset(dataset).tiled is expected


def test_a_budget_without_an_amount_asks_for_one():
    with pytest.raises(OptionError, match=r"in minutes or in epochs\.$"):
        Budget()
