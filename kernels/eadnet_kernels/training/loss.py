"""Vertical upsampling, softmax and the sums that the loss is computed from, in one pass.

The logits are already resized to the labels' width, and are indexed [x, class, row]. Full-size
logits are never stored. The vectorized first index is named `c`, as in the other kernels.
"""

from typing import NamedTuple

import halide as hl

from eadnet_kernels.abi import CHANNEL_GROUP
from eadnet_kernels.training.builder import EXACT, TrainingBuilder, c, ci, co, define_func, k, x, y


class Softmax(NamedTuple):
    """Values at [c, k, y] for class k. Ignored pixels have zero probabilities and no target."""

    probabilities: hl.Func
    nll: hl.Expr
    is_target: hl.Func
    stages: list[hl.Func]


def generate_class_sums(builder: TrainingBuilder) -> None:
    """Sums four terms for each class.

    They are its probability over all pixels, and its probability, its negative log-likelihood and
    the count over the pixels that are labeled with it.
    """
    logits, labels = builder.add_features(), builder.add_features(hl.UInt(8))
    probabilities, nll, is_target, stages = _define_softmax(logits, labels)
    values = [probabilities[c, k, y], nll, hl.f32(1)]
    terms = [values[0], *(hl.select(is_target[c, k, y], value, 0.0) for value in values)]
    term = define_func(hl.mux(x, terms), c, x, k, y)
    domain = hl.RDom([(0, labels.dim(0).extent() / CHANNEL_GROUP), (0, labels.dim(2).extent())])
    lane_sums = hl.Func().compute_root()
    lane_sums[c, x, k] += term[domain.x * CHANNEL_GROUP + c, x, k, domain.y]

    lane_sums.bound(c, 0, CHANNEL_GROUP).bound(x, 0, len(terms))
    lane_sums.update().reorder(c, x, domain.x, k, domain.y).vectorize(c).unroll(x)
    _schedule_by_row(stages, lane_sums, domain.y)
    lane = hl.RDom([(0, CHANNEL_GROUP)])
    builder.add_sum(hl.sum(lane_sums[lane.x, c % len(terms), c / len(terms)]))


def generate_class_sums_backward(builder: TrainingBuilder) -> None:
    """Outputs the logits' gradient, from the gradient of the sums."""
    logits, labels = builder.add_features(), builder.add_features(hl.UInt(8))
    grad_sums = builder.add_weights()
    probabilities, _, is_target, stages = _define_softmax(logits, labels)
    grad_target, grad_nll = (
        hl.select(is_target[c, k, y], grad_sums[4 * k + index], 0.0) for index in (1, 2)
    )
    grad_log_probability = define_func(
        probabilities[c, k, y] * (grad_sums[4 * k] + grad_target) - grad_nll, c, k, y
    )
    classes, total = hl.RDom([(0, logits.dim(1).extent())]), hl.Func()
    total[c, y] += grad_log_probability[c, classes.x, y]
    grad_upsampled = define_func(
        grad_log_probability[c, k, y] - probabilities[c, k, y] * total[c, y], c, k, y
    )

    output = builder.add_output(hl.f32(0)).vectorize(c, CHANNEL_GROUP, EXACT)
    domain = hl.RDom([(0, 2), (0, labels.dim(2).extent())])
    above, below, fraction = _find_source_rows(domain.y, logits, labels)
    weight = hl.select(domain.x == 0, 1 - fraction, fraction)
    output[c, x, hl.select(domain.x == 0, above, below)] += weight * grad_upsampled[c, x, domain.y]

    output.update().split(c, co, ci, CHANNEL_GROUP, EXACT).reorder(ci, domain.x, co, x, domain.y)
    output.update().vectorize(ci).unroll(domain.x)
    _schedule_by_row([*stages, total], output, domain.y)


def _find_source_rows(row: hl.Expr, logits: hl.ImageParam, labels: hl.ImageParam) -> list[hl.Expr]:
    """Return the rows of `logits` above and below `row` of `labels`, and the lower one's weight."""
    height = logits.dim(2).extent()
    position = hl.max((row + 0.5) * height / labels.dim(2).extent() - 0.5, 0)
    above = hl.i32(position)
    return [*(hl.clamp(above + step, 0, height - 1) for step in (0, 1)), position - above]


def _define_softmax(logits: hl.ImageParam, labels: hl.ImageParam) -> Softmax:
    class_count = logits.dim(1).extent()
    classes = hl.RDom([(0, class_count)])
    above, below, fraction = _find_source_rows(y, logits, labels)
    upsampled = define_func(hl.lerp(logits[c, k, above], logits[c, k, below], fraction), c, k, y)
    maximum, total = define_func(hl.f32(-3e38), c, y), hl.Func()
    maximum[c, y] = hl.max(maximum[c, y], upsampled[c, classes.x, y])
    shifted = hl.max(upsampled[c, k, y] - maximum[c, y], -50)
    exponential = define_func(hl.fast_exp(shifted), c, k, y)
    total[c, y] += exponential[c, classes.x, y]
    label = define_func(hl.i32(labels[c, 0, y]), c, y)
    scale = define_func(hl.select(label[c, y] < class_count, 1 / total[c, y], 0.0), c, y)
    log_sum_exp = define_func(hl.log(total[c, y]) + maximum[c, y], c, y)
    return Softmax(
        probabilities=define_func(exponential[c, k, y] * scale[c, y], c, k, y),
        nll=log_sum_exp[c, y] - upsampled[c, k, y],
        is_target=define_func(label[c, y] == k, c, k, y),
        stages=[upsampled, maximum, exponential, total, label, scale, log_sum_exp],
    )


def _schedule_by_row(stages: list[hl.Func], consumer: hl.Func, row: hl.RVar) -> None:
    for stage in stages:
        stage.compute_at(consumer, row).hoist_storage_root().vectorize(c, CHANNEL_GROUP, EXACT)
        if stage.has_update_definition():
            stage.update().vectorize(c, CHANNEL_GROUP, EXACT)


GENERATORS = {
    "class_sums": generate_class_sums,
    "class_sums_backward": generate_class_sums_backward,
}
