import json

import numpy as np
import pytest
from dataset_helpers import (
    NAMES,
    export_dataset,
    make_frames,
    run_cli,
    save,
    stripes,
    write_mask_dataset,
)
from PIL import Image

from eadnet.datasets import open_dataset
from eadnet.datasets.visualization import write_contact_sheet
from eadnet.datasets.writing import write_dataset_labels
from eadnet.errors import OptionError

WITHOUT = "import sys; sys.modules.update(dict.fromkeys({}))"


def test_it_writes_json_labels_and_a_sheet_without_pytorch_or_pycocotools(tmp_path):
    data, out, sheet = (
        export_dataset("cvat", tmp_path / "data"),
        tmp_path / "out",
        tmp_path / "sheet.png",
    )
    bare = WITHOUT.format(["torch", "pycocotools"])
    run = run_cli("data", data, "--json", "--write-labels", out, "--sheet", sheet, before=bare)
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    assert result["classes"] == list(NAMES)
    assert result["splits"] == {"train": 1, "val": 1, "test": 1}
    assert sorted(path.name for path in out.iterdir()) == [f"shot{i}.png" for i in range(3)]
    for frame in make_frames():
        np.testing.assert_array_equal(Image.open(out / f"{frame.stem}.png"), frame.labels)
    sheet_colors = {color for _, color in Image.open(sheet).getcolors(1 << 20)}
    assert sheet_colors >= set(map(tuple, result["colours"]))


def test_warnings_exit_0_and_names_stay_text(tmp_path):
    write_mask_dataset(tmp_path, stripes(0, 10, 20), classes="[red]a[/red]\n\x1b[2Jb\n<i>c</i>")
    run = run_cli("data", tmp_path)
    assert run.returncode == 0 and "warning: " in run.stdout
    rows = [line.split() for line in run.stdout.splitlines()]
    assert ["0", "0", "[red]a[/red]", "33.333%"] in rows
    assert ["10", "1", "\\x1b[2Jb", "33.333%"] in rows
    assert "\x1b" not in run.stdout + run.stderr


def test_names_survive_a_terminal_that_lacks_their_letters(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    run = run_cli("data", write_mask_dataset(tmp_path, stripes(0, 1), classes="Straße\nGras"))
    assert run.returncode == 0 and "Stra\\xdfe" in run.stdout


def test_errors_exit_1_and_write_no_labels(tmp_path):
    data = write_mask_dataset(tmp_path / "data", stripes(0, 1, 7), stripes(0, 1), classes="a\nb")
    save(data / "images/1.png", "broken")
    run = run_cli("data", data, "--write-labels", tmp_path / "out", "--sheet", tmp_path / "a.jpg")
    assert run.returncode == 1 and run.stdout.count("error: ") == 2
    assert len(run.stderr.splitlines()) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jpg", "data"]


def test_two_images_with_one_stem_both_get_labels(tmp_path):
    for index, name in enumerate(("a.jpg", "a.png")):
        save(tmp_path / "data/images" / name, np.zeros((40, 60, 3), np.uint8))
        save(tmp_path / f"data/masks/{name}.png", stripes(index))
    write_dataset_labels(open_dataset(tmp_path / "data"), tmp_path / "out")
    written = {path.name: np.max(Image.open(path)) for path in (tmp_path / "out").iterdir()}
    assert written == {"a.jpg.png": 0, "a.png.png": 1}


def test_nothing_is_overwritten(tmp_path):
    dataset = open_dataset(write_mask_dataset(tmp_path, stripes(0, 10)))
    with pytest.raises(OptionError, match="never overwritten"):
        write_dataset_labels(dataset, tmp_path / "masks")
    with pytest.raises(OptionError, match="never overwritten"):
        write_contact_sheet(dataset, tmp_path / "masks/0.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "masks/0.png"), stripes(0, 10))
