import numpy as np
import pytest
import torch
from random_models import make_noise_image, make_random_model, to_batch

from eadnet import EadnetError
from eadnet.model.architecture import NETWORKS, build_architecture
from eadnet.model.weights import count_macs, count_parameters, get_weight_shapes
from eadnet.nn import MMRFC, EADNet, load


def count_conv_parameters(module):
    convs = (child for child in module.modules() if isinstance(child, torch.nn.Conv2d))
    return sum(parameter.numel() for conv in convs for parameter in conv.parameters())


def test_block_has_the_published_parameter_count():
    assert count_conv_parameters(MMRFC(128, 2)) == 27_360


def test_network_has_the_published_parameter_count():
    network = EADNet(19, network="paper")
    assert sum(parameter.numel() for parameter in network.parameters()) == 347_407
    assert count_parameters(network.architecture) == 347_407


@pytest.mark.parametrize("channels", [8, 32, 64, 96, 128, 256])
def test_block_parameter_counts_follow_the_formulas(channels):
    block, width = MMRFC(channels, 3), channels // 8
    reduce = channels * width + width
    dense, *depthwise = map(count_conv_parameters, block.branches)
    assert dense == reduce + 2 * (3 * width * width + width)
    assert depthwise == [reduce + 2 * (3 * width + width)] * 3
    fusion = count_conv_parameters(block.depthwise) + count_conv_parameters(block.conv)
    assert fusion == (9 + 1) * channels // 2 + channels * channels + channels
    assert count_conv_parameters(block) == 51 * channels**2 // 32 + 39 * channels // 4


@pytest.mark.parametrize("channels", [32, 128])
def test_block_costs_one_mac_per_weight_and_pixel(channels):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        MMRFC(channels, 2)(torch.zeros(1, channels, 6, 10))
    bias_count = 3 * channels
    assert counter.get_total_flops() == 2 * 60 * (
        count_conv_parameters(MMRFC(channels, 2)) - bias_count
    )


@pytest.mark.parametrize("dilation", [1, 2, 6])
def test_branch_receptive_fields_match_their_dilations(dilation):
    d = dilation
    expected = [(1, 1), (d, d), (2 * d, 4 * d), (4 * d, 2 * d)]
    for branch, (vertical, horizontal) in zip(MMRFC(64, d).branches, expected, strict=True):
        features = torch.rand(1, 64, 51, 51, requires_grad=True)
        branch(features)[0, :, 25, 25].sum().backward()
        rows, columns = np.nonzero(features.grad[0].abs().sum(0).numpy())
        assert set(rows) == {25 - vertical, 25, 25 + vertical}
        assert set(columns) == {25 - horizontal, 25, 25 + horizontal}


def test_mac_counts_at_cityscapes_size():
    assert round(count_macs(build_architecture("paper", 19), (1024, 2048)) / 1e9, 1) == 15.9
    assert count_macs(build_architecture("pyramid", 19), (1024, 2048)) <= 10e9
    assert count_parameters(build_architecture("pyramid", 19)) <= 500_000


@pytest.mark.parametrize("name", NETWORKS)
def test_weight_shapes_match_the_state_dict(name):
    network = EADNet(7, name)
    state = {key: tuple(value.shape) for key, value in network.state_dict().items() if value.ndim}
    assert state == get_weight_shapes(network.architecture)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("size_hw", [(1, 1), (9, 34)])
def test_logits_have_the_image_size(name, size_hw):
    logits = load(make_random_model(name))(to_batch(make_noise_image(size_hw)))
    assert (logits.shape, logits.view(5, -1).shape) == ((1, 5, *size_hw), (5, np.prod(size_hw)))


def test_loading_preserves_the_rng_state():
    before = torch.get_rng_state()
    assert not load("camvid-paper").training
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "build", [lambda: MMRFC(100, 1), lambda: MMRFC(64, 7), lambda: EADNet(3, "x")]
)
def test_invalid_network_arguments_are_rejected(build):
    with pytest.raises(EadnetError):
        build()
