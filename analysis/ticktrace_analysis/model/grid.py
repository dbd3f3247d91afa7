"""Lays some steps' summaries out as a grid, with a row for each step and a column for each rank."""

import numpy as np

from ticktrace_analysis.model.arrays import distinct, memory_order
from ticktrace_schemas.rows import Array


class Grid:
    """Each summary's place in the grid: `row` indexes `steps`, and `column` indexes `ranks`."""

    def __init__(self, places: Array, ranks: Array) -> None:
        self.steps, self.row = distinct(places)
        self.ranks, self.column = distinct(ranks.astype(np.int64))
        shape = len(self.steps), len(self.ranks)
        self._summary_of_cell = np.full(shape, -1, order=memory_order(*shape))
        self._summary_of_cell[self.row, self.column] = np.arange(len(places))
        self.is_filled = self._summary_of_cell >= 0
        self._is_full = bool(self.is_filled.all())

    def lay_out(self, values: Array) -> Array:
        """A value of each summary, by step and rank. It is NaN where a rank lacks a step."""
        laid_out = np.empty_like(self._summary_of_cell, np.float32)
        values.astype(np.float32).take(
            self._summary_of_cell.ravel("K"), out=laid_out.ravel("K"), mode="wrap"
        )
        if not self._is_full:
            laid_out[~self.is_filled] = np.nan
        return laid_out

    def of_first_rank(self, values: Array) -> Array:
        """For each step, the value of the first rank that has it."""
        by_step = self._summary_of_cell
        if self._is_full:
            return np.asarray(values.take(by_step[:, 0]))
        firsts = by_step[np.arange(len(self.steps)), self.is_filled.argmax(axis=1)]
        return np.asarray(values.take(firsts))
