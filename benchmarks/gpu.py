"""Times the GPU engine beside the PyTorch back end and YOLO26n-sem, and profiles its kernels.

It runs from a source tree, without compiled CPU kernels: PYTHONPATH=src python benchmarks/gpu.py

"device" is from uint8 pixels on the device to labels on the device, by CUDA events on an idle
stream. "host" is from a NumPy image to NumPy labels, by the wall clock. Both are medians, in
float16 at batch size 1, with no resizing. "speedup" is YOLO's time divided by the row's.
"""

import argparse
import json
import statistics
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
from torch import Tensor
from torch.nn import functional

from eadnet import nn
from eadnet.backends.base import Backend
from eadnet.backends.pytorch import PyTorchBackend
from eadnet.media.sample import load_sample
from eadnet.model.file import read_model
from eadnet.nn.graphs import capture_graph

MODELS = ("camvid", "camvid-paper")
YOLO_RUNTIME = "PyTorch graph"
INPUT_MULTIPLE = {peers.YOLO: 32, "camvid": 16, "camvid-paper": 8}
WARMUP_COUNT = 3
MIN_SAMPLE_COUNT = 7
SAMPLING_DURATION_S = 0.2
PROFILE_REPEAT_COUNT = 20
BATCH_SIZE = 8

Record = dict[str, Any]


def measure_median(measure_once: Callable[[], float]) -> float:
    for _ in range(WARMUP_COUNT):
        measure_once()
    samples, deadline = [], time.perf_counter() + SAMPLING_DURATION_S
    while len(samples) < MIN_SAMPLE_COUNT or time.perf_counter() < deadline:
        samples.append(measure_once())
    return statistics.median(samples)


def measure_event_ms(function: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def measure_device_ms(function: Callable[[], object]) -> float:
    return measure_median(partial(measure_event_ms, function))


def measure_host_ms(function: Callable[[], object]) -> float:
    def measure_once() -> float:
        start = time.perf_counter()
        function()
        return 1000 * (time.perf_counter() - start)

    return measure_median(measure_once)


def compile_graph(function: Callable[[], Any]) -> Callable[[], Any]:
    """Return a function that replays `function` as a CUDA graph and returns its result."""
    stream, results = torch.cuda.Stream(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize()
    graph = capture_graph(lambda: results.append(function()), stream)

    def replay_graph() -> Any:
        graph.replay()
        return results[0]

    return replay_graph


@cache
def load_coarse_network(name: str) -> Callable[[Tensor], Tensor]:
    """Return a float16, channels-last network that stops at the coarse logits."""
    network = peers.build_yolo_network(11) if name == peers.YOLO else nn.load(name)
    network.to("cuda", torch.float16, memory_format=torch.channels_last)
    if name != peers.YOLO:
        return network.coarse_logits
    network.model[-1].export = False
    return network


def measure_pytorch_graph(name: str, image: np.ndarray, *, has_head: bool = True) -> Record:
    """Time a network under a CUDA graph, with the same transfers as the GPU engine's."""
    network, pixels = load_coarse_network(name), torch.from_numpy(image).cuda()
    (height, width), multiple = image.shape[:2], INPUT_MULTIPLE[name]
    padding = 0, 0, 0, -width % multiple, 0, -height % multiple

    def segment_pixels() -> Tensor:
        padded = functional.pad(pixels, padding) if any(padding) else pixels
        logits = network(padded[None].permute(0, 3, 1, 2).half() / 255)
        if not has_head:
            return logits
        logits = functional.interpolate(logits, padded.shape[:2], mode="bilinear")
        return logits.argmax(1)[0, :height, :width].byte()

    replay_graph = compile_graph(segment_pixels)

    def segment_image() -> np.ndarray:
        pixels.copy_(torch.from_numpy(image).pin_memory(), non_blocking=True)
        labels = replay_graph().to("cpu", non_blocking=True)
        torch.cuda.current_stream().synchronize()
        return labels.numpy().copy()

    record = {"device_ms": measure_device_ms(replay_graph)}
    return record | {"host_ms": measure_host_ms(segment_image)} if has_head else record


def measure_backend(backend: Backend, name: str, image: np.ndarray) -> Record:
    arguments = image, image.shape[:2], image.shape[:2], False
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN would round to TF32.
        expected = PyTorchBackend(read_model(name), "float32", "cuda").run(*arguments).labels
    host_ms = measure_host_ms(partial(backend.run, *arguments))
    agreement = float(np.mean(backend.run(*arguments).labels == expected))
    return {"host_ms": host_ms, "agreement": agreement}


def measure_pytorch_backend(name: str, image: np.ndarray) -> Record:
    return measure_backend(PyTorchBackend(read_model(name), "float16", "cuda"), name, image)


def measure_engine(name: str, image: np.ndarray) -> Record:
    from eadnet.backends.gpu import GpuBackend
    from eadnet.gpu import GpuEngine

    engine, images = GpuEngine(name, "native"), torch.from_numpy(image)[None].cuda()
    batch = images.repeat(BATCH_SIZE, 1, 1, 1)
    return {
        "device_ms": measure_device_ms(partial(engine, images)),
        "batched_ms": measure_device_ms(partial(engine, batch)) / BATCH_SIZE,
        **measure_backend(GpuBackend(engine.model, "cuda"), name, image),
    }


def profile_engine(name: str, image: np.ndarray) -> dict[str, list[float]]:
    """Return the microseconds of each launch, from a graph that repeats it with a warm L2 cache."""
    from eadnet.gpu import GpuEngine

    engine, images = GpuEngine(name, "native"), torch.from_numpy(image)[None].cuda()
    engine(images, bgr=True)  # Reversed bands add the conversion kernel to the profile.
    durations = defaultdict(list)
    for launch in engine.build_plan(images, bgr=True).launches:
        replay_graph = compile_graph(
            lambda launch=launch: [launch.enqueue() for _ in range(PROFILE_REPEAT_COUNT)]
        )
        duration_ms = min(measure_event_ms(replay_graph) for _ in range(MIN_SAMPLE_COUNT))
        stage = launch.layer_name.split("_")[0]
        kernel = launch.kernel.__name__.removeprefix("compute_")
        durations[f"{stage}.{kernel}"].append(1000 * duration_ms / PROFILE_REPEAT_COUNT)
    return durations


@contextmanager
def record_errors(errors: list[str], label: str) -> Iterator[None]:
    """Print an exception and continue, so that one failing entry does not stop the others."""
    try:
        yield
    except Exception as error:
        errors.append(f"{label}: {type(error).__name__}: {str(error)[-300:]}")
        print(errors[-1], *traceback.format_tb(error.__traceback__)[-2:], sep="\n", flush=True)


def measure_size(size: str, errors: list[str]) -> list[Record]:
    entries = [
        (peers.YOLO, YOLO_RUNTIME, measure_pytorch_graph),
        (peers.YOLO, "graph, no head", partial(measure_pytorch_graph, has_head=False)),
        *((name, "GPU engine", measure_engine) for name in MODELS),
        (MODELS[0], "PyTorch back end", measure_pytorch_backend),
        (MODELS[0], YOLO_RUNTIME, measure_pytorch_graph),
    ]
    image, records = load_image(size), []
    for name, runtime, measure in entries:
        with record_errors(errors, f"{size} {name} {runtime}"):
            records.append(
                {"size": size, "network": name, "runtime": runtime} | measure(name, image)
            )
            print(format_row(records[-1], records[0]), flush=True)
    return records


def load_image(size: str) -> np.ndarray:
    width, height = map(int, size.split("x"))
    return load_sample((height, width))


def format_row(record: Record, baseline: Record) -> str:
    row = f"{record['size']:10}{record['network']:13}{record['runtime']:17}"
    has_baseline = (baseline["network"], baseline["runtime"]) == (peers.YOLO, YOLO_RUNTIME)
    for key in ("device_ms", "host_ms"):
        row += f"{record[key]:10.3f}" if key in record else " " * 10
        row += f"{baseline[key] / record[key]:8.2f}" if key in record and has_baseline else " " * 8
    row += f"{record['batched_ms']:11.3f}" if "batched_ms" in record else " " * 11
    return row + (f"{record['agreement']:11.3%}" if "agreement" in record else "")


def format_profile(durations: dict[str, list[float]]) -> str:
    ranked = sorted(durations.items(), key=lambda item: -sum(item[1]))
    entries = (f"{label} {len(times)}x{statistics.mean(times):.1f}" for label, times in ranked)
    return f"{sum(map(sum, durations.values())):.0f} us: {', '.join(entries)}"


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", default=["2048x1024", "960x720", "1237x811"])
    parser.add_argument("--json", type=Path, default=Path("gpu.json"), help="the file to write")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} finds no CUDA device.")
    torch.backends.cudnn.benchmark = True
    device_name, records, profiles, errors = torch.cuda.get_device_name(), [], {}, []
    report = {"device": device_name, "torch": torch.__version__, "records": records}
    report |= {"profile_size": options.sizes[0], "profiles_us": profiles, "errors": errors}
    print(f"{device_name}, PyTorch {torch.__version__}")
    print(f"{'':40} device ms speedup   host ms speedup batched ms  agreement")
    for size in options.sizes:
        records += measure_size(size, errors)
        options.json.write_text(json.dumps(report, indent=1))
    for name in MODELS:
        with record_errors(errors, f"{name} profile"):
            profiles[name] = profile_engine(name, load_image(options.sizes[0]))
            print(f"{name} at {options.sizes[0]}, {format_profile(profiles[name])}", flush=True)
    options.json.write_text(json.dumps(report, indent=1))
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
