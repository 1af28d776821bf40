"""Builds a model's whole ONNX graph: input scaling, padding, the network and the labels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from eadnet.backends.onnx_builder import Dimensions, GraphBuilder
from eadnet.backends.onnx_network import NetworkWriter
from eadnet.model.architecture import PIXEL_CENTER, PIXEL_SCALE, Shape
from eadnet.model.bands import Bands
from eadnet.model.file import Model
from eadnet.model.geometry import get_padding

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class Interface:
    """A graph's input and output.

    By default the input `image` holds raw samples, (N, H, W, bands) of any size, which is uint8
    RGB for most models. The output is `labels`, uint8 (N, H, W).

    Attributes:
        fixed_hw: Take one image of this (height, width), so that every shape is static.
        float_input: Take float32 (N, bands, H, W): in [0, 1] if the model's samples are uint8,
            and otherwise the raw values.
        logits: Output `logits`, float32 (N, classes, H, W).
    """

    fixed_hw: tuple[int, int] | None = None
    float_input: bool = False
    logits: bool = False

    @property
    def dimensions(self) -> Dimensions:
        """N, H and W."""
        return (1, *self.fixed_hw) if self.fixed_hw else ("batch", "height", "width")


def build_onnx_graph(
    model: Model, interface: Interface, writer_type: type[NetworkWriter] = NetworkWriter
) -> ModelProto:
    """Return the graph of `model`, which runs an image at the size that it is given."""
    graph, fixed_hw = GraphBuilder(), interface.fixed_hw
    padded_hw = None
    if fixed_hw:
        row_padding, column_padding = get_padding(fixed_hw, model.stride)
        padded_hw = fixed_hw[0] + row_padding, fixed_hw[1] + column_padding

    image = add_image_input(graph, model.bands, interface)
    padded = _add_padding(graph, image, model.stride, fixed_hw)
    writer = writer_type(graph, model, padded_hw)
    logits = writer.add_resize(writer.add_network(padded), padded, Shape(len(model.classes), 0))
    if padded != image:
        size_hw = graph.add_integers(*fixed_hw) if fixed_hw else graph.add_dimensions(image, 2, 4)
        starts, axes = graph.add_integers(0, 0), graph.add_integers(2, 3)
        logits = graph.add_node("Slice", logits, starts, size_hw, axes)

    batch, height, width = interface.dimensions
    if interface.logits:
        return graph.build("logits", np.float32, (batch, len(model.classes), height, width))
    labels = graph.add_node("ArgMax", logits, axis=1, keepdims=0)
    # TensorRT allows uint8 only at the graph's boundary, and casts to it only from a float.
    graph.add_cast(graph.add_cast(labels, np.float32) if fixed_hw else labels, np.uint8)
    return graph.build("labels", np.uint8, interface.dimensions)


def get_float_input_scale(bands: Bands) -> int:
    """Return the factor from the values of `Interface.float_input` to raw samples."""
    return 255 if bands.dtype == "uint8" else 1


def add_image_input(graph: GraphBuilder, bands: Bands, interface: Interface) -> str:
    """Add the graph's input, and return the first layer's normalized NCHW input."""
    batch, height, width = interface.dimensions
    if interface.float_input:
        value = graph.add_input("image", np.float32, (batch, bands.count, height, width))
        input_scale = get_float_input_scale(bands)
    else:
        value = graph.add_input("image", bands.dtype, (batch, height, width, bands.count))
        value = graph.add_node("Transpose", graph.add_cast(value, np.float32), perm=(0, 3, 1, 2))
        input_scale = 1
    if not bands.is_identity:
        value, input_scale = _add_band_scaling(graph, value, bands, input_scale), 1
    if bands.count == 1:
        value = graph.add_node("Concat", value, value, value, axis=1)
    channel_shape = bands.image_channels, 1, 1
    scale = graph.add_constant(np.full(channel_shape, input_scale / PIXEL_SCALE))
    bias = graph.add_constant(np.full(channel_shape, -PIXEL_CENTER / PIXEL_SCALE))
    return graph.add_node("Add", graph.add_node("Mul", value, scale), bias)


def _add_band_scaling(graph: GraphBuilder, value: str, bands: Bands, input_scale: int) -> str:
    """Add `scale_to_pixels`, for NCHW floats that are the raw samples over `input_scale`."""
    offsets, gains = bands.offsets / input_scale, bands.gains * input_scale
    value = graph.add_node("Sub", value, graph.add_constant(offsets[:, None, None]))
    value = graph.add_node("Mul", value, graph.add_constant(gains[:, None, None]))
    zero = graph.add_constant(0)
    # A comparison with NaN is false, whereas runtimes differ in what Clip makes of NaN.
    value = graph.add_node("Where", graph.add_node("Greater", value, zero), value, zero)
    return graph.add_node("Round", graph.add_node("Clip", value, zero, graph.add_constant(255)))


def _add_padding(
    graph: GraphBuilder, image: str, stride: int, fixed_hw: tuple[int, int] | None
) -> str:
    """Add `geometry.get_padding`. Return `image` itself if a fixed size needs none."""
    if fixed_hw is None:
        max_padding = graph.add_integers(stride - 1)
        extended = graph.add_node("Add", graph.add_dimensions(image, 2, 4), max_padding)
        remainder = graph.add_node("Mod", extended, graph.add_integers(stride))
        padding_hw = graph.add_node("Sub", max_padding, remainder)
        pads = graph.add_node("Concat", graph.add_integers(*[0] * 6), padding_hw, axis=0)
    elif any(get_padding(fixed_hw, stride)):
        pads = graph.add_integers(*[0] * 6, *get_padding(fixed_hw, stride))
    else:
        return image
    return graph.add_node("Pad", image, pads, mode="edge")
