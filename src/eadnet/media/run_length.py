"""Run-length encoding. Labels form long runs, so counting runs is faster than counting pixels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def run_length_encode(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return the value and the length of each run of equal `values`, in row-major order."""
    flat = values.ravel()
    changes = np.ones(flat.size + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=changes[1:-1])
    starts = changes.nonzero()[0]
    return flat[starts[:-1]], starts[1:] - starts[:-1]
