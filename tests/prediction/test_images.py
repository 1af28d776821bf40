import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from prediction.video_helpers import (
    collect_outcomes,
    draw_test_image,
    list_files,
    run_command,
    write_image,
)

import eadnet
from eadnet.media.legend import draw_legend
from eadnet.media.sample import SAMPLE_PATH
from eadnet.parallel import map_ordered
from eadnet.prediction import get_class_fractions, stream


def read_contents(directory):
    return {name: (directory / name).read_bytes() for name in list_files(directory)}


def test_image_writes_labels_overlay_and_confidence(segmenter, tmp_path):
    image = draw_test_image((240, 320))
    path = write_image(tmp_path / "a.b.png", size_hw=(240, 320))
    (outcome,) = collect_outcomes(segmenter, path, tmp_path / "out", confidence=True)
    assert list_files(tmp_path / "out") == [
        "confidence/a.b.png",
        "labels/a.b.png",
        "overlays/a.b.jpg",
    ]
    labels, overlay, confidence = map(Image.open, outcome.files.values())
    assert np.array_equal(labels, image.argmax(2))
    assert labels.getpalette()[:3] == list(segmenter.colours[0])
    assert np.array_equal(confidence, image.max(2))
    changed = np.abs(np.asarray(overlay) - segmenter(image).overlay().astype(int)).max(2) > 30
    assert changed[:200].mean() < 0.01
    assert changed[-15:, :100].mean() > 0.8  # The legend.
    assert outcome.shares["red"] == 0.25


@pytest.mark.parametrize("size_hw", [(1, 1), (1, 70_000), (300, 2)])
def test_any_size_is_written(segmenter, tmp_path, size_hw):
    (outcome,) = collect_outcomes(
        segmenter, write_image(tmp_path / "a.png", size_hw=size_hw), tmp_path / "out"
    )
    assert Image.open(outcome.files["labels"]).size == size_hw[::-1]
    assert Image.open(outcome.files["overlay"]).height == size_hw[0]


def test_exif_rotated_image_gets_upright_results(segmenter, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (outcome,) = collect_outcomes(
        segmenter, write_image(tmp_path / "a.jpg", exif=exif), tmp_path / "out"
    )
    assert [Image.open(path).size for path in outcome.files.values()] == [(48, 64)] * 2
    assert not Image.open(outcome.files["overlay"]).getexif()


def test_directory_tree_is_mirrored_in_natural_order_without_hidden_files(segmenter, tmp_path):
    photos = tmp_path / "photos"
    for name in "10.JPG", "9.png", "día 1/x.png", ".cache/y.png", "._9.png", "__MACOSX/z.png":
        write_image(photos / name)
    (photos / "notes.txt").touch()
    (photos / "día 1" / "loop").symlink_to(photos)
    outcomes = collect_outcomes(segmenter, photos, tmp_path / "out", overlays=False)
    names = ["labels/9.png", "labels/10.png", "labels/día 1/x.png"]
    assert [outcome.files["labels"] for outcome in outcomes] == [
        tmp_path / "out" / n for n in names
    ]
    assert list_files(tmp_path / "out") == sorted(names)
    assert [frame.source for frame in stream(segmenter, photos)] == [o.source for o in outcomes]


def test_several_directories_prefix_their_names(segmenter, tmp_path):
    directories = [write_image(tmp_path / name / "a.png").parent for name in ("left", "right")]
    collect_outcomes(segmenter, directories, tmp_path / "out")
    assert list_files(tmp_path / "out/labels") == ["left/a.png", "right/a.png"]


def test_inputs_with_one_stem_all_get_results(segmenter, tmp_path):
    names = ["x/a.png", "x/a.bmp", "y/A.png", "x-a-png.png", "x/b.png"]
    paths = [write_image(tmp_path / name, 8 * number) for number, name in enumerate(names)]
    outcomes = collect_outcomes(segmenter, [*paths, paths[0]], tmp_path / "out")
    assert {outcome.files["labels"].stem for outcome in outcomes} == {
        *("x-a-png", "x-a-bmp", "y-A-png", "x-a-png-2", "b")
    }
    for number, outcome in enumerate(outcomes):
        assert np.array_equal(
            Image.open(outcome.files["labels"]), draw_test_image(number=8 * number).argmax(2)
        )


def test_an_earlier_run_is_never_overwritten(segmenter, tmp_path):
    path, out = write_image(tmp_path / "a.png"), tmp_path / "out"
    collect_outcomes(segmenter, path, out)
    before = read_contents(out)
    collect_outcomes(segmenter, path, out)
    assert read_contents(out) == before
    collect_outcomes(segmenter, [write_image(path, 20), write_image(tmp_path / "a-2.png")], out)
    assert before.items() <= read_contents(out).items()
    assert list_files(out / "labels") == ["a-2.png", "a-3.png", "a.png"]
    assert np.array_equal(Image.open(out / "labels/a-3.png"), draw_test_image(number=20).argmax(2))
    assert (out / "overlays/a-3.jpg").exists()


def test_inputs_inside_output_directory_are_not_overwritten(segmenter, tmp_path):
    inputs = [write_image(tmp_path / name) for name in ("labels/a.png", "overlays/b.jpg", "c.png")]
    before = read_contents(tmp_path)
    assert not any(outcome.error for outcome in collect_outcomes(segmenter, inputs, tmp_path))
    after = read_contents(tmp_path)
    assert before.items() <= after.items()
    assert len(after) == 9
    assert (
        len(collect_outcomes(segmenter, tmp_path, tmp_path)) == 1
    )  # Results are not taken as inputs.
    assert read_contents(tmp_path) == after


def test_concurrent_runs_keep_every_result(segmenter, tmp_path):
    paths = [write_image(tmp_path / str(number) / "a.png", number) for number in range(12)]
    with ThreadPoolExecutor(12) as pool:
        runs = list(
            pool.map(lambda path: collect_outcomes(segmenter, path, tmp_path / "out"), paths)
        )
    for number, (outcome,) in enumerate(runs):
        assert np.array_equal(
            Image.open(outcome.files["labels"]), draw_test_image(number=number).argmax(2)
        )


def test_failed_write_leaves_no_file(segmenter, tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("eadnet.prediction.images.write_labels", fail)
    (outcome,) = collect_outcomes(segmenter, write_image(tmp_path / "a.png"), tmp_path / "out")
    assert "No space left" in outcome.error
    assert list_files(tmp_path / "out") == []


def test_invalid_source_does_not_stop_the_others(tmp_path):
    good = write_image(tmp_path / "in/good.png")
    (tmp_path / "in/cut\x1b[2J.png").write_bytes(good.read_bytes()[:80])
    (tmp_path / "in/phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "empty").mkdir()
    run = run_command("in", "empty", "gone.jpg", "--json", "--threads", 2, cwd=tmp_path)
    lines = [json.loads(line) for line in run.stdout.splitlines()]
    assert run.returncode == 1
    assert [line["source"] for line in lines if not line["error"]] == ["in/good.png"]
    assert [line[:7] for line in run.stderr.splitlines()] == ["error: "] * 4
    assert "\x1b" not in run.stderr + run.stdout
    assert np.array_equal(
        Image.open(tmp_path / "out/labels/in/good.png"), eadnet.load()(good).labels
    )


def test_with_no_source_the_sample_is_segmented_without_heavy_imports(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "eadnet", "predict"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert list_files(tmp_path) == ["out/labels/sample.png", "out/overlays/sample.jpg"]
    assert run.stdout == f"{SAMPLE_PATH} -> out/labels/sample.png, out/overlays/sample.jpg\n"
    imported = {line.split("|")[-1].strip().split(".")[0] for line in run.stderr.splitlines()}
    assert not imported & {"torch", "av", "rich", "halide", "yaml", "jinja2", "pycocotools"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_is_kept(segmenter, tmp_path):
    name = os.fsdecode(b"caf\xe9.png")
    collect_outcomes(segmenter, write_image(tmp_path / "in" / name).parent, tmp_path / "out")
    assert list_files(tmp_path / "out/labels") == [name]


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, 2)))
def test_class_fractions_are_exact(labels):
    shares = get_class_fractions(SimpleNamespace(labels=labels, classes="abcd"))
    assert list(shares.values()) == [(labels == value).mean() for value in range(4)]


@given(
    st.lists(st.text(max_size=50), min_size=1, max_size=40),
    st.integers(1, 1200),
    st.integers(1, 1200),
)
def test_a_legend_stays_in_the_bottom_quarter(names, height, width):
    legend = draw_legend([(name, (200, 0, 0)) for name in names], (height, width))
    if legend is None:
        assert min(height, width) < 160
    else:
        assert legend.height <= height / 4
        assert legend.width <= width
        assert legend.height % 2 == legend.width % 2 == 0


def test_map_ordered_bounds_its_read_ahead():
    numbers = iter(range(1000))
    squares = map_ordered(lambda number: number**2, numbers, thread_count=3)
    assert [next(squares) for _ in range(4)] == [0, 1, 4, 9]
    assert next(numbers) <= 4 + 2 * 3
    squares.close()
