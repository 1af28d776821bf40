"""Indexing, loads, stores and the epilogue, which all kernels share."""

# fmt: off
import triton
import triton.language as tl

jit_kernel = triton.jit(do_not_specialize=[
    "height", "width", "source_height", "source_width",
    "row_tap_count", "column_tap_count", "class_index",
])
"""Triton compiles a kernel again if an integer is 1 or a multiple of 16, unless it is listed."""


@triton.jit
def locate_program(height, width, TILE: tl.constexpr):
    """Return this program's index in the batch, its row and its first column."""
    tile_count = tl.cdiv(width, TILE)
    batch_row = tl.program_id(0) // tile_count
    return batch_row // height, batch_row % height, tl.program_id(0) % tile_count * TILE


@triton.jit
def locate_tile(height, width, TILE: tl.constexpr):
    """Return this program's index in the batch, its row, and its columns as (TILE, 1)."""
    image, row, first_column = locate_program(height, width, TILE)
    return image, row, first_column + tl.arange(0, TILE)[:, None]


@triton.jit
def is_inside(row, columns, height, width):
    row, columns = tl.broadcast(row, columns)  # The interpreter cannot broadcast a scalar mask.
    return (row >= 0) & (row < height) & (columns >= 0) & (columns < width)


@triton.jit
def locate_row(buffer, image, row, height, width, CHANNELS: tl.constexpr):
    """Return a pointer to a row. Only this offset can exceed 32 bits."""
    return buffer + (image * height + row).to(tl.int64) * (width * CHANNELS)


@triton.jit
def compute_offsets(columns, channels, width, CHANNELS: tl.constexpr, GROUP: tl.constexpr):
    """Return the offsets of (TILE, 1) `columns` and (1, n) `channels` within a row."""
    if GROUP == CHANNELS:
        offsets = columns * CHANNELS + channels
    else:
        offsets = (channels // GROUP * width + columns) * GROUP + channels % GROUP
    return offsets


@triton.jit
def load_tile(source, image, row, columns, height, width, padding,
              CHANNELS: tl.constexpr, GROUP: tl.constexpr):
    """Load (TILE, CHANNELS) values. Outside the image they are `padding`, or zero if it is None."""
    channels = tl.arange(0, CHANNELS)[None, :]
    pointers = locate_row(source, image, row, height, width, CHANNELS)
    pointers += compute_offsets(columns, channels, width, CHANNELS, GROUP)
    mask = is_inside(row, columns, height, width)
    values = tl.load(pointers, mask, 0.0)
    if padding is not None:
        values = tl.where(mask, values, tl.load(padding + channels))
    return values


@triton.jit
def store_tile(output, values, image, row, columns, height, width, first_channel,
               CHANNELS: tl.constexpr, GROUP: tl.constexpr):
    """Store `values` from `first_channel` on, in a buffer of CHANNELS channels."""
    channels = first_channel + tl.arange(0, values.shape[1])[None, :]
    pointers = locate_row(output, image, row, height, width, CHANNELS)
    pointers += compute_offsets(columns, channels, width, CHANNELS, GROUP)
    tl.store(pointers, values.to(tl.float16), columns < width)


@triton.jit
def load_vector(vectors, index, SIZE: tl.constexpr):
    """Load row `index` of an (n, SIZE) array, as (1, SIZE)."""
    return tl.load(vectors + index * SIZE + tl.arange(0, SIZE))[None, :]


@triton.jit
def load_matrix(matrices, index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Load matrix `index` of an (n, ROWS, COLUMNS) array."""
    rows = index * ROWS + tl.arange(0, ROWS)[:, None]
    return tl.load(matrices + rows * COLUMNS + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def apply_prelu(values, slopes):
    return tl.where(values < 0, values * slopes, values)


@triton.jit
def apply_affine(values, affine):
    """`affine` is (2, channels): the scales, then the biases."""
    CHANNELS: tl.constexpr = values.shape[1]
    return values * load_vector(affine, 0, CHANNELS) + load_vector(affine, 1, CHANNELS)


@triton.jit
def locate_samples(indices, source_size, scale):
    """Return both source indices and the second one's weight, for half-pixel bilinear sampling."""
    position = tl.maximum((indices + 0.5) * scale - 0.5, 0.0)
    first = tl.minimum(position.to(tl.int32), source_size - 1)
    return first, tl.minimum(first + 1, source_size - 1), position - first


@triton.jit
def interpolate_loads(first_pointers, second_pointers, weight):
    first = tl.load(first_pointers).to(tl.float32)
    return first + (tl.load(second_pointers).to(tl.float32) - first) * weight


@triton.jit
def convolve_depthwise(source, taps, image, row, columns, height, width, padding,
                       CHANNELS: tl.constexpr, GROUP: tl.constexpr):
    """A depthwise 3x3 conv centered on (row, columns). `taps` is 9 weight vectors and the bias.

    The row loop must not be unrolled: the compiler would then convert all 9 loads to the layout
    of the next `tl.dot`, through shared memory, and spill registers.
    """
    total = tl.zeros((columns.shape[0], CHANNELS), tl.float32) + load_vector(taps, 9, CHANNELS)
    for row_tap in range(3):
        for column_tap in tl.static_range(3):
            values = load_tile(source, image, row + (row_tap - 1), columns + (column_tap - 1),
                               height, width, padding, CHANNELS, GROUP)
            total += values.to(tl.float32) * load_vector(taps, 3 * row_tap + column_tap, CHANNELS)
    return total


@triton.jit
def store_projection(values, image, row, columns, height, width, projection, projection_bias,
                     projected, PROJECTED: tl.constexpr, PROJECTED_GROUP: tl.constexpr):
    """Apply the 1x1 conv `projection` to `values`, and store its PROJECTED channels."""
    matrix = load_matrix(projection, 0, values.shape[1], PROJECTED)
    product = tl.dot(values.to(tl.float16), matrix) + load_vector(projection_bias, 0, PROJECTED)
    store_tile(projected, product, image, row, columns, height, width, 0,
               PROJECTED, PROJECTED_GROUP)


@triton.jit
def run_epilogue(values, image, row, columns, height, width, slopes, output, projection,
                 projection_bias, projected, PROJECTED: tl.constexpr,
                 PROJECTED_GROUP: tl.constexpr):
    """Apply PReLU, store the result, and store its projection. None omits a stage."""
    CHANNELS: tl.constexpr = values.shape[1]
    if slopes is not None:
        values = apply_prelu(values, load_vector(slopes, 0, CHANNELS))
    if output is not None:
        store_tile(output, values, image, row, columns, height, width, 0, CHANNELS, CHANNELS)
    if projection is not None:
        store_projection(values, image, row, columns, height, width, projection, projection_bias,
                         projected, PROJECTED, PROJECTED_GROUP)
