"""The optimizer and the loss, compared with PyTorch's own."""

import pytest
import torch
from torch.nn import functional

from eadnet.datasets import IGNORE
from eadnet.nn import EADNet
from eadnet.training import optimizer as optimizer_module
from eadnet.training.config import RECIPES
from eadnet.training.loss import compute_class_sums, compute_class_weights, compute_loss
from eadnet.training.optimizer import Optimizer, create_orthogonalizer, orthogonalize
from eadnet.training.parameters import ParameterLayout


def test_paper_recipe_equals_adam_with_a_polynomial_schedule():
    network, recipe = EADNet(3, "paper"), RECIPES["paper"]
    layout = ParameterLayout.from_network(network)
    actual, expected = (
        layout.flatten_parameters(network),
        layout.flatten_parameters(network).requires_grad_(),
    )
    optimizer, adam = Optimizer(recipe, layout, actual), torch.optim.Adam([expected], recipe.rate)
    schedule = torch.optim.lr_scheduler.PolynomialLR(adam, 5, 0.9)
    for step in range(5):
        expected.grad = torch.randn_like(actual)
        optimizer.step(expected.grad, step, recipe.get_learning_rate(step, step / 5))
        adam.step()
        schedule.step()
    assert torch.allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(16, 128), (128, 32), (48, 144)])
def test_orthogonalize_keeps_singular_vectors_and_equalizes_singular_values(shape):
    torch.manual_seed(0)
    matrices = torch.randn(3, *shape) * torch.tensor([1e-5, 1, 1e4])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    projected = left.mT @ orthogonalize(matrices) @ right.mT
    diagonal = projected.diagonal(dim1=1, dim2=2)
    assert diagonal.min() > 0.6 and diagonal.max() < 1.25
    assert (projected - diagonal.diag_embed()).abs().max() < 1e-3
    assert not orthogonalize(torch.zeros(1, *shape)).any()


@pytest.mark.parametrize("shape", [(3, 128, 128), (2, 48, 144), (4, 8, 24), (1, 100, 37)])
def test_cpu_orthogonalizer_matches_float64(shape, monkeypatch):
    monkeypatch.setattr(optimizer_module, "has_fast_bfloat16", lambda device: False)
    torch.manual_seed(0)
    orthogonalizer = create_orthogonalizer(shape, torch.empty(0))
    for magnitude in (1e4, 1e-6, 0):
        matrices = magnitude * torch.randn(shape)
        assert (orthogonalizer(matrices) - orthogonalize(matrices.double())).abs().max() < 1e-5


def test_loss_is_weighted_cross_entropy_plus_soft_iou():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 4, 5, 6), torch.randint(3, (2, 20, 24), dtype=torch.uint8)
    labels[0, :5] = IGNORE
    weights, sums = (
        compute_class_weights(torch.tensor([900.0, 90, 10, 0])),
        compute_class_sums(logits, labels),
    )
    upsampled = functional.interpolate(logits, (20, 24), mode="bilinear")
    cross_entropy = functional.cross_entropy(upsampled, labels.long(), weights, ignore_index=IGNORE)
    assert compute_loss(sums, weights, 0).item() == pytest.approx(cross_entropy.item(), rel=1e-5)
    perfect = 100.0 * functional.one_hot(labels.long().clamp_max(3), 4).movedim(3, 1)
    assert compute_loss(compute_class_sums(perfect, labels), weights, 1) < 0.01
    assert (
        compute_loss(compute_class_sums(logits, torch.full_like(labels, IGNORE)), weights, 1) == 0
    )


def test_chunked_class_sums_have_the_same_value_and_gradient(monkeypatch):
    torch.manual_seed(0)
    logits = torch.randn(2, 7, 9, 11, dtype=torch.float64, requires_grad=True)
    labels, results = torch.randint(7, (2, 35, 44), dtype=torch.uint8), []
    for max_values in (10**6, 2000):
        monkeypatch.setattr("eadnet.training.loss.MAX_CHUNK_VALUES", max_values)
        sums = compute_class_sums(logits, labels)
        results.append((sums, *torch.autograd.grad(sums.square().sum(), logits)))
    assert all(map(torch.allclose, *results, strict=True))
