import json
import subprocess
import sys
from fractions import Fraction
from itertools import accumulate

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from prediction.video_helpers import (
    collect_outcomes,
    draw_test_image,
    list_files,
    predict_one,
    read_frames,
    read_timestamps,
    run_command,
    write_video,
)

from eadnet import ImageError
from eadnet.prediction import PredictOptions, predict, stream


def test_overlay_is_h264_yuv420p_with_index_first(segmenter, tmp_path):
    outcome = predict_one(segmenter, write_video(tmp_path / "12:30 drive.mp4"))
    assert list_files(tmp_path / "out") == ["overlays/12:30 drive.mp4"]
    assert (outcome.frames, outcome.dropped, outcome.error) == (30, 0, None)
    with av.open(outcome.files["overlay"]) as file:
        video = file.streams.video[0].cctx
        assert (video.codec.name, video.pix_fmt, file.duration) == ("h264", "yuv420p", 1_000_000)
    data = outcome.files["overlay"].read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "tags"),
    [
        ("a.mp4", "libx264", "yuv420p", {}),
        ("a.mp4", "libx264", "yuv420p", {"colorspace": 1, "color_range": 1}),
        ("a.mp4", "libx264", "yuv420p", {"colorspace": 1, "color_range": 2}),
        ("a.mkv", "libx264", "yuv422p10le", {}),
        ("a.avi", "mjpeg", "yuvj420p", {}),
        ("a.mov", "png", "rgb24", {}),
        ("a.webm", "libvpx-vp9", "yuv420p", {}),
    ],
)
def test_video_overlay_colors_match_image_overlay(
    segmenter, tmp_path, name, codec, pixel_format, tags
):
    def tag(video):
        for key, value in tags.items():
            setattr(video.cctx, key, value)

    path = write_video(
        tmp_path / name,
        [0],
        size_hw=(240, 320),
        codec=codec,
        pixel_format=pixel_format,
        configure_stream=tag,
    )
    overlay = read_frames(predict_one(segmenter, path).files["overlay"])[0].to_ndarray(
        format="rgb24"
    )
    expected = segmenter(draw_test_image((240, 320))).overlay().astype(int)
    for point in (60, 80), (60, 240):
        assert np.abs(overlay[point] - expected[point]).max() <= 5
    assert overlay[-2, 2].max() < 60  # The legend's dark panel.


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_rotated_video_gets_upright_results(segmenter, tmp_path, quarter_turns, mirrored):
    path = write_video(
        tmp_path / "phone.mp4",
        [0, Fraction(1, 30)],
        configure_stream=lambda video: video.set_display_rotation(
            90 * quarter_turns, hflip=mirrored
        ),
    )
    outcome = predict_one(segmenter, path, frame_labels=True)
    expected = np.rot90(draw_test_image().argmax(2), quarter_turns)[:, :: -1 if mirrored else 1]
    labels = np.asarray(Image.open(outcome.files["labels"] / "000000.png"))
    assert (labels == expected).mean() > 0.95
    frame = read_frames(outcome.files["overlay"])[0]
    assert (frame.height, frame.width, frame.rotation) == (*expected.shape, 0)
    assert read_timestamps(outcome.files["overlay"]) == read_timestamps(path)


@pytest.mark.parametrize("size_hw", [(1, 1), (47, 64), (48, 63), (135, 241)])
def test_an_odd_side_is_padded_in_the_overlay_only(segmenter, tmp_path, size_hw):
    path = write_video(tmp_path / "odd.mkv", [0], size_hw=size_hw, codec="ffv1")
    outcome = predict_one(segmenter, path, frame_labels=True, confidence=True)
    for kind in "labels", "confidence":
        assert Image.open(outcome.files[kind] / "000000.png").size == size_hw[::-1]
    (frame,) = read_frames(outcome.files["overlay"])
    assert (frame.height, frame.width) == tuple(side + side % 2 for side in size_hw)


def test_overlay_keeps_pixel_aspect(segmenter, tmp_path):
    def set_pixel_aspect(video):
        video.codec_context.sample_aspect_ratio = Fraction(4, 3)

    outcome = predict_one(
        segmenter, write_video(tmp_path / "hdv.mp4", configure_stream=set_pixel_aspect)
    )
    with av.open(outcome.files["overlay"]) as file:
        assert file.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


@settings(max_examples=10)
@given(st.lists(st.integers(1, 900), min_size=1, max_size=12), st.sampled_from(["mp4", "mkv"]))
def test_a_variable_rate_keeps_its_timestamps(segmenter, tmp_path_factory, gaps_ms, suffix):
    times = [Fraction(time, 1000) for time in accumulate([0, *gaps_ms])]
    path = write_video(tmp_path_factory.mktemp("vfr") / f"a.{suffix}", times)
    outcome = predict_one(segmenter, path)
    assert outcome.error is None
    assert read_timestamps(outcome.files["overlay"]) == read_timestamps(path)


@pytest.mark.parametrize("suffix", ["mp4", "ts", "avi", "h264"])
def test_a_fractional_rate_is_kept(segmenter, tmp_path, suffix):
    rate = Fraction(30000, 1001)
    outcome = predict_one(segmenter, write_video(tmp_path / f"a.{suffix}", rate=rate))
    assert outcome.error is None
    start = read_timestamps(tmp_path / "a.ts")[0] if suffix == "ts" else 0
    expected = [float(start + index / rate) for index in range(30)]
    assert list(map(float, read_timestamps(outcome.files["overlay"]))) == pytest.approx(
        expected, abs=1e-5
    )


def test_broadcast_clock_is_moved_to_zero_and_continued_after_restart(segmenter, tmp_path):
    times = [7200 + Fraction(index, 30) for index in range(30)]
    part = write_video(tmp_path / "a.ts", times, audio_codec="aac").read_bytes()
    (tmp_path / "a.ts").write_bytes(part + part)
    times = read_timestamps(predict_one(segmenter, tmp_path / "a.ts").files["overlay"])
    assert len(times) == 60
    assert 0 <= times[0] < 0.1
    assert times[-1] - times[0] == pytest.approx(59 / 30, abs=0.01)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "aac"),
        ("a.ts", "aac"),
        ("a.mkv", "libopus"),
        ("a.avi", "libmp3lame"),
        ("a.mov", "pcm_s16le"),
        ("a.avi", "pcm_s16le"),
        ("a.mkv", "ac3"),
    ],
)
def test_audio_is_kept(segmenter, tmp_path, name, codec):
    outcome = predict_one(segmenter, write_video(tmp_path / name, audio_codec=codec))
    assert outcome.error is None
    with av.open(outcome.files["overlay"]) as file:
        assert file.streams.audio[0].cctx.codec.canonical_name in ("aac", "opus", "mp3")
        wave = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    assert len(wave) / 48000 == pytest.approx(1, abs=0.08)
    assert np.abs(np.fft.rfft(wave, 48000)).argmax() == 440


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_truncated_video_keeps_its_frames_and_reports_error(
    make_segmenter, tmp_path, suffix, threads
):
    options = {"movflags": "faststart"} if suffix == "mp4" else {}
    path = write_video(tmp_path / f"a.{suffix}", [Fraction(i, 30) for i in range(300)], **options)
    with av.open(path) as file:
        packets = [packet for packet in file.demux() if packet.size]
    path.write_bytes(path.read_bytes()[: packets[150].pos + 6])
    segmenter = make_segmenter(threads=threads)
    outcome = predict_one(segmenter, path)
    assert outcome.frames == len(read_frames(outcome.files["overlay"])) == 150
    assert "truncated; 150 frames" in outcome.error
    received = []
    with pytest.raises(ImageError, match="truncated"):
        received.extend(frame.index for frame in stream(segmenter, path))
    assert received == list(range(150))


def test_non_utf8_metadata_is_ignored(segmenter, tmp_path):
    path = write_video(
        tmp_path / "a.mkv", configure_stream=lambda video: video.metadata.update(title="cafX")
    )
    path.write_bytes(path.read_bytes().replace(b"cafX", b"caf\xe9"))
    assert b"caf\xe9" in path.read_bytes()
    outcome = predict_one(segmenter, path)
    assert (outcome.frames, outcome.error) == (30, None)


def test_damaged_audio_keeps_every_video_frame(segmenter, tmp_path):
    path = write_video(tmp_path / "a.mkv", audio_codec="ac3")
    with av.open(path) as file:
        packet = bytes(list(file.demux(audio=0))[15])
    path.write_bytes(path.read_bytes().replace(packet, bytes(len(packet))))
    assert "audio is damaged; 30 frames" in predict_one(segmenter, path).error


def test_overlay_keeps_first_frame_size(segmenter, tmp_path):
    parts = [write_video(tmp_path / "a.ts", size_hw=hw).read_bytes() for hw in ((48, 64), (96, 80))]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    frames = read_frames(predict_one(segmenter, tmp_path / "a.ts").files["overlay"])
    assert [(frame.height, frame.width) for frame in frames] == [(48, 64)] * 60


def test_invalid_videos_are_reported_and_leave_no_file(segmenter, tmp_path):
    encoded = write_video(tmp_path / "good.mp4").read_bytes()
    (tmp_path / "cut.mp4").write_bytes(encoded[: encoded.index(b"moov") - 20])
    (tmp_path / "empty.mkv").touch()
    (tmp_path / "text.avi").write_text("no video")
    outcomes = collect_outcomes(segmenter, [tmp_path, tmp_path / "gone.mp4"], tmp_path / "out")
    failed = [outcome for outcome in outcomes if outcome.error]
    assert [outcome.error.split(":")[0] for outcome in failed] == [
        str(tmp_path / name) for name in ("cut.mp4", "empty.mkv", "text.avi", "gone.mp4")
    ]
    assert list_files(tmp_path / "out") == ["overlays/good.mp4"]


def test_file_drops_no_frame_with_slow_model(make_segmenter, tmp_path):
    frames = list(stream(make_segmenter(0.05, threads=4), write_video(tmp_path / "a.mp4")))
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(30) / 30)
    bar_positions = [np.flatnonzero(frame.result.labels[-3] == 1).mean() for frame in frames]
    assert bar_positions == pytest.approx(np.arange(30) + 3.5, abs=1.6)


def test_an_interrupted_video_is_playable(segmenter, tmp_path):
    def interrupt(frame):
        if frame.index == 12:
            raise KeyboardInterrupt

    path, options = (
        write_video(tmp_path / "a.mp4", audio_codec="aac"),
        PredictOptions(frame_labels=True),
    )
    outcomes = []
    with pytest.raises(KeyboardInterrupt):
        predict(
            segmenter,
            path,
            tmp_path / "out",
            options,
            on_frame=interrupt,
            on_outcome=outcomes.append,
        )
    assert "stopped early; 12 frames" in outcomes[0].error
    assert read_timestamps(tmp_path / "out/overlays/a.mp4") == read_timestamps(path)[:12]
    assert list_files(tmp_path / "out/labels/a") == [f"{index:06d}.png" for index in range(12)]


def test_identical_results_are_reused_and_different_ones_numbered(segmenter, tmp_path):
    path = write_video(tmp_path / "a.mp4")
    names = [
        predict_one(segmenter, path, frame_labels=True, seconds=seconds).files["labels"].name
        for seconds in (None, None, 0.5)
    ]
    assert names == ["a", "a", "a-2"]
    assert len(read_frames(tmp_path / "out/overlays/a-2.mp4")) == 15


def test_the_command_prints_a_line_for_each_frame(tmp_path):
    write_video(tmp_path / "a.mp4")
    run = run_command("a.mp4", "--json", "--size", "native", cwd=tmp_path)
    *frames, summary = map(json.loads, run.stdout.splitlines())
    assert (run.returncode, run.stderr) == (0, "")
    assert [line["frame"] for line in frames] == list(range(30))
    assert sum(frames[0]["shares"].values()) == pytest.approx(1, abs=1e-4)
    assert (summary["overlay"], summary["frames"]) == ("out/overlays/a.mp4", 30)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the size of files")
def test_full_disk_before_first_fragment_leaves_no_file(tmp_path):
    import resource

    write_video(tmp_path / "a.mp4")
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))  # noqa: E731
    run = run_command("a.mp4", "--size", "native", cwd=tmp_path, preexec_fn=limit)
    assert run.returncode == 1
    assert run.stderr == "error: a.mp4: its results cannot be written: File too large.\n"
    assert list_files(tmp_path / "out") == []


def test_missing_pyav_error_names_the_extra(tmp_path):
    code = "import sys; sys.modules['av'] = None; from eadnet.cli import main; main()"
    run = subprocess.run(
        [sys.executable, "-c", code, "predict", "a.mp4"], capture_output=True, cwd=tmp_path
    )
    assert run.returncode == 1
    assert b"'video' extra" in run.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_constant_over_long_video(segmenter, tmp_path):
    from pathlib import Path

    times = [Fraction(index, 30) for index in range(1500)]
    path, pages = write_video(tmp_path / "long.mp4", times), {}

    def measure(frame):
        pages[frame.index] = int(Path("/proc/self/statm").read_text().split()[1])

    predict(segmenter, path, tmp_path / "out", on_frame=measure)
    # The median ignores a single jump, such as a new malloc arena. A leak grows in every interval.
    growth_bytes = 4096 * np.diff([pages[index] for index in range(200, 1500, 100)])
    assert np.median(growth_bytes) < 200e3  # Keeping 100 frames would take 900 kB.
