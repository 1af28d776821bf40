"""Rearranges the flat parameter vector into the tables that the kernels read, in one scatter.

The functions here run once, on each parameter's indices instead of its values. Indices count from
1, so that the zeros of padding mark the entries that belong to no parameter.
"""

import torch
from torch import Tensor
from torch.nn import functional

from eadnet.gpu.packing import pad_channels
from eadnet.model import architecture as spec
from eadnet.training.parameters import ParameterLayout

Tables = dict[str, Tensor]
IMAGE_CHANNELS = 4
"""The first conv's inputs are padded to this count, for which cuDNN has tensor core kernels."""


class TableLayout:
    """The position of each parameter in its layer's tables."""

    def __init__(
        self, architecture: spec.Architecture, layout: ParameterLayout, device: torch.device
    ) -> None:
        parameter_count = sum(shape.numel() for shape in layout.shapes.values())
        indices = layout.get_views(torch.arange(1, parameter_count + 1))
        self._shapes: dict[tuple[str, str], torch.Size] = {}
        parts = []
        for layer in architecture:
            prefix = f"{layer.name}."
            own = {k.removeprefix(prefix): v for k, v in indices.items() if k.startswith(prefix)}
            for name, table in _build_tables(layer, own).items():
                self._shapes[layer.name, name] = table.shape
                parts.append(table.flatten())
        self._sizes = [len(part) for part in parts]
        self._positions = torch.cat(parts).argsort()[-parameter_count:].to(device)

    def get_tables(self, flat_parameters: Tensor) -> dict[str, Tables]:
        """Return the float32 tables by layer name and table name. They are differentiable."""
        zeros = flat_parameters.new_zeros(sum(self._sizes))
        parts = zeros.scatter(0, self._positions, flat_parameters).split_with_sizes(self._sizes)
        tables: dict[str, Tables] = {}
        for ((layer_name, name), shape), part in zip(self._shapes.items(), parts, strict=True):
            tables.setdefault(layer_name, {})[name] = part.view(shape)
        return tables


def _build_tables(layer: spec.Layer, parameters: Tables) -> Tables:
    tables = {}
    if "norm.weight" in parameters:
        names = "norm.weight", "norm.bias", "prelu.weight"
        tables["norm"] = torch.stack([parameters[name] for name in names])
    match layer:
        case spec.ConcatConv():
            tables |= _pad_conv(parameters, layer.channels)
            tables["weight"] = _pad_inputs(tables["weight"]).permute(0, 2, 3, 1)
        case spec.Block():
            tables |= _build_block_tables(parameters)
        case spec.Depthwise():
            tables["taps"] = _stack_taps(parameters, "conv")
        case spec.Pointwise():
            tables |= _pad_conv(parameters, pad_channels(layer.channels))
            tables["weight"] = tables["weight"].flatten(1)
    return tables


def _build_block_tables(parameters: Tables) -> Tables:
    def collect_branches(name: str) -> list[Tensor]:
        return [parameters[f"branches.{index}.{name}"] for index in range(spec.BRANCH_COUNT)]

    slopes = torch.cat(collect_branches("prelu.weight"))
    tables = {
        "reduce_weight": torch.cat(collect_branches("reduce.weight")).flatten(1),
        "reduce_bias": torch.cat(collect_branches("reduce.bias")),
        "taps": _stack_taps(parameters, "depthwise"),
        "inner_norm": torch.stack([parameters["inner_norm.weight"], parameters["inner_norm.bias"]]),
        "weight": parameters["conv.weight"].flatten(1),
        "bias": parameters["conv.bias"],
    }
    for name, last_row in (("vertical", torch.zeros_like(slopes)), ("horizontal", slopes)):
        matrices = _build_branch_matrices(collect_branches(f"{name}.weight"))
        tables[name] = torch.vstack(
            [*matrices, torch.cat(collect_branches(f"{name}.bias")), last_row]
        )
    return tables


def _build_branch_matrices(weights: list[Tensor]) -> list[Tensor]:
    """Return a block-diagonal (inputs, outputs) matrix for each of the three taps."""
    dense, *depthwise = (weight.flatten(2) for weight in weights)
    return [
        torch.block_diag(dense[:, :, tap].T, *(weight[:, 0, tap].diag() for weight in depthwise))  # type: ignore[no-untyped-call]
        for tap in range(3)
    ]


def _stack_taps(parameters: Tables, name: str) -> Tensor:
    return torch.vstack([parameters[f"{name}.weight"].flatten(1).T, parameters[f"{name}.bias"]])


def _pad_conv(parameters: Tables, output_count: int) -> Tables:
    weight, bias = parameters["conv.weight"], parameters["conv.bias"]
    padding = output_count - len(bias)
    return {
        "weight": functional.pad(weight, (0, 0, 0, 0, 0, 0, 0, padding)),
        "bias": functional.pad(bias, (0, padding)),
    }


def _pad_inputs(weight: Tensor) -> Tensor:
    return functional.pad(weight, (0, 0, 0, 0, 0, max(0, IMAGE_CHANNELS - weight.shape[1])))
