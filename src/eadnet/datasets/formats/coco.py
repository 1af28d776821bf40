"""COCO JSON: polygons and both run-length forms, in any number of files."""

import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from eadnet.datasets.files import File, find_split_in_name, read_json
from eadnet.datasets.formats import raster
from eadnet.datasets.formats.shapes import MultiImageEntry, ShapeIndexBuilder, select_label_files
from eadnet.datasets.index import DatasetIndex, ImportContext, check_label_size
from eadnet.datasets.problems import make_error, make_warning
from eadnet.datasets.values import BOX
from eadnet.errors import DataError

_OTHER_TASK_PREFIXES = ("captions_", "image_info_")


class _CocoAnnotation(MultiImageEntry):
    """Shapes are [value, segmentation, box, degrees]. COCO has no order: smaller ones go on top."""

    FORMAT_NAME = "COCO"

    def draw_shapes(self, canvas: raster.Canvas, shapes: list[Any]) -> None:
        masks = []
        for value, segmentation, box, degrees in shapes:
            if (run_lengths := self._decode(segmentation, canvas.size_hw)) is not None:
                masks.append((run_lengths, value))
            elif box:
                canvas.fill_polygon(_get_box_corners(box, degrees), BOX)
        for run_lengths, value in sorted(masks, key=lambda mask: -mask[0][1::2].sum()):
            canvas.fill_runs(run_lengths, value)

    def _decode(self, segmentation: Any, size_hw: tuple[int, int]) -> raster.RunLengths | None:
        """Return the runs of `segmentation`, or None if it has no outline."""
        if isinstance(segmentation, dict):
            check_label_size(self.file, tuple(segmentation["size"]), size_hw)
            counts = segmentation["counts"]
            if isinstance(counts, str):
                counts = raster.decompress_run_lengths(counts.encode())
            return raster.check_run_lengths(counts, size_hw[0] * size_hw[1])
        if segmentation and not isinstance(segmentation[0], list):
            segmentation = [segmentation]
        polygons = [np.reshape(polygon, (-1, 2)) for polygon in segmentation or ()]
        has_outline = any(len(points) > 2 for points in polygons)
        return raster.rasterize_polygons(polygons, size_hw) if has_outline else None


def _get_box_corners(box: Any, degrees: float) -> raster.Points:
    left, top, width, height = map(float, box)
    corners = raster.make_rectangle(left, top, left + width, top + height)
    return raster.rotate_points(corners, degrees, corners.mean(axis=0))


def detect_format(context: ImportContext) -> bool:
    return any(not name.startswith(_OTHER_TASK_PREFIXES) for _, name in context.label_files["coco"])


def read_index(context: ImportContext) -> DatasetIndex:
    reader = _CocoReader(ShapeIndexBuilder(context, "COCO"))
    for file in select_label_files(context, "coco"):
        if not file[1].startswith(_OTHER_TASK_PREFIXES):
            with reader.builder.read_file(file) as path:
                reader.add_file(file, path)
    index = reader.builder.build_index()
    shape_names = {**index.shape_names, **reader.category_ids}
    return replace(index, license=", ".join(reader.licenses), shape_names=shape_names)


class _CocoReader:
    """Categories are matched across files by name, since their ids may differ."""

    def __init__(self, builder: ShapeIndexBuilder) -> None:
        self.builder = builder
        self.category_ids: dict[int, str] = {}
        self.licenses: dict[str, None] = {}

    def add_file(self, file: File, path: str) -> None:
        content = read_json(path)
        if "annotations" not in content:
            message = f"{path}: it has no annotations, and is left out."
            self.builder.problems.append(make_warning(message))
            return
        shapes = self._group_shapes(content, path)
        licenses = (entry.get("name") for entry in content.get("licenses") or ())
        self.licenses |= dict.fromkeys(map(str, filter(None, licenses)))
        if len({str(image["id"]) for image in content["images"]}) < len(content["images"]):
            raise ValueError("two images have the same id")
        split = find_split_in_name(file[1])
        for image in content["images"]:
            shapes_json = json.dumps(shapes.pop(str(image["id"]), []), separators=(",", ":"))
            size_hw = int(image.get("height") or 0), int(image.get("width") or 0)
            name = image["file_name"]
            annotation = _CocoAnnotation(path, name, size_hw if all(size_hw) else None, shapes_json)
            self.builder.add_image(name, file, annotation, split)
        for image_id in shapes:
            message = f"{path}: no image has the annotated id {image_id}."
            self.builder.problems.append(make_error(message))

    def _group_shapes(self, content: Any, path: str) -> dict[str, list[Any]]:
        """Return the shapes by image id."""
        annotations = content["annotations"]
        if any("segments_info" in annotation for annotation in annotations):
            raise DataError(f"{path}: panoptic COCO is not read. Choose with --masks instances.")
        used_ids = {str(annotation["category_id"]) for annotation in annotations}
        values = self._add_categories(content["categories"], used_ids)
        if unlisted_ids := used_ids - values.keys():
            raise ValueError(f"an annotation has category {min(unlisted_ids)}, which is not listed")
        shapes = defaultdict(list)
        for annotation in annotations:
            value = values[str(annotation["category_id"])]
            geometry = annotation.get("segmentation"), annotation.get("bbox")
            shapes[str(annotation["image_id"])].append([value, *geometry, _get_angle(annotation)])
        return shapes

    def _add_categories(self, categories: Any, used_ids: set[str]) -> dict[str, int]:
        """Return the value for each category id, without Roboflow's unused parent category."""
        values: dict[str, int] = {}
        for category in sorted(categories, key=lambda category: int(category["id"])):
            category_id = str(category["id"])
            if category_id in used_ids or not _is_parent(category, categories):
                value = self.builder.add_class(category["name"], is_listed=True)
                self.category_ids.setdefault(value, category_id)
                if values.setdefault(category_id, value) != value:
                    raise ValueError(f"two categories have the id {category_id}")
        return values


def _get_angle(annotation: Any) -> float:
    """CVAT stores a box's clockwise angle in `attributes`, and other tools beside `bbox`."""
    attributes = annotation.get("attributes")
    angle = attributes.get("rotation") if isinstance(attributes, dict) else None
    angle = angle or annotation.get("rotation")
    return angle if isinstance(angle, int | float) else 0


def _is_parent(category: Any, categories: Any) -> bool:
    parents = (other.get("supercategory") for other in categories if other is not category)
    is_root = category.get("supercategory") in (None, "", "none")
    return is_root and bool(category["name"]) and category["name"] in parents
