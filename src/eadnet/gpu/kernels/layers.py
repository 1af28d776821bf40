"""The kernels of every layer type but the block. `height` and `width` are the output's."""

# fmt: off
import triton
import triton.language as tl

from eadnet.gpu.kernels.tiles import (
    apply_affine,
    apply_prelu,
    convolve_depthwise,
    interpolate_loads,
    jit_kernel,
    load_matrix,
    load_tile,
    load_vector,
    locate_row,
    locate_samples,
    locate_tile,
    run_epilogue,
    store_projection,
    store_tile,
)
from eadnet.model import architecture

PIXEL_CENTER = tl.constexpr(architecture.PIXEL_CENTER)
PIXEL_SCALE = tl.constexpr(architecture.PIXEL_SCALE)


@jit_kernel
def compute_stem(source, weight, affine, source_height, source_width, height, width,
                 slopes, output, projection, projection_bias, projected,
                 PROJECTED: tl.constexpr, PROJECTED_GROUP: tl.constexpr,
                 INPUTS: tl.constexpr, PATCH: tl.constexpr, CHANNELS: tl.constexpr,
                 TILE: tl.constexpr):
    """The ConcatConv of the uint8 image, whose last row and column repeat up to the padded size.

    `weight` is (4, PATCH, CHANNELS), over the flattened 3x3 patch. The four matrices share the
    conv, and each selects one tap of the max-pool.
    """
    image, row, columns = locate_tile(height, width, TILE)
    taps = tl.arange(0, PATCH)[None, :]
    tap_rows = 2 * row - 1 + taps // (3 * INPUTS)
    tap_columns = 2 * columns - 1 + taps // INPUTS % 3
    mask = (taps < 9 * INPUTS) & (tap_rows >= 0) & (tap_columns >= 0)
    center_row = tl.minimum(2 * row, source_height - 1)
    row_offsets = (tl.minimum(tap_rows, source_height - 1) - center_row) * source_width
    offsets = (row_offsets + tl.minimum(tap_columns, source_width - 1)) * INPUTS + taps % INPUTS
    center = locate_row(source, image, center_row, source_height, source_width, INPUTS)
    pixels = tl.load(center + offsets, mask, PIXEL_CENTER)
    patches = ((pixels.to(tl.float16) - PIXEL_CENTER) * (1.0 / PIXEL_SCALE)).to(tl.float16)
    total = tl.dot(patches, load_matrix(weight, 0, PATCH, CHANNELS))
    for index in tl.static_range(1, 4):
        total = tl.maximum(total, tl.dot(patches, load_matrix(weight, index, PATCH, CHANNELS)))
    run_epilogue(apply_affine(total, affine), image, row, columns, height, width, slopes, output,
                 projection, projection_bias, projected, PROJECTED, PROJECTED_GROUP)


@jit_kernel
def compute_concat_conv(source, padding, weight, affine, source_height, source_width, height, width,
                        slopes, output, projection, projection_bias, projected,
                        PROJECTED: tl.constexpr, PROJECTED_GROUP: tl.constexpr,
                        INPUTS: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    """An implicit GEMM over 9 taps. A tenth matrix in `weight` concatenates the max-pool.

    `affine` stays in float32, because a pooled channel's scale and bias can nearly cancel.
    """
    image, row, columns = locate_tile(height, width, TILE)
    pooled = load_tile(source, image, 2 * row, 2 * columns, source_height, source_width, None,
                       INPUTS, INPUTS)
    for index in tl.static_range(1, 4):
        pool_row = tl.minimum(2 * row + index // 2, source_height - 1)
        pool_columns = tl.minimum(2 * columns + index % 2, source_width - 1)
        pooled = tl.maximum(pooled, load_tile(source, image, pool_row, pool_columns, source_height,
                                              source_width, None, INPUTS, INPUTS))
    total = tl.dot(pooled.to(tl.float16), load_matrix(weight, 9, INPUTS, CHANNELS))
    for tap in range(9):
        values = load_tile(source, image, 2 * row + tap // 3 - 1, 2 * columns + tap % 3 - 1,
                           source_height, source_width, padding, INPUTS, INPUTS)
        total = tl.dot(values, load_matrix(weight, tap, INPUTS, CHANNELS), total)
    run_epilogue(apply_affine(total, affine), image, row, columns, height, width, slopes, output,
                 projection, projection_bias, projected, PROJECTED, PROJECTED_GROUP)


@jit_kernel
def compute_depthwise(source, padding, taps, source_height, source_width, height, width,
                      slopes, output, projection, projection_bias, projected,
                      PROJECTED: tl.constexpr, PROJECTED_GROUP: tl.constexpr,
                      STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    image, row, columns = locate_tile(height, width, TILE)
    total = convolve_depthwise(source, taps, image, STRIDE * row, STRIDE * columns, source_height,
                               source_width, padding, CHANNELS, CHANNELS)
    run_epilogue(total, image, row, columns, height, width, slopes, output,
                 projection, projection_bias, projected, PROJECTED, PROJECTED_GROUP)


@triton.jit
def accumulate_product(total, source, weight, image, row, columns, height, width,
                       INPUTS: tl.constexpr):
    """Add the product of `source` and the matrix `weight`, in steps that fit shared memory."""
    STEP: tl.constexpr = 64 if INPUTS > 64 else INPUTS
    pointers = locate_row(source, image, row, height, width, INPUTS)
    pointers += columns * INPUTS + tl.arange(0, STEP)[None, :]
    for index in tl.static_range(INPUTS // STEP):
        values = tl.load(pointers + index * STEP, columns < width, 0.0)
        total = tl.dot(values, load_matrix(weight, index, STEP, total.shape[1]), total)
    return total


@jit_kernel
def compute_pointwise(first, second, third, weight, bias, height, width,
                      slopes, output, projection, projection_bias, projected,
                      PROJECTED: tl.constexpr, PROJECTED_GROUP: tl.constexpr,
                      FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
                      CHANNELS: tl.constexpr, GROUP: tl.constexpr, PANEL: tl.constexpr,
                      TILE: tl.constexpr):
    """A 1x1 conv of up to three sources, which have FIRST, SECOND and THIRD channels.

    Program axis 1 selects PANEL of the output's CHANNELS. `weight` is (panels, inputs, PANEL).
    """
    image, row, columns = locate_tile(height, width, TILE)
    panel = tl.program_id(1)
    weight += panel * ((FIRST + SECOND + THIRD) * PANEL)
    total = tl.zeros((TILE, PANEL), tl.float32)
    total = accumulate_product(total, first, weight, image, row, columns, height, width, FIRST)
    if second is not None:
        total = accumulate_product(total, second, weight + FIRST * PANEL, image, row, columns,
                                   height, width, SECOND)
    if third is not None:
        total = accumulate_product(total, third, weight + (FIRST + SECOND) * PANEL, image, row,
                                   columns, height, width, THIRD)
    total += load_vector(bias, panel, PANEL)
    if slopes is not None:
        total = apply_prelu(total, load_vector(slopes, panel, PANEL))
    if output is not None:
        store_tile(output, total, image, row, columns, height, width, panel * PANEL,
                   CHANNELS, GROUP)
    if projection is not None:
        store_projection(total, image, row, columns, height, width, projection, projection_bias,
                         projected, PROJECTED, PROJECTED_GROUP)


@jit_kernel
def compute_merge(fine, source, affine, source_height, source_width, height, width,
                  slopes, output, projection, projection_bias, projected,
                  PROJECTED: tl.constexpr, PROJECTED_GROUP: tl.constexpr,
                  CHANNELS: tl.constexpr, TILE: tl.constexpr):
    """The sum of `fine` and the bilinearly upsampled `source`."""
    image, row, columns = locate_tile(height, width, TILE)
    top, bottom, row_weight = locate_samples(row, source_height, source_height / height)
    left, right, column_weight = locate_samples(columns, source_width, source_width / width)
    top_row = locate_row(source, image, top, source_height, source_width, CHANNELS)
    bottom_row = locate_row(source, image, bottom, source_height, source_width, CHANNELS)
    channels = tl.arange(0, CHANNELS)[None, :]
    left, right = left * CHANNELS + channels, right * CHANNELS + channels
    upper = interpolate_loads(top_row + left, top_row + right, column_weight)
    lower = interpolate_loads(bottom_row + left, bottom_row + right, column_weight)
    values = load_tile(fine, image, row, columns, height, width, None, CHANNELS, CHANNELS)
    total = values.to(tl.float32) + upper + (lower - upper) * row_weight
    run_epilogue(apply_affine(total, affine), image, row, columns, height, width, slopes, output,
                 projection, projection_bias, projected, PROJECTED, PROJECTED_GROUP)
