"""Training back ends: each runs one step from drawn parameters. None reads a clock or a file."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from eadnet.model.file import Float32Array
from eadnet.nn import EADNet
from eadnet.training.augmentation.geometric import Crop
from eadnet.training.augmentation.rendering import render_batch
from eadnet.training.augmentation.sampling import AugmentationParams
from eadnet.training.config import Recipe
from eadnet.training.data import SampleCache
from eadnet.training.distributed import DistributedContext
from eadnet.training.fused.norm import BN_MOMENTUM
from eadnet.training.loss import compute_loss
from eadnet.training.optimizer import Optimizer, Scalar
from eadnet.training.parameters import FlatParameterModel

BatchParams = Sequence[AugmentationParams]


@dataclass(frozen=True)
class BackendConfig:
    """What a back end is built from."""

    network: EADNet
    """The initial network. It has a distillation head if `cache` has teacher features."""
    recipe: Recipe
    cache: SampleCache
    class_weights: Tensor
    """float32 (classes,), on the device."""
    context: DistributedContext
    seed: int
    cuda_graphs: bool = False


class TrainingBackend(Protocol):
    """The interface through which `Trainer` trains a network."""

    name: str
    """Completes the sentence "Training with ..."."""
    checkpoint_tensors: Mapping[str, Tensor]
    """Every tensor that a step changes, by its key in the checkpoint. Loading overwrites them in
    place. All back ends use the layout of `EagerBackend`, so a run can resume on another."""

    def run_step(self, step: int, batch: BatchParams, learning_rate: float) -> float:
        """Render `batch`, and apply update number `step`, counted from 0.

        Return the label loss. An asynchronous back end may return that of an earlier step.
        Raise FloatingPointError, here or in `synchronize`, if a value is not finite.
        """

    def synchronize(self) -> None:
        """Wait for all steps. If it returns, `checkpoint_tensors` are finite and may be saved."""

    def update_bn_stats(self, batches: Iterable[tuple[int, BatchParams]]) -> None:
        """Replace the BatchNorm statistics by their mean over the (step, batch) pairs, if any."""

    def get_weights(self) -> Mapping[str, Float32Array]:
        """Return a copy of the network's weights, by their names in a model file."""


class EagerBackend:
    """Renders one crop at a time, and runs `model` and the optimizer synchronously."""

    def __init__(self, name: str, model: FlatParameterModel, config: BackendConfig) -> None:
        self.name = name
        self._model = model
        self._config = config
        self._context = config.context
        self._parallel_model = config.context.wrap_data_parallel(model)
        self._optimizer = Optimizer(config.recipe, model.layout, model.flat_parameters)
        self.checkpoint_tensors: Mapping[str, Tensor] = {
            "parameters": model.flat_parameters,
            "statistics": model.bn_statistics,
            "mean": self._optimizer.exp_avg,
            "square": self._optimizer.exp_avg_sq,
        }

    def run_step(self, step: int, batch: BatchParams, learning_rate: float) -> float:
        coefficients = self._optimizer.get_coefficients(step, learning_rate)
        return check_step_sums(
            self._update_parameters(self._render_batch(step, batch), coefficients)
        )

    def synchronize(self) -> None:
        """Do nothing, because `run_step` is synchronous."""

    @torch.no_grad()
    def update_bn_stats(self, batches: Iterable[tuple[int, BatchParams]]) -> None:
        statistics = self._model.bn_statistics
        _, running_variances = statistics
        total, batch_count = torch.zeros_like(statistics), 0
        for step, batch in batches:
            # Rounding against a large running variance would hide a small batch variance.
            running_variances.zero_()
            previous = statistics.clone()
            images, labels, _ = self._render_batch(step, batch)
            self._model(images, labels)
            total += previous.lerp(statistics, 1 / BN_MOMENTUM)  # Inverts the moving average.
            batch_count += 1
        if batch_count:
            statistics.copy_(total / batch_count)
            self._average_bn_statistics()

    def get_weights(self) -> Mapping[str, Float32Array]:
        return self._model.get_weights()

    def _update_parameters(self, batch: Crop, coefficients: Sequence[Scalar]) -> Tensor:
        """Train on `batch` without host synchronization. Return the input of `check_step_sums`."""
        parameters = self._model.flat_parameters
        parameters.grad = None
        label_loss, total_loss = self._compute_losses(batch)
        torch.autograd.backward(total_loss)
        assert parameters.grad is not None
        self._average_bn_statistics()
        self._optimizer.apply(parameters.grad, coefficients)
        tensors = label_loss, parameters.grad, self._model.bn_statistics, parameters
        return torch.stack([tensor.detach().sum() for tensor in tensors])

    def _render_batch(self, step: int, batch: BatchParams) -> Crop:
        """Also seed PyTorch's generator, which this step's noise and dropout use."""
        seeds = np.random.SeedSequence([self._config.seed, step, self._context.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        return self._render_crops(batch)

    def _render_crops(self, batch: BatchParams) -> Crop:
        return render_batch(self._config.cache, batch)

    def _compute_losses(self, batch: Crop) -> tuple[Tensor, Tensor]:
        """Return the label loss of the global batch, and the loss to differentiate."""
        recipe = self._config.recipe
        class_sums, *auxiliary_outputs = self._parallel_model(batch.image, batch.labels)
        # This term is zero, but carries the local gradient. The factor cancels DDP's averaging.
        gradient_term = (class_sums - class_sums.detach()) * self._context.world_size
        global_sums = self._context.all_reduce_sum(class_sums) + gradient_term
        loss = compute_loss(global_sums, self._config.class_weights, float(recipe.balanced_loss))
        if batch.teacher_features is None:
            return loss, loss
        predicted_features = auxiliary_outputs[0].movedim(1, 3).float()
        feature_loss = functional.mse_loss(predicted_features, batch.teacher_features)
        return loss, loss + recipe.distillation_weight * feature_loss

    def _average_bn_statistics(self) -> None:
        if self._context.world_size > 1:
            statistics = self._model.bn_statistics
            statistics.copy_(self._context.all_reduce_sum(statistics) / self._context.world_size)


def check_step_sums(sums: Tensor) -> float:
    """Return the first of a step's four sums, which is its loss, if all are finite."""
    values: list[float] = sums.tolist()
    for name, value in zip(("loss", "gradient", "statistics", "weights"), values, strict=True):
        if not math.isfinite(value):
            raise FloatingPointError(f"the {name} became {value}")
    return values[0]
