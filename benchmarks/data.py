"""Measures how the time and memory of `eadnet data` and `eadnet eval` grow with the image count."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from tables import add_result_options, report_result

from eadnet.media.scene import CLASSES, draw_scene

SIZE_HW = 48, 64
IMAGE_COUNTS = 2_000, 20_000
COMMANDS = ["data"], ["eval", "--size", "native"]


def write_dataset(root: Path, image_count: int) -> Path:
    """Write tiny images, so that the cost of each file outweighs the cost of its pixels."""
    if (root / "classes.txt").exists():
        return root
    scene, generator = draw_scene(0, SIZE_HW), np.random.default_rng(0)
    for name in "images", "masks":
        (root / "test" / name).mkdir(parents=True, exist_ok=True)
    for index in range(image_count):
        image = scene.image ^ generator.integers(0, 8, scene.image.shape, np.uint8)
        Image.fromarray(image).save(root / f"test/images/{index:05}.jpg")
        Image.fromarray(scene.labels).save(root / f"test/masks/{index:05}.png")
    (root / "classes.txt").write_text("\n".join(CLASSES))
    return root


def measure_command(*arguments: object) -> tuple[float, float, int]:
    """Return a command's seconds, mean number of busy cores, and peak memory in MB."""
    command = [sys.executable, "-m", "eadnet", *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    busy_cores = (usage.ru_utime + usage.ru_stime) / seconds
    return round(seconds, 1), round(busy_cores, 1), usage.ru_maxrss // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("build/benchmarks"))
    add_result_options(parser)
    args = parser.parse_args()
    rows = []
    for command in COMMANDS:
        for count in IMAGE_COUNTS:
            root = write_dataset(args.cache / f"tiny-{count}", count)
            rows.append((f"`{' '.join(command)}`", count, *measure_command(*command, root)))
    report_result(args, ("Command", "Images", "Seconds", "Busy cores", "Peak MB"), rows)


if __name__ == "__main__":
    main()
