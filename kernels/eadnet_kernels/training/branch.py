"""The 3x1 and 1x3 convs of a block's branches, dense or depthwise.

Each is fused with the elementwise operation before it, its prologue: the 3x1 conv first adds the
1x1 conv's bias, and the 1x3 conv first applies PReLU.
"""

from dataclasses import dataclass
from itertools import product

import halide as hl

from eadnet_kernels.abi import BLOCK_WIDTHS
from eadnet_kernels.training.builder import (
    EXACT,
    TrainingBuilder,
    c,
    ci,
    clamp_index,
    co,
    define_func,
    k,
    prelu,
    prelu_backward,
    x,
    xi,
    xo,
    y,
)

TAP_COUNT = 3
tap = hl.Var("tap")


@dataclass(frozen=True)
class BranchConv:
    """The generators for one kind of conv. Each kernel's integer argument is the dilation."""

    channels: int
    dense: bool
    vertical: bool

    @property
    def name(self) -> str:
        kind = "dense" if self.dense else "depthwise"
        return f"{kind}_{'vertical' if self.vertical else 'horizontal'}_{self.channels}"

    def generate_forward(self, builder: TrainingBuilder) -> None:
        source = builder.add_features()
        prologue, weights, bias = (builder.add_weights() for _ in range(3))
        inputs = define_func(self._apply_prologue(source[c, x, y], prologue[c]), c, x, y)
        shifted = self._define_shifted(inputs, source, builder.add_integer())
        conv = self._define_conv(builder, shifted, weights, transposed=False)
        self._vectorize_channels(builder.add_output(conv[c, x, y] + bias[c]))

    def generate_backward(self, builder: TrainingBuilder) -> None:
        """Outputs the source's gradient. Sums those of the prologue, the weights and the bias."""
        grad_output, source = builder.add_features(), builder.add_features()
        prologue, weights = builder.add_weights(), builder.add_weights()
        shifted = self._define_shifted(grad_output, source, -builder.add_integer())
        grad_input = self._define_conv(builder, shifted, weights, transposed=True)[c, x, y]
        value = source[c, x, y]
        if self.vertical:
            grad_prologue = self._vectorize_channels(builder.add_output(grad_input))[c, x, y]
        else:
            grad_source = prelu_backward(grad_input, value, prologue[c])
            self._vectorize_channels(builder.add_output(grad_source))
            grad_prologue = grad_input * hl.min(value, 0)

        conv_input = self._apply_prologue(value, prologue[c])
        terms = [grad_prologue, grad_output[c, x, y]]
        if not self.dense:
            terms += [conv_input * shifted[c, index, x, y] for index in range(TAP_COUNT)]
        sums = builder.sum_over_chunk(terms, source, min(self.channels, builder.lanes))
        builder.add_sum(sums[c, 0]).bound(c, 0, self.channels)
        if self.dense:
            self._add_dense_weight_gradient(builder, conv_input, shifted, source)
        else:
            grad_weights = builder.add_sum(sums[c / TAP_COUNT, 2 + c % TAP_COUNT])
            grad_weights.bound(c, 0, TAP_COUNT * self.channels)
        builder.add_sum(sums[c, 1]).bound(c, 0, self.channels)

    def _apply_prologue(self, value: hl.Expr, parameter: hl.Expr) -> hl.Expr:
        return value + parameter if self.vertical else prelu(value, parameter)

    def _define_shifted(self, values: hl.Func, source: hl.ImageParam, dilation: hl.Expr) -> hl.Func:
        """Define, at [c, tap, x, y], the value that `tap` reads, which is zero out of bounds."""
        offset = (tap - 1) * dilation
        if self.vertical and not self.dense:
            is_valid, row = clamp_index(y + offset, source.dim(2).extent())
            return define_func(values[c, x, row] * hl.f32(is_valid), c, tap, x, y)
        width, height = source.dim(1).extent(), source.dim(2).extent()
        if not self.vertical:
            is_valid, column = clamp_index(x, width)
            value = hl.select(is_valid, hl.likely(values[c, column, y]), 0.0)
            padded = self._vectorize_channels(define_func(value, c, x, y)).compute_root()
            return define_func(padded[c, x + offset, y], c, tap, x, y)
        # A dense conv broadcasts each value many times, so store the three rows.
        is_valid, row = clamp_index(y + offset, height)
        value = values[c, hl.min(hl.likely(x), width - 1), row] * hl.f32(is_valid)
        shifted = define_func(value, c, tap, x, y).compute_root().bound(tap, 0, TAP_COUNT)
        shifted.never_partition([y, tap])
        return self._vectorize_channels(shifted).reorder(c, x, tap, y)

    def _define_conv(
        self,
        builder: TrainingBuilder,
        shifted: hl.Func,
        weights: hl.ImageParam,
        *,
        transposed: bool,
    ) -> hl.Func:
        if not self.dense:
            table = define_func(weights[c * TAP_COUNT + tap], c, tap).compute_root()
            products = (table[c, index] * shifted[c, index, x, y] for index in range(TAP_COUNT))
            return define_func(sum(products), c, x, y)
        output_channel, input_channel = (k, c) if transposed else (c, k)
        index = (output_channel * self.channels + input_channel) * TAP_COUNT + tap
        table = define_func(weights[index], c, k, tap).compute_root()
        term, accumulator = hl.RDom([(0, self.channels), (0, TAP_COUNT)]), hl.Func()
        accumulator[c, x, y] += table[c, term.x, term.y] * shifted[term.x, term.y, x, y]
        conv = self._vectorize_channels(define_func(accumulator[c, x, y], c, x, y)).compute_root()

        # Eight accumulators hide the latency of a multiply-add on two ports.
        conv.split(x, xo, xi, max(2, 8 * builder.lanes // self.channels), EXACT).unroll(xi)
        accumulator.compute_at(conv, xo).store_in(hl.MemoryType.Register).vectorize(c).unroll(x)
        accumulator.update().reorder(c, x, term.x, term.y).vectorize(c).unroll(x).unroll(term.x, 2)
        return conv

    def _add_dense_weight_gradient(
        self, builder: TrainingBuilder, conv_input: hl.Expr, shifted: hl.Func, source: hl.ImageParam
    ) -> None:
        inputs = self._vectorize_channels(define_func(conv_input, c, x, y)).compute_root()
        pixel, accumulator = builder.get_chunk_domain(source), hl.Func()
        accumulator[c, k, tap] += shifted[c, tap, pixel.x, pixel.y] * inputs[k, pixel.x, pixel.y]
        sums = define_func(accumulator[c, k, tap], c, k, tap).compute_root()

        # A tile of four inputs by three taps has twelve accumulators for seven loads.
        sums.bound(tap, 0, TAP_COUNT)
        sums.tile(c, k, co, xo, ci, xi, min(self.channels, builder.lanes), 4, EXACT)
        sums.reorder(ci, xi, tap, co, xo).vectorize(ci).unroll(xi).unroll(tap)
        accumulator.compute_at(sums, co).store_in(hl.MemoryType.Register)
        accumulator.vectorize(c).unroll(k).unroll(tap)
        accumulator.update().reorder(c, tap, k, pixel.x, pixel.y).vectorize(c).unroll(k).unroll(tap)

        row_size = TAP_COUNT * self.channels
        output = builder.add_sum(sums[c / row_size, c / TAP_COUNT % self.channels, c % TAP_COUNT])
        output.bound(c, 0, row_size * self.channels).update().unroll(c, row_size)

    def _vectorize_channels(self, stage: hl.Func) -> hl.Func:
        return stage.bound(c, 0, self.channels).vectorize(c).never_partition([y])


_CONVS = [
    BranchConv(block_width // 8, dense, vertical)
    for block_width, dense, vertical in product(BLOCK_WIDTHS, (False, True), (False, True))
]
GENERATORS = {
    **{conv.name: conv.generate_forward for conv in _CONVS},
    **{f"{conv.name}_backward": conv.generate_backward for conv in _CONVS},
}
