"""The two kernels of an MMRFC block. The layer before it computes its reductions."""

# fmt: off
import triton
import triton.language as tl

from eadnet.gpu.kernels.tiles import (
    apply_prelu,
    convolve_depthwise,
    is_inside,
    jit_kernel,
    load_matrix,
    load_tile,
    load_vector,
    locate_row,
    locate_tile,
    run_epilogue,
)
from eadnet.model import architecture

BRANCH_COUNT = tl.constexpr(architecture.BRANCH_COUNT)

# The rows of a branch's table of vectors. Each conv has three taps.
VERTICAL_BIAS = tl.constexpr(0)
SLOPES = tl.constexpr(1)
HORIZONTAL_BIAS = tl.constexpr(2)
VERTICAL_TAPS = tl.constexpr(3)
HORIZONTAL_TAPS = tl.constexpr(6)
VECTOR_COUNT = tl.constexpr(9)


@triton.jit
def compute_dense_branch(center, vertical, horizontal, vectors, row, columns, height, width,
                         GROUP: tl.constexpr, PADDED: tl.constexpr):
    """Return (TILE, PADDED) outputs. `center` points to the branch's input in `row`."""
    taps = tl.arange(0, 4 * GROUP)[None, :]  # Three rows, padded to a power of two.
    row_offsets = taps // GROUP - 1
    matrix = load_matrix(vertical, 0, 4 * GROUP, PADDED)
    total = tl.zeros((columns.shape[0], PADDED), tl.float32)
    for column_tap in tl.static_range(3):
        tap_columns = columns + (column_tap - 1)
        offsets = (row_offsets * BRANCH_COUNT * width + tap_columns) * GROUP + taps % GROUP
        mask = (taps < 3 * GROUP) & is_inside(row + row_offsets, tap_columns, height, width)
        hidden = tl.dot(tl.load(center + offsets, mask, 0.0), matrix)
        hidden += load_vector(vectors, VERTICAL_BIAS, PADDED)
        hidden = apply_prelu(hidden, load_vector(vectors, SLOPES, PADDED))
        hidden = tl.where((tap_columns >= 0) & (tap_columns < width), hidden, 0.0).to(tl.float16)
        total = tl.dot(hidden, load_matrix(horizontal, column_tap, PADDED, PADDED), total)
    return total + load_vector(vectors, HORIZONTAL_BIAS, PADDED)


@triton.jit
def compute_depthwise_branch(center, vectors, row, columns, height, width, row_step, column_step,
                             GROUP: tl.constexpr, PADDED: tl.constexpr):
    """Return (TILE, GROUP) outputs. `center` points to the branch's input in `row`."""
    total = tl.zeros((columns.shape[0], GROUP), tl.float32)
    total += load_vector(vectors + HORIZONTAL_BIAS * PADDED, 0, GROUP)
    for column_tap in tl.static_range(3):
        tap_columns = columns + (column_tap - 1) * column_step
        hidden = load_vector(vectors + VERTICAL_BIAS * PADDED, 0, GROUP)
        for row_tap in tl.static_range(3):
            row_offset = (row_tap - 1) * row_step
            offsets = (row_offset * BRANCH_COUNT * width + tap_columns) * GROUP
            mask = is_inside(row + row_offset, tap_columns, height, width)
            values = tl.load(center + offsets + tl.arange(0, GROUP)[None, :], mask, 0.0)
            weights = load_vector(vectors + (VERTICAL_TAPS + row_tap) * PADDED, 0, GROUP)
            hidden = hidden + values.to(tl.float32) * weights
        hidden = apply_prelu(hidden, load_vector(vectors + SLOPES * PADDED, 0, GROUP))
        hidden = tl.where((tap_columns >= 0) & (tap_columns < width), hidden, 0.0)
        total += hidden * load_vector(vectors + (HORIZONTAL_TAPS + column_tap) * PADDED, 0, GROUP)
    return total


@triton.jit
def store_branch(output, values, columns, width, GROUP: tl.constexpr):
    channels = tl.arange(0, values.shape[1])[None, :]
    tl.store(output + columns * GROUP + channels, values.to(tl.float16),
             (columns < width) & (channels < GROUP))


@jit_kernel
def compute_branches(reduced, merged, vertical, horizontal, vectors, dilations, height, width,
                     GROUP: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr):
    """The 3x1 conv, PReLU and 1x3 conv of the branch that program axis 1 selects.

    `vectors` is (branches, VECTOR_COUNT, PADDED) and `dilations` is (branches, 2). The dense
    branch takes its taps from the matrices `vertical` and `horizontal`.
    """
    image, row, columns = locate_tile(height, width, TILE)
    branch = tl.program_id(1)
    CHANNELS: tl.constexpr = BRANCH_COUNT * GROUP
    center = locate_row(reduced, image, row, height, width, CHANNELS) + branch * width * GROUP
    output = locate_row(merged, image, row, height, width, CHANNELS) + branch * width * GROUP
    if branch == 0:
        dense = compute_dense_branch(center, vertical, horizontal, vectors, row, columns,
                                     height, width, GROUP, PADDED)
        store_branch(output, dense, columns, width, GROUP)
    else:
        row_step, column_step = tl.load(dilations + 2 * branch), tl.load(dilations + 2 * branch + 1)
        depthwise = compute_depthwise_branch(center, vectors + branch * VECTOR_COUNT * PADDED, row,
                                             columns, height, width, row_step, column_step,
                                             GROUP, PADDED)
        store_branch(output, depthwise, columns, width, GROUP)


@jit_kernel
def compute_mix(source, merged, taps, weight, bias, height, width,
                slopes, output, projection, projection_bias, projected,
                PROJECTED: tl.constexpr, PROJECTED_GROUP: tl.constexpr,
                CHANNELS: tl.constexpr, TILE: tl.constexpr):
    """A block's depthwise 3x3 conv, concatenation, 1x1 conv and residual connection."""
    image, row, columns = locate_tile(height, width, TILE)
    HALF: tl.constexpr = CHANNELS // 2
    GROUP: tl.constexpr = HALF // BRANCH_COUNT
    residual = load_tile(source, image, row, columns, height, width, None, CHANNELS, CHANNELS)
    center = load_tile(merged, image, row, columns, height, width, None, HALF, GROUP)
    filtered = convolve_depthwise(merged, taps, image, row, columns, height, width, None,
                                  HALF, GROUP)
    total = tl.dot(center, load_matrix(weight, 0, HALF, CHANNELS))
    total = tl.dot(filtered.to(tl.float16), load_matrix(weight, 1, HALF, CHANNELS), total)
    total += load_vector(bias, 0, CHANNELS) + residual.to(tl.float32)
    run_epilogue(total, image, row, columns, height, width, slopes, output,
                 projection, projection_bias, projected, PROJECTED, PROJECTED_GROUP)
