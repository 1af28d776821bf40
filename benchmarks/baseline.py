"""The same jobs with OpenCV and OpenVINO, as a careful user of those would write them.

Where there is a cheaper way than eadnet's, it is taken: no antialiasing on the way in, labels
enlarged by repeating pixels, no legend, and MPEG-4 video, since OpenCV's wheel cannot write H.264.
"""

import json
import sys
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import peers


class Baseline:
    def __init__(
        self, graph: str, working_hw: list, thread_count: int, precision: str, colors: list
    ):
        self._runner_settings = Path(graph), working_hw, thread_count, precision
        self._working_wh = working_hw[::-1]
        self._palette = np.zeros((256, 1, 3), np.uint8)
        self._palette[: len(colors), 0] = np.array(colors)[:, ::-1]
        cv2.setNumThreads(thread_count)

    @cached_property
    def _label_runner(self) -> peers.Runner:
        return peers.make_openvino_runner(*self._runner_settings)

    @cached_property
    def _logit_runner(self) -> peers.Runner:
        return peers.make_openvino_runner(*self._runner_settings, has_head=False)

    def _preprocess(self, bgr: np.ndarray) -> np.ndarray:
        return cv2.cvtColor(cv2.resize(bgr, self._working_wh), cv2.COLOR_BGR2RGB)

    def compute_labels(self, bgr: np.ndarray) -> np.ndarray:
        small = self._label_runner(self._preprocess(bgr))
        return cv2.resize(small, bgr.shape[1::-1], interpolation=cv2.INTER_NEAREST)

    def compute_confidence(self, bgr: np.ndarray) -> np.ndarray:
        coarse = self._logit_runner(self._preprocess(bgr))
        logits = np.stack([cv2.resize(plane, self._working_wh) for plane in coarse])
        return cv2.resize(1 / np.exp(logits - logits.max(0)).sum(0), bgr.shape[1::-1])

    def draw_overlay(self, bgr: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
        tints = cv2.applyColorMap(
            self.compute_labels(bgr) if labels is None else labels, self._palette
        )
        return cv2.addWeighted(bgr, 0.5, tints, 0.5, 0)

    def predict_images(self, paths: list[Path], output_directory: Path) -> None:
        for path in paths:
            bgr = cv2.imread(path)
            labels = self.compute_labels(bgr)
            cv2.imwrite(output_directory / f"{path.stem}.png", labels)
            quality = [cv2.IMWRITE_JPEG_QUALITY, 88]
            cv2.imwrite(
                output_directory / f"{path.stem}.jpg", self.draw_overlay(bgr, labels), quality
            )

    def predict_video(self, path: Path, output_directory: Path) -> None:
        capture = cv2.VideoCapture(path)
        size = [
            int(capture.get(key)) for key in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)
        ]
        codec, rate = cv2.VideoWriter.fourcc(*"mp4v"), capture.get(cv2.CAP_PROP_FPS)
        writer = cv2.VideoWriter(output_directory / "overlay.mp4", codec, rate, size)
        while (bgr := capture.read()[1]) is not None:
            writer.write(self.draw_overlay(bgr))
        writer.release()

    def evaluate(self, pairs: list[tuple[Path, Path]], class_count: int) -> np.ndarray:
        matrix = np.zeros(class_count**2, np.int64)
        for image, mask in pairs:
            truth = cv2.imread(mask, cv2.IMREAD_UNCHANGED).astype(np.intp)
            cells = truth * class_count + self.compute_labels(cv2.imread(image))
            matrix += np.bincount(cells.ravel(), minlength=class_count**2)
        return matrix


if __name__ == "__main__":  # One photo in a process of its own: SETTINGS PHOTO OUT.
    Baseline(*json.loads(sys.argv[1])).predict_images([Path(sys.argv[2])], Path(sys.argv[3]))
