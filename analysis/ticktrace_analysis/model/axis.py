"""All cells laid end to end on one time axis, so that one pass over arrays serves them all."""

import numpy as np

from ticktrace_analysis.model.cells import Cells
from ticktrace_schemas.rows import Array

LEFT_OUT = -1.0  # the end of a span that is not to count


class Axis:
    """The spans of some cells. Its arrays have an item for each, in the order of their starts."""

    def __init__(self, cells: Cells, spans: Array) -> None:
        """Leaves out the spans that are in none of the cells."""
        cell = cells.index_of(spans)
        inside = np.flatnonzero((cell >= 0) & cells.is_filled[cell])
        cell = cell[inside]
        origins = cells.gap_start[cell]
        start = np.maximum(spans["start"][inside] - origins, 0).astype(np.float64)
        end = np.maximum(spans["end"][inside] - origins, 0).astype(np.float64)
        cell_lengths = np.zeros(cells.count)
        np.maximum.at(cell_lengths, cell, end + 1)
        offsets = (np.cumsum(cell_lengths) - cell_lengths)[cell]
        start += offsets
        end += offsets

        order = np.argsort(start, kind="stable")
        self.cells = cells
        self.spans = spans.take(inside[order])
        self.cell = cell[order]
        self.start = start[order]
        self.end = end[order]
        self.part = self.spans["part"].copy()  # A contiguous copy is faster to compare.
        self._traits = self.spans["traits"].copy()

    def has(self, traits: int) -> Array:
        """Whether each span has any of these `Trait` bits."""
        return np.asarray(self._traits & traits > 0)

    def ends_of(self, is_chosen: Array) -> Array:
        """The ends of the chosen spans, and `LEFT_OUT` for the others."""
        return np.where(is_chosen, self.end, LEFT_OUT)

    def reach(self, is_chosen: Array) -> Array:
        """For each span, the latest end of the chosen spans that start no later than it does.

        So a span starts inside a chosen one if its start is less than this.
        """
        if not is_chosen.any():
            return np.full(len(is_chosen), LEFT_OUT)
        reach = np.maximum.accumulate(self.ends_of(is_chosen))
        ties = np.flatnonzero(self.start[:-1] == self.start[1:])
        # Of spans that start together, the last has the reach of them all.
        is_last_tie = np.diff(ties, append=len(reach)) > 1
        run_ends = ties[is_last_tie] + 1
        reach[ties] = reach[run_ends[np.cumsum(is_last_tie) - is_last_tie]]
        return reach

    def covered(self, ends: Array) -> Array:
        """For each cell, the length of the union of its spans, if they ended at `ends`."""
        counted = np.flatnonzero(ends >= 0)
        if not len(counted):
            return np.zeros(self.cells.count)
        reach = np.maximum.accumulate(ends[counted])
        reach_before = np.r_[-1, reach[:-1]]
        added = np.maximum(reach - np.maximum(self.start[counted], reach_before), 0)
        return np.bincount(self.cell[counted], added, self.cells.count)

    def is_in_cell_with(self, is_chosen: Array) -> Array:
        """Whether each span's cell has one of the chosen spans."""
        has_one = np.zeros(self.cells.count, bool)
        has_one[self.cell[is_chosen]] = True
        return np.asarray(has_one[self.cell])
