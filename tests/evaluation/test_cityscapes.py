"""Submissions, scored by Cityscapes' own scripts."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from dataset_helpers import run_cli, save
from PIL import Image

import eadnet
from eadnet.datasets.formats.cityscapes import LABELS, SCORED
from eadnet.media.scene import draw_scene
from eadnet.model.file import read_model, write_model

# The bundled model's classes under Cityscapes' names, and so in another order than Cityscapes'.
NAMES = ("sky", "building", "pole", "road", "sidewalk", "vegetation", "traffic sign", "fence")
NAMES += ("car", "person", "rider")

OFFICIAL = """
import numpy
numpy.in1d = numpy.isin  # The scorer calls a function that NumPy has dropped.
from cityscapesscripts.evaluation.evalPixelLevelSemanticLabeling import main
main()
"""


@pytest.fixture(scope="module")
def cityscapes_root(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("cityscapes"), np.random.default_rng(0)
    ids = np.array([LABELS.index(name) for name in NAMES], np.uint8)
    for seed, (split, city) in enumerate([("val", "ulm"), ("val", "jena"), ("test", "bonn")]):
        scene, frame = draw_scene(seed, (96, 192)), f"{split}/{city}/{city}_00000{seed}_000019"
        truth = ids[scene.labels]
        for value in range(len(LABELS)):
            top, left = random.integers(0, (90, 180))
            truth[top : top + 6, left : left + 12] = value
        truth = truth if split == "val" else truth % 4
        things = np.isin(truth, (24, 26))
        save(root / f"leftImg8bit/{frame}_leftImg8bit.png", scene.image)
        save(root / f"gtFine/{frame}_gtFine_labelIds.png", truth)
        instances = truth * np.where(things, 1000, 1).astype(np.uint16)
        save(root / f"gtFine/{frame}_gtFine_instanceIds.png", instances)
    return root


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The bundled model with the other eight classes, as weak copies of those that it has."""
    model, path = read_model("camvid"), tmp_path_factory.mktemp("model") / "model.safetensors"
    *hidden, last = model.architecture
    weights = dict(model.weights)
    for name in [name for name in weights if name.startswith(f"{last.name}.")]:
        weights[name] = np.concatenate([weights[name], 0.9 * weights[name][:8]])
    classes = (*NAMES, *(name for name in SCORED if name not in NAMES))
    architecture, colours = (*hidden, replace(last, channels=19)), tuple(SCORED.values())
    fields = {
        "architecture": architecture,
        "weights": weights,
        "classes": classes,
        "colours": colours,
    }
    write_model(replace(model, **fields, size=192, calibration=None), path)
    return path


def test_the_official_scorer_agrees(cityscapes_root, model, tmp_path):
    pytest.importorskip("cityscapesscripts")
    results = tmp_path / "results"
    run = run_cli("eval", cityscapes_root, "--model", model, "--submission", results, "--json")
    assert run.returncode == 0, run.stderr
    actual = json.loads(run.stdout)
    paths = {"DATASET": cityscapes_root, "RESULTS": results, "EXPORT_DIR": tmp_path}
    environment = os.environ | {f"CITYSCAPES_{key}": str(path) for key, path in paths.items()}
    subprocess.run([sys.executable, "-c", OFFICIAL], env=environment, check=True)
    official = json.loads((tmp_path / "resultPixelLevelSemanticLabeling.json").read_text())
    assert actual["miou"] > 3
    assert actual["miou"] == pytest.approx(100 * official["averageScoreClasses"], abs=1e-6)
    assert actual["iou"] == pytest.approx({n: 100 * official["classScores"][n] for n in SCORED})


def test_the_unlabelled_test_split_is_submitted_without_a_score(cityscapes_root, model, tmp_path):
    run = run_cli(
        "eval",
        cityscapes_root,
        "--model",
        model,
        "--split",
        "test",
        "--submission",
        tmp_path,
        "--json",
    )
    assert run.returncode == 0 and "warning" not in run.stderr, run.stderr
    assert json.loads(run.stdout)["miou"] is None
    (file,) = tmp_path.iterdir()
    assert file.name == "bonn_000002_000019_leftImg8bit.png"
    result = eadnet.load(model)(cityscapes_root / "leftImg8bit/test/bonn" / file.name)
    written = np.array(LABELS)[np.asarray(Image.open(file))]
    np.testing.assert_array_equal(written, np.array(result.classes)[result.labels])
    assert (
        "no labelled pixels"
        in run_cli("eval", cityscapes_root, "--model", model, "--split", "test").stderr
    )
