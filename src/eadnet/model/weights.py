"""The names and shapes of an architecture's weights, and its parameter and MAC counts."""

import math
from collections.abc import Iterator

from eadnet.model.architecture import (
    BRANCH_COUNT,
    Architecture,
    Block,
    ConcatConv,
    Depthwise,
    Layer,
    Merge,
    Pointwise,
    Shape,
    get_feature_size,
    get_sources,
    infer_shapes,
)

NamedShapes = Iterator[tuple[str, tuple[int, ...]]]


def get_weight_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array in a model file, by its `state_dict` key."""
    shapes = infer_shapes(architecture)
    return {
        f"{layer.name}.{name}": shape
        for layer in architecture
        for name, shape in _list_layer_shapes(layer, shapes)
    }


def count_parameters(architecture: Architecture) -> int:
    """Count the trainable parameters. BatchNorm's running statistics are not included."""
    shapes = get_weight_shapes(architecture)
    return sum(math.prod(shape) for name, shape in shapes.items() if ".running_" not in name)


def count_macs(architecture: Architecture, size_hw: tuple[int, int]) -> int:
    """Count the convs' multiply-accumulates for one input of `size_hw`."""
    shapes = infer_shapes(architecture)
    total = 0
    for layer in architecture:
        pixel_count = math.prod(get_feature_size(size_hw, shapes[layer.name].level))
        for _, shape in _list_layer_shapes(layer, shapes):
            if len(shape) == 4:
                total += math.prod(shape) * pixel_count
    return total


def _list_layer_shapes(layer: Layer, shapes: dict[str, Shape]) -> NamedShapes:
    channels = shapes[layer.name].channels
    input_channels = sum(shapes[source].channels for source in get_sources(layer))
    match layer:
        case ConcatConv():
            yield from _list_conv_shapes("conv", channels - input_channels, input_channels, 3, 3)
        case Block():
            yield from _list_block_shapes(channels)
        case Depthwise():
            yield from _list_conv_shapes("conv", channels, 1, 3, 3)
        case Pointwise():
            yield from _list_conv_shapes("conv", channels, input_channels, 1, 1)
    is_activated = isinstance(layer, Pointwise | Merge) and layer.activated
    if is_activated or isinstance(layer, ConcatConv | Block):
        yield from _list_norm_shapes("norm", channels)
        yield "prelu.weight", (channels,)


def _list_block_shapes(channels: int) -> NamedShapes:
    width = channels // 8
    for branch in range(BRANCH_COUNT):
        group_width = width if branch == 0 else 1
        yield from _list_conv_shapes(f"branches.{branch}.reduce", width, channels, 1, 1)
        yield from _list_conv_shapes(f"branches.{branch}.vertical", width, group_width, 3, 1)
        yield f"branches.{branch}.prelu.weight", (width,)
        yield from _list_conv_shapes(f"branches.{branch}.horizontal", width, group_width, 1, 3)
    yield from _list_conv_shapes("depthwise", channels // 2, 1, 3, 3)
    yield from _list_norm_shapes("inner_norm", channels)
    yield from _list_conv_shapes("conv", channels, channels, 1, 1)


def _list_conv_shapes(name: str, *shape: int) -> NamedShapes:
    yield f"{name}.weight", shape
    yield f"{name}.bias", shape[:1]


def _list_norm_shapes(name: str, channels: int) -> NamedShapes:
    for part in ("weight", "bias", "running_mean", "running_var"):
        yield f"{name}.{part}", (channels,)
