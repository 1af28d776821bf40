"""The training kernels against the CPU path. Without a GPU, they run in the interpreter."""

import os
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gpu_models import MINIMAL_ARCHITECTURE

from eadnet import nn
from eadnet.media.sample import load_sample
from eadnet.model.architecture import IMAGE, Block, ConcatConv, Depthwise, Merge, Pointwise
from eadnet.training.augmentation import rendering as cpu_rendering
from eadnet.training.augmentation.geometric import CropParams
from eadnet.training.augmentation.photometric import (
    ColorJitter,
    Degradation,
    SkyTint,
    apply_degradation,
)
from eadnet.training.augmentation.sampling import AugmentationParams, Paste
from eadnet.training.backend import BackendConfig, EagerBackend
from eadnet.training.config import Recipe
from eadnet.training.data import LoadedSample
from eadnet.training.distributed import DistributedContext
from eadnet.training.loss import compute_class_sums, compute_loss
from eadnet.training.pytorch_model import PyTorchModel

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not (IS_INTERPRETED or torch.cuda.is_available()):
    pytest.skip("needs a CUDA device", allow_module_level=True)
pytest.importorskip("triton")

from eadnet.training.cuda.backend import CudaBackend  # noqa: E402
from eadnet.training.cuda.degradation import degrade_windows  # noqa: E402
from eadnet.training.cuda.loss import compute_fused_class_sums  # noqa: E402
from eadnet.training.cuda.network import TritonModel  # noqa: E402
from eadnet.training.cuda.rendering import render_batch  # noqa: E402

CPU = torch.device("cpu")
DEVICE = CPU if IS_INTERPRETED else torch.device("cuda")
SIDE = 16 if IS_INTERPRETED else 208

SMALL_ARCHITECTURE = (
    ConcatConv("down2", IMAGE, 16),
    ConcatConv("down4", "down2", 64),
    Block("block", "down4", 1),
    Depthwise("down8", "block", 2),
    Pointwise("auxiliary", ("down8",), 48),
    Merge("up4", "block", "down8"),
    Pointwise("classifier", ("up4", "down4"), 11),
)


def get_relative_error(actual, expected):
    return ((actual.cpu() - expected.cpu()).norm() / expected.cpu().norm()).item()


def make_labels(shape, class_count):
    labels = torch.randint(class_count + 1, shape, generator=torch.manual_seed(0))
    return labels.where(labels < class_count, 255).byte()


def compute_step(model, images, labels):
    """Return the class sums and the gradient."""
    device = model.flat_parameters.device
    sums, *auxiliary_outputs = model(images.to(device), labels.to(device))
    loss = compute_loss(sums, torch.linspace(1, 2, len(sums), device=device), 1)
    loss = loss + sum(output.float().square().mean() for output in auxiliary_outputs)
    return sums.detach(), torch.autograd.grad(loss, model.flat_parameters)[0]


def make_network(architecture):
    torch.manual_seed(0)
    network = nn.EADNet(11, architecture if IS_INTERPRETED else "pyramid")
    for module in network.modules():
        if isinstance(module, nn.MMRFC):
            module.dropout.p = 0
        if isinstance(module, torch.nn.PReLU | torch.nn.BatchNorm2d):
            module.weight.detach().uniform_(0.1, 0.6)
    return network


def test_network_gradients_match_pytorch():
    network = make_network(SMALL_ARCHITECTURE)
    images = torch.rand(2, 3, SIDE + 16, SIDE)
    labels = (images[:, 0] * 12).byte().clamp(max=11)
    dtype = torch.float32 if IS_INTERPRETED else torch.bfloat16
    model, reference = TritonModel(network, DEVICE, dtype), PyTorchModel(network, CPU)
    sums, gradient = compute_step(model, images, labels)
    expected_sums, expected = compute_step(reference, images, labels)
    tolerance = 1e-4 if IS_INTERPRETED else 0.02
    assert get_relative_error(sums, expected_sums) < tolerance
    assert get_relative_error(model.bn_statistics, reference.bn_statistics) < tolerance
    if IS_INTERPRETED:
        torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-3)
        return
    # The error of PyTorch's own bfloat16 kernels is the tolerance for each kind of parameter.
    _, autocast_gradient = compute_step(PyTorchModel(network, DEVICE), images, labels)
    errors = measure_norms_by_kind(model.layout, gradient.cpu() - expected)
    limits = measure_norms_by_kind(model.layout, autocast_gradient.cpu() - expected)
    norms = measure_norms_by_kind(model.layout, expected)
    assert not {
        kind: (error, limits[kind], norms[kind])
        for kind, error in errors.items()
        if not error <= 2 * limits[kind] + 0.02 * norms[kind]
    }


def measure_norms_by_kind(layout, vector):
    """Return the norm of each kind of parameter, such as "vertical.weight"."""
    parts = defaultdict(list)
    for name, view in layout.get_views(vector).items():
        parts[".".join(name.split(".")[-2:])].append(view.flatten())
    return {kind: torch.cat(views).norm().item() for kind, views in parts.items()}


@pytest.mark.parametrize(("class_count", "planes", "scale"), [(11, 16, 4), (150, 256, 2)])
def test_class_sums_and_their_gradient_match_pytorch(class_count, planes, scale):
    size = SIDE // 8
    labels = make_labels((2, size * scale, (size + 1) * scale), class_count)
    logits, weights = torch.randn(2, size, size + 1, planes) * 3, torch.randn(class_count, 4)
    logits.requires_grad_()
    actual = compute_fused_class_sums(logits.to(DEVICE), labels.to(DEVICE), class_count).cpu()
    expected = compute_class_sums(logits.permute(0, 3, 1, 2)[:, :class_count], labels)
    assert get_relative_error(actual, expected) < 1e-4
    gradients = [torch.autograd.grad(sums, logits, weights)[0] for sums in (actual, expected)]
    assert get_relative_error(*gradients) < 1e-4


def make_sample(size_hw, working_scale, channels=3):
    image = torch.tensor(load_sample(size_hw))[..., [0, 1, 2, 0][:channels]].contiguous()
    return LoadedSample(image, make_labels(size_hw, 4), working_scale, {}, torch.randn(5, 7, 64))


def test_each_drawn_parameter_has_a_cuda_implementation():
    """A new field fails here until training/cuda applies it and a test below compares it."""
    records = AugmentationParams, CropParams, Paste, Degradation, ColorJitter, SkyTint
    assert [len(record._fields) for record in records] == [5, 6, 2, 3, 5, 3]


def make_cache(samples, device):
    return SimpleNamespace(
        device=torch.device(device), get_sample=lambda index: samples[index].to(device)
    )


@pytest.mark.parametrize("channels", [3, 4])
def test_batched_augmentation_matches_the_cpu_path(channels):
    sizes_hw = (4 * SIDE + 3, 5 * SIDE), (SIDE - 5, 2 * SIDE + 1)
    samples = [make_sample(sizes_hw[0], 0.6, channels), make_sample(sizes_hw[1], 1, channels)]
    rng = np.random.default_rng(0)
    tint = SkyTint(2, np.array([0.6, 0.3, 0.05]), 0.9)
    jitter = ColorJitter(tint, np.eye(3) + rng.uniform(-0.2, 0.2, (3, 3)), -0.5, None)
    pastes = None, Paste(1, np.arange(256) < 2), Paste(0, np.arange(256) == 2)
    batch = [
        AugmentationParams(
            sample_index=index % 2,
            crop=CropParams(
                SIDE, rng.uniform(0.6, 1.5, 2), rng.random(2), index in (1, 2), index > 1
            ),
            degradation=Degradation(blur_radius=0.9 if index == 2 else None),
            paste=pastes[index % 3],
            color_jitter=jitter if index > 1 else None,
        )
        for index in range(4)
    ]
    actual = render_batch(make_cache(samples, DEVICE), batch)
    expected = cpu_rendering.render_batch(make_cache(samples, CPU), batch)
    assert torch.equal(actual.labels.cpu(), expected.labels)
    assert (actual.image.cpu() - expected.image).abs().max() < 4 / 255
    assert (actual.teacher_features.cpu() - expected.teacher_features).abs().max() < 1e-3


@pytest.mark.parametrize("angle", [0.4, -2.0])
def test_rotation_approximates_the_cpu_path(angle):
    sample = make_sample((3 * SIDE, 4 * SIDE), 1)
    sample = replace(sample, teacher_features=torch.arange(3 * 4 * 64.0).view(3, 4, 64) / 768)
    crop = CropParams(SIDE, np.array([1.3, 1.1]), np.array([0.4, 0.6]), True, angle < 0, angle)
    batch = [AugmentationParams(0, crop, Degradation(), None, None)]
    actual = render_batch(make_cache([sample], DEVICE), batch)
    expected = cpu_rendering.render_batch(make_cache([sample], CPU), batch)
    assert (actual.labels.cpu() == expected.labels).float().mean() > 0.99
    assert (actual.image.cpu() - expected.image).abs().mean() < 0.015
    assert (actual.teacher_features.cpu() - expected.teacher_features).abs().max() < 0.02


@pytest.mark.parametrize("is_gray", [False, True])
def test_noise_is_uniform_and_follows_the_seed(is_gray):
    sample = make_sample((SIDE, SIDE), 1)
    sample.image.fill_(128)
    crop = CropParams(SIDE, np.ones(2), np.zeros(2), False)
    batch = [
        AugmentationParams(
            0, crop, Degradation(), None, ColorJitter(None, np.eye(3), 0, 0.1, is_gray)
        )
    ]
    noises = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        noises.append(render_batch(make_cache([sample], DEVICE), batch).image.cpu() - 128 / 255)
    assert torch.equal(noises[0], noises[1])
    assert not torch.equal(noises[0], noises[2])
    assert torch.equal(noises[0][:, 0], noises[0][:, 1]) == is_gray
    assert noises[0].abs().max() <= 0.0501
    assert noises[0].std() == pytest.approx(0.1 / 12**0.5, rel=0.1)


def test_degradations_approximate_pillow():
    degradations = [
        Degradation(blur_radius=1.2),
        Degradation(unsharp_mask=(1.4, 150)),
        Degradation(jpeg_quality=30),
        Degradation(blur_radius=0.4, jpeg_quality=75),
    ]
    image = torch.tensor(load_sample((2 * SIDE, 3 * SIDE)))
    windows = [image.to(DEVICE)[index : SIDE + 9, 3 : 2 * SIDE] for index in range(4)]
    results = degrade_windows(windows, degradations)
    for window, degradation, actual in zip(windows, degradations, results, strict=True):
        expected = apply_degradation(window.cpu(), degradation).float()
        error, change = actual.cpu() - expected, window.cpu() - expected
        assert error.abs().mean() < change.abs().mean() / 3, degradation


def make_backend_config(device):
    sample = make_sample((3 * SIDE, 3 * SIDE), 1)
    sample = replace(sample, labels=sample.image[..., 1] // 24, teacher_features=None).to(device)
    return BackendConfig(
        network=make_network(MINIMAL_ARCHITECTURE),
        recipe=Recipe(),
        cache=make_cache([sample], device),
        class_weights=torch.ones(11, device=device),
        context=DistributedContext(0, 1, device, 1),
        seed=0,
    )


def make_batch(step, side=SIDE):
    positions = np.random.default_rng(step).random((1 if IS_INTERPRETED else 4, 2))
    crops = [CropParams(side, np.ones(2), position, False) for position in positions]
    return [AugmentationParams(0, crop, Degradation(), None, None) for crop in crops]


def test_steps_follow_the_eager_backend_across_a_change_of_crop_size():
    config = make_backend_config(DEVICE)
    reference = EagerBackend("reference", PyTorchModel(config.network, DEVICE), config)
    backend = CudaBackend(config)
    initial = reference.checkpoint_tensors["parameters"].detach().cpu().clone()
    for step, side in enumerate([SIDE] * 2 if IS_INTERPRETED else [SIDE] * 6 + [SIDE - 48] * 6):
        expected_loss = reference.run_step(step, make_batch(step, side), 0.002 / (step + 1))
        loss = backend.run_step(step, make_batch(step, side), 0.002 / (step + 1))
        assert step > 0 or loss == pytest.approx(expected_loss, rel=0.02)
    backend.synchronize()
    actual, expected = backend.checkpoint_tensors, reference.checkpoint_tensors
    changes = (tensors["parameters"].detach().cpu() - initial for tensors in (actual, expected))
    assert get_relative_error(*changes) < 0.75  # Adam amplifies the rounding of zero gradients.
    assert get_relative_error(actual["mean"], expected["mean"]) < (0.01 if IS_INTERPRETED else 0.3)
    assert get_relative_error(actual["statistics"], expected["statistics"]) < 0.05


@pytest.mark.skipif(IS_INTERPRETED, reason="needs a CUDA graph")
def test_replayed_steps_do_not_synchronize_and_report_divergence():
    backend = CudaBackend(make_backend_config(DEVICE))
    degradation = Degradation(blur_radius=1, jpeg_quality=50)
    batch = [params._replace(degradation=degradation) for params in make_batch(0)]
    losses = [backend.run_step(step, batch, 0.01) for step in range(4)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [backend.run_step(step, batch, 0.01) for step in range(4, 40)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < 0.8 * losses[0]
    backend.run_step(40, batch, float("inf"))
    with pytest.raises(FloatingPointError):
        backend.synchronize()
