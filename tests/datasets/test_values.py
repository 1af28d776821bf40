"""What the values in masks mean."""

import numpy as np
import pytest
import tifffile
from dataset_helpers import (
    read_labels_by_stem,
    read_top_row_classes,
    save,
    stripes,
    write_mask_dataset,
)
from imagecodecs import png_encode
from PIL import Image, ImageFilter

from eadnet.datasets import IGNORE, check_dataset, open_dataset
from eadnet.errors import DataError

RED, GREEN, BLACK, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 0), (255, 255, 255)


@pytest.mark.parametrize(
    ("values", "classes", "expected"),
    [
        ((0, 255), None, ["background", "foreground"]),
        ((0, 255), "wall\ncrack", ["wall", "crack"]),
        ((0, 255), "0,wall\n1,crack", ["wall", "crack"]),
        ((0, 255), "crack", ["background", "crack"]),
        ((0, 1), "crack", ["background", "crack"]),
        ((BLACK, WHITE), None, ["background", "foreground"]),
        ((0, 255), "crack,255,255,255\nwall,0,0,0", ["wall", "crack"]),
        ((0, 1, 255), None, ["class_0", "class_1", None]),
        ((0, 1, 255), "a\nb", ["a", "b", None]),
        ((0, 1, 255), "a\nb\nc", ["a", "b", None]),
        ((0, 10, 20), None, ["class_0", "class_10", "class_20"]),
        ((0, 10, 20, 255), "a\nb\nc", ["a", "b", "c", None]),
        ((1, 2, 3), None, ["class_1", "class_2", "class_3"]),
        ((1, 2, 3), "a\nb\nc", ["a", "b", "c"]),
        ((0, 1), "__ignore__\na\nb", ["a", "b"]),
        ((1, 2), "a\nb\nc", ["b", "c"]),
        ((0, 128, 255), None, ["class_0", "class_128", "class_255"]),
        ((0, 127, 255), "a\nb\nc", ["a", "b", "c"]),
        (((0, 0, 0), (1, 1, 1), (2, 2, 2)), "a\nb\nc", ["a", "b", "c"]),
        ((BLACK, RED), None, ["class_000000", "class_ff0000"]),
        ((RED, GREEN, WHITE), "a = #00ff00\nb = #ff0000\nc = #ffffff", ["b", "a", "c"]),
        ((0, 1, 2, 3), "a\nb\nc\nignore = 0", [None, "a", "b", "c"]),
        ((0, 1, 2), "ignore = 0", [None, "class_1", "class_2"]),
        ((0, 1, 255), "a = 0\nb = 1\nc = 255", ["a", "b", "c"]),
        ((0, 4, 5, 9), "a=0\nb=4-5\nignore=9", ["a", "b", None]),
    ],
)
def test_values_become_classes(tmp_path, values, classes, expected):
    assert (
        read_top_row_classes(write_mask_dataset(tmp_path, stripes(*values), classes=classes))
        == expected
    )


def test_sparse_ids_leave_no_empty_class_and_show_in_the_table(tmp_path):
    check = check_dataset(write_mask_dataset(tmp_path, stripes(0, 10), stripes(10, 20)))
    assert len(check.dataset.classes) == 3
    table = [(row.value, row.class_id, row.percent) for row in check.values]
    assert table == [("0", 0, 25), ("10", 1, 50), ("20", 2, 25)]


@pytest.mark.parametrize(
    ("train", "test", "classes", "expected"),
    [
        ((0, 1), (0, 255), None, ["class_0", None]),
        ((0, 1), (0, 255), "0,a\n1,b", ["a", None]),
        ((1, 2, 3), (1, 2), "a\nb\nc", ["a", "b"]),
    ],
)
def test_one_split_is_read_by_the_values_of_the_whole_set(tmp_path, train, test, classes, expected):
    write_mask_dataset(tmp_path / "train", stripes(*train))
    write_mask_dataset(tmp_path / "test", stripes(*test))
    if classes:
        save(tmp_path / "classes.txt", classes)
    assert read_top_row_classes(tmp_path, splits=["test"]) == expected


def test_a_palette_mask_gives_its_indices(tmp_path):
    write_mask_dataset(tmp_path, stripes(0, 1, 2), palette=[WHITE, RED, RED], classes="a\nb\nc")
    assert read_top_row_classes(tmp_path) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (stripes(0, 300, 1000, dtype=np.uint16), ["class_0", "class_300", "class_1000"]),
        (stripes(0, 1, 255, dtype=np.uint16), ["class_0", "class_1", None]),
        (stripes(0, 1, dtype=bool), ["background", "foreground"]),
        (stripes((0, 255), (3, 255)), ["class_0", "class_3"]),
        (stripes((0, 0, 0, 0), (255, 0, 0, 255)), ["class_000000", "class_ff0000"]),
    ],
)
def test_masks_of_other_depths_are_never_scaled(tmp_path, mask, expected):
    assert read_top_row_classes(write_mask_dataset(tmp_path, mask)) == expected


def test_a_value_of_no_class_is_named_with_its_file_and_count(tmp_path):
    mask = stripes(0, 1, 2)
    mask.flat[:412] = 7
    write_mask_dataset(tmp_path, stripes(0, 1, 2), mask, classes="a\nb\nc")
    with pytest.raises(DataError, match=r"masks.1\.png: 412 pixels have value 7"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("values", [(0, 1, 7), (0, 1, 2, 3)])
def test_names_are_not_stretched_to_fit_odd_values(tmp_path, values):
    with pytest.raises(DataError, match=f"have value {values[-1]}, which no class has"):
        open_dataset(write_mask_dataset(tmp_path, stripes(*values), classes="a\nb\nc"))


@pytest.mark.parametrize("classes", [None, "a\nb"])
@pytest.mark.parametrize("top", [1, 255])
def test_stray_pixels_are_ignored_and_reported(tmp_path, classes, top):
    mask = stripes(0, top)
    mask[5, :3] = 9
    check = check_dataset(write_mask_dataset(tmp_path, mask, stripes(0, top), classes=classes))
    assert len(check.get_valid_dataset().classes) == 2
    assert read_labels_by_stem(check.dataset)["0"][5, :4].tolist() == [IGNORE] * 3 + [0]
    assert any("0.png: 3 pixels have value 9" in str(problem) for problem in check.warnings)


def test_a_tiny_object_in_many_masks_is_no_stray(tmp_path):
    mask = stripes(0, 1)
    mask[5, :3] = 9
    assert len(open_dataset(write_mask_dataset(tmp_path, *[mask] * 5)).classes) == 3
    with pytest.raises(DataError, match="3 pixels have value 9"):
        open_dataset(write_mask_dataset(tmp_path, classes="a\nb"))


@pytest.mark.parametrize("classes", [None, "a\nb"])
@pytest.mark.parametrize("values", [(0, 255), (0, 10), (BLACK, RED)])
@pytest.mark.parametrize("radius", [0.6, 3])
def test_blurred_masks_stop_the_check(tmp_path, classes, values, radius):
    blurred = Image.fromarray(stripes(*values)).filter(ImageFilter.GaussianBlur(radius))
    write_mask_dataset(tmp_path, stripes(*values), np.asarray(blurred), classes=classes)
    errors = "\n".join(map(str, check_dataset(tmp_path).errors))
    assert "1.png" in errors and "pixels have value" in errors and "blurred" in errors


@pytest.mark.parametrize("name", ["0.jpg", "0.png"])
def test_jpeg_masks_stop_the_check(tmp_path, name):
    write_mask_dataset(tmp_path, stripes(0, 255)).joinpath("masks/0.png").unlink()
    save(tmp_path / "masks" / name, stripes(0, 255), format="JPEG")
    with pytest.raises(DataError, match=rf"{name}: a JPEG .* \d+ pixels have value \d+"):
        open_dataset(tmp_path)


def test_thin_lines_are_classes(tmp_path):
    mask = stripes(0)
    mask[:, 10], mask[:, 20], mask[:, 30] = 1, 2, 3
    assert len(open_dataset(write_mask_dataset(tmp_path, mask)).classes) == 4


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([stripes(0)], "at least two classes"),
        ([stripes(*range(n, n + 10), dtype=np.uint16) for n in range(0, 300, 10)], "255 at most"),
        ([np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)], "or no mask"),
    ],
)
def test_too_few_or_too_many_classes_are_refused(tmp_path, masks, message):
    with pytest.raises(DataError, match=message):
        open_dataset(write_mask_dataset(tmp_path, *masks))


CLEAR, OPAQUE_BLACK, OPAQUE_RED = (0, 0, 0, 0), (*BLACK, 255), (*RED, 255)


def write_masks(root, *masks, classes=None):
    """Write masks that are each an array, or an array and its palette."""
    write_mask_dataset(root, *[stripes(0)] * len(masks), classes=classes)
    for index, mask in enumerate(masks):
        save(root / f"masks/{index}.png", *(mask if isinstance(mask, tuple) else (mask,)))
    return root


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((stripes(0, 1), [BLACK, RED]), (stripes(1, 0), [RED, BLACK])),
        ((stripes(0, 1), [BLACK, RED]), stripes(BLACK, RED)),
        ((stripes(0, 1), [BLACK, RED]), stripes(0, 1)),
        ((stripes(0, 1), [BLACK, (7, 7, 7)]), stripes(0, 7)),
        (stripes(0, 1), stripes(0, 1, dtype=bool)),
        (stripes(0, 255), stripes(0, 1, dtype=bool)),
        (stripes(0, 255), stripes(0, 65535, dtype=np.uint16)),
        (stripes(BLACK, RED), stripes(CLEAR, OPAQUE_RED)),
        (stripes(CLEAR, OPAQUE_RED), stripes((*RED, 0), OPAQUE_RED)),
        (stripes(CLEAR, OPAQUE_BLACK), stripes((9, 9, 9, 0), OPAQUE_BLACK)),
    ],
)
def test_two_encodings_of_one_drawing_give_the_same_labels(tmp_path, first, second):
    dataset = open_dataset(write_masks(tmp_path, first, second))
    assert len(dataset.classes) == 2
    for labels in read_labels_by_stem(dataset).values():
        np.testing.assert_array_equal(labels, stripes(0, 1))


def test_palettes_of_all_splits_decide_the_meaning_of_one(tmp_path):
    write_masks(tmp_path / "train", (stripes(0, 1), [BLACK, RED]))
    write_masks(tmp_path / "test", (stripes(0, 1), [BLACK, GREEN]))
    assert read_top_row_classes(tmp_path, splits=["test"]) == ["class_000000", "class_00ff00"]


def test_a_list_of_colors_matches_a_palette_in_another_order(tmp_path):
    write_masks(tmp_path, (stripes(0, 1), [RED, GREEN]), classes="a,0,255,0\nb,255,0,0")
    assert read_top_row_classes(tmp_path) == ["b", "a"]


def test_gray_mask_among_color_masks_holds_colors(tmp_path):
    assert len(open_dataset(write_masks(tmp_path, stripes(BLACK, RED), stripes(0))).classes) == 2
    with pytest.raises(DataError, match="Some masks hold colors, and others hold ids such as 1"):
        open_dataset(write_masks(tmp_path, stripes(BLACK, RED), stripes(0, 1)))


def test_masks_of_1_and_masks_of_255_are_reported_with_a_fix(tmp_path):
    write_masks(tmp_path, stripes(0, 255), stripes(0, 1))
    assert "No mask holds both 1 and 255" in str(check_dataset(tmp_path).warnings)
    save(tmp_path / "classes.txt", "background = 0\nforeground = 1, 255")
    assert (
        read_top_row_classes(tmp_path)
        == read_top_row_classes(tmp_path, "1")
        == ["background", "foreground"]
    )


def test_opaque_black_on_a_transparent_background_is_a_class(tmp_path):
    write_masks(tmp_path, stripes(CLEAR, OPAQUE_BLACK, OPAQUE_RED))
    assert read_top_row_classes(tmp_path) == ["background", "class_000000", "class_ff0000"]
    save(tmp_path / "classes.txt", "ignore = transparent")
    assert read_top_row_classes(tmp_path) == [None, "class_000000", "class_ff0000"]


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("uint8", 9), ("uint16", 65535), ("int64", -9999), ("float64", np.nan)]
)
def test_tiff_nodata_is_ignored(tmp_path, dtype, nodata):
    write_masks(tmp_path, stripes(0)).joinpath("masks/0.png").unlink()
    tags = [(42113, "s", 0, str(nodata), True)]
    tifffile.imwrite(tmp_path / "masks/0.tif", stripes(0, nodata, 1, dtype=dtype), extratags=tags)
    assert read_top_row_classes(tmp_path) == ["class_0", None, "class_1"]


def test_ids_in_16_bit_rgb_are_not_scaled(tmp_path):
    mask = np.dstack([stripes(0, 1, 300, dtype=np.uint16)] * 3)
    write_masks(tmp_path, stripes(0)).joinpath("masks/0.png").write_bytes(png_encode(mask))
    assert read_top_row_classes(tmp_path) == ["class_0", "class_1", "class_300"]


def draw_disc(radius, side=96):
    y, x = np.mgrid[:side, :side]
    return (np.hypot(y - 50, x - 45) < radius).astype(np.uint8)


@pytest.mark.parametrize("side", [48, 64, 128])
@pytest.mark.parametrize("method", ["BILINEAR", "BICUBIC", "NEAREST"])
@pytest.mark.parametrize("top", [2, 3])
def test_only_smooth_resizing_among_consecutive_ids_is_an_error(tmp_path, side, method, top):
    labels = top * draw_disc(30)
    labels[:14, :30], labels[-14:, :30] = 1, 2
    resized = Image.fromarray(labels).resize((side, side), Image.Resampling[method])
    errors = check_dataset(
        write_mask_dataset(tmp_path, np.asarray(resized), classes="a\nb\nc\nd")
    ).errors
    assert ("hairlines" in str(errors)) == (method != "NEAREST")


def test_drawn_outlines_are_not_smooth_resizing(tmp_path):
    assert (
        len(open_dataset(write_mask_dataset(tmp_path, draw_disc(30) + draw_disc(29))).classes) == 3
    )
    rings = draw_disc(30) + draw_disc(29) + draw_disc(28)
    write_mask_dataset(tmp_path, rings, classes="a\nb\nc\nd\nb = 1\nc = 2")
    assert len(open_dataset(tmp_path).classes) == 4


def test_masks_with_far_more_foreground_are_named(tmp_path):
    masks = [draw_disc(radius) for radius in (30, 5, 31, 6, 7, 32, 8, 9, 10, 12, 13)]
    (warning,) = (
        w for w in check_dataset(write_mask_dataset(tmp_path, *masks)).warnings if w.files
    )
    assert sorted(warning.files) == [str(tmp_path / f"masks/{index}.png") for index in (0, 2, 5)]


def test_binary_masks_under_three_names_are_refused(tmp_path):
    write_mask_dataset(tmp_path, *[stripes(0, 255)] * 4, classes="bg\ncrack\nrust\n")
    with pytest.raises(DataError, match="name = 255"):
        open_dataset(tmp_path)
