"""The signature of the training kernels, and the operations that several of them use."""

from collections.abc import Sequence

import halide as hl

from eadnet_kernels.targets import Variant

c, x, y, k, co, ci, xo, xi = hl.vars("c x y k co ci xo xi")

EXACT = hl.TailStrategy.RoundUp
"""For splits that divide their extent. Unlike the default, it is safe for in-place outputs."""


class TrainingBuilder:
    """Records a kernel's arguments.

    The runner passes features, weights, integers, outputs and sums in that order, so a generator
    must declare them in that order.
    """

    def __init__(self, variant: Variant) -> None:
        self.lanes = variant.isa.lanes
        self._chunk_index, self._chunk_count = hl.Param(hl.Int(32)), hl.Param(hl.Int(32))
        self.arguments = [self._chunk_index, self._chunk_count]
        self.outputs: list[hl.Func] = []
        self.target_features: list[str] = []

    def add_features(self, dtype: hl.Type | None = None) -> hl.ImageParam:
        """Declare an input indexed [channel, x, y]. It may be a channel slice of a wider tensor."""
        features = hl.ImageParam(dtype or hl.Float(32), 3)
        for dimension in range(3):
            features.dim(dimension).set_min(0)
        self.arguments.append(features)
        return features

    def add_weights(self) -> hl.ImageParam:
        """Declare a flat float32 input, in PyTorch's element order."""
        weights = hl.ImageParam(hl.Float(32), 1)
        weights.dim(0).set_min(0)
        self.arguments.append(weights)
        return weights

    def add_integer(self) -> hl.Expr:
        self.arguments.append(hl.Param(hl.Int(32)))
        return hl.Expr(self.arguments[-1])

    def add_output(self, value: hl.Expr) -> hl.Func:
        """Declare an output with `value` at [c, x, y]. The caller schedules it."""
        output = define_func(value, c, x, y)
        output.output_buffer().dim(0).set_min(0)
        output.output_buffer().dim(1).set_min(0)
        self.outputs.append(output)
        return output

    def add_sum(self, value: hl.Expr, variables: Sequence[hl.Var] = (c,)) -> hl.Func:
        """Declare an output to which `value` is added. The caller schedules its update."""
        output = define_func(hl.undef(hl.Float(32)), *variables)
        output[list(variables)] += value
        output.output_buffer().dim(0).set_min(0)
        self.outputs.append(output)
        return output

    def get_chunk_domain(self, features: hl.ImageParam) -> hl.RDom:
        """Return the (x, y) of the pixels of `features` that are in the current row chunk."""
        height = features.dim(2).extent()
        first = height * self._chunk_index / self._chunk_count
        end = height * (self._chunk_index + 1) / self._chunk_count
        return hl.RDom([(0, features.dim(1).extent()), (first, end - first)])

    def sum_over_chunk(
        self, terms: Sequence[hl.Expr], features: hl.ImageParam, vector_size: int
    ) -> hl.Func:
        """Define, at [c, k], the sum of `terms[k]` over the row chunk of `features`."""
        pixel = self.get_chunk_domain(features)
        term = define_func(hl.mux(k, list(terms)), c, k, x, y)
        accumulator = hl.Func()
        accumulator[c, k] += term[c, k, pixel.x, pixel.y]
        sums = define_func(accumulator[c, k], c, k).compute_root().bound(k, 0, len(terms))

        sums.split(c, co, ci, vector_size, EXACT).reorder(ci, k, co).vectorize(ci).unroll(k)
        accumulator.compute_at(sums, co).store_in(hl.MemoryType.Register).vectorize(c).unroll(k)
        accumulator.update().reorder(c, k, pixel.x, pixel.y).vectorize(c).unroll(k)
        return sums


def define_func(value: hl.Expr, *variables: hl.Var) -> hl.Func:
    func = hl.Func()
    func[list(variables)] = value
    return func


def clamp_index(index: hl.Expr, extent: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
    """Return whether `index` is in [0, extent), and the nearest index that is."""
    return (index >= 0) & (index < extent), hl.clamp(hl.likely(index), 0, extent - 1)


def prelu(value: hl.Expr, slope: hl.Expr) -> hl.Expr:
    return hl.max(value, 0) + slope * hl.min(value, 0)


def prelu_backward(grad_output: hl.Expr, value: hl.Expr, slope: hl.Expr) -> hl.Expr:
    return grad_output * hl.select(value > 0, 1.0, slope)
