"""LabelMe: one JSON file of shapes for each image, which may also hold the image."""

import base64
import math
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from eadnet.datasets.archives import make_temporary_directory
from eadnet.datasets.classes.class_list import parse_class_name
from eadnet.datasets.files import File, get_stem, read_json, split_path, wrap_parse_errors
from eadnet.datasets.formats import raster
from eadnet.datasets.formats.shapes import ShapeIndexBuilder, SingleImageFile, select_label_files
from eadnet.datasets.index import AnnotatedImage, DatasetIndex, ImportContext, check_label_size
from eadnet.datasets.processes import map_files
from eadnet.datasets.values import Values
from eadnet.errors import DataError
from eadnet.media.formats import IMAGE_SUFFIXES

_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


class _LabelMeAnnotation(SingleImageFile):
    """Later shapes go on top, and outlines are included, as in LabelMe's own converter."""

    def read_values(self, size_hw: tuple[int, int]) -> Values:
        content = read_json(self.path)
        canvas = Image.new("I", size_hw[::-1])
        with wrap_parse_errors(self.path, "LabelMe"):
            stated_hw = content.get("imageHeight"), content.get("imageWidth")
            check_label_size(self.path, stated_hw if all(stated_hw) else size_hw, size_hw)
            for shape in _get_area_shapes(content):
                _draw_shape(canvas, shape, self.values[parse_class_name(shape["label"])])
        return np.asarray(canvas)


def _get_area_shapes(content: Any) -> list[Any]:
    return [s for s in content["shapes"] if s.get("shape_type") not in _TYPES_WITHOUT_AREA]


def _draw_shape(canvas: Image.Image, shape: Any, value: int) -> None:
    points = raster.parse_points(shape["points"], (canvas.height, canvas.width))
    draw, shape_type = ImageDraw.Draw(canvas), shape.get("shape_type") or "polygon"
    if shape_type in ("polygon", "oriented_rectangle", "rotation"):
        if len(points) > 2:
            raster.draw_outlined_polygon(canvas, points, value)
    elif shape_type == "rectangle":
        draw.rectangle((*points.min(0), *points.max(0)), value)
    elif shape_type == "circle":
        radius = math.dist(*points)
        draw.ellipse((*(points[0] - radius), *(points[0] + radius)), value, value)
    elif shape_type == "mask":
        mask = Image.fromarray(raster.decode_png_mask(shape["mask"]))
        canvas.paste(value, (int(points[0, 0]), int(points[0, 1])), mask)
    else:
        raise ValueError(f"the shape type {shape_type!r} is unknown")


class _Summary(NamedTuple):
    image_path: str
    labels: set[str]
    has_lines: bool
    has_image_data: bool


def _summarize_file(path: str) -> _Summary | DataError:
    try:
        content = read_json(path)
        with wrap_parse_errors(path, "LabelMe"):
            shapes = _get_area_shapes(content)
            return _Summary(
                str(content.get("imagePath") or ""),
                {parse_class_name(shape["label"]) for shape in shapes},
                len(shapes) < len(content["shapes"]),
                bool(content.get("imageData")),
            )
    except DataError as error:
        return error


def detect_format(context: ImportContext) -> bool:
    return bool(context.label_files["labelme"])


def read_index(context: ImportContext) -> DatasetIndex:
    tree, builder = context.tree, ShapeIndexBuilder(context, "LabelMe")
    files = select_label_files(context, "labelme")
    paths = [tree.get_path(*file) for file in files]
    summaries = map_files(_summarize_file, paths, context.thread_count)
    siblings = {(d, get_stem(name)): name for d, name in tree.find_files(IMAGE_SUFFIXES)}
    get_extraction_directory = cache(make_temporary_directory)
    for file, summary in zip(files, summaries, strict=True):
        with builder.read_file(file) as path:
            if isinstance(summary, DataError):
                raise summary
            for label in sorted(summary.labels):
                builder.add_class(label)
            if summary.has_lines:
                builder.files_with_lines[path] = None
            annotation = _LabelMeAnnotation(path, builder.values)
            sibling = siblings.get((file[0], get_stem(file[1])))
            stored_path = _choose_image_path(summary.image_path, sibling, builder, file)
            if (
                summary.has_image_data
                and not sibling
                and not _is_unambiguous(stored_path, builder, file)
            ):
                image_file = _extract_image(path, file, get_extraction_directory())
                builder.add_pair(AnnotatedImage(image_file, annotation), file)
            else:
                builder.add_image(stored_path, file, annotation)
    return builder.build_index()


def _choose_image_path(
    stored_path: str, sibling: str | None, builder: ShapeIndexBuilder, file: File
) -> str:
    """Renaming or converting an image leaves its old name in the JSON, so a sibling comes first."""
    stored_name = (split_path(stored_path) or ("",))[-1]
    if not sibling:
        return stored_path
    is_current = get_stem(stored_name) == get_stem(sibling) and builder.find_images(
        stored_name, file
    )
    return stored_name if is_current else sibling


def _is_unambiguous(stored_path: str, builder: ShapeIndexBuilder, file: File) -> bool:
    """Return whether the image is in a directory of its own, as with `labelme --output`.

    A bare name that has no file beside the JSON could match an unrelated image elsewhere.
    """
    return len(split_path(stored_path)) > 1 and len(builder.find_images(stored_path, file)) == 1


def _extract_image(path: str, file: File, output_directory: Path) -> str:
    """Write the image that is embedded in the JSON at `path`, and return its path."""
    content = base64.b64decode(read_json(path)["imageData"])
    suffix = ".jpg" if content.startswith(b"\xff\xd8") else ".png"
    image_path = output_directory.joinpath(*file[0], get_stem(file[1]) + suffix)
    image_path.parent.mkdir(parents=True, exist_ok=True)
    image_path.write_bytes(content)
    return str(image_path)
