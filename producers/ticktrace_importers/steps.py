"""Gives step numbers to a file's events, from its step spans or else its optimizer's updates."""

import json
import re
from functools import cached_property
from typing import Any

import numpy as np

from ticktrace_importers.optimizer_steps import (
    UPDATE_PREFIX,
    OptimizerSteps,
    StepTicks,
    is_on_device,
)
from ticktrace_importers.spool import EventRow
from ticktrace_importers.values import args_to_json
from ticktrace_schemas.batch import StringTable
from ticktrace_schemas.rows import NO_STEP, STEP_NS_ARGUMENT, Array, EventKind

_PROFILER_STEP = re.compile(r"ProfilerStep#([0-9]{1,18})")


class StepAssigner:
    """Finds the steps of one file. Note all its events first, and only then call `assign`."""

    def __init__(self) -> None:
        self._steps: list[StepTicks] = []
        self._threads_with_steps: set[int] = set()
        self._optimizer = OptimizerSteps()
        self._is_inferred = False

    @property
    def has_steps(self) -> bool:
        """Whether any step has been noted or inferred."""
        return bool(self._steps)

    def note(self, event: EventRow) -> None:
        """Looks at an event of any kind, and keeps it if it is the span of a step."""
        step = event.step if event.name == "step" else NO_STEP
        match = _PROFILER_STEP.fullmatch(event.name)
        if match and not is_on_device(event.category):
            step = int(match[1])
        if step != NO_STEP and event.kind == EventKind.SPAN:
            self._steps.append(StepTicks(int(event.start), int(event.payload), int(step)))
            self._threads_with_steps.add(event.thread)

    def note_many(self, columns: dict[str, Any]) -> None:
        """Looks through events of any kind, given as columns of `EventRow`."""
        names = columns["name"]
        step_names = {
            name for name in set(names) if name == "step" or name.startswith("ProfilerStep#")
        }
        if step_names:
            for i, name in enumerate(names):
                if name in step_names:
                    self.note(EventRow(**{field: column[i] for field, column in columns.items()}))
        if not self._steps:
            self._optimizer.note_many(columns)

    def infer(self) -> None:
        """Takes the steps from the optimizer, if the file has marked none."""
        if not self._steps:
            self._steps = self._optimizer.steps()
            self._is_inferred = bool(self._steps)

    def assign(self, events: Array, strings: StringTable) -> None:
        """Gives each RAW_EVENT that has no step the one in which it starts, in place.

        It does nothing if several threads have steps of their own.
        """
        if not self._steps or len(self._threads_with_steps) > 1:
            return
        starts, ends, numbers = self._step_columns
        latest_begun = np.searchsorted(starts, events["start"], side="right") - 1
        is_in_step = (latest_begun >= 0) & (events["start"] < ends[latest_begun])
        gets_step = is_in_step & (events["step"] == NO_STEP)
        events["step"][gets_step] = numbers[latest_begun[gets_step]]
        if self._is_inferred:
            self._mark_last_updates(events, strings)

    def _mark_last_updates(self, events: Array, strings: StringTable) -> None:
        """Gives the length of each inferred step to the update that ends it, as an argument.

        A span for the step would be one event more than a store has that was filled before steps
        were inferred, and a second import would add it.
        """
        starts, ends, _ = self._step_columns
        texts = strings.table()
        ends_with_a_step = (events["kind"] == EventKind.SPAN) & np.isin(events["payload"], ends)
        for i in np.flatnonzero(ends_with_a_step).tolist():
            event = events[i]
            is_update = texts[event["name"]].startswith(UPDATE_PREFIX)
            if not is_update or is_on_device(texts[event["category"]]):
                continue
            end = event["payload"]
            args = json.loads(texts[event["args"]] or "{}")
            args[STEP_NS_ARGUMENT] = int(end - starts[np.searchsorted(ends, end)])
            events["args"][i] = strings(args_to_json(args))

    @cached_property
    def _step_columns(self) -> Array:
        """The starts, the ends and the numbers of the steps, in order of start."""
        return np.array(sorted(self._steps), np.uint64).T
