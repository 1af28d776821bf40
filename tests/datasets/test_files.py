"""Pairing, broken files and splits."""

import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from dataset_helpers import (
    export_dataset,
    format_problems,
    get_stems_by_split,
    make_frames,
    make_image,
    read_labels_by_stem,
    read_top_row_classes,
    save,
    stripes,
    write_mask_dataset,
)
from PIL import Image

from eadnet.datasets import HELD_OUT, DataOptions, archives, check_dataset, open_dataset, processes
from eadnet.errors import DataError

MASK = stripes(0, 1)
NOISE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def test_every_broken_or_unpaired_file_is_in_one_report(tmp_path):
    write_mask_dataset(tmp_path, *[MASK] * 8)
    (tmp_path / "masks/0.png").unlink()
    (tmp_path / "images/1.png").unlink()
    (tmp_path / "images/2.png").unlink()
    truncate_file(save(tmp_path / "images/2.jpg", NOISE))
    truncate_file(save(tmp_path / "images/3.png", NOISE))
    truncate_file(tmp_path / "masks/4.png")
    save(tmp_path / "images/5.png", "not an image")
    save(tmp_path / "masks/6.png", MASK[:20])
    check = check_dataset(tmp_path)
    assert "images/0.png" in format_problems(check.warnings)
    for name in ("masks/1.png", "images/2.jpg", "images/3.png", "masks/4.png", "images/5.png"):
        assert name in format_problems(check.errors)
    assert "6.png: the labels' size is 60x20, but the upright image's is 60x40" in format_problems(
        check.errors
    )
    assert len(check.errors) == 6


def test_exif_rotation_comes_before_the_size_check(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "images/0.jpg", np.rot90(NOISE).copy(), exif=exif)
    save(tmp_path / "masks/0.png", MASK)
    np.testing.assert_array_equal(read_labels_by_stem(open_dataset(tmp_path))["0"], MASK)
    save(tmp_path / "masks/0.png", np.rot90(MASK).copy())
    with pytest.raises(DataError, match=r"40x60, but .* 60x40.*EXIF"):
        open_dataset(tmp_path)


def test_only_an_empty_roboflow_mask_may_have_another_size(tmp_path):
    mask = export_dataset("roboflow", tmp_path) / "train/shot0.rf.1a_mask.png"
    save(mask, np.zeros((9, 9), np.uint8))
    check = check_dataset(tmp_path)
    assert check.get_valid_dataset().splits["train"][0].read_labels().shape == (40, 56)
    (blank,) = (warning for warning in check.warnings if "shot0.rf.1a" in str(warning))
    assert "all background" in blank.message and "another size" in blank.message
    save(mask, np.ones((9, 9), np.uint8))
    assert "size is 9x9" in format_problems(check_dataset(tmp_path).errors)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("a.jpg", "a_mask.png"),
        ("images/a.jpg", "images/a_mask.png"),
        ("images/a.jpg", "masks/a.jpg.png"),
        ("images/left_L.png", "masks/left_L.png"),
        ("images/face_mask.jpg", "masks/face_mask.png"),
        ("Images/IMG_1.JPG", "Ground Truth/img_1.PNG"),
        ("images/image_001.png", "masks/mask_001.png"),
        ("7_sat.jpg", "7_mask.png"),
        ("a.jpg", "a.png"),
        ("7.png", "7_painted.png"),
        ("images/7.png", "masks/7_final.png"),
        ("images/21_training.tif", "masks/21_manual1.gif"),
        ("image_2/a.png", "semantic/a.png"),
        ("images/écran 1.png", "masks/%C3%A9cran%201.png"),
        ("my segmentation/originals/a.jpg", "my segmentation/SegMasks/a.png"),
    ],
)
def test_names_that_pair(tmp_path, image, mask):
    save(tmp_path / image, NOISE)
    save(tmp_path / mask, MASK)
    (sample,) = open_dataset(tmp_path).samples(["all"])
    assert sample.image_path == tmp_path / image


def test_equal_names_in_other_directories_never_pair(tmp_path):
    write_mask_dataset(tmp_path / "monday", MASK, MASK).joinpath("masks/0.png").unlink()
    write_mask_dataset(tmp_path / "tuesday", MASK, MASK).joinpath("images/0.png").unlink()
    check = check_dataset(tmp_path)
    assert len(check.dataset.samples(["all"])) == 2
    assert "tuesday/masks/0.png" in format_problems(check.errors)


def test_two_mask_directories_need_a_choice(tmp_path):
    save(write_mask_dataset(tmp_path, MASK) / "labels/0.png", stripes(5, 6))
    with pytest.raises(DataError, match="--masks NAME"):
        open_dataset(tmp_path)
    assert read_top_row_classes(tmp_path, options=DataOptions(masks="labels")) == [
        "class_5",
        "class_6",
    ]


def test_directories_of_any_name_can_be_chosen(tmp_path):
    for name in ("links/0.png", "rechts/0.png"):
        save(tmp_path / name, NOISE)
    save(tmp_path / "masken/0.png", MASK)
    with pytest.raises(DataError, match="--masks"):
        open_dataset(tmp_path)
    with pytest.raises(DataError, match="--images NAME"):
        open_dataset(tmp_path, DataOptions(masks="masken"))
    dataset = open_dataset(tmp_path, DataOptions(images="rechts", masks=str(tmp_path / "masken")))
    assert dataset.splits["train"][0].image_path == tmp_path / "rechts/0.png"


def test_two_images_cannot_share_one_mask(tmp_path):
    save(write_mask_dataset(tmp_path, MASK) / "images/0.jpg", NOISE)
    with pytest.raises(DataError, match=r"0\.jpg or to .*0\.png"):
        open_dataset(tmp_path)


def test_two_layouts_need_a_choice(tmp_path):
    export_dataset(
        "splits below", export_dataset("coco counts", tmp_path / "coco").parent / "plain"
    )
    with pytest.raises(DataError, match="--layout masks or --layout coco"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, DataOptions(layout="masks")).layout == "Images and masks"


@pytest.mark.parametrize(("name", "message"), [("absent", "no such directory"), ("", "no images")])
def test_a_directory_without_data_is_refused(tmp_path, name, message):
    with pytest.raises(DataError, match=message):
        open_dataset(tmp_path / name)


def test_automatic_split_survives_a_move_and_keeps_copies_together(tmp_path):
    for index in range(60):
        name = f"one/train/f{index // 3}_jpg.rf.{'abc'[index % 3]}"
        save(tmp_path / f"{name}.jpg", make_image(index))
        save(tmp_path / f"{name}_mask.png", MASK)
    splits = get_stems_by_split(tmp_path / "one")
    train, val = ({stem.partition(".")[0] for stem in part} for part in splits.values())
    assert (len(train), len(val), len(splits["val"])) == (18, 2, 6)
    assert get_stems_by_split(shutil.move(tmp_path / "one", tmp_path / "two")) == splits


@pytest.mark.parametrize(("count", "sizes"), [(1, [1]), (2, [1, 1]), (3, [2, 1])])
def test_tiny_sets_keep_something_to_train_on(tmp_path, count, sizes):
    dataset = open_dataset(write_mask_dataset(tmp_path, *[MASK] * count), splits=["train", "val"])
    assert [len(part) for part in dataset.splits.values()] == sizes


def test_copies_of_a_frame_across_splits_are_reported(tmp_path):
    for name in ("train/f.rf.a", "valid/f.rf.b"):
        save(tmp_path / f"{name}.jpg", NOISE)
        save(tmp_path / f"{name}_mask.png", MASK)
    assert "copies of a training frame" in format_problems(check_dataset(tmp_path).warnings)


def test_voc_with_only_a_default_list_gets_a_validation_split(tmp_path):
    export_dataset("cvat", tmp_path, make_frames(5, ["default"]))
    save(tmp_path / "SegmentationObject/shot0.png", np.zeros((40, 56), np.uint8))
    check = check_dataset(tmp_path)
    assert [len(part) for part in check.get_valid_dataset().splits.values()] == [4, 1]
    assert len(check.warnings) == 1


def test_pascal_files_get_pascal_classes(tmp_path):
    save(tmp_path / "VOC2012/JPEGImages/2007_000032.jpg", NOISE)
    save(tmp_path / "VOC2012/SegmentationClass/2007_000032.png", stripes(0, 255, 15), [(1, 2, 3)])
    assert read_top_row_classes(tmp_path, "2007_000032") == ["background", None, "person"]


def test_statistics_hold_only_the_named_splits(tmp_path):
    write_mask_dataset(tmp_path / "train", stripes(0, 0, 1, 255), MASK[:10])
    write_mask_dataset(tmp_path / "valid", MASK)
    write_mask_dataset(tmp_path / "test", stripes(1))
    counted = open_dataset(tmp_path).statistics(["train"])
    assert (counted.class_pixels, counted.ignored_pixels) == ((1500, 900), 600)
    assert counted.sizes_hw == {(40, 60): 1, (10, 60): 1}
    assert list(open_dataset(tmp_path, splits=[HELD_OUT]).splits) == ["test"]
    with pytest.raises(DataError, match=r"no split 'dev'\. Splits: train, val, test"):
        open_dataset(tmp_path, splits=["dev"])


@pytest.mark.parametrize("layout", ["roboflow", "coco counts", "labelme", "ultralytics"])
def test_processes_give_what_one_thread_gives(tmp_path, monkeypatch, layout):
    export_dataset(layout, tmp_path, make_frames(12))
    expected = check_dataset(tmp_path, threads=1)
    monkeypatch.setattr(processes, "MIN_ITEM_COUNT_FOR_PROCESSES", 2)
    actual = check_dataset(tmp_path, threads=3)
    assert (actual.values, actual.dataset.counted) == (expected.values, expected.dataset.counted)
    sample = actual.dataset.splits["val"][0]
    restored = pickle.loads(pickle.dumps(sample))  # As a data loader's workers receive it.
    np.testing.assert_array_equal(restored.read_labels(), sample.read_labels())


def get_pairs(root):
    """Return the class in each image's mask, by the image's relative path."""
    dataset = open_dataset(root)
    return {
        sample.image_path.relative_to(root).as_posix(): dataset.classes[sample.class_ids[-1]]
        for sample in dataset.samples(["all"])
    }


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("left/site{}/0.png", "masks/site{}/0.png"),
        ("images/a/take{}/0.png", "labels/a/take{}/0.png"),
        ("run{}/image_2/0.png", "run{}/semantic/0.png"),
        ("images/{}0.jpg", "masks/{}0_v2_final.png"),
        ("images/{}.jpg", "masks/{}m.png"),
        ("images/photo_{}.jpg", "masks/paint_{}.png"),
        ("{}.jpg", "{}.png"),
        ("{}.png", "{}-annotated.png"),
    ],
)
def test_each_image_gets_its_own_mask(tmp_path, image, mask):
    for index in (1, 2, 3):
        save(tmp_path / image.format(index), make_image(index))
        save(tmp_path / mask.format(index), stripes(0, index))
    assert get_pairs(tmp_path) == {image.format(index): f"class_{index}" for index in (1, 2, 3)}


def test_kitti_previews_and_unlabeled_test_images_are_skipped(tmp_path):
    for name in (
        "training/image_2",
        "training/semantic_rgb",
        "training/instance",
        "testing/image_2",
    ):
        save(tmp_path / name / "000000_10.png", NOISE)
    save(tmp_path / "training/semantic/000000_10.png", MASK)
    assert get_pairs(tmp_path) == {"training/image_2/000000_10.png": "class_1"}


def test_every_file_is_used_or_skipped_with_a_reason(tmp_path):
    export_dataset("coco counts", tmp_path)
    save(tmp_path / "extra/new.jpg", NOISE)
    for name in ("notes.md", "more.zip", "run/request.json", "run/recipe.json"):
        save(tmp_path / name, "{}")
    check = check_dataset(tmp_path)
    usages = {usage.path.removeprefix(str(tmp_path)): usage for usage in check.directories}
    assert usages["/images"].image_count == usages["/annotations"].label_file_count == 3
    assert usages["/extra"].skipped == {"Images that have no labels are left out": ["new.jpg"]}
    assert sorted(usages[""].skipped.values()) == [["more.zip"], ["notes.md"]]
    assert list(usages["/run"].skipped) == ["A training run"]
    assert [warning.files for warning in check.warnings] == [
        (str(tmp_path / "more.zip"),),
        (str(tmp_path / "extra/new.jpg"),),
    ]


def test_zip_reads_as_its_directory_and_problems_name_the_archive(tmp_path):
    root = write_mask_dataset(tmp_path / "export", *[MASK] * 9)
    save(root / "images/étra.png", NOISE)
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path, "export")
    assert get_stems_by_split(archive) == get_stems_by_split(root)
    check = check_dataset(archive)
    assert str(check.dataset.root) == archive
    assert f"{archive}/export/images/étra.png" in format_problems(check.warnings)


@pytest.mark.parametrize("name", ["../outside.png", "a\\..\\..\\outside.png", "C:/outside.png"])
def test_zip_with_a_path_outside_it_is_refused(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr(name, "text")
    with pytest.raises(DataError, match="leads outside the archive"):
        open_dataset(tmp_path / "data.zip")


def test_zip_that_is_damaged_or_expands_too_far_is_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", bytes(1 << 20))
    monkeypatch.setattr(archives, "_UNCHECKED_BYTES", 1000)
    with pytest.raises(DataError, match="expands to 1,048,576 bytes"):
        open_dataset(tmp_path / "data.zip")
    truncate_file(tmp_path / "data.zip")
    with pytest.raises(DataError, match=r"data\.zip: cannot extract"):
        open_dataset(tmp_path / "data.zip")


def test_worker_process_failures_reach_the_caller(monkeypatch):
    monkeypatch.setattr(processes, "MIN_ITEM_COUNT_FOR_PROCESSES", 2)
    with pytest.raises(ValueError, match="invalid literal"):
        list(processes.map_files(int, ["1", "x"], 2))
    with pytest.raises(DataError, match="worker process was killed"):
        list(processes.map_files(os._exit, [1, 1], 2))
