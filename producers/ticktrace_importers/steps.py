"""Gives a step to the events of a file that names only the steps themselves."""

import re
from functools import cached_property

import numpy as np

from ticktrace_importers.spool import ZERO_TICK
from ticktrace_schemas.rows import NO_STEP, Array

_PROFILER_STEP = re.compile(r"ProfilerStep#([0-9]{1,18})")


class Steps:
    def __init__(self) -> None:
        self.found: list[tuple[int, int, int]] = []  # start tick, end tick, number
        self._threads: set[int] = set()

    def note(self, name: str, category: str, step: int, thread: int, start: int, end: int) -> None:
        """Takes any span. PyTorch's profiler repeats each step on the device's track."""
        if name.startswith("ProfilerStep#") and not category.startswith("gpu_"):
            match = _PROFILER_STEP.fullmatch(name)
            step = int(match[1]) if match else NO_STEP
        elif name != "step":
            return
        if step != NO_STEP:
            self.found.append((ZERO_TICK + start, ZERO_TICK + end, step))
            self._threads.add(thread)

    def assign(self, events: Array) -> None:
        """By start time, unless several threads have steps and it is not clear whose count."""
        if len(self._threads) != 1:
            return
        starts, ends, numbers = self._in_order
        at = np.searchsorted(starts, events["start"], side="right") - 1
        inside = (events["step"] == NO_STEP) & (at >= 0) & (events["start"] < ends[at])
        events["step"][inside] = numbers[at[inside]]

    @cached_property
    def _in_order(self) -> Array:
        """First read by `assign`, which comes after the last `note`."""
        return np.array(sorted(self.found), np.uint64).T
