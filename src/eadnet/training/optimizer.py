"""Muon for the hidden dense convs and Adam for the other parameters, on one flat vector."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from eadnet.training.config import Recipe
from eadnet.training.fused.newton_schulz import FusedOrthogonalizer
from eadnet.training.library import load_library
from eadnet.training.parameters import ParameterLayout

BETA1 = 0.9
BETA2 = {"muon": 0.99, "adam": 0.999}
ADAM_EPSILON = 1e-8
ADAM_UPDATE_RMS = 0.2
"""The typical root mean square of an Adam update. Muon's updates are scaled to match it."""

_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_ITERATIONS = 4

Scalar = float | Tensor
Orthogonalizer = Callable[[Tensor], Tensor]


class Optimizer:
    """Updates `parameters` in place. `exp_avg` and `exp_avg_sq` are its entire state."""

    def __init__(self, recipe: Recipe, layout: ParameterLayout, parameters: Tensor) -> None:
        self._recipe = recipe
        self._parameters = parameters.detach()
        self._layout = layout if recipe.optimiser == "muon" else ParameterLayout(layout.shapes, ())
        self.exp_avg = torch.zeros_like(self._parameters)
        self.exp_avg_sq = torch.zeros_like(self._parameters)
        self._orthogonalizers: dict[tuple[int, ...], Orthogonalizer] = {
            shape: create_orthogonalizer(shape, parameters) for shape in self._layout.matrix_groups
        }

    def step(self, gradient: Tensor, step: int, learning_rate: float) -> None:
        """Apply update number `step`, counted from 0."""
        self.apply(gradient, self.get_coefficients(step, learning_rate))

    def get_coefficients(self, step: int, learning_rate: float) -> tuple[float, float, float]:
        """Return the learning rate and Adam's two bias corrections, for `apply`."""
        beta2 = BETA2[self._recipe.optimiser]
        return learning_rate, 1 - BETA1 ** (step + 1), 1 - beta2 ** (step + 1)

    def apply(self, gradient: Tensor, coefficients: Sequence[Scalar]) -> None:
        """Apply one update. To capture it in a CUDA graph, pass 0-d tensors as `coefficients`."""
        learning_rate, correction1, correction2 = coefficients
        self.exp_avg.lerp_(gradient, 1 - BETA1)
        vectors = self._parameters, gradient, self.exp_avg, self.exp_avg_sq
        matrix_groups, remainders = zip(*map(self._layout.split_matrices, vectors), strict=True)
        for weights, gradients, exp_avg, _ in zip(*matrix_groups, strict=True):
            self._apply_muon(weights, gradients, exp_avg, learning_rate)
        adam_lr_ratio = self._recipe.adam_lr_ratio if self._layout.matrix_groups else 1
        self._apply_adam(remainders, learning_rate * adam_lr_ratio / correction1, correction2)

    def _apply_muon(
        self, weights: Tensor, gradients: Tensor, exp_avg: Tensor, learning_rate: Scalar
    ) -> None:
        nesterov_momentum = gradients.lerp(exp_avg, BETA1)
        update = self._orthogonalizers[weights.shape](nesterov_momentum)
        step_size = learning_rate * (ADAM_UPDATE_RMS * max(weights.shape[1:]) ** 0.5)
        weights.mul_(1 - learning_rate * self._recipe.weight_decay)
        if isinstance(step_size, Tensor):
            weights.addcmul_(update, step_size, value=-1)
        else:
            weights.sub_(update, alpha=step_size)

    def _apply_adam(
        self, vectors: tuple[Tensor, ...], step_size: Scalar, correction2: Scalar
    ) -> None:
        weights, gradient, exp_avg, exp_avg_sq = vectors
        exp_avg_sq.lerp_(gradient * gradient, 1 - BETA2[self._recipe.optimiser])
        denominator = (exp_avg_sq / correction2).sqrt_().add_(ADAM_EPSILON)
        weights.addcdiv_(exp_avg * step_size, denominator, value=-1)


def create_orthogonalizer(shape: Sequence[int], like: Tensor) -> Orthogonalizer:
    """Return the fastest `orthogonalize` for `shape`, with the device and dtype of `like`."""
    if like.is_cpu and has_fast_bfloat16(like.device):  # The iteration tolerates bfloat16.
        return lambda matrices: orthogonalize(matrices.bfloat16())
    if like.is_cpu and like.dtype == torch.float32 and load_library():
        return FusedOrthogonalizer(shape, _NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_ITERATIONS)
    return orthogonalize


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return `matrices`, (N, rows, columns), with singular values near 1, by Newton-Schulz."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for iteration in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrices @ matrices.mT
        if iteration == 0:  # A tighter bound on the largest singular value saves one iteration.
            bound = gram.norm(dim=(1, 2), keepdim=True) + 1e-12
            matrices, gram = matrices * bound.rsqrt(), gram / bound
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, factor, matrices, beta=linear)
    return matrices


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has hardware instructions for bfloat16 matrix products."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
