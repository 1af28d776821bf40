"""Times `eadnet train --device cuda` in images a second, augmentation and update included.

    PYTHONPATH=src python benchmarks/gpu_training.py [--data DATA] [--baseline OTHER_RELEASE/src]

Each entry is a real run of the default recipe's full-size phase, in its own process. All warm up at
once, and are then timed in turn. The default data is 48 generated 960x720 images.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from eadnet.media.sample import SAMPLE_PATH
from eadnet.training.trainer import Budget, Phase, Recipe, Request, train

SOURCE_DIRECTORY = Path(__file__).resolve().parents[1] / "src"
CLASSES = ["sky", *(f"class_{index}" for index in range(1, 11))]
IMAGE_COUNT = 48
WARMUP_STEPS = 12
TIMING_SECONDS = 3
PROFILED_STEPS = 4
MESSAGE_PREFIX = "benchmark: "


def write_dataset(directory: Path) -> None:
    """The labels are quantized brightness, which gives classes of unequal frequency."""
    sample = np.asarray(Image.open(SAMPLE_PATH))
    for index in range(IMAGE_COUNT + 2):
        split, image = "train" if index < IMAGE_COUNT else "val", np.roll(sample, 19 * index, 1)
        labels = (image[..., 1].astype(int) * len(CLASSES) // 256).astype(np.uint8)
        labels = labels[::16, ::16].repeat(16, 0).repeat(16, 1)
        if split == "val":
            image, labels = image[::-1, ::-1].copy(), labels[::-1, ::-1].copy()
        for kind, array, suffix in (("images", image, "jpg"), ("masks", labels, "png")):
            (directory / kind / split).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(directory / kind / split / f"{index}.{suffix}")
    (directory / "classes.txt").write_text("\n".join(CLASSES))


def send_message(**fields: Any) -> None:
    print(MESSAGE_PREFIX + json.dumps(fields), flush=True)


def receive_message(process: subprocess.Popen[str]) -> dict[str, Any] | None:
    """Return the worker's next message, or None if it has exited."""
    for line in process.stdout:
        if line.startswith(MESSAGE_PREFIX):
            return json.loads(line.removeprefix(MESSAGE_PREFIX))
    return None


def time_steps(options: argparse.Namespace):
    """A generator that a run resumes after each step, with the step's status."""
    start_time = time.perf_counter()
    for _ in range(WARMUP_STEPS):
        yield
    synchronize(options.device)
    send_message(startup_s=round(time.perf_counter() - start_time, 1))
    input()
    start_time, step_count = time.perf_counter(), 0
    while time.perf_counter() < start_time + TIMING_SECONDS:
        status = yield
        step_count += 1
    synchronize(options.device)
    step_s = (time.perf_counter() - start_time) / step_count
    send_message(step_ms=1000 * step_s, images_per_s=options.batch / step_s, loss=status.loss)
    if options.cuda_graphs and options.device != "cpu":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(PROFILED_STEPS):
                yield
            synchronize(options.device)
        events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
        kernels = [(e.key, round(e.self_device_time_total / PROFILED_STEPS)) for e in events]
        send_message(kernels_us=kernels)
    sys.exit()


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()


def run_worker(options: argparse.Namespace) -> None:
    """Train through the public interface, which a baseline release has too."""
    recipe = Recipe(crop=options.crop, batch=options.batch, phases=(Phase(),))
    budget = Budget(epochs=100_000)
    request = Request(
        options.data, budget, recipe, device=options.device, cuda_graphs=options.cuda_graphs
    )
    timer = time_steps(options)
    next(timer)
    train(request, options.worker, report=timer.send)


def start_worker(
    options: argparse.Namespace, source: Path, output_directory: Path, cuda_graphs: bool
) -> subprocess.Popen[str]:
    arguments = [f"--{key}={getattr(options, key)}" for key in ("data", "device", "crop", "batch")]
    arguments += [f"--worker={output_directory}", *["--cuda-graphs"] * cuda_graphs]
    return subprocess.Popen(
        [sys.executable, __file__, *arguments],
        env=os.environ | {"PYTHONPATH": str(source)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def measure_entries(options: argparse.Namespace, directory: Path) -> dict[str, dict[str, Any]]:
    entries = {
        "eadnet --cuda-graphs": (SOURCE_DIRECTORY, True),
        "eadnet": (SOURCE_DIRECTORY, False),
    }
    if options.baseline:
        entries["baseline --cuda-graphs"] = options.baseline, True
        entries["baseline"] = options.baseline, False
    workers = {
        name: start_worker(options, source, directory / f"run{index}", cuda_graphs)
        for index, (name, (source, cuda_graphs)) in enumerate(entries.items())
    }
    records = {name: receive_message(worker) or {} for name, worker in workers.items()}
    for name, worker in workers.items():
        if records[name]:
            print(file=worker.stdin, flush=True)
        while message := receive_message(worker):
            records[name] |= message
        worker.wait()
    return records


def print_records(records: dict[str, dict[str, Any]]) -> None:
    reference = records.get("baseline", records["eadnet"]).get("images_per_s", float("nan"))
    print(f"{'':24}   step ms  images/s   speedup  startup s      loss")
    for name, record in records.items():
        if "step_ms" not in record:
            print(f"{name:24}FAILED")
            continue
        rate = record["images_per_s"]
        columns = record["step_ms"], rate, rate / reference, record["startup_s"], record["loss"]
        print(f"{name:24}" + "".join(f"{value:10.2f}" for value in columns))
    if kernels := records["eadnet --cuda-graphs"].get("kernels_us"):
        slowest = (
            f"{name.removeprefix('void at::native::')[:44]} {us}" for name, us in kernels[:24]
        )
        print(f"Kernels take {sum(us for _, us in kernels)} us a step:", "; ".join(slowest))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--baseline", type=Path, help="the src directory of another release")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--crop", type=int, default=512)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--json", type=Path, default=Path("gpu_training.json"))
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--cuda-graphs", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        run_worker(options)
        return 0
    with tempfile.TemporaryDirectory() as directory:
        if options.data is None:
            options.data = Path(directory, "data")
            write_dataset(options.data)
        records = measure_entries(options, Path(directory))
    print_records(records)
    report = {"crop": options.crop, "batch": options.batch, "records": records}
    options.json.write_text(json.dumps(report, indent=1))
    return 0 if all("step_ms" in record for record in records.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
