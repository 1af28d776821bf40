"""Measures what regions, a region of interest, smoothing and an int8 ONNX file cost.

    python benchmarks/features.py CAMVID720

It runs on one thread, on CamVid's val split, which is a video. Times are CPU time.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from tables import add_result_options, report_result

import eadnet
from eadnet.datasets import open_dataset
from eadnet.evaluation.metrics import compute_confusion_matrix, compute_scores
from eadnet.export.onnx import export_onnx
from eadnet.smoothing import TemporalSmoother

Predictor = Callable[[np.ndarray], np.ndarray]
"""uint8 (H, W, 3) to the labels of the whole frame, or of its last rows."""


@dataclass
class Measurement:
    """The totals of one feature, and of plain labels on the same pixels."""

    matrices: np.ndarray
    """The confusion matrices of the feature and of the plain labels, (2, classes, classes)."""
    seconds: float = 0


def make_predictors(segmenter: eadnet.Segmenter, onnx_path: Path) -> dict[str, Predictor]:
    smoother, onnx_segmenter = TemporalSmoother(), eadnet.load(onnx_path, threads=1)

    def find_regions(image: np.ndarray, *attribute_names: str) -> np.ndarray:
        result = segmenter(image)
        for region in result.regions():
            for name in attribute_names:
                getattr(region, name)
        return result.labels

    def segment_lower_half(image: np.ndarray) -> np.ndarray:
        height, width = image.shape[:2]
        return segmenter(image, roi_xywh=(0, height // 2, width, height - height // 2)).labels

    return {
        "Every region": find_regions,
        "Every region, with contours and confidence": lambda image: find_regions(
            image, "contours", "confidence"
        ),
        "The lower half as a region of interest": segment_lower_half,
        "`--smooth`": lambda image: smoother.smooth(segmenter(image)).labels,
        "The int8 ONNX file in ONNX Runtime": lambda image: onnx_segmenter(image).labels,
    }


def time_predictor(predict: Predictor, image: np.ndarray) -> tuple[np.ndarray, float]:
    start_time = time.process_time()
    return predict(image), time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="camvid")
    add_result_options(parser)
    args = parser.parse_args()
    segmenter = eadnet.load(args.model, precision="int8", threads=1)
    with tempfile.TemporaryDirectory() as directory:
        export_onnx(args.model, onnx_path := Path(directory, "int8.onnx"), precision="int8")
        predictors = make_predictors(segmenter, onnx_path)
    class_count, plain_seconds = len(segmenter.classes), 0.0
    totals = {
        name: Measurement(np.zeros((2, class_count, class_count), np.int64)) for name in predictors
    }
    for sample in open_dataset(args.data, splits=["val"]).splits["val"]:
        image, truth = np.array(Image.open(sample.image_path)), sample.read_labels()
        plain_labels, seconds = time_predictor(lambda image: segmenter(image).labels, image)
        plain_seconds += seconds
        for name, predict in predictors.items():
            labels, seconds = time_predictor(predict, image)
            totals[name].seconds += seconds
            totals[name].matrices += [
                compute_confusion_matrix(truth[-len(labels) :], each[-len(labels) :], class_count)
                for each in (labels, plain_labels)
            ]
    rows = []
    for name, total in totals.items():
        miou, plain_miou = (compute_scores(matrix).miou for matrix in total.matrices)
        rows.append((name, round(total.seconds / plain_seconds, 2), round(miou - plain_miou, 2)))
    report_result(args, ("Feature", "Relative time", "Change in mIoU"), rows)


if __name__ == "__main__":
    main()
