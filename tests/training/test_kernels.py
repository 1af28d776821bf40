"""The fused kernels compared with the PyTorch modules in float64."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eadnet.datasets import IGNORE
from eadnet.model.architecture import (
    IMAGE,
    MAX_DILATION,
    Block,
    ConcatConv,
    Pointwise,
    build_architecture,
)
from eadnet.nn import MMRFC, EADNet
from eadnet.training import library
from eadnet.training.fused import loss as fused_loss
from eadnet.training.fused import runner, tape
from eadnet.training.fused.network import FusedNetwork
from eadnet.training.loss import compute_class_sums
from eadnet.training.parameters import ParameterLayout

pytestmark = pytest.mark.skipif(not library.load_library(), reason="the kernels are not built")

TOLERANCE = 1e-3
"""Relative to the largest absolute value in a tensor."""


@pytest.fixture(autouse=True)
def use_small_row_chunks(monkeypatch):
    """Give small images several row chunks of unequal height."""
    monkeypatch.setattr(tape, "ROW_CHUNK_VALUES", 2048)


def build_one_block_architecture(channels, dilation):
    stem = [ConcatConv("a", IMAGE, 16), ConcatConv("b", "a", 64), ConcatConv("c", "b", 128)]
    stem = stem[: 2 if channels == 64 else 3]
    return (*stem, Block("block", stem[-1].name, dilation), Pointwise("last", ("block",), 5))


def make_random_network(architecture, slopes=(-0.5, 1.0), dropout=0.0):
    network = EADNet(architecture[-1].channels, architecture)
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.uniform_(0.5, 1.5)
                module.bias.uniform_(-0.5, 0.5)
            elif isinstance(module, torch.nn.PReLU):
                module.weight.uniform_(*slopes)
            elif isinstance(module, MMRFC):
                module.dropout.p = dropout
    return network


def run_fused_pass(network, images, use_bfloat16=False):
    """Return the logits, a random gradient for them, and the parameters' gradients.

    They come from the tape's second replay, which exposes stale buffers.
    """
    layout = ParameterLayout.from_network(network)
    flat = layout.flatten_parameters(network).requires_grad_()
    fused = FusedNetwork(network, layout, flat, images.shape, use_bfloat16)
    for _ in range(2):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            (logits,) = fused(images)
        logits_copy, grad_logits = logits.detach().clone(), torch.randn(logits.shape)
        (gradient,) = torch.autograd.grad(logits, flat, grad_logits)
    return logits_copy, grad_logits, layout.get_views(gradient)


def measure_errors(network, images, prepare=lambda reference: None, use_bfloat16=False):
    """Return the relative error of the logits, each gradient and each running statistic."""
    network = copy.deepcopy(network)
    with torch.no_grad():  # Set the running statistics near the data's, as during a run.
        for module in network.modules():
            module.momentum = 1
        network.coarse_logits(images * 0.9)
        for module in network.modules():
            module.momentum = 0.1
    reference = copy.deepcopy(network).double()
    prepare(reference)
    logits, grad_logits, gradients = run_fused_pass(network, images, use_bfloat16)
    for _ in range(2):
        expected = reference.coarse_logits(images.double())
    expected.backward(grad_logits.double())
    # A bias before a BatchNorm has a zero gradient, plus rounding error of the others' scale.
    floor = 0.03 * max(parameter.grad.abs().max() for parameter in reference.parameters())
    pairs = {"logits": (logits, expected.detach(), 0)}
    pairs |= {n: (gradients[n], p.grad, floor) for n, p in reference.named_parameters()}
    pairs |= {n: (network.get_buffer(n), b, 0) for n, b in reference.named_buffers() if b.ndim}
    return {
        n: (a - b).abs().max() / max(b.abs().max(), floor) for n, (a, b, floor) in pairs.items()
    }


def assert_matches_float64(network, draw_images, **options):
    """Retry, since float32 may take the other branch of a PReLU whose input is nearly zero.

    That fails one draw of images, whereas a bug fails all of them.
    """
    for _ in range(4):
        errors = measure_errors(network, draw_images(), **options)
        if all(error <= TOLERANCE for error in errors.values()):
            return
    pytest.fail(str({name: error for name, error in errors.items() if not error <= TOLERANCE}))


@pytest.mark.parametrize("dilation", range(1, MAX_DILATION + 1))
@pytest.mark.parametrize("channels", [64, 128])
@pytest.mark.parametrize("long_axis", [0, 1])
def test_every_gradient_of_a_block_at_every_dilation(channels, dilation, long_axis):
    torch.manual_seed(dilation)
    stride, network = (
        channels // 16,
        make_random_network(build_one_block_architecture(channels, dilation)),
    )
    size_hw = [3 * stride - 1] * 2
    size_hw[long_axis] = stride * (4 * dilation + 5) - 1  # The widest taps must reach pixels.
    assert_matches_float64(network, lambda: torch.rand(2, 3, *size_hw))


@pytest.mark.parametrize("isa", library.list_instruction_sets())
@pytest.mark.parametrize("name", ["paper", "pyramid"])
def test_every_gradient_of_a_network_on_every_instruction_set(name, isa, monkeypatch):
    monkeypatch.setattr(runner, "list_instruction_sets", lambda: [isa])
    torch.manual_seed(0)
    # Some of this many PReLU inputs are always nearly zero, so use slopes near 1.
    network = make_random_network(build_architecture(name, 19), slopes=(0.999, 1.001))
    assert_matches_float64(network, lambda: torch.rand(2, 3, 67, 85))


@settings(max_examples=15)
@given(st.integers(2, 3), st.integers(1, 30), st.integers(9, 30), st.booleans())
def test_odd_and_tiny_sizes(count, height, width, is_transposed):
    torch.manual_seed(height)
    network = make_random_network(build_one_block_architecture(64, 2))
    size_hw = (width, height) if is_transposed else (height, width)
    assert_matches_float64(network, lambda: torch.rand(count, 3, *size_hw))


def list_bfloat16_instruction_sets():
    """The AVX-512 variant needs the BF16 extension. The others emulate it."""
    has_bfloat16 = library.has_fast_bfloat16_kernels()
    return [isa for isa in library.list_instruction_sets() if isa != "avx512" or has_bfloat16]


@pytest.mark.parametrize("isa", list_bfloat16_instruction_sets())
@pytest.mark.parametrize("channels", [64, 128])
def test_bfloat16_gradients_with_nearly_constant_channels(channels, isa, monkeypatch):
    monkeypatch.setattr(runner, "list_instruction_sets", lambda: [isa])
    torch.manual_seed(0)
    network = make_random_network(build_one_block_architecture(channels, 2), (0.999, 1.001))
    with torch.no_grad():  # A BatchNorm magnifies each of these channels' variation.
        network.a.norm.weight[-1], network.a.norm.bias[-1] = 0.01, 3
        network.block.depthwise.bias[::2] = 20
    errors = measure_errors(network, torch.rand(2, 3, 67, 85), use_bfloat16=True)
    # The gradient of a bias before a BatchNorm is only rounding error, relative to the floor.
    limits = {name: 0.2 if name.endswith(".bias") else 0.02 for name in errors}
    assert {name: error for name, error in errors.items() if not error <= limits[name]} == {}


def test_channel_dropout():
    torch.manual_seed(0)
    network = make_random_network(build_one_block_architecture(64, 1), dropout=0.3)
    torch.manual_seed(0)  # The dropout mask is the first draw in `run_fused_pass`.
    dropout_mask = torch.empty(3, 64, 1, 1).bernoulli_(0.7) / 0.7

    def apply_same_dropout(reference):
        reference.block.dropout.forward = lambda features: features * dropout_mask

    assert_matches_float64(network, lambda: torch.rand(3, 3, 12, 16), prepare=apply_same_dropout)


def test_max_pool_with_ties_propagates_its_gradient_once():
    torch.manual_seed(0)
    images = torch.rand(2, 3, 2, 2).repeat_interleave(12, 2).repeat_interleave(12, 3)
    assert_matches_float64(
        make_random_network(build_one_block_architecture(64, 1), (0.999, 1.001)), lambda: images
    )


def test_results_are_deterministic_and_thread_count_affects_only_rounding():
    torch.manual_seed(0)
    network = make_random_network(build_architecture("pyramid", 3), slopes=(0.999, 1.001))
    images, previous_thread_count, results = torch.rand(3, 3, 48, 40), torch.get_num_threads(), []
    try:
        for threads in (1, 3, 3):
            torch.set_num_threads(threads)
            torch.manual_seed(1)
            gradients = run_fused_pass(copy.deepcopy(network), images)[2]
            results.append(torch.cat([gradient.flatten() for gradient in gradients.values()]))
    finally:
        torch.set_num_threads(previous_thread_count)
    assert torch.equal(results[1], results[2])
    assert (results[0] - results[1]).norm() < 1e-3 * results[0].norm()


@given(
    classes=st.sampled_from([1, 2, 11, 40, 255]),
    size_hw=st.tuples(st.integers(1, 20), st.integers(1, 140)),
    stride=st.sampled_from([4, 8]),
    magnitude=st.sampled_from([1, 100]),
)
def test_class_sums_and_their_gradient(classes, size_hw, stride, magnitude):
    torch.manual_seed(classes)
    logits = magnitude * torch.randn(2, classes, *(-(-side // stride) for side in size_hw))
    labels = torch.randint(classes, (2, *size_hw), dtype=torch.uint8)
    labels[torch.rand(labels.shape) < 0.2] = IGNORE
    grad_sums, results = torch.randn(classes, 4), []
    for function, source in (
        (fused_loss.compute_class_sums, logits),
        (compute_class_sums, logits.double()),
    ):
        sums = function(source.requires_grad_(), labels)
        results.append((sums, *torch.autograd.grad((sums * grad_sums).sum(), source)))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).abs().max() <= 2e-4 * max(1, expected.abs().max())
