"""Split lists, the automatic validation split, and leakage between splits."""

import json
import shutil

import numpy as np
import pytest
from dataset_helpers import (
    export_dataset,
    format_problems,
    get_stems_by_split,
    make_frames,
    make_image,
    save,
    stripes,
    write_mask_dataset,
)

from eadnet.datasets import DataOptions, check_dataset, open_dataset
from eadnet.datasets.duplicates import find_similar, make_thumbnail
from eadnet.errors import DataError

MASK = stripes(0, 1)
LISTED = {"train": {"0", "1", "2"}, "val": {"3"}, "test": {"4", "5"}}


def write_pair(root, name, image, suffix=".png"):
    save(root / f"images/{name}{suffix}", np.ascontiguousarray(image))
    save(root / f"masks/{name}.png", np.resize(MASK, image.shape[:2]))


def write_pairs(root, names, first_seed=0):
    for seed, name in enumerate(names, first_seed):
        write_pair(root, name, make_image(seed))
    return root


def get_split_by_name(root):
    splits = open_dataset(root).splits
    return {
        sample.image_path.relative_to(root / "images").with_suffix("").as_posix(): split
        for split, samples in splits.items()
        for sample in samples
    }


def make_video(seed, frame_count=12):
    """Return the frames of a camera that pans over a scene."""
    scene = make_image(seed, (40, 200))
    return [scene[:, 3 * index : 3 * index + 60] for index in range(frame_count)]


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("{}_list.txt", "images/{0}.png masks/{0}.png"),
        ("lists/site_{}.txt", "C:\\data\\images\\{0}.png"),
        ("{}ids.lst", "{0}"),
        ("{}.csv", '"{0}.jpg","{0}.png"'),
        ("splits/{}.txt", "masks/{0}.png"),
    ],
)
def test_split_lists_are_used_under_any_name(tmp_path, file, line):
    write_pairs(tmp_path, range(6))
    for split, stems in LISTED.items():
        save(tmp_path / file.format(split), "\n".join(map(line.format, stems)))
    assert get_stems_by_split(tmp_path) == LISTED


def test_split_tables_are_used(tmp_path):
    rows = [f"{stem}.png,{split}" for split, stems in LISTED.items() for stem in stems]
    save(write_pairs(tmp_path / "a", range(6)) / "metadata.csv", "\n".join(["file,split", *rows]))
    content = json.dumps({split: list(stems) for split, stems in LISTED.items()})
    save(write_pairs(tmp_path / "b", range(6)) / "splits.json", content)
    assert get_stems_by_split(tmp_path / "a") == get_stems_by_split(tmp_path / "b") == LISTED


@pytest.mark.parametrize("suffix", ["_img", "_left"])
def test_split_lists_may_omit_the_image_suffix(tmp_path, suffix):
    for split, stems in LISTED.items():
        save(tmp_path / f"{split}.txt", "\n".join(stems))
        for stem in stems:
            save(tmp_path / f"imgs/{stem}{suffix}.png", make_image(int(stem)))
            save(tmp_path / f"gts/{stem}_gt.png", MASK)
    expected = {split: {stem + suffix for stem in stems} for split, stems in LISTED.items()}
    assert get_stems_by_split(tmp_path) == expected


@pytest.mark.parametrize("layout", ["coco counts", "labelme", "splits below"])
def test_split_lists_divide_a_training_directory_in_any_format(tmp_path, layout):
    export_dataset(layout, tmp_path, make_frames(4, ["train"]))
    save(tmp_path / "val.txt", "shot0\nshot3")
    assert get_stems_by_split(tmp_path) == {"train": {"shot1", "shot2"}, "val": {"shot0", "shot3"}}


def test_split_list_that_matches_nothing_is_an_error(tmp_path):
    save(write_pairs(tmp_path, range(6)) / "train_log.txt", "epoch 1: loss 0.5")
    assert not check_dataset(tmp_path).errors
    save(tmp_path / "test.txt", "a\nb")
    with pytest.raises(DataError, match=r"test\.txt: 2 of its 2 entries match no labeled image"):
        open_dataset(tmp_path)


def test_lists_of_several_folds_are_refused(tmp_path):
    write_pairs(tmp_path, range(2))
    for fold in (0, 1):
        save(tmp_path / f"fold{fold}/train.txt", f"{fold}")
        save(tmp_path / f"fold{fold}/val.txt", f"{1 - fold}")
    with pytest.raises(DataError, match="different folds"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("pattern", ["{}_day/{}", "{}_{}"])
def test_split_words_in_longer_names_are_used(tmp_path, pattern):
    expected = {pattern.format(split, stem): split for split in LISTED for stem in LISTED[split]}
    assert get_split_by_name(write_pairs(tmp_path, expected)) == expected


def test_adding_and_moving_files_keeps_the_split(tmp_path):
    before = get_split_by_name(write_pairs(tmp_path, [f"monday/{index}" for index in range(40)]))
    write_pairs(tmp_path, [f"tuesday/{index}" for index in range(20)], 100)
    write_pairs(tmp_path, ["monday/40", "new", "wednesday/new"], 200)
    assert before.items() <= get_split_by_name(tmp_path).items()
    shutil.move(tmp_path / "images/monday", tmp_path / "images/week1")
    shutil.move(tmp_path / "masks/monday", tmp_path / "masks/week1")
    after = get_split_by_name(tmp_path)
    assert all(after[name.replace("monday", "week1")] == split for name, split in before.items())


def test_removing_files_moves_no_training_image_into_val(tmp_path):
    write_mask_dataset(tmp_path, *[MASK] * 60)
    first, second, *others = sorted(get_stems_by_split(tmp_path)["val"])
    for stem in (first, second):
        for directory in ("images", "masks"):
            (tmp_path / directory / f"{stem}.png").unlink()
    (tmp_path / "images").rename(tmp_path / "img")
    assert get_stems_by_split(tmp_path)["val"] == set(others)
    assert 3 <= len(others) <= 14


def test_one_name_in_many_directories_is_split_by_directory(tmp_path):
    splits = get_split_by_name(write_pairs(tmp_path, [f"v{index}/0" for index in range(60)]))
    assert 4 <= list(splits.values()).count("val") <= 16


def test_copies_join_their_original_and_do_not_move_it(tmp_path):
    before = get_split_by_name(write_pairs(tmp_path, range(20)))
    for index in range(20):
        image = make_image(index)
        write_pair(tmp_path, f"more/{100 + index}", np.rot90(image)[::-1] // 2 + 9, ".jpg")
        write_pair(tmp_path, f"aug/{index}", image[10:, 25:])
        write_pair(tmp_path, f"{index}_crop2", image[:25, :30])
    after = get_split_by_name(tmp_path)
    for index in range(20):
        names = f"{index}", f"more/{100 + index}", f"aug/{index}", f"{index}_crop2"
        assert {after[name] for name in names} == {before[f"{index}"]}


@pytest.mark.parametrize("pattern", ["clip{0}_{1}", "clip{0}/frame_{1}", "{2}"])
def test_frames_of_one_video_share_a_split(tmp_path, pattern):
    names = [[pattern.format(v, f, 12 * v + f) for f in range(12)] for v in range(6)]
    for seed, video_names in enumerate(names):
        for name, frame in zip(video_names, make_video(seed), strict=True):
            write_pair(tmp_path, name, frame)
    splits = get_split_by_name(tmp_path)
    assert {tuple({splits[name] for name in video}) for video in names} == {("train",), ("val",)}


def test_a_single_video_holds_out_its_end(tmp_path):
    for index, frame in enumerate(make_video(0, 20)):
        write_pair(tmp_path, index, frame)
    assert get_stems_by_split(tmp_path)["val"] == {"17", "18", "19"}
    assert "one scene" in format_problems(check_dataset(tmp_path).warnings)


def test_split_version_1_is_that_of_release_0_4(tmp_path):
    for index, frame in enumerate(make_video(0, 20)):
        write_pair(tmp_path, index, frame)
    splits = get_stems_by_split(tmp_path, options=DataOptions(split_version=1))
    assert splits["val"] == {"6", "8", "0", "18"}


def test_copies_and_video_neighbors_across_given_splits_are_reported(tmp_path):
    for index, frame in enumerate(make_video(0)):
        write_pair(tmp_path, f"{'train' if index % 3 else 'val'}/clip_{index}", frame)
    write_pair(tmp_path, "train/photo", make_image(1))
    write_pair(tmp_path, "test/other", make_image(1, (80, 120))[:, ::-1], ".jpg")
    write_pair(tmp_path, "test/unrelated", make_image(2))
    copies, neighbors = check_dataset(tmp_path).warnings
    assert copies.files == (str(tmp_path / "images/test/other.jpg"),)
    assert "one video" in neighbors.message and len(neighbors.files) == 4


def test_find_similar_matches_copies_of_any_dtype():
    references = np.stack([make_thumbnail(make_image(seed)) for seed in range(3)])
    images = make_image(1)[::-1] * np.uint16(9), make_image(5), np.zeros((9, 9, 1), np.float32)
    thumbnails = np.stack([make_thumbnail(image) for image in images])
    assert find_similar(thumbnails, references).tolist() == [True, False, False]


def test_split_table_without_splits_is_an_error(tmp_path):
    save(write_pairs(tmp_path, range(2)) / "splits.csv", "image,fold\n0.png,1\n1.png,2")
    with pytest.raises(DataError, match=r"splits\.csv: it assigns no image"):
        open_dataset(tmp_path)


def test_one_stray_image_does_not_stand_in_for_a_whole_val_split(tmp_path):
    for seed, clip in enumerate("abc"):
        for index, frame in enumerate(make_video(seed)):
            write_pair(tmp_path, f"{clip}_{index}", frame)
    write_pair(tmp_path, "x1", make_image(9))  # Its name alone selects it for val.
    assert len(get_stems_by_split(tmp_path)["val"]) >= 12


def test_no_val_split_is_made_when_all_images_are_requested(tmp_path):
    write_pairs(tmp_path, "abcdefgh")
    check = check_dataset(tmp_path, splits=["all"])
    assert [sample.image_path.stem for sample in check.dataset.samples(["all"])] == list("abcdefgh")
    assert not check.warnings
