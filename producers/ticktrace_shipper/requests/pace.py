"""Chooses a step that no rank will have passed when a request reaches it."""

import math
from collections import deque
from itertools import pairwise
from typing import NamedTuple

_MAX_OBSERVATIONS = 8
_MIN_INTERVAL_SECONDS = 0.5
_MARGIN_STEPS = 2  # the step in progress, and one that may begin at any moment


class _StepObservation(NamedTuple):
    """The step that a trainer had reached at some time."""

    seconds: float
    step: int


class PaceEstimator:
    """Estimates how fast one trainer goes through its steps. Times are seconds on any one clock."""

    def __init__(self) -> None:
        self.step = -1  # the last one that it was seen in
        self._observations: deque[_StepObservation] = deque(maxlen=_MAX_OBSERVATIONS)

    def observe(self, seconds: float, step: int) -> None:
        """Notes the trainer's step at a time. A step below 0 means that it is between two."""
        if step >= 0:
            self.step = step
        if self.step < 0:
            return
        observations = self._observations
        if not observations or seconds - observations[-1].seconds >= _MIN_INTERVAL_SECONDS:
            observations.append(_StepObservation(seconds, self.step))

    @property
    def is_known(self) -> bool:
        """Whether the trainer has been seen often enough for an estimate."""
        return len(self._observations) > 1

    def steps_in(self, seconds: float) -> int:
        """Returns how many steps fit into this time.

        It takes the fastest recent pace, since a pause for an evaluation does not last.
        """
        steps_per_second = [
            (later.step - earlier.step) / (later.seconds - earlier.seconds)
            for earlier, later in pairwise(self._observations)
        ]
        return math.ceil(max([0, *steps_per_second]) * seconds)

    def step_after(self, seconds: float) -> int:
        """Returns a step that the trainer will not have begun after this much more time."""
        return self.step + _MARGIN_STEPS + self.steps_in(seconds)
