"""CVAT's own XML formats, "CVAT for images" and "CVAT for video"."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from eadnet.datasets.files import find_split_in_name, read_xml
from eadnet.datasets.formats import raster
from eadnet.datasets.formats.shapes import MultiImageEntry, ShapeIndexBuilder, select_label_files
from eadnet.datasets.index import DatasetIndex, ImportContext
from eadnet.datasets.values import BOX

_TYPES_WITHOUT_AREA = ("points", "polyline", "skeleton", "cuboid", "tag")


class _CvatAnnotation(MultiImageEntry):
    """Shapes are [value, element name, attributes], from the bottom layer to the top."""

    FORMAT_NAME = "CVAT"

    def draw_shapes(self, canvas: raster.Canvas, shapes: list[Any]) -> None:
        for value, shape_type, attributes in shapes:
            _draw_shape(canvas, shape_type, attributes, value)


def _draw_shape(canvas: raster.Canvas, shape_type: str, attributes: Any, value: int) -> None:
    def get_numbers(*keys: str) -> list[float]:
        return [float(attributes[key]) for key in keys]

    degrees = float(attributes.get("rotation", 0))
    if shape_type == "polygon":
        canvas.fill_polygon(attributes["points"].replace(";", ",").split(","), value)
    elif shape_type == "ellipse":
        points = raster.make_ellipse(get_numbers("cx", "cy"), get_numbers("rx", "ry"), degrees)
        canvas.fill_polygon(points, value)
    elif shape_type == "box":
        corners = raster.make_rectangle(*get_numbers("xtl", "ytl", "xbr", "ybr"))
        canvas.fill_polygon(raster.rotate_points(corners, degrees, corners.mean(axis=0)), BOX)
    elif shape_type == "mask":
        left, top, width, height = map(int, get_numbers("left", "top", "width", "height"))
        if width > 2 * canvas.size_hw[1] or height > 2 * canvas.size_hw[0]:
            raise ValueError(f"a mask of {width}x{height} is far larger than the image")
        run_lengths = raster.check_run_lengths(attributes["rle"].split(","), width * height)
        canvas.fill_mask(raster.expand_runs(run_lengths).reshape(height, width), left, top, value)
    else:
        raise ValueError(f"the shape type {shape_type!r} is unknown")


class _Frame(NamedTuple):
    name: str
    subset: str
    size_hw: tuple[int, int] | None
    shapes: list[tuple[str | None, Element]]
    """Each shape with its label."""


def detect_format(context: ImportContext) -> bool:
    return bool(context.label_files["cvat"])


def read_index(context: ImportContext) -> DatasetIndex:
    builder = ShapeIndexBuilder(context, "CVAT")
    for file in select_label_files(context, "cvat"):
        with builder.read_file(file) as path:
            root = read_xml(path)
            for label in root.iterfind("meta/*/labels/label"):
                if label.findtext("type") not in _TYPES_WITHOUT_AREA:
                    builder.add_class(label.findtext("name"), is_listed=True)
            task_subset = root.findtext("meta/*/subset") or ""
            for frame in (*_list_images(root), *_list_video_frames(root)):
                subset = frame.subset or task_subset
                shapes_json = _encode_shapes(frame, builder, path)
                annotation = _CvatAnnotation(path, frame.name, frame.size_hw, shapes_json)
                split = find_split_in_name(subset) or find_split_in_name(file[1])
                stored_path = f"{frame.subset}/{frame.name}".lstrip("/")
                builder.add_image(stored_path, file, annotation, split)
    return builder.build_index()


def _list_images(root: Element) -> Iterator[_Frame]:
    for image in root.iterfind("image"):
        size_hw = int(image.get("height", 0)), int(image.get("width", 0))
        shapes = [(shape.get("label"), shape) for shape in image if shape.tag != "tag"]
        stated_hw = size_hw if all(size_hw) else None
        yield _Frame(image.attrib["name"], image.get("subset", ""), stated_hw, shapes)


def _list_video_frames(root: Element) -> Iterator[_Frame]:
    """Yield the frames on which any track has a shape. CVAT exports interpolated shapes too."""
    shapes_by_frame = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track.iterfind("*[@frame]"):
            if shape.get("outside") != "1":
                key = track.get("subset", ""), int(shape.attrib["frame"])
                shapes_by_frame[key].append((track.get("label"), shape))
    for (subset, number), shapes in sorted(shapes_by_frame.items()):
        yield _Frame(f"frame_{number:06}", subset, None, shapes)


def _encode_shapes(frame: _Frame, builder: ShapeIndexBuilder, path: str) -> str:
    shapes = []
    for label, shape in sorted(frame.shapes, key=lambda pair: int(pair[1].get("z_order", 0))):
        if shape.tag in _TYPES_WITHOUT_AREA:
            builder.files_with_lines[path] = None
        else:
            shapes.append([builder.add_class(label), shape.tag, shape.attrib])
    return json.dumps(shapes, separators=(",", ":"))
