"""The output directory after failures, and results that keep pages and positions."""

import errno
import os
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image
from prediction.video_helpers import (
    collect_outcomes,
    draw_test_image,
    list_files,
    predict_one,
    write_image,
)

from eadnet import OptionError
from eadnet.media.samples import apply_orientation
from eadnet.model.bands import Bands
from eadnet.prediction import predict, stream
from eadnet.prediction.outputs import open_output_directory

PIXEL_SCALE, TIEPOINTS, TRANSFORMATION, GEO_KEYS, GEO_TEXT = 33550, 33922, 34264, 34735, 34737
KILL_AT_SECOND_RENAME = """
import os, pathlib, signal
from eadnet.cli import main
rename, targets = pathlib.Path.rename, []
def rename_or_die(path, target):
    targets.append(target)
    if len(targets) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(path, target)
pathlib.Path.rename = rename_or_die
main()
"""


def write_geotiff(path, position_tags, orientation=1):
    tags = [(code, "d", len(values), values, True) for code, values in position_tags.items()]
    tags += [(GEO_KEYS, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32631), True)]
    tags += [(GEO_TEXT, "s", 0, "WGS 84|", True), (274, "H", 1, orientation, True)]
    tifffile.imwrite(path, draw_test_image(), extratags=tags)
    return path


def read_geotiff(path):
    with tifffile.TiffFile(path) as tiff:
        return tiff.asarray(), {tag.code: tag.value for tag in tiff.pages.first.tags}


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_rerun_after_sigkill_finishes_the_job(tmp_path):
    for index in range(3):
        write_image(tmp_path / f"in/{index}.png", index)
    arguments = ["predict", "in", "--size", "native", "--threads", "1"]
    subprocess.run([sys.executable, "-c", KILL_AT_SECOND_RENAME, *arguments], cwd=tmp_path)
    assert list(tmp_path.glob("out/.claim-*")) and list(tmp_path.glob("out/*/.partial-*"))
    subprocess.run([sys.executable, "-m", "eadnet", *arguments], cwd=tmp_path, check=True)
    expected = [f"labels/{i}.png" for i in range(3)] + [f"overlays/{i}.jpg" for i in range(3)]
    assert list_files(tmp_path / "out") == expected
    assert not list(tmp_path.glob("out/**/.*"))


def test_cleanup_spares_temporary_files_of_running_process(segmenter, tmp_path):
    with (
        open_output_directory(tmp_path, []) as directory,
        directory.make_temporary_paths({"labels": ".png"}) as paths,
    ):
        paths["labels"].touch()
        stale_paths = [tmp_path / ".claim-0123abcd", tmp_path / "labels/.partial-0123456789ab.png"]
        for path in stale_paths:
            path.touch()
        predict(segmenter, [], tmp_path)
        assert paths["labels"].exists()
        assert not any(path.exists() for path in stale_paths)


def test_results_are_published_when_disk_has_no_room_for_a_lock(tmp_path, monkeypatch):
    def fail(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        open_output_directory(tmp_path, []) as directory,
        directory.make_temporary_paths({"overlay": ".mp4"}) as paths,
    ):
        paths["overlay"].touch()
        monkeypatch.setattr("eadnet.prediction.outputs.lock_file", fail)
        directory.publish("a", paths)
    assert list_files(tmp_path) == ["overlays/a.mp4"]


def test_changing_snapshot_needs_few_file_checks(segmenter, tmp_path, monkeypatch):
    path = write_image(tmp_path / "snap.png")
    (tmp_path / "out/labels").mkdir(parents=True)
    for name in ["snap", *(f"snap-{number}" for number in range(2, 1000))]:
        (tmp_path / f"out/labels/{name}.png").touch()
    lexists, checked_paths = os.path.lexists, []
    monkeypatch.setattr(os.path, "lexists", lambda p: checked_paths.append(p) or lexists(p))
    assert predict_one(segmenter, path).files["labels"].stem == "snap-1000"
    assert len(checked_paths) < 60
    assert predict_one(segmenter, path).files["labels"].stem == "snap-1000"
    assert predict_one(segmenter, write_image(path, 9)).files["labels"].stem == "snap-1001"


@pytest.mark.parametrize("out", ["loop", "loop/results"])
def test_looping_link_as_output_is_refused(segmenter, tmp_path, out):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OptionError, match="loop: not a directory"):
        predict(segmenter, write_image(tmp_path / "a.png"), tmp_path / out)


def test_every_tiff_page_gets_results(segmenter, tmp_path):
    pages = np.array([draw_test_image(number=8 * index) for index in range(3)])
    tifffile.imwrite(tmp_path / "a.tif", pages, photometric="rgb")
    outcomes = collect_outcomes(segmenter, tmp_path / "a.tif", tmp_path / "out")
    assert [outcome.page for outcome in outcomes] == [0, 1, 2]
    assert list_files(tmp_path / "out/labels") == [f"a/{index:06d}.png" for index in range(3)]
    assert np.array_equal([Image.open(o.files["labels"]) for o in outcomes], pages.argmax(3))
    assert [frame.index for frame in stream(segmenter, tmp_path / "a.tif")] == [0, 1, 2]


def test_raw_bands_reach_the_model(make_segmenter, segmenter, tmp_path):
    samples = draw_test_image() + np.float32(7000)
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb")
    float_segmenter = make_segmenter(bands=Bands("float32", ((7000, 7255),) * 3))
    (frame,) = stream(float_segmenter, tmp_path / "a.tif")
    assert np.array_equal(frame.image, draw_test_image())
    error = predict_one(float_segmenter, write_image(tmp_path / "b.png")).error
    assert error.startswith(f"{tmp_path / 'b.png'}: ") and "uint8 samples" in error


@pytest.mark.parametrize("orientation", [1, 6])
def test_geotiff_labels_keep_position(segmenter, tmp_path, orientation):
    position = {PIXEL_SCALE: (0.5, 0.5, 0), TIEPOINTS: (0, 0, 0, 5e5, 4e6, 0)}
    path = write_geotiff(tmp_path / "a.tif", position, orientation)
    files = predict_one(segmenter, path, confidence=True).files
    source_tags = read_geotiff(path)[1]
    for kind, expected in ("labels", draw_test_image().argmax(2)), ("confidence", 200):
        values, tags = read_geotiff(files[f"{kind}_geotiff"])
        assert (values == expected).all()
        assert np.array_equal(apply_orientation(values, orientation), Image.open(files[kind]))
        assert all(tags[code] == source_tags[code] for code in (*position, GEO_KEYS, GEO_TEXT))


@pytest.mark.parametrize(
    ("position", "expected"),
    [
        ({PIXEL_SCALE: (2, 3, 0), TIEPOINTS: (0, 0, 0, 100, 900, 0)}, (0, 0, 0, 132, 876, 0)),
        ({TIEPOINTS: (20, 10, 0, 100, 900, 0)}, (4, 2, 0, 100, 900, 0)),
        (
            {TRANSFORMATION: (2, 1, 0, 100, 1, -3, 0, 900, *[0] * 7, 1)},
            (2, 1, 0, 140, 1, -3, 0, 892, *[0] * 7, 1),
        ),
    ],
)
def test_geotiff_position_follows_roi(segmenter, tmp_path, position, expected):
    path = write_geotiff(tmp_path / "a.tif", position)
    files = predict_one(segmenter, path, roi_xywh=(16, 8, 40, 24)).files
    assert read_geotiff(files["labels_geotiff"])[1][max(position)] == expected


def test_world_file_and_projection_follow_labels(segmenter, tmp_path):
    (tmp_path / "a.jgw").write_text("0,5\r\n0\r\n0\r\n-0,5\r\n100\r\n900\r\n")
    (tmp_path / "a.prj").write_text("PROJCS[]")
    predict_one(segmenter, write_image(tmp_path / "a.jpg"), roi_xywh=(16, 8, 40, 24))
    assert np.loadtxt(tmp_path / "out/labels/a.pgw").tolist() == [0.5, 0, 0, -0.5, 108, 896]
    assert (tmp_path / "out/labels/a.prj").read_text() == "PROJCS[]"
