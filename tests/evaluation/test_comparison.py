"""Several models, images that were trained on, and threshold curves."""

import json
from dataclasses import replace

import numpy as np
import pytest
from dataset_helpers import run_cli

import eadnet
from eadnet.datasets import open_dataset
from eadnet.evaluation import compare_models, evaluate
from eadnet.evaluation.comparison import compute_differences
from eadnet.evaluation.curves import compute_curves
from eadnet.model.file import read_model, write_model


@pytest.fixture(scope="module")
def dataset(street_directory):
    return open_dataset(street_directory)


@pytest.fixture(scope="module")
def evaluation(dataset):
    return evaluate(eadnet.load(size=96), dataset, "test")


def make_model_trained_on(samples):
    model = read_model("camvid")
    digests = frozenset(sample.digest for sample in samples)
    return replace(model, size=96, provenance=replace(model.provenance, trained_digests=digests))


def with_intersections(evaluation, intersections):
    """Return a one-class evaluation in which each image has a union of 100 pixels."""
    overlaps = np.stack([intersections, np.full_like(intersections, 100)], 1)[..., None]
    samples = evaluation.samples[:1] * len(overlaps)
    return replace(evaluation, classes=("a",), samples=samples, overlaps=overlaps)


def test_a_small_gain_on_every_image_is_significant_although_images_vary(evaluation):
    intersections = np.random.default_rng(0).integers(10, 90, 40)
    baseline, better = (with_intersections(evaluation, intersections + gain) for gain in (0, 1))
    difference = compute_differences(better, baseline).miou
    assert (difference.value, *difference.interval) == pytest.approx((1, 1, 1))
    assert difference.is_significant


def test_the_interval_is_that_of_the_standard_error(evaluation):
    noise = np.random.default_rng(0).integers(-20, 21, 200)
    baseline, other = (with_intersections(evaluation, 50 + scale * noise) for scale in (0, 1))
    difference = compute_differences(other, baseline).iou["a"]
    margin = 1.96 * noise.std() / len(noise) ** 0.5
    expected = noise.mean() - margin, noise.mean() + margin
    assert difference.interval == pytest.approx(expected, abs=0.1 * margin)


def test_too_few_images_give_no_interval(evaluation):
    baseline, other = (with_intersections(evaluation, np.array([n, n])) for n in (50, 60))
    difference = compute_differences(other, baseline).miou
    assert (difference, difference.is_significant) == ((10, None), False)


def test_trained_images_are_never_scored_as_held_out(dataset):
    samples = dataset.splits["test"]
    segmenter = eadnet.load(make_model_trained_on(samples[:2]))
    held_out = evaluate(segmenter, dataset, "test")
    assert (held_out.samples, held_out.protocol.excluded_images) == (samples[2:], 2)
    everything = evaluate(segmenter, dataset, "all")
    assert (everything.protocol.images, everything.protocol.trained_images) == (6, 2)
    with pytest.raises(eadnet.DataError, match="trained on all 6 images"):
        evaluate(eadnet.load(make_model_trained_on(samples)), dataset, "test")


def test_models_are_compared_on_images_that_none_was_trained_on(dataset):
    samples = dataset.splits["test"]
    segmenters = {str(i): eadnet.load(make_model_trained_on([samples[i]])) for i in (0, 5)}
    comparison = compare_models(segmenters, dataset, "test")
    assert [each.samples for each in comparison.evaluations.values()] == [samples[1:5]] * 2


def test_the_command_compares_repeated_models(street_directory, dataset, tmp_path):
    path = tmp_path / "[second].safetensors"
    write_model(make_model_trained_on(dataset.splits["test"][:1]), path)
    arguments = "eval", street_directory, "--size", 96, "--model", "camvid-paper", "--model", path
    run = run_cli(*arguments, "--json", "--report", tmp_path / "report.html")
    assert "1 images were trained on" in run.stderr
    first, second = json.loads(run.stdout)["models"]
    assert (first["model"], len(first["images"])) == ("camvid-paper", 5)
    assert second["difference"]["miou"]["value"] == pytest.approx(second["miou"] - first["miou"])
    assert 'id="comparison"' in (tmp_path / "report.html").read_text("utf-8")
    header = run_cli(*arguments).stdout.splitlines()[0]
    assert header.split() == ["Class", "camvid-paper", str(path), "Difference"]


def test_a_curve_scores_the_masks_of_its_thresholds(evaluation):
    segmenter, road = eadnet.load(size=96), evaluation.classes.index("road")
    points = compute_curves(evaluation, segmenter).points[road]
    truth = np.array([sample.read_labels() == road for sample in evaluation.samples])
    results = [segmenter(sample.image_file) for sample in evaluation.samples]
    assert len(points) > 20
    for point in points[::10]:
        mask = np.array([result.mask("road", threshold=point.threshold) for result in results])
        hit_count = 100 * (mask & truth).sum()
        expected = hit_count / mask.sum(), hit_count / truth.sum(), hit_count / (mask | truth).sum()
        assert point[1:] == pytest.approx(expected, abs=0.05)
