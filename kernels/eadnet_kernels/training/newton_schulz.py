"""One iteration of Muon's orthogonalization, on a matrix that stays in the cache.

Two of its three products are symmetric, so only one triangle of each is computed.
"""

import halide as hl

from eadnet_kernels.abi import CHANNEL_GROUP
from eadnet_kernels.training.builder import (
    EXACT,
    TrainingBuilder,
    c,
    ci,
    co,
    define_func,
    k,
    x,
    xi,
    xo,
)

EPSILON = 1e-12


def generate_iteration(builder: TrainingBuilder) -> None:
    """Outputs `X @ (linear + cubic * G + quintic * G @ G)`, where `G = X.T @ X`.

    X is indexed [column, row], and both extents are multiples of CHANNEL_GROUP. If the integer
    is not zero, X is first divided by the square root of the Frobenius norm of G.
    """
    source, coefficients = builder.add_features(), builder.add_weights()
    is_normalized = builder.add_integer() != 0
    linear, cubic, quintic = (coefficients[index] for index in range(3))
    size, row_count = source.dim(0).extent(), source.dim(1).extent()
    tile_height = max(2, builder.lanes // 2)

    panels = _define_panels(source[co * CHANNEL_GROUP + ci, k, 0]).vectorize(ci)
    gram = _define_gram(panels, row_count, size, tile_height)
    square = _define_gram(gram, size, size, tile_height)
    divisor = hl.select(is_normalized, _define_norm(gram, size) + hl.f32(EPSILON), 1.0)
    scale = define_func(1 / divisor).compute_root()[()]
    polynomial = (cubic * gram[ci, k, co] + quintic * scale * square[ci, k, co]) * scale
    diagonal = hl.select(co * CHANNEL_GROUP + ci == k, linear, 0.0)
    factor = _define_panels((polynomial + diagonal) * hl.sqrt(scale)).vectorize(ci)

    term, accumulator = hl.RDom([(0, size)]), hl.Func()
    weight = factor[c % CHANNEL_GROUP, term.x, c / CHANNEL_GROUP]
    accumulator[c, x] += weight * source[term.x, x, 0]
    output = builder.add_output(accumulator[c, x])
    output.tile(c, x, co, xo, ci, xi, CHANNEL_GROUP, tile_height, EXACT).reorder(ci, xi, xo, co)
    output.vectorize(ci).unroll(xi)
    accumulator.compute_at(output, xo).store_in(hl.MemoryType.Register).vectorize(c).unroll(x)
    accumulator.update().reorder(c, x, term.x).vectorize(c).unroll(x)


def _define_panels(value: hl.Expr) -> hl.Func:
    """Store a matrix at [column % CHANNEL_GROUP, row, column / CHANNEL_GROUP]."""
    return define_func(value, ci, k, co).compute_root().bound(ci, 0, CHANNEL_GROUP)


def _define_gram(panels: hl.Func, row_count: hl.Expr, size: hl.Expr, tile_height: int) -> hl.Func:
    """Define the panels of `A.T @ A`, from those of A, which has `size` columns."""
    row, accumulator = hl.RDom([(0, row_count)]), hl.Func()
    row.where(xo >= co)
    accumulator[ci, xi, xo, co] += panels[ci, row.x, co] * panels[xi, row.x, xo]
    blocks = define_func(accumulator[ci, xi, xo, co], ci, xi, xo, co).compute_root()
    blocks.bound(ci, 0, CHANNEL_GROUP).bound(xi, 0, CHANNEL_GROUP)
    blocks.split(xi, x, xi, tile_height, EXACT).vectorize(ci).unroll(xi)
    accumulator.compute_at(blocks, x).store_in(hl.MemoryType.Register).vectorize(ci).unroll(xi)
    accumulator.update().reorder(ci, xi, row.x).vectorize(ci).unroll(xi)

    gram = _define_panels(blocks[ci, k % CHANNEL_GROUP, k / CHANNEL_GROUP, co]).vectorize(ci)
    group_count = size / CHANNEL_GROUP
    upper = hl.RDom([(0, CHANNEL_GROUP), (0, group_count), (0, group_count)])
    upper.where(upper.y < upper.z)
    gram[ci, upper.y * CHANNEL_GROUP + upper.x, upper.z] = blocks[upper.x, ci, upper.z, upper.y]
    gram.update().unroll(ci)
    return gram


def _define_norm(panels: hl.Func, size: hl.Expr) -> hl.Expr:
    """Return the Frobenius norm of a square matrix."""
    index, lane_sums = hl.RDom([(0, size), (0, size / CHANNEL_GROUP)]), hl.Func()
    lane_sums[ci] += panels[ci, index.x, index.y] * panels[ci, index.x, index.y]
    lane_sums.compute_root().bound(ci, 0, CHANNEL_GROUP).update().vectorize(ci)
    return hl.sqrt(hl.sum(lane_sums[hl.RDom([(0, CHANNEL_GROUP)]).x]))


GENERATORS = {"newton_schulz": generate_iteration}
