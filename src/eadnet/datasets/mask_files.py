"""Reading masks: images whose pixels are class ids or class colors. Values are never scaled."""

from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile

from eadnet.datasets.values import (
    COLOR_FLAG,
    NODATA,
    SET_BIT,
    TRANSPARENT,
    Palette,
    Values,
    describe_blur,
)
from eadnet.errors import ImageError
from eadnet.media.formats import get_orientation, is_tiff, open_binary, parse_header
from eadnet.media.images import to_oriented_array
from eadnet.media.samples import apply_orientation


@dataclass(frozen=True, slots=True)
class MaskFile:
    path: str
    is_roboflow: bool = False
    """Roboflow does not resize the empty mask of an image that has no labels."""
    uses_palette_colors: bool = False
    """Whether a palette mask gives its colors instead of its indices. See `classes.mask_values`."""

    @property
    def file(self) -> str:
        return self.path

    def read_values(self, size_hw: tuple[int, int]) -> Values:
        values, palette = self.read_stored_values(size_hw)
        if palette and self.uses_palette_colors:
            colors = np.array(palette, np.int32).take(values, mode="clip")
            return colors if values.dtype == np.uint8 else np.where(values < 0, values, colors)
        return values

    def read_stored_values(self, size_hw: tuple[int, int]) -> tuple[Values, Palette]:
        """Return the upright (H, W) values and the palette that they index, if there is one."""
        with open_binary(self.path) as file:
            values, palette = _read_tiff(file) if is_tiff(file) else _read_with_pillow(file)
        if self.is_roboflow and values.shape != size_hw and not values.any():
            values = np.zeros(size_hw, np.uint8)
        return values, palette


def get_png_raw_mode(image: Image.Image) -> object:
    """Return how an undecoded PNG stores its samples, such as "RGB;16B". None for other formats."""
    return cast(ImageFile, image).tile[0].args if image.format == "PNG" else None


def _read_with_pillow(file: IO[bytes]) -> tuple[Values, Palette]:
    image = parse_header(file)
    if get_png_raw_mode(image) in ("RGB;16B", "RGBA;16B", "LA;16B"):
        import imagecodecs  # Pillow would keep only the high byte of each sample.

        file.seek(0)
        samples = imagecodecs.png_decode(file.read())
        return _convert_samples(apply_orientation(samples, get_orientation(image))), ()
    image.load()
    is_plain = image.mode in ("L", "P") and get_orientation(image) == 1
    values = np.asarray(image) if is_plain else to_oriented_array(image, _convert_row_chunk)
    if image.format in ("JPEG", "MPO"):
        raise ImageError(
            "a JPEG cannot be a mask, since compression changes its values: "
            f"{describe_blur(values)}. Export the masks as PNG"
        )
    if image.mode != "P":
        return values, ()
    colors = bytes(image.getpalette() or ())
    return values, _pack_palette(colors, image.info.get("transparency", b""))


def _convert_row_chunk(image: Image.Image) -> Values:
    if image.mode in ("L", "P"):
        return np.asarray(image)
    if image.mode in ("1", "LA") or image.mode.startswith(("I", "F")):
        return _convert_samples(np.atleast_3d(np.asarray(image)))
    if image.has_transparency_data:
        packed = np.frombuffer(image.convert("RGBA").tobytes("raw", "BGRA"), "<i4")
        values = np.where(packed >> 24, packed & (COLOR_FLAG - 1) | COLOR_FLAG, TRANSPARENT)
    else:
        packed = np.frombuffer(image.convert("RGB").tobytes("raw", "BGRX"), "<i4")
        values = packed & (COLOR_FLAG - 1) | COLOR_FLAG
    return values.reshape(image.height, image.width)


@lru_cache(maxsize=64)
def _pack_palette(colors: bytes, transparency: int | bytes) -> Palette:
    """`transparency` is the transparent index, or the alpha of each index."""
    values = _pack_colors(np.frombuffer(colors, np.uint8).reshape(-1, 3)).tolist()
    if isinstance(transparency, int):
        transparent_indices = {transparency}
    else:
        transparent_indices = {index for index, alpha in enumerate(transparency) if not alpha}
    return tuple(TRANSPARENT if i in transparent_indices else v for i, v in enumerate(values))


def _read_tiff(file: IO[bytes]) -> tuple[Values, Palette]:
    from eadnet.media.tiff import open_tiff

    with open_tiff(file) as images:
        image = images[0]
        if any(other.size_hw == image.size_hw for other in images[1:]):
            raise ImageError(f"it has {len(images)} pages, but a mask is one image")
        image.check_header()
        samples = image.data.asarray(maxworkers=1)
        if "S" in image.axes:
            samples = np.moveaxis(samples, image.axes.index("S"), -1)
        samples = apply_orientation(np.atleast_3d(samples), image.orientation)
        nodata = image.page.tags.valueof("GDAL_NODATA")
        colormap = image.page.colormap if image.page.photometric == 3 else None  # 3 is palette.
    if colormap is None:
        return _convert_samples(samples, None if nodata is None else float(nodata)), ()
    colors = (colormap >> 8 if colormap.max() > 255 else colormap).T.astype(np.uint8)
    palette = _pack_palette(colors.tobytes(), b"")
    indices = samples[..., 0].astype(np.uint8 if len(palette) <= 256 else np.int32)
    if nodata is None:
        return indices, palette
    return np.where(indices == float(nodata), np.int32(NODATA), indices), palette


def _convert_samples(samples: NDArray[Any], nodata: float | None = None) -> Values:
    """Return the values of (H, W, bands) samples: ids or RGB, each with or without alpha."""
    if samples.dtype == bool:
        return np.where(samples[..., 0], np.int32(SET_BIT), np.int32(0))
    if samples.dtype == np.uint8 and samples.shape[2] == 1 and nodata is None:
        return np.ascontiguousarray(samples[..., 0])
    has_alpha = samples.shape[2] in (2, 4)
    bands = samples[..., :-1] if has_alpha else samples
    is_nodata = bands != bands if nodata is None else (bands != bands) | (bands == nodata)
    is_nodata = is_nodata.all(axis=2)
    bands = np.where(is_nodata[..., None], 0, bands)
    if not ((bands > -COLOR_FLAG) & (bands < COLOR_FLAG)).all() or (bands % 1).any():
        raise ImageError(f"a mask's values must be integers below {COLOR_FLAG:,}")
    values = _convert_bands(bands.astype(np.int32))
    if has_alpha:
        values[samples[..., -1] == 0] = TRANSPARENT
    values[is_nodata] = NODATA
    return values


def _convert_bands(bands: NDArray[np.int32]) -> Values:
    """Deep RGB holds 8-bit colors at full scale, an id repeated three times, or small colors."""
    if bands.shape[2] == 1:
        return bands[..., 0]
    if not (bands % 257).any():
        return _pack_colors(bands // 257)
    if (bands == bands[..., :1]).all():
        return bands[..., 0].copy()
    return _pack_colors(bands >> 8 if bands.max() > 255 else bands)


def _pack_colors(colors: NDArray[Any]) -> Values:
    packed: Values = colors @ np.array([1 << 16, 1 << 8, 1], np.int32) | COLOR_FLAG
    return packed
