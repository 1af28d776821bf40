"""Class lists and YAML, as spreadsheets, Windows and people save them."""

import csv
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from dataset_helpers import (
    export_dataset,
    read_labels_by_stem,
    read_top_row_classes,
    save,
    stripes,
    write_mask_dataset,
)
from hypothesis import given
from hypothesis import strategies as st

from eadnet.datasets import DataOptions, check_dataset, open_dataset
from eadnet.datasets.classes.class_files import read_class_file
from eadnet.errors import DataError

ODD_NAMES = ["Straße", "道路", "007", "1.10", "no", "True", "null", "2 euro", "a: b", "=1+1"]
ODD_NAMES += ["<img src=x onerror=alert(1)>", "[red]x[/]", "table, round", 'a "b" c', "a;b", "7"]
ODD_NAMES += ["&lt;b&gt;"]
name_lists = st.lists(st.sampled_from(ODD_NAMES), min_size=2, max_size=5, unique=True)


def read_entries(text, name="classes.txt"):
    with tempfile.TemporaryDirectory() as directory:
        return read_class_file(save(Path(directory, name), text), with_rules=True).entries


@given(
    names=name_lists,
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\r\n\r\n"]),
    header=st.sampled_from([("Pixel Value", " Class"), ("ID", "NAME"), ("label", "name")]),
    mark=st.sampled_from(["", "\ufeff"]),
    swapped=st.booleans(),
)
def test_tables_as_spreadsheets_save_them(names, delimiter, quoting, ending, header, mark, swapped):
    rows = [header, *((10 * index, name) for index, name in enumerate(names)), ("", "")]
    writer = csv.writer(
        text := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator=ending
    )
    writer.writerows(row[::-1] if swapped and header[0] != "label" else row for row in rows)
    read = read_entries(mark + text.getvalue(), "_classes.csv")
    assert [(entry.value, entry.name) for entry in read] == rows[1:-1]


@given(name_lists, st.sampled_from(["\n", " \r\n", "\n\n"]), st.sampled_from(["", "\ufeff"]))
def test_bare_names_stay_as_they_are(names, ending, mark):
    read = read_entries(mark + ending.join(["background", *names]) + ending)
    assert [(entry.value, entry.name) for entry in read[1:]] == list(enumerate(names, 1))


@pytest.mark.parametrize(
    "text",
    [
        "sky\nwet road",
        '"sky"\n"wet road"',
        "sky;;\n;;\nwet road;;",
        "sky, wet road",
        "sky\xa0\nwet\xa0road",
        "# my classes\nsky\nwet road",
        "0 sky\n1 wet road",
        "id name\n0 sky\n1 wet road",
        "1: wet road\n0: sky",
        "0 = sky\n1 = wet road",
        "sky: 0\nwet road: 1",
        "sky,0\nwet road,1",
        "0.0\tsky\n1.0\twet road",
        "sep=;\nClasses of 2024;\nid;name;note\n0;sky;blue\n1;wet road",
        "sky:::\nwet road:1,2,3::",
    ],
)
def test_lists_as_people_type_them(text):
    assert {entry.value: entry.name for entry in read_entries(text)} == {0: "sky", 1: "wet road"}


@pytest.mark.parametrize(
    "text",
    [
        "1 2 3\tsky\n4 5 6  wet road",
        "r,g,b,name\n1 2 3\tsky\n4 5 6\t\twet road",
        "sky 1 2 3\nwet road 4 5 6",
        "sky,1,2,3\nwet road,4,5,6",
        "0,sky,1,2,3\n1,wet road,4,5,6",
        "Name; B; G; R\nsky;3;2;1\nwet road;6;5;4",
        'name,colour\nsky,"(1, 2, 3)"\nwet road,#040506',
        "# label:color_rgb:parts:actions\nsky:1,2,3::\nwet road: 4, 5, 6::",
    ],
)
def test_color_lists(text):
    assert [(e.name, e.color) for e in read_entries(text)] == [
        ("sky", (1, 2, 3)),
        ("wet road", (4, 5, 6)),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "lists no classes"),
        ("Pixel Value,Class", "lists no classes"),
        ("a\n#1 bolt\nb", "line 2: '#1 bolt' may be a comment"),
        ("name\na\nb", "line 1: 'name' may be a heading"),
        ("0,a\n1,b\nc", "line 3: 'c' lacks"),
        ("0,a\n1,b\nx,c", "line 3: the value 'x'"),
        ("a,1,2,3\nb,4,5,600", "line 2: '4 5 600' is not a color"),
        ("0,a\n0,b\n1,c", "'a' and 'b' both have the value 0"),
        ("a\nb\nc = d", "line 3: the data has no class 'd'"),
        ("a = 0\nb = 0, 1", "line 2: 0 is already in 'a'"),
        ("1\n0\nignore = 1", "both a value and a class's name"),
        ("5 = 0\n6 = 1", "in quotes"),
        ("a = 0", "value 1, which no class has"),
    ],
)
def test_unclear_lists_name_the_cause(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        open_dataset(write_mask_dataset(tmp_path, stripes(0, 1), classes=text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_named(tmp_path, encoding):
    (write_mask_dataset(tmp_path, stripes(0, 1)) / "Classes.TXT").write_text(
        "Straße\nGras", encoding
    )
    with pytest.raises(DataError, match="Save it as UTF-8"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("layout", ["roboflow", "coco counts", "labelme", "ultralytics", "cvat"])
def test_one_file_renames_merges_and_ignores_in_every_layout(tmp_path, layout):
    export_dataset(layout, tmp_path / "data")
    file = save(tmp_path / "mine.txt", "\ufeffthing = CAR; Tree\r\nIgnore = road\r\n")
    dataset = open_dataset(tmp_path / "data", DataOptions(classes=file))
    labels = dataset.splits["train"][0].read_labels()
    assert dataset.classes == ("background", "thing")
    assert [labels[pixel] for pixel in ((0, 0), (4, 4), (10, 10), (10, 50))] == [0, 255, 1, 1]


@pytest.mark.parametrize("layout", ["roboflow", "coco counts", "ultralytics"])
def test_a_list_of_the_same_names_changes_ids_but_no_meaning(tmp_path, layout):
    before = open_dataset(export_dataset(layout, tmp_path))
    save(tmp_path / "classes.txt", "tree\ncar\nroad\nbackground")
    after = open_dataset(tmp_path)
    assert after.classes == before.classes[::-1]
    for stem, labels in read_labels_by_stem(before).items():
        np.testing.assert_array_equal(read_labels_by_stem(after)[stem], 3 - labels)


def test_splits_whose_lists_disagree_are_refused(tmp_path):
    save(
        export_dataset("roboflow", tmp_path) / "valid/_classes.csv",
        "0,background\n1,car\n2,road\n3,tree",
    )
    with pytest.raises(DataError, match=r"valid._classes\.csv gives value 1 to 'car'"):
        open_dataset(tmp_path)


def test_numbers_can_be_names_in_rules(tmp_path):
    write_mask_dataset(tmp_path, stripes(0, 1, 2), classes='2\n0\n1\n"50" = "2"\nignore = value 2')
    assert read_top_row_classes(tmp_path) == ["50", "0", None]


@pytest.mark.parametrize(
    "names",
    [
        "names: [no, 007, Straße]",
        "Names:\n- 'no'\n\n- \"007\"\n- Straße  # wet",
        "nc: 3\nnames:\n  2: Straße\n  '0': no\n  1: 007",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_names_stay_text(tmp_path, names, encoding):
    text = f"train: images\\train\nvalid: ./images/val/\ntest:\n{names}\n"
    (export_dataset("ultralytics", tmp_path) / "data.yaml").write_text(
        text, encoding, newline="\r\n"
    )
    dataset = open_dataset(tmp_path)
    assert dataset.classes == ("background", "no", "007", "Straße")
    assert list(dataset.splits) == ["train", "val"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("nc: 4\nnames: [a, b, c]", "nc is 4, but there are 3 names"),
        ("names:\n  0: a\n  0: b", "line 4 repeats the key '0'"),
        ("names:\n\t0: a", "line 3"),
        ("names: a, b, c", "must be a list"),
        ("names: [a, b: c, d]", "in quotes"),
        ("names:\n  0: a\n  1: #1", "needs quotes"),
        ("nc: 3", "'names' is missing"),
    ],
)
def test_unclear_yaml_names_the_cause(tmp_path, names, message):
    save(export_dataset("ultralytics", tmp_path) / "data.yaml", f"train: images/train\n{names}")
    with pytest.raises(DataError, match=f"data.yaml: .*{message}"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("dataset_meta.json", {"labels": ["background", "weed"]}),
        ("dataset_meta.json", {"label_map": {"1": "weed", "0": "background"}}),
        ("id2label.json", {"0": "background", "1": "weed"}),
        ("obj_class_to_machine_color.json", {"weed": [1, 1, 1]}),
        ("meta.json", {"classes": [{"title": "weed", "color": "#010101"}]}),
    ],
)
def test_json_class_lists_name_the_values(tmp_path, file, content):
    save(write_mask_dataset(tmp_path, stripes((0, 0, 0), (1, 1, 1))) / file, json.dumps(content))
    assert read_top_row_classes(tmp_path) == ["background", "weed"]


def test_display_colors_that_the_masks_lack_give_only_the_class_count(tmp_path):
    colors = (255, 0, 0), (0, 255, 0)
    write_mask_dataset(tmp_path, stripes(*colors, (0, 0, 0)), stripes(*colors), stripes(*colors))
    classes = [{"title": title, "color": "#123456"} for title in "ab"]
    save(tmp_path / "classes.json", json.dumps({"classes": classes}))
    assert read_top_row_classes(tmp_path) == ["class_ff0000", "class_00ff00", None]
    assert "#000000, is ignored" in str(check_dataset(tmp_path).warnings)
