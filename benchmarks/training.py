"""Times the steps of `eadnet.training.train`, beside another release's in the same run.

    python benchmarks/training.py [--baseline OTHER_RELEASE/src] [--threads 2]

A step includes augmentation, the forward and backward passes, and the optimizer. Each release
trains in its own process, on the same synthetic 480x360 images. The processes take turns.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from eadnet.training.trainer import Budget, Recipe, Request, train

IMAGE_COUNT, CLASS_COUNT = 8, 11
STEPS_PER_TURN = 2
WARM_UP_TURNS = 2
CASES = [
    *(("pyramid", phase_index, False) for phase_index in range(len(Recipe().phases))),
    ("pyramid", 2, True),
    ("paper", 2, False),
]
"""The network, the index of a phase of the default recipe, and whether it distills features."""


class CaseFinishedError(Exception):
    """Ends a worker's run, which would otherwise never finish."""


def write_dataset(directory: Path) -> None:
    """Write images of noisy rectangles with their masks, and random teacher features."""
    rng, features = np.random.default_rng(0), {}
    frequencies = 0.6 ** np.arange(CLASS_COUNT)
    colors = rng.integers(224, size=(CLASS_COUNT, 3))
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    for index in range(IMAGE_COUNT):
        cells = rng.choice(CLASS_COUNT, (12, 16), p=frequencies / frequencies.sum())
        labels = cells.repeat(30, 0).repeat(30, 1).astype(np.uint8)
        pixels = colors[labels] + rng.integers(32, size=(*labels.shape, 3))
        Image.fromarray(labels).save(directory / "masks" / f"{index}.png")
        Image.fromarray(pixels.astype(np.uint8)).save(path := directory / "images" / f"{index}.png")
        key = hashlib.sha256(path.read_bytes()).hexdigest()
        features[key] = rng.standard_normal((30, 40, 64)).astype(np.float16)
    (directory / "classes.txt").write_text("".join(f"class{i}\n" for i in range(CLASS_COUNT)))
    save_file(features, directory.with_suffix(".safetensors"))


def build_request(data: Path, case_index: int, thread_count: int) -> Request:
    network, phase_index, has_features = CASES[case_index]
    phase = replace(Recipe().phases[phase_index], until=1)
    recipe = Recipe(network=network, size=360, crop=256, batch=4, phases=(phase,))
    is_0_4 = hasattr(Request, "hints")
    options = {} if is_0_4 else {"init": "none"}
    if has_features:
        field_name = "hints" if is_0_4 else "stored_teacher_features"
        options[field_name] = str(data.with_suffix(".safetensors"))
    return Request(data, Budget(epochs=10**6), recipe, threads=thread_count, **options)


def run_worker(data: Path, thread_count: int, turn_count: int) -> None:
    """For each line of input, run one turn and print its seconds per step."""
    # On one thread, CPU time excludes other programs. On several, it would include spin-waits.
    clock = time.process_time if thread_count == 1 else time.perf_counter
    start_time = 0.0

    def report(status) -> None:
        nonlocal start_time
        turn_index, remainder = divmod(status.step, STEPS_PER_TURN)
        if remainder:
            return
        print((clock() - start_time) / STEPS_PER_TURN, flush=True)
        if not sys.stdin.readline() or turn_index == turn_count:
            raise CaseFinishedError
        start_time = clock()

    sys.stdin.readline()
    for case_index in range(len(CASES)):
        with tempfile.TemporaryDirectory() as output_directory, suppress(CaseFinishedError):
            train(build_request(data, case_index, thread_count), output_directory, report=report)


def start_worker(source_directory: Path, *arguments: object) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, __file__, "--worker", json.dumps(arguments, default=str)],
        env=os.environ | {"PYTHONPATH": str(source_directory)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def time_turn(worker: subprocess.Popen[str]) -> float:
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def measure_case(workers: list[subprocess.Popen[str]], turn_count: int) -> list[float]:
    """Return each worker's median milliseconds per step, then the median speedup if any."""
    turns = [[time_turn(worker) for worker in workers] for _ in range(turn_count)][WARM_UP_TURNS:]
    cells = [round(1000 * statistics.median(times), 1) for times in zip(*turns, strict=True)]
    if len(workers) == 2:
        cells.append(round(statistics.median(baseline / own for own, baseline in turns), 2))
    return cells


def main() -> None:
    # A worker may run an older release, which lacks what this module imports.
    from tables import add_result_options, report_result

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baseline", type=Path, help="the src directory of another release")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    add_result_options(parser)
    args = parser.parse_args()
    sources = [Path(__file__).parents[1] / "src", *([args.baseline] if args.baseline else [])]
    turn_count, rows = WARM_UP_TURNS + args.rounds, []
    with ExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory()), "data")
        write_dataset(data)
        workers = [
            stack.enter_context(start_worker(source, data, args.threads, turn_count))
            for source in sources
        ]
        for case_index, (network, _, has_features) in enumerate(CASES):
            recipe = build_request(data, case_index, args.threads).recipe
            targets = "labels and features" if has_features else "labels"
            crop_side = recipe.get_crop_side(recipe.phases[0])
            rows.append([network, targets, crop_side, *measure_case(workers, turn_count)])
    header = ["Network", "Targets", "Crop", "Milliseconds", "Baseline's", "Speedup"]
    report_result(args, header[: len(rows[0])], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        data_path, *counts = json.loads(sys.argv[2])
        run_worker(Path(data_path), *counts)
    else:
        main()
