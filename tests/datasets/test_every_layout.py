import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from dataset_helpers import EXACT, LAYOUTS, NAMES, OUTLINED, PUBLIC, Frame, export_dataset, save
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from eadnet.datasets import check_dataset


@st.composite
def draw_frames(draw):
    """Each frame has nested boxes, so that drawing order and size agree on which is on top."""
    frames = []
    for index, split in enumerate(["train"] * draw(st.integers(1, 2)) + ["val", "test"]):
        height, width = draw(st.integers(32, 48)), draw(st.integers(32, 48))
        box, boxes = np.array([0, 0, width, height]), []
        for label in draw(st.permutations([1, 2, 3])):
            box = box + [draw(st.integers(3, 4)) * sign for sign in (1, 1, -1, -1)]
            boxes.append((label, *box.tolist()))
        stem = f"x{draw(st.text('aZ0 ._-ßé道%#&', max_size=6))}-{index}"
        frames.append(Frame(split, stem, (height, width), tuple(boxes)))
    return draw(st.permutations(frames))


def reencode_files(root, random):
    """Save each label file again in an equivalent form, chosen file by file."""
    for path in sorted(Path(root).rglob("*.*")):
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
            text = json.dumps(content, ensure_ascii=False, sort_keys=random.random() < 0.5)
            path.write_text(text, random.choice(["utf-8", "utf-8-sig", "utf-16"]))
        elif path.suffix in (".txt", ".csv", ".yaml"):
            encoding, newline = random.choice(["utf-8", "utf-8-sig"]), random.choice(["\n", "\r\n"])
            path.write_text(path.read_text("utf-8"), encoding, newline=newline)
        elif path.suffix == ".png":
            with Image.open(path) as image:
                if image.mode == "L":
                    image.convert(random.choice(["L", "I;16", "RGB", "P", "LA"])).save(path)
                elif image.mode == "RGB" and image.getcolors(4):
                    random.choice([image, image.quantize(), image.convert("RGBA")]).save(path)


def get_interior_mask(labels):
    padded = np.pad(labels, 1, "edge")
    return (
        (padded[:-2, :-2] == labels) & (padded[:-2, 1:-1] == labels) & (padded[1:-1, :-2] == labels)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=4)
@given(draw_frames(), st.randoms(), st.booleans())
def test_one_drawn_set_reads_back_from_every_layout(layout, frames, random, is_zipped):
    with tempfile.TemporaryDirectory() as directory:
        root = export_dataset(layout, Path(directory, "export"), frames)
        reencode_files(root, random)
        check = check_dataset(shutil.make_archive(root, "zip", root) if is_zipped else root)
        dataset = check.get_valid_dataset()
        names = NAMES
        if layout in PUBLIC:
            names = ("sky", "road", "car", "vegetation" if layout == "cityscapes" else "tree")
        else:
            assert dataset.classes == NAMES
            assert not check.warnings
        ids = np.array([dataset.classes.index(name) for name in names])
        read = {
            (split, re.sub(r"\.rf\..*|_leftImg8bit", "", sample.image_path.stem)): sample
            for split, samples in dataset.splits.items()
            for sample in samples
        }
        assert read.keys() == {(frame.split, frame.stem) for frame in frames}
        for frame in frames:
            labels = read[frame.split, frame.stem].read_labels()
            compared = get_interior_mask(frame.labels) if layout in OUTLINED else ...
            assert labels.dtype == np.uint8
            np.testing.assert_array_equal(labels[compared], ids[frame.labels][compared])


@pytest.mark.parametrize("layout", EXACT | OUTLINED)
def test_hidden_and_system_files_are_skipped(layout, tmp_path):
    export_dataset(layout, tmp_path)
    for file in [path for path in tmp_path.rglob("*") if path.is_file()]:
        save(file.with_name(f"._{file.name}"), "resource fork")
        save(file.with_name("Thumbs.db"), "thumbnails")
        save(file.parent / ".ipynb_checkpoints" / file.name, "copy")
        save(tmp_path / "__MACOSX" / file.relative_to(tmp_path), "copy")
    (tmp_path / "loop").symlink_to(tmp_path)
    check = check_dataset(tmp_path)
    assert check.errors + check.warnings == ()
    assert len(check.dataset.samples(["all"])) == 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_directory_is_read_from_inside_it(layout, tmp_path, monkeypatch):
    monkeypatch.chdir(export_dataset(layout, tmp_path))
    assert list(check_dataset(".").get_valid_dataset().splits) == ["train", "val", "test"]
