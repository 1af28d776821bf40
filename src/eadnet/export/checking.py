"""Checks an export against the engine before it is kept."""

from collections.abc import Callable

import numpy as np

from eadnet.errors import EadnetError
from eadnet.inputs import load_sample_for
from eadnet.media.samples import Pixels, Samples
from eadnet.segmenter import Segmenter

MIN_AGREEMENT = 99.9
"""The percentage of pixels on which an export with the reference's arithmetic must agree."""
ODD_SIZE_HW = 283, 421
"""The default size of the check, which needs padding on both axes."""


def check_export(
    run: Callable[[Samples], Pixels],
    reference: Segmenter,
    size_hw: tuple[int, int] = ODD_SIZE_HW,
    min_agreement: float = MIN_AGREEMENT,
) -> float:
    """Return `measure_agreement`, or raise EadnetError if it is below `min_agreement`."""
    agreement = measure_agreement(run, reference, size_hw)
    if agreement < min_agreement:
        raise EadnetError(
            f"The export gives the model's labels on only {agreement:.2f}% of pixels, where "
            f"{min_agreement:.1f}% is required, so it was not written."
        )
    return agreement


def measure_agreement(
    run: Callable[[Samples], Pixels], reference: Segmenter, size_hw: tuple[int, int]
) -> float:
    """Return the percentage of the sample image's pixels where `run` gives the reference's labels.

    `run` takes raw samples in the model's bands, (H, W, bands), and returns labels, (H, W).
    """
    samples = load_sample_for(reference.model.bands, size_hw)
    return 100 * float(np.mean(run(samples) == reference(samples).labels))
