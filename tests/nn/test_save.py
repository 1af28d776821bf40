import numpy as np
import pytest
import torch
from random_models import make_noise_image, to_batch

import eadnet
from eadnet import nn
from eadnet.model.bands import Bands
from eadnet.model.file import read_model, remove_classes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", ["paper", "pyramid"])
def test_saved_network_gives_the_same_labels(path, name):
    torch.manual_seed(0)
    network, image = nn.EADNet(3, name), make_noise_image((40, 56))
    network(to_batch(image))  # Updates the BatchNorm statistics.
    nn.save(network, path, classes=["soil", "crop", "weed"])
    assert network.training
    segmenter = eadnet.load(path, precision="float32")
    assert (segmenter.classes, segmenter.size) == (("soil", "crop", "weed"), "native")
    assert segmenter.model.network == name
    expected = network.eval()(to_batch(image))[0].argmax(0).numpy()
    assert (segmenter(image).labels == expected).mean() > 0.999


def test_loaded_network_keeps_its_metadata_and_license_but_not_its_scores(path):
    nn.save(nn.load("camvid"), path)
    actual, source = read_model(path), read_model("camvid")
    assert (actual.classes, actual.colours, actual.size) == (
        source.classes,
        source.colours,
        source.size,
    )
    assert actual.provenance.license == source.provenance.license != ""
    assert not actual.provenance.scores
    assert actual.calibration is None
    np.testing.assert_equal(dict(actual.weights), dict(source.weights))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "classes must be a list"),
        ({"classes": "abc"}, "classes must be a list"),
        ({"classes": ["a", "b"]}, "2 classes"),
        ({"classes": ["a", "b", "c"], "size": (480, 640)}, "size must be"),
    ],
)
def test_invalid_arguments_write_nothing(path, arguments, message):
    with pytest.raises(eadnet.EadnetError, match=message):
        nn.save(nn.EADNet(3), path, **arguments)
    assert not path.exists()


def test_four_band_network_records_its_bands(path):
    network, bands = nn.EADNet(2, "pyramid", image_channels=4), Bands("uint16", ((0, 4095),) * 4)
    assert network(torch.rand(2, 4, 20, 30)).shape == (2, 2, 20, 30)
    nn.save(network, path, classes=["soil", "crop"], size=256, bands=bands)
    model = read_model(path)
    assert (model.bands, model.size, model.network) == (bands, 256, "pyramid")


def test_pretrained_start_gets_a_new_classifier(path):
    start = remove_classes(read_model("camvid"))
    with pytest.raises(eadnet.EadnetError, match="needs a classifier"):
        nn.load(start)
    nn.save(nn.load(start, classes=2), path, classes=["soil", "crop"])
    weights = read_model(path).weights
    assert len(weights["classifier.conv.bias"]) == 2
    np.testing.assert_array_equal(
        weights["smooth.conv.weight"], start.weights["smooth.conv.weight"]
    )


def test_other_modules_are_refused(path):
    with pytest.raises(eadnet.EadnetError, match="must be an EADNet"):
        nn.save(torch.nn.Sequential(nn.EADNet(2)), path, classes=["a", "b"])
