import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import calibrate_model, make_noise_image, make_random_model

import eadnet
from eadnet import ModelError
from eadnet.model import file
from eadnet.model.architecture import IMAGE, Block, ConcatConv, Depthwise, Pointwise
from eadnet.model.bands import Bands
from eadnet.model.file import Provenance, read_model, remove_classes, write_model
from eadnet.model.geometry import TrainingScale

TINY_ARCHITECTURE = (ConcatConv("down", IMAGE, 16), Pointwise("classifier", ("down",), 2))


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    write_model(make_random_model(TINY_ARCHITECTURE, 2), path)
    return path


def test_model_round_trips(tmp_path):
    model = replace(
        calibrate_model(make_random_model("pyramid", 3), make_noise_image((20, 20))),
        classes=("straße", "<b>1</b>", "true"),
        size=240,
        provenance=Provenance("mine", "MIT", {"rate": 0.1}, {"val": {"miou": 1.5}}),
    )
    write_model(model, tmp_path / "model.safetensors")
    actual = read_model(tmp_path)
    for name in ("network", "architecture", "classes", "colours", "size", "provenance"):
        assert getattr(actual, name) == getattr(model, name)
    np.testing.assert_equal(dict(actual.weights), dict(model.weights))
    np.testing.assert_equal(dict(actual.calibration.ranges), dict(model.calibration.ranges))
    assert actual.calibration.trusted


def test_bands_training_scale_and_digests_round_trip(tmp_path):
    model = replace(
        make_random_model(bands=Bands("uint16", ((0, 4095),) * 3 + ((7.5, 900),))),
        training_scale=TrainingScale(256, is_tiled=True),
        provenance=Provenance(trained_digests=frozenset({0, 5, 2**64 - 1})),
    )
    write_model(model, tmp_path / "model.safetensors")
    actual = read_model(tmp_path)
    for name in ("architecture", "bands", "training_scale", "provenance"):
        assert getattr(actual, name) == getattr(model, name)
    with pytest.raises(ModelError, match="reads 4 channels"):
        replace(model, bands=Bands())


def test_a_model_without_classes_round_trips_but_cannot_segment(tmp_path):
    write_model(remove_classes(make_random_model()), tmp_path / "model.safetensors")
    assert read_model(tmp_path).classes == ()
    with pytest.raises(ModelError, match=r"no classes.*eadnet train"):
        eadnet.load(tmp_path)


def test_duplicate_class_names_are_not_written(tmp_path):
    model = replace(make_random_model(TINY_ARCHITECTURE, 2), classes=("weed", "weed"))
    with pytest.raises(ModelError, match="'weed' is repeated"):
        write_model(model, tmp_path / "model.safetensors")


@settings(max_examples=300)
@given(data=st.data())
def test_corruption_is_rejected_or_has_no_effect(model_path, data):
    content = model_path.read_bytes()
    offset = data.draw(st.integers(0, len(content) - 1))
    flipped = (
        content[:offset]
        + bytes([content[offset] ^ data.draw(st.integers(1, 255))])
        + content[offset + 1 :]
    )
    damaged_path = model_path.with_name("damaged.safetensors")
    damaged_path.write_bytes(data.draw(st.sampled_from([content[:offset], flipped])))
    try:
        actual = read_model(damaged_path)
    except ModelError as error:
        assert str(error).startswith(str(damaged_path))
    else:
        np.testing.assert_equal(dict(actual.weights), dict(read_model(model_path).weights))
        assert actual.classes == read_model(model_path).classes


def test_newer_format_version_requests_an_upgrade(tmp_path):
    header = json.dumps({"format": file.FORMAT_VERSION + 1})
    safetensors.numpy.save_file({}, tmp_path / "new", {"eadnet": header})
    with pytest.raises(ModelError, match="Upgrade eadnet"):
        read_model(tmp_path / "new")


def test_errors_distinguish_foreign_and_missing_files(tmp_path):
    safetensors.numpy.save_file({"w": np.zeros(3)}, tmp_path / "other")
    with pytest.raises(ModelError, match="no eadnet metadata"):
        read_model(tmp_path / "other")
    with pytest.raises(ModelError, match=r"no such model file.*camvid-paper"):
        read_model("camvid_paper")


@pytest.mark.parametrize(
    "middle_layer",
    [
        Block("middle", "down", 1),
        Depthwise("middle", "down", 3),
        Depthwise("middle", IMAGE, 1),
        Depthwise("middle", "nowhere", 1),
        Depthwise("down", "down", 1),
        Pointwise("middle", ("down",), 17),
        Pointwise("middle", (), 16),
        Pointwise("middle", ("down", IMAGE), 16),
        ConcatConv("middle", "down", 32),
    ],
)
def test_unsupported_architectures_are_rejected(middle_layer):
    architecture = (
        TINY_ARCHITECTURE[0],
        middle_layer,
        Pointwise("classifier", (middle_layer.name,), 2),
    )
    with pytest.raises(ModelError, match="Layer"):
        replace(make_random_model(TINY_ARCHITECTURE, 2), architecture=architecture)


@pytest.mark.parametrize(
    ("name", "value"), [("down.conv.bias", np.nan), ("down.norm.running_var", -1)]
)
def test_weights_that_would_give_nan_are_rejected(name, value):
    model = make_random_model(TINY_ARCHITECTURE, 2)
    with pytest.raises(ModelError, match=name):
        replace(model, weights={**model.weights, name: np.full_like(model.weights[name], value)})


def test_failed_write_keeps_the_existing_file(model_path, monkeypatch):
    before = {path: path.read_bytes() for path in model_path.parent.iterdir()}

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_model(make_random_model(TINY_ARCHITECTURE, 2, seed=1), model_path)
    assert {path: path.read_bytes() for path in model_path.parent.iterdir()} == before


def test_format_1_file_gives_the_same_confidence():
    """Never regenerate this file: it represents the files that users have kept."""
    segmenter = eadnet.load(Path(__file__).with_name("format-1.safetensors"), "native", "float32")
    assert (segmenter.classes, segmenter.model.size) == (("floor", "wall", "tür"), 32)
    image = (np.arange(16 * 32 * 3) * 7).astype(np.uint8).reshape(16, 32, 3)
    assert segmenter(image).confidence.sum() == pytest.approx(259.974, abs=0.01)
    assert eadnet.load(segmenter.model).precision == "int8"


@pytest.mark.parametrize("depth", [1500, 1_000_000])
def test_deeply_nested_metadata_is_a_model_error(tmp_path, depth):
    header = '{"format": 1, "checksum": 0, "provenance": ' + "[" * depth + "]" * depth + "}"
    safetensors.numpy.save_file({}, tmp_path / "nested", {"eadnet": header})
    with pytest.raises(ModelError, match="damaged"):
        read_model(tmp_path / "nested")


def test_provenance_that_is_not_json_is_a_model_error(tmp_path):
    model = replace(
        make_random_model(TINY_ARCHITECTURE, 2), provenance=Provenance(recipe={"a": {1}})
    )
    with pytest.raises(ModelError, match="JSON"):
        write_model(model, tmp_path / "model.safetensors")


def test_unfinished_run_gives_its_latest_weights_with_a_warning(tmp_path):
    (tmp_path / "request.json").touch()
    with pytest.raises(ModelError, match="--resume"):
        read_model(tmp_path)
    write_model(make_random_model(TINY_ARCHITECTURE, 2), tmp_path / "latest.safetensors")
    with pytest.warns(UserWarning, match="unfinished.*--resume"):
        assert len(read_model(tmp_path).classes) == 2
