"""Finds the steps of a PyTorch trace that marks none: each ends with the optimizer's update."""

from array import array
from typing import Any, NamedTuple

import numpy as np

from ticktrace_schemas.rows import NO_STEP, Array, EventKind

UPDATE_PREFIX = "Optimizer.step#"
_BACKWARD_PREFIX = "autograd::engine::evaluate_function"


class StepTicks(NamedTuple):
    """The first and last tick of a training step, and its number."""

    start: int
    end: int
    number: int


class _OptimizerUpdate(NamedTuple):
    """The span of one call of an optimizer's `step`, with its times in ticks."""

    start: int
    end: int
    name: str
    thread: int
    step: int


class OptimizerSteps:
    """Collects a file's optimizer updates and backward passes, and infers steps from them."""

    def __init__(self) -> None:
        self._updates: list[_OptimizerUpdate] = []
        self._backward_starts = array("Q")
        self._first_tick_by_thread: dict[int, int] = {}

    def note_many(self, columns: dict[str, Any]) -> None:
        """Looks through events of any kind, given as columns of `EventRow`."""
        names = columns["name"]
        starts = columns["start"]
        self._note_first_ticks(np.array(columns["thread"]), starts)
        prefixes = (UPDATE_PREFIX, _BACKWARD_PREFIX)
        relevant_names = {name for name in set(names) if name.startswith(prefixes)}
        if not relevant_names:
            return
        for i, name in enumerate(names):
            if name not in relevant_names:
                continue
            if name.startswith(_BACKWARD_PREFIX):
                self._backward_starts.append(starts[i])
            elif columns["kind"][i] == EventKind.SPAN and not is_on_device(columns["category"][i]):
                update = _OptimizerUpdate(
                    start=int(starts[i]),
                    end=int(columns["payload"][i]),
                    name=name,
                    thread=columns["thread"][i],
                    step=int(columns["step"][i]),
                )
                self._updates.append(update)

    def steps(self) -> list[StepTicks]:
        """Returns the steps in order. There are none if several threads update.

        The first begins with its thread's first event. They count from 0, unless the updates have
        step numbers of their own.
        """
        if len({update.thread for update in self._updates}) != 1:
            return []
        steps = []
        start = self._first_tick_by_thread[self._updates[0].thread]
        for index, update in enumerate(self._last_updates()):
            number = index if update.step == NO_STEP else update.step
            steps.append(StepTicks(start, update.end, number))
            start = update.end
        return steps

    def _note_first_ticks(self, threads: Array, starts: Array) -> None:
        by_start = np.argsort(starts, kind="stable")
        distinct_threads, first_positions = np.unique(threads[by_start], return_index=True)
        first_ticks = starts[by_start[first_positions]]
        for thread, tick in zip(distinct_threads.tolist(), first_ticks.tolist(), strict=True):
            known_tick = self._first_tick_by_thread.get(thread, tick)
            self._first_tick_by_thread[thread] = min(tick, known_tick)

    def _last_updates(self) -> list[_OptimizerUpdate]:
        """Returns the update that ends each step.

        A job may have several optimizers, also of one class, and one may call another. So a step
        goes on until an optimizer of the same name comes again after a backward pass. Where no
        backward pass has been recorded, it is enough that the name comes again.
        """
        backward_starts = np.sort(np.frombuffer(self._backward_starts, np.uint64))
        last_updates: list[_OptimizerUpdate] = []
        # For each optimizer of the current step: how many backward spans began before it ended.
        backward_counts: dict[str, int] = {}
        for update in sorted(self._updates, key=lambda update: (update.start, -update.end)):
            is_nested = bool(last_updates) and update.end <= last_updates[-1].end
            if is_nested:
                continue
            backward_count = int(np.searchsorted(backward_starts, np.uint64(update.end)))
            begins_step = update.name in backward_counts and (
                backward_count == 0 or backward_count > backward_counts[update.name]
            )
            if begins_step or not last_updates:
                last_updates.append(update)
                backward_counts.clear()
            else:
                last_updates[-1] = update
            backward_counts[update.name] = backward_count
        return last_updates


def is_on_device(category: str) -> bool:
    """Whether this is the copy of a host's span that PyTorch's profiler draws for the device."""
    return category.startswith("gpu_")
