"""A network for inference only, with each block's BatchNorms folded into its last conv."""

from functools import partial

import torch
from torch import Tensor, nn

from eadnet.model import architecture as spec
from eadnet.model.file import Model
from eadnet.model.folding import LayerWeights
from eadnet.nn.layers import MMRFC
from eadnet.nn.network import EADNet, load


def load_folded(model: Model, dtype: torch.dtype = torch.float32) -> EADNet:
    """Return a network that takes float32 images and computes most layers in `dtype`."""
    network = load(model).requires_grad_(False)
    float32_names = _find_float32_layers(model.architecture)
    for name, layer in network.named_children():
        if isinstance(layer, MMRFC):
            _fold_block(layer, LayerWeights(model.weights, name))
        layer_dtype = torch.float32 if name in float32_names else dtype
        layer.to(layer_dtype).register_forward_pre_hook(partial(_cast_inputs, layer_dtype))
    return network


def _fold_block(block: MMRFC, weights: LayerWeights) -> None:
    weight, bias = map(torch.tensor, weights.fold_block_conv())
    block.conv.load_state_dict({"weight": weight, "bias": bias})
    for name in ("inner_norm", "norm", "dropout"):
        setattr(block, name, nn.Identity())


def _find_float32_layers(architecture: spec.Architecture) -> set[str]:
    """Return the first layer and its readers.

    A pooled channel of the first layer can vary by as little as a fiftieth of its mean, which
    16 bits do not resolve.
    """
    first_name = architecture[0].name
    return {first_name} | {
        layer.name for layer in architecture if first_name in spec.get_sources(layer)
    }


def _cast_inputs(
    dtype: torch.dtype, _: nn.Module, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    return tuple(features.to(dtype) for features in inputs)
