"""Times eadnet beside its peers, from pixels to labels. docs/benchmarks.md gives the method."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import peers
import torch
from peers import YOLO
from tables import add_result_options, report_result
from timing import Entry, measure_entries

import eadnet
from eadnet import nn
from eadnet.cli.options import parse_frame
from eadnet.media.sample import load_sample

YOLO_MULTIPLE = 32
PEER_RUNTIMES = "PyTorch", "ONNX Runtime", "OpenVINO"

RowKey = tuple[str, str]


def compute_labels(segmenter: eadnet.Segmenter, image: np.ndarray) -> np.ndarray:
    return segmenter(image).labels


def make_eadnet_entries(model: str, image: np.ndarray, thread_count: int) -> list[Entry]:
    entries = []
    for precision in reversed(peers.list_native_precisions()):
        run = partial(compute_labels, eadnet.load(model, "native", precision, thread_count))
        entries.append(Entry(model, "eadnet", precision, run, image))
    return entries


def make_onnx_entries(
    network: str, graph_path: Path, image: np.ndarray, thread_count: int
) -> list[Entry]:
    settings = graph_path, image.shape[:2], thread_count
    entries = []
    for precision in reversed(peers.list_native_precisions()):
        run = peers.make_openvino_runner(*settings, precision)
        entries.append(Entry(network, "OpenVINO", precision, run, image))
    run = peers.make_onnx_runtime_runner(*settings)
    entries.append(Entry(network, "ONNX Runtime", "float32", run, image))
    run = peers.make_openvino_runner(*settings, "int8", has_head=False)
    return [*entries, Entry(network, "OpenVINO, no labels,", "int8", run, image)]


def make_entries(args: argparse.Namespace, size_hw: tuple[int, int]) -> list[Entry]:
    image, entries = load_sample(size_hw), []
    for model in args.models:
        entries += make_eadnet_entries(model, image, args.threads)
        graph_path = peers.export_eadnet_graph(model, args.cache)
        entries += make_onnx_entries(model, graph_path, image, args.threads)
        if args.pytorch:
            for precision in peers.list_native_precisions()[:-1]:
                run = peers.make_pytorch_runner(nn.load(model), precision)
                entries.append(Entry(model, "PyTorch", precision, run, image))
    graph_path = peers.export_yolo_graph(len(eadnet.load(args.models[0]).classes), args.cache)
    # Round to the nearest size, and not up, so that padding does not count against YOLO.
    yolo_hw = tuple(round(side / YOLO_MULTIPLE) * YOLO_MULTIPLE for side in size_hw)
    return entries + make_onnx_entries(YOLO, graph_path, load_sample(yolo_hw), args.threads)


def summarize_entries(entries: list[Entry]) -> dict[RowKey, float]:
    """Return each entry's milliseconds, and the ratios of eadnet's int8 entries."""

    def get_best_peer_ms(network: str) -> float:
        candidates = (e for e in entries if e.network == network and e.runtime in PEER_RUNTIMES)
        return min(entry.latency_ms for entry in candidates)

    column = {}
    for entry in entries:
        column[entry.network, f"{entry.runtime} {entry.precision}"] = round(entry.latency_ms, 1)
        if (entry.runtime, entry.precision) == ("eadnet", "int8"):
            for name, network in ("best peer", entry.network), (f"best {YOLO}", YOLO):
                speedup = get_best_peer_ms(network) / entry.latency_ms
                column[entry.network, f"**int8 speedup over the {name}**"] = round(speedup, 2)
    return column


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["2048x1024", "960x720", "648x376"])
    parser.add_argument("--models", nargs="+", default=["camvid", "camvid-paper"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--pytorch", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--cache", type=Path, default=Path("build/benchmarks"))
    add_result_options(parser)
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(args.threads)
    columns = []
    for size in args.sizes:
        entries = make_entries(args, parse_frame(size))
        measure_entries(entries, args.rounds)
        columns.append(summarize_entries(entries))
    rows = [(*key, *(column[key] for column in columns)) for key in columns[0]]
    report_result(args, ("Network", "Runtime", *args.sizes), rows)


if __name__ == "__main__":
    main()
