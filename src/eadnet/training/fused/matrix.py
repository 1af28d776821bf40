"""The weights of dense convs, packed for the matrix product kernels."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from eadnet.training.fused.runner import Features, KernelCall, make_constant
from eadnet.training.fused.tape import Tape
from eadnet.training.library import CHANNEL_GROUP


class PackedMatrix:
    """A matrix (outputs, inputs), stored as (output groups, inputs, CHANNEL_GROUP)."""

    def __init__(self, output_count: int, input_count: int) -> None:
        self.padded_output_count = output_count + -output_count % CHANNEL_GROUP
        group_count = self.padded_output_count // CHANNEL_GROUP
        self.packed = torch.zeros(group_count, input_count, CHANNEL_GROUP, dtype=torch.float32)

    @classmethod
    def from_weights(cls, tape: Tape, weights: Tensor, input_count: int = 0) -> PackedMatrix:
        """Repack `weights`, (outputs, ...), at each step, zero-padded to `input_count` inputs."""
        matrix = cls(len(weights), input_count or weights[0].numel())
        for packed, unpacked in matrix._pair_views(weights):
            tape.add_prologue(partial(packed.copy_, unpacked))
        return matrix

    @classmethod
    def for_gradient(cls, tape: Tape, destination: Tensor) -> PackedMatrix:
        """Return a matrix that is unpacked into `destination`, (outputs, ...), at each step."""
        matrix = cls(len(destination), destination[0].numel())
        for packed, unpacked in matrix._pair_views(destination):
            tape.add_epilogue(partial(unpacked.copy_, packed))
        return matrix

    def multiply(
        self,
        source: Features,
        output: Features,
        addend: Tensor | None = None,
        bfloat16_center: Tensor | None = None,
    ) -> KernelCall:
        """Return the call for `output = addend + source @ self.T`. `addend` may be `output`.

        With `bfloat16_center`, (inputs,), the factors are `source - bfloat16_center` and `self.T`,
        both rounded to bfloat16.
        """
        if addend is None:
            addend = make_constant(0, self.padded_output_count)
        call = KernelCall(
            "product", [source, addend], [self.packed], outputs=[output], flatten_rows=True
        )
        return _select_precision(call, bfloat16_center)

    def accumulate_gradient(
        self, grad_output: Features, source: Features, bfloat16_center: Tensor | None = None
    ) -> KernelCall:
        """Return the call for `self = grad_output.T @ source`, rounded as in `multiply`."""
        features = [grad_output, source]
        call = KernelCall("weight_gradient", features, sums=[self.packed], flatten_rows=True)
        return _select_precision(call, bfloat16_center)

    def _pair_views(self, weights: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return (packed, unpacked) views of the full output groups, and of a partial last one."""
        group_count, remainder = divmod(len(weights), CHANNEL_GROUP)
        packed = torch.unflatten(self.packed.mT[..., : weights[0].numel()], 2, weights.shape[1:])
        full_groups = weights[: group_count * CHANNEL_GROUP]
        pairs = [
            (packed[:group_count], torch.unflatten(full_groups, 0, (group_count, CHANNEL_GROUP)))
        ]
        if remainder:
            pairs.append((packed[group_count, :remainder], weights[-remainder:]))
        return pairs


def _select_precision(call: KernelCall, bfloat16_center: Tensor | None) -> KernelCall:
    if bfloat16_center is None:
        return call
    return call._replace(kernel=f"{call.kernel}_bfloat16", weights=[*call.weights, bfloat16_center])
