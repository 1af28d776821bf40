"""The working size: the resolution to which an image is resized before the network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, NamedTuple

from eadnet.errors import ModelError, OptionError
from eadnet.model.architecture import Architecture, infer_shapes

Size = int | Literal["native"]
"""The working size's short side in pixels, or "native" for no resizing."""

Box = tuple[int, int, int, int]
"""Left, top, width and height, in pixels."""
Window = tuple[slice, slice]
"""The rows and columns of a rectangle, as an array index."""

MAX_SIZE = 8192
MAX_ASPECT = 8
"""Upscaling stops when the area reaches that of a `size` by `MAX_ASPECT * size` image."""
SIZE_MULTIPLE = 16
"""Working sides are multiples of this, as training crops are. Downsampling an odd side would
shift the logits, and the network would label the last column as a thin object."""
ROI_MARGIN = 48
"""The context that the network sees on each side of a region of interest, in working pixels."""


@dataclass(frozen=True)
class TrainingScale:
    """The size of the images that a model was trained on, before they were resized.

    Attributes:
        short_side: The median short side, in pixels.
        is_tiled: Whether the images are known to be equal tiles of larger images, such as maps.
            The model then resizes every image by the factor that a tile was resized by.
    """

    short_side: int
    is_tiled: bool = False

    def __post_init__(self) -> None:
        if type(self.short_side) is not int or self.short_side < 1:
            raise ModelError(f"short_side must be a positive int, got {self.short_side!r}.")

    @property
    def tile_side(self) -> int | None:
        return self.short_side if self.is_tiled else None


def check_size(size: object) -> Size:
    """Return `size` as a Size, or raise OptionError."""
    if size == "native":
        return "native"
    if isinstance(size, Integral) and not isinstance(size, bool) and 1 <= int(size) <= MAX_SIZE:
        return int(size)
    raise OptionError(f"size must be 'native' or a short side from 1 to {MAX_SIZE}, not {size!r}.")


def get_working_scale(image_hw: tuple[int, int], size: Size, tile_side: int | None = None) -> float:
    """Return the factor from an image's sides to the working sides, before rounding.

    With `tile_side`, `size` is the working size of a tile with that short side, not of the image.
    """
    if size == "native":
        return 1
    if tile_side:
        return size / tile_side
    max_scale = max(1.0, size * math.sqrt(MAX_ASPECT / math.prod(image_hw)))
    return min(size / min(image_hw), max_scale)


def get_working_size(
    image_hw: tuple[int, int], size: Size, tile_side: int | None = None
) -> tuple[int, int]:
    """Return the (height, width) to which an image of `image_hw` is resized."""
    if size == "native":
        return image_hw
    scale = get_working_scale(image_hw, size, tile_side)
    return round_side(image_hw[0] * scale), round_side(image_hw[1] * scale)


def round_side(side: float) -> int:
    """Round `side` to the nearest positive multiple of SIZE_MULTIPLE."""
    multiple_count = (int(side + 0.5) + SIZE_MULTIPLE // 2) // SIZE_MULTIPLE
    return max(1, multiple_count) * SIZE_MULTIPLE


def get_stride(architecture: Architecture) -> int:
    """Return the number that the sides of the network's input must be multiples of."""
    max_level = max(shape.level for shape in infer_shapes(architecture).values())
    return min(SIZE_MULTIPLE, 1 << max_level)


def get_padding(size_hw: Sequence[int], stride: int) -> tuple[int, int]:
    """Return the bottom and right edge padding that makes `size_hw` a multiple of `stride`."""
    return -size_hw[0] % stride, -size_hw[1] % stride


def get_output_padding(
    working_hw: tuple[int, int], output_hw: tuple[int, int], stride: int
) -> tuple[int, int]:
    """Return the padding of `working_hw` in the pixels of `output_hw`."""
    padding_hw = get_padding(working_hw, stride)
    rows, columns = (
        round(padding_hw[axis] * output_hw[axis] / working_hw[axis]) for axis in (0, 1)
    )
    return rows, columns


class ProcessedArea(NamedTuple):
    """The part of a frame that the network processes: all of it, or a ROI with a margin.

    Attributes:
        image: The area within the image array.
        working_hw: The size to which the area is resized for the network.
        output_hw: The size of the area's labels.
        crop: The region of interest within those labels.
    """

    image: Window
    working_hw: tuple[int, int]
    output_hw: tuple[int, int]
    crop: Window


def get_processed_area(
    image_hw: tuple[int, int],
    working_hw: tuple[int, int],
    frame_hw: tuple[int, int],
    roi_xywh: Box | None,
) -> ProcessedArea:
    """Return the area that segments `roi_xywh` at the whole frame's scale.

    Args:
        image_hw: The image array's size, which is `frame_hw` unless its decoder shrank it.
        working_hw: The whole frame's working size.
        frame_hw: The size of the whole frame's labels.
        roi_xywh: A box inside `frame_hw`, or None for the whole frame.
    """
    x, y, width, height = roi_xywh or (0, 0, frame_hw[1], frame_hw[0])
    rows = _get_axis_window(y, y + height, image_hw[0], working_hw[0], frame_hw[0])
    columns = _get_axis_window(x, x + width, image_hw[1], working_hw[1], frame_hw[1])
    return ProcessedArea(
        image=(rows[0], columns[0]),
        working_hw=(rows[1], columns[1]),
        output_hw=(rows[2], columns[2]),
        crop=(rows[3], columns[3]),
    )


def _get_axis_window(
    start: int, stop: int, image_side: int, working_side: int, frame_side: int
) -> tuple[slice, int, int, slice]:
    """Return the fields of `ProcessedArea` along one axis, for the frame's range [start, stop).

    The range gains ROI_MARGIN on each side, and is then widened to the whole frame's grid of
    SIZE_MULTIPLE working pixels, so that the strided layers sample the same positions.
    """
    working_start = start * working_side // frame_side - ROI_MARGIN
    working_start = max(0, working_start - working_start % SIZE_MULTIPLE)
    working_stop = -(-stop * working_side // frame_side) + ROI_MARGIN
    working_stop = min(working_side, working_stop + -working_stop % SIZE_MULTIPLE)

    def scale_range(side: int) -> slice:
        return slice(working_start * side // working_side, -(-working_stop * side // working_side))

    output = scale_range(frame_side)
    crop = slice(start - output.start, stop - output.start)
    return scale_range(image_side), working_stop - working_start, output.stop - output.start, crop
