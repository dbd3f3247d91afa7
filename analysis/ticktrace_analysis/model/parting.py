"""The step in which a rank first did something else than its peers, such as skip a backward pass.

Its collectives then pair with those of another step, and the job stops only much later.
"""

from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model.grid import Grid
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.steps import PASS_COUNTS

# What each of `PASS_COUNTS` counts. They are in the order in which they best describe a difference.
_COUNTED = ("backward passes", "forward passes", "batches in one step", "collectives")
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

    def add(self, grid: Grid, rows: SparseTable) -> None:
        """Takes the summaries of some steps, in the order of those steps."""
        whole = np.flatnonzero(grid.is_filled.all(axis=1))
        if len(grid.ranks) < 2 or not len(whole):
            return
        by_kind = [grid.lay_out(rows[name])[whole] for name in PASS_COUNTS]
        # A step that is like the one before it changes nothing.
        is_unlike_last = np.arange(len(whole)) == 0
        for counts in by_kind:
            is_unlike_last[np.flatnonzero(counts[1:] != counts[:-1]) // len(grid.ranks) + 1] = True
        unlike = np.flatnonzero(is_unlike_last)
        steps = grid.steps[whole[unlike]]

        counts = np.array([counts[unlike] for counts in by_kind]).T  # by rank, step and kind
        differences = counts - np.median(counts, axis=0)
        if not np.array_equal(grid.ranks, self._ranks):
            self._ranks = grid.ranks
            self._last_differences = differences[:, 0]
        changes = np.diff(differences, axis=1, prepend=self._last_differences[:, None])
        changes[:, self._step_count + unlike < _WARM_UP_STEPS] = 0
        self._last_differences = differences[:, -1]
        self._step_count += len(whole)

        has_changed = changes.any(axis=2)
        for row in np.flatnonzero(has_changed.any(axis=1)).tolist():
            rank = int(grid.ranks[row])
            earlier_count = self._change_counts.get(rank, 0)
            self._change_counts[rank] = earlier_count + int(has_changed[row].sum())
            if not earlier_count:
                first = int(has_changed[row].argmax())
                self._first[rank] = Parting(int(steps[first]), _describe(changes[row, first]))

    def of(self, rank: int) -> Parting | None:
        """Where a rank parted from its peers, unless it never did or does so all the time."""
        max_changes = max(_MAX_SHARE_OF_CHANGES * self._step_count, _MIN_CHANGES_ALLOWED)
        return self._first.get(rank) if self._change_counts.get(rank, 0) <= max_changes else None


def _describe(change: Array) -> str:
    kind = int(np.flatnonzero(change)[0])
    return f"{'more' if change[kind] > 0 else 'fewer'} {_COUNTED[kind]}"
