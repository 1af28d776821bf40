"""Helpers that write and read small videos, and run `predict`."""

import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from eadnet.prediction import PredictOptions, predict

COMMAND = [sys.executable, "-m", "eadnet", "predict"]


def run_command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )


def collect_outcomes(segmenter, sources, out, **options):
    outcomes = []
    predict(segmenter, sources, out, PredictOptions(**options), on_outcome=outcomes.append)
    return outcomes


def list_files(directory):
    return sorted(p.relative_to(directory).as_posix() for p in directory.rglob("*") if p.is_file())


def draw_test_image(size_hw=(48, 64), number=0):
    """Return a blue image with a red top left quarter and a green bar at column `number`."""
    height, width = size_hw
    image = np.full((height, width, 3), (40, 40, 200), np.uint8)
    image[: height // 2, : width // 2] = 200, 40, 40
    image[-height // 4 :, number % width : number % width + 8] = 40, 200, 40
    return image


def write_video(
    path,
    times=None,
    *,
    rate=30,
    size_hw=(48, 64),
    codec="libx264",
    pixel_format="yuv420p",
    audio_codec=None,
    sample_rate=48000,
    configure_stream=lambda stream: None,
    **container_options,
):
    """Write frames at `times`, in seconds, and a 1 s tone if `audio_codec` is given."""
    times = times or [Fraction(index) / rate for index in range(30)]
    tick = 1 / Fraction(rate) if path.suffix in (".avi", ".h264", ".mpg") else Fraction(1, 90000)
    with av.open(f"file:{path}", "w", container_options=container_options) as file:
        video = file.add_stream(codec, rate)
        (video.cctx.height, video.cctx.width), video.cctx.pix_fmt = size_hw, pixel_format
        video.codec_context.time_base = tick
        configure_stream(video)
        if audio_codec:
            track = file.add_stream(audio_codec, sample_rate, layout="mono")
            wave = np.sin(np.arange(sample_rate) * 2 * np.pi * 440 / sample_rate)[None] / 2
            tone = av.AudioFrame.from_ndarray(wave.astype(np.float32), "flt", "mono")
            tone.rate, tone.time_base, tone.pts = (
                sample_rate,
                Fraction(1, sample_rate),
                int(times[0] * sample_rate),
            )
            file.mux(track.encode(tone) + track.encode())
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(draw_test_image(size_hw, number))
            frame = frame.reformat(
                format=pixel_format,
                dst_colorspace="itu709" if video.cctx.colorspace == 1 else None,
                dst_color_range=video.cctx.color_range,
            )
            frame.pts, frame.time_base = round(time / tick), tick
            file.mux(video.encode(frame))
        file.mux(video.encode())
    return path


def read_frames(path):
    with av.open(f"file:{path}") as file:
        return list(file.decode(video=0))


def read_timestamps(path):
    return [frame.pts * frame.time_base for frame in read_frames(path)]


def predict_one(segmenter, path, **options):
    """Return the only outcome of `path`, whose results go to "out" beside it."""
    (outcome,) = collect_outcomes(segmenter, path, path.parent / "out", **options)
    return outcome


def write_image(path, number=0, size_hw=(48, 64), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(draw_test_image(size_hw, number)).save(path, **options)
    return path
