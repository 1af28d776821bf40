"""The layers other than blocks, without their BatchNorm and PReLU."""

from functools import partial

import torch
from torch import Tensor

from eadnet.training.fused.matrix import PackedMatrix
from eadnet.training.fused.runner import KernelCall, KernelPass, broadcast_vector, make_constant
from eadnet.training.fused.tape import RecordBackward, Tape, WeightScope

_WEIGHT, _BIAS = "conv.weight", "conv.bias"


def record_depthwise(
    tape: Tape, weights: WeightScope, source: Tensor, stride: int
) -> tuple[Tensor, RecordBackward]:
    """Record a depthwise 3x3 conv."""
    channels = source.shape[3]
    output = _allocate_strided(tape, source, stride, channels)
    conv_weights = weights.get_values(_WEIGHT, _BIAS)
    tape.add_pass(output, KernelCall(f"depthwise_{stride}", [source], conv_weights, (), [output]))

    def backward(grad_output: Tensor) -> tuple[Tensor, ...]:
        grad_source = tape.allocate(*source.shape)
        call = KernelCall(
            f"depthwise_backward_{stride}",
            features=[grad_output, source, make_constant(0, channels)],
            weights=[weights[_WEIGHT]],
            outputs=[grad_source],
            sums=weights.get_gradients(_WEIGHT, _BIAS),
        )
        tape.add_pass(source, call)
        tape.release(grad_output)
        return (grad_source,)

    return output, backward


def record_pointwise(
    tape: Tape, weights: WeightScope, sources: list[Tensor]
) -> tuple[Tensor, RecordBackward]:
    """Record a 1x1 conv as one product per source, with the output zero-padded to CHANNEL_GROUP."""
    widths = [source.shape[3] for source in sources]
    submatrices = weights[_WEIGHT].flatten(1).split_with_sizes(widths, 1)
    matrices = [PackedMatrix.from_weights(tape, submatrix) for submatrix in submatrices]
    channels = matrices[0].padded_output_count
    output = _allocate_strided(tape, sources[0], 1, channels)
    addend = _record_padded_bias(tape, weights, channels)
    for source, matrix in zip(sources, matrices, strict=True):
        tape.add_pass(output, matrix.multiply(source, output, addend), row_local=True)
        addend = output

    def backward(grad_output: Tensor) -> tuple[Tensor, ...]:
        grad_submatrices = weights.get_gradients(_WEIGHT)[0].flatten(1).split_with_sizes(widths, 1)
        grad_sources = tuple(tape.allocate(*source.shape) for source in sources)
        calls = [_record_bias_gradient(tape, weights, grad_output)]
        for index, source in enumerate(sources):
            transposed = PackedMatrix.from_weights(tape, submatrices[index].T, channels)
            grad_matrix = PackedMatrix.for_gradient(tape, grad_submatrices[index])
            calls.append(transposed.multiply(grad_output, grad_sources[index]))
            calls.append(grad_matrix.accumulate_gradient(grad_output, source))
        tape.add_pass(grad_output, *calls, row_local=True)
        tape.release(grad_output)
        return grad_sources

    return output, backward


def record_concat_conv(
    tape: Tape, weights: WeightScope, source: Tensor, *, needs_source_gradient: bool
) -> tuple[Tensor, RecordBackward]:
    """Record a stride-2 3x3 conv, as a product with patches, concatenated with a max-pool."""
    weight_ohwi, input_count = weights[_WEIGHT].permute(0, 2, 3, 1), source.shape[3]
    matrix = PackedMatrix.from_weights(tape, weight_ohwi)
    conv_channels = matrix.padded_output_count
    output = _allocate_strided(tape, source, 2, len(weight_ohwi) + input_count)
    patches = tape.allocate_scratch(output, 9 * input_count)
    extract_patches = KernelCall(f"patches_{input_count}", [source], outputs=[patches])
    bias = _record_padded_bias(tape, weights, conv_channels)
    tape.add_pass(
        output,
        extract_patches,
        matrix.multiply(patches, output[..., :conv_channels], bias),
        KernelCall(f"pool_{input_count}", [source], outputs=[output[..., -input_count:]]),
    )

    def backward(grad_output: Tensor) -> tuple[Tensor, ...]:
        grad_conv = grad_output[..., :conv_channels]
        grad_weight_ohwi = weights.get_gradients(_WEIGHT)[0].permute(0, 2, 3, 1)
        tape.add_pass(
            grad_output,
            extract_patches,
            PackedMatrix.for_gradient(tape, grad_weight_ohwi).accumulate_gradient(
                grad_conv, patches
            ),
            _record_bias_gradient(tape, weights, grad_conv),
            row_local=True,
        )
        if not needs_source_gradient:
            return ()
        return (
            _record_concat_conv_source_gradient(tape, weight_ohwi, source, grad_output, grad_conv),
        )

    return output, backward


def record_merge(tape: Tape, fine: Tensor, coarse: Tensor) -> tuple[Tensor, RecordBackward]:
    """Record `fine` plus the bilinearly upsampled `coarse`."""
    output = tape.allocate(*fine.shape)
    tape.add_pass(output, KernelCall("merge", [fine, coarse], outputs=[output]))

    def backward(grad_output: Tensor) -> tuple[Tensor, ...]:
        grad_coarse = tape.allocate(*coarse.shape)
        call = KernelCall("merge_backward", [grad_output, coarse], outputs=[grad_coarse])
        tape.add_operation(KernelPass(len(coarse), 1, torch.get_num_threads(), [call]))
        return grad_output, grad_coarse

    return output, backward


def view_as_nchw(features: Tensor) -> Tensor:
    """Return NHWC `features` in the dimension order of PyTorch's operators."""
    return features.permute(0, 3, 1, 2)


def _record_concat_conv_source_gradient(
    tape: Tape, weight_ohwi: Tensor, source: Tensor, grad_output: Tensor, grad_conv: Tensor
) -> Tensor:
    input_count = source.shape[3]
    grad_patches = _allocate_strided(tape, source[:1], 2, 9 * input_count)
    grad_source = tape.allocate(*source.shape)
    contiguous_weight = torch.empty(weight_ohwi.shape, dtype=torch.float32)
    tape.add_prologue(partial(contiguous_weight.copy_, weight_ohwi))
    transposed = PackedMatrix.from_weights(tape, contiguous_weight.flatten(1).T)
    kernel = f"concat_conv_backward_{input_count}"
    # The patches are large, so one image at a time reuses a buffer that stays in the cache.
    images = (torch.split(each, 1) for each in (grad_conv, grad_output, source, grad_source))
    for conv_image, output_image, source_image, result in zip(*images, strict=True):
        tape.add_pass(output_image, transposed.multiply(conv_image, grad_patches))
        features = [grad_patches, output_image[..., -input_count:], source_image]
        tape.add_pass(source_image, KernelCall(kernel, features, outputs=[result]))
    tape.release(grad_output, grad_patches)
    return grad_source


def _allocate_strided(tape: Tape, source: Tensor, stride: int, channels: int) -> Tensor:
    image_count, height, width, _ = source.shape
    return tape.allocate(image_count, -(-height // stride), -(-width // stride), channels)


def _record_padded_bias(tape: Tape, weights: WeightScope, channels: int) -> Tensor:
    bias, padded = weights[_BIAS], torch.zeros(channels, dtype=torch.float32)
    tape.add_prologue(partial(padded[: len(bias)].copy_, bias))
    return broadcast_vector(padded)


def _record_bias_gradient(tape: Tape, weights: WeightScope, grad_output: Tensor) -> KernelCall:
    """Return a call that sums `grad_output` over its pixels, as its first moment about zero."""
    (grad_bias,) = weights.get_gradients(_BIAS)
    center, *moments = torch.zeros(3, grad_output.shape[3], dtype=torch.float32)
    tape.add_epilogue(partial(grad_bias.copy_, moments[0][: len(grad_bias)]))
    return KernelCall("moments", [grad_output], [center], sums=moments)
