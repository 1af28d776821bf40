"""Training with a teacher: a tiny DINOv2 with random weights, in a local directory."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from random_models import make_random_model

from eadnet.datasets import IGNORE, open_dataset
from eadnet.errors import DataError
from eadnet.files import compute_file_digest
from eadnet.media.images import read_bands
from eadnet.model.bands import Bands
from eadnet.model.file import read_model
from eadnet.training.augmentation.sampling import _weight_labeled_samples
from eadnet.training.teacher import backbone, pipeline
from eadnet.training.teacher.cache import TeacherCache
from eadnet.training.teacher.calibration import calibrate_head, decode_labels
from eadnet.training.teacher.frames import FrameSelector, find_unlabeled_sources
from eadnet.training.teacher.head import Example
from eadnet.training.trainer import Budget, Recipe, Request, TrainingError, resume, train

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    directory = tmp_path_factory.mktemp("teacher") / "tiny-dinov2"
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, patch_size=4, image_size=32
    )
    transformers.Dinov2Model(config).save_pretrained(directory)
    return directory


@pytest.fixture(autouse=True)
def shorten_head_fitting(monkeypatch):
    monkeypatch.setattr(pipeline, "HEAD_STEPS", {"cpu": 60})
    monkeypatch.setattr(pipeline, "EXAMPLES_PER_IMAGE", 6)


def get_weights(result):
    return np.concatenate([weight.ravel() for _, weight in sorted(result.model.weights.items())])


def test_unlabeled_run_labels_frames_excludes_val_and_resumes_exactly(
    teacher, boxes, make_boxes, tmp_path
):
    data, unlabeled = make_boxes(train_count=4), tmp_path / "unlabeled"
    # The first four images equal those of `data`'s train, and the next five those of its val.
    shutil.copytree(boxes / "images/train", unlabeled)
    (unlabeled / "broken.png").write_bytes(b"not an image")
    request = Request(data, Budget(epochs=6), threads=1, unlabeled=[unlabeled], teacher=teacher)
    with pytest.warns(UserWarning) as warnings:
        expected = train(request, tmp_path / "whole")
    messages = " ".join(str(warning.message) for warning in warnings)
    assert "near copies of val or test" in messages and "broken.png" in messages

    outputs = TeacherCache(tmp_path / "whole/teacher").read_outputs()
    indices = {compute_file_digest(unlabeled / f"train{i}.png"): i for i in range(16)}
    entries = json.loads((tmp_path / "whole/teacher/index.json").read_text())["frames"]
    used_indices = [indices[int(entry["source_digest"], 16)] for entry in entries]
    assert len(used_indices) >= 4 and min(used_indices) >= 9
    for sample, index in zip(outputs.samples, used_indices, strict=True):
        labels, truth = sample.read_labels(), read_bands(boxes / f"masks/train/train{index}.png", 1)
        assert (labels == truth[..., 0]).mean() > 0.8
        assert (labels == truth[..., 0])[labels != IGNORE].mean() > 0.9
    provenance = read_model(expected.path).provenance
    assert provenance.recipe["teacher"] == "tiny-dinov2"
    assert provenance.recipe["model_labelled_frames"] == len(used_indices)
    assert provenance.trained_digests >= outputs.source_digests

    def interrupt_labeling(description, progress):
        if description == "Labelling frames" and progress > 0.4:
            raise KeyboardInterrupt

    def interrupt_training(status):
        if status.step == 3:
            raise KeyboardInterrupt

    with pytest.warns(UserWarning), pytest.raises(KeyboardInterrupt):
        train(request, tmp_path / "stopped", report_stage=interrupt_labeling)
    with pytest.warns(UserWarning), pytest.raises(KeyboardInterrupt):
        resume(tmp_path / "stopped", report=interrupt_training)
    shutil.rmtree(unlabeled)
    assert np.array_equal(get_weights(resume(tmp_path / "stopped")), get_weights(expected))


def test_teacher_without_unlabeled_frames_distills_its_features(teacher, make_boxes, tmp_path):
    data, recipe = make_boxes(train_count=4), Recipe(warm_up_steps=0)
    request = Request(data, Budget(epochs=8), recipe, threads=1, teacher=teacher)
    distilled = train(request, tmp_path / "distilled").model
    request = replace(request, recipe=replace(recipe, distillation_weight=0))
    control = train(request, tmp_path / "control")
    name = "refine.conv.weight"
    assert not np.allclose(distilled.weights[name], control.model.weights[name], atol=1e-4)
    assert distilled.provenance.recipe["teacher"] == "tiny-dinov2"


def test_missing_teacher_or_source_fails_in_one_line_and_leaves_no_files(
    teacher, boxes, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "no-cache"))
    cases = [
        ({"unlabeled": [boxes / "images"]}, TrainingError, "not cached, and cannot be downloaded"),
        ({"teacher": boxes}, TrainingError, "cannot be loaded as a DINOv2"),
        ({"unlabeled": [tmp_path / "missing"], "teacher": teacher}, DataError, "missing"),
    ]
    for options, error_type, message in cases:
        with pytest.raises(error_type, match=message) as error:
            train(Request(boxes, threads=1, **options), tmp_path / "run")
        assert "\n" not in str(error.value) and not (tmp_path / "run").exists()


def test_large_image_is_run_in_windows(teacher, monkeypatch):
    network, image = backbone.Backbone(teacher, torch.device("cpu")), torch.rand(3, 40, 60)
    whole = network.extract_features(image, (10, 15)).float()
    monkeypatch.setattr(backbone, "MAX_WINDOW_PATCHES", {"cpu": 6})
    windowed = network.extract_features(image, (10, 15)).float()
    assert windowed.shape == whole.shape == (10, 15, 64)
    aligned, shifted = (torch.dist(windowed, whole.roll(shift, 1)) for shift in (0, 1))
    assert aligned < shifted


def test_video_frames_are_selected_evenly_with_bounded_storage(boxes, tmp_path):
    av = pytest.importorskip("av")
    with av.open(tmp_path / "ramp.mp4", "w") as container:
        stream = container.add_stream("mpeg4", 30, width=64, height=48)
        for level in range(200):
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), level, np.uint8))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    val = open_dataset(boxes).splits["val"]
    selector = FrameSelector(read_model("camvid"), tmp_path / "frames", (), val, 1.5, 1)
    frames = selector.select_frames(find_unlabeled_sources([tmp_path / "ramp.mp4"]), 10, 1e6)
    levels = [read_bands(frame.path).mean() for frame in frames]
    assert len(frames) == len(list((tmp_path / "frames").iterdir())) == 10
    assert levels[0] < 10 and levels[-1] > 160 and 10 < np.diff(levels).min() < 40


@pytest.mark.parametrize("band_count", [1, 4])
def test_deep_map_is_cut_into_frames_that_keep_their_samples(tmp_path, band_count):
    samples = np.random.default_rng(0).integers(4096, size=(20, 2000, band_count), dtype=np.uint16)
    tifffile.imwrite(
        tmp_path / "map.tif",
        samples.squeeze(),
        photometric="minisblack",
        **({"planarconfig": "contig"} if band_count > 1 else {}),
    )
    model = make_random_model(bands=Bands("uint16", ((0, 4095),) * band_count))
    selector = FrameSelector(replace(model, size="native"), tmp_path / "frames", (), (), 1.5, 1)
    frames = selector.select_frames(find_unlabeled_sources([tmp_path / "map.tif"]), 10, 1e6)
    pieces = [read_bands(frame.path, band_count) for frame in frames]
    assert len(pieces) == 2 and np.array_equal(np.concatenate(pieces, 1), samples)


def test_doubtful_margin_of_a_rare_class_is_ignored():
    rare_logits = torch.tensor([[-3.0, -0.5, 0.5, 3.0]])
    logits = torch.stack([torch.zeros_like(rare_logits), rare_logits])
    biases = torch.tensor([[0.0, -1.0], [0.0, 1.0]])
    assert decode_labels(logits, biases, (1, 4)).tolist() == [[0, 255, 255, 1]]


def test_calibration_undoes_a_head_that_thickens_a_class():
    labels = torch.zeros(32, 32, dtype=torch.uint8)
    labels[15:17] = 1

    def predict_ridge(features, images):
        ridge = 2 - 0.5 * (torch.arange(32.0)[:, None].expand(32, 32) - 15.5).abs()
        return torch.stack([torch.zeros_like(ridge), ridge])[None]

    predict_ridge.coarse_classifier = torch.nn.Conv2d(1, 2, 1)
    placeholder = torch.zeros(1)
    fitted = calibrate_head(predict_ridge, [Example(placeholder, placeholder, labels)])
    decoded = decode_labels(predict_ridge(None, None)[0], fitted["biases"], (32, 32))
    assert np.array_equal(decoded == 1, labels.numpy() == 1)
    assert (decoded[12:20] != 0).all() and not decoded[:8].any()
    assert fitted["miou"] == 1


@pytest.mark.parametrize(("miou", "expected_fraction"), [(1, 0.8), (0.5, 0.5), (0, 0.2)])
def test_frames_of_a_poor_teacher_are_drawn_less_often(miou, expected_fraction):
    weights = _weight_labeled_samples(210, 200, miou)
    assert weights[10:].sum() / weights.sum() == pytest.approx(expected_fraction)
