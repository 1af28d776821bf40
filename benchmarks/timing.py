"""Times several runners in alternation."""

import statistics
import time
from dataclasses import dataclass, field

import numpy as np
import peers

PAUSE_SECONDS = 0.02
"""Lets one runtime's threads stop spinning before the next runtime is timed."""
MAX_WARM_UP_MS = 100
"""A runner that is slower than this is warmed up only in the first round."""


@dataclass
class Entry:
    network: str
    runtime: str
    precision: str
    run: peers.Runner
    image: np.ndarray
    times_ms: list[float] = field(default_factory=list)

    @property
    def latency_ms(self) -> float:
        return statistics.median(self.times_ms)


def measure_entries(entries: list[Entry], round_count: int) -> None:
    """Time each entry once in each round, so that noise affects all entries alike."""
    for round_index in range(round_count):
        for entry in entries:
            time.sleep(PAUSE_SECONDS)
            if round_index == 0 or entry.latency_ms < MAX_WARM_UP_MS:
                entry.run(entry.image)
            start_time = time.perf_counter()
            entry.run(entry.image)
            entry.times_ms.append(1000 * (time.perf_counter() - start_time))
