"""Reading TIFF files with tifffile: bands, pages, nodata and GeoTIFF position."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from eadnet.errors import ImageError
from eadnet.media.formats import check_pixel_count
from eadnet.media.samples import (
    TRANSPOSED_ORIENTATIONS,
    Samples,
    apply_orientation,
    normalize_dtype,
    select_bands,
)

_ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
_PILLOW_MODES = {
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
}
_MAX_INTERLEAVED_BAND_COUNT = 16


@dataclass(frozen=True)
class TiffImage:
    """One image of a TIFF file: a page, or a series of pages that together hold its bands."""

    page: tifffile.TiffPage
    """The page that holds the image's tags."""
    data: tifffile.TiffPage | tifffile.TiffPageSeries
    axes: str
    """The order of `data`'s axes: Y (rows), X (columns) and, optionally, S (bands)."""

    @property
    def orientation(self) -> int:
        orientation = self.page.tags.valueof("Orientation", 1)
        return int(orientation) if orientation in range(1, 9) else 1

    @property
    def size_hw(self) -> tuple[int, int]:
        """The upright (height, width)."""
        height, width = self._get_extent("Y"), self._get_extent("X")
        return (width, height) if self.orientation in TRANSPOSED_ORIENTATIONS else (height, width)

    def check_header(self) -> None:
        """Raise ImageError if the image is too large, has too many bands or is truncated."""
        check_pixel_count(*self.size_hw)
        band_count = self._get_extent("S")
        if band_count - self._has_alpha() > 4 or (band_count == 2 and not self._has_alpha()):
            raise ImageError(f"it has {band_count} bands, but eadnet reads 1, 3 or 4 bands")
        if "Z" in self.axes:
            raise ImageError("it is a volume (ImageDepth > 1). Save each slice as a page")
        ends = map(sum, zip(self.page.dataoffsets, self.page.databytecounts, strict=True))
        if max(ends) > self.page.parent.filehandle.size:
            raise ImageError("damaged or truncated (its pixel data ends after the file does)")

    def read_bands(self, band_count: int | None) -> Samples:
        """Return the upright samples, (H, W, bands). See `images.read_bands`."""
        self.check_header()
        stored = self.data.asarray(maxworkers=1)
        if "S" in self.axes:
            stored = np.moveaxis(stored, self.axes.index("S"), -1)
        samples = self._convert_photometric(np.atleast_3d(stored))
        has_alpha = self._has_alpha() and samples.shape[2] == self._get_extent("S")
        samples = select_bands(self._mask_nodata(samples), has_alpha, band_count)
        return apply_orientation(samples, self.orientation)

    def _get_extent(self, axis: str) -> int:
        return int(self.data.shape[self.axes.index(axis)]) if axis in self.axes else 1

    def _has_alpha(self) -> bool:
        return any(extra in _ALPHA_TYPES for extra in self.page.extrasamples[-1:])

    def _convert_photometric(self, stored: Samples) -> Samples:
        """Convert palettes, other color spaces and depths under 8 bits to gray or RGB."""
        page = self.page
        if page.photometric == PHOTOMETRIC.PALETTE:
            colormap = np.asarray(page.colormap).T
            palette = colormap >> 8 if colormap.max() > 255 else colormap
            return cast(Samples, palette.astype(np.uint8)[stored[..., 0].astype(np.uint16)])
        if stored.dtype.kind in "bu" and isinstance(page.bitspersample, int):
            stored = _scale_unsigned(stored, page.bitspersample, page.photometric)
        is_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG_COMPRESSIONS
        if page.photometric in _PILLOW_MODES and not is_rgb:
            return _convert_to_rgb(stored, _PILLOW_MODES[PHOTOMETRIC(page.photometric)])
        return stored

    def _mask_nodata(self, stored: Samples) -> Samples:
        """Replace GDAL's nodata value with NaN, or with 0 in uint16. uint8 stays as displayed."""
        samples = normalize_dtype(stored)
        if samples.dtype != np.uint8 and "GDAL_NODATA" in self.page.tags:
            samples[stored == self.page.nodata] = np.nan if samples.dtype.kind == "f" else 0
        return samples


@contextmanager
def open_tiff(file: IO[bytes]) -> Iterator[list[TiffImage]]:
    """Yield the images of a TIFF file, not yet decoded, without its overviews and masks."""
    with tifffile.TiffFile(cast(Any, file)) as tiff:
        if not len(tiff.pages) or _has_unreachable_page(tiff):
            raise ImageError("damaged or truncated (a page starts after the end of the file)")
        if (tiff.is_imagej or tiff.is_shaped) and tiff.series[0].is_truncated:
            raise ImageError("it stores a stack behind a single page. Save it as BigTIFF")
        yield _find_multiband_series(tiff) or _find_full_resolution_pages(tiff)


def _has_unreachable_page(tiff: tifffile.TiffFile) -> bool:
    """tifffile stops at an invalid offset without an error. The last valid page stores 0."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    offset = tiff.filehandle.read(tiff.tiff.offsetsize)
    return len(offset) < tiff.tiff.offsetsize or any(offset)


def _find_full_resolution_pages(tiff: tifffile.TiffFile) -> list[TiffImage]:
    pages = [page.aspage() for page in tiff.pages]
    full_pages = [page for page in pages if not (page.is_reduced or page.is_mask)]
    return [TiffImage(page, page, page.axes) for page in full_pages or pages[:1]]


def _find_multiband_series(tiff: tifffile.TiffFile) -> list[TiffImage]:
    """Return the one image whose bands are spread over pages, if the file's metadata says so.

    ImageJ and OME store each channel as a page. `tifffile.imwrite` stores an (H, W, bands) array
    that it does not recognize as RGB as H pages of shape (W, bands).
    """
    if len(tiff.pages) == 1 or not (tiff.is_shaped or tiff.is_imagej or tiff.is_ome):
        return []
    series, first_page = tiff.series[0], tiff.pages.first
    if len(tiff.series) > 1 or series.ndim != 3 or "S" in series.axes:
        return []
    if series.axes == "CYX":
        return [TiffImage(first_page, series, "SYX")]
    if series.shape[2] <= min(_MAX_INTERLEAVED_BAND_COUNT, *series.shape[:2]) - 1:
        return [TiffImage(first_page, series, "YXS")]
    return []


def _scale_unsigned(stored: Samples, bit_depth: int, photometric: int) -> Samples:
    """Scale depths under 8 bits to uint8, and invert an image in which 0 is white."""
    if bit_depth < 8:
        stored = stored.astype(np.uint8) * np.uint8(255 // (2**bit_depth - 1))
    if photometric == PHOTOMETRIC.MINISWHITE:
        stored[..., 0] = 2 ** max(bit_depth, 8) - 1 - stored[..., 0]
    return stored


def _convert_to_rgb(stored: Samples, mode: str) -> Samples:
    channels = stored[..., : Image.getmodebands(mode)]
    high_bytes = (channels >> 8 * (stored.itemsize - 1)).astype(np.uint8)
    image = Image.frombytes(mode, stored.shape[1::-1], high_bytes.tobytes())
    return np.array(image.convert("RGB"))
