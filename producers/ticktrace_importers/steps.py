"""Gives a step to the events of a file that names only the steps themselves."""

import re
from functools import cached_property
from typing import Any

import numpy as np

from ticktrace_importers.spool import Row
from ticktrace_schemas.rows import NO_STEP, Array, Kind

_PROFILER_STEP = re.compile(r"ProfilerStep#([0-9]{1,18})")


class Steps:
    def __init__(self) -> None:
        self.found: list[tuple[int, int, int]] = []  # start tick, end tick, number
        self._threads: set[int] = set()

    def note(self, span: Row) -> None:
        """Takes any. PyTorch's profiler repeats each step on the device's track."""
        step = span.step if span.name == "step" else NO_STEP
        if (match := _PROFILER_STEP.fullmatch(span.name)) and not span.category.startswith("gpu_"):
            step = int(match[1])
        if step != NO_STEP and span.kind == Kind.SPAN:
            self.found.append((int(span.start), int(span.payload), int(step)))
            self._threads.add(span.thread)

    def note_many(self, columns: dict[str, Any]) -> None:
        names = {n for n in set(columns["name"]) if n == "step" or n.startswith("ProfilerStep#")}
        for at, name in enumerate(columns["name"] if names else ()):
            if name in names:
                self.note(Row(**{field: column[at] for field, column in columns.items()}))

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
