"""What can be checked of the GPU engine on a CPU."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gpu_models import CLASS_COUNT, MINIMAL_ARCHITECTURE, make_unusual_model
from random_models import make_random_model

from eadnet.backends import devices
from eadnet.backends.pytorch import PyTorchBackend
from eadnet.errors import EadnetError, ModelError
from eadnet.nn import EADNet
from eadnet.training.augmentation.geometric import CropParams
from eadnet.training.augmentation.photometric import Degradation
from eadnet.training.augmentation.sampling import AugmentationParams
from eadnet.training.data import LoadedSample

triton = pytest.importorskip("triton")

from triton_compilation import compile_specialization, get_specialization  # noqa: E402

from eadnet.backends.gpu import check_backend  # noqa: E402
from eadnet.gpu import GpuEngine  # noqa: E402
from eadnet.training.cuda.network import TritonModel  # noqa: E402
from eadnet.training.cuda.rendering import render_batch  # noqa: E402

CUDA_TESTS = Path(__file__).parents[1] / "cuda"
MAX_SHARED_MEMORY = {75: 64 << 10, 87: 99 << 10, 90: 227 << 10}
"""Bytes for each compute capability. 8.7 has more, but stands in for 8.6 and 8.9."""


def get_launches(model, size_hw, batch_size=1):
    images = torch.zeros(batch_size, *size_hw, 3, dtype=torch.uint8)
    return GpuEngine(model, device="cpu").build_plan(images, bgr=True).launches


def test_kernels_match_pytorch_in_the_interpreter():
    # Triton reads this variable when it is imported, so the tests need their own process.
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", CUDA_TESTS],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert " passed" in process.stdout


@pytest.mark.parametrize("capability", MAX_SHARED_MEMORY)
def test_each_kernel_compiles(capability):
    launches = get_launches(make_unusual_model(), (16, 16))
    first_launches = {launch.kernel: launch for launch in reversed(launches)}
    assert len(first_launches) == 9
    for launch in first_launches.values():
        if capability == 75:  # Without tensor cores a product is unrolled, and compiles slowly.
            launch.arguments["TILE"] = 16
        compiled = compile_specialization(get_specialization(launch), capability)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= MAX_SHARED_MEMORY[capability]


def test_each_training_kernel_compiles(monkeypatch):
    launches = {}

    def record_launch(kernel, *values, **keywords):
        arguments = dict(zip(kernel.arg_names, values, strict=False)) | keywords
        launches.setdefault(kernel, SimpleNamespace(kernel=kernel, arguments=arguments))

    monkeypatch.setattr(triton.JITFunction, "run", record_launch)
    image = torch.zeros(32, 32, 3, dtype=torch.uint8)
    sample = LoadedSample(image, image[..., 0].clone(), 1, {}, torch.zeros(4, 4, 64))
    crop = CropParams(32, np.ones(2), np.zeros(2), False)
    params = AugmentationParams(0, crop, Degradation(jpeg_quality=50), None, None)
    batch = render_batch(SimpleNamespace(get_sample=lambda _: sample), [params])
    model = TritonModel(EADNet(3, "pyramid"), torch.device("cpu"), torch.bfloat16)
    model(batch.image, batch.labels)[0].sum().backward()
    assert len(launches) == 17
    for launch in launches.values():
        compiled = compile_specialization(get_specialization(launch), 87)
        assert compiled.metadata.shared <= MAX_SHARED_MEMORY[87]


def test_sizes_and_batches_share_few_specializations():
    specializations = {
        get_specialization(launch)
        for size_hw, batch_size in [((1, 1), 1), ((720, 960), 1), ((333, 1001), 3)]
        for launch in get_launches("camvid", size_hw, batch_size)
    }
    assert len(specializations) <= 16


def test_arena_reuses_the_memory_of_dead_activations():
    engine = GpuEngine("camvid-paper", "native", device="cpu")
    engine.build_plan(torch.zeros(1, 1024, 2048, 3, dtype=torch.uint8))
    assert engine.arena_size <= 64 << 20


@pytest.mark.parametrize(
    "images",
    [torch.zeros(4, 4, 3).byte(), torch.zeros(1, 0, 4, 3).byte(), torch.zeros(1, 4, 4, 2).byte()],
)
def test_invalid_batches_are_refused(images):
    with pytest.raises(EadnetError, match=r"images|bands"):
        GpuEngine(make_random_model(MINIMAL_ARCHITECTURE, CLASS_COUNT), device="cpu")(images)


def test_self_check_accepts_only_a_matching_backend():
    model, other = (make_random_model(MINIMAL_ARCHITECTURE, CLASS_COUNT, seed) for seed in (0, 1))
    check_backend(PyTorchBackend(model, "float32", "cpu"), model)
    with pytest.raises(ModelError, match="differs from PyTorch"):
        check_backend(PyTorchBackend(other, "float32", "cpu"), model)


def test_failed_engine_falls_back_to_pytorch_with_a_warning(monkeypatch):
    monkeypatch.setattr(devices, "USE_GPU_ENGINE", True)
    monkeypatch.setattr(devices, "supports_triton", lambda _: True)
    model = make_random_model(MINIMAL_ARCHITECTURE, CLASS_COUNT)
    with pytest.warns(UserWarning, match="GPU engine failed"):  # Kernels cannot launch on the CPU.
        assert devices.open_device_backend(model, "auto", "cpu").name == "pytorch (cpu)"
