"""Converting completed steps or elapsed time to a run's progress."""

import math
import time

from eadnet.training.checkpoint import TrainState
from eadnet.training.config import Budget


class BudgetTracker:
    """Tracks progress from 0 to 1, starting at `state`.

    `start_time` is the `time.monotonic()` at which this process started or resumed the run.
    """

    def __init__(
        self,
        budget: Budget,
        sample_count: int,
        batch_size: int,
        start_time: float,
        state: TrainState,
    ) -> None:
        step_count = math.ceil((budget.epochs or 0) * (sample_count / batch_size))
        self._total_crops = step_count * batch_size
        self.total_seconds = 60 * budget.minutes if budget.minutes else math.inf
        self._time_origin = start_time - state.elapsed_seconds
        # The budget may have grown since `state` was saved.
        if self._total_crops:
            self.progress = min(1, (state.crop_count or 0) / self._total_crops)
        else:
            self.progress = min(state.progress, state.elapsed_seconds / self.total_seconds)
        self._initial_progress = self.progress
        self._first_step_time = self._last_step_time = self.get_elapsed_seconds()

    def get_elapsed_seconds(self) -> float:
        """Return the run's duration so far, including the time before it was resumed."""
        return time.monotonic() - self._time_origin

    def start_steps(self) -> None:
        """Mark the end of the setup, which does not count as progress."""
        self._first_step_time = self._last_step_time = self.get_elapsed_seconds()

    def update_progress(self, crop_count: int, reserved_seconds: float) -> float:
        """Return the progress after training on `crop_count` crops.

        With a budget in minutes, it reaches 1 when `reserved_seconds` remain.
        """
        now, deadline = self.get_elapsed_seconds(), self.total_seconds - reserved_seconds
        if self._total_crops:
            self.progress = min(1, crop_count / self._total_crops)
        elif now >= deadline:
            self.progress = 1
        else:
            spent_fraction = (now - self._last_step_time) / (deadline - self._last_step_time)
            self.progress += (1 - self.progress) * spent_fraction
        self._last_step_time = now
        return self.progress

    def estimate_remaining_seconds(self) -> float:
        if not self._total_crops:
            return max(0, self.total_seconds - self.get_elapsed_seconds())
        step_seconds = self._last_step_time - self._first_step_time
        progress_made = max(1e-9, self.progress - self._initial_progress)
        return step_seconds / progress_made * (1 - self.progress)
