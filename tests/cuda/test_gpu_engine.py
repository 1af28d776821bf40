"""Graphs, threads, streams and memory, which only a real GPU exercises."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from random_models import make_noise_image

import eadnet
from eadnet.backends import devices
from eadnet.backends.pytorch import PyTorchBackend
from eadnet.media.sample import load_sample
from eadnet.model.file import read_model

if not torch.cuda.is_available():
    pytest.skip("needs a CUDA device", allow_module_level=True)
pytest.importorskip("triton")

from eadnet.gpu import GpuEngine
from eadnet.gpu.engine import MAX_CACHED_PLANS


@pytest.fixture
def engine():
    return GpuEngine("camvid", "native")


@pytest.fixture
def enable_engine(monkeypatch):
    monkeypatch.setattr(devices, "USE_GPU_ENGINE", True)


def make_batch(size_hw, seed=0):
    return torch.tensor(make_noise_image(size_hw, seed))[None].cuda()


@pytest.mark.usefixtures("enable_engine")
@pytest.mark.parametrize("name", ["camvid", "camvid-paper"])
@pytest.mark.parametrize("size_hw", [(720, 960), (487, 1013)])
def test_bundled_models_give_the_float32_labels(name, size_hw):
    segmenter, image = eadnet.load(name, device="cuda"), load_sample(size_hw)
    actual, expected = segmenter(image), eadnet.load(name, device="cpu:0")(image)
    assert segmenter.backend.startswith("triton")
    assert (actual.labels == expected.labels).mean() > 0.997
    assert abs(actual.confidence - expected.confidence).mean() < 0.002


@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_pytorch_backend_gives_the_cpu_labels(precision):
    model, arguments = (
        read_model("camvid"),
        (load_sample((360, 480)), (720, 960), (360, 480), False),
    )
    actual = PyTorchBackend(model, precision, "cuda").run(*arguments)
    expected = PyTorchBackend(model, "float32", "cpu").run(*arguments)
    assert (actual.labels == expected.labels).mean() > 0.995
    assert abs(actual.confidence() - expected.confidence()).mean() < 0.003


def test_graph_replay_equals_direct_launches_and_leaves_earlier_results(engine):
    images = make_batch((131, 517))
    first = engine(images)
    labels, confidence = first.labels.clone(), first.compute_confidence()
    with torch.inference_mode():
        other = engine(make_batch((131, 517), seed=1))
    assert not torch.equal(other.labels, labels)
    assert torch.equal(first.labels, labels)
    assert torch.equal(first.compute_confidence(), confidence)
    assert torch.equal(engine(images).compute_confidence(), confidence)


def test_results_do_not_depend_on_stale_memory(engine):
    images = make_batch((99, 301))
    expected = engine(images).compute_confidence()
    engine._arena.fill_(255)  # NaN in float16.
    assert torch.equal(engine(images).compute_confidence(), expected)


def test_threads_on_their_own_streams_share_an_engine(engine):
    batches = [make_batch((90 + 40 * (seed % 3), 300), seed) for seed in range(6)]
    expected = [GpuEngine("camvid", "native")(images).labels.cpu() for images in batches]

    def count_mismatches(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [engine(batches[index]).labels for _ in range(30)]
            return sum(not torch.equal(labels.cpu(), expected[index]) for labels in results)

    with ThreadPoolExecutor(len(batches)) as executor:
        assert list(executor.map(count_mismatches, range(len(batches)))) == [0] * len(batches)


@pytest.mark.usefixtures("enable_engine")
def test_threads_share_a_segmenter():
    segmenter = eadnet.load(device="cuda")
    images = [make_noise_image((200 + seed % 4, 300), seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(segmenter, images))
    for image, result in zip(images, results, strict=True):
        np.testing.assert_array_equal(result.confidence, segmenter(image).confidence)


def test_memory_is_bounded_over_many_sizes(engine):
    engine(make_batch((400, 400)))
    allocated = torch.cuda.memory_allocated()
    for side in range(300, 300 + 4 * MAX_CACHED_PLANS):
        for _ in range(2):
            engine(make_batch((side, side)))
    assert torch.cuda.memory_allocated() - allocated < 1 << 20


def test_buffers_may_exceed_32_bit_offsets(engine):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of device memory")
    image = make_batch((1024, 2048))
    labels = engine(image.expand(260, -1, -1, -1)).labels
    assert torch.equal(labels[-1], engine(image).labels[0])
