"""Chooses a step that no rank will have passed when a request reaches it."""

import math
from collections import deque

_RECENT = 8


class Pace:
    """Of one trainer. Times are seconds on any one clock."""

    def __init__(self) -> None:
        self._seen: deque[tuple[float, int]] = deque(maxlen=_RECENT)
        self.step = -1

    def see(self, seconds: float, step: int) -> None:
        """A step below 0 is the time between two steps."""
        self.step = step if step >= 0 else self.step
        if self.step >= 0 and (not self._seen or seconds - self._seen[-1][0] >= 0.5):
            self._seen.append((seconds, self.step))

    @property
    def is_known(self) -> bool:
        return len(self._seen) > 1

    def steps_in(self, seconds: float) -> int:
        """At the fastest recent pace: a pause for an evaluation does not last."""
        pairs = zip(self._seen, list(self._seen)[1:], strict=False)
        rates = [(later - step) / (then - at) for (at, step), (then, later) in pairs]
        return math.ceil(max([0, *rates]) * seconds)

    def step_after(self, seconds: float) -> int:
        return self.step + 2 + self.steps_in(seconds)
