"""Supervisely's project format: meta.json, and `ann/NAME.json` for each `img/NAME`."""

import base64
import zlib
from typing import Any

import numpy as np
from PIL import Image

from eadnet.datasets.classes.class_list import parse_class_name
from eadnet.datasets.files import get_stem, read_json, wrap_parse_errors
from eadnet.datasets.formats import raster
from eadnet.datasets.formats.shapes import ShapeIndexBuilder, SingleImageFile, select_label_files
from eadnet.datasets.index import DatasetIndex, ImportContext, check_label_size
from eadnet.datasets.values import BOX, Values

_TYPES_WITHOUT_AREA = ("point", "line", "graph", "cuboid", "cuboid_2d")
_PNG_SIGNATURE = b"\x89PNG"
_MAX_BITMAP_BYTES = 1 << 28


class _SuperviselyAnnotation(SingleImageFile):
    """Later objects go on top. Coordinates are pixel indices, and outlines are included."""

    def read_values(self, size_hw: tuple[int, int]) -> Values:
        content, canvas = read_json(self.path), raster.Canvas(size_hw)
        with wrap_parse_errors(self.path, "Supervisely"):
            size = content["size"]
            check_label_size(self.path, (size["height"], size["width"]), size_hw)
            for shape in _get_area_shapes(content):
                _draw_shape(canvas, shape, self.values[parse_class_name(shape["classTitle"])])
        return canvas.get_values()


def _get_area_shapes(content: Any) -> list[Any]:
    return [s for s in content["objects"] if s.get("geometryType") not in _TYPES_WITHOUT_AREA]


def _draw_shape(canvas: raster.Canvas, shape: Any, value: int) -> None:
    shape_type = shape.get("geometryType") or ("bitmap" if shape.get("bitmap") else "polygon")
    if shape_type in ("bitmap", "alpha_mask"):
        left, top = map(int, shape["bitmap"]["origin"])
        content = base64.b64decode(shape["bitmap"]["data"])
        if not content.startswith(_PNG_SIGNATURE):
            content = zlib.decompressobj().decompress(content, _MAX_BITMAP_BYTES)
        canvas.fill_mask(raster.decode_png_mask(content), left, top, value)
        return
    if shape_type not in ("polygon", "rectangle"):
        raise ValueError(f"the geometry type {shape_type!r} is unknown")
    rings = [shape["points"]["exterior"], *shape["points"].get("interior", ())]
    exterior, *holes = (raster.parse_points(ring, canvas.size_hw) for ring in rings)
    if shape_type == "rectangle" or len(exterior) == 2:
        corners = raster.make_rectangle(*exterior.min(axis=0), *exterior.max(axis=0))
        _fill_outline(canvas, corners, [], BOX)
    else:
        _fill_outline(canvas, exterior, holes, value)


def _fill_outline(
    canvas: raster.Canvas, exterior: raster.Points, holes: list[raster.Points], value: int
) -> None:
    """Paint a polygon. Its holes keep the values that are under them."""
    origin = exterior.min(axis=0).clip(0).astype(int)
    end = np.minimum(exterior.max(axis=0).astype(int) + 1, canvas.size_hw[::-1])
    mask = Image.new("L", tuple((end - origin).clip(1).tolist()))
    for ring, is_inside in ((exterior, 1), *((hole, 0) for hole in holes)):
        raster.draw_outlined_polygon(mask, ring - origin, is_inside)
    canvas.fill_mask(np.asarray(mask) > 0, int(origin[0]), int(origin[1]), value)


def detect_format(context: ImportContext) -> bool:
    return bool(context.label_files["supervisely"])


def read_index(context: ImportContext) -> DatasetIndex:
    builder = ShapeIndexBuilder(context, "Supervisely")
    for file in context.tree.find_files({".json"}):
        if file[1] == "meta.json":
            with builder.read_file(file) as path:
                for entry in read_json(path).get("classes", ()):
                    if entry.get("shape") not in _TYPES_WITHOUT_AREA:
                        builder.add_class(entry["title"], is_listed=True)
    for file in select_label_files(context, "supervisely"):
        with builder.read_file(file) as path:
            content = read_json(path)
            shapes = _get_area_shapes(content)
            for shape in shapes:
                builder.add_class(shape["classTitle"])
            if len(shapes) < len(content["objects"]):
                builder.files_with_lines[path] = None
            stored_path = "/".join((*file[0][:-1], "img", get_stem(file[1])))
            builder.add_image(stored_path, file, _SuperviselyAnnotation(path, builder.values))
    return builder.build_index()
