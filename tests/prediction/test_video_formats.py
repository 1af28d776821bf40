"""Videos whose audio, shape or colors need conversion, and failures while writing."""

import json
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc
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

from eadnet.media.video import writer
from eadnet.model.bands import Bands
from eadnet.prediction import stream, videos


def read_audio_spans(path):
    """Return the start and the duration, in seconds, of each decoded audio frame."""
    with av.open(path) as file:
        return np.array([(f.time, f.samples / f.sample_rate) for f in file.decode(audio=0)]).T


def write_lossless_frame(path, frame):
    with av.open(path, "w") as file:
        video = file.add_stream("ffv1", 30)
        context = video.codec_context
        context.width, context.height, context.pix_fmt = (
            frame.width,
            frame.height,
            frame.format.name,
        )
        for tag in "colorspace", "color_range", "color_trc", "color_primaries":
            setattr(context, tag, getattr(frame, tag))
        file.mux(video.encode(frame) + video.encode())
    return path


def encode_hdr(image, transfer):
    """Return an sRGB image as a 10-bit BT.2020 frame, with white at 203 cd/m2 as in BT.2408."""
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    nits = 203 * (image / 255) ** 2.4 @ np.transpose(to_bt2020)
    if transfer == ColorTrc.SMPTE2084:
        power = (nits / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        luminance = (nits @ [0.2627, 0.678, 0.0593])[..., None] / 1000
        scene = nits / 1000 * luminance ** (-1 / 6)
        logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene < 1 / 12, np.sqrt(3 * scene), logarithmic)
    frame = av.VideoFrame.from_ndarray((signal * 65535).astype(np.uint16), "rgb48le")
    frame = frame.reformat(
        format="yuv420p10le", dst_colorspace=Colorspace.BT2020, dst_color_range=1
    )
    frame.colorspace, frame.color_trc, frame.color_primaries = 9, transfer, ColorPrimaries.BT2020
    return frame


@pytest.mark.parametrize(
    ("name", "codec", "sample_rate"),
    [("a.avi", "libmp3lame", 8000), ("a.mkv", "libmp3lame", 11025), ("a.avi", "pcm_mulaw", 8000)],
)
def test_audio_that_mp4_refuses_is_transcoded(segmenter, tmp_path, name, codec, sample_rate):
    path = write_video(tmp_path / name, audio_codec=codec, sample_rate=sample_rate)
    outcome = predict_one(segmenter, path)
    assert (outcome.frames, outcome.error) == (30, None)
    assert 1 <= read_audio_spans(outcome.files["overlay"])[1].sum() < 1.5


@pytest.mark.parametrize("second_start_s", [0, 7200])
@pytest.mark.parametrize("second_sample_rate", [48000, 44100])
def test_joined_ts_keeps_all_audio_in_sync(segmenter, tmp_path, second_start_s, second_sample_rate):
    parts = []
    for start_s, rate in (0, 48000), (second_start_s, second_sample_rate), (0, 48000):
        times_s = [start_s + Fraction(index, 30) for index in range(30)]
        part = write_video(tmp_path / "a.ts", times_s, audio_codec="aac", sample_rate=rate)
        parts.append(part.read_bytes())
    part.write_bytes(b"".join(parts))
    outcome = predict_one(segmenter, part)
    assert (outcome.frames, outcome.error) == (90, None)
    starts_s, durations_s = read_audio_spans(outcome.files["overlay"])
    video_end_s = float(read_timestamps(outcome.files["overlay"])[-1])
    assert durations_s.sum() == pytest.approx(3.08, abs=0.08)
    assert starts_s[-1] == pytest.approx(video_end_s, abs=0.15)
    assert video_end_s < 3.25


@pytest.mark.parametrize("codecs", [(None, "aac"), ("mp2", None, "mp2")])
def test_audio_after_silent_part_of_joined_ts_is_in_sync(segmenter, tmp_path, codecs):
    parts = [write_video(tmp_path / "a.ts", audio_codec=codec).read_bytes() for codec in codecs]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    starts_s, _ = read_audio_spans(predict_one(segmenter, tmp_path / "a.ts").files["overlay"])
    assert starts_s[-1] == pytest.approx(len(codecs), abs=0.15)


def test_frame_of_new_size_is_segmented_in_its_own_shape(segmenter, tmp_path):
    sizes_hw = (96, 128), (96, 48)
    parts = [write_video(tmp_path / "a.ts", size_hw=hw).read_bytes() for hw in sizes_hw]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    shapes = [frame.result.labels.shape for frame in stream(segmenter, tmp_path / "a.ts")]
    assert shapes == [sizes_hw[0]] * 30 + [sizes_hw[1]] * 30
    overlay_path = predict_one(segmenter, tmp_path / "a.ts", opacity=0).files["overlay"]
    row = read_frames(overlay_path)[-1].to_ndarray(format="rgb24")[10]
    assert np.flatnonzero(row.max(1) > 100)[[0, -1]] == pytest.approx([40, 87], abs=1)


@pytest.mark.parametrize(
    ("pixel_aspect", "quarter_turns", "expected_hw"),
    [(Fraction(2), 0, (48, 128)), (Fraction(3, 4), 0, (64, 64)), (Fraction(2), 1, (128, 48))],
)
def test_non_square_pixels_are_segmented_at_display_size(
    segmenter, tmp_path, pixel_aspect, quarter_turns, expected_hw
):
    def configure(video):
        video.codec_context.sample_aspect_ratio = pixel_aspect
        video.set_display_rotation(90 * quarter_turns)

    (frame,) = stream(segmenter, write_video(tmp_path / "a.mp4", [0], configure_stream=configure))
    assert frame.result.labels.shape == frame.image.shape[:2] == expected_hw


@pytest.mark.parametrize("transfer", [ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67])
def test_hdr_is_converted_to_sdr(make_segmenter, tmp_path, transfer):
    segmenter, expected = make_segmenter(threads=1), draw_test_image((96, 128))
    path = write_lossless_frame(tmp_path / "a.mkv", encode_hdr(expected, transfer))
    (frame,) = stream(segmenter, path)
    (overlay,) = read_frames(predict_one(segmenter, path, opacity=0).files["overlay"])
    assert overlay.color_trc == ColorTrc.BT709
    for actual in frame.image, overlay.to_ndarray(format="rgb24"):
        assert np.abs(actual[20, [20, 100]] - expected[20, [20, 100]].astype(int)).max() <= 10


def test_16_bit_gray_video_reaches_model_as_raw_samples(make_segmenter, tmp_path):
    samples = np.linspace(7000, 7255, 64).astype(np.uint16)[None].repeat(48, 0)
    path = write_lossless_frame(tmp_path / "a.mkv", av.VideoFrame.from_ndarray(samples, "gray16le"))
    segmenter = make_segmenter(bands=Bands("uint16", ((7000, 7255),)))
    (frame,) = stream(segmenter, path)
    assert np.array_equal(frame.image[..., 0], samples - 7000)
    (overlay,) = read_frames(predict_one(segmenter, path, opacity=0).files["overlay"])
    assert overlay.to_ndarray(format="gray")[5, [2, 61]].tolist() == pytest.approx([8, 247], abs=8)


@pytest.mark.parametrize("failing_name", ["open_reader", "VideoWriter", "write_label_maps"])
def test_unexpected_exception_does_not_stop_other_sources(
    segmenter, tmp_path, monkeypatch, failing_name
):
    original, failures = getattr(videos, failing_name), [ZeroDivisionError("unexpected")]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return original(*arguments)

    monkeypatch.setattr(videos, failing_name, fail_once)
    paths = [write_video(tmp_path / name, [0]) for name in ("a.mp4", "b.mp4")]
    outcomes = collect_outcomes(segmenter, paths, tmp_path / "out")
    assert [o.error for o in outcomes] == [f"{paths[0]}: ZeroDivisionError: unexpected.", None]
    assert list_files(tmp_path / "out") == ["overlays/b.mp4"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the size of files")
def test_full_disk_keeps_finished_frames(tmp_path):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    write_video(tmp_path / "a.mp4", [Fraction(i, 30) for i in range(300)])
    arguments = "a.mp4", "--size", "native", "--json", "--frame-labels"
    run = run_command(*arguments, cwd=tmp_path, preexec_fn=limit_file_size)
    summary = json.loads(run.stdout.splitlines()[-1])
    assert run.returncode == 1
    assert f"File too large; {summary['frames']} frames were kept" in run.stderr
    assert 15 <= summary["frames"] == len(read_frames(tmp_path / summary["overlay"])) < 300
    assert len(list_files(tmp_path / "out")) == summary["frames"] + 1


def test_overlay_is_kept_without_space_for_its_index(segmenter, tmp_path, monkeypatch):
    def fail(path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer, "_remux_with_index", fail)
    outcome = predict_one(segmenter, write_video(tmp_path / "a.mp4"))
    assert (len(read_frames(outcome.files["overlay"])), outcome.error) == (30, None)
