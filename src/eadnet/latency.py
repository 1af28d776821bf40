"""Measures a segmenter's latency on this machine."""

import time
import warnings
from dataclasses import dataclass

import numpy as np

from eadnet.inputs import load_sample_for
from eadnet.model.file import Model
from eadnet.model.weights import count_macs
from eadnet.segmenter import Segmenter

MIN_RUN_COUNT = 3


@dataclass(frozen=True)
class Latency:
    """The time from an array in memory to its labels. `gmac` is None for an ONNX file."""

    image_hw: tuple[int, int]
    working_hw: tuple[int, int]
    gmac: float | None
    runs: int
    median_ms: float
    p95_ms: float

    @property
    def fps(self) -> float:
        return 1000 / self.median_ms


def measure_latency(segmenter: Segmenter, image_hw: tuple[int, int], seconds: float = 1) -> Latency:
    """Time `segmenter` for about `seconds` on the bundled sample, resized to `image_hw`."""
    model = segmenter.model
    # Writable, as a camera's buffer is, so that the time includes the segmenter's copy.
    samples = load_sample_for(model.bands, image_hw).copy()
    with warnings.catch_warnings(action="ignore"):  # The sample's scale does not affect its time.
        segmenter(samples)  # The first call allocates the workspace.
        timestamps = [time.perf_counter()]
        while len(timestamps) <= MIN_RUN_COUNT or timestamps[-1] - timestamps[0] < seconds:
            segmenter(samples)
            timestamps.append(time.perf_counter())
    durations_ms = 1000 * np.diff(timestamps)
    median_ms, p95_ms = np.percentile(durations_ms, [50, 95]).tolist()
    working_hw = segmenter.get_working_size(image_hw)
    gmac = count_macs(model.architecture, working_hw) / 1e9 if isinstance(model, Model) else None
    return Latency(image_hw, working_hw, gmac, len(durations_ms), median_ms, p95_ms)
