"""Times each of eadnet's interfaces beside the same job done with OpenCV and OpenVINO.

docs/benchmarks.md gives the method and the results.
"""

import argparse
import ctypes
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import av
import cv2
import inputs
import numpy as np
import peers
from baseline import Baseline
from tables import add_result_options, report_result
from timing import PAUSE_SECONDS

import eadnet
from eadnet.datasets import open_dataset
from eadnet.evaluation import evaluate
from eadnet.export.c import export_c
from eadnet.model.geometry import get_working_size
from eadnet.prediction import predict

SIZES_WH = (320, 240), (640, 480), (1280, 720), (1920, 1080), (3840, 2160), (4000, 3000)
FULL_HD = 1920, 1080
C_SHIM = """
#include "eadnet.h"
int label(const uint8_t *pixels, int width, int height, int is_nv12, uint8_t *labels, int threads) {
    static eadnet_segmenter *segmenter;
    if (!segmenter) eadnet_create(&segmenter, threads);
    return eadnet_segment(segmenter, pixels, width, height, is_nv12 ? width : 3 * width,
                          is_nv12 ? EADNET_NV12 : EADNET_RGB, labels, width);
}
"""

Work = Callable[[Path], object]
"""Runs a job. Its argument is an empty output directory."""


@dataclass(frozen=True)
class Job:
    name: str
    size_wh: tuple[int, int]
    run_eadnet: Work
    run_baseline: Work
    image_count: int = 1
    round_count: int = 5


class Suite:
    """Each `make_*_jobs` method yields the jobs of one interface."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._cache = options, options.cache
        self._segmenter = eadnet.load(options.model, threads=options.threads)
        self._graph = peers.export_eadnet_graph(options.model, options.cache)
        self._baseline = cache(Baseline)

    def make_call_jobs(self) -> Iterator[Job]:
        for size_wh in SIZES_WH:
            yield from self._make_size_jobs(size_wh)

    def make_c_jobs(self) -> Iterator[Job]:
        with tempfile.TemporaryDirectory() as scratch:
            directory = Path(scratch, "c")
            export_c(self._options.model, directory)
            (directory / "shim.c").write_text(C_SHIM)
            link = "cc -shared -fPIC shim.c weights.c libeadnet.a -pthread -o shim.so"
            subprocess.run(link.split(), cwd=directory, check=True)
            library = ctypes.CDLL(directory / "shim.so")
        for size_wh in SIZES_WH:
            yield self._make_c_job(library, size_wh, is_nv12=False)
        for size_wh in FULL_HD, (3840, 2160):
            yield self._make_c_job(library, size_wh, is_nv12=True)

    def make_photo_jobs(self) -> Iterator[Job]:
        for size_wh in (640, 480), FULL_HD, (4000, 3000):
            yield self._make_command_job(size_wh)

    def make_directory_jobs(self) -> Iterator[Job]:
        paths, baseline = inputs.write_photos(self._cache, FULL_HD, 48), self._get_baseline(FULL_HD)
        yield Job(
            "predict, directory of JPEGs",
            FULL_HD,
            lambda out: predict(self._segmenter, paths[0].parent, out),
            lambda out: baseline.predict_images(paths, out),
            len(paths),
            round_count=3,
        )

    def make_video_jobs(self) -> Iterator[Job]:
        path = self._options.video or inputs.write_video(self._cache, 90)
        with av.open(path) as file:
            stream = file.streams.video[0]
            size_wh, frames = (stream.cctx.width, stream.cctx.height), stream.frames
        baseline = self._get_baseline(size_wh)
        yield Job(
            "predict, video",
            size_wh,
            lambda out: predict(self._segmenter, path, out),
            lambda out: baseline.predict_video(path, out),
            frames,
            round_count=3,
        )

    def make_eval_jobs(self) -> Iterator[Job]:
        pairs, baseline = inputs.write_dataset(self._cache, 60), self._get_baseline((480, 360))
        yield Job(
            "eval, with its check",
            (480, 360),
            lambda _: evaluate(self._segmenter, open_dataset(pairs[0][0].parents[1]), "all"),
            lambda _: baseline.evaluate(pairs, len(self._segmenter.classes)),
            len(pairs),
            round_count=3,
        )

    def _make_size_jobs(self, size_wh: tuple[int, int]) -> Iterator[Job]:
        image, eadnet_side, baseline_side = (
            np.asarray(next(inputs.render_frames(size_wh, 1))),
            self._segmenter,
            self._get_baseline(size_wh),
        )
        yield Job(
            "labels",
            size_wh,
            lambda _: eadnet_side(image).labels,
            lambda _: baseline_side.compute_labels(image),
        )
        yield Job(
            "confidence",
            size_wh,
            lambda _: eadnet_side(image).confidence,
            lambda _: baseline_side.compute_confidence(image),
        )
        yield Job(
            "overlay",
            size_wh,
            lambda _: eadnet_side(image).overlay(),
            lambda _: baseline_side.draw_overlay(image),
        )

    def _make_c_job(self, library: ctypes.CDLL, size_wh: tuple[int, int], *, is_nv12: bool) -> Job:
        image, baseline_side = (
            np.asarray(next(inputs.render_frames(size_wh, 1))),
            self._get_baseline(size_wh),
        )
        labels = np.empty(image.shape[:2], np.uint8)
        if is_nv12:
            image = av.VideoFrame.from_ndarray(image, "rgb24").to_ndarray(format="nv12")

        def run_eadnet(_: Path) -> None:
            if library.label(image.ctypes, *size_wh, is_nv12, labels.ctypes, self._options.threads):
                raise RuntimeError("eadnet_segment failed")

        def run_baseline(_: Path) -> None:
            pixels = cv2.cvtColor(image, cv2.COLOR_YUV2RGB_NV12) if is_nv12 else image
            baseline_side.compute_labels(pixels)

        return Job("C library, NV12" if is_nv12 else "C library", size_wh, run_eadnet, run_baseline)

    def _make_command_job(self, size_wh: tuple[int, int]) -> Job:
        (path,) = inputs.write_photos(self._cache, size_wh, 1)
        eadnet_side = ["-m", "eadnet", "predict", path, "--model", self._options.model, "--out"]
        baseline_side = [
            Path(__file__).with_name("baseline.py"),
            json.dumps(self._get_settings(size_wh)),
            path,
        ]

        def run_python(*arguments: object) -> None:
            subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)

        name = "predict, one photo, start to exit"
        return Job(
            name,
            size_wh,
            lambda out: run_python(*eadnet_side, out),
            lambda out: run_python(*baseline_side, out),
            round_count=3,
        )

    def _get_baseline(self, size_wh: tuple[int, int]) -> Baseline:
        return self._baseline(*self._get_settings(size_wh))

    def _get_settings(self, size_wh: tuple[int, int]) -> tuple:
        working_hw = get_working_size(size_wh[::-1], self._segmenter.size)
        threads, colors = self._options.threads, self._segmenter.colours
        return str(self._graph), working_hw, threads, self.peer_precision, colors

    @cached_property
    def peer_precision(self) -> str:
        """The requested precision, or by default OpenVINO's fastest on this CPU."""
        if self._options.peer_precision:
            return self._options.peer_precision
        image, times = np.zeros((360, 640, 3), np.uint8), {}
        for precision in peers.list_native_precisions():
            run = peers.make_openvino_runner(
                self._graph, (360, 640), self._options.threads, precision
            )
            times[precision] = min(measure_seconds(lambda _, run=run: run(image)) for _ in range(5))
        return min(times, key=times.get)


def measure_seconds(work: Work) -> float:
    with tempfile.TemporaryDirectory() as out:
        time.sleep(PAUSE_SECONDS)
        start = time.perf_counter()
        work(Path(out))
        return time.perf_counter() - start


def measure_job(job: Job) -> tuple:
    """Return a table row with the medians of rounds that alternate between the two sides."""
    sides = job.run_eadnet, job.run_baseline
    rounds = [tuple(map(measure_seconds, sides)) for _ in range(job.round_count)]
    eadnet_ms, baseline_ms = (
        1000 * statistics.median(seconds) / job.image_count for seconds in zip(*rounds, strict=True)
    )
    size, speedup = "{}x{}".format(*job.size_wh), round(baseline_ms / eadnet_ms, 2)
    return job.name, size, round(eadnet_ms, 1), round(baseline_ms, 1), speedup


def main() -> None:
    interfaces = ["call", "c", "photo", "directory", "video", "eval"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=interfaces, default=interfaces)
    parser.add_argument("--model", default="camvid")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--peer-precision", help="OpenVINO's; by default its fastest")
    parser.add_argument("--video", type=Path, help="an MP4 of your own")
    parser.add_argument("--cache", type=Path, default=Path("build/benchmarks"))
    add_result_options(parser)
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)

    suite = Suite(options)
    rows = [
        measure_job(job)
        for interface in options.only
        for job in getattr(suite, f"make_{interface}_jobs")()
    ]
    precision = eadnet.load(options.model).precision
    print(f"Milliseconds an image: eadnet in {precision}, OpenVINO in {suite.peer_precision}")
    report_result(options, ("Job", "Size", "eadnet", "Baseline", "Speedup"), rows)


if __name__ == "__main__":
    main()
