"""The loss's per-class sums, computed without storing full-resolution logits."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from eadnet.datasets.dataset import IGNORE
from eadnet.training.fused.runner import KernelCall, KernelPass
from eadnet.training.library import CHANNEL_GROUP

_BLOCK_WIDTH = 4 * CHANNEL_GROUP


class _Block(NamedTuple):
    """The nonzero rows of some columns of the upsampling matrix, which is banded."""

    inputs: slice
    outputs: slice
    matrix: Tensor


def compute_class_sums(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the same as `eadnet.training.loss.compute_class_sums`.

    Matrix products upsample the width, and the kernel upsamples the height.
    """
    width = labels.shape[2]
    blocks = _build_upsampling_blocks(logits.shape[3], width)
    rows = _UpsampleWidth.apply(logits.transpose(1, 2).contiguous(), blocks)
    labels = functional.pad(labels, (0, -width % CHANNEL_GROUP), value=IGNORE).contiguous()
    sums: Tensor = _ClassSums.apply(rows, labels[:, :, None])
    return sums


@lru_cache(maxsize=8)
def _build_upsampling_blocks(input_width: int, output_width: int) -> list[_Block]:
    """Split the matrix that resizes a row and zero-pads it to a multiple of CHANNEL_GROUP."""
    identity = torch.eye(input_width, dtype=torch.float32)[None]
    matrix = functional.interpolate(identity, output_width, mode="linear")[0]
    matrix = functional.pad(matrix, (0, -output_width % CHANNEL_GROUP))
    blocks = []
    for start in range(0, output_width, _BLOCK_WIDTH):
        outputs = slice(start, min(start + _BLOCK_WIDTH, matrix.shape[1]))
        used_rows = matrix[:, outputs].any(1).nonzero()
        inputs = slice(int(used_rows[0]), int(used_rows[-1]) + 1)
        blocks.append(_Block(inputs, outputs, matrix[inputs, outputs].contiguous()))
    return blocks


def _run_per_image(image_count: int, call: KernelCall) -> None:
    KernelPass(image_count, 1, torch.get_num_threads(), [call])()


class _UpsampleWidth(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, blocks: list[_Block]) -> Tensor:
        ctx.blocks, ctx.input_shape = blocks, logits.shape
        output = logits.new_empty(*logits.shape[:3], blocks[-1].outputs.stop)
        input_rows, output_rows = logits.flatten(0, 2), output.flatten(0, 2)
        for inputs, outputs, matrix in blocks:
            torch.mm(input_rows[:, inputs], matrix, out=output_rows[:, outputs])
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        grad_logits = grad_output.new_zeros(ctx.input_shape)
        input_rows, output_rows = grad_logits.flatten(0, 2), grad_output.flatten(0, 2)
        for inputs, outputs, matrix in ctx.blocks:
            input_rows[:, inputs].addmm_(output_rows[:, outputs], matrix.T)
        return grad_logits, None


class _ClassSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(rows, labels)
        sums = rows.new_empty(rows.shape[2], 4)
        _run_per_image(len(rows), KernelCall("class_sums", [rows, labels], sums=[sums]))
        return sums

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor, None]:
        rows, labels = ctx.saved_tensors
        grad_rows = torch.empty_like(rows)
        call = KernelCall(
            "class_sums_backward", [rows, labels], [grad_sums.contiguous()], outputs=[grad_rows]
        )
        _run_per_image(len(rows), call)
        return grad_rows, None
