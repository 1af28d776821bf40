"""Regions, a region of interest, smoothing, a clear background and several models."""

import json

import numpy as np
import pytest
from PIL import Image
from prediction.video_helpers import (
    collect_outcomes,
    draw_test_image,
    list_files,
    predict_one,
    read_frames,
    run_command,
    write_image,
    write_video,
)

from eadnet.prediction import stream

ROI_XYWH = 16, 8, 40, 24


def test_roi_crops_results_of_images_and_videos(segmenter, tmp_path):
    expected = draw_test_image().argmax(2)[8:32, 16:56]
    image_path, video_path = write_image(tmp_path / "a.png"), write_video(tmp_path / "b.mp4", [0])
    files = predict_one(segmenter, image_path, roi_xywh=ROI_XYWH).files
    assert np.array_equal(Image.open(files["labels"]), expected)
    assert Image.open(files["overlay"]).size == (40, 24)
    overlay_path = predict_one(segmenter, video_path, roi_xywh=ROI_XYWH, opacity=0).files["overlay"]
    assert (
        read_frames(overlay_path)[0].to_ndarray(format="rgb24").argmax(2) == expected
    ).mean() > 0.9
    for frame in stream(segmenter, image_path, video_path, roi_xywh=ROI_XYWH):
        assert frame.image.shape[:2] == expected.shape
        assert frame.image.flags.writeable
        assert (frame.result.labels == expected).mean() > 0.9


def test_roi_outside_the_frame_is_an_error_of_that_source(segmenter, tmp_path):
    paths = [write_image(tmp_path / "a.png"), write_video(tmp_path / "b.mp4", [0])]
    outcomes = collect_outcomes(segmenter, paths, tmp_path / "out", roi_xywh=(0, 0, 640, 480))
    for path, outcome in zip(paths, outcomes, strict=True):
        assert outcome.error.startswith(f"{path}: The region of interest")
    assert list_files(tmp_path / "out") == []


def test_regions_are_reported_only_on_request(segmenter, tmp_path):
    path = write_image(tmp_path / "a.png")
    assert predict_one(segmenter, path).regions is next(stream(segmenter, path)).regions is None
    for record in (
        predict_one(segmenter, path, regions=True),
        *stream(segmenter, path, regions=True),
    ):
        assert [region.name for region in record.regions] == ["blue", "red", "green"]
        assert record.regions[1].box_xywh == (0, 0, 32, 24)


def test_command_prints_regions_of_roi_with_smoothing(tmp_path):
    write_image(tmp_path / "a.png")
    write_video(tmp_path / "b.mp4", [0, 1, 2])
    options = "--regions", "--roi", "16,8,40,24", "--smooth", "--size", "native"
    run = run_command("a.png", "b.mp4", *options, cwd=tmp_path)
    assert (run.returncode, run.stderr) == (0, "")
    *lines, summary = map(json.loads, run.stdout.splitlines())
    assert summary["frames"] == 3
    assert [sum(region["area"] for region in line["regions"]) for line in lines] == [40 * 24] * 4


@pytest.mark.parametrize("source_name", ["frames", "a.mkv"])
def test_smoothing_reduces_flicker(segmenter, tmp_path, monkeypatch, source_name):
    noise = np.random.default_rng(0).integers(0, 8, (8, 48, 64, 3))
    images = (noise + np.array([103, 100, 0])).astype(np.uint8)
    monkeypatch.setattr("prediction.video_helpers.draw_test_image", lambda _, index: images[index])
    for index in range(8):
        write_image(tmp_path / f"frames/{index}.png", index)
    write_video(tmp_path / "a.mkv", list(range(8)), codec="ffv1", pixel_format="bgr0")

    def measure_flicker(**options):
        out = tmp_path / f"out-{options['smooth']}"
        collect_outcomes(segmenter, tmp_path / source_name, out, frame_labels=True, **options)
        written = np.array([Image.open(path) for path in sorted(out.glob("labels/**/*.png"))])
        frames = stream(segmenter, tmp_path / source_name, **options)
        assert np.array_equal(written, [frame.result.labels for frame in frames])
        return (written[4:] != written[3:-1]).mean()

    assert measure_flicker(smooth=True) < measure_flicker(smooth=False) / 2


def test_background_stays_clear_in_image_and_video_overlays(make_segmenter, segmenter, tmp_path):
    segmenter = make_segmenter(classes=("red", "green", "background", *segmenter.classes[3:]))
    image_path = write_image(tmp_path / "a.png", size_hw=(96, 128))
    video_path = write_video(tmp_path / "b.mp4", [0], size_hw=(96, 128))
    image = np.asarray(Image.open(predict_one(segmenter, image_path).files["overlay"]))
    (frame,) = read_frames(predict_one(segmenter, video_path).files["overlay"])
    for overlay in image, frame.to_ndarray(format="rgb24"):
        assert overlay[20, 100].tolist() == pytest.approx((40, 40, 200), abs=6)
        assert overlay[20, 20].tolist() == pytest.approx((225, 145, 20), abs=6)


def test_repeated_model_option_runs_every_model(tmp_path):
    write_image(tmp_path / "a.png")
    models = "--model", "camvid", "--model", "camvid-paper"
    run = run_command(".", *models, "--json", "--size", "native", cwd=tmp_path)
    lines = [json.loads(line) for line in run.stdout.splitlines()]
    assert [(line["model"], line["labels"]) for line in lines] == [
        ("camvid", "out/camvid/labels/a.png"),
        ("camvid-paper", "out/camvid-paper/labels/a.png"),
    ]
