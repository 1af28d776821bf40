"""COCO, LabelMe and Ultralytics."""

import base64
import json
import shutil

import numpy as np
import pytest
from dataset_helpers import (
    export_dataset,
    format_problems,
    get_corners,
    read_labels_by_stem,
    read_top_row_classes,
    save,
    stripes,
    write_labelme_file,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from eadnet.datasets import IGNORE, DataOptions, check_dataset, open_dataset
from eadnet.datasets.formats import raster
from eadnet.errors import DataError

IMAGE = np.zeros((40, 60, 3), np.uint8)
WIDE, NARROW = get_corners((0, 10, 0, 50, 40)), get_corners((0, 20, 0, 30, 40))


def write_coco(root, *annotations, file="set.json", names=("cat", "dog")):
    save(root / "0.png", IMAGE)
    content = {
        "images": [{"id": 1, "file_name": "C:\\photos\\0.png", "height": 40, "width": 60}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names, 1)],
        "annotations": [{"image_id": 1, "category_id": 1} | fields for fields in annotations],
    }
    save(root / file, "\ufeff" + json.dumps(content))
    return root


def write_yolo(root, lines, yaml_text="names: [cat, dog]"):
    save(root / "images/0.png", IMAGE)
    save(root / "labels/0.txt", lines)
    save(root / "data.yaml", f"train: images\nval: images\n{yaml_text}")
    return root


def format_polygon(index, numbers):
    return " ".join(map(str, [index, *np.divide(numbers, (60, 40) * 4)])) + "\n"


def test_polygons_of_one_class_give_two_classes(tmp_path):
    write_coco(tmp_path / "a", {"segmentation": [WIDE]}, names=["cat"])
    write_yolo(tmp_path / "b", format_polygon(0, WIDE), "names: [cat]")
    write_labelme_file(tmp_path / "c/0.json", [("cat", "rectangle", [[50, 39], [10, 0]])])
    for name in "abc":
        assert open_dataset(tmp_path / name).classes == ("background", "cat")
        assert read_top_row_classes(tmp_path / name) == ["background", "cat", "background"]


def test_smaller_shapes_win_in_coco_and_yolo(tmp_path):
    write_coco(
        tmp_path / "a", {"segmentation": [NARROW], "category_id": 2}, {"segmentation": [WIDE]}
    )
    write_yolo(tmp_path / "b", format_polygon(1, NARROW) + format_polygon(0, WIDE))
    for name in "ab":
        assert read_top_row_classes(tmp_path / name) == [
            "background",
            "cat",
            "dog",
            "cat",
            "background",
        ]


def test_boxes_alone_are_not_masks(tmp_path):
    write_coco(tmp_path / "a", {"segmentation": [], "bbox": [1, 1, 9, 9]})
    write_yolo(tmp_path / "b", "0 0.5 0.5 0.2 0.2")
    for name in "ab":
        with pytest.raises(DataError, match="bounding boxes, which are not masks"):
            open_dataset(tmp_path / name)


def test_a_box_among_outlines_is_ignored_and_reported(tmp_path):
    write_coco(tmp_path / "a", {"segmentation": [NARROW]}, {"bbox": [0, 0, 6, 40]})
    write_yolo(tmp_path / "b", format_polygon(0, NARROW) + "1 0.05 0.5 0.1 1")
    for name in "ab":
        assert read_top_row_classes(tmp_path / name) == [None, "background", "cat", "background"]
        assert any("boxes" in str(problem) for problem in check_dataset(tmp_path / name).warnings)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"segmentation": {"size": [40, 60], "counts": [5, 5]}}, "do not add up"),
        ({"segmentation": {"size": [40, 60], "counts": "ooooo1ooo1"}}, "not valid COCO"),
        ({"segmentation": {"size": [40, 60], "counts": "52o"}}, "cut short"),
        ({"segmentation": {"size": [4, 6], "counts": [20, 4]}}, "size is 6x4"),
        ({"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "far outside"),
        ({"segmentation": [[0, 0, 5, 0, 5]]}, "not valid COCO"),
        ({"segmentation": [WIDE], "category_id": 9}, "category 9"),
        ({"segmentation": [WIDE], "image_id": 9}, "annotated id 9"),
    ],
)
def test_faulty_coco_is_named(tmp_path, fields, message):
    with pytest.raises(DataError, match=f"set.json.*{message}"):
        open_dataset(write_coco(tmp_path, fields))


def test_coco_categories_are_matched_across_files_by_name(tmp_path):
    write_coco(tmp_path / "train", {"segmentation": [WIDE]}, names=("cat", "dog"))
    write_coco(tmp_path / "valid", {"segmentation": [WIDE]}, names=("dog", "cat"))
    dataset = open_dataset(tmp_path)
    assert [dataset.classes[s.read_labels()[0, 20]] for s in dataset.samples(["all"])] == [
        "cat",
        "dog",
    ]


def test_two_coco_files_for_one_image_need_a_choice(tmp_path):
    write_coco(tmp_path, {"segmentation": [WIDE]}, file="instances.json")
    write_coco(tmp_path, {"segmentation": [WIDE], "category_id": 2}, file="stuff.json")
    with pytest.raises(DataError, match="--masks"):
        open_dataset(tmp_path)
    assert read_top_row_classes(tmp_path, options=DataOptions(masks="stuff"))[1] == "dog"


@pytest.mark.parametrize("layout", ["coco polygons", "labelme"])
def test_a_missing_image_and_a_cut_json_file_are_both_reported(tmp_path, layout):
    export_dataset(layout, tmp_path)
    next(tmp_path.glob("train/shot0.[jp][pn]g")).unlink()
    file = next(tmp_path.glob("val/*.json"))
    file.write_text(file.read_text()[:-20])
    errors = "\n".join(map(str, check_dataset(tmp_path).errors))
    assert "shot0" in errors and "is missing" in errors and f"{file}: not valid JSON" in errors


def test_labelme_draws_every_shape_with_an_area_in_order(tmp_path):
    shapes = [
        ("hidden", "rectangle", [[2, 2], [4, 4]]),
        ("floor", "rectangle", [[0, 0], [29, 39]]),
        ("ball", "circle", [[15, 20], [18, 24]]),
        ("__ignore__", "polygon", [[30, 0], [39, 0], [39, 9], [30, 9]]),
        ("Floor", "oriented_rectangle", [[50, 0], [55, 5], [50, 10], [45, 5]]),
        ("blob", "mask", [[40, 30], [41, 31]], np.eye(2, dtype=bool)),
        ("_background_", "rectangle", [[0, 38], [5, 39]]),
        ("wire", "linestrip", [[0, 0], [59, 39]]),
    ]
    write_labelme_file(tmp_path / "0.json", shapes)
    write_labelme_file(tmp_path / "1.json", shapes[2:3])
    check = check_dataset(tmp_path)
    assert check.get_valid_dataset().classes == ("background", "ball", "blob", "floor", "hidden")
    first, second = (read_labels_by_stem(check.dataset)[stem] for stem in "01")
    expected = {(3, 3): 3, (20, 19): 1, (16, 19): 3, (5, 35): IGNORE, (5, 50): 3, (0, 45): 0}
    expected |= {(31, 41): 2, (30, 41): 0, (39, 0): 0}
    assert {pixel: first[pixel] for pixel in expected} == expected
    assert second[20, 15] == 1
    assert any("points or lines" in str(problem) for problem in check.warnings)


def test_labelme_files_may_be_renamed_with_their_images(tmp_path):
    write_labelme_file(tmp_path / "old.json", [("cat", "rectangle", [[0, 0], [9, 9]])])
    for file in list(tmp_path.iterdir()):
        file.rename(file.with_stem("0"))
    assert read_top_row_classes(tmp_path) == ["cat", "background"]


@pytest.mark.parametrize("names", [("road", "chair"), ("floor", "road", "chair", "furniture")])
def test_a_list_orders_the_classes_that_rules_make(names, tmp_path):
    shapes = [(name, "rectangle", [[0, 0], [9, 9]]) for name in (*names, "wall", "cat", "bin")]
    write_labelme_file(tmp_path / "0.json", shapes)
    rules = "floor = road\nfurniture = Chair\npet = cat\nignore = bin, background"
    save(tmp_path / "classes.txt", f"wall\nfloor\nfurniture\n{rules}")
    assert open_dataset(tmp_path).classes == ("wall", "floor", "furniture", "pet")


def test_a_label_that_the_list_lacks_is_named(tmp_path):
    write_labelme_file(tmp_path / "0.json", [("cta", "rectangle", [[0, 0], [9, 9]])])
    save(tmp_path / "labels.txt", "cat")
    with pytest.raises(DataError, match="does not list 'cta'"):
        open_dataset(tmp_path)
    save(tmp_path / "classes.txt", "cat = cta")
    assert read_top_row_classes(tmp_path) == ["cat", "background"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (format_polygon(2, WIDE), "no class 2"),
        ("0 10 0 50 0 50 40", "from 0 to 1"),
        ("0 0.1 0.1 0.5 0.1 0.5", "5 numbers"),
        ("cat 0.1 0.1 0.5 0.1 0.5 0.5", "cat"),
    ],
)
def test_faulty_yolo_lines_are_named(tmp_path, line, message):
    with pytest.raises(DataError, match=f"0.txt, line 2: .*{message}"):
        open_dataset(write_yolo(tmp_path, format_polygon(0, WIDE) + line))


def test_download_is_never_run(tmp_path):
    script = f"open({str(tmp_path / 'ran')!r}, 'w')"
    yaml_text = f"names: [cat]\ntest: absent\ndownload: |\n  {script}\n"
    yaml_text += f'x: !!python/object/apply:exec ["{script}"]'
    check = check_dataset(write_yolo(tmp_path, format_polygon(0, WIDE), yaml_text))
    assert any("absent is missing" in str(problem) for problem in check.warnings)
    assert not (tmp_path / "ran").exists()


def write_two_sites(root, yaml_text):
    for site, class_number in (("a", 0), ("b", 1)):
        for split in ("train", "val"):
            save(root / f"{site}/images/{split}/0.png", IMAGE)
            save(root / f"{site}/labels/{split}/0.txt", format_polygon(class_number, WIDE))
    return save(root / "a/data.yaml", f"{yaml_text}\nnames: [a, b]").parent


@pytest.mark.parametrize(
    ("yaml_text", "expected"),
    [
        ("train: images/train\nval: ../b/images/val", ["a", "b"]),
        ("path: {}/b\ntrain: images/train\nval: images/val", ["b", "b"]),
        ("path: ../b\ntrain: images/train\nval: images/val", ["b", "b"]),
        ("train: images/train\nval: list.txt", ["a", "a", "b"]),
        ("train: [images/train/0.png]\nval: [{}/b/images/train/0.png]", ["a", "b"]),
        ("train: ../images/train\nval: ../images/val", ["a", "a"]),
    ],
)
def test_yaml_paths_are_read_literally_first(tmp_path, yaml_text, expected):
    root = write_two_sites(tmp_path, yaml_text.format(tmp_path))
    save(root / "list.txt", f"./images/val/0.png\n{tmp_path}/b/images/val/0.png")
    dataset = open_dataset(root)
    assert [dataset.classes[s.class_ids[-1]] for s in dataset.samples(["all"])] == expected


def test_missing_yaml_paths_are_never_replaced_in_silence(tmp_path):
    root = write_two_sites(tmp_path, "train: images/train\nval: ../c/images/val")
    with pytest.raises(DataError, match=r"val path \.\./c/images/val is missing"):
        open_dataset(root)
    write_two_sites(tmp_path, f"path: {tmp_path}/c\ntrain: images/train\nval: images/val")
    assert "/c does not exist" in format_problems(check_dataset(root).warnings)
    write_two_sites(tmp_path, "train: list.txt")
    save(root / "list.txt", f"images/val/0.png\n{tmp_path}/c/images/val/0.png")
    with pytest.raises(DataError, match="one of them does not exist"):
        open_dataset(root)


def test_yolo_lists_of_images_and_files_without_labels(tmp_path):
    write_yolo(tmp_path, format_polygon(0, WIDE))
    save(tmp_path / "images/1.png", IMAGE)
    save(tmp_path / "train.txt", "data/images/0.png\r\n./images/1.png\r\n")
    file = save(tmp_path / "other.yaml", "train: train.txt\nnames: {0: cat}")
    with pytest.raises(DataError, match="Give one as DATA"):
        open_dataset(tmp_path)
    assert read_top_row_classes(file, "1") == ["background"]


def test_a_test_split_without_labels_is_not_taken_for_background(tmp_path):
    shutil.rmtree(export_dataset("ultralytics", tmp_path / "a") / "labels/test")
    file = export_dataset("coco counts", tmp_path / "b") / "annotations/instances_test.json"
    file.write_text(file.read_text().replace('"annotations"', '"withheld"'))
    for name in "ab":
        check = check_dataset(tmp_path / name)
        assert list(check.get_valid_dataset().splits) == ["train", "val"]
        assert "left out" in str(check.warnings[0])


def test_yolo_labels_with_only_a_class_list(tmp_path):
    write_yolo(tmp_path, format_polygon(1, WIDE)).joinpath("data.yaml").unlink()
    save(tmp_path / "classes.txt", "cat\ndog\n")
    assert read_top_row_classes(tmp_path) == ["background", "dog", "background"]


def test_label_mapping_merges_and_ignores(tmp_path):
    write_yolo(tmp_path, "", "names: [cat, dog]\nlabel_mapping: {0: ignore_label, 7: 0, 8: 0}")
    save(tmp_path / "masks/0.png", stripes(7, 0, 8, 1))
    assert read_top_row_classes(tmp_path) == ["cat", None, "cat", "dog"]


def test_ultralytics_masks_may_be_tiff(tmp_path):
    write_yolo(tmp_path, "", "names: [cat, dog]\nmasks_dir: ann")
    save(tmp_path / "ann/0.tif", stripes(1, 0))
    assert read_top_row_classes(tmp_path) == ["dog", "cat"]


def test_percent_encoded_names_find_their_images(tmp_path):
    file = write_coco(tmp_path / "a", {"segmentation": [WIDE]}) / "set.json"
    url = "/data/local-files/?d=field%5C%C3%A9cran%200.png"
    save(file, file.read_text("utf-8").replace("C:\\\\photos\\\\0.png", url))
    write_yolo(tmp_path / "b", format_polygon(0, WIDE))
    (tmp_path / "b/labels/0.txt").rename(tmp_path / "b/labels/%C3%A9cran%200.txt")
    for directory in ("a", "b/images"):
        (tmp_path / directory / "0.png").rename(tmp_path / directory / "écran 0.png")
        assert read_top_row_classes(tmp_path / directory[0], "écran 0") == [
            "background",
            "cat",
            "background",
        ]


def test_every_coco_file_is_read_and_repeated_names_find_their_directory(tmp_path):
    for index in range(30):
        write_coco(tmp_path, {"segmentation": [WIDE]}, file=f"{index}.json", names=[f"c{index}"])
        file = tmp_path / f"{index}.json"
        save(file, file.read_text("utf-8").replace("photos", f"v{index}"))
        save(tmp_path / f"images/v{index}/0.png", IMAGE)
        save(tmp_path / f"-settings{index}.json", "{}")
    dataset = open_dataset(tmp_path)
    actual = {
        s.image_path.parent.name: dataset.classes[s.class_ids[1]] for s in dataset.samples(["all"])
    }
    assert actual == {f"v{index}": f"c{index}" for index in range(30)}


def test_rotated_coco_box_is_ignored_where_it_lies(tmp_path):
    box = {"bbox": [30, 16, 30, 8], "attributes": {"rotation": 90.0}}
    labels = read_labels_by_stem(
        open_dataset(write_coco(tmp_path, {"segmentation": [NARROW]}, box))
    )["0"]
    expected = np.zeros((40, 60), bool)
    expected[5:35, 41:49] = True
    np.testing.assert_array_equal(labels == IGNORE, expected)


@given(st.integers(0, 2**32), st.floats(0, 1), st.integers(1, 300))
def test_compressed_run_lengths_decode_as_pycocotools_encodes_them(seed, density, run_length):
    tools = pytest.importorskip("pycocotools.mask")
    mask = (np.random.default_rng(seed).random((7, 9)) < density).repeat(run_length, axis=0)
    counts = tools.encode(np.asfortranarray(mask))["counts"]
    canvas = raster.Canvas(mask.shape)
    canvas.fill_runs(raster.decompress_run_lengths(counts), 1)
    np.testing.assert_array_equal(canvas.get_values(), mask)


@pytest.mark.parametrize(("point_count", "limit"), [(100_001, "100,000"), (60_000, "2,000,000")])
def test_polygons_beyond_the_limits_are_refused(tmp_path, point_count, limit):
    points = [[59 * (index % 2), index % 40] for index in range(point_count)]
    write_coco(tmp_path / "a", {"segmentation": [np.ravel(points).tolist()]})
    write_labelme_file(tmp_path / "b/0.json", [("cat", "polygon", points)])
    for name in "ab":
        with pytest.raises(DataError, match=f"the limit is {limit}"):
            open_dataset(tmp_path / name)


def test_null_class_names_are_refused(tmp_path):
    write_coco(tmp_path / "a", {"segmentation": [WIDE]}, names=[None])
    write_labelme_file(tmp_path / "b/0.json", [(None, "rectangle", [[0, 0], [9, 9]])])
    write_yolo(tmp_path / "c", format_polygon(0, WIDE), "names: [null]")
    for name in "abc":
        with pytest.raises(DataError, match="has no name"):
            open_dataset(tmp_path / name)
    assert (
        read_top_row_classes(
            write_yolo(tmp_path / "c", format_polygon(0, WIDE), "names: ['null']")
        )[1]
        == "null"
    )


def test_labelme_embedded_image_is_used_and_not_another_of_its_name(tmp_path):
    for directory in "ab":
        write_labelme_file(
            tmp_path / directory / "image.json", [("cat", "rectangle", [[0, 0], [9, 9]])]
        )
    embedded = save(tmp_path / "a/image.png", IMAGE + 7).read_bytes()
    (tmp_path / "a/image.png").unlink()
    content = json.loads((tmp_path / "a/image.json").read_text())
    content |= {"imagePath": "image.png", "imageData": base64.b64encode(embedded).decode()}
    save(tmp_path / "a/image.json", json.dumps(content))
    actual = {sample.image_path.read_bytes() for sample in open_dataset(tmp_path).samples(["all"])}
    assert actual == {embedded, (tmp_path / "b/image.png").read_bytes()}


def test_polygon_with_many_points_covers_what_pillow_draws():
    angles = np.linspace(0, 2 * np.pi, 3000, endpoint=False)
    radii = 400 + 90 * np.sin(7 * angles)
    points = np.column_stack([np.cos(angles), np.sin(angles)]) * radii[:, None] + (500, 450)
    actual, expected = Image.new("I", (1000, 900)), Image.new("I", (1000, 900))
    raster.draw_outlined_polygon(actual, points, 3)
    ImageDraw.Draw(expected).polygon(points.ravel().tolist(), 3, 3)
    assert np.count_nonzero(np.asarray(actual) != np.asarray(expected)) < 200  # of 500,000


def test_empty_coco_file_is_an_error_and_not_a_missing_split(tmp_path):
    save(export_dataset("coco polygons", tmp_path) / "val/_annotations.coco.json", "")
    with pytest.raises(DataError, match=r"_annotations\.coco\.json: not valid JSON"):
        open_dataset(tmp_path)


def test_sizes_as_text_and_decomposed_names_are_read(tmp_path):
    write_labelme_file(tmp_path / "0.json", [("e\u0301pi", "rectangle", [[0, 0], [9, 9]])])
    content = json.loads((tmp_path / "0.json").read_text()) | {"imageHeight": "40"}
    save(tmp_path / "0.json", json.dumps(content))
    assert read_top_row_classes(tmp_path) == ["\xe9pi", "background"]


def write_named_shapes(root, common_name, rare_name):
    for index, name in enumerate([*[common_name] * 5, rare_name]):
        write_labelme_file(root / f"{index}.json", [(name, "rectangle", [[0, 0], [9, 9]])])


def find_misspelling_warnings(root):
    return [problem for problem in check_dataset(root).warnings if "misspell" in problem.message]


@pytest.mark.parametrize("name", ["raod", "Roads", "rod"])
def test_a_misspelled_class_is_reported_with_its_file_and_a_rule_that_merges_it(name, tmp_path):
    write_named_shapes(tmp_path, "road", name)
    (warning,) = find_misspelling_warnings(tmp_path)
    assert warning.files == (str(tmp_path / "5.json"),)
    save(tmp_path / "classes.txt", warning.message.split("`")[1])
    assert open_dataset(tmp_path).classes == ("background", "road")
    assert not find_misspelling_warnings(tmp_path)


@pytest.mark.parametrize("names", [("car", "cat"), ("lane 1", "lane 2"), ("road", "sidewalk")])
def test_a_distinct_rare_class_is_not_reported_as_misspelled(names, tmp_path):
    write_named_shapes(tmp_path, *names)
    assert not find_misspelling_warnings(tmp_path)
