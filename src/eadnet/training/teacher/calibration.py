"""Deciding which of the teacher's predictions to trust, from its fit to the labeled images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eadnet.datasets.dataset import IGNORE, Labels, select_evenly
from eadnet.nn.layers import resize
from eadnet.training.area_matching import MAX_LOGIT_COUNT, fit_bias
from eadnet.training.teacher.head import Example, TeacherHead

CALIBRATION_EXAMPLE_COUNT = 64
MAX_POINT_COUNT = 1 << 17
MIN_CONFIDENCE = 0.5
PRIOR_EXPONENT = 0.25
MIN_CLASS_FRACTION = 1e-3


@torch.no_grad()
def calibrate_head(head: TeacherHead, examples: Sequence[Example]) -> dict[str, Tensor]:
    """Return the "biases" for `decode_labels`, and the head's "miou" in [0, 1] on `examples`.

    The first bias matches each class's area to the labels, and the second enlarges rare classes.
    The mIoU leaves out the largest class, so that an easy background does not hide a poor fit.
    """
    logits, labels = _sample_head_logits(head, select_evenly(examples, CALIBRATION_EXAMPLE_COUNT))
    class_count = logits.shape[1]
    areas, matching_bias = labels.bincount(minlength=class_count), fit_bias(logits, labels)
    fractions = (areas / max(1, len(labels))).clamp_min(MIN_CLASS_FRACTION)
    predictions = (logits + matching_bias).argmax(1)
    intersections = labels[predictions == labels].bincount(minlength=class_count)
    unions = areas + predictions.bincount(minlength=class_count) - intersections
    is_scored = areas > 0
    is_scored[areas.argmax()] = False
    return {
        "biases": torch.stack([matching_bias, -PRIOR_EXPONENT * fractions.log()]),
        "miou": (intersections / unions)[is_scored].mean().nan_to_num(1),
    }


def decode_labels(logits: Tensor, biases: Tensor, size_hw: tuple[int, ...]) -> Labels:
    """Return the labels of `logits`, (classes, h, w), at `size_hw`.

    A pixel gets IGNORE unless one class exceeds MIN_CONFIDENCE under each of `biases`. The doubtful
    margin of a thin or rare class is then neither that class nor its surroundings.
    """
    confidences = (logits + biases[..., None, None]).softmax(1).amin(0)
    labels = torch.full(size_hw, IGNORE, dtype=torch.uint8, device=logits.device)
    # Upsample only the classes that can reach MIN_CONFIDENCE, which bounds the memory.
    for class_id in (confidences.amax((1, 2)) > MIN_CONFIDENCE).nonzero()[:, 0].tolist():
        confidence = resize(confidences[None, None, class_id], size_hw)[0, 0]
        labels.masked_fill_(confidence > MIN_CONFIDENCE, class_id)
    return labels.cpu().numpy()


def _sample_head_logits(head: TeacherHead, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """Return the logits, (N, classes), and the labels, (N,), at random labeled pixels."""
    point_count = min(MAX_POINT_COUNT, MAX_LOGIT_COUNT // head.coarse_classifier.out_channels)
    points = []
    for features, image, labels in examples:
        indices = torch.randperm(labels.numel(), device=labels.device)
        indices = indices[: point_count // len(examples)]
        logits = head(features[None], image[None])[0].flatten(1).T
        points.append((logits[indices], labels.flatten()[indices].long()))
    all_logits, all_labels = map(torch.cat, zip(*points, strict=True))
    return all_logits[all_labels != IGNORE], all_labels[all_labels != IGNORE]
