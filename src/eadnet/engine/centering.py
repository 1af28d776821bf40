"""Stores a nearly constant channel of the first layer without its constant, in every format.

A pooled channel can vary by a fiftieth of its mean, which the next BatchNorm magnifies. That would
leave int8 and bfloat16 about five levels. Readers add the constant back through their biases. Zero
padding lacks the constant, so a reader has another bias where its taps fall outside the tensor.
"""

import numpy as np

from eadnet.engine.graph import EDGE_COUNT
from eadnet.model import architecture as spec
from eadnet.model.folding import Affine, Conv, Float64Array


def can_center(architecture: spec.Architecture, layer: spec.ConcatConv) -> bool:
    """Return whether `layer` pools the image, and only 3x3 convs of stride 2 read its output.

    Its sides are then even, so those convs are padded only at the top and on the left.
    """
    readers = [other for other in architecture if layer.name in spec.get_sources(other)]
    return layer.source == spec.IMAGE and all(
        isinstance(reader, spec.ConcatConv)
        or (isinstance(reader, spec.Depthwise) and reader.stride == 2)
        for reader in readers
    )


def center_pooled_channels(
    norm: Affine, slopes: Float64Array
) -> tuple[Affine, Float64Array, Float64Array]:
    """Remove the constant from each pooled channel that has one sign for every pixel value.

    Args:
        norm: The pooled channels' BatchNorm.
        slopes: The PReLU slopes of all channels. The pooled channels are the last.

    Returns:
        The new `norm` and `slopes`, and the constant that was removed from each channel.
    """
    pooled = slice(-len(norm.bias), None)
    is_linear = abs(norm.bias) > abs(norm.scale) * spec.PIXEL_CENTER / spec.PIXEL_SCALE
    gain = np.where(is_linear & (norm.bias < 0), slopes[pooled], 1)
    offset, slopes = np.zeros_like(slopes), slopes.copy()
    offset[pooled] = norm.bias * gain * is_linear
    slopes[pooled] = np.where(is_linear, 1, slopes[pooled])
    return Affine(norm.scale * gain, norm.bias * ~is_linear), slopes, offset


def fold_offset(conv: Conv, offset: Float64Array | None) -> Conv:
    """Return the 3x3 `conv` for an input that lacks `offset`, with biases (EDGE_COUNT, outputs)."""
    if offset is None:
        return conv
    is_depthwise = conv.weight.shape[1] == 1
    taps = (conv.weight * offset.reshape((-1, 1, 1, 1) if is_depthwise else (-1, 1, 1))).sum(1)
    edges = (divmod(edge, 2) for edge in range(EDGE_COUNT))
    sums = [taps[:, top:, left:].sum((1, 2)) for left, top in edges]
    return Conv(conv.weight, conv.bias + np.stack(sums))
