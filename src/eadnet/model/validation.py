"""Checks that a model's architecture and classes are ones that every back end supports."""

import re
from collections.abc import Sequence

import numpy as np

from eadnet.errors import ModelError
from eadnet.model.architecture import (
    IMAGE,
    MAX_DILATION,
    Architecture,
    Block,
    ConcatConv,
    Depthwise,
    Layer,
    Merge,
    Pointwise,
    Shape,
    find_heads,
    get_sources,
    infer_shapes,
)
from eadnet.model.colors import Color

MAX_CLASSES = 255
BLOCK_WIDTHS = (64, 128)
CONCAT_CONV_WIDTHS = ((3, 16), (4, 16), (16, 64), (64, 128))
"""The (input, output) channel counts that have a kernel."""
CHANNEL_MULTIPLE = 16
MAX_CHANNELS = 512
MAX_SOURCES = 3
MAX_LAYERS = 128
MAX_LEVEL = 6


def check_architecture(architecture: Architecture, class_count: int) -> None:
    """Raise ModelError unless `architecture` is supported and has `class_count` outputs."""
    if not 0 <= class_count <= MAX_CLASSES:
        raise ModelError(f"A model can have at most {MAX_CLASSES} classes, got {class_count}.")
    _check_connections(architecture)
    shapes = infer_shapes(architecture)
    classifier = architecture[-1]
    if classifier != Pointwise(classifier.name, get_sources(classifier), class_count):
        raise _make_error(
            classifier, f"the last layer must be a 1x1 conv to {class_count} classes, not activated"
        )
    for layer in architecture:
        channels, level = shapes[layer.name]
        is_aligned = channels % CHANNEL_MULTIPLE == 0 and 0 < channels <= MAX_CHANNELS
        if layer is not classifier and not is_aligned:
            raise _make_error(
                layer,
                f"channels must be a multiple of {CHANNEL_MULTIPLE} and at most {MAX_CHANNELS}, "
                f"got {channels}",
            )
        if not 0 < level <= MAX_LEVEL:
            raise _make_error(layer, f"level must be from 1 to {MAX_LEVEL}, got {level}")
        _check_parameters(layer, [shapes[source] for source in get_sources(layer)])


def check_classes(classes: Sequence[str], colours: Sequence[Color]) -> None:
    """Raise ModelError unless each class has a string name and an RGB color."""
    if not all(isinstance(name, str) for name in classes):
        raise ModelError(f"Class names must be strings, got {classes!r}.")
    colors = np.array(colours) if len(colours) else np.empty((0, 3))
    if colors.shape != (len(classes), 3) or (colors != colors.astype(np.uint8)).any():
        raise ModelError("colours must have one RGB triple in [0, 255] for each class.")


def _check_connections(architecture: Architecture) -> None:
    if not 1 < len(architecture) <= MAX_LAYERS:
        raise ModelError(f"A network must have 2 to {MAX_LAYERS} layers, got {len(architecture)}.")
    defined_names = {IMAGE}
    for layer in architecture:
        sources = set(get_sources(layer))
        if layer.name in defined_names:
            raise _make_error(layer, "the name is already used")
        if not re.fullmatch(r"\w+", layer.name):
            raise _make_error(layer, "the name must consist of letters, digits and underscores")
        if not sources or not sources <= defined_names:
            raise _make_error(layer, f"sources must be earlier layers, got {sorted(sources)}")
        if IMAGE in sources and layer is not architecture[0]:
            raise _make_error(layer, f"only the first layer may read {IMAGE!r}")
        defined_names.add(layer.name)
    *unused_names, _ = find_heads(architecture)
    if unused_names:
        raise ModelError(f"Layer {unused_names[0]!r}: no other layer reads its output.")


def _check_parameters(layer: Layer, inputs: list[Shape]) -> None:
    channels, level = inputs[0]
    match layer:
        case ConcatConv() if (channels, layer.channels) not in CONCAT_CONV_WIDTHS:
            actual = channels, layer.channels
            problem = f"(input, output) channels must be one of {CONCAT_CONV_WIDTHS}, got {actual}"
        case Block() if channels not in BLOCK_WIDTHS:
            problem = f"channels must be one of {BLOCK_WIDTHS}, got {channels}"
        case Block() if layer.dilation not in range(1, MAX_DILATION + 1):
            problem = f"dilation must be from 1 to {MAX_DILATION}, got {layer.dilation}"
        case Depthwise() if layer.stride not in (1, 2):
            problem = f"stride must be 1 or 2, got {layer.stride}"
        case Pointwise() if len(inputs) > MAX_SOURCES:
            problem = f"at most {MAX_SOURCES} sources are supported, got {len(inputs)}"
        case Pointwise() if any(shape.level != level for shape in inputs):
            problem = f"sources must have one level, got {[shape.level for shape in inputs]}"
        case Merge() if inputs[1].channels != channels:
            problem = f"coarse must have {channels} channels, got {inputs[1].channels}"
        case Merge() if inputs[1].level < level:
            problem = f"coarse must have a level of at least {level}, got {inputs[1].level}"
        case _:
            return
    raise _make_error(layer, problem)


def _make_error(layer: Layer, problem: str) -> ModelError:
    return ModelError(f"Layer {layer.name!r}: {problem}.")
