"""Lowers a model's layers to tensors and ops."""

import math
from functools import partial

import numpy as np

from eadnet.engine.abi import MAX_RUN, PANEL, UPSAMPLE_CLASS_GROUP
from eadnet.engine.block_lowering import lower_block
from eadnet.engine.centering import can_center, center_pooled_channels, fold_offset
from eadnet.engine.fixed_point import DepthwiseValues
from eadnet.engine.graph import (
    CLASS_INDEX_PLACEHOLDER,
    FILTER_EXTENT,
    IMAGE_EXTENT,
    OUTPUT_EXTENT,
    UNPADDED_EXTENT,
    Binding,
    Op,
    QuantizationParams,
    Role,
    RowAccess,
    RowMapping,
    Tensor,
    make_io_tensor,
    read_3x3_rows,
    read_bilinear_rows,
)
from eadnet.engine.packing import Addend, get_quantization, pack_gemm
from eadnet.engine.variants import Variant
from eadnet.model import architecture as spec
from eadnet.model.file import Model
from eadnet.model.folding import Affine, Conv, Float64Array, LayerWeights
from eadnet.model.validation import MAX_SOURCES


def lower_model(model: Model, variant: Variant) -> list[Tensor]:
    """Return every tensor from the image to the outputs, in execution order."""
    tensors = _lower_input(variant, model.bands.image_channels)
    layer_outputs = {spec.IMAGE: tensors[-1]}
    shapes = spec.infer_shapes(model.architecture)
    for layer in model.architecture:
        sources = [layer_outputs[name] for name in spec.get_sources(layer)]
        if isinstance(layer, spec.Block):
            tensors += lower_block(model, variant, layer, sources[0])
        else:
            tensors.append(_lower_layer(model, variant, layer, shapes[layer.name], sources))
        layer_outputs[layer.name] = tensors[-1]
    return tensors + _lower_outputs(tensors[-1], len(model.classes))


def _lower_input(variant: Variant, channels: int) -> list[Tensor]:
    """Return the caller's image, the passes that resize it, and last the network's input."""
    image = make_io_tensor("source", IMAGE_EXTENT, "uint8", channels, binding=Binding.IMAGE)

    op = Op(f"resize_rows_{channels}", [RowAccess(image, stride=0, mapping=RowMapping.FILTERED)])
    rows = make_io_tensor(
        "resized_rows", UNPADDED_EXTENT, "float32", channels, op, width_level=IMAGE_EXTENT
    )
    op = Op(f"resize_weights_{channels}", [RowAccess(image, stride=0)])
    weights = make_io_tensor("filter_weights", FILTER_EXTENT, "float32", channels, op)
    op = Op(f"resize_columns_{channels}", [RowAccess(rows), RowAccess(weights, stride=0)])
    resized = make_io_tensor("resized", UNPADDED_EXTENT, "uint8", 4, op)

    normalization = QuantizationParams(
        np.full(channels, 1 / spec.PIXEL_SCALE), np.full(channels, float(spec.PIXEL_CENTER))
    )
    direct_op, resized_op = (
        Op(f"pixels_{source.channels}_{channels}", [RowAccess(source, mapping=RowMapping.CLAMPED)])
        for source in (image, resized)
    )
    network_input = Tensor(
        spec.IMAGE, Role.LAYER_OUTPUT, 0, variant.activation, normalization, direct_op, resized_op
    )
    return [image, rows, weights, resized, network_input]


def _lower_outputs(logits: Tensor, class_count: int) -> list[Tensor]:
    """Return the tensors that upsample the logits and reduce them over the classes."""
    constants = class_count, logits.channels
    wide_logits = _upsample_logits("wide_logits", logits, class_count, OUTPUT_EXTENT)
    op = Op("row_labels", [RowAccess(wide_logits)], constants=constants)
    row_labels = make_io_tensor(
        "row_labels", logits.level, "uint8", 1, op, width_level=OUTPUT_EXTENT
    )
    reads = [*read_bilinear_rows(wide_logits), *read_bilinear_rows(row_labels, MAX_RUN)]
    op = Op("labels", reads, constants=constants)
    labels = make_io_tensor("labels", OUTPUT_EXTENT, "uint8", 1, op, binding=Binding.LABELS)

    working_logits = _upsample_logits("working_logits", logits, class_count, UNPADDED_EXTENT)
    tensors = [wide_logits, working_logits, row_labels, labels]
    for kernel, binding in ("confidence", Binding.CONFIDENCE), ("probability", Binding.PROBABILITY):
        exact_op, working_op = (
            Op(kernel, read_bilinear_rows(source), constants=(*constants, CLASS_INDEX_PLACEHOLDER))
            for source in (wide_logits, working_logits)
        )
        tensors += _lower_softmax(exact_op, working_op, binding)
    return tensors


def _upsample_logits(name: str, logits: Tensor, class_count: int, width_extent: int) -> Tensor:
    """Return the logits resized along their width only, with a plane for each class."""
    plane_count = math.ceil(class_count / UPSAMPLE_CLASS_GROUP) * UPSAMPLE_CLASS_GROUP
    op = Op("upsample_width", [RowAccess(logits)], constants=(class_count, logits.channels))
    layout = {"width_level": width_extent, "plane_count": plane_count}
    return make_io_tensor(name, logits.level, "float32", plane_count, op, **layout)


def _lower_softmax(exact_op: Op, working_op: Op, binding: Binding) -> list[Tensor]:
    """Return the tensors of a probability output. An enlarged one interpolates `working_op`."""
    name = exact_op.kernel
    make_plane = partial(make_io_tensor, dtype="float32", channels=1)
    working = make_plane(f"working_{name}", UNPADDED_EXTENT, op=working_op)
    op = Op("upsample_plane_width", [RowAccess(working)])
    wide = make_plane(f"wide_{name}", UNPADDED_EXTENT, op=op, width_level=OUTPUT_EXTENT)
    op = Op("upsample_plane_height", read_bilinear_rows(wide))
    output = make_plane(name, OUTPUT_EXTENT, op=exact_op, op_if_resized=op, binding=binding)
    return [working, wide, output]


def _lower_layer(
    model: Model, variant: Variant, layer: spec.Layer, shape: spec.Shape, sources: list[Tensor]
) -> Tensor:
    """Return the output of any layer but a block."""
    weights = LayerWeights(model.weights, layer.name)
    channels, level = shape
    make_tensor = partial(Tensor, layer.name, Role.LAYER_OUTPUT, level)
    if layer is model.architecture[-1]:
        output = QuantizationParams.identity(math.ceil(channels / PANEL) * PANEL)
        op, _ = _lower_pointwise(variant, weights, sources, output, is_classifier=True)
        return make_tensor("float32", output, op, binding=Binding.LOGITS)
    if isinstance(layer, spec.ConcatConv):
        op, output, offset = _lower_concat_conv(model, variant, layer, sources[0])
        return make_tensor(variant.activation, output, op, has_range=True, offset=offset)

    output = get_quantization(model, variant, layer.name, channels)
    match layer:
        case spec.Pointwise():
            op, output = _lower_pointwise(variant, weights, sources, output, layer.activated)
        case spec.Merge():
            op, output = _lower_merge(variant, weights, sources, output, layer.activated)
        case spec.Depthwise():
            op, output = _lower_depthwise(variant, weights, sources[0], output, layer.stride)
    return make_tensor(variant.activation, output, op, has_range=True)


def _lower_concat_conv(
    model: Model, variant: Variant, layer: spec.ConcatConv, source: Tensor
) -> tuple[Op, QuantizationParams, Float64Array | None]:
    """Return the op, and its output's quantization and offset."""
    weights = LayerWeights(model.weights, layer.name)
    conv, pool_norm = weights.fold_concat_conv()
    slopes, offset = weights.get_slopes(), np.zeros(layer.channels)
    if can_center(model.architecture, layer):
        pool_norm, slopes, offset = center_pooled_channels(pool_norm, slopes)
    if source.offset is not None:
        pool_norm = Affine(pool_norm.scale, pool_norm.bias + pool_norm.scale * source.offset)

    conv, pooled = fold_offset(conv, source.offset), Addend(source.quantization, pool_norm)
    matrix, table, values = pack_gemm(
        variant, conv, source.quantization, layer.channels, run_count=3, addend=pooled
    )
    target = get_quantization(model, variant, layer.name, layer.channels, offset)
    values = values.apply_prelu(slopes).requantize(target)
    # Each run of taps is rounded up to whole groups, which extend into one more pixel.
    reads = read_3x3_rows(source, stride=2, halo=2)
    reads.append(RowAccess(source, offset=1, stride=2, mapping=RowMapping.CLAMPED))
    kernel = f"concat_conv_{source.channels}_{layer.channels}"
    op = Op(kernel, reads, matrix, table, values.make_table())
    return op, values.quantization, offset if offset.any() else None


def _lower_pointwise(
    variant: Variant,
    weights: LayerWeights,
    sources: list[Tensor],
    output: QuantizationParams,
    activated: bool = False,
    is_classifier: bool = False,
) -> tuple[Op, QuantizationParams]:
    channels = len(output.scale)
    conv, slopes = weights.get_conv(), np.ones(channels)
    if activated:
        conv, slopes = conv.fold_output(weights.fold_norm()), weights.get_slopes()
    operands = QuantizationParams.concatenate([source.quantization for source in sources])
    matrix, table, values = pack_gemm(
        variant, conv, operands, channels, is_classifier=is_classifier
    )
    # The kernel always takes MAX_SOURCES rows, and reads no channels of the unused ones.
    reads = [RowAccess(source) for source in (sources * MAX_SOURCES)[:MAX_SOURCES]]
    constants = channels, *(source.channels for source in sources)
    if is_classifier:
        return Op("classifier", reads, matrix, table, constants=constants), output
    values = values.apply_prelu(slopes).requantize(output)
    kernel = f"pointwise_{math.gcd(channels, 32)}"
    return Op(kernel, reads, matrix, table, values.make_table(), constants), values.quantization


def _lower_merge(
    variant: Variant,
    weights: LayerWeights,
    sources: list[Tensor],
    output: QuantizationParams,
    activated: bool,
) -> tuple[Op, QuantizationParams]:
    """Lower the sum as a depthwise convolution with one tap on each source."""
    fine, coarse = sources
    channels = fine.channels
    conv = Conv(np.ones((channels, 1, 1, len(sources))), np.zeros(channels))
    slopes = np.ones(channels)
    if activated:
        conv, slopes = conv.fold_output(weights.fold_norm()), weights.get_slopes()
    pairs = zip(fine.quantization, coarse.quantization, strict=True)
    values = DepthwiseValues.from_activations(variant, QuantizationParams(*map(np.stack, pairs)))
    values = values.apply_conv(conv).apply_prelu(slopes).requantize(output)
    reads = [*read_bilinear_rows(coarse), RowAccess(fine)]
    op = Op("merge", reads, depthwise_table=values.make_table(), constants=(channels,))
    return op, values.quantization


def _lower_depthwise(
    variant: Variant, weights: LayerWeights, source: Tensor, output: QuantizationParams, stride: int
) -> tuple[Op, QuantizationParams]:
    values = DepthwiseValues.from_activations(variant, source.quantization)
    values = values.apply_conv(fold_offset(weights.get_conv(), source.offset)).requantize(output)
    reads, constants = read_3x3_rows(source, stride), (source.channels, stride)
    op = Op("depthwise", reads, depthwise_table=values.make_table(), constants=constants)
    return op, values.quantization
