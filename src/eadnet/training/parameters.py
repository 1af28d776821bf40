"""A network's parameters as one flat vector, so that an update takes few operator calls."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from eadnet.model.file import Float32Array
from eadnet.nn import EADNet


@dataclass(frozen=True)
class ParameterLayout:
    """The order in the flat vector: the hidden dense convs grouped by shape, then the rest."""

    shapes: dict[str, torch.Size]
    matrix_groups: tuple[tuple[int, int, int], ...]
    """The (count, outputs, inputs) of each group of convs."""

    @classmethod
    def from_network(cls, network: EADNet) -> ParameterLayout:
        groups: dict[torch.Size, list[str]] = {}
        for name in _find_hidden_dense_weights(network):
            groups.setdefault(network.get_parameter(name).shape, []).append(name)
        shapes = {name: shape for shape, names in groups.items() for name in names}
        shapes |= {name: parameter.shape for name, parameter in network.named_parameters()}
        sizes = ((len(names), shape[0], shape[1:].numel()) for shape, names in groups.items())
        return cls(shapes, tuple(sizes))

    def flatten_parameters(self, network: EADNet) -> Tensor:
        """Return a copy of the parameters of `network` as one vector."""
        return torch.cat([network.get_parameter(name).detach().flatten() for name in self.shapes])

    def get_views(self, flat: Tensor) -> dict[str, Tensor]:
        """Return each parameter's view of `flat`, by name."""
        parts = flat.split_with_sizes([shape.numel() for shape in self.shapes.values()])
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: part.view(shape) for (name, shape), part in pairs}

    def split_matrices(self, flat: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return a view of `flat` for each of `matrix_groups`, and one of the remainder."""
        sizes = [count * outputs * inputs for count, outputs, inputs in self.matrix_groups]
        *groups, remainder = flat.split_with_sizes([*sizes, len(flat) - sum(sizes)])
        pairs = zip(groups, self.matrix_groups, strict=True)
        return [group.view(shape) for group, shape in pairs], remainder


class FlatParameterModel(nn.Module):
    """A copy of `network` in training mode, whose only parameter is `flat_parameters`.

    A subclass's `forward` takes float32 images, (N, C, H, W) in [0, 1], and uint8 labels,
    (N, H, W). It returns `loss.compute_class_sums`, followed by the output of any auxiliary head.
    """

    network: EADNet
    """Owns the BatchNorm buffers. Its own parameters are never updated."""

    def __init__(self, network: EADNet, device: torch.device) -> None:
        super().__init__()
        self.layout = ParameterLayout.from_network(network)
        self.flat_parameters = nn.Parameter(self.layout.flatten_parameters(network).to(device))
        # Do not register a submodule: DistributedDataParallel would wait for its gradients.
        object.__setattr__(self, "network", copy.deepcopy(network).to(device).train())
        self.bn_statistics = _flatten_bn_statistics(self.network)
        """(2, channels): the running means and variances of all BatchNorm layers."""

    def get_weights(self) -> dict[str, Float32Array]:
        """Return a copy of the arrays that a model file stores."""
        views = self.layout.get_views(self.flat_parameters.detach().to("cpu", copy=True))
        return self.network.get_weights() | {name: view.numpy() for name, view in views.items()}


def _find_hidden_dense_weights(network: EADNet) -> list[str]:
    outer_layers = network.architecture[0].name, network.architecture[-1].name
    return [
        f"{name}.weight"
        for name, module in network.named_modules()
        if isinstance(module, nn.Conv2d)
        and module.groups == 1
        and name.partition(".")[0] not in outer_layers
    ]


def _flatten_bn_statistics(network: EADNet) -> Tensor:
    """Rebind the running means and variances to views of one new tensor, and return it."""
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    rows = [[norm.get_buffer(name) for norm in norms] for name in ("running_mean", "running_var")]
    statistics = torch.stack([torch.cat(buffers) for buffers in rows])
    for buffers, row in zip(rows, statistics, strict=True):
        views = row.split([len(buffer) for buffer in buffers])
        for buffer, view in zip(buffers, views, strict=True):
            buffer.data = view
    return statistics
