"""All cells laid end to end on one time axis, so that one pass over arrays serves them all."""

from functools import cached_property

import numpy as np

from ticktrace_analysis.summaries.cells import Cells
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable

LEFT_OUT = -1.0  # the end of a span that is not to count


class Axis:
    """The spans of some cells. Its arrays have an item for each, in the order of their starts."""

    def __init__(self, cells: Cells, spans: SparseTable, cell_starts: Array) -> None:
        """Each span has its `cell`. What comes before that cell's start is cut off."""
        cell = spans["cell"].astype(np.intp)
        origins = cell_starts.take(cell)
        start = np.maximum(spans["start"] - origins, 0).astype(np.float64)
        end = np.maximum(spans["end"] - origins, 0).astype(np.float64)
        cell_lengths = np.zeros(cells.count)
        np.maximum.at(cell_lengths, cell, end)
        cell_lengths += 1
        offsets = (np.cumsum(cell_lengths) - cell_lengths).take(cell)
        start += offsets
        end += offsets

        self._spans = spans
        self._order = np.argsort(start, kind="stable")
        self.cells = cells
        self.cell = cell.take(self._order)
        self.start = start.take(self._order)
        self.end = end.take(self._order)
        self.part = spans["part"].take(self._order)
        self.traits = spans["traits"].take(self._order)

    def column(self, name: str, chosen: Array) -> Array:
        """Another column of the spans at these positions of the axis."""
        return self._spans[name].take(self._order.take(chosen))

    def has(self, traits: int) -> Array:
        """Whether each span has any of these `Trait` bits."""
        return np.asarray(self.traits & traits > 0)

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
        ties, last_of_ties = self._ties
        reach[ties] = reach[last_of_ties]
        return reach

    def added(self, chosen: Array, ends: Array) -> Array:
        """What each of the spans at these positions, with these ends, adds to those before it."""
        reach = np.maximum.accumulate(ends)
        covered_until = self.start.take(chosen)
        np.maximum(covered_until[1:], reach[:-1], out=covered_until[1:])
        return np.asarray(np.maximum(reach - covered_until, 0))

    def covered(self, ends: Array) -> Array:
        """For each cell, the length of the union of its spans, if they ended at `ends`."""
        counted = np.flatnonzero(ends >= 0)
        added = self.added(counted, ends.take(counted))
        return np.bincount(self.cell.take(counted), added, self.cells.count).astype(np.float64)

    def is_in_cell_with(self, is_chosen: Array) -> Array:
        """Whether each span's cell has one of the chosen spans."""
        has_one = np.zeros(self.cells.count, bool)
        has_one[self.cell[is_chosen]] = True
        return has_one.take(self.cell)

    @cached_property
    def _ties(self) -> tuple[Array, Array]:
        """The spans that start together with the next; and for each, the last that does so."""
        ties = np.flatnonzero(self.start[:-1] == self.start[1:])
        is_last_tie = np.diff(ties, append=len(self.start)) > 1
        run_ends = ties[is_last_tie] + 1
        return ties, run_ends[np.cumsum(is_last_tie) - is_last_tie]
