"""BatchNorm in training mode, and the dropout, residual sum and PReLU that follow it."""

import torch
from torch import Tensor

from eadnet.model.architecture import NORM_EPSILON
from eadnet.training.fused.runner import Features, KernelCall, KernelPass, make_constant
from eadnet.training.fused.tape import RecordBackward, Tape, WeightScope

BN_MOMENTUM = 0.1
"""The default of torch.nn.BatchNorm2d."""


class BatchNorm:
    """Records the batch statistics of `source`, in the pass that writes it.

    The moments are taken about `center` to avoid cancellation. That is the running mean by
    default. If `source` omits a constant offset, pass the running mean minus that offset.
    """

    def __init__(
        self, tape: Tape, weights: WeightScope, source: Tensor, center: Tensor | None = None
    ) -> None:
        self._weights = weights
        self._source = source
        self._pixel_count = source[..., 0].numel()
        self._running_mean, self._running_var = weights.get_values("running_mean", "running_var")
        self.mean = torch.empty_like(self._running_mean)
        self.inverse_std = torch.empty_like(self._running_var)
        center = self._running_mean if center is None else center
        moments = torch.empty(2, len(center), dtype=torch.float32)
        call = KernelCall("moments", [source], [center], sums=moments.unbind())
        tape.add_pass(source, call, row_local=True)
        tape.add_operation(self._build_statistics_pass(center, moments))

    def get_parameters(self) -> list[Tensor]:
        """Return the batch's mean and inverse standard deviation, then the scale and the bias."""
        return [self.mean, self.inverse_std, *self._weights.get_values("weight", "bias")]

    def backward(self, grad_output: Features, dropout_mask: Tensor, result: Tensor) -> KernelCall:
        """Return the call that writes the source's gradient to `result`.

        The gradients of the scale and the bias must be complete before it runs.
        """
        weights = [*self.get_parameters()[:3], *self._weights.get_gradients("weight", "bias")]
        features = [grad_output, self._source, dropout_mask]
        return KernelCall("norm_backward", features, weights, [self._pixel_count], [result])

    def _build_statistics_pass(self, center: Tensor, moments: Tensor) -> KernelPass:
        """`center` may be the running mean, so that is updated last."""
        shared = [*moments, torch.tensor([NORM_EPSILON, BN_MOMENTUM], dtype=torch.float32)]
        running = [self._running_mean, self._running_var]
        signatures = {
            "statistics": ([center], [self.mean, self.inverse_std]),
            "running_statistics": (running, running),
        }
        calls = [
            KernelCall(name, (), inputs + shared, [self._pixel_count], _view_as_pixels(outputs))
            for name, (inputs, outputs) in signatures.items()
        ]
        return KernelPass(1, 1, 1, calls)


class Activation:
    """Records `output = prelu(dropout_mask * norm(source) + residual)`."""

    def __init__(
        self,
        tape: Tape,
        weights: WeightScope,
        norm: BatchNorm,
        source: Tensor,
        dropout_mask: Tensor,
        residual: Tensor,
    ) -> None:
        self._tape = tape
        self._features = [source, dropout_mask, residual]
        self._weights = [*norm.get_parameters(), weights["prelu.weight"]]
        self._grad_weights = weights.get_gradients("norm.weight", "norm.bias", "prelu.weight")
        self.output = tape.allocate(*source.shape)
        call = KernelCall("activate", self._features, self._weights, outputs=[self.output])
        tape.add_pass(source, call)

    def backward(self, grad_output: Tensor) -> Tensor:
        """Record and return the gradient of PReLU's input."""
        result = self._tape.allocate(*grad_output.shape)
        features = [grad_output, *self._features]
        call = KernelCall(
            "activate_backward", features, self._weights, outputs=[result], sums=self._grad_weights
        )
        self._tape.add_pass(grad_output, call, row_local=True)
        self._tape.release(grad_output)
        return result


def record_norm_activation(
    tape: Tape, weights: WeightScope, source: Tensor, source_backward: RecordBackward
) -> tuple[Tensor, RecordBackward]:
    """Append BatchNorm and PReLU to the layer that returned `source` and `source_backward`."""
    dropout_mask = make_constant(1, source.shape[3])
    residual = make_constant(0, source.shape[3])
    norm = BatchNorm(tape, weights.get_child("norm"), source)
    activation = Activation(tape, weights, norm, source, dropout_mask, residual)

    def backward(grad_output: Tensor) -> tuple[Tensor, ...]:
        gradient = activation.backward(grad_output)
        tape.add_pass(gradient, norm.backward(gradient, dropout_mask, result=gradient))
        return source_backward(gradient)

    return activation.output, backward


def _view_as_pixels(vectors: list[Tensor]) -> list[Tensor]:
    return [vector.view(1, 1, 1, -1) for vector in vectors]
