"""`Trainer`: the training loop, from a run's first or latest checkpoint to its finished model."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from eadnet import nn
from eadnet.model.file import Model, write_model
from eadnet.training.area_matching import count_crops, match_areas
from eadnet.training.augmentation.sampling import BatchSampler
from eadnet.training.backend import BackendConfig, EagerBackend, TrainingBackend
from eadnet.training.budget import BudgetTracker
from eadnet.training.checkpoint import LogRecord, TrainState, load_checkpoint, write_checkpoint
from eadnet.training.config import TrainingError
from eadnet.training.cuda import can_use_cuda_backend
from eadnet.training.data import SampleCache
from eadnet.training.distillation import TeacherOutputs, add_distillation_head
from eadnet.training.distributed import DistributedContext
from eadnet.training.fused.network import FusedModel
from eadnet.training.library import load_library
from eadnet.training.logs import LogWriter
from eadnet.training.loss import compute_class_weights
from eadnet.training.preparation import RunSetup, make_data_changed_error
from eadnet.training.pytorch_model import PyTorchModel
from eadnet.training.run_directory import RunDirectory
from eadnet.training.status import Status, TrainingResult
from eadnet.training.validation import CURVE_POINT_COUNT, Validator, describe_early_peak

CHECKPOINT_INTERVAL_SECONDS = 20
LOG_RECORD_COUNT = 500
MIN_SAVE_INTERVAL_FACTOR = 20
"""Each validation point is also saved, unless saving would take 1 / this of the time."""
MIN_BN_UPDATE_STEPS = 4
"""The statistics of one batch score 1 to 2 mIoU less than those of this many."""
EXIT_SECONDS = 2.5
"""The time reserved for the last files and for the interpreter's start and exit."""


def create_backend(config: BackendConfig) -> TrainingBackend:
    """Return the fastest back end for the device."""
    device = config.context.device
    if device.type == "cpu" and load_library():
        return EagerBackend("the fused kernels", FusedModel(config.network, device), config)
    if can_use_cuda_backend(config):
        from eadnet.training.cuda.backend import CudaBackend

        return CudaBackend(config)
    return EagerBackend("plain PyTorch", PyTorchModel(config.network, device), config)


class Trainer:
    """Trains one run. `start_time` is the `time.monotonic()` from which the budget counts."""

    def __init__(
        self,
        setup: RunSetup,
        run: RunDirectory,
        context: DistributedContext,
        start_time: float,
    ) -> None:
        request, recipe, model = setup.request, setup.recipe, setup.initial_model
        assert recipe.batch
        self._setup = setup
        self._recipe = recipe
        self._run = run
        self._context = context
        self._batch_size = recipe.batch
        teacher = setup.teacher or TeacherOutputs("", None)
        self._cache = SampleCache.for_model(
            model, setup.samples + teacher.samples, recipe, context.device, teacher.read_features
        )
        self._sampler = BatchSampler(
            self._cache,
            recipe,
            model.classes,
            setup.class_pixels,
            request.seed,
            context.shard,
            model_labeled_count=len(teacher.samples),
            max_model_labeled_fraction=teacher.miou,
        )
        self._class_weights = self._compute_class_weights()
        self._backend = create_backend(self._build_backend_config())
        self._state = self._load_state() if run.checkpoint_path.exists() else self._create_state()
        if context.broadcast(self._state.step) != self._state.step:
            raise TrainingError(f"{run.path}: differs between hosts. Copy it from the first.")
        self._budget = BudgetTracker(
            request.budget, len(setup.samples), recipe.batch, start_time, self._state
        )
        self._state.progress = self._budget.progress
        self._validator = Validator(setup.dataset, setup.samples, setup.val_samples, context)
        self._validator.measure_speed(model, self._budget.total_seconds)
        self._log_writer = LogWriter(run.path)
        self._unlogged_losses: list[float] = []
        self._mean_step_seconds = self._save_seconds = 0.0
        self._last_save_time = self._last_plot_time = self._budget.get_elapsed_seconds()

    def train(self, report: Callable[[Status], None]) -> TrainingResult:
        """Run steps until the budget is spent, calling `report` after each."""
        self._check_peak_memory()
        self._save_checkpoint()
        self._budget.start_steps()
        while self._state.progress < 1:
            previous_progress = self._state.progress
            loss = self.train_step()
            if self._has_crossed(previous_progress, LOG_RECORD_COUNT):
                self._append_log_record(previous_progress)
            if is_curve_point := self._has_crossed(previous_progress, CURVE_POINT_COUNT):
                self._validate()
            if self._is_checkpoint_due(is_curve_point):
                self._save_checkpoint()
            report(self._get_status(loss))
        return self._finish()

    def train_step(self) -> float:
        """Train on one batch, advance the state, and return the label loss."""
        state, start_time = self._state, time.monotonic()
        with self._wrap_step_errors():
            batch = self._sampler.draw_batch(state.step, self._recipe.get_phase(state.progress))
            learning_rate = self._recipe.get_learning_rate(state.step, state.progress)
            loss = self._backend.run_step(state.step, batch, learning_rate)
        self._unlogged_losses.append(loss)
        self._mean_step_seconds += (time.monotonic() - start_time - self._mean_step_seconds) / 8
        state.step += 1
        state.crop_count = (state.crop_count or 0) + self._batch_size
        progress = self._budget.update_progress(state.crop_count, self._estimate_finish_seconds())
        state.progress = self._context.broadcast(progress)
        return loss

    def close(self) -> None:
        self._cache.close()
        self._log_writer.close()

    def _compute_class_weights(self) -> torch.Tensor:
        pixels = torch.tensor(self._setup.class_pixels).to(self._context.device, torch.float32)
        is_balanced = self._recipe.balanced_loss
        return compute_class_weights(pixels) if is_balanced else torch.ones_like(pixels)

    def _build_backend_config(self) -> BackendConfig:
        request, model = self._setup.request, self._setup.initial_model
        has_features = self._cache.teacher_features is not None
        return BackendConfig(
            network=add_distillation_head(model) if has_features else nn.load(model),
            recipe=self._recipe,
            cache=self._cache,
            class_weights=self._class_weights,
            context=self._context,
            seed=request.seed,
            cuda_graphs=request.cuda_graphs,
        )

    def _create_state(self) -> TrainState:
        return TrainState(self._setup.compute_data_fingerprint())

    def _load_state(self) -> TrainState:
        state = load_checkpoint(self._run.checkpoint_path, self._backend.checkpoint_tensors)
        if state.data_fingerprint != self._setup.compute_data_fingerprint():
            raise make_data_changed_error(self._setup.request, self._run)
        if state.crop_count is None:
            state.crop_count = state.step * (self._run.read_recipe().batch or 0)
        return state

    def _copy_checkpoint_tensors(self) -> dict[str, torch.Tensor]:
        with self._wrap_step_errors():
            self._backend.synchronize()
        return {name: t.detach().clone() for name, t in self._backend.checkpoint_tensors.items()}

    def _check_peak_memory(self) -> None:
        """Run and undo a step with the largest crops, so that too little memory shows at once."""
        recipe, step = self._recipe, self._state.step
        largest_phase = max(recipe.phases, key=recipe.get_crop_side)
        current_phase = recipe.get_phase(self._state.progress)
        if recipe.get_crop_side(largest_phase) > recipe.get_crop_side(current_phase):
            saved_tensors = self._copy_checkpoint_tensors()
            with self._wrap_step_errors():
                self._backend.run_step(step, self._sampler.draw_batch(step, largest_phase), 0)
                self._backend.synchronize()
            for name, tensor in self._backend.checkpoint_tensors.items():
                tensor.detach().copy_(saved_tensors[name])

    @contextmanager
    def _wrap_step_errors(self) -> Iterator[None]:
        try:
            yield
        except FloatingPointError as error:
            step = self._state.step
            rate = self._recipe.get_learning_rate(step, self._state.progress)
            raise TrainingError(
                f"Training diverged at step {step + 1}: {error}, at a learning rate of {rate:.3g}. "
                f"{self._run.checkpoint_path} holds the last finite state. Start again at a lower "
                "--rate."
            ) from None
        except (MemoryError, torch.OutOfMemoryError):
            raise TrainingError("Out of memory. Try a smaller --batch or --crop.") from None

    def _has_crossed(self, previous_progress: float, interval_count: int) -> bool:
        """Return whether the last step completed one of `interval_count` equal parts of the run."""
        return int(self._state.progress * interval_count) > int(previous_progress * interval_count)

    def _append_log_record(self, previous_progress: float) -> None:
        step = self._state.step
        rate = self._recipe.get_learning_rate(step - 1, previous_progress)
        record = LogRecord(
            step=step,
            epoch=round((self._state.crop_count or 0) / len(self._setup.samples), 3),
            seconds=round(self._budget.get_elapsed_seconds(), 2),
            rate=float(f"{rate:.4g}"),
            loss=round(fmean(self._unlogged_losses), 5),
        )
        self._state.history.append(record)
        self._unlogged_losses.clear()

    def _validate(self) -> None:
        """Add a point to the validation curve. `_finish` adds the last one."""
        state = self._state
        if not self._setup.val_samples or state.progress >= 1:
            return
        if state.curve_image_count is None:
            run_seconds = (
                self._budget.get_elapsed_seconds() + self._budget.estimate_remaining_seconds()
            )
            state.curve_image_count = self._validator.choose_curve_image_count(run_seconds)
        with self._wrap_step_errors():
            self._backend.synchronize()
        self._record_score(
            self._validator.validate_subset(self._get_model(), state.curve_image_count)
        )
        now = self._budget.get_elapsed_seconds()
        if self._context.rank == 0 and now > self._last_plot_time + CHECKPOINT_INTERVAL_SECONDS:
            self._log_writer.write_plot(state.history)
            self._last_plot_time = now

    def _record_score(self, miou: float | None) -> None:
        self._state.history[-1].val_miou = None if miou is None else round(miou, 2)

    def _is_checkpoint_due(self, is_curve_point: bool) -> bool:
        interval: float = CHECKPOINT_INTERVAL_SECONDS
        if is_curve_point:
            interval = min(interval, MIN_SAVE_INTERVAL_FACTOR * self._save_seconds)
        return self._budget.get_elapsed_seconds() > self._last_save_time + interval

    def _save_checkpoint(self) -> None:
        """Also write the logs, so that they never show a step that a resumed run will repeat."""
        with self._wrap_step_errors():
            self._backend.synchronize()
        state = self._state
        state.elapsed_seconds = self._budget.get_elapsed_seconds()
        if self._context.rank == 0:
            write_checkpoint(self._run.checkpoint_path, state, self._backend.checkpoint_tensors)
            write_model(self._get_model(), self._run.latest_model_path)
            self._log_writer.write_history(state.history)
        self._last_save_time = self._budget.get_elapsed_seconds()
        self._save_seconds = self._last_save_time - state.elapsed_seconds

    def _get_status(self, loss: float) -> Status:
        state = self._state
        scores = (row.val_miou for row in reversed(state.history) if row.val_miou is not None)
        return Status(
            recipe=self._recipe,
            backend_name=self._backend.name,
            step=state.step,
            progress=state.progress,
            seconds_left=self._budget.estimate_remaining_seconds(),
            loss=loss,
            val_miou=next(scores, None),
            val_image_count=state.curve_image_count,
        )

    def _get_model(self) -> Model:
        """Return the current model, without the distillation head and with adjusted logits."""
        model, trained_weights = self._setup.initial_model, self._backend.get_weights()
        weights = {name: trained_weights[name] for name in model.weights}
        bias = torch.from_numpy(weights[f"{model.architecture[-1].name}.conv.bias"])
        bias.sub_(self._class_weights.log().cpu(), alpha=self._recipe.logit_adjustment)
        provenance = replace(model.provenance, recipe=self._describe_run())
        return replace(model, weights=weights, provenance=provenance)

    def _count_bn_update_steps(self) -> int:
        count = max(MIN_BN_UPDATE_STEPS, 1 + self._state.step // 20)
        return min(self._recipe.bn_update_steps, count)

    def _estimate_finish_seconds(self) -> float:
        forward_seconds = self._mean_step_seconds / 2
        area_batch_count = 4 * count_crops(self._state.step) / self._batch_size
        forward_count = self._count_bn_update_steps() + area_batch_count
        return (
            forward_count * forward_seconds
            + self._validator.estimate_finalize_seconds()
            + EXIT_SECONDS
        )

    def _update_bn_stats(self) -> None:
        """Recompute the statistics on the last phase's crops without jitter, as in inference."""
        phase = replace(self._recipe.phases[-1], jitter=0)
        steps = range(self._state.step, self._state.step + self._count_bn_update_steps())
        batches = ((step, self._sampler.draw_batch(step, phase)) for step in steps)
        with self._wrap_step_errors():
            self._backend.synchronize()
            self._backend.update_bn_stats(batches)

    def _describe_run(self) -> dict[str, Any]:
        """Return the `recipe` object of the model's provenance."""
        return self._setup.describe_settings() | {
            "steps": self._state.step,
            "seconds": round(self._budget.get_elapsed_seconds()),
            "processes": self._context.world_size,
            "threads": self._context.thread_count,
            "device": self._context.device.type,
        }

    def _finish(self) -> TrainingResult:
        state, setup = self._state, self._setup
        last_tensors = self._copy_checkpoint_tensors()
        self._update_bn_stats()
        model = self._get_model()
        if self._recipe.match_areas:
            model = match_areas(model, self._cache, len(setup.samples), count_crops(state.step))
        model, evaluation = self._validator.finalize_model(model)
        if state.curve_image_count and state.curve_image_count < len(setup.val_samples):
            self._record_score(self._validator.validate_subset(model, state.curve_image_count))
        elif evaluation:
            self._record_score(evaluation.scores.miou)
        if self._context.rank == 0:
            state.elapsed_seconds = self._budget.get_elapsed_seconds()
            write_checkpoint(self._run.checkpoint_path, state, last_tensors)  # To extend the run.
            self._log_writer.write_history(state.history)
            self._log_writer.write_plot(state.history)
            write_model(model, self._run.model_path)
            self._run.latest_model_path.unlink(missing_ok=True)
        notice = self._describe_short_run() or describe_early_peak(state.history)
        return TrainingResult(self._run.model_path, model, evaluation, (notice,) if notice else ())

    def _describe_short_run(self) -> str | None:
        """Return a warning if a budget in minutes ended during the learning rate's warm-up."""
        step_count, warm_up_steps = self._state.step, self._recipe.warm_up_steps
        if not self._setup.request.budget.minutes or step_count >= warm_up_steps:
            return None
        return (
            f"The run ended at step {step_count}, within its {warm_up_steps} warm-up steps, so the "
            "model is barely trained. Give more --minutes."
        )
