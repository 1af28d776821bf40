"""Area matching, the final val sample, and the notice of an early peak."""

from pathlib import Path

import pytest
import torch

from eadnet.datasets import Dataset, Statistics
from eadnet.training.area_matching import fit_bias
from eadnet.training.checkpoint import LogRecord
from eadnet.training.validation import describe_early_peak, limit_val_samples


def test_fitted_bias_restores_the_area_of_an_overpredicted_class():
    torch.manual_seed(0)
    labels = torch.multinomial(torch.tensor([0.8, 0.18, 0.02]), 50_000, replacement=True)
    logits = 4 * torch.eye(3)[labels] + torch.randn(len(labels), 3) + torch.tensor([0, 0, 0.8])
    assert logits.argmax(1).bincount()[2] > 1.3 * labels.bincount()[2]
    areas = (logits + fit_bias(logits, labels)).argmax(1).bincount()
    assert areas.tolist() == pytest.approx(labels.bincount().tolist(), rel=0.03)


@pytest.mark.parametrize(
    ("size_hw", "count", "expected"),
    [((360, 480), 101, 101), ((48, 64), 900, 500), ((3000, 4000), 90, 21)],
)
def test_final_val_sample_depends_only_on_the_data(size_hw, count, expected):
    dataset = Dataset(
        Path(), "", (), (), {}, counted={"val": Statistics((1,), 0, {size_hw: count})}
    )
    assert len(limit_val_samples(dataset, range(count))) == expected


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([40, 60, 55, 54], True), ([40, 60, 59, 59], False), ([40, 50, 55, 60], False), ([], False)],
)
def test_notice_needs_a_clear_drop_after_an_early_peak(scores, expected):
    history = [LogRecord(step, step, 0, 0, 0, score) for step, score in enumerate(scores, 1)]
    notice = describe_early_peak(history)
    assert (notice is not None) == expected
    assert not expected or "60.0 mIoU in epoch 2" in notice


def test_bias_converges_for_a_class_with_nearly_constant_logits():
    torch.manual_seed(0)
    labels = (torch.rand(50_000) < 0.02).long()
    logits = torch.stack([torch.zeros(len(labels)), 0.3 * torch.randn(len(labels)) - 1], 1)
    area = (logits + fit_bias(logits, labels)).argmax(1).sum()
    assert area.item() == pytest.approx(labels.sum().item(), rel=0.05)
