"""CamVid, Cityscapes, and a real Roboflow export."""

import shutil

import numpy as np
import pytest
from dataset_helpers import export_dataset, read_labels_by_stem, read_top_row_classes, save, stripes

from eadnet.datasets import HELD_OUT, IGNORE, check_dataset, open_dataset
from eadnet.datasets.formats.camvid import GROUPS
from eadnet.errors import DataError

CAMVID = ["sky", "building", "pole", "road", "sidewalk", "tree", "sign", "fence", "car"]
CAMVID += ["pedestrian", "bicyclist"]
COLORS = {name: color for group in GROUPS.values() for name, color in group.items()}
IMAGE = np.zeros((40, 60, 3), np.uint8)


@pytest.mark.parametrize("classes", [None, CAMVID, [*CAMVID, "Unlabelled"]])
def test_segnet_void_is_ignored(tmp_path, classes):
    save(tmp_path / "train/0001TP_1.png", IMAGE)
    save(tmp_path / "trainannot/0001TP_1.png", stripes(*range(12)))
    if classes:
        save(tmp_path / "classes.txt", "\n".join(classes))
    assert read_top_row_classes(tmp_path, "0001TP_1") == [*CAMVID, None]
    assert open_dataset(tmp_path).license == "CC BY-NC 4.0"


def test_other_data_in_the_segnet_form_has_no_camvid_credit(tmp_path):
    check = check_dataset(export_dataset("segnet", tmp_path))
    assert check.dataset.license == check.dataset.credit == ""
    assert any("classes are assumed" in str(problem) for problem in check.warnings)
    save(tmp_path / "classes.txt", "\n".join(reversed(CAMVID)))
    assert read_top_row_classes(tmp_path, "shot0") == ["bicyclist"]


@pytest.mark.parametrize(
    ("file", "header", "row"),
    [
        ("label_colors.txt", "", "{1} {2} {3}\t\t{0}\n"),
        ("class_dict.csv", "name,r,g,b\n", "{0},{1}, {2}, {3}\n"),
        ("notes.txt", "", ""),
    ],
)
def test_camvid_colors_group_into_eleven(tmp_path, file, header, row):
    mask = np.zeros((720, 960, 3), np.uint8)
    mask[:, : 30 * 32] = np.repeat([COLORS[name] for name in sorted(COLORS)], 30, axis=0)
    mask[700, :175] = 1, 2, 3
    save(tmp_path / "train/Seq05VD_f02610.png", mask)
    save(tmp_path / "train_labels/Seq05VD_f02610_L.png", mask)
    save(tmp_path / file, header + "".join(row.format(n, *COLORS[n]) for n in sorted(COLORS)))
    check = check_dataset(tmp_path)
    labels = read_labels_by_stem(check.get_valid_dataset())["Seq05VD_f02610"]
    assert list(check.dataset.classes) == CAMVID
    assert labels[0, ::30].tolist() == [
        *(9, 1, 10, 1, 1, 8, 9, 9, 2, 7, 3, 3, 6, 10, 8, 4, 9, 3, 4, 8, 4, 6, 0, 2, 6, 8, 5, 8),
        *(1, 5, IGNORE, 1),
    ]
    assert (labels[700, :175] == IGNORE).all()
    assert any("175 pixels have value #010203" in str(problem) for problem in check.warnings)


def test_a_camvid_color_can_leave_its_group(tmp_path):
    save(export_dataset("camvid colors", tmp_path) / "classes.txt", "lane = LaneMkgsDriv")
    dataset = open_dataset(tmp_path)
    assert dataset.classes[read_labels_by_stem(dataset)["shot0"][3, 3]] == "lane"


def test_cityscapes_ids_become_the_official_train_ids(tmp_path):
    official = pytest.importorskip("cityscapesscripts.helpers.labels")
    save(tmp_path / "leftImg8bit/val/ulm/ulm_0_19_leftImg8bit.png", IMAGE)
    for kind in ("labelIds", "instanceIds", "color"):
        save(tmp_path / f"gtFine/val/ulm/ulm_0_19_gtFine_{kind}.png", stripes(*range(34)))
    check = check_dataset(tmp_path)
    assert check.errors + check.warnings == ()
    expected = stripes(*(official.id2label[value].trainId for value in range(34)))
    np.testing.assert_array_equal(check.dataset.splits["val"][0].read_labels(), expected)
    scored = [official.trainId2label[index] for index in range(19)]
    assert check.dataset.classes == tuple(label.name for label in scored)
    assert check.dataset.colours == tuple(label.color for label in scored)
    assert "non-commercial" in check.dataset.license


def test_cityscapes_needs_both_archives_but_no_test_masks(tmp_path):
    shutil.rmtree(export_dataset("cityscapes", tmp_path) / "gtFine_trainvaltest/gtFine/test")
    assert (open_dataset(tmp_path).splits["test"][0].read_labels() == IGNORE).all()
    assert list(open_dataset(tmp_path, splits=[HELD_OUT]).splits) == ["val"]
    for archive in tmp_path.iterdir():
        with pytest.raises(DataError, match="both leftImg8bit and gtFine"):
            open_dataset(archive)


def write_cityscapes_layout(root, mask, tag="labelIds"):
    for split in ("train", "test"):
        save(root / f"imgsFine/leftImg8bit/{split}/0_leftImg8bit.png", IMAGE)
        save(root / f"gtFine/{split}/0_gtFine_{tag}.png", mask)
    return root


@pytest.mark.parametrize(
    ("file", "row"), [("label_colors.txt", "{0} 0 0 part_{0}\n"), ("classes.txt", "part_{0}\n")]
)
def test_own_classes_in_cityscapes_layout_have_no_license(tmp_path, file, row):
    write_cityscapes_layout(tmp_path, stripes(*range(10)))
    save(tmp_path / file, "".join(map(row.format, range(10))))
    dataset = open_dataset(tmp_path)
    assert read_top_row_classes(tmp_path, "0_leftImg8bit") == [
        f"part_{index}" for index in range(10)
    ]
    assert dataset.license == dataset.credit == ""
    assert list(dataset.splits) == ["train", "test"]


def test_cityscapes_train_ids_are_read(tmp_path):
    write_cityscapes_layout(tmp_path, stripes(0, 255, 13), "labelTrainIds")
    assert read_top_row_classes(tmp_path, "0_leftImg8bit") == ["road", None, "car"]
    assert len(open_dataset(tmp_path).classes) == 19


@pytest.mark.parametrize(
    ("image", "mask", "values", "expected"),
    [
        ("train/0001TP_1", "trainannot/0001TP_1", [(128, 64, 128), (64, 0, 128)], ["road", "car"]),
        ("images/0001TP_1", "masks/0001TP_1_L", [3, 255, 8], ["road", None, "car"]),
        (
            "JPEGImages/2007_000001",
            "SegmentationClass/2007_000001",
            [(0, 0, 0), (224, 224, 192), (0, 128, 0), (0, 64, 128)],
            ["background", None, "bicycle", "tvmonitor"],
        ),
    ],
)
def test_standard_classes_match_by_color_and_by_id(tmp_path, image, mask, values, expected):
    stem = save(tmp_path / f"{image}.png", IMAGE).stem
    save(tmp_path / f"{mask}.png", stripes(*values))
    assert read_top_row_classes(tmp_path, stem) == expected


def test_labelme_voc_export_reads_the_png_directory(tmp_path):
    save(tmp_path / "JPEGImages/0.jpg", IMAGE)
    save(tmp_path / "SegmentationClassPNG/0.png", stripes(0, 1))
    save(tmp_path / "SegmentationClass/0.npy", "array")
    save(tmp_path / "class_names.txt", "_background_\nweed")
    assert read_top_row_classes(tmp_path) == ["_background_", "weed"]


def test_the_real_camvid_is_clean(shared_data):
    check = check_dataset(shared_data / "camvid")
    assert check.errors + check.warnings == ()
    assert [len(part) for part in check.dataset.splits.values()] == [367, 101, 233]
    assert list(check.dataset.classes) == CAMVID


def test_the_real_export_reports_its_problems(shared_data):
    check = check_dataset(shared_data / "indoor")
    assert len(check.get_valid_dataset().classes) == 12
    copies, neighbors, blank, missing = check.warnings
    assert "copies" in copies.message and "one video" in neighbors.message
    assert "all background" in blank.message and len(blank.files) == 6
    assert "val and test" in missing.message and "'table'" in missing.message
