"""`eadnet.training.loss.compute_class_sums`, without logits at the size of the labels.

A cell is the square of SCALE by SCALE labels between four adjacent logits. Cells at the border
extend past the labels, so there are (height + 1) by (width + 1) of them.
"""

# Triton's kernel language is not typed Python, and the formatter would spread its signatures.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# fmt: off
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from eadnet.gpu.kernels.tiles import is_inside, load_vector
from eadnet.training.cuda.depthwise import split_pixels
from eadnet.training.cuda.launch import (
    count_tiles,
    get_pixels,
    jit_kernel,
    launch_kernel,
    load_pixels,
    locate_pixels,
    store_sum,
)

_TILE_ELEMENTS = 1024


@triton.jit
def locate_corners(images, rows, columns, height, width):
    """Return the pixel indices of the cells' top left, top right, bottom left and bottom right."""
    top = (images * height + tl.maximum(rows - 1, 0)) * width
    bottom = (images * height + tl.minimum(rows, height - 1)) * width
    left, right = tl.maximum(columns - 1, 0), tl.minimum(columns, width - 1)
    return top + left, top + right, bottom + left, bottom + right


@triton.jit
def evaluate_softmax(logits, labels, images, label_rows, label_columns, mask, label_height,
                     label_width, class_count):
    """Return the log probabilities, the probabilities and the one-hot labels of one label a cell.

    The last two are zero for unlabeled pixels.
    """
    classes = tl.arange(0, logits.shape[1])[None, :]
    offsets = (images * label_height + label_rows).to(tl.int64) * label_width + label_columns
    mask = mask & is_inside(label_rows, label_columns, label_height, label_width)
    class_ids = tl.load(labels + offsets, mask, 255).to(tl.int32)
    logits = tl.where(classes < class_count, logits, -1e30)
    logits -= tl.max(logits, 1, keep_dims=True)
    exponentials = tl.exp(logits)
    total = tl.sum(exponentials, 1, keep_dims=True)
    is_labeled = class_ids < class_count
    probabilities = exponentials * tl.where(is_labeled, 1.0 / total, 0.0)
    return logits - tl.log(total), probabilities, is_labeled & (classes == class_ids)


@jit_kernel
def sum_classes(logits, labels, partials, pixel_count, height, width, class_count,
                SCALE: tl.constexpr, PLANES: tl.constexpr, TILE: tl.constexpr):
    """Store (4, PLANES) sums for TILE of the `pixel_count` cells."""
    cells = get_pixels(tl.program_id(0), TILE)
    images, rows, columns = split_pixels(cells, height + 1, width + 1)
    mask = cells < pixel_count
    top_left, top_right, bottom_left, bottom_right = locate_corners(images, rows, columns,
                                                                    height, width)
    predicted = tl.zeros((TILE, PLANES), tl.float32)
    intersection = tl.zeros((TILE, PLANES), tl.float32)
    nll, count = tl.zeros((TILE, PLANES), tl.float32), tl.zeros((TILE, PLANES), tl.float32)
    for y in range(SCALE):
        left = interpolate_rows(logits, top_left, bottom_left, mask, (y + 0.5) / SCALE, PLANES)
        right = interpolate_rows(logits, top_right, bottom_right, mask, (y + 0.5) / SCALE, PLANES)
        for x in range(SCALE):
            log_probabilities, probabilities, one_hot = evaluate_softmax(
                left + (right - left) * ((x + 0.5) / SCALE), labels, images,
                rows * SCALE + (y - SCALE // 2), columns * SCALE + (x - SCALE // 2), mask,
                height * SCALE, width * SCALE, class_count)
            predicted += probabilities
            intersection += tl.where(one_hot, probabilities, 0.0)
            nll -= tl.where(one_hot, log_probabilities, 0.0)
            count += tl.where(one_hot, 1.0, 0.0)
    first_row = 4 * tl.program_id(0).to(tl.int64)
    store_sum(partials, first_row, predicted)
    store_sum(partials, first_row + 1, intersection)
    store_sum(partials, first_row + 2, nll)
    store_sum(partials, first_row + 3, count)


@jit_kernel
def compute_logit_gradient(logits, labels, grad_sums, grad_logits, pixel_count, height, width,
                           class_count,
                           SCALE: tl.constexpr, PLANES: tl.constexpr, TILE: tl.constexpr):
    """Add each cell's gradient to its corners in float32 `grad_logits`."""
    cells = get_pixels(tl.program_id(0), TILE)
    images, rows, columns = split_pixels(cells, height + 1, width + 1)
    mask = cells < pixel_count
    top_left, top_right, bottom_left, bottom_right = locate_corners(images, rows, columns,
                                                                    height, width)
    grad_top_left = tl.zeros((TILE, PLANES), tl.float32)
    grad_top_right = tl.zeros((TILE, PLANES), tl.float32)
    grad_bottom_left = tl.zeros((TILE, PLANES), tl.float32)
    grad_bottom_right = tl.zeros((TILE, PLANES), tl.float32)
    for y in range(SCALE):
        row_weight = (y + 0.5) / SCALE
        left = interpolate_rows(logits, top_left, bottom_left, mask, row_weight, PLANES)
        right = interpolate_rows(logits, top_right, bottom_right, mask, row_weight, PLANES)
        for x in range(SCALE):
            column_weight = (x + 0.5) / SCALE
            _, probabilities, one_hot = evaluate_softmax(
                left + (right - left) * column_weight, labels, images,
                rows * SCALE + (y - SCALE // 2), columns * SCALE + (x - SCALE // 2), mask,
                height * SCALE, width * SCALE, class_count)
            grad_probabilities = tl.where(one_hot, load_vector(grad_sums, 1, PLANES), 0.0)
            grad_probabilities += load_vector(grad_sums, 0, PLANES)
            grad_log = grad_probabilities * probabilities
            grad_log -= tl.where(one_hot, load_vector(grad_sums, 2, PLANES), 0.0)
            gradient = grad_log - probabilities * tl.sum(grad_log, 1, keep_dims=True)
            grad_top_left += gradient * ((1 - row_weight) * (1 - column_weight))
            grad_top_right += gradient * ((1 - row_weight) * column_weight)
            grad_bottom_left += gradient * (row_weight * (1 - column_weight))
            grad_bottom_right += gradient * (row_weight * column_weight)
    add_pixels(grad_logits, top_left, grad_top_left, mask)
    add_pixels(grad_logits, top_right, grad_top_right, mask)
    add_pixels(grad_logits, bottom_left, grad_bottom_left, mask)
    add_pixels(grad_logits, bottom_right, grad_bottom_right, mask)


@triton.jit
def interpolate_rows(logits, top, bottom, mask, weight, PLANES: tl.constexpr):
    upper = load_pixels(logits, top, mask, PLANES)
    return upper + (load_pixels(logits, bottom, mask, PLANES) - upper) * weight


@triton.jit
def add_pixels(features, pixels, values, mask):
    tl.atomic_add(locate_pixels(features, pixels, values.shape[1]), values, mask, sem="relaxed")


# fmt: on
def compute_fused_class_sums(logits: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return float32 (class_count, 4) sums.

    Args:
        logits: (N, h, w, planes), with `class_count` padded to a power of two.
        labels: uint8 (N, H, W), where H / h = W / w is an even integer.
    """
    sums: Tensor = _ClassSums.apply(logits.contiguous(), labels.contiguous(), class_count)
    return sums


class _ClassSums(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor, class_count: int) -> Tensor:
        batch_size, height, width, planes = logits.shape
        cell_count, tile = batch_size * (height + 1) * (width + 1), _TILE_ELEMENTS // planes
        scale = labels.shape[1] // height
        context.grid = (count_tiles(cell_count, tile),)
        context.sizes = cell_count, height, width, class_count, scale, planes, tile
        partials = logits.new_empty((*context.grid, 4, planes), dtype=torch.float32)
        launch_kernel(sum_classes, context.grid, logits, labels, partials, *context.sizes)
        context.save_for_backward(logits, labels)
        return partials.sum(0)[:, :class_count].T.contiguous()

    @staticmethod
    def backward(context: Any, grad_sums: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels = context.saved_tensors
        padded = functional.pad(grad_sums.T, (0, logits.shape[3] - len(grad_sums))).contiguous()
        grad_logits = torch.zeros_like(logits, dtype=torch.float32)
        arguments = logits, labels, padded, grad_logits, *context.sizes
        launch_kernel(compute_logit_gradient, context.grid, *arguments)
        return grad_logits.to(logits.dtype), None, None
