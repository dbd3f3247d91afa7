"""Gives a step to the events of a file that names only the steps themselves, or not even those."""

import json
import re
from functools import cached_property
from typing import Any

import numpy as np

from ticktrace_importers.optimizer_steps import UPDATE, OptimizerSteps, Step, is_on_device
from ticktrace_importers.spool import Row
from ticktrace_importers.values import to_json
from ticktrace_schemas.batch import Strings
from ticktrace_schemas.rows import NO_STEP, STEP_NS, Array, Kind

_PROFILER_STEP = re.compile(r"ProfilerStep#([0-9]{1,18})")


class Steps:
    """The steps of one file. Note all its events first, and only then assign."""

    def __init__(self) -> None:
        self.found: list[Step] = []
        self._threads: set[int] = set()
        self._optimizer = OptimizerSteps()
        self._is_inferred = False

    def note(self, span: Row) -> None:
        """Takes any event, and keeps it if it is the span of a step."""
        step = span.step if span.name == "step" else NO_STEP
        if (match := _PROFILER_STEP.fullmatch(span.name)) and not is_on_device(span.category):
            step = int(match[1])
        if step != NO_STEP and span.kind == Kind.SPAN:
            self.found.append(Step(int(span.start), int(span.payload), int(step)))
            self._threads.add(span.thread)

    def note_many(self, columns: dict[str, Any]) -> None:
        """Takes any events, as columns of `Row`."""
        names = {n for n in set(columns["name"]) if n == "step" or n.startswith("ProfilerStep#")}
        for at, name in enumerate(columns["name"] if names else ()):
            if name in names:
                self.note(Row(**{field: column[at] for field, column in columns.items()}))
        if not self.found:
            self._optimizer.note_many(columns)

    def infer(self) -> None:
        """Takes the steps from the optimizer, if the file has marked none."""
        if not self.found:
            self.found = self._optimizer.steps()
            self._is_inferred = bool(self.found)

    def assign(self, events: Array, strings: Strings) -> None:
        """Numbers events by their start, unless several threads have steps of their own."""
        if not self.found or len(self._threads) > 1:
            return
        starts, ends, numbers = self._in_order
        at = np.searchsorted(starts, events["start"], side="right") - 1
        inside = (events["step"] == NO_STEP) & (at >= 0) & (events["start"] < ends[at])
        events["step"][inside] = numbers[at[inside]]
        if self._is_inferred:
            self._mark_last_updates(events, strings)

    def _mark_last_updates(self, events: Array, strings: Strings) -> None:
        """Gives the length of each inferred step to the update that ends it, as an argument.

        A span for the step would be one event more than a store has that was filled before steps
        were inferred, and a second import would add it.
        """
        starts, ends, _ = self._in_order
        texts = strings.table()
        ends_a_step = (events["kind"] == Kind.SPAN) & np.isin(events["payload"], ends)
        for at in np.flatnonzero(ends_a_step).tolist():
            event = events[at]
            if texts[event["name"]].startswith(UPDATE) and not is_on_device(
                texts[event["category"]]
            ):
                length = event["payload"] - starts[np.searchsorted(ends, event["payload"])]
                args = json.loads(texts[event["args"]] or "{}")
                events["args"][at] = strings(to_json(args | {STEP_NS: int(length)}))

    @cached_property
    def _in_order(self) -> Array:
        return np.array(sorted(self.found), np.uint64).T
