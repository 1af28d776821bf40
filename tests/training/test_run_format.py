"""The stored keys of a run directory, and runs that earlier releases wrote."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from eadnet.model.file import read_model
from eadnet.training.config import RECIPES, Budget, Recipe, Request
from eadnet.training.run_format import decode_request, encode_recipe, encode_request
from eadnet.training.trainer import resume


@pytest.fixture
def old_runs(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("runs_0_4_0"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_matches_0_4_0(model, name):
    """The tolerance covers other instruction sets. A wrong batch or rate changes far more."""
    expected = read_model(f"{name}-expected.safetensors")
    assert model.provenance.recipe["steps"] == expected.provenance.recipe["steps"]
    for key, weight in expected.weights.items():
        if key.endswith("conv.weight"):
            assert np.abs(model.weights[key] - weight).mean() < 5e-5, key


def test_every_recipe_field_has_a_stored_key():
    assert set(encode_recipe(Recipe())) == {field.name for field in fields(Recipe)}


def test_request_round_trips_through_json(tmp_path):
    request = Request(str(tmp_path), Budget(epochs=2), RECIPES["paper"], ("all",), "camvid", 7)
    assert decode_request(json.loads(json.dumps(encode_request(request)))) == request


@pytest.mark.parametrize("name", ["plain", "hints"])
def test_killed_0_4_0_run_resumes_to_the_weights_of_0_4_0(old_runs, name):
    steps = []
    model = resume(name, report=lambda status: steps.append(status.step)).model
    assert steps[0] == 6
    assert_matches_0_4_0(model, name)


def test_0_1_0_run_without_blur_and_jpeg_keys_resumes(old_runs):
    for path in (old_runs / "plain").glob("*.json"):
        stored = json.loads(path.read_text())
        recipe = stored.get("recipe", stored)
        del recipe["flaws"], recipe["compressed"]
        path.write_text(json.dumps(stored))
    assert_matches_0_4_0(resume("plain").model, "plain")
