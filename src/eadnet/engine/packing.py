"""Packs dense convolutions into matrices and epilogue tables, with all scales folded in."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eadnet.engine.abi import DEPTHWISE_SHIFT, PANEL, EpilogueField, count_summed_groups
from eadnet.engine.fixed_point import MAX_MAGNITUDE, DepthwiseValues, pad_with_zeros
from eadnet.engine.graph import QuantizationParams
from eadnet.engine.variants import Variant
from eadnet.errors import ModelError
from eadnet.model.file import Float32Array, Model
from eadnet.model.folding import Affine, Conv, Float64Array

MIN_RANGE = 1e-4
"""Keeps the scale of a dead channel above zero."""


class Addend(NamedTuple):
    """An activation that is added to a product's last channels, after the optional `affine`."""

    quantization: QuantizationParams
    affine: Affine | None = None


class PackedGemm(NamedTuple):
    """A dense convolution as its kernel reads it.

    Attributes:
        matrix: The weights, in panels.
        table: The rows that the kernels' `Gemm` documents, ([edges,] fields, outputs).
        values: The outputs in the depthwise type, with the addend, before any activation.
    """

    matrix: NDArray[Any]
    table: Float32Array
    values: DepthwiseValues


def get_quantization(
    model: Model, variant: Variant, name: str, channels: int, offset: Float64Array | float = 0
) -> QuantizationParams:
    """Return how `variant` stores the activation whose calibration range is called `name`.

    `offset` is subtracted from each channel before it is stored.
    """
    if not variant.quantized:
        return QuantizationParams.identity(channels)
    bounds = model.calibration.ranges.get(name) if model.calibration else None
    if bounds is None or bounds.shape != (2, channels) or not np.isfinite(bounds).all():
        raise ModelError(f"The model has no int8 range for {name!r}. Run `eadnet quantize`.")
    return compute_quantization((bounds - offset).astype(np.float32))


def compute_quantization(bounds: Float32Array) -> QuantizationParams:
    """Return 8-bit parameters that cover `bounds` and represent zero exactly, for padding.

    Args:
        bounds: Each channel's minimum and maximum, (2, channels).
    """
    low = np.minimum(bounds[0], 0).astype(float)
    high = np.maximum(bounds[1], 0).astype(float)
    scale = np.maximum(high - low, MIN_RANGE) / 255
    return QuantizationParams(scale, np.rint(-low / scale))


def encode_values(values: Float64Array, dtype: str) -> NDArray[Any]:
    """Return activations in their storage type: "uint16" is bfloat16, and "int8" is less 128."""
    if dtype == "uint16":
        bits = values.astype(np.float32).view(np.uint32)
        return ((bits + 0x8000) >> 16).astype(np.uint16)
    return (values - 128 if dtype == "int8" else values).astype(dtype)


def round_to_bfloat16(values: Float64Array) -> Float64Array:
    """Return the nearest values that bfloat16 represents."""
    bits = encode_values(values, "uint16").astype(np.uint32) << 16
    return bits.view(np.float32).astype(float)


def pack_gemm(
    variant: Variant,
    conv: Conv,
    source: QuantizationParams,
    channels: int,
    *,
    run_count: int = 1,
    addend: Addend | None = None,
    is_classifier: bool = False,
) -> PackedGemm:
    """Pack a dense convolution.

    Args:
        variant: The kernels that read it.
        conv: Weights of shape (outputs, inputs, height, width), and biases of shape (outputs,), or
            (EDGE_COUNT, outputs) to get a table for each edge.
        source: How the inputs are stored.
        channels: The output's channel count. Those beyond the outputs of `conv` get zero weights.
        run_count: The number of equal, contiguous runs in which the kernel reads the taps.
        addend: A residual or pooled input.
        is_classifier: Whether the kernel converts its accumulators to float32 logits.
    """
    weight = conv.weight.transpose(0, 2, 3, 1) * source.scale
    weight = pad_with_zeros(weight, (channels, *weight.shape[1:]))
    addend_scale, addend_zero_point, addend_bias = _expand_addend(addend, channels)
    bias = pad_with_zeros(conv.bias, (*conv.bias.shape[:-1], channels)) + addend_bias

    accumulator_scale, shift = np.ones(channels), 0
    bound = _get_bound(weight, bias - addend_scale * addend_zero_point, source, addend_scale)
    if variant.quantized:
        accumulator_scale, shift = _choose_scale_and_shift(weight, run_count, bound)
        weight = _round_preserving_sums(weight / accumulator_scale[:, None, None, None])
    elif variant.precision == "bfloat16":
        weight = round_to_bfloat16(weight)

    # Use the rounded weights, so that a padding pixel contributes exactly zero.
    padding_value = source.zero_point - 128 * (variant.activation == "int8")
    bias = (bias - addend_scale * addend_zero_point) / accumulator_scale
    padding_sum = (weight @ padding_value).sum((1, 2))
    if variant.interleaved and channels >= PANEL and not is_classifier:
        order = np.arange(channels).reshape(-1, 2, 2, PANEL // 4).swapaxes(1, 2).ravel()
        weight, bias, padding_sum = weight[order], bias[..., order], padding_sum[order]

    table = np.zeros((*bias.shape[:-1], EpilogueField.SCALE + 1, channels), np.float32)
    if not variant.quantized:
        table[..., EpilogueField.BIAS, :] = bias - padding_sum
    elif is_classifier:
        table.view(np.int32)[..., EpilogueField.BIAS, :] = np.rint(bias) - padding_sum
        table[..., EpilogueField.SCALE, :] = accumulator_scale
    else:
        rounded_bias = np.rint(bias) + 2**shift // 2  # So that the shift rounds.
        table.view(np.int32)[..., EpilogueField.BIAS, :] = rounded_bias - padding_sum
        table.view(np.int32)[..., EpilogueField.SCALE, :] = shift

    scale = accumulator_scale * 2**shift
    addend_multiplier = addend_scale / scale / (2**DEPTHWISE_SHIFT if variant.quantized else 1)
    fields = {int(EpilogueField.ADDEND_SCALE): addend_multiplier}
    values = DepthwiseValues(variant, QuantizationParams.symmetric(scale), bound, fields)
    return PackedGemm(_pack_panels(variant, weight.reshape(channels, run_count, -1)), table, values)


def _get_bound(
    weight: Float64Array, bias: Float64Array, source: QuantizationParams, addend_scale: Float64Array
) -> Float64Array:
    """Return each output's largest real magnitude for any 8-bit inputs, also without the addend."""
    center = bias + (weight @ (127.5 - source.zero_point)).sum((1, 2))
    radius = 127.5 * abs(weight).sum((1, 2, 3)) + 256 * abs(addend_scale)
    bound: Float64Array = np.atleast_2d(abs(center)).max(0) + radius
    return bound


def _choose_scale_and_shift(
    weight: Float64Array, run_count: int, bound: Float64Array
) -> tuple[Float64Array, int]:
    """Return each accumulator's scale, and a right shift after which all of them fit in 16 bits.

    An output whose bias or addend is much larger than its products gets coarser weights, because a
    larger shift would cost every other output precision.
    """
    weight_scale = _get_weight_scales(weight, run_count)
    rounding_error = 255 * weight[0].size
    largest = (np.minimum(bound, 255 * abs(weight).sum((1, 2, 3))) / weight_scale).max()
    shift = max(
        math.ceil(math.log2((max(largest, rounding_error) + rounding_error) / MAX_MAGNITUDE)), 0
    )
    limit = MAX_MAGNITUDE * 2**shift - rounding_error
    return np.maximum(weight_scale, bound / limit), shift


def _expand_addend(addend: Addend | None, channels: int) -> Float64Array:
    """Return the addend's scale, zero point and bias for every output channel, (3, channels)."""
    fields = np.zeros((3, channels))
    if addend:
        scale, zero_point = addend.quantization
        affine_scale, affine_bias = addend.affine or (1, 0)
        last_channels = fields[:, -len(scale) :]
        last_channels[0] = scale * affine_scale
        last_channels[1] = zero_point
        last_channels[2] = affine_bias
    return fields


def _round_preserving_sums(weight: Float64Array) -> Float64Array:
    """Round (outputs, height, width, inputs) so that each sum over the taps is also the nearest.

    Adjacent pixels are similar, so errors of one sign would make an edge filter respond to
    brightness.
    """
    taps = weight.reshape(len(weight), -1, weight.shape[3])
    nearest = np.rint(taps)
    deficit = np.rint((taps - nearest).sum(1, keepdims=True))
    # The sort is stable because QEMU 7 miscomputes NumPy's default AVX2 sort.
    order = ((nearest - taps) * np.sign(deficit)).argsort(1, kind="stable")
    rank = order.argsort(1, kind="stable")
    rounded: Float64Array = nearest + np.sign(deficit) * (rank < abs(deficit))
    return rounded.reshape(weight.shape)


def _get_weight_scales(weight: Float64Array, run_count: int) -> Float64Array:
    """Return each output's smallest scale at which no 16-bit partial sum can overflow.

    Such a sum is at most 255 times the sum of its weights of one sign.
    """
    max_rounding_error = 0.5 if weight.shape[1:3] == (1, 1) else 1
    runs = weight.reshape(len(weight), run_count, -1)
    depth = math.ceil(runs.shape[2] / 4) * 4
    group_count = count_summed_groups(depth)
    runs = pad_with_zeros(runs, (len(weight), run_count, depth))
    terms = runs.reshape(len(weight), -1, group_count, 2, 2)
    positive, negative = (np.maximum(sign * terms, 0).sum((2, 4)).max((1, 2)) for sign in (1, -1))
    largest_sum: Float64Array = np.maximum(np.maximum(positive, negative), 1e-20)
    return largest_sum / (127.99 - 2 * group_count * max_rounding_error)


def _pack_panels(variant: Variant, weight: Float64Array) -> NDArray[Any]:
    """Reorder (outputs, runs, depth) to (panels, groups, outputs in a panel, variant.group)."""
    channels, run_count, depth = weight.shape
    group, panel = variant.group, min(PANEL, channels)
    weight = pad_with_zeros(weight, (channels, run_count, math.ceil(depth / group) * group))
    panels = weight.reshape(channels // panel, panel, -1, group).transpose(0, 2, 1, 3)
    if variant.weight == "uint16":
        return encode_values(panels, "uint16")
    return panels.astype(variant.weight)
