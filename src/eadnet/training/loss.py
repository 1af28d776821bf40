"""The loss, as a function of four sums per class."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from eadnet.nn.layers import resize

CLASS_WEIGHT_OFFSET = 1.1
"""A class's weight is 1 / ln(this + its fraction of the pixels), so weights differ at most 8x."""
MAX_CHUNK_VALUES = 1 << 25
"""The most full-resolution logits that exist at a time. The loss needs about 30 bytes for each."""


def compute_class_sums(logits: Tensor, labels: Tensor) -> Tensor:
    """Reduce coarse `logits`, (N, classes, h, w), and uint8 `labels`, (N, H, W), to (classes, 4).

    The columns are a class's probability summed over all labeled pixels, and then three sums over
    the class's own pixels: its probability, its negative log likelihood, and 1.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    image_count, height, width = labels.shape
    chunk_height = max(1, MAX_CHUNK_VALUES // (image_count * logits.shape[1] * width))
    if chunk_height >= height:
        return _sum_by_class(logits, labels)
    identity = torch.eye(logits.shape[2], dtype=logits.dtype, device=logits.device)
    row_matrix = functional.interpolate(identity[None], height, mode="linear")[0].T
    chunks = zip(
        torch.split(row_matrix, chunk_height), torch.split(labels, chunk_height, 1), strict=True
    )
    # Checkpointing recomputes each chunk in the backward pass, instead of keeping all of them.
    chunk_sums = [
        checkpoint(_sum_rows, logits, *chunk, use_reentrant=False, preserve_rng_state=False)
        for chunk in chunks
    ]
    return torch.stack(chunk_sums).sum(0)


def compute_class_weights(class_pixels: Tensor) -> Tensor:
    """Return each class's weight in the balanced cross-entropy, from its pixel count."""
    return 1 / (CLASS_WEIGHT_OFFSET + class_pixels / class_pixels.sum()).log()


def compute_loss(class_sums: Tensor, class_weights: Tensor, iou_weight: float) -> Tensor:
    """Return the weighted cross-entropy plus `iou_weight` * (1 - the present classes' soft IoU)."""
    predicted, intersection, nll, pixel_count = class_sums.unbind(1)
    cross_entropy = (class_weights * nll).sum() / (class_weights * pixel_count).sum().clamp_min(1)
    is_present = pixel_count > 0
    iou_losses = (1 - intersection / (predicted + pixel_count - intersection + 1)) * is_present
    return cross_entropy + iou_weight * iou_losses.sum() / is_present.sum().clamp_min(1)


def _sum_rows(logits: Tensor, row_matrix: Tensor, labels: Tensor) -> Tensor:
    return _sum_by_class(row_matrix @ logits, labels)


def _sum_by_class(logits: Tensor, labels: Tensor) -> Tensor:
    class_count = logits.shape[1]
    log_probabilities = resize(logits, labels.shape[1:]).log_softmax(1)
    probabilities = log_probabilities.exp()
    one_hot = labels[:, None] == torch.arange(class_count, device=labels.device)[:, None, None]
    is_labeled = labels[:, None] < class_count
    terms = probabilities * is_labeled, probabilities * one_hot, -log_probabilities * one_hot
    return torch.stack([term.sum((0, 2, 3), dtype=logits.dtype) for term in (*terms, one_hot)], 1)
