"""Which steps a capture records, counted as MindSpore's profiler counts them."""

from __future__ import annotations

from enum import IntEnum
from typing import Callable, NamedTuple

from ticktrace._shared.text import as_name
from ticktrace._shared.warn import warn_once

# Is called with what is wrong with a value, and with what is used instead.
OnInvalid = Callable[[str, str], None]


class Action(IntEnum):
    """What the profiler does during one step. A higher action does all that a lower one does."""

    NONE = 0
    WARM_UP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


class Schedule(NamedTuple):
    """Cycles of steps that wait, warm up and record. Call it with a step to get the action."""

    wait: int
    warmup: int
    active: int
    repeat: int
    skip_first: int

    def __call__(self, step: int) -> Action:
        if step < 0:
            raise ValueError(f"step is {step}, expected a number from 0")
        cycle, position = divmod(step - self.skip_first, self.cycle_steps)
        is_over = 0 < self.repeat <= cycle
        if cycle < 0 or is_over or position < self.wait:
            return Action.NONE
        if position < self.wait + self.warmup:
            return Action.WARM_UP
        return Action.RECORD if position + 1 < self.cycle_steps else Action.RECORD_AND_SAVE

    @property
    def cycle_steps(self) -> int:
        """The length of one cycle, in steps."""
        return self.wait + self.warmup + self.active


def warn_invalid(problem: str, replacement: str) -> None:
    """Warn once of an invalid value. This is the `OnInvalid` for use inside a job."""
    warn_once(problem, f"{problem}; using {replacement}")


def schedule(
    *, wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0
) -> Schedule:
    """Choose the steps that `profile` records.

    After `skip_first` steps come `repeat` cycles, or endless ones if that is 0. A cycle idles for
    `wait` steps, warms the profiler up for `warmup`, and records for `active`.

    Example:
        steps_11_and_12 = ticktrace.schedule(wait=10, warmup=1, active=2, repeat=1)
        with ticktrace.profile(schedule=steps_11_and_12):
            train()
    """
    return validated([wait, warmup, active, repeat, skip_first], warn_invalid)


def validated(values: list[object], on_invalid: OnInvalid) -> Schedule:
    """Make a schedule of values in its fields' order. An invalid one becomes the lowest valid."""
    numbers = []
    for name, value in zip(Schedule._fields, values):
        minimum = 1 if name == "active" else 0
        if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
            problem = f"the schedule's {name} is {as_name(value)}, expected a number from {minimum}"
            on_invalid(problem, str(minimum))
            value = minimum
        numbers.append(value)
    return Schedule(*numbers)
