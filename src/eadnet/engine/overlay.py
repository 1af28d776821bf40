"""Blends each label's color into an image, with the engine's kernels."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eadnet.engine.graph import IMAGE_EXTENT, Binding, Op, RowAccess, make_io_tensor
from eadnet.engine.library import bind_arrays, load_engine_library
from eadnet.engine.plan import Plan, allocate_aligned, make_plan
from eadnet.engine.runtime import ensure_contiguous_rows
from eadnet.engine.structs import RunArgs
from eadnet.engine.variants import Variant
from eadnet.errors import OptionError
from eadnet.media import drawing

Pixels = NDArray[np.uint8]


def blend(
    image: Pixels,
    labels: Pixels,
    colors: ArrayLike,
    opacity: float,
    threads: int = 1,
    clear_label: int | None = None,
) -> Pixels:
    """Return a new image that is `image` blended with `colors[labels]`.

    Args:
        image: uint8 (H, W, 3), or one (H, W) plane.
        labels: uint8 (H, W).
        colors: One value from 0 to 255 for each label and channel.
        opacity: The weight of the colors, from 0 to 1.
        threads: The thread count.
        clear_label: A label whose pixels stay unchanged.
    """
    _check_arguments(image, labels, opacity)
    library = load_engine_library()
    if library is None:
        return drawing.blend(image, labels, colors, opacity, clear_label)

    channels = 3 if image.ndim == 3 else 1
    constants = round(opacity * 256), 0 if clear_label is None else clear_label + 1
    palette = _pack_palette(colors, channels)
    plan = _make_blend_plan(library.variants[0], channels, palette, constants)
    arrays = {
        Binding.IMAGE: ensure_contiguous_rows(image),
        Binding.LABELS: ensure_contiguous_rows(labels),
        Binding.OVERLAY: np.empty(image.shape, np.uint8),
    }
    args = RunArgs(image_hw=labels.shape, working_hw=labels.shape, thread_count=threads)
    args = bind_arrays(args, arrays)
    library.run(plan, args, allocate_aligned(library.get_workspace_bytes(plan, args)))
    return arrays[Binding.OVERLAY]


def _check_arguments(image: Pixels, labels: Pixels, opacity: float) -> None:
    if not 0 <= opacity <= 1:
        raise OptionError(f"opacity must be from 0 to 1, not {opacity}.")
    has_same_size = labels.ndim == 2 and image.shape in (labels.shape, (*labels.shape, 3))
    if not has_same_size or image.dtype != np.uint8 or labels.dtype != np.uint8:
        raise OptionError(f"Labels of shape {labels.shape} do not fit an image of {image.shape}.")


def _pack_palette(colors: ArrayLike, channels: int) -> bytes:
    """Return four bytes for each of 256 labels."""
    rows = np.reshape(colors, (-1, channels))
    palette = np.zeros((256, 4), np.uint8)
    palette[: len(rows), :channels] = rows
    return palette.tobytes()


@lru_cache(maxsize=16)
def _make_blend_plan(
    variant: Variant, channels: int, palette: bytes, constants: tuple[int, int]
) -> Plan:
    image = make_io_tensor("image", IMAGE_EXTENT, "uint8", channels, binding=Binding.IMAGE)
    labels = make_io_tensor("labels", IMAGE_EXTENT, "uint8", 1, binding=Binding.LABELS)
    reads, table = [RowAccess(image), RowAccess(labels)], np.frombuffer(palette, np.float32)
    op = Op(f"blend_{channels}", reads, table=table, constants=constants)
    output = make_io_tensor("overlay", IMAGE_EXTENT, "uint8", channels, op, binding=Binding.OVERLAY)
    return make_plan(variant, [image, labels, output])
