import numpy as np
import pytest
import torch
from PIL import Image

CLASSES = ("ground", "red box", "blue box")


def draw_boxes(rng, size_hw=(48, 64)):
    """Return an image of two boxes on noise, and its labels. A few dozen steps can learn this."""
    labels = np.zeros(size_hw, np.uint8)
    for class_id in (1, 2):
        top, left = rng.integers(np.subtract(size_hw, 20))
        labels[top : top + 20, left : left + 20] = class_id
    colors = np.array([(110, 110, 110), (210, 40, 40), (40, 40, 210)])
    return (colors[labels] + rng.integers(-30, 30, (*size_hw, 3))).astype(np.uint8), labels


def write_boxes(root, classes=CLASSES, train_count=16):
    rng = np.random.default_rng(0)
    for split, image_count in (("train", train_count), ("val", 5)):
        for kind in ("images", "masks"):
            (root / kind / split).mkdir(parents=True)
        for index in range(image_count):
            for kind, array in zip(("images", "masks"), draw_boxes(rng), strict=True):
                Image.fromarray(array).save(root / kind / split / f"{split}{index}.png")
    (root / "classes.txt").write_text("\n".join(classes))
    return root


@pytest.fixture(scope="session")
def boxes(tmp_path_factory):
    """A small data set, which tests must not modify."""
    return write_boxes(tmp_path_factory.mktemp("boxes"))


@pytest.fixture
def make_boxes(tmp_path):
    return lambda **options: write_boxes(tmp_path / "data", **options)


@pytest.fixture(autouse=True)
def use_one_thread():
    """On tensors this small, more threads only add synchronization, above all on a busy machine."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(previous_thread_count)
