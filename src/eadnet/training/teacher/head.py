"""What is fitted on the frozen teacher's features: a segmentation head and a PCA projection."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from eadnet.nn.layers import resize
from eadnet.training.distillation import FEATURE_CHANNELS
from eadnet.training.loss import compute_class_sums, compute_loss

HIDDEN_CHANNELS = 128
FINE_CHANNELS = 16
UPSAMPLING = 4
"""The head predicts this many logits along each side of a patch."""
DROPOUT_PROB = 0.2
BATCH_SIZE = 4
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.05
WARM_UP_STEPS = 20


class Example(NamedTuple):
    """An augmented crop of a labeled image."""

    features: Tensor
    """(rows, columns, channels), from `Backbone.extract_features`."""
    image: Tensor
    """float32 (3 or 4, UPSAMPLING * rows, UPSAMPLING * columns) in [0, 1]."""
    labels: Tensor
    """uint8, at the size of `image`."""


class TeacherHead(nn.Module):
    """Coarse logits from the features, plus a finer correction that also sees the pixels."""

    def __init__(self, feature_channels: int, image_channels: int, class_count: int) -> None:
        super().__init__()
        self.reduce = nn.Linear(feature_channels, HIDDEN_CHANNELS)
        self.coarse_classifier = nn.Conv2d(HIDDEN_CHANNELS, class_count, 1)
        self.upsample = nn.Sequential(
            nn.Conv2d(HIDDEN_CHANNELS, FINE_CHANNELS * UPSAMPLING**2, 3, padding=1),
            nn.PixelShuffle(UPSAMPLING),
        )
        self.pixel_conv = nn.Conv2d(image_channels, FINE_CHANNELS, 3, padding=1)
        self.fine_classifier = nn.Sequential(
            nn.GELU(),
            nn.Conv2d(FINE_CHANNELS, 2 * FINE_CHANNELS, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(2 * FINE_CHANNELS, class_count, 1),
        )

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        """Map batches of the fields of `Example` to float32 logits at the size of `images`."""
        with torch.autocast(
            features.device.type, enabled=features.dtype != torch.float32, dtype=torch.bfloat16
        ):
            features = functional.dropout2d(features.movedim(3, 1), DROPOUT_PROB, self.training)
            hidden = functional.gelu(self.reduce(features.movedim(1, 3))).movedim(3, 1)
            pixels = (4 * images - 2).contiguous(memory_format=torch.channels_last)
            fine_logits = self.fine_classifier(self.upsample(hidden) + self.pixel_conv(pixels))
            coarse_logits = self.coarse_classifier(hidden)
        logits: Tensor = resize(coarse_logits.float(), images.shape[2:]) + fine_logits
        return logits


def make_example(features: Tensor, image: Tensor, labels: Tensor) -> Example:
    """Resize `image` and `labels` to the resolution of the head's logits."""
    image = resize_for_head(image, features)
    labels = functional.interpolate(labels[None, None], image.shape[1:], mode="nearest-exact")
    return Example(features, image, labels[0, 0])


def resize_for_head(image: Tensor, features: Tensor) -> Tensor:
    """Resize a float `image`, (C, H, W), to UPSAMPLING times the grid of `features`."""
    size_hw = [UPSAMPLING * side for side in features.shape[:2]]
    resized: Tensor = functional.interpolate(image[None], size_hw, mode="bilinear", antialias=True)
    return resized[0]


def fit_head(
    examples: Sequence[Example], class_weights: Tensor, get_progress: Callable[[int], float]
) -> TeacherHead:
    """Train a head until `get_progress(step)` reaches 1. It uses PyTorch's global generator."""
    features, image, _ = examples[0]
    head = TeacherHead(features.shape[2], len(image), len(class_weights)).to(features.device)
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    step = 0
    while (progress := get_progress(step)) < 1:
        step += 1
        rate = LEARNING_RATE * min(1, step / WARM_UP_STEPS) * (1 - progress)
        optimizer.param_groups[0]["lr"] = rate
        batch = [examples[index] for index in torch.randperm(len(examples))[:BATCH_SIZE]]
        features, images, labels = map(torch.stack, zip(*batch, strict=True))
        class_sums = compute_class_sums(head(features, images), labels)
        optimizer.zero_grad()
        torch.autograd.backward(compute_loss(class_sums, class_weights, iou_weight=1))
        optimizer.step()
    return head.eval()


def fit_projection(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (mean, matrix) that map `vectors`, (N, width), to their principal components.

    The FEATURE_CHANNELS components are half whitened, so that the smaller ones also affect the
    loss, and have a mean square of about 1.
    """
    vectors = vectors.float()
    variances, axes = torch.linalg.eigh(vectors.T.cov())
    stds = variances[-FEATURE_CHANNELS:].clamp_min(1e-6).sqrt()
    matrix = axes[:, -FEATURE_CHANNELS:] / (stds * stds.mean()).sqrt()
    return vectors.mean(0), functional.pad(matrix, (0, FEATURE_CHANNELS - len(stds)))
