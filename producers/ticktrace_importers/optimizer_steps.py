"""Finds the steps of a PyTorch trace that marks none: each ends with the optimizer's update."""

from array import array
from typing import Any, NamedTuple

import numpy as np

from ticktrace_schemas.rows import NO_STEP, Array, Kind

UPDATE = "Optimizer.step#"
_BACKWARD = "autograd::engine::evaluate_function"


class Step(NamedTuple):
    """A training step, with its times in ticks."""

    start: int
    end: int
    number: int


class _Update(NamedTuple):
    start: int
    end: int
    name: str
    thread: int
    step: int


class OptimizerSteps:
    """Collects the updates of a file, and what tells one step's updates from the next one's."""

    def __init__(self) -> None:
        self._updates: list[_Update] = []
        self._backward_starts = array("Q")
        self._first_ticks: dict[int, int] = {}  # by thread

    def note_many(self, columns: dict[str, Any]) -> None:
        """Takes any events, as columns of `Row`."""
        names = columns["name"]
        starts = columns["start"]
        threads, firsts = _earliest(np.array(columns["thread"]), starts)
        for thread, tick in zip(threads.tolist(), firsts.tolist(), strict=True):
            self._first_ticks[thread] = min(tick, self._first_ticks.get(thread, tick))
        notable = {name for name in set(names) if name.startswith((UPDATE, _BACKWARD))}
        for at, name in enumerate(names if notable else ()):
            if name not in notable:
                continue
            if name.startswith(_BACKWARD):
                self._backward_starts.append(starts[at])
            elif columns["kind"][at] == Kind.SPAN and not is_on_device(columns["category"][at]):
                end = int(columns["payload"][at])
                step = int(columns["step"][at])
                self._updates.append(
                    _Update(int(starts[at]), end, name, columns["thread"][at], step)
                )

    def steps(self) -> list[Step]:
        """The steps in order. There are none if several threads update.

        The first begins with its thread's first event. They count from 0, unless the updates have
        step numbers of their own.
        """
        if len({update.thread for update in self._updates}) != 1:
            return []
        steps = []
        start = self._first_ticks[self._updates[0].thread]
        for place, last in enumerate(self._last_updates()):
            steps.append(Step(start, last.end, place if last.step == NO_STEP else last.step))
            start = last.end
        return steps

    def _last_updates(self) -> list[_Update]:
        """The update that ends each step.

        A job may have several optimizers, also of one class, and one may call another. So a step
        goes on until an optimizer of the same name comes again after a backward pass.
        """
        backward = np.sort(np.frombuffer(self._backward_starts, np.uint64))
        lasts: list[_Update] = []
        passes_seen: dict[str, int] = {}  # in this step, by name: the backward spans until its end
        for update in sorted(self._updates, key=lambda update: (update.start, -update.end)):
            if lasts and update.end <= lasts[-1].end:
                continue
            passes = int(np.searchsorted(backward, np.uint64(update.end)))
            comes_again = update.name in passes_seen
            if not lasts or (comes_again and (passes > passes_seen[update.name] or not passes)):
                lasts.append(update)
                passes_seen.clear()
            lasts[-1] = update
            passes_seen[update.name] = passes
        return lasts


def is_on_device(category: str) -> bool:
    """Whether this is the copy of a host's span that PyTorch's profiler draws for the device."""
    return category.startswith("gpu_")


def _earliest(threads: Array, starts: Array) -> tuple[Array, Array]:
    """Each thread, and the start of its first event."""
    order = np.argsort(starts, kind="stable")
    distinct, places = np.unique(threads[order], return_index=True)
    return distinct, starts[order[places]]
