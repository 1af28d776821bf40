"""The native exports of CVAT, Label Studio and Supervisely."""

import base64
import json

import numpy as np
import pytest
from dataset_helpers import (
    encode_brush,
    encode_png,
    export_dataset,
    format_problems,
    read_labels_by_stem,
    read_top_row_classes,
    save,
    stripes,
)

from eadnet.datasets import check_dataset, open_dataset
from eadnet.errors import DataError

IMAGE = np.zeros((40, 60, 3), np.uint8)
SIZE = {"original_height": 40, "original_width": 60}
LEFT_HALF = {"points": [[0, 0], [50, 0], [50, 100], [0, 100]]}


def assert_classes_at(root, expected, stem="0"):
    """`expected` has a class name, or None for ignored, by (x, y)."""
    dataset = open_dataset(root)
    names, labels = dict(enumerate(dataset.classes)), read_labels_by_stem(dataset)[stem]
    assert {(x, y): names.get(labels[y, x]) for x, y in expected} == expected


def write_cvat(root, shapes):
    save(root / "images/0.png", IMAGE)
    image = f'<image name="0.png" width="60" height="40">{shapes}</image>'
    return save(root / "annotations.xml", f"<annotations>{image}</annotations>").parent


def write_label_studio(root, *tasks):
    for index, task in enumerate(tasks):
        save(root / f"{index}.png", IMAGE)
        task.setdefault("data", {"photo": f"s3://bucket/{index}.png?signature=1"})
    return save(root / "project.json", json.dumps(tasks)).parent


def make_annotation(*values, **fields):
    return {"result": [SIZE | {"value": value} for value in values], **fields}


def test_cvat_draws_each_shape_type(tmp_path):
    shapes = """
        <mask label="crop" rle="1, 4, 1" left="50" top="30" width="3" height="2"/>
        <ellipse label="leaf" cx="10" cy="20" rx="15" ry="3" rotation="90"/>
        <box label="leaf" xtl="0" ytl="18" xbr="30" ybr="22"/>
        <polyline label="wire" points="0,0;9,9"/><tag label="sunny"/>"""
    expected = {(50, 30): "background", (51, 30): "crop", (51, 31): "crop", (52, 31): "background"}
    expected |= {(10, 7): "leaf", (10, 20): "leaf", (20, 20): None, (20, 7): "background"}
    assert_classes_at(write_cvat(tmp_path, shapes), expected)
    check = check_dataset(tmp_path)
    assert check.dataset.classes == ("background", "crop", "leaf")
    assert "points or lines" in format_problems(check.warnings)


def test_cvat_video_tracks_label_their_frames(tmp_path):
    shapes = ""
    for frame in range(3):
        save(tmp_path / f"images/frame_{frame:06}.PNG", IMAGE)
        points = f"0,0;{10 + frame},0;{10 + frame},40;0,40"
        shapes += f'<polygon frame="{frame}" outside="{frame // 2}" points="{points}"/>'
    save(tmp_path / "a.xml", f'<annotations><track label="car">{shapes}</track></annotations>')
    labels = read_labels_by_stem(open_dataset(tmp_path))
    assert {stem: labels[stem][0].sum() for stem in labels} == {
        "frame_000000": 10,
        "frame_000001": 11,
    }


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ('<mask label="a" rle="1, 4" left="0" top="0" width="3" height="2"/>', "do not add up"),
        ('<blob label="a"/>', "'blob' is unknown"),
        ('<polygon points="0,0;9,0;9,9"/>', "has no name"),
        ("<polygon", "not valid XML"),
    ],
)
def test_invalid_cvat_is_named(tmp_path, shapes, message):
    with pytest.raises(DataError, match=f"annotations.xml.*{message}"):
        open_dataset(write_cvat(tmp_path, shapes))


def test_label_studio_draws_each_region_type(tmp_path):
    ellipse = {"x": 75, "y": 50, "radiusX": 10, "radiusY": 10, "ellipselabels": ["ball"]}
    box = {"x": 100, "y": 0, "width": 10, "height": 10, "rotation": 90, "rectanglelabels": ["ball"]}
    png = encode_png(np.dstack([stripes(0), stripes(255, 0, 0, 0, 0, 0)]))
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    annotation = make_annotation(ellipse, box, {"imageDataURL": url, "bitmasklabels": ["edge"]})
    annotation["result"][:0] = [
        {"id": "a", "value": LEFT_HALF},
        {"id": "a", "value": LEFT_HALF | {"labels": ["soil"]}},
        {"id": "b", "value": {"choices": ["sunny"]}},
    ]
    expected = {(9, 9): "edge", (29, 9): "soil", (30, 9): "background", (58, 5): None}
    expected |= {(50, 20): "ball", (45, 25): "background"}
    assert_classes_at(write_label_studio(tmp_path, {"annotations": [annotation]}), expected)


def test_label_studio_reads_the_latest_annotation_and_skips_unannotated_tasks(tmp_path):
    old, new = (make_annotation(LEFT_HALF | {"polygonlabels": [name]}) for name in ("old", "new"))
    cancelled = make_annotation(was_cancelled=True)
    write_label_studio(tmp_path, {"annotations": [old, new, cancelled]}, {"predictions": [old]})
    assert read_top_row_classes(tmp_path) == ["new", "background"]
    warnings = format_problems(check_dataset(tmp_path).warnings)
    assert "several annotations" in warnings and "1.png" in warnings


def test_label_studio_predictions_alone_are_read_as_model_labeled(tmp_path):
    prediction = make_annotation(LEFT_HALF | {"polygonlabels": ["weed"]})
    assert (
        read_top_row_classes(write_label_studio(tmp_path, {"predictions": [prediction]}))[0]
        == "weed"
    )
    assert "model-labelled" in format_problems(check_dataset(tmp_path).warnings)


def test_label_studio_json_min_is_read(tmp_path):
    region = SIZE | {"rle": encode_brush(stripes(0, 1) > 0), "brushlabels": ["weed"]}
    save(tmp_path / "0.png", IMAGE)
    save(tmp_path / "a.json", json.dumps([{"image": "0.png", "annotation_id": 1, "tag": [region]}]))
    assert read_top_row_classes(tmp_path) == ["background", "weed"]


def test_truncated_label_studio_brush_is_named(tmp_path):
    region = {"rle": encode_brush(stripes(0, 1) > 0)[:-9], "brushlabels": ["weed"]}
    with pytest.raises(DataError, match=r"project\.json \(0\.png\).*cut short"):
        open_dataset(write_label_studio(tmp_path, {"annotations": [make_annotation(region)]}))


def test_supervisely_polygon_holes_show_the_shape_below(tmp_path):
    def make_square(low, high):
        return [[low, low], [high, low], [high, high], [low, high]]

    objects = [
        {"classTitle": "soil", "points": {"exterior": make_square(-5, 19)}},
        {
            "classTitle": "ring",
            "points": {"exterior": make_square(5, 35), "interior": [make_square(10, 30)]},
        },
        {
            "classTitle": "soil",
            "geometryType": "rectangle",
            "points": {"exterior": [[50, 0], [55, 5]]},
        },
    ]
    save(tmp_path / "ds/img/0.png", IMAGE)
    content = {"size": {"height": 40, "width": 60}, "objects": objects}
    save(tmp_path / "ds/ann/0.json", json.dumps(content))
    expected = {(0, 0): "soil", (7, 7): "ring", (15, 15): "soil", (25, 25): "background"}
    assert_classes_at(tmp_path, expected | {(35, 35): "ring", (55, 5): None})


def test_supervisely_mask_export_reads_the_machine_masks(tmp_path):
    export_dataset("supervisely", tmp_path)
    save(tmp_path / "obj_class_to_machine_color.json", '{"weed": [1, 1, 1], "crop": [2, 2, 2]}')
    for path in list(tmp_path.glob("*/img/*.jpg")):
        mask = np.dstack([stripes(0, 1, 2)[:, :56]] * 3)
        save(path.parents[1] / f"masks_machine/{path.stem}.png", mask)
        save(path.parents[1] / f"masks_human/{path.stem}.png", IMAGE)
    assert read_top_row_classes(tmp_path, "shot0") == ["background", "weed", "crop"]
    assert not check_dataset(tmp_path).warnings
