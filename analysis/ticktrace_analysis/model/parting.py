"""The step in which a rank first did something else than its peers, such as skip a backward pass.

Its collectives then pair with those of another step, and the job stops only much later.
"""

from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model.cells import Cells
from ticktrace_analysis.model.parts import Part, Trait
from ticktrace_schemas.rows import Array

# In the order in which they best describe a difference.
_COUNTED = {
    Part.BACKWARD: "backward passes",
    Part.FORWARD: "forward passes",
    Part.DATA: "batches in one step",
    Part.COLLECTIVE: "collectives",
}
_WARM_UP_STEPS = 2
_MAX_SHARE_OF_CHANGES = 0.2  # A rank that changes more often simply has work of its own.
_MIN_CHANGES_ALLOWED = 4


class Parting(NamedTuple):
    """A rank's first odd step."""

    step: int  # its place
    difference: str  # such as "fewer backward passes"


class Partings:
    """Follows how each rank's counts differ from the median's. A stage's differ in every step."""

    def __init__(self) -> None:
        self._ranks = np.zeros(0, np.int32)
        self._last_differences = np.zeros((0, len(_COUNTED)))  # by rank
        self._step_count = 0
        self._first: dict[int, Parting] = {}
        self._change_counts: dict[int, int] = {}

    def add(self, cells: Cells, spans: Array) -> None:
        """Takes some steps, in their order, with their spans."""
        if len(cells.ranks) < 2:
            return
        counts = _count(cells, spans)  # by rank, step and what is counted
        is_whole = cells.is_filled.reshape(len(cells.ranks), -1).all(axis=0)
        differences = (counts - np.median(counts, axis=0))[:, is_whole]
        steps = cells.steps[is_whole]
        if not len(steps):
            return
        if not np.array_equal(cells.ranks, self._ranks):
            self._ranks = cells.ranks
            self._last_differences = differences[:, 0]
        changes = np.diff(differences, axis=1, prepend=self._last_differences[:, None])
        changes[:, : max(_WARM_UP_STEPS - self._step_count, 0)] = 0
        self._last_differences = differences[:, -1]
        self._step_count += len(steps)

        has_changed = changes.any(axis=2)
        for row in np.flatnonzero(has_changed.any(axis=1)).tolist():
            rank = int(cells.ranks[row])
            earlier_count = self._change_counts.get(rank, 0)
            self._change_counts[rank] = earlier_count + int(has_changed[row].sum())
            if not earlier_count:
                first = int(has_changed[row].argmax())
                self._first[rank] = Parting(int(steps[first]), _describe(changes[row, first]))

    def of(self, rank: int) -> Parting | None:
        """Where a rank parted from its peers, unless it never did or does so all the time."""
        max_changes = max(_MAX_SHARE_OF_CHANGES * self._step_count, _MIN_CHANGES_ALLOWED)
        return self._first.get(rank) if self._change_counts.get(rank, 0) <= max_changes else None


def _count(cells: Cells, spans: Array) -> Array:
    kinds = np.full(256, -1)
    kinds[list(_COUNTED)] = range(len(_COUNTED))
    kind = kinds[spans["part"]]
    cell = cells.index_of(spans)
    is_counted = (kind >= 0) & (cell >= 0) & (spans["traits"] & (Trait.WAIT | Trait.ON_DEVICE) == 0)
    keys = (cell * len(_COUNTED) + kind)[is_counted]
    counts = np.bincount(keys, minlength=cells.count * len(_COUNTED))
    return counts.reshape(len(cells.ranks), len(cells.steps), len(_COUNTED))


def _describe(change: Array) -> str:
    kind = int(np.flatnonzero(change)[0])
    return f"{'more' if change[kind] > 0 else 'fewer'} {list(_COUNTED.values())[kind]}"
