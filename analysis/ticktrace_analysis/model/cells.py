"""A grid of ranks and steps. A *cell* is one step of one rank, with the time since its last."""

from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model.arrays import INT64_MAX, INT64_MIN
from ticktrace_analysis.model.parts import Part
from ticktrace_schemas.rows import Array

_MAX_CELLS = 20_000_000


class LastStep(NamedTuple):
    """The newest step of a rank that has been accounted for."""

    step: int
    end_ns: int


NO_LAST_STEP = LastStep(-2, 0)  # No step follows this one.


class Cells:
    """The cells of some step spans. Its arrays are flat: by rank, and within that by step."""

    def __init__(self, step_spans: Array, last_steps: dict[int, LastStep]) -> None:
        """`last_steps` has, by rank, the step before these spans."""
        self.ranks = np.unique(step_spans["rank"])
        max_steps = max(_MAX_CELLS // len(self.ranks), 1)
        self.steps = np.unique(step_spans["step"])[-max_steps:]
        self.count = len(self.ranks) * len(self.steps)

        cell = self.index_of(step_spans)
        step_spans = step_spans.compress(cell >= 0)
        cell = cell[cell >= 0]
        self.start = np.full(self.count, INT64_MAX)
        self.end = np.full(self.count, INT64_MIN)
        np.minimum.at(self.start, cell, step_spans["start"])
        np.maximum.at(self.end, cell, step_spans["end"])
        self.tid = np.zeros(self.count, np.int64)  # the thread that has the step span
        self.tid[cell] = step_spans["tid"]

        self.is_filled = self.start <= self.end  # A rank may lack a step that others have.
        self.filled = np.flatnonzero(self.is_filled)
        # Where a cell's time begins: at the end of the step before it, or else at its own start.
        self.gap_start = self._find_gap_starts(last_steps)

    def rank_of(self, cells: Array) -> Array:
        """The rank of each of these cells."""
        return self.ranks.take(cells // len(self.steps))

    def step_of(self, cells: Array) -> Array:
        """The step of each of these cells."""
        return self.steps.take(cells % len(self.steps))

    def index_of(self, spans: Array) -> Array:
        """Each span's cell, by its rank and step; -1 if there is none."""
        rank = np.minimum(np.searchsorted(self.ranks, spans["rank"]), len(self.ranks) - 1)
        step = np.minimum(np.searchsorted(self.steps, spans["step"]), len(self.steps) - 1)
        is_known = (self.ranks[rank] == spans["rank"]) & (self.steps[step] == spans["step"])
        return np.where(is_known, rank * len(self.steps) + step, -1)

    def by_step_and_rank(self, values: Array) -> Array:
        """A value for each cell, with a row for each step. It is NaN where a rank lacks a step."""
        return np.where(self.is_filled, values, np.nan).reshape(len(self.ranks), -1).T

    def last_steps(self) -> dict[int, LastStep]:
        """By rank, its newest step here."""
        is_last = np.diff(self.rank_of(self.filled), append=-1) != 0
        last = self.filled[is_last]
        steps = map(LastStep, self.step_of(last).tolist(), self.end[last].tolist())
        return dict(zip(self.rank_of(last).tolist(), steps, strict=True))

    def adopt(self, stepless: Array) -> tuple[Array, Array]:
        """Finds the cells of spans that are in no step.

        Returns those that lie in a cell, now with its step; and those that are after all cells.
        """
        cell, is_later = self._next_cell(stepless)
        is_inside = ~is_later & (stepless["start"] >= self.gap_start[cell])
        adopted = stepless[is_inside]
        adopted["step"] = self.step_of(cell[is_inside])
        return adopted, stepless[is_later]

    def gaps(self, dtype: np.dtype[np.void]) -> Array:
        """The time between each step and the one before it, as step spans of the later one."""
        cells = np.flatnonzero(self.gap_start < self.start)
        gaps = np.zeros(len(cells), dtype)
        gaps["rank"] = self.rank_of(cells)
        gaps["step"] = self.step_of(cells)
        gaps["start"] = self.gap_start[cells]
        gaps["end"] = self.start[cells]
        gaps["part"] = Part.STEP
        return gaps

    def _find_gap_starts(self, last_steps: dict[int, LastStep]) -> Array:
        filled = self.filled
        ranks = self.rank_of(filled)
        steps = self.step_of(filled)
        previous_step = np.roll(steps, 1)
        previous_end = np.roll(self.end[filled], 1)
        firsts = np.flatnonzero(np.diff(ranks, prepend=-1))
        for first, rank in zip(firsts.tolist(), ranks[firsts].tolist(), strict=True):
            previous_step[first], previous_end[first] = last_steps.get(rank, NO_LAST_STEP)

        follows = (previous_step == steps - 1) & (previous_end < self.start[filled])
        gap_start = self.start.copy()
        gap_start[filled[follows]] = previous_end[follows]
        return gap_start

    def _next_cell(self, spans: Array) -> tuple[Array, Array]:
        """For each span, its rank's first cell to end after its start; and if there is none."""
        filled = self.filled
        if not len(spans):
            return filled[:0], np.zeros(0, bool)
        # Cells and spans are sorted together. The sort is stable, so at a tie the cell is first.
        ranks = np.r_[self.rank_of(filled), spans["rank"]]
        times = np.r_[self.end[filled], spans["start"]]
        order = np.lexsort((times, ranks))
        is_cell = order < len(filled)
        cells_in_order = filled[order[is_cell]]
        cells_before = np.empty(len(spans), np.int64)
        cells_before[order[~is_cell] - len(filled)] = np.cumsum(is_cell)[~is_cell]

        cell = cells_in_order[np.minimum(cells_before, len(filled) - 1)]
        has_none = (cells_before == len(filled)) | (self.rank_of(cell) != spans["rank"])
        return cell, has_none
