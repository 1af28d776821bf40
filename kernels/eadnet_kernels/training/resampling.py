"""The bilinear upsampling of a Merge layer, and the assembly of a training crop."""

import halide as hl

from eadnet_kernels.abi import CHANNEL_GROUP
from eadnet_kernels.training.builder import EXACT, TrainingBuilder, c, define_func, x, y

GUARDED = hl.TailStrategy.GuardWithIf


def generate_merge(builder: TrainingBuilder) -> None:
    """Outputs `fine` plus the upsampled `coarse`."""
    fine, coarse = builder.add_features(), builder.add_features()
    above, below, y_fraction = _find_neighbors(y, fine, coarse, 2)
    left, right, x_fraction = _find_neighbors(x, fine, coarse, 1)
    row = define_func(hl.lerp(coarse[c, x, above], coarse[c, x, below], y_fraction), c, x, y)
    upsampled = hl.lerp(row[c, left, y], row[c, right, y], x_fraction)
    output = builder.add_output(fine[c, x, y] + upsampled).vectorize(c, CHANNEL_GROUP, EXACT)
    row.compute_at(output, y).hoist_storage_root().vectorize(c, CHANNEL_GROUP, EXACT)


def generate_merge_backward(builder: TrainingBuilder) -> None:
    """Outputs the gradient of `coarse`, which is read only for its size. The chunk is the image."""
    grad_output, coarse = builder.add_features(), builder.add_features()
    columns, column, x_weight = _define_scatter(grad_output, coarse, 1)
    row = define_func(hl.f32(0), c, x, y)
    row[c, column, y] += x_weight * grad_output[c, columns.y, y]
    rows, target_row, y_weight = _define_scatter(grad_output, coarse, 2)
    output = builder.add_output(hl.f32(0))
    output[c, x, target_row] += y_weight * row[c, x, rows.y]

    output.update().reorder(rows.x, c, x, rows.y).unroll(rows.x)
    row.update().reorder(columns.x, c, columns.y, y).unroll(columns.x)
    row.compute_at(output, rows.y).hoist_storage_root()
    for stage in (row, row.update(), output, output.update()):
        stage.vectorize(c, CHANNEL_GROUP, EXACT)


def generate_paste(builder: TrainingBuilder) -> None:
    """Outputs a crop's planes and labels, with the selected pixels of a source pasted over them.

    Both are indexed [column, plane, row]. For each column and row of the crop, `indices` has the
    column and row of `pixels`, and then those of `labels`. They are -1 in the padding.
    """
    pixels, labels = builder.add_features(hl.UInt(8)), builder.add_features(hl.UInt(8))
    indices = builder.add_features(hl.Int(32))
    old_planes, old_labels = builder.add_features(), builder.add_features(hl.UInt(8))
    is_selected, padding = builder.add_weights(), builder.add_weights()
    is_inside = (indices[c, 0, 0] >= 0) & (indices[y, 1, 0] >= 0)
    tables = enumerate(((pixels, c), (pixels, y), (labels, c), (labels, y)))
    column, row, label_column, label_row = (
        hl.clamp(indices[index, table, 0], 0, source.dim(1 + table % 2).extent() - 1)
        for table, (source, index) in tables
    )
    label = hl.select(is_inside, labels[0, label_column, label_row], hl.u8(padding[1]))
    label = define_func(label, c, y).compute_root().vectorize(c, CHANNEL_GROUP, GUARDED)
    mask = define_func(is_selected[hl.i32(label[c, y])] != 0, c, y).compute_root()
    mask.vectorize(c, CHANNEL_GROUP, GUARDED)
    value = hl.select(is_inside, hl.f32(pixels[x, column, row]) / 255, padding[0])
    for new, old in ((value, old_planes), (label[c, y], old_labels)):
        output = builder.add_output(hl.select(mask[c, y], new, old[c, x, y]))
        output.vectorize(c, CHANNEL_GROUP, GUARDED)


def _define_scatter(
    fine: hl.ImageParam, coarse: hl.ImageParam, dimension: int
) -> tuple[hl.RDom, hl.Expr, hl.Expr]:
    """Return the domain (neighbor, index of `fine`), and its index of `coarse` and its weight."""
    domain = hl.RDom([(0, 2), (0, fine.dim(dimension).extent())])
    first, second, fraction = _find_neighbors(domain.y, fine, coarse, dimension)
    is_first = domain.x == 0
    return domain, hl.select(is_first, first, second), hl.select(is_first, 1 - fraction, fraction)


def _find_neighbors(
    index: hl.Expr, fine: hl.ImageParam, coarse: hl.ImageParam, dimension: int
) -> list[hl.Expr]:
    """Return the indices of `coarse` around `index` of `fine`, and the second one's weight."""
    extent = coarse.dim(dimension).extent()
    position = hl.max((index + 0.5) * (hl.f32(extent) / fine.dim(dimension).extent()) - 0.5, 0)
    first = hl.i32(position)
    return [*(hl.clamp(first + step, 0, extent - 1) for step in (0, 1)), position - first]


GENERATORS = {
    "merge": generate_merge,
    "merge_backward": generate_merge_backward,
    "paste": generate_paste,
}
