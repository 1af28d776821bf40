"""The teacher's part of a run: fit its head, then store its features and its labels."""

import math
import time
import timeit
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from eadnet.datasets.dataset import Labels, select_splits
from eadnet.errors import DataError
from eadnet.files import atomic_write, compute_file_digest
from eadnet.media.sources import Source
from eadnet.model.geometry import SIZE_MULTIPLE, get_working_scale, round_side
from eadnet.training.augmentation.rendering import render_crop
from eadnet.training.augmentation.sampling import BatchSampler
from eadnet.training.config import MIN_CROP, Phase, TrainingError
from eadnet.training.data import SampleCache, read_pixels
from eadnet.training.distributed import DistributedContext
from eadnet.training.loss import compute_class_weights
from eadnet.training.preparation import RunSetup
from eadnet.training.status import StageCallback
from eadnet.training.teacher import head as teacher_head
from eadnet.training.teacher.backbone import LAYER_COUNT, Backbone
from eadnet.training.teacher.cache import TeacherCache
from eadnet.training.teacher.calibration import calibrate_head, decode_labels
from eadnet.training.teacher.frames import Frame, FrameSelector, order_progressively

SHORT_SIDE_PATCHES = 40
PATCH_SIDE_RANGE = 8, 16
"""The limits of a patch's side in working pixels, which override SHORT_SIDE_PATCHES."""
EXAMPLE_PATCHES = 28
EXAMPLES_PER_IMAGE = 10
MIN_EXAMPLE_COUNT = 8
MAX_EXAMPLE_COUNT = {"cpu": 160, "cuda": 1000}
CUDA_EXAMPLE_MEMORY_FRACTION = 0.25
HEAD_STEPS = {"cpu": 600, "cuda": 3000}
MIN_HEAD_STEPS = 30
FRAME_COUNT_RANGE = 4, 4000

# The fraction of a budget in minutes that each stage may take.
EXAMPLE_TIME_FRACTION = 0.07
HEAD_TIME_FRACTION = 0.05
SELECTION_TIME_FRACTION = 0.08
INFERENCE_TIME_FRACTION = 0.25
MAX_DISTILLATION_TIME_FRACTION = 0.6
"""Replaces INFERENCE_TIME_FRACTION in a run without unlabeled frames."""


class TeacherPipeline:
    """Fills `cache` for the run of `setup`. `sources` are its unlabeled files, if any."""

    def __init__(
        self,
        backbone: Backbone,
        setup: RunSetup,
        sources: Sequence[Source],
        cache: TeacherCache,
        context: DistributedContext,
        report_stage: StageCallback,
    ) -> None:
        self._backbone = backbone
        self._setup = setup
        self._model = model = setup.initial_model
        self._sources = sources
        self._cache = cache
        self._context = context
        self._report_stage = report_stage
        self._budget_seconds = 60 * (setup.request.budget.minutes or math.inf)
        assert model.training_scale
        self._working_side = (
            model.training_scale.short_side if model.size == "native" else model.size
        )
        self._patch_side = float(
            np.clip(self._working_side / SHORT_SIDE_PATCHES, *PATCH_SIDE_RANGE)
        )
        pixels = torch.tensor(setup.class_pixels, dtype=torch.float32, device=context.device)
        self._class_weights = compute_class_weights(pixels)
        self._head = teacher_head.TeacherHead(
            LAYER_COUNT * backbone.width, model.bands.image_channels, len(model.classes)
        )
        self._fitted: dict[str, Tensor] = {}
        """The PCA projection's "mean" and "matrix". With `sources`, also the head's weights and the
        result of `calibrate_head`."""

    def run(self, teacher_name: str) -> None:
        """Complete the cache, skipping what an interrupted call has already stored."""
        seconds_per_frame = self._time_one_frame()
        has_features = self._can_afford_features(seconds_per_frame)
        if not self._cache.head_path.exists():
            self._fit()
        self._load_head()
        inference_seconds = INFERENCE_TIME_FRACTION * self._budget_seconds
        if has_features:
            labeled_seconds = timeit.timeit(self._store_labeled_features, number=1)
            inference_seconds -= labeled_seconds
            # One frame's time is often too high, which would leave part of the budget unused.
            seconds_per_frame = min(seconds_per_frame, labeled_seconds / len(self._setup.samples))
        labeled_frames = []
        if self._sources:
            frames = self._select_frames(1.25 * inference_seconds / seconds_per_frame)
            labeled_frames = self._label_frames(frames, inference_seconds)
        miou = float(self._fitted.get("miou", 1))
        self._cache.write_index(teacher_name, labeled_frames, has_features, miou)

    def _time_one_frame(self) -> float:
        self._backbone.extract_features(torch.zeros(3, 8, 8), (2, 2))  # Pages in the weights.
        # On CUDA, the first calls at a new size also load kernels.
        repeat_count = 3 if self._backbone.device_type == "cuda" else 1
        path = self._setup.samples[0].image_path
        durations = timeit.repeat(
            lambda: self._run_backbone(path)[1].sum().item(), number=1, repeat=repeat_count
        )
        return max(1e-3, min(durations))

    def _can_afford_features(self, seconds_per_frame: float) -> bool:
        """Return whether there is time to extract features of every labeled image."""
        fraction = INFERENCE_TIME_FRACTION / 2 if self._sources else MAX_DISTILLATION_TIME_FRACTION
        required_seconds = len(self._setup.samples) * seconds_per_frame / fraction
        if required_seconds <= self._budget_seconds:
            return True
        cause = (
            f"Distilling the teacher's features of {len(self._setup.samples):,} labelled images "
            f"needs about --minutes {math.ceil(1.2 * required_seconds / 60)} on this machine"
        )
        if not self._sources:
            raise TrainingError(f"{cause}. Give that, or a smaller --teacher.")
        message = f"{cause}, so this run learns only from your labels and the teacher's labels."
        warnings.warn(message, stacklevel=1)
        return False

    def _fit(self) -> None:
        torch.manual_seed(self._setup.request.seed)
        examples = self._make_examples()
        width = self._backbone.width
        vectors = torch.cat(
            [example.features[::2, ::2, -width:].flatten(0, 1) for example in examples]
        )
        mean, matrix = teacher_head.fit_projection(vectors)
        start_time = time.monotonic()

        def get_progress(step: int) -> float:
            time_progress = (time.monotonic() - start_time) / (
                HEAD_TIME_FRACTION * self._budget_seconds
            )
            step_progress = step / HEAD_STEPS[self._backbone.device_type]
            progress = max(step_progress, min(step / MIN_HEAD_STEPS, time_progress))
            self._report_stage("Fitting the teacher", min(1, progress))
            return progress

        tensors = {"mean": mean, "matrix": matrix.contiguous()}
        if self._sources:
            head = teacher_head.fit_head(examples, self._class_weights, get_progress)
            tensors |= {f"head.{name}": value for name, value in head.state_dict().items()}
            tensors |= calibrate_head(head, examples)
        with atomic_write(self._cache.head_path) as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save(tensors))

    def _load_head(self) -> None:
        self._fitted = safetensors.torch.load_file(self._cache.head_path, str(self._context.device))
        if self._sources:
            names = self._head.state_dict()
            self._head.load_state_dict({name: self._fitted[f"head.{name}"] for name in names})
            self._head.to(self._context.device).eval()

    def _make_examples(self) -> list[teacher_head.Example]:
        """Extract the features of crops that have the student's own augmentation."""
        setup, model = self._setup, self._model
        side = min(round_side(EXAMPLE_PATCHES * self._patch_side), self._working_side)
        side = max(MIN_CROP, side - side % SIZE_MULTIPLE)
        recipe, grid_side = (
            replace(setup.recipe, crop=side, batch=1),
            round(side / self._patch_side),
        )
        count = self._count_examples(grid_side)
        deadline = time.monotonic() + EXAMPLE_TIME_FRACTION * self._budget_seconds
        examples = []
        with closing(
            SampleCache.for_model(model, setup.samples, recipe, self._context.device)
        ) as cache:
            sampler = BatchSampler(
                cache, recipe, model.classes, setup.class_pixels, setup.request.seed
            )
            for index in range(count):
                if index >= MIN_EXAMPLE_COUNT and time.monotonic() > deadline:
                    break
                image, labels, _ = render_crop(cache, sampler.draw_batch(index, Phase())[0])
                features = self._backbone.extract_features(image, (grid_side, grid_side))
                examples.append(teacher_head.make_example(features, image, labels))
                self._report_stage("Running the teacher on crops", (index + 1) / count)
        return examples

    def _count_examples(self, grid_side: int) -> int:
        count = EXAMPLES_PER_IMAGE * len(self._setup.samples)
        count = min(count, MAX_EXAMPLE_COUNT[self._backbone.device_type])
        if self._backbone.device_type == "cuda":
            free_bytes = torch.cuda.mem_get_info(self._context.device)[0]
            backbone = self._backbone
            example_bytes = grid_side**2 * LAYER_COUNT * backbone.width * backbone.dtype.itemsize
            count = min(count, int(CUDA_EXAMPLE_MEMORY_FRACTION * free_bytes / example_bytes))
        return max(MIN_EXAMPLE_COUNT, count)

    def _run_backbone(self, path: Path) -> tuple[Tensor, Tensor]:
        """Return the image at `path`, float32 (C, H, W) in [0, 1], and its features."""
        pixels = torch.tensor(read_pixels(path, self._model.bands), device=self._context.device)
        height, width = pixels.shape[:2]
        scale = get_working_scale((height, width), self._model.size, self._model.tile_side)
        rows, columns = (max(1, round(side * scale / self._patch_side)) for side in (height, width))
        image = pixels.permute(2, 0, 1) / 255
        return image, self._backbone.extract_features(image, (rows, columns))

    def _store_features(self, digest: int, features: Tensor) -> None:
        centered = features[..., -self._backbone.width :] - self._fitted["mean"]
        self._cache.write_features(digest, (centered @ self._fitted["matrix"]).cpu().numpy())

    def _store_labeled_features(self) -> None:
        samples = self._setup.samples
        for index, sample in enumerate(samples, 1):
            if not self._cache.has_features(sample.digest):
                self._store_features(sample.digest, self._run_backbone(sample.image_path)[1])
            self._report_stage("Running the teacher on labelled images", index / len(samples))

    def _select_frames(self, affordable_count: float) -> list[Frame]:
        setup, dataset = self._setup, self._setup.dataset
        self._report_stage("Reading unlabelled frames", 0)
        trained_splits = select_splits(setup.request.splits, dataset.splits)
        held_out = dataset.samples(name for name in dataset.splits if name not in trained_splits)
        selector = FrameSelector(
            self._model,
            self._cache.frame_directory,
            setup.samples,
            held_out,
            setup.recipe.scales[1],
            self._context.thread_count,
        )
        count = int(np.clip(affordable_count, *FRAME_COUNT_RANGE))
        timeout = SELECTION_TIME_FRACTION * min(self._budget_seconds, 1e9)
        if frames := selector.select_frames(self._sources, count, timeout):
            return frames
        raise DataError(
            "--unlabeled has no usable frame: each is unreadable, already labelled, or a near copy "
            "of a val or test image."
        )

    def _label_frames(self, frames: list[Frame], timeout: float) -> list[tuple[Path, int, int]]:
        """Label evenly spaced `frames` for `timeout` seconds. Return them for the cache's index."""
        start_time, labeled_frames = time.monotonic(), list[tuple[Path, int, int]]()
        for index, (path, source_digest) in enumerate(order_progressively(frames), 1):
            time_progress = (time.monotonic() - start_time) / timeout
            if time_progress >= 1 and len(labeled_frames) >= FRAME_COUNT_RANGE[0]:
                path.unlink()
                continue
            digest = compute_file_digest(path)
            if not self._cache.has_labels(digest):
                image, features = self._run_backbone(path)
                self._store_features(digest, features)
                self._cache.write_labels(digest, self._predict_labels(image, features))
            labeled_frames.append((path, digest, source_digest))
            self._report_stage("Labelling frames", min(1, max(index / len(frames), time_progress)))
        return labeled_frames

    @torch.no_grad()
    def _predict_labels(self, image: Tensor, features: Tensor) -> Labels:
        logits = self._head(features[None], teacher_head.resize_for_head(image, features)[None])
        return decode_labels(logits[0], self._fitted["biases"], image.shape[1:])
