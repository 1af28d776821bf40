"""BatchNorm, fused with channel dropout, a residual and PReLU."""

import halide as hl

from eadnet_kernels.abi import CHANNEL_GROUP
from eadnet_kernels.training.builder import (
    EXACT,
    TrainingBuilder,
    c,
    ci,
    co,
    define_func,
    prelu,
    prelu_backward,
    x,
    xi,
    xo,
    y,
)

MAX_CHANNELS = 512
"""The limit on a hidden layer's width. A fixed size puts per-channel tables on the stack."""


def generate_moments(builder: TrainingBuilder) -> None:
    """Sums each channel's values and squares, minus a center that preserves float32 precision."""
    source = builder.add_features()
    centered = source[c, x, y] - builder.add_weights()[c]
    _add_channel_sums(builder, [centered, centered * centered], [1, 1], source)


def generate_statistics(builder: TrainingBuilder) -> None:
    """Outputs the mean and the inverse standard deviation, from `moments` and the pixel count."""
    center, first_sum, second_sum, constants = (builder.add_weights() for _ in range(4))
    offset, variance = _normalize_moments(first_sum[c], second_sum[c], builder.add_integer())
    for value in (center[c] + offset, 1 / hl.sqrt(variance + constants[0])):
        builder.add_output(hl.strict_float(value)).vectorize(c, CHANNEL_GROUP, EXACT)


def generate_running_statistics(builder: TrainingBuilder) -> None:
    """Outputs the running mean and variance. `constants` are BatchNorm's epsilon and momentum."""
    mean, variance, first_sum, second_sum, constants = (builder.add_weights() for _ in range(5))
    pixel_count, momentum = builder.add_integer(), constants[1]
    offset, batch_variance = _normalize_moments(first_sum[c], second_sum[c], pixel_count)
    unbiased = batch_variance * (hl.f32(pixel_count) / hl.max(1, pixel_count - 1))
    for value in (mean[c] + momentum * offset, variance[c] + momentum * (unbiased - variance[c])):
        builder.add_output(hl.strict_float(value)).vectorize(c, CHANNEL_GROUP, EXACT)


def generate_activate(builder: TrainingBuilder) -> None:
    """Outputs prelu(batch_norm(source) * dropout_mask + residual)."""
    source, dropout_mask, residual = (builder.add_features() for _ in range(3))
    mean, inverse_std, scale, bias, slope = (builder.add_weights()[c] for _ in range(5))
    factor, offset = _precompute(dropout_mask[c, 0, 0], inverse_std * scale, bias)
    value = (source[c, x, y] - mean) * factor + offset + residual[c, x, y]
    _schedule_elementwise(builder.add_output(prelu(value, slope)))


def generate_activate_backward(builder: TrainingBuilder) -> None:
    """Outputs the residual's gradient. Sums the gradients of the scale, the bias and the slope."""
    grad_output, source, dropout_mask, residual = (builder.add_features() for _ in range(4))
    mean, inverse_std, scale, bias, slope = (builder.add_weights()[c] for _ in range(5))
    mask, centered = dropout_mask[c, 0, 0], source[c, x, y] - mean
    factor, offset = _precompute(mask, inverse_std * scale, bias)
    value = centered * factor + offset + residual[c, x, y]
    grad_value = builder.add_output(prelu_backward(grad_output[c, x, y], value, slope))
    _schedule_elementwise(grad_value)
    gradient = grad_value[c, x, y]
    terms = [gradient * centered, gradient, grad_output[c, x, y] * hl.min(value, 0)]
    _add_channel_sums(builder, terms, [mask * inverse_std, mask, 1], source)


def generate_norm_backward(builder: TrainingBuilder) -> None:
    """Outputs the source's gradient, from `activate_backward`'s results and the pixel count."""
    grad_value, source, dropout_mask = (builder.add_features() for _ in range(3))
    mean, inverse_std, scale, grad_scale, grad_bias = (builder.add_weights()[c] for _ in range(5))
    inverse_count = 1.0 / hl.f32(builder.add_integer())
    grad_factor, source_factor, offset = _precompute(
        inverse_std * scale,
        dropout_mask[c, 0, 0],
        -inverse_count * inverse_std * grad_scale,
        -inverse_count * grad_bias,
    )
    value = (source[c, x, y] - mean) * source_factor + offset + grad_value[c, x, y] * grad_factor
    _schedule_elementwise(builder.add_output(value))


def _normalize_moments(
    first_sum: hl.Expr, second_sum: hl.Expr, pixel_count: hl.Expr
) -> tuple[hl.Expr, hl.Expr]:
    """Return the mean minus the center, and the variance. A NaN remains a NaN."""
    offset = first_sum / pixel_count
    variance = second_sum / pixel_count - offset * offset
    return offset, hl.select(variance < 0, 0.0, variance)


def _precompute(multiplier: hl.Expr, *values: hl.Expr) -> list[hl.Expr]:
    """Return each of `values` times `multiplier`, computed once for each channel."""
    tables = [define_func(value * multiplier, c).compute_root() for value in values]
    for table in tables:
        table.vectorize(c, CHANNEL_GROUP, EXACT).bound_storage(c, MAX_CHANNELS)
    return [table[c] for table in tables]


def _schedule_elementwise(output: hl.Func) -> None:
    """Process several pixels with each load of the channels' parameters."""
    output.split(c, co, ci, CHANNEL_GROUP, EXACT).split(x, xo, xi, 4, hl.TailStrategy.GuardWithIf)
    output.reorder(ci, xi, co, xo).vectorize(ci).unroll(xi)


def _add_channel_sums(
    builder: TrainingBuilder,
    terms: list[hl.Expr],
    factors: list[hl.Expr | int],
    source: hl.ImageParam,
) -> None:
    """Sum each of `terms`, times its factor, which depends only on the channel."""
    sums = builder.sum_over_chunk(terms, source, CHANNEL_GROUP)
    for index, factor in enumerate(factors):
        builder.add_sum(sums[c, index] * factor).update().vectorize(c, CHANNEL_GROUP, EXACT)


GENERATORS = {
    "moments": generate_moments,
    "statistics": generate_statistics,
    "running_statistics": generate_running_statistics,
    "activate": generate_activate,
    "activate_backward": generate_activate_backward,
    "norm_backward": generate_norm_backward,
}
