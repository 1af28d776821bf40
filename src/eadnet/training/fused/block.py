"""The MMRFC block.

The four 1x1 convs of its branches are one matrix product, and its inner BatchNorm is folded into
the 1x1 conv that follows it.
"""

import torch
from torch import Tensor

from eadnet.model.architecture import BRANCH_COUNT, get_branch_dilations
from eadnet.training.fused.matrix import PackedMatrix
from eadnet.training.fused.norm import Activation, BatchNorm
from eadnet.training.fused.runner import KernelCall, Scratch, make_constant
from eadnet.training.fused.tape import RecordBackward, Tape, WeightScope
from eadnet.training.library import get_branch_kernel_name

# The weights of each kernel. Its backward kernel reads all but the last, a bias.
_VERTICAL = "reduce.bias", "vertical.weight", "vertical.bias"
_HORIZONTAL = "prelu.weight", "horizontal.weight", "horizontal.bias"
_DEPTHWISE = "depthwise.weight", "depthwise.bias"


def record_block(
    tape: Tape, weights: WeightScope, source: Tensor, dilation: int, dropout_prob: float
) -> tuple[Tensor, RecordBackward]:
    """Record the forward pass of a block on `source`."""
    branches = _Branches(tape, weights, source, dilation)
    mixing = _MixingConv(tape, weights, branches.widened)
    dropout_mask = torch.empty(len(source), 1, 1, source.shape[3], dtype=torch.float32)
    tape.add_prologue(lambda: dropout_mask.bernoulli_(1 - dropout_prob).div_(1 - dropout_prob))
    activation = Activation(tape, weights, mixing.norm, mixing.output, dropout_mask, source)

    def backward(grad_output: Tensor) -> tuple[Tensor, ...]:
        grad_source = activation.backward(grad_output)
        grad_widened = mixing.backward(grad_source, dropout_mask)
        branches.backward(grad_widened, grad_source)
        return (grad_source,)

    return activation.output, backward


class _Branches:
    """Computes `widened`: the branches' merged outputs, then a depthwise conv of them."""

    def __init__(self, tape: Tape, weights: WeightScope, source: Tensor, dilation: int) -> None:
        self._tape = tape
        self._weights = weights
        self._source = source
        self._branches = [weights.get_child(f"branches.{index}") for index in range(BRANCH_COUNT)]
        self._dilations = get_branch_dilations(dilation)
        *size_nhw, channels = source.shape
        self._branch_width = channels // 8
        self._reduce_matrix = _stack_views([branch["reduce.weight"] for branch in self._branches])
        self._reduced = tape.allocate(*size_nhw, channels // 2)
        self.widened = tape.allocate(*source.shape)
        self._vertical_outputs = tape.allocate(BRANCH_COUNT, *size_nhw, self._branch_width)
        self._merged, depthwise_output = self.widened.chunk(2, 3)

        reduce_matrix = PackedMatrix.from_weights(tape, self._reduce_matrix)
        self._center = _make_zero_center(tape, channels)
        reduce = reduce_matrix.multiply(source, self._reduced, bfloat16_center=self._center)
        tape.add_pass(source, reduce, row_local=True)
        branch_calls = (call for index in range(BRANCH_COUNT) for call in self._forward(index))
        tape.add_pass(source, *branch_calls)
        depthwise_weights = weights.get_values(*_DEPTHWISE)
        call = KernelCall("depthwise_1", [self._merged], depthwise_weights, (), [depthwise_output])
        tape.add_pass(source, call)

    def backward(self, grad_widened: Tensor, grad_source: Tensor) -> None:
        """Record the backward pass, which adds to `grad_source`."""
        tape, source, indices = self._tape, self._source, range(BRANCH_COUNT)
        grad_merged, grad_depthwise = grad_widened.chunk(2, 3)
        grad_vertical = tape.allocate(*self._vertical_outputs.shape)
        tape.add_pass(
            source,
            self._depthwise_backward(grad_depthwise, grad_merged),
            *(self._horizontal_backward(i, grad_merged, grad_vertical[i]) for i in indices),
        )
        tape.release(grad_widened)
        grad_reduced = tape.allocate_scratch(source, len(self._reduce_matrix))
        grad_weights = [branch.get_gradients("reduce.weight")[0] for branch in self._branches]
        grad_matrix = PackedMatrix.for_gradient(tape, _stack_views(grad_weights))
        transposed = PackedMatrix.from_weights(tape, self._reduce_matrix.T)
        grad_center = _make_zero_center(tape, len(self._reduce_matrix))
        tape.add_pass(
            source,
            *(self._vertical_backward(i, grad_vertical[i], grad_reduced) for i in indices),
            grad_matrix.accumulate_gradient(grad_reduced, source, self._center),
            transposed.multiply(
                grad_reduced, grad_source, addend=grad_source, bfloat16_center=grad_center
            ),
        )
        tape.release(grad_vertical, grad_reduced.storage)

    def _forward(self, index: int) -> tuple[KernelCall, KernelCall]:
        branch, intermediate = self._branches[index], self._vertical_outputs[index]
        dilation_y, dilation_x = self._dilations[index]
        vertical = KernelCall(
            self._get_kernel_name(index, vertical=True),
            features=[_select_branch(self._reduced, index)],
            weights=branch.get_values(*_VERTICAL),
            scalars=[dilation_y],
            outputs=[intermediate],
        )
        horizontal = KernelCall(
            self._get_kernel_name(index, vertical=False),
            features=[intermediate],
            weights=branch.get_values(*_HORIZONTAL),
            scalars=[dilation_x],
            outputs=[_select_branch(self._merged, index)],
        )
        return vertical, horizontal

    def _depthwise_backward(self, grad_depthwise: Tensor, grad_merged: Tensor) -> KernelCall:
        return KernelCall(
            "depthwise_backward_1",
            features=[grad_depthwise, self._merged, grad_merged],
            weights=self._weights.get_values(*_DEPTHWISE[:-1]),
            outputs=[grad_merged],
            sums=self._weights.get_gradients(*_DEPTHWISE),
        )

    def _horizontal_backward(
        self, index: int, grad_merged: Tensor, grad_vertical: Tensor
    ) -> KernelCall:
        return KernelCall(
            f"{self._get_kernel_name(index, vertical=False)}_backward",
            features=[_select_branch(grad_merged, index), self._vertical_outputs[index]],
            weights=self._branches[index].get_values(*_HORIZONTAL[:-1]),
            scalars=[self._dilations[index][1]],
            outputs=[grad_vertical],
            sums=self._branches[index].get_gradients(*_HORIZONTAL),
        )

    def _vertical_backward(
        self, index: int, grad_vertical: Tensor, grad_reduced: Scratch
    ) -> KernelCall:
        return KernelCall(
            f"{self._get_kernel_name(index, vertical=True)}_backward",
            features=[grad_vertical, _select_branch(self._reduced, index)],
            weights=self._branches[index].get_values(*_VERTICAL[:-1]),
            scalars=[self._dilations[index][0]],
            outputs=[Scratch(_select_branch(grad_reduced.storage, index), grad_reduced.height)],
            sums=self._branches[index].get_gradients(*_VERTICAL),
        )

    def _get_kernel_name(self, index: int, vertical: bool) -> str:
        return get_branch_kernel_name(self._branch_width, index == 0, vertical)


class _MixingConv:
    """The 1x1 conv with the inner BatchNorm folded in, and the statistics of the outer BatchNorm.

    The outer BatchNorm cancels any constant. `output` therefore omits the biases of the conv and
    of the inner BatchNorm, and their gradients are zero. In bfloat16, the products also subtract
    the mean of `widened` before rounding it, or a nearly constant channel would lose its signal.
    """

    def __init__(self, tape: Tape, weights: WeightScope, widened: Tensor) -> None:
        self._tape = tape
        self._weights = weights
        self._widened = widened
        self._inner_norm = BatchNorm(tape, weights.get_child("inner_norm"), widened)
        self._matrix = matrix = weights["conv.weight"].flatten(1)
        self._packed = PackedMatrix.from_weights(tape, matrix).packed
        mean, inverse_std, scale, bias = self._inner_norm.get_parameters()
        self._center = mean if tape.use_bfloat16 else None
        conv_bias, running_mean = weights.get_values("conv.bias", "norm.running_mean")
        folded, center = PackedMatrix(*matrix.shape), torch.empty_like(conv_bias)

        def fold_inner_norm() -> None:
            factor = scale * inverse_std
            torch.mul(self._packed, factor[:, None], out=folded.packed)
            negated_offset = -bias if tape.use_bfloat16 else factor.mul_(mean).sub_(bias)
            torch.addmv(running_mean - conv_bias, matrix, negated_offset, out=center)

        tape.add_operation(fold_inner_norm)
        self.output = tape.allocate(*widened.shape)
        tape.add_pass(widened, folded.multiply(widened, self.output, bfloat16_center=self._center))
        self.norm = BatchNorm(tape, weights.get_child("norm"), self.output, center)

    def backward(self, grad_output: Tensor, dropout_mask: Tensor) -> Tensor:
        """Record and return the gradient of `widened`. `grad_output` is not modified."""
        tape, weights, channels = self._tape, self._weights, len(self._matrix)
        result = self.output  # These rows were just read, so overwriting them saves cache misses.
        grad_matrix = PackedMatrix.for_gradient(tape, *weights.get_gradients("conv.weight"))
        tape.add_pass(
            grad_output,
            self.norm.backward(grad_output, dropout_mask, result),
            grad_matrix.accumulate_gradient(result, self._widened, self._center),
        )
        inverse_std = self._inner_norm.inverse_std[:, None]
        scale = weights["inner_norm.weight"][:, None]
        (grad_scale,) = weights.get_gradients("inner_norm.weight")

        def unfold_gradients() -> None:
            torch.sum(grad_matrix.packed.mul_(inverse_std) * self._packed, (0, 2), out=grad_scale)
            grad_matrix.packed.mul_(scale)

        tape.add_operation(unfold_gradients)
        grad_normalized = tape.allocate_scratch(grad_output, channels)
        transposed = PackedMatrix.from_weights(tape, self._matrix.T)
        grad_center = _make_zero_center(tape, channels)
        tape.add_pass(
            grad_output,
            transposed.multiply(result, grad_normalized, bfloat16_center=grad_center),
            self._inner_norm.backward(grad_normalized, make_constant(1, channels), result),
        )
        tape.release(grad_normalized.storage)
        return result


def _make_zero_center(tape: Tape, channels: int) -> Tensor | None:
    """Return the `bfloat16_center` of a product whose source needs no centering."""
    return torch.zeros(channels, dtype=torch.float32) if tape.use_bfloat16 else None


def _select_branch(features: Tensor, index: int) -> Tensor:
    return features.chunk(BRANCH_COUNT, 3)[index]


def _stack_views(weights: list[Tensor]) -> Tensor:
    """View the branches' 1x1 convs as one matrix. ParameterLayout stores them consecutively."""
    first = weights[0]
    output_count, input_count = first.shape[:2]
    assert all(w.data_ptr() == first.data_ptr() + i * w.nbytes for i, w in enumerate(weights))
    return first.as_strided((len(weights) * output_count, input_count), (input_count, 1))
