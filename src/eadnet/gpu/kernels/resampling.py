"""The kernels before and after the network: samples to pixels, and logits to results."""

# fmt: off
import triton
import triton.language as tl

from eadnet.gpu.kernels.tiles import (
    interpolate_loads,
    jit_kernel,
    locate_program,
    locate_row,
    locate_samples,
    locate_tile,
)

ROW_COUNT = tl.constexpr(4)
"""The number of output rows that share one horizontal interpolation of the logits."""


@triton.jit
def round_half_even(values):
    """Round values in [0, 255]: float32 has no fractional bits from 2**23 on."""
    return (values + 8388608.0) - 8388608.0


@triton.jit
def locate_filter(indices, size, source_size):
    """Return the first source index, the center and the radius of each antialiasing filter."""
    scale = tl.div_rn(source_size.to(tl.float32), size.to(tl.float32))
    center, radius = (indices + 0.5) * scale, tl.maximum(scale, 1.0)
    return tl.maximum(center - radius + 0.5, 0.0).to(tl.int32), center, radius


@triton.jit
def compute_filter_weight(indices, center, radius, source_size):
    weight = tl.maximum(1.0 - tl.abs(indices + 0.5 - center) / radius, 0.0)
    return tl.where(indices < source_size, weight, 0.0)


@jit_kernel
def compute_pixels(source, band_indices, ranges, output, source_height, source_width, height, width,
                   row_tap_count, column_tap_count,
                   BANDS: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    """Convert raw samples to uint8 pixels, and resize them with Pillow's bilinear filter.

    `band_indices` is the band of each of 4 channels. `ranges` is (2, 4): each channel's low value
    and its scale to [0, 255]. It is None if the samples are already pixels.
    """
    image, row, columns = locate_tile(height, width, TILE)
    channels = tl.arange(0, 4)[None, :]
    bands = tl.load(band_indices + channels)
    first_row, row_center, row_radius = locate_filter(row, height, source_height)
    first_columns, column_centers, column_radius = locate_filter(columns, width, source_width)
    total, total_weight = tl.zeros((TILE, 4), tl.float32), tl.zeros((TILE, 1), tl.float32)
    for row_tap in range(row_tap_count):
        tap_row = first_row + row_tap
        row_weight = compute_filter_weight(tap_row, row_center, row_radius, source_height)
        samples = locate_row(source, image, tl.minimum(tap_row, source_height - 1), source_height,
                             source_width, BANDS)
        for column_tap in range(column_tap_count):
            tap_columns = first_columns + column_tap
            weight = row_weight * compute_filter_weight(tap_columns, column_centers, column_radius,
                                                        source_width)
            offsets = tl.minimum(tap_columns, source_width - 1) * BANDS + bands
            values = tl.load(samples + offsets).to(tl.float32)
            if ranges is not None:
                values = (values - tl.load(ranges + channels)) * tl.load(ranges + 4 + channels)
                values = tl.where(values > 0, values, 0.0)  # Also replaces NaN.
                values = round_half_even(tl.minimum(values, 255.0))
            total += values * weight
            total_weight += weight
    pixels = round_half_even(total / total_weight).to(tl.uint8)
    pointers = locate_row(output, image, row, height, width, CHANNELS) + columns * CHANNELS
    tl.store(pointers + channels, pixels, (columns < width) & (channels < CHANNELS))


@triton.jit
def find_first_row(interval, row_scale):
    """Return the first output row whose center is not above that of logit row `interval - 1`."""
    # An explicit fma rounds alike at both call sites, so that adjacent intervals leave no gap.
    return tl.maximum(tl.ceil(tl.fma(interval - 0.5, row_scale, -0.5)).to(tl.int32), 0)


@jit_kernel
def compute_results(logits, output, source_height, source_width, height, width, row_scale,
                    column_scale, class_index, CLASSES: tl.constexpr, PLANES: tl.constexpr,
                    TILE: tl.constexpr):
    """Upsample the logits bilinearly and reduce over the classes, without storing them.

    If `class_index` is None, `output` receives labels. Otherwise it receives that class's softmax
    probability, or the highest one if `class_index` is -1. The scales are output pixels per logit.

    A program computes the output rows between two adjacent rows of logits. The rows above the first
    and below the last form two more intervals.
    """
    image, interval, first_column = locate_program(source_height + 1, width, TILE)
    columns = first_column + tl.arange(0, TILE)[None, :]
    top, bottom = tl.maximum(interval - 1, 0), tl.minimum(interval, source_height - 1)
    top_row = locate_row(logits, image, top, source_height, source_width, PLANES)
    bottom_row = locate_row(logits, image, bottom, source_height, source_width, PLANES)
    left, right, column_weight = locate_samples(columns, source_width, tl.div_rn(1.0, column_scale))
    end_row = tl.minimum(find_first_row(interval + 1, row_scale), height)
    for first_row in range(find_first_row(interval, row_scale), end_row, ROW_COUNT):
        row_offsets = tl.arange(0, ROW_COUNT)[:, None]
        row_weights = (first_row + row_offsets + 0.5) / row_scale + (0.5 - interval)
        best_logit = tl.full((ROW_COUNT, TILE), float("-inf"), tl.float32)
        best_class = tl.zeros((ROW_COUNT, TILE), tl.int32)
        selected_logit = tl.zeros((ROW_COUNT, TILE), tl.float32)
        exp_sum = tl.zeros((ROW_COUNT, TILE), tl.float32)
        for index in range(CLASSES):
            upper_plane = top_row + index * source_width
            lower_plane = bottom_row + index * source_width
            upper = interpolate_loads(upper_plane + left, upper_plane + right, column_weight)
            lower = interpolate_loads(lower_plane + left, lower_plane + right, column_weight)
            logit = upper + (lower - upper) * row_weights
            maximum = tl.maximum(logit, best_logit)
            if class_index is None:
                best_class = tl.where(logit > best_logit, index, best_class)
            else:
                exp_sum = exp_sum * tl.exp(best_logit - maximum) + tl.exp(logit - maximum)
                selected_logit = tl.where(class_index == index, logit, selected_logit)
            best_logit = maximum
        if class_index is None:
            values = best_class.to(tl.uint8)
        else:
            selected_logit = tl.where(class_index < 0, best_logit, selected_logit)
            values = tl.minimum(tl.exp(selected_logit - best_logit) / exp_sum, 1.0)
        pointers = locate_row(output, image, first_row, height, width, 1)
        mask = (first_row + row_offsets < end_row) & (columns < width)
        tl.store(pointers + row_offsets * width + columns, values, mask)
