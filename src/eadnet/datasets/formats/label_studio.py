"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image's size."""

import json
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eadnet.datasets.files import (
    File,
    find_split_in_name,
    get_suffix,
    read_json,
    read_xml,
)
from eadnet.datasets.formats import raster
from eadnet.datasets.formats.shapes import MultiImageEntry, ShapeIndexBuilder, select_label_files
from eadnet.datasets.image_index import split_stored_path
from eadnet.datasets.index import DatasetIndex, ImportContext, check_label_size
from eadnet.datasets.problems import group_problems, make_warning
from eadnet.datasets.values import BOX
from eadnet.media.formats import IMAGE_SUFFIXES

Region = dict[str, Any]
"""The `value` of a result, with its `original_width` and `original_height`."""

_AREA_KEYS = {"rle", "imageDataURL", "points", "radiusX", "height"}
_POINT_KEYS = {"x", "vertices"}
_SIZE_KEYS = ("original_height", "original_width")


class _LabelStudioAnnotation(MultiImageEntry):
    """Shapes are [value, region]. Later regions go on top."""

    FORMAT_NAME = "Label Studio"

    def draw_shapes(self, canvas: raster.Canvas, shapes: list[Any]) -> None:
        for value, region in shapes:
            stated_hw: Any = tuple(region.get(key) for key in _SIZE_KEYS)
            if all(stated_hw):
                check_label_size(self.file, stated_hw, canvas.size_hw)
            _draw_region(canvas, region, value)


def _draw_region(canvas: raster.Canvas, region: Region, value: int) -> None:
    scale = np.array(canvas.size_hw[::-1]) / 100
    degrees = region.get("rotation") or 0
    if "rle" in region:
        mask, top = _decode_brush(bytes(region["rle"]), canvas.size_hw)
        canvas.fill_mask(mask, 0, top, value)
    elif "imageDataURL" in region:
        mask = raster.decode_png_mask(region["imageDataURL"].partition(",")[2])
        if mask.shape != canvas.size_hw:
            raise ValueError("a bitmask does not have the image's size")
        canvas.fill_mask(mask, 0, 0, value)
    elif "points" in region:
        canvas.fill_polygon(np.array(region["points"], float).reshape(-1, 2) * scale, value)
    elif "radiusX" in region:
        center = scale * (region["x"], region["y"])
        radii = scale * (region["radiusX"], region["radiusY"])
        canvas.fill_polygon(raster.make_ellipse(center, radii, degrees), value)
    else:
        left, top = region["x"], region["y"]
        corners = raster.make_rectangle(left, top, left + region["width"], top + region["height"])
        canvas.fill_polygon(raster.rotate_points(corners * scale, degrees, corners[0] * scale), BOX)


class _BitReader:
    """Reads unsigned integers from bytes, highest bit first."""

    def __init__(self, content: bytes) -> None:
        self._content, self._position = content, 0

    def read_integer(self, bit_count: int) -> int:
        start, self._position = self._position // 8, self._position + bit_count
        if self._position > 8 * len(self._content):
            raise ValueError("a brush mask's rle is cut short")
        chunk = int.from_bytes(self._content[start : (self._position + 7) // 8])
        return chunk >> -self._position % 8 & (1 << bit_count) - 1


def _decode_brush(rle: bytes, size_hw: tuple[int, int]) -> tuple[NDArray[np.bool_], int]:
    """Return the painted rows of a brush mask, and the index of the first.

    A pixel counts if it is at least half as opaque as the most opaque one.
    The mask is an RGBA image. After a header, each block has a repeat flag, a length in one of
    four widths, and then one byte to repeat or that many literal bytes.
    """
    reader = _BitReader(rle)
    byte_count, word_size = reader.read_integer(32), reader.read_integer(5) + 1
    length_widths = [reader.read_integer(4) + 1 for _ in range(4)]
    if byte_count != 4 * size_hw[0] * size_hw[1] or word_size != 8:
        raise ValueError("a brush mask's rle is not an RGBA image of the image's size")
    alpha, start, painted = np.zeros(byte_count // 4, np.uint8), 0, []
    while start < byte_count:
        is_repeat = reader.read_integer(1)
        length = reader.read_integer(length_widths[reader.read_integer(2)]) + 1
        block_size = 1 if is_repeat else length
        if block := reader.read_integer(8 * block_size):
            samples = np.frombuffer(block.to_bytes(block_size), np.uint8)
            pixels = slice(start // 4, (start + length) // 4)
            alpha[pixels] = samples if is_repeat else samples[3 - start % 4 :: 4]
            painted += [pixels.start, pixels.stop]
        start += length
    top, bottom = (painted[0] // size_hw[1], painted[-1] // size_hw[1] + 1) if painted else (0, 1)
    rows = alpha.reshape(size_hw)[top:bottom]
    return rows > int(rows.max()) // 2, top


def detect_format(context: ImportContext) -> bool:
    return bool(context.label_files["label-studio"])


def read_index(context: ImportContext) -> DatasetIndex:
    builder = ShapeIndexBuilder(context, "Label Studio")
    for file in context.label_files["label-studio-config"]:
        with builder.read_file(file) as path:
            for label in read_xml(path).iter("Label"):
                builder.add_class(label.get("alias") or label.get("value"), is_listed=True)
    for file in select_label_files(context, "label-studio"):
        with builder.read_file(file) as path:
            content = read_json(path)
            _add_tasks(content if isinstance(content, list) else [content], builder, file, path)
    return builder.build_index()


def _add_tasks(tasks: list[Any], builder: ShapeIndexBuilder, file: File, path: str) -> None:
    """Add the annotated tasks. Predictions are used only if no task has an annotation."""
    versions = [_list_annotations(task) for task in tasks]
    if not any(versions):
        versions = [[p for p in t.get("predictions", ()) if isinstance(p, dict)] for t in tasks]
        message = (
            f"{path}: it has no annotations, so its predictions are read: model-labelled data."
        )
        builder.problems.append(make_warning(message))
    repeated_names = []
    for task, annotations in zip(tasks, versions, strict=True):
        if annotations:
            stored_path = _get_image_path(task)
            image_name = split_stored_path(stored_path)[-1]
            chosen = max(reversed(annotations), key=_get_annotation_priority)
            regions_json = _encode_regions(_merge_results(chosen["result"]), builder, path)
            annotation = _LabelStudioAnnotation(path, image_name, None, regions_json)
            builder.add_image(stored_path, file, annotation, find_split_in_name(file[1]))
            repeated_names += [image_name] * (len(annotations) > 1)
    message = "Images with several annotations, of which the ground truth or the latest is read"
    builder.problems += group_problems(make_warning(message), repeated_names)


def _list_annotations(task: Any) -> list[Any]:
    """Return the annotations of `task` that were not skipped, each with a `result` list."""
    if "result" in task:  # A file in a target storage holds one annotation, with its task inside.
        annotations = [task]
    elif "annotation_id" in task:  # JSON-MIN has a list of regions under each control's name.
        lists = (field for field in task.values() if isinstance(field, list))
        results = [{"value": item} for items in lists for item in items if isinstance(item, dict)]
        annotations = [{"result": results}]
    else:
        annotations = task.get("annotations") or task.get("completions") or []
    return [annotation for annotation in annotations if not annotation.get("was_cancelled")]


def _get_annotation_priority(annotation: Any) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), str(annotation.get("updated_at") or "")


def _get_image_path(task: Any) -> str:
    data = task["task"]["data"] if "result" in task else task.get("data", task)
    for text in (data.get("image"), *data.values()):
        parts = split_stored_path(text) if isinstance(text, str) else ()
        if parts and get_suffix(parts[-1]) in IMAGE_SUFFIXES:
            return str(text)
    raise ValueError(f"the task with id {task.get('id')} names no image file")


def _merge_results(results: Any) -> list[Region]:
    """A region's geometry and its label may be separate results that share an id."""
    regions: dict[object, Region] = defaultdict(dict)
    for index, result in enumerate(results):
        size = {key: result[key] for key in _SIZE_KEYS if key in result}
        value, key = result.get("value", {}), result.get("id") or index
        if any(
            name in regions[key] and regions[key][name] != value.get(name)
            for name in _AREA_KEYS & value.keys()
        ):
            key = index  # A script has reused the id for another region.
        regions[key] |= value | size
    return list(regions.values())


def _encode_regions(regions: list[Region], builder: ShapeIndexBuilder, path: str) -> str:
    encoded = []
    for region in regions:
        if _AREA_KEYS & region.keys():
            names = [name for key in region if key.endswith("labels") for name in region[key]]
            encoded.append([builder.add_class(names[0] if names else None), region])
        elif _POINT_KEYS & region.keys():
            builder.files_with_lines[path] = None
    return json.dumps(encoded, separators=(",", ":"))
