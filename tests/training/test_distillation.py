"""Distilling a teacher's features."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from eadnet.datasets import IGNORE, Sample, open_dataset
from eadnet.errors import DataError
from eadnet.model.file import read_model
from eadnet.nn import EADNet
from eadnet.training.augmentation.geometric import CropParams, crop_sample
from eadnet.training.data import LoadedSample
from eadnet.training.distillation import (
    FEATURE_CHANNELS,
    FEATURE_STRIDE,
    add_distillation_head,
    open_feature_file,
)
from eadnet.training.fused.network import FusedModel
from eadnet.training.pytorch_model import PyTorchModel
from eadnet.training.teacher.head import fit_projection

CPU = torch.device("cpu")


@given(
    st.tuples(st.integers(40, 160), st.integers(40, 160)),
    st.tuples(st.floats(0.5, 2), st.floats(0.5, 2)),
    st.tuples(st.floats(0, 1), st.floats(0, 1)),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from([0, 0.3, -2]),
)
def test_teacher_features_align_with_pixels(size_hw, scale_hw, position_yx, flips, angle):
    def make_coordinates(shape):
        return torch.tensor((np.indices(shape).transpose(1, 2, 0) + 0.5) / shape).float()

    image = (functional.pad(make_coordinates(size_hw), (0, 1)) * 255).round().byte()
    sample = LoadedSample(
        image, torch.zeros(size_hw, dtype=torch.uint8), 1, {}, make_coordinates((30, 40))
    )
    crop = crop_sample(
        sample, CropParams(64, np.array(scale_hw), np.array(position_yx), *flips, angle)
    )
    expected = functional.avg_pool2d(crop.image[:2], FEATURE_STRIDE).permute(1, 2, 0)
    padding = functional.avg_pool2d((crop.labels == IGNORE).float()[None], FEATURE_STRIDE)[0]
    errors = (crop.teacher_features - expected).abs()[padding == 0]
    if angle:  # Rotation blends the cells next to the padding with zeros.
        assert len(errors) < 16 or errors.median() < 0.005
    else:
        assert errors.max() < 0.012
        assert not crop.teacher_features[padding == 1].any()


@pytest.mark.parametrize(("name", "source"), [("camvid", "refine"), ("camvid-paper", "block8_9")])
def test_fused_gradient_matches_pytorch_through_both_heads(name, source):
    architecture = add_distillation_head(read_model(name)).architecture
    assert architecture[-2].sources == (source,)
    torch.manual_seed(0)
    network, gradients = EADNet(11, architecture), []
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout2d):
            module.p = 0
    images, labels = torch.rand(2, 3, 64, 80), torch.randint(11, (2, 64, 80), dtype=torch.uint8)
    for model_type in (FusedModel, PyTorchModel):
        model = model_type(network, CPU)
        sums, features = model(images, labels)
        loss = sums[:, 2].sum() / labels.numel() + features.square().mean()
        gradients += torch.autograd.grad(loss, model.flat_parameters)
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


def test_feature_file_of_an_old_run_is_keyed_by_image_contents(boxes, tmp_path):
    old_runs = Path(__file__).with_name("runs_0_4_0")
    path = old_runs / "hints.safetensors"
    moved = Sample(str(shutil.copy(old_runs / "data/images/a.png", tmp_path / "moved.png")), None)
    original = Sample(str(old_runs / "data/images/a.png"), None)
    outputs = open_feature_file(path, [moved, original])
    assert outputs.teacher_name == "random"
    assert np.array_equal(outputs.read_features(moved), outputs.read_features(original))
    with pytest.raises(DataError, match=r"has no teacher features for .*val0\.png"):
        open_feature_file(path, open_dataset(boxes).splits["val"])
    for invalid_path in (tmp_path / "missing", boxes / "classes.txt", boxes):
        with pytest.raises(DataError, match="cannot be read as teacher features"):
            open_feature_file(invalid_path, [])


def test_projection_keeps_the_principal_components_at_unit_scale():
    torch.manual_seed(0)
    vectors = 3 + torch.randn(20_000, 2 * FEATURE_CHANNELS) * torch.tensor(
        [5, 0.01] * FEATURE_CHANNELS
    )
    mean, matrix = fit_projection(vectors)
    projected = (vectors - mean) @ matrix
    assert projected.square().mean() == pytest.approx(1, abs=0.1)
    assert projected.mean(0).abs().max() < 0.1
    large_components = vectors[:, ::2] - 3
    reconstructed = projected @ torch.linalg.lstsq(projected, large_components).solution
    assert (reconstructed - large_components).norm() < 0.05 * large_components.norm()
