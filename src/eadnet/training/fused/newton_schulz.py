"""Muon's orthogonalization on the CPU kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eadnet.training.fused.runner import KernelCall, KernelPass
from eadnet.training.library import CHANNEL_GROUP


class FusedOrthogonalizer:
    """Computes `optimizer.orthogonalize` for float32 matrices of `shape`, (N, rows, columns)."""

    def __init__(
        self, shape: Sequence[int], coefficients: Sequence[float], iteration_count: int
    ) -> None:
        count, row_count, column_count = shape
        short_side, long_side = sorted((row_count, column_count))
        # The kernel takes tall matrices. Padding with zeros does not change the other values.
        padded_sides = (side + -side % CHANNEL_GROUP for side in (long_side, short_side))
        buffers = torch.zeros(2, count, 1, *padded_sides, dtype=torch.float32)
        views = buffers[:, :, 0, :long_side, :short_side]
        views = views.mT if row_count < column_count else views
        self._input, self._output = views[0], views[iteration_count % 2]
        weights = [torch.tensor(coefficients, dtype=torch.float32)]
        calls = [
            KernelCall("newton_schulz", [buffers[i % 2]], weights, [i == 0], [buffers[1 - i % 2]])
            for i in range(iteration_count)
        ]
        self._run_iterations = KernelPass(count, 1, torch.get_num_threads(), calls)

    def __call__(self, matrices: Tensor) -> Tensor:
        """Return a view that the next call overwrites."""
        norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).add_(1e-12)
        torch.div(matrices, norms, out=self._input)
        self._run_iterations()
        return self._output
