"""Converts an image to the network's input. The resize is Pillow's antialiased bilinear filter."""

from functools import partial

import halide as hl

from eadnet_kernels.abi import IMAGE_CHANNEL_COUNTS
from eadnet_kernels.inference.arithmetic import encode_activation
from eadnet_kernels.inference.builder import InferenceBuilder, c, x


class _TriangleFilter:
    """The filter's window for output index `position`, truncated at the source's edges."""

    def __init__(self, position: hl.Expr, size: hl.Expr, source_size: hl.Expr) -> None:
        scale = hl.f32(source_size) / hl.f32(size)
        self._radius = radius = hl.max(scale, 1.0)
        self._center = center = (position + 0.5) * scale - 0.5
        self.tap_count = hl.min(hl.max((2 * source_size + size - 1) // size, 2), source_size)
        self.first = hl.clamp(hl.i32(center - radius + 1), 0, source_size - self.tap_count)

        # The unnormalized weights on each side of the center are an arithmetic series.
        left = hl.min(hl.i32(center + 1) - 1, source_size - 1)
        last = hl.min(hl.i32(center + radius), source_size - 1)
        sides = (hl.max(hl.i32(center - radius + 1), 0), left), (left + 1, last)
        self._sum = sum(
            hl.f32(end - start + 1) * (radius - hl.abs(hl.f32(start + end) / 2 - center))
            for start, end in sides
        )

    def get_weight(self, tap: hl.Expr) -> hl.Expr:
        height = self._radius - hl.abs(hl.f32(self.first + tap) - self._center)
        return hl.max(height, 0.0) * (1 / self._sum)


def generate_resize_rows(builder: InferenceBuilder, channels: int) -> None:
    """The vertical pass, to float32. Reads row 0 of the whole image, never past a row's end."""
    image = builder.add_row("uint8", dimensions=2)
    image.dim(1).set_min(0)
    builder.target_features.append("large_buffers")
    window = _TriangleFilter(builder.y, builder.height, builder.source_height)
    tap = hl.RDom([(0, window.tap_count)])
    accumulator, output = hl.Func("accumulator"), hl.Func("resized")
    accumulator[x] += hl.f32(image[x, window.first + tap.x]) * window.get_weight(tap.x)
    output[x] = accumulator[x]

    value_count, run_size, lane = channels * builder.width, 8 * builder.lanes, hl.Var("lane")
    is_wide = value_count >= run_size
    output.specialize(is_wide).split(x, x, lane, run_size).vectorize(lane)
    accumulator.compute_at(output, x).store_in(hl.MemoryType.Stack)
    accumulator.specialize(is_wide).vectorize(x, run_size)
    wide = accumulator.update().specialize(is_wide).vectorize(x, run_size)
    # The hardware prefetcher does not follow several rows at once, so prefetch the next window.
    # `image` is a keyword argument because a positional one would be converted to a Func.
    location = {"at": tap.x, "from": tap.x, "offset": window.tap_count}
    wide.prefetch(image=image, strategy=hl.PrefetchBoundStrategy.NonFaulting, **location)
    builder.set_output(output, (value_count, 1))


def generate_resize_weights(builder: InferenceBuilder, channels: int) -> None:
    """The horizontal filter: a plane of each window's first index, then a plane for each tap.

    Reads the image, only for its width. The output's width is that plus the resized width.
    """
    builder.add_row("uint8")
    width = builder.width - builder.source_width
    window, plane = _TriangleFilter(x % width, width, builder.source_width), x // width
    output = hl.Func("weights")
    output[x] = hl.select(plane == 0, hl.f32(channels * window.first), window.get_weight(plane - 1))
    builder.set_output(output.never_partition_all(), (width * (window.tap_count + 1), 1))


def generate_resize_columns(builder: InferenceBuilder, channels: int) -> None:
    """The horizontal pass, to four uint8 values a pixel, of which `channels` are defined.

    Reads the output of `resize_rows`, then that of `resize_weights`.
    """
    row, weights = builder.add_rows(2, "float32")
    tap = hl.RDom([(0, _TriangleFilter(x, builder.width, builder.source_width).tap_count)])
    start = hl.unsafe_promise_clamped(hl.i32(weights[x]), 0, 2**24)
    accumulator, output = hl.Func("accumulator"), hl.Func("resized")
    accumulator[c, x] = 0.5
    weight = weights[(tap.x + 1) * builder.width + x]
    accumulator[c, x] += row[start + channels * tap.x + c] * weight
    output[c, x] = encode_activation(hl.f32(accumulator[c, x]), "uint8")

    pixel = hl.Var("pixel")  # Four pixels at a time hide the latency of the additions.
    output.never_partition_all().vectorize(c)
    output.specialize(builder.width >= 4).split(x, x, pixel, 4).unroll(pixel)
    accumulator.compute_at(output, x).store_in(hl.MemoryType.Register).vectorize(c).unroll(x)
    accumulator.update().reorder(c, x, tap.x).vectorize(c).unroll(x)
    builder.set_output(output, (4, 1), (builder.width, 4))


def generate_pixels(builder: InferenceBuilder, source_channels: int, channels: int) -> None:
    """Converts a row of uint8 pixels to activations, and pads it by repeating the last pixel.

    With `bgr`, channels 0 and 2 are swapped.
    """
    row = builder.add_row("uint8")
    is_bgr = builder.bgr != 0
    offset = hl.min(hl.likely(x), builder.source_width - 1) * source_channels
    swapped = hl.select(c < 3, 2 - c, c) if channels > 3 else 2 - c
    value = hl.select(is_bgr, row[offset + swapped], row[offset + c])
    output = hl.Func("pixels")
    output[c, x] = encode_activation(value, builder.variant.activation)

    output.unroll(c)
    output.specialize(builder.width >= 16).vectorize(x, 16).specialize(is_bgr)
    builder.set_output(output, (channels, 1), (builder.width, channels))


GENERATORS = {
    **{
        f"{name}_{channels}": partial(generator, channels=channels)
        for channels in IMAGE_CHANNEL_COUNTS
        for name, generator in {
            "resize_rows": generate_resize_rows,
            "resize_weights": generate_resize_weights,
            "resize_columns": generate_resize_columns,
        }.items()
    },
    "pixels_3_3": partial(generate_pixels, source_channels=3, channels=3),
    "pixels_4_3": partial(generate_pixels, source_channels=4, channels=3),
    "pixels_4_4": partial(generate_pixels, source_channels=4, channels=4),
}
