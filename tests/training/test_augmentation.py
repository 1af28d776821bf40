"""Sampling, augmentation and the sample cache."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from eadnet.datasets import IGNORE, Sample
from eadnet.media.sample import load_sample
from eadnet.model.bands import Bands
from eadnet.training.augmentation.photometric import Degradation, apply_degradation
from eadnet.training.augmentation.rendering import render_batch
from eadnet.training.augmentation.sampling import BatchSampler, draw_degradation
from eadnet.training.config import Phase, Recipe
from eadnet.training.data import SampleCache

CPU = torch.device("cpu")
GEOMETRY_ONLY = Recipe(
    size="native", crop=32, batch=4, flip=True, copy_paste_prob=0, camera_jitter=0
)


def write_sample(directory, labels, name="image"):
    """Each pixel's gray level is 50 times its label."""
    path = directory / f"{name}.png"
    Image.fromarray(labels * 50).convert("RGB").save(path)
    return Sample(str(path), lambda: labels)


def make_renderer(samples, recipe=GEOMETRY_ONLY, classes="abcde", shard=(0, 1), **cache_options):
    """Return a function from a step to its (images, labels)."""
    pixels = sum(np.bincount(sample.read_labels().ravel(), minlength=5) for sample in samples)
    cache = SampleCache(samples, recipe.size, recipe.scales[1], CPU, **cache_options)
    sampler = BatchSampler(cache, recipe, classes, pixels.tolist(), 0, shard)
    return lambda step: render_batch(cache, sampler.draw_batch(step, Phase()))[:2]


@pytest.fixture(scope="module")
def uniform_samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uniform")
    return [write_sample(directory, np.full((60, 70), i, np.uint8), i) for i in range(5)]


@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from(["native", 16, 48]))
def test_labels_align_with_pixels_and_padding_is_ignored(tmp_path_factory, height, width, size):
    rows, columns = np.indices((height, width))
    quadrants = (2 * (rows > height // 2) + (columns > width // 3)).astype(np.uint8)
    sample = write_sample(tmp_path_factory.mktemp("quadrants"), quadrants)
    images, labels = make_renderer([sample], replace(GEOMETRY_ONLY, size=size))(height)
    assert images.shape == (4, 3, 32, 32) and labels.shape == (4, 32, 32)
    assert (images[:, 0][labels == IGNORE] == 0.5).all() and (labels != IGNORE).any()
    if min(height, width) >= 32:
        is_aligned = (images[:, 0] * 255 / 50).round() == labels
        assert is_aligned[labels != IGNORE].float().mean() > 0.85


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (Recipe(blur_prob=0.4, jpeg_prob=0.7), [0.4, 0.7]),
        (Recipe(blur_prob=0.4, jpeg_prob=0.4, camera_jitter=0.5), [0.2, 0.2]),
        (Recipe(blur_prob=0.4, jpeg_prob=0), [0.4, 0]),
    ],
)
def test_degradations_occur_at_their_probabilities(recipe, expected):
    drawn = [draw_degradation(recipe, np.random.default_rng(seed)) for seed in range(400)]
    occurrences = [(bool(blur or sharpen), bool(jpeg)) for blur, sharpen, jpeg in drawn]
    assert np.mean(occurrences, 0) == pytest.approx(expected, abs=0.07)


def test_degradations_blur_sharpen_and_compress():
    def measure_contrast(pixels):
        return pixels.float().diff(dim=1).abs().mean()

    pixels = torch.from_numpy(load_sample((64, 96)).copy())
    assert apply_degradation(pixels, Degradation()) is pixels
    compressed = apply_degradation(pixels, Degradation(jpeg_quality=50))
    assert 0 < (compressed.float() - pixels).abs().mean() < 10
    recipe = Recipe(blur_prob=1, jpeg_prob=0)
    drawn = (draw_degradation(recipe, np.random.default_rng(seed)) for seed in range(100))
    contrasts = [measure_contrast(apply_degradation(pixels, each)) for each in drawn]
    original = measure_contrast(pixels)
    assert min(contrasts) < 0.8 * original < 1.2 * original < max(contrasts)


def test_each_epoch_contains_each_image_once(uniform_samples):
    render = make_renderer(uniform_samples)
    epochs = torch.cat([render(step)[1][:, 16, 16] for step in range(5)]).view(4, 5)
    assert (epochs.sort().values == torch.arange(5)).all()
    assert len(epochs.unique(dim=0)) > 1


def test_batches_are_independent_of_sharding_and_caching(uniform_samples, monkeypatch):
    reads, read_sample = [], SampleCache.read_sample
    monkeypatch.setattr(
        SampleCache, "read_sample", lambda self, i: reads.append(i) or read_sample(self, i)
    )
    recipe = replace(GEOMETRY_ONLY, copy_paste_prob=0.5)
    expected_batches = list(map(make_renderer(uniform_samples, recipe), range(30)))
    assert len(reads) == 5
    shards = [
        make_renderer(uniform_samples, recipe, shard=(rank, 2), cache_bytes=0) for rank in (0, 1)
    ]
    for step, expected in enumerate(expected_batches):
        actual = map(torch.cat, zip(*(render(step) for render in shards), strict=True))
        assert all(map(torch.equal, actual, expected, strict=True))
    assert len(reads) > 15


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_prefetching_starts_no_openmp_team(tmp_path):
    """A second team would make the training threads sleep between passes."""
    samples = [write_sample(tmp_path, np.zeros((400, 400), np.uint8))]
    torch.set_num_threads(2)
    threads_before = set(Path("/proc/self/task").iterdir())
    cache = SampleCache(samples, "native", 1, CPU)
    cache.prefetch([0])
    cache.get_sample(0)
    assert len(set(Path("/proc/self/task").iterdir()) - threads_before) == 1
    cache.close()


def test_images_of_a_rare_class_repeat(tmp_path):
    common, rare = (write_sample(tmp_path, np.full((60, 60), i, np.uint8), i) for i in (0, 1))
    samples = [replace(common, class_ids=b"\0")] * 49 + [replace(rare, class_ids=b"\1")]
    render = make_renderer(samples)
    center_labels = torch.cat([render(step)[1][:, 16, 16] for step in range(27)])
    assert center_labels.sum() == 10  # Two passes over 49 + 5 indices.


def test_crops_are_positioned_on_a_rare_class(tmp_path):
    labels = np.zeros((400, 400), np.uint8)
    labels[300:306, 100:106] = 1
    render = make_renderer([write_sample(tmp_path, labels)])
    has_class = torch.cat([(render(step)[1] == 1).any((1, 2)) for step in range(20)])
    assert has_class.float().mean() > 0.3  # Uniform positions would give 0.01.


def test_copy_paste_copies_the_labels_and_pixels_of_rare_classes_only(tmp_path):
    ground, scene = np.zeros((60, 60), np.uint8), np.ones((60, 60), np.uint8)
    scene[20:36, 20:36] = 3
    samples = [write_sample(tmp_path, ground, "ground"), write_sample(tmp_path, scene, "scene")]
    render = make_renderer(samples, replace(GEOMETRY_ONLY, copy_paste_prob=1))
    crops = [crop for step in range(20) for crop in zip(*render(step), strict=True)]
    assert {frozenset(labels.unique().tolist()) for _, labels in crops} >= {frozenset({0, 3})}
    for image, labels in crops:
        assert not ((labels == 0).any() and (labels == 1).any())
        assert ((image[0] * 255 / 50).round() == labels).float().mean() > 0.75


def test_only_the_sky_class_is_tinted_blue_and_values_stay_in_range(tmp_path):
    sample = write_sample(tmp_path, np.full((60, 60), 4, np.uint8))
    blue_minus_red = {}
    for name in ("Sky", "wall"):
        render = make_renderer([sample], replace(GEOMETRY_ONLY, camera_jitter=1), [*"abcd", name])
        images = torch.cat([render(step)[0] for step in range(20)])
        assert images.min() >= 0 and images.max() <= 1
        blue_minus_red[name] = (images[:, 2] - images[:, 0]).mean()
    assert blue_minus_red["Sky"] > blue_minus_red["wall"] + 0.02


def test_rotation_and_vertical_flip_give_every_direction_with_aligned_labels(tmp_path):
    labels = np.zeros((64, 64), np.uint8)
    labels[32:] = 1
    sample, directions = write_sample(tmp_path, labels), {}
    for name, changes in {"flip": {"vertical_flip": True}, "rotation": {"rotation": 180}}.items():
        render = make_renderer([sample], replace(GEOMETRY_ONLY, **changes))
        images, crops = map(torch.cat, zip(*map(render, range(20)), strict=True))
        assert ((images[:, 0] * 255 / 50).round() == crops)[crops != IGNORE].float().mean() > 0.97
        crops = (crops == 1).float()
        gradients = torch.stack([crops.diff(dim=axis).sum((1, 2)) for axis in (1, 2)], 1)
        directions[name] = {tuple(signs) for signs in gradients.sign().tolist()}
    assert directions["flip"] >= {(1, 0), (-1, 0)} and not any(x for _, x in directions["flip"])
    assert directions["rotation"] >= {(1, 1), (1, -1), (-1, 1), (-1, -1)}
    assert directions["rotation"] >= {(1, 0), (-1, 0), (0, 1), (0, -1)}


def test_one_band_stays_gray_and_a_fourth_band_keeps_its_level(tmp_path):
    labels, recipe = np.zeros((200, 200), np.uint8), Recipe(size=48, crop=32, batch=4)
    Image.fromarray(np.full((200, 200), 3000, np.uint16)).save(tmp_path / "thermal.png")
    Image.fromarray(np.full((200, 200, 4), (200, 100, 50, 7), np.uint8)).save(tmp_path / "nir.png")

    def render_images(name, bands):
        render = make_renderer([Sample(str(tmp_path / name), lambda: labels)], recipe, bands=bands)
        return torch.cat([render(step)[0] for step in range(10)])

    thermal = render_images("thermal.png", Bands("uint16", ((2000, 4000),)))
    assert (thermal - thermal[:, :1]).abs().max() < 1e-6
    assert (thermal.mean((1, 2, 3)) - 0.5).abs().max() < 0.1
    levels = 255 * render_images("nir.png", Bands("uint8", ((0, 255),) * 4)).mean((2, 3))
    assert (levels[:, 3] - 7).abs().max() < 1.5 and levels[:, 0].std() > 10
