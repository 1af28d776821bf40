"""Writes polygons in the format of each labeling tool."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import cv2

from eadnet.files import atomic_write
from eadnet.labeling.polygons import Polygon, join_holes
from eadnet.model.colors import Color, find_background

DESCRIPTION = "Model-labelled by eadnet"


class LabeledImage(NamedTuple):
    path: PurePosixPath
    """The image file, relative to the format's image directory."""
    size_hw: tuple[int, int]
    polygons: list[Polygon]


class Classes(NamedTuple):
    names: Sequence[str]
    colors: Sequence[Color]

    def list_hex_colors(self) -> list[tuple[str, str]]:
        colors = ("#" + bytes(color).hex() for color in self.colors)
        return list(zip(self.names, colors, strict=True))


def write_labelme(directory: Path, images: Iterable[LabeledImage], classes: Classes) -> None:
    """Write one JSON file beside each image."""
    for image in images:
        shapes = [
            {
                "label": classes.names[polygon.class_index],
                "points": polygon.outline.tolist(),
                "group_id": None,
                "description": DESCRIPTION,
                "shape_type": "polygon",
                "flags": {},
            }
            for polygon in image.polygons
        ]
        content: dict[str, Any] = {
            "version": "5.0.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": image.path.name,
            "imageData": None,
            "imageHeight": image.size_hw[0],
            "imageWidth": image.size_hw[1],
        }
        _write_json(directory / image.path.with_suffix(".json"), content)


def write_coco(directory: Path, images: Iterable[LabeledImage], classes: Classes) -> None:
    """Write annotations.json. COCO has no drawing order, so each polygon excludes its holes."""
    background = find_background(classes.names)
    entries: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        height, width = image.size_hw
        entries.append(
            {"id": image_id, "file_name": str(image.path), "height": height, "width": width}
        )
        for polygon in image.polygons:
            if polygon.class_index != background:
                identity = {"id": len(annotations) + 1, "image_id": image_id}
                annotations.append(identity | _encode_coco_polygon(polygon))
    categories = [
        {"id": index + 1, "name": name, "supercategory": ""}
        for index, name in enumerate(classes.names)
        if index != background
    ]
    content = {"images": entries, "annotations": annotations, "categories": categories}
    header = {"info": {"description": DESCRIPTION}, "licenses": []}
    _write_json(directory / "annotations.json", header | content)


def _encode_coco_polygon(polygon: Polygon) -> dict[str, Any]:
    (left, top), (right, bottom) = polygon.outline.min(0).tolist(), polygon.outline.max(0).tolist()
    return {
        "category_id": polygon.class_index + 1,
        "segmentation": [join_holes(polygon).ravel().tolist()],
        "area": cv2.contourArea(polygon.outline) - sum(map(cv2.contourArea, polygon.holes)),
        "bbox": [left, top, right - left, bottom - top],
        "iscrowd": 0,
    }


def write_cvat(directory: Path, images: Iterable[LabeledImage], classes: Classes) -> None:
    """Write annotations.xml, in the format "CVAT for images 1.1"."""
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    task = SubElement(SubElement(root, "meta"), "task")
    SubElement(task, "name").text = DESCRIPTION
    SubElement(task, "mode").text = "annotation"
    labels = SubElement(task, "labels")
    for name, color in classes.list_hex_colors():
        label = SubElement(labels, "label")
        for tag, text in ("name", name), ("color", color), ("type", "any"), ("attributes", ""):
            SubElement(label, tag).text = text
    for image_id, image in enumerate(images):
        height, width = map(str, image.size_hw)
        identity = {"id": str(image_id), "name": str(image.path)}
        element = SubElement(root, "image", identity, width=width, height=height)
        for z_order, polygon in enumerate(image.polygons):
            attributes = {
                "label": classes.names[polygon.class_index],
                "source": "auto",
                "occluded": "0",
                "points": ";".join(f"{x},{y}" for x, y in polygon.outline.tolist()),
                "z_order": str(z_order),
            }
            SubElement(element, "polygon", attributes)
    _write_xml(directory / "annotations.xml", root)


def write_label_studio(directory: Path, images: Iterable[LabeledImage], classes: Classes) -> None:
    """Write tasks.json, with the polygons as predictions, and the project's label_config.xml."""
    tasks = []
    for image in images:
        results = [_encode_result(polygon, image.size_hw, classes) for polygon in image.polygons]
        tasks.append(
            {
                "data": {"image": f"/data/local-files/?d={quote(f'images/{image.path}')}"},
                "predictions": [{"model_version": DESCRIPTION, "result": results}],
            }
        )
    _write_json(directory / "tasks.json", tasks)
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true")
    labels = SubElement(view, "PolygonLabels", name="label", toName="image")
    for name, color in classes.list_hex_colors():
        SubElement(labels, "Label", value=name, background=color)
    _write_xml(directory / "label_config.xml", view)


def _encode_result(polygon: Polygon, size_hw: tuple[int, int], classes: Classes) -> dict[str, Any]:
    percentages = (100 * polygon.outline / size_hw[::-1]).round(4).tolist()
    return {
        "type": "polygonlabels",
        "from_name": "label",
        "to_name": "image",
        "original_height": size_hw[0],
        "original_width": size_hw[1],
        "image_rotation": 0,
        "value": {"points": percentages, "polygonlabels": [classes.names[polygon.class_index]]},
    }


def _write_json(path: Path, content: object) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(content) + "\n", "utf-8")


def _write_xml(path: Path, root: Element) -> None:
    indent(root)
    with atomic_write(path) as temporary_path:
        ElementTree(root).write(temporary_path, "utf-8")


class LabelFormat(NamedTuple):
    write: Callable[[Path, Iterable[LabeledImage], Classes], None]
    image_directory: str
    on_edges: bool
    """As in `trace_polygons`."""


FORMATS = {
    "labelme": LabelFormat(write_labelme, ".", on_edges=False),
    "coco": LabelFormat(write_coco, "images", on_edges=True),
    "cvat": LabelFormat(write_cvat, "images", on_edges=True),
    "label-studio": LabelFormat(write_label_studio, "images", on_edges=True),
}
