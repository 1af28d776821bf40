"""The pretrained start, and the classifier that is fitted on its features."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import eadnet
from eadnet import nn
from eadnet.datasets import open_dataset
from eadnet.media.images import read_image
from eadnet.media.sample import load_sample
from eadnet.model.file import read_model
from eadnet.training import linear_probe
from eadnet.training.trainer import Budget, Recipe, Request, train


def read_start(data, directory, **options):
    train(Request(data, Budget(epochs=1), threads=1, **options), directory)
    return read_model(directory / "start.safetensors")


@pytest.mark.parametrize("seed", range(3))
def test_logistic_regression_separates_classes_at_any_scale_and_offset(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (600,), generator=generator)
    features = 8 * functional.one_hot(labels, 5) + torch.randn(600, 5, generator=generator)
    features = features * 10.0 ** (seed - 1) + 50 * seed
    weight, bias = linear_probe.fit_logistic_regression(features, labels, torch.ones(4))
    logits = functional.linear(features, weight, bias)
    assert logits.isfinite().all()  # Class 3 has no points.
    assert (logits.argmax(1) == labels).all()


def test_logistic_regression_of_constant_features_gives_the_weighted_class_frequencies():
    labels = torch.tensor([0] * 90 + [1] * 10)
    class_weights = torch.tensor([1.0, 3.0])
    weight, bias = linear_probe.fit_logistic_regression(torch.ones(100, 4), labels, class_weights)
    assert (weight.sum(1) + bias).softmax(0).tolist() == pytest.approx([0.75, 0.25], abs=0.01)


def test_new_classifier_is_fitted_before_the_first_step(boxes, tmp_path):
    network = nn.load(read_start(boxes, tmp_path)).train()
    samples = open_dataset(boxes).splits["val"]
    images = torch.tensor(np.stack([read_image(sample.image_path) for sample in samples]))
    predictions = network(images.permute(0, 3, 1, 2) / 255).argmax(1).numpy()
    labels = np.stack([sample.read_labels() for sample in samples])
    assert min((predictions[labels == class_id] == class_id).mean() for class_id in range(3)) > 0.5


def test_known_class_keeps_its_row(make_boxes, tmp_path):
    start = read_start(make_boxes(classes=("road", "red", "blue")), tmp_path / "run", init="camvid")
    camvid, name = read_model("camvid"), "classifier.conv.weight"
    assert (start.weights[name][0] == camvid.weights[name][camvid.classes.index("road")]).all()


@torch.no_grad()
def test_base_features_of_a_crop_stay_near_those_of_the_whole_image():
    """Weights that were pretrained on small crops alone give a ratio of about 17."""
    network = nn.load("base", classes=1)
    network.classifier.conv = torch.nn.Identity()
    image = torch.tensor(load_sample((480, 640))).permute(2, 0, 1)[None] / 255
    from_image = network.coarse_logits(image)[..., 36:84, 56:104]
    from_crop = network.coarse_logits(image[..., 144:336, 224:416])
    assert (from_image - from_crop).square().mean() / from_crop.var((2, 3)).mean() < 4


@pytest.mark.parametrize(
    ("init", "classes", "is_zeroed"),
    [("base", None, True), ("none", None, True), ("camvid", ("road", "red", "blue"), False)],
)
def test_taps_beyond_half_the_crop_start_at_zero(init, classes, is_zeroed, make_boxes, tmp_path):
    data = make_boxes(classes=classes) if classes else make_boxes()
    weights = read_start(data, tmp_path / "run", init=init, recipe=Recipe(crop=64)).weights
    # At 1/16 scale, branches 1 and 2 of this block read 16 and 32 pixels away.
    near, far = (weights[f"block16_1.branches.{i}.vertical.weight"][:, 0, :, 0] for i in (1, 2))
    assert near.all() and far[:, 1].all()
    assert (far[:, ::2] == 0).all() == is_zeroed


def test_model_of_small_tiles_segments_a_larger_map(boxes, tmp_path):
    """If the distant taps keep the values of `base`, most of the map is labeled wrongly."""
    request = Request(boxes, Budget(epochs=30), Recipe(tiled=True), threads=1)
    segmenter = eadnet.load(train(request, tmp_path).model, precision="float32", threads=1)
    tile = open_dataset(boxes).splits["val"][0]
    labels = segmenter(np.tile(read_image(tile.image_path), (6, 5, 1))).labels
    assert (labels == np.tile(tile.read_labels(), (6, 5))).mean() > 0.85
