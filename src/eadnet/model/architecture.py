"""The layer types and the named networks. Every back end is built from this description."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from eadnet.errors import OptionError

IMAGE = "image"
"""The source name of the network's input."""

PIXEL_CENTER = 128
PIXEL_SCALE = 64
"""The first layer's input is (pixel - PIXEL_CENTER) / PIXEL_SCALE, for pixels in [0, 255]."""

NORM_EPSILON = 1e-5
BRANCH_COUNT = 4
MAX_DILATION = 6


@dataclass(frozen=True)
class ConcatConv:
    """A stride-2 3x3 conv concatenated with a 2x2 max-pool, followed by BatchNorm and PReLU.

    `channels` counts the conv's outputs and the pooled channels together. `image_channels` is
    the image's channel count, 3 or 4, and applies only to the layer whose source is IMAGE.
    """

    name: str
    source: str
    channels: int
    image_channels: int = 3


@dataclass(frozen=True)
class Block:
    """An MMRFC block with the base dilation `dilation`."""

    name: str
    source: str
    dilation: int


@dataclass(frozen=True)
class Depthwise:
    """A depthwise 3x3 conv with a stride of 1 or 2."""

    name: str
    source: str
    stride: int


@dataclass(frozen=True)
class Pointwise:
    """A 1x1 conv of the concatenated `sources`. `activated` appends BatchNorm and PReLU."""

    name: str
    sources: tuple[str, ...]
    channels: int
    activated: bool = False


@dataclass(frozen=True)
class Merge:
    """`source` plus the bilinearly upsampled `coarse`. `activated` appends BatchNorm and PReLU."""

    name: str
    source: str
    coarse: str
    activated: bool = False


Layer = ConcatConv | Block | Depthwise | Pointwise | Merge
Architecture = tuple[Layer, ...]
"""Layers in execution order. The last one computes the logits."""


class Shape(NamedTuple):
    """A layer's output: `channels` feature maps at 1 / 2**level of the input's resolution."""

    channels: int
    level: int


def get_sources(layer: Layer) -> tuple[str, ...]:
    """Return the names of the layers that `layer` reads."""
    match layer:
        case Pointwise():
            return layer.sources
        case Merge():
            return layer.source, layer.coarse
        case _:
            return (layer.source,)


def find_heads(architecture: Architecture) -> list[str]:
    """Return the names of the layers that no other layer reads.

    A stored model has one head, the classifier. Distillation adds a second during training.
    """
    consumed = {name for layer in architecture for name in get_sources(layer)}
    return [layer.name for layer in architecture if layer.name not in consumed]


def get_image_channels(architecture: Architecture) -> int:
    """Return the channel count of the network's input."""
    first_layer = architecture[0]
    return first_layer.image_channels if isinstance(first_layer, ConcatConv) else 3


def infer_shapes(architecture: Architecture) -> dict[str, Shape]:
    """Return the shape of the image and of each layer's output, by name."""
    shapes = {IMAGE: Shape(get_image_channels(architecture), 0)}
    for layer in architecture:
        channels, level = shapes[get_sources(layer)[0]]
        match layer:
            case ConcatConv():
                channels, level = layer.channels, level + 1
            case Depthwise():
                level += layer.stride - 1
            case Pointwise():
                channels = layer.channels
        shapes[layer.name] = Shape(channels, level)
    return shapes


def get_feature_size(size_hw: tuple[int, int], level: int) -> tuple[int, int]:
    """Return `size_hw` divided by 2**level, rounded up."""
    return -(-size_hw[0] >> level), -(-size_hw[1] >> level)


def get_branch_dilations(dilation: int) -> tuple[tuple[int, int], ...]:
    """Return the dilations of each branch's 3x1 and 1x3 conv. Branch 0 is the dense branch."""
    d = dilation
    return (1, 1), (d, d), (2 * d, 4 * d), (4 * d, 2 * d)


def chain_blocks(stage: str, source: str, dilations: tuple[int, ...]) -> list[Block]:
    """Return one block for each of `dilations`, named STAGE_1, STAGE_2 and so on."""
    names = [f"{stage}_{index + 1}" for index in range(len(dilations))]
    return list(map(Block, names, [source, *names], dilations))


def build_paper(class_count: int) -> Architecture:
    """Return EADNet as published: no decoder, and a classifier on features of three scales."""
    return (
        ConcatConv("down2", IMAGE, 16),
        ConcatConv("down4", "down2", 64),
        Depthwise("skip2_1", "down2", 2),
        *chain_blocks("block4", "down4", (1,) * 6),
        ConcatConv("down8", "block4_6", 128),
        Depthwise("skip4", "block4_6", 2),
        Depthwise("skip2_2", "skip2_1", 2),
        *chain_blocks("block8", "down8", (2, 2, 2, 4, 4, 4, 6, 6, 6)),
        Pointwise("classifier", ("skip2_2", "skip4", "block8_9"), class_count),
    )


def build_pyramid(class_count: int) -> Architecture:
    """Return a network with most blocks at 1/16 scale and a light decoder back to 1/4."""
    return (
        ConcatConv("down2", IMAGE, 16),
        ConcatConv("down4", "down2", 64),
        *chain_blocks("block4", "down4", (1,)),
        Pointwise("lateral", ("block4_1",), 32),
        ConcatConv("down8", "block4_1", 128),
        *chain_blocks("block8", "down8", (1, 2)),
        Depthwise("down16", "block8_2", 2),
        Pointwise("mix16", ("down16",), 128, activated=True),
        *chain_blocks("block16", "mix16", (1, 2, 3, 1, 2, 3)),
        Merge("up8", "block8_2", "block16_6"),
        Block("refine", "up8", 1),
        Pointwise("narrow", ("refine",), 32),
        Merge("up4", "lateral", "narrow", activated=True),
        Depthwise("smooth", "up4", 1),
        Pointwise("classifier", ("smooth",), class_count),
    )


NETWORKS: dict[str, Callable[[int], Architecture]] = {
    "paper": build_paper,
    "pyramid": build_pyramid,
}


def build_architecture(network: str, class_count: int, image_channels: int = 3) -> Architecture:
    """Return the layers of `network`, which is a key of NETWORKS."""
    if network not in NETWORKS:
        raise OptionError(f"There is no network {network!r}. Choose from {', '.join(NETWORKS)}.")
    first_layer, *other_layers = NETWORKS[network](class_count)
    assert isinstance(first_layer, ConcatConv)
    return replace(first_layer, image_channels=image_channels), *other_layers


def replace_class_count(architecture: Architecture, class_count: int) -> Architecture:
    """Return `architecture` with a classifier that has `class_count` outputs."""
    *hidden_layers, classifier = architecture
    return *hidden_layers, Pointwise(classifier.name, get_sources(classifier), class_count)
