"""Which steps a capture records, counted as MindSpore's profiler counts them."""

from __future__ import annotations

from enum import IntEnum
from typing import Callable, NamedTuple

from ticktrace._shared.text import as_name
from ticktrace._shared.warn import warn_once

Complain = Callable[[str, str], None]  # takes what is wrong, and what is used instead


class Action(IntEnum):
    NONE = 0
    WARM_UP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


class Schedule(NamedTuple):
    wait: int
    warmup: int
    active: int
    repeat: int
    skip_first: int

    def __call__(self, step: int) -> Action:
        if step < 0:
            raise ValueError(f"step is {step}, expected a number from 0")
        cycle, place = divmod(step - self.skip_first, self.cycle_steps)
        if cycle < 0 or 0 < self.repeat <= cycle or place < self.wait:
            return Action.NONE
        if place < self.wait + self.warmup:
            return Action.WARM_UP
        return Action.RECORD if place + 1 < self.cycle_steps else Action.RECORD_AND_SAVE

    @property
    def cycle_steps(self) -> int:
        return self.wait + self.warmup + self.active


def warn(wrong: str, instead: str) -> None:
    warn_once(wrong, f"{wrong}; using {instead}")


def schedule(
    *, wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0
) -> Schedule:
    """After `skip_first` steps: `repeat` cycles (0 is for ever) of wait, warm-up and record."""
    return checked([wait, warmup, active, repeat, skip_first], warn)


def checked(values: list[object], complain: Complain) -> Schedule:
    numbers = []
    for name, value in zip(Schedule._fields, values):
        least = int(name == "active")
        if not isinstance(value, int) or isinstance(value, bool) or value < least:
            wrong = f"the schedule's {name} is {as_name(value)}, expected a number from {least}"
            complain(wrong, str(least))
            value = least
        numbers.append(value)
    return Schedule(*numbers)
