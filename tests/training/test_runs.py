"""Complete runs, through the public functions."""

import csv
import errno
import json
import math
import os
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import eadnet
from eadnet.datasets import DataOptions, open_dataset
from eadnet.engine.library import load_engine_library
from eadnet.errors import DataError, ModelError, OptionError
from eadnet.model.file import read_model
from eadnet.training import area_matching, budget, loop
from eadnet.training.area_matching import match_areas
from eadnet.training.config import TrainingError
from eadnet.training.data import SampleCache
from eadnet.training.fused.network import FusedModel
from eadnet.training.run_directory import read_data_options
from eadnet.training.trainer import RECIPES, Budget, Recipe, Request, resume, train


def make_request(data, epochs=3, **options):
    return Request(data, Budget(epochs=epochs), threads=1, **options)


def interrupt_at(step):
    def report(status):
        if status.step == step:
            raise KeyboardInterrupt

    return report


def have_equal_weights(one, other):
    return all(np.array_equal(array, other.weights[name]) for name, array in one.weights.items())


def read_log(run):
    with (run / "log.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(autouse=True)
def save_at_every_milestone(monkeypatch):
    monkeypatch.setattr(loop, "MIN_SAVE_INTERVAL_FACTOR", 0)


@pytest.fixture(scope="module")
def trained_run(boxes, tmp_path_factory):
    return train(make_request(boxes, 20), tmp_path_factory.mktemp("trained_run"))


@pytest.fixture(scope="module")
def uninterrupted_run(boxes, tmp_path_factory):
    return train(make_request(boxes), tmp_path_factory.mktemp("uninterrupted_run"))


def test_model_learns_and_records_its_scores_and_recipe(trained_run, boxes):
    model = read_model(trained_run.path)
    assert trained_run.evaluation.scores.miou > 80
    assert model.provenance.scores["val"]["miou"] == trained_run.evaluation.scores.miou
    assert (model.network, model.size, model.provenance.recipe["steps"]) == ("pyramid", 48, 80)
    assert model.provenance.recipe["init"]["data"] == read_model("base").provenance.data
    assert (model.calibration is not None) == (load_engine_library() is not None)
    labels = eadnet.load(trained_run.path.parent)(boxes / "images/val/val0.png").labels
    assert (labels == np.array(Image.open(boxes / "masks/val/val0.png"))).mean() > 0.9


def test_logit_adjustment_subtracts_log_class_weights(uninterrupted_run, boxes, tmp_path):
    unadjusted = train(make_request(boxes, recipe=Recipe(logit_adjustment=0)), tmp_path).model
    pixels = np.array(open_dataset(boxes).statistics(["train"]).class_pixels)
    change = (
        uninterrupted_run.model.weights["classifier.conv.bias"]
        - unadjusted.weights["classifier.conv.bias"]
    )
    assert change == pytest.approx(0.5 * np.log(np.log(1.1 + pixels / pixels.sum())), abs=1e-5)


def test_area_matching_shrinks_an_overpredicted_class(trained_run, boxes, monkeypatch):
    model, samples = trained_run.model, open_dataset(boxes).splits["train"]
    bias = model.weights["classifier.conv.bias"] + np.array([0, 0.3, 0], np.float32)
    biased = replace(model, weights={**model.weights, "classifier.conv.bias": bias})
    with closing(SampleCache.for_model(model, samples, Recipe(), torch.device("cpu"))) as cache:
        monkeypatch.setattr(area_matching, "HALF_STRENGTH_IMAGE_COUNT", 0)
        matched = match_areas(biased, cache, len(samples), crop_count=16)
        monkeypatch.setattr(area_matching, "HALF_STRENGTH_IMAGE_COUNT", len(samples))
        damped = match_areas(biased, cache, len(samples), crop_count=16)
    name = "classifier.conv.bias"
    assert damped.weights[name] == pytest.approx((bias + matched.weights[name]) / 2, abs=1e-6)

    def measure_area_ratio(candidate):
        segmenter = eadnet.load(candidate, precision="float32", threads=1)
        area = sum((segmenter(sample.image_file).labels == 1).sum() for sample in samples)
        return area / sum((sample.read_labels() == 1).sum() for sample in samples)

    # This model's logits are so steep that the fit stops at MAX_BIAS_CHANGE.
    assert abs(measure_area_ratio(matched) - 1) < 0.5 * (measure_area_ratio(biased) - 1)


def test_a_short_run_recomputes_its_statistics_on_several_batches(boxes, tmp_path, monkeypatch):
    batches = []
    monkeypatch.setattr(loop.EagerBackend, "update_bn_stats", lambda _, new: batches.extend(new))
    train(make_request(boxes, 1), tmp_path)
    assert len(batches) == 4


def test_sample_class_ids_match_the_labels(boxes):
    for sample in open_dataset(boxes).samples(["train", "val"]):
        assert list(sample.class_ids) == np.unique(sample.read_labels()).tolist()


def test_csv_and_tensorboard_logs_agree(trained_run):
    run, events = (
        trained_run.path.parent,
        EventAccumulator(str(trained_run.path.with_name("tensorboard"))),
    )
    rows = read_log(run)
    losses = [event.value for event in events.Reload().Scalars("loss")]
    assert losses == pytest.approx([float(row["loss"]) for row in rows])
    assert float(rows[-1]["val_miou"]) == pytest.approx(events.Scalars("val_miou")[-1].value)
    assert float(rows[-1]["epoch"]) == 20
    with Image.open(run / "curves.png") as plot:
        assert plot.width > 500
    assert None not in json.loads((run / "recipe.json").read_text()).values()


def test_repeatedly_resumed_run_equals_an_uninterrupted_one(uninterrupted_run, boxes, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(make_request(boxes), tmp_path, report=interrupt_at(1))
    for step in (7, 12):
        with pytest.raises(KeyboardInterrupt):
            resume(tmp_path, report=interrupt_at(step))
    assert have_equal_weights(resume(tmp_path).model, uninterrupted_run.model)
    losses = [
        [row["loss"] for row in read_log(run)] for run in (tmp_path, uninterrupted_run.path.parent)
    ]
    assert losses[0] == losses[1]


def test_curve_has_ten_points_on_one_set_of_images(trained_run):
    scores = [row["val_miou"] for row in read_log(trained_run.path.parent) if row["val_miou"]]
    assert len(scores) == 10
    assert trained_run.model.provenance.scores["val"]["images"] == 5
    assert not trained_run.notices


def test_status_counts_the_images_of_its_score(boxes, tmp_path):
    statuses = []
    train(make_request(boxes, 1), tmp_path, report=statuses.append)
    (image_count,) = {status.val_image_count for status in statuses if status.val_miou is not None}
    assert image_count in (4, 5)  # At least four of the five, depending on the machine's speed.


def test_finished_run_is_extended_and_keeps_its_earlier_model(uninterrupted_run, tmp_path):
    run = shutil.copytree(uninterrupted_run.path.parent, tmp_path / "run")
    for invalid_budget in (Budget(epochs=2), Budget(minutes=9)):
        with pytest.raises(OptionError, match="budget is --epochs 3"):
            resume(run, budget=invalid_budget)
    with pytest.raises(KeyboardInterrupt):
        resume(run, budget=Budget(epochs=5), report=interrupt_at(15))
    record = resume(run).model.provenance.recipe
    assert (record["steps"], record["epochs"]) == (20, 5)
    assert [int(row["step"]) for row in read_log(run)] == list(range(1, 21))
    assert (run / "model-1.safetensors").read_bytes() == uninterrupted_run.path.read_bytes()


def test_unfinished_run_is_a_model_and_resumes_with_a_smaller_batch(boxes, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(make_request(boxes), tmp_path, report=interrupt_at(6))
    with pytest.warns(UserWarning, match="unfinished"):
        latest = eadnet.load(tmp_path)
    assert latest.model.provenance.recipe["steps"] == 6
    assert latest(boxes / "images/val/val0.png").labels.shape == (48, 64)
    record = resume(tmp_path, batch=2).model.provenance.recipe
    assert (record["batch"], record["steps"]) == (2, 6 + 12)
    assert not (tmp_path / "latest.safetensors").exists()


def test_resumed_run_keeps_its_frames_when_the_split_changes(
    uninterrupted_run, make_boxes, tmp_path
):
    data, run = make_boxes(), tmp_path / "run"
    digests = {sample.digest for sample in open_dataset(data).splits["train"]}
    with pytest.raises(KeyboardInterrupt):
        train(make_request(data), run, report=interrupt_at(6))
    for kind in ("images", "masks"):
        (data / kind / "train/train3.png").rename(data / kind / "val/train3.png")
        (data / kind / "val/val1.png").rename(data / kind / "train/val1.png")
    model = resume(run).model
    assert have_equal_weights(model, uninterrupted_run.model)
    assert model.provenance.scores == uninterrupted_run.model.provenance.scores
    assert model.provenance.trained_digests == digests


def test_data_options_are_recalled_for_the_same_data_only(boxes, tmp_path):
    options = DataOptions(images="images", masks="masks")
    with pytest.raises(KeyboardInterrupt):
        train(make_request(boxes, options=options), tmp_path, report=interrupt_at(1))
    for model in (tmp_path, tmp_path / "latest.safetensors"):
        assert read_data_options(model, boxes).masks == "masks"
    assert read_data_options(tmp_path, tmp_path) is None
    assert read_data_options("camvid", boxes) is None


def test_full_disk_before_the_first_checkpoint_allows_a_retry(boxes, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(loop, "write_checkpoint", raise_disk_full)
        train(make_request(boxes, 1), tmp_path)
    assert train(make_request(boxes, 1), tmp_path).path.exists()


def test_out_of_memory_in_the_last_phase_shows_before_the_first_step(boxes, tmp_path, monkeypatch):
    forward, statuses = FusedModel.forward, []

    def forward_with_memory_limit(self, images, labels):
        if images.shape[2] > 32:
            raise torch.OutOfMemoryError
        return forward(self, images, labels)

    monkeypatch.setattr(FusedModel, "forward", forward_with_memory_limit)
    with pytest.raises(TrainingError, match="Out of memory"):
        train(make_request(boxes), tmp_path, report=statuses.append)
    assert not statuses


def test_fine_tuning_on_familiar_data_lowers_the_rate_and_keeps_the_score(
    trained_run, boxes, tmp_path
):
    result = train(make_request(boxes, 2, init=trained_run.path), tmp_path)
    record = result.model.provenance.recipe
    assert record["rate"] == 0.001 and {phase["zoom"] for phase in record["phases"]} == {1}
    assert record["initial_miou"] == pytest.approx(trained_run.evaluation.scores.miou)
    assert result.evaluation.scores.miou > record["initial_miou"] - 2


def test_a_run_stopped_before_its_first_checkpoint_resumes(
    uninterrupted_run, boxes, tmp_path, monkeypatch
):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.chdir(boxes.parent)
    with pytest.raises(KeyboardInterrupt):
        train(make_request(boxes.name), tmp_path, opener=raise_interrupt)
    monkeypatch.chdir(tmp_path)
    assert have_equal_weights(resume(".").model, uninterrupted_run.model)


def test_a_full_disk_keeps_the_last_checkpoint(uninterrupted_run, boxes, tmp_path, monkeypatch):
    last_checkpoints = []

    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def simulate_full_disk(status):
        if status.step == 5:
            last_checkpoints.append((tmp_path / "checkpoint.safetensors").read_bytes())
            monkeypatch.setattr(Path, "write_bytes", write_half)

    with pytest.raises(OSError, match="No space"):
        train(make_request(boxes), tmp_path, report=simulate_full_disk)
    monkeypatch.undo()
    assert [(tmp_path / "checkpoint.safetensors").read_bytes()] == last_checkpoints
    assert not list(tmp_path.glob(".partial*"))
    assert have_equal_weights(resume(tmp_path).model, uninterrupted_run.model)


@pytest.mark.parametrize("name", ["log.csv", "curves.png"])
def test_log_file_that_cannot_be_replaced_does_not_end_the_run(
    uninterrupted_run, boxes, tmp_path, name
):
    def block_file(status):
        if status.step == 2:
            (tmp_path / name).unlink(missing_ok=True)
            (tmp_path / name).mkdir()

    with pytest.warns(UserWarning, match=f"{name}: not updated") as warnings:
        model = train(make_request(boxes), tmp_path, report=block_file).model
    assert len(warnings) == 1
    assert have_equal_weights(model, uninterrupted_run.model)


def test_nothing_is_overwritten(uninterrupted_run, boxes, tmp_path):
    before = uninterrupted_run.path.read_bytes()
    with pytest.raises(TrainingError, match="already holds a run"):
        train(make_request(boxes), uninterrupted_run.path.parent)
    resume(uninterrupted_run.path.parent)
    assert uninterrupted_run.path.read_bytes() == before
    (tmp_path / "model.safetensors").write_text("user data")
    for out in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(TrainingError, match="not an empty directory"):
            train(make_request(boxes), out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]


def test_run_directory_is_locked_during_training(boxes, tmp_path):
    with pytest.raises(TrainingError, match="another process"):
        train(make_request(boxes), tmp_path, report=lambda _: resume(tmp_path))


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"data": "nowhere"}, DataError),
        ({"splits": ("trian",)}, DataError),
        ({"init": "nothing.safetensors"}, ModelError),
        ({"recipe": Recipe(network="unet")}, OptionError),
        ({"device": "abacus"}, OptionError),
    ],
)
def test_failed_start_leaves_no_files(boxes, tmp_path, changes, error):
    with pytest.raises(error):
        train(replace(make_request(boxes), **changes), tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_resuming_refuses_changed_data_and_a_damaged_checkpoint(make_boxes, tmp_path):
    data, run = make_boxes(), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train(make_request(data), run, report=interrupt_at(1))
    shutil.copy(data / "masks/train/train0.png", data / "masks/train/train1.png")
    with pytest.raises(TrainingError, match="have changed"):
        resume(run)
    content = bytearray((run / "checkpoint.safetensors").read_bytes())
    content[-1000] ^= 1
    (run / "checkpoint.safetensors").write_bytes(content)
    with pytest.raises(TrainingError, match="damaged"):
        resume(run)
    with pytest.raises(TrainingError, match="no run to resume"):
        resume(data)
    (run / "request.json").write_text('{"format": 3}')
    with pytest.raises(TrainingError, match="run format 3"):
        resume(run)


def test_nan_loss_keeps_the_last_finite_checkpoint(uninterrupted_run, boxes, tmp_path, monkeypatch):
    forward = FusedModel.forward

    def inject_nan(status):
        if status.step == 5:
            nan_forward = lambda self, images, labels: forward(self, images * math.nan, labels)  # noqa: E731
            monkeypatch.setattr(FusedModel, "forward", nan_forward)

    with pytest.raises(TrainingError, match=r"step 6: the \w+ became nan"):
        train(make_request(boxes), tmp_path, report=inject_nan)
    monkeypatch.undo()
    assert have_equal_weights(resume(tmp_path).model, uninterrupted_run.model)


def test_minutes_budget_spans_resumptions(boxes, tmp_path, monkeypatch):
    now = [0.0]

    def advance_clock(status):
        now[0] += 3
        if status.step == 8 and now[0] < 1000:
            raise KeyboardInterrupt

    monkeypatch.setattr(budget.time, "monotonic", lambda: now[0])
    with pytest.raises(KeyboardInterrupt):
        train(Request(boxes, Budget(minutes=1), threads=1), tmp_path, report=advance_clock)
    now[0] += 1000
    result = resume(tmp_path, report=advance_clock)
    record = result.model.provenance.recipe
    assert "within its 50 warm-up steps" in result.notices[0]
    assert record["steps"] in (20, 21, 22)
    assert 57 <= record["seconds"] <= 63


def test_fine_tuning_copies_matching_classifier_rows_and_records_provenance(make_boxes, tmp_path):
    data, base = make_boxes(classes=("Road", "thing", "sky")), read_model("camvid-paper")
    model = train(make_request(data, 1, init="camvid-paper"), tmp_path / "run").model
    start = read_model(tmp_path / "run/start.safetensors").weights
    rows = [base.classes.index(name) for name in ("road", "sky")]
    name = "classifier.conv.weight"
    assert np.array_equal(start[name][[0, 2]], base.weights[name][rows])
    assert np.array_equal(start["down8.conv.weight"], base.weights["down8.conv.weight"])
    assert (model.network, model.classes) == ("paper", ("Road", "thing", "sky"))
    assert base.provenance.data in model.provenance.data
    assert "CC BY-NC 4.0" in model.provenance.license
    assert model.provenance.recipe["init"]["recipe"] == base.provenance.recipe


def test_training_on_val_reports_no_score(boxes, tmp_path):
    request = make_request(boxes, 1, recipe=RECIPES["paper"], splits=("train", "val"))
    result = train(request, tmp_path / "run")
    assert (result.model.network, result.model.provenance.recipe["steps"]) == ("paper", 6)
    assert result.evaluation is None and not result.model.provenance.scores
    assert "init" not in result.model.provenance.recipe
    assert result.model.provenance.recipe["int8_check"] == {"split": "train", "images": 21}
    with pytest.warns(UserWarning, match="5 of the 5 val images are not scored"):
        assert train(make_request(boxes, 1, init=result.path), tmp_path / "next").evaluation is None


def test_pytorch_backend_matches_the_fused_losses(uninterrupted_run, boxes, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "load_library", lambda: None)
    backend_names, state = set(), torch.get_rng_state()
    train(
        make_request(boxes), tmp_path, report=lambda status: backend_names.add(status.backend_name)
    )
    plain, fused = (
        [float(r["loss"]) for r in read_log(p)] for p in (tmp_path, uninterrupted_run.path.parent)
    )
    assert backend_names == {"plain PyTorch"}
    assert plain == pytest.approx(fused, rel=0.02)
    assert torch.equal(state, torch.get_rng_state())
