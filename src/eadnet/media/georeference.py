"""Carrying an image's position on a map over to its labels: GeoTIFF tags and world files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eadnet.errors import ImageError
from eadnet.media.formats import is_tiff, open_binary
from eadnet.media.samples import TRANSPOSED_ORIENTATIONS, Pixels, apply_orientation
from eadnet.model.colors import Color
from eadnet.model.geometry import Box

_PIXEL_SCALE, _TIEPOINTS, _TRANSFORMATION, _RPC_COEFFICIENTS = 33550, 33922, 34264, 50844
_POSITION_TAGS = (_TIEPOINTS, _TRANSFORMATION, _RPC_COEFFICIENTS)
_COORDINATE_SYSTEM_TAGS = (34735, 34736, 34737)
_TILE_SIDE = 256


@dataclass(frozen=True)
class GeoTiffPosition:
    """The GeoTIFF tags of an image. They refer to its stored pixels, before any orientation."""

    tags: Mapping[int, tuple[int, Any]]
    """The TIFF data type and the value, by tag code."""
    size_hw: tuple[int, int]
    """The image's upright size."""
    orientation: int

    def write(
        self, path: Path, values: Pixels, colors: Sequence[Color] | None, roi_xywh: Box | None
    ) -> None:
        """Write upright uint8 (H, W) `values` as a GeoTIFF, with a palette if `colors` is given.

        `values` cover `roi_xywh` of the upright image, or all of it.
        """
        import tifffile

        stored = values
        if self.orientation != 1:
            stored = np.empty(self._swap_if_transposed(values.shape), np.uint8)
            apply_orientation(stored, self.orientation)[:] = values
        tags = self._shift_tags(*self._get_stored_origin(roi_xywh)) if roi_xywh else self.tags
        tifffile.imwrite(
            path,
            stored,
            photometric="palette" if colors else "minisblack",
            colormap=_make_colormap(colors) if colors else None,
            compression="zlib",
            compressionargs={"level": 1},
            tile=(_TILE_SIDE, _TILE_SIDE),
            metadata=None,
            maxworkers=1,
            extratags=[
                (code, data_type, len(value), value, True)
                for code, (data_type, value) in tags.items()
            ],
        )

    def _swap_if_transposed(self, size_hw: tuple[int, ...]) -> tuple[int, ...]:
        return size_hw[::-1] if self.orientation in TRANSPOSED_ORIENTATIONS else size_hw

    def _get_stored_origin(self, roi_xywh: Box) -> tuple[int, int]:
        """Return the (column, row) at which an upright region starts in the stored pixels."""
        x, y, width, height = roi_xywh
        stored_hw = self._swap_if_transposed(self.size_hw)
        corners = [y, y + height - 1], [x, x + width - 1]
        row, column = (
            apply_orientation(np.broadcast_to(indices, stored_hw), self.orientation)[corners].min()
            for indices in np.indices(stored_hw, sparse=True)
        )
        return int(column), int(row)

    def _shift_tags(self, column: int, row: int) -> dict[int, tuple[int, Any]]:
        """Return the tags of the part of the image that starts at (`column`, `row`)."""
        tags = dict(self.tags)
        for code in tags.keys() & _POSITION_TAGS:
            values = np.array(tags[code][1], float).ravel()
            if code == _TRANSFORMATION:
                values[3::4] += values[0::4] * column + values[1::4] * row
            elif code == _RPC_COEFFICIENTS:
                values[2:4] -= row, column
            elif _PIXEL_SCALE in tags:  # A tiepoint is (column, row, 0, x, y, z).
                scale_x, scale_y = tags[_PIXEL_SCALE][1][:2]
                values[3::6] += scale_x * column
                values[4::6] -= scale_y * row
            else:
                values[0::6] -= column
                values[1::6] -= row
            tags[code] = tags[code][0], values.tolist()
        return tags


@dataclass(frozen=True)
class WorldFile:
    """The affine transform in an image's ESRI world file, and the .prj file beside it, if any."""

    coefficients: tuple[float, ...]
    """The (x, y) step per column, the (x, y) step per row, and the first pixel's (x, y)."""
    projection: bytes | None

    def write(self, path: Path, roi_xywh: Box | None) -> None:
        """Write the world file of `roi_xywh`, or of the whole image."""
        column_step, row_step, origin = np.reshape(self.coefficients, (3, 2))
        column, row = roi_xywh[:2] if roi_xywh else (0, 0)
        values = [*column_step, *row_step, *(origin + column * column_step + row * row_step)]
        path.write_text("".join(f"{float(value)!r}\n" for value in values), "ascii")


def read_georeference(path: Path) -> GeoTiffPosition | WorldFile | None:
    """Return the position of the image at `path`, or None if it has none."""
    return _read_geotiff_position(path) or _read_world_file(path)


def _read_geotiff_position(path: Path) -> GeoTiffPosition | None:
    with open_binary(path) as file:
        if not is_tiff(file):
            return None
        from eadnet.media.tiff import open_tiff

        with open_tiff(file) as (image, *_):
            codes = (_PIXEL_SCALE, *_POSITION_TAGS, *_COORDINATE_SYSTEM_TAGS)
            found = (image.page.tags.get(code) for code in codes)
            tags = {tag.code: (int(tag.dtype), _get_sequence(tag)) for tag in found if tag}
            has_position = any(code in tags for code in _POSITION_TAGS)
            return GeoTiffPosition(tags, image.size_hw, image.orientation) if has_position else None


def _get_sequence(tag: Any) -> Any:
    return tag.value.encode() if isinstance(tag.value, str) else np.ravel(tag.value).tolist()


def _read_world_file(path: Path) -> WorldFile | None:
    extension = path.suffix[1:]
    letter = "W" if extension.isupper() else "w"
    extensions = extension[:1] + extension[-1:] + letter, extension + letter, "wld"
    candidates = (path.with_suffix(f".{extension}") for extension in extensions)
    world_path = next(filter(Path.is_file, candidates), None)
    if world_path is None:
        return None
    try:
        # Some locales write a decimal comma.
        words = world_path.read_text("utf-8-sig").replace(",", ".").split()
        coefficients = tuple(np.array(words, float).reshape(6))
    except ValueError:
        raise ImageError(f"{world_path}: a world file must hold six numbers.") from None
    projection_path = path.with_suffix(".prj")
    projection = projection_path.read_bytes() if projection_path.is_file() else None
    return WorldFile(coefficients, projection)


def _make_colormap(colors: Sequence[Color]) -> Any:
    colormap = np.zeros((3, 256), np.uint16)
    colormap[:, : len(colors)] = np.transpose(colors) * 257
    return colormap
