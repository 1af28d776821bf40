"""Scoring a run's model on val, during the run and at its end, and calibrating it for int8."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from eadnet.datasets.dataset import Dataset, Sample, select_evenly
from eadnet.engine.library import load_engine_library
from eadnet.evaluation import Evaluation, evaluate
from eadnet.model.file import Model, Provenance
from eadnet.quantization import CALIBRATION_IMAGES, quantize
from eadnet.segmenter import Segmenter, load
from eadnet.training.checkpoint import LogRecord
from eadnet.training.distributed import DistributedContext

CURVE_POINT_COUNT = 10
CURVE_TIME_FRACTION = 0.04
"""The fraction of a run's time for all points of its validation curve together."""
CALIBRATION_TIME_FRACTION = 0.03
MIN_IMAGE_COUNT = 4
MAX_VAL_IMAGES = 500
MAX_VAL_PIXELS = 256_000_000
"""With MAX_VAL_IMAGES, the size beyond which the final score is from a fixed sample of val."""
PEAK_MAX_PROGRESS = 0.75
PEAK_MIN_DROP = 2
"""The mIoU points by which the curve must end below an early peak for a notice."""

_CALIBRATION_COST = 5
"""The cost of calibrating on one image, in multiples of one inference."""


class Validator:
    """Scores models on `val_samples`, which may be empty, and calibrates on `train_samples`."""

    def __init__(
        self,
        dataset: Dataset,
        train_samples: Sequence[Sample],
        val_samples: Sequence[Sample],
        context: DistributedContext,
    ) -> None:
        self._dataset = dataset
        self._train_samples = train_samples
        self._context = context
        self.val_samples = val_samples
        self._calibration_count = CALIBRATION_IMAGES
        self._load_seconds = self._seconds_per_image = 0.0

    def measure_speed(self, model: Model, budget_seconds: float) -> None:
        """Time `model`, and limit the calibration to its fraction of `budget_seconds`."""
        start_time = time.monotonic()
        segmenter = self._load_segmenter(model)
        self._load_seconds = time.monotonic() - start_time
        samples = select_evenly(self.val_samples or self._train_samples, 3)
        seconds = statistics.median_low(_time_inference(segmenter, sample) for sample in samples)
        self._seconds_per_image = self._context.broadcast(max(1e-3, seconds))
        calibration_seconds = CALIBRATION_TIME_FRACTION * budget_seconds
        affordable_count = calibration_seconds / (_CALIBRATION_COST * self._seconds_per_image)
        self._calibration_count = int(
            min(CALIBRATION_IMAGES, max(MIN_IMAGE_COUNT, affordable_count))
        )

    def estimate_finalize_seconds(self) -> float:
        scored_count = len(self.val_samples) or self._calibration_count
        inference_count = 2 * scored_count + _CALIBRATION_COST * self._calibration_count
        return inference_count * self._seconds_per_image

    def choose_curve_image_count(self, run_seconds: float) -> int:
        """Return how many val images each point of the curve can use in a run of `run_seconds`."""
        point_seconds = CURVE_TIME_FRACTION * run_seconds / CURVE_POINT_COUNT - self._load_seconds
        count = max(MIN_IMAGE_COUNT, int(point_seconds / self._seconds_per_image))
        return int(self._context.broadcast(min(len(self.val_samples), count)))

    def validate_subset(self, model: Model, image_count: int) -> float | None:
        """Return the mIoU on `image_count` evenly spaced val images."""
        return self.evaluate(model, select_evenly(self.val_samples, image_count)).scores.miou

    def evaluate(self, model: Model, samples: Sequence[Sample]) -> Evaluation:
        """Score `model` in float32, with `samples` divided among the processes."""
        dataset = replace(self._dataset, splits={"val": tuple(samples)})
        segmenter = self._load_segmenter(model)
        shard = evaluate(segmenter, dataset, "val", shard=self._context.shard, trained_digests=())
        matrix = self._context.all_reduce_sum(torch.tensor(shard.matrix)).numpy()
        return replace(shard, matrix=matrix, protocol=replace(shard.protocol, images=len(samples)))

    def finalize_model(self, model: Model) -> tuple[Model, Evaluation | None]:
        """Return `model` with its val scores and, on rank 0, its int8 calibration."""
        can_calibrate = load_engine_library() is not None
        evaluation = None
        if self.val_samples and not (can_calibrate and self._context.world_size == 1):
            evaluation = self.evaluate(model, self.val_samples)
        if can_calibrate and self._context.rank == 0:
            model, float32_evaluation = self._calibrate(model)
            evaluation = evaluation or (float32_evaluation if self.val_samples else None)
        if evaluation:
            provenance = replace(model.provenance, scores={"val": evaluation.to_record()})
            model = replace(model, provenance=provenance)
        return model, evaluation

    def _calibrate(self, model: Model) -> tuple[Model, Evaluation | None]:
        """Compare int8 with float32 on val, or on training images if no image is held out."""
        calibration_samples = select_evenly(self._train_samples, self._calibration_count)
        checked_samples = tuple(self.val_samples) or calibration_samples
        dataset = replace(
            self._dataset, splits={"train": calibration_samples, "val": checked_samples}
        )
        # Without its digests, the model can also be scored on images that it was trained on.
        anonymous_model = replace(model, provenance=Provenance())
        quantization = quantize(anonymous_model, dataset, threads=self._context.thread_count)
        check = {"split": "val" if self.val_samples else "train", "images": len(checked_samples)}
        record = {**model.provenance.recipe, "int8_check": check}
        provenance = replace(model.provenance, recipe=record)
        return replace(quantization.model, provenance=provenance), quantization.float32

    def _load_segmenter(self, model: Model) -> Segmenter:
        device, thread_count = self._context.device, self._context.thread_count
        if load_engine_library():
            return load(model, precision="float32", threads=thread_count)
        from eadnet.backends.pytorch import PyTorchBackend

        backend = PyTorchBackend(model, "float32", str(device))
        return Segmenter(model, model.size, thread_count, backend)


def limit_val_samples(dataset: Dataset, samples: Sequence[Sample]) -> tuple[Sample, ...]:
    """Return all of `samples`, or an evenly spaced subset that depends only on the data."""
    if not samples:
        return ()
    max_pixels = max(map(math.prod, dataset.statistics(["val"]).sizes_hw))
    count = min(MAX_VAL_IMAGES, max(MIN_IMAGE_COUNT, MAX_VAL_PIXELS // max_pixels))
    return select_evenly(samples, count)


def describe_early_peak(history: Sequence[LogRecord]) -> str | None:
    """Return a notice if the validation curve peaked well before its end."""
    points = [(record.val_miou, record.epoch) for record in history if record.val_miou is not None]
    if not points:
        return None
    (peak_miou, peak_epoch), (last_miou, last_epoch) = max(points), points[-1]
    if peak_epoch > PEAK_MAX_PROGRESS * last_epoch or peak_miou - last_miou < PEAK_MIN_DROP:
        return None
    return (
        f"The validation curve peaked at {peak_miou:.1f} mIoU in epoch {peak_epoch:.0f}, and ended "
        f"at {last_miou:.1f} in epoch {last_epoch:.0f}. The model may be overfitting: more "
        "labelled images, or a shorter run, may score higher."
    )


def _time_inference(segmenter: Segmenter, sample: Sample) -> float:
    start_time = time.monotonic()
    sample.read_labels()
    segmenter(sample.image_file)
    return time.monotonic() - start_time
