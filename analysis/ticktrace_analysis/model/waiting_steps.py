"""Summaries that have their places, and wait for the other ranks' summaries of the same steps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model.arrays import distinct
from ticktrace_schemas.rows import Array, layout
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.steps import list_positions

_MAX_CELLS_AT_ONCE = 500_000
_PLACED_BY = {"stream", "index", "revision", "span_ns", "flags"}
_CALL = layout(
    i8="seq bytes offset_ns duration_ns blocking_ns paused_ns", i4="group", u2="traits", u1="pause"
)


class PlacedSteps(NamedTuple):
    """Rows of an attempt. Their `calls` are their collectives, with the attempt's group ids."""

    rows: SparseTable
    calls: SparseTable
    places: Array

    @classmethod
    def of(
        cls, rows: SparseTable, collectives: SparseTable, groups: Array, places: Array
    ) -> "PlacedSteps":
        """Keeps those columns that are still needed."""
        needed = {name: rows[name] for name in rows.arrays.keys() - _PLACED_BY}
        rows = SparseTable(rows.layout, len(rows), **needed)
        arrays = {
            name: collectives[name] for name in collectives.arrays.keys() & (_CALL.names or ())
        }
        return cls(rows, SparseTable(_CALL, len(groups), **arrays | {"group": groups}), places)

    @classmethod
    def join(cls, parts: Sequence["PlacedSteps"]) -> "PlacedSteps":
        """Concatenates one or more."""
        if len(parts) == 1:
            return parts[0]
        rows, calls, places = zip(*parts, strict=True)
        return cls(SparseTable.join(rows), SparseTable.join(calls), np.concatenate(places))

    def where(self, is_chosen: Array) -> "PlacedSteps":
        """The rows for which this mask is true."""
        if is_chosen.all():
            return self
        chosen = np.flatnonzero(is_chosen)
        calls = self.calls.take(list_positions(self.rows["collectives"], chosen))
        return PlacedSteps(self.rows.take(chosen), calls, self.places.take(chosen))

    def by_call(self, by_row: Array) -> Array:
        """For each call, its row's value."""
        return np.repeat(by_row, self.rows["collectives"])


class WaitingSteps:
    """Hands out each step once. A row that comes after its step was handed out is dropped."""

    def __init__(self) -> None:
        self.late_row_count = 0
        self._parts: list[PlacedSteps] = []
        self._taken_below: float = 0

    @property
    def row_count(self) -> int:
        """How many rows wait."""
        return sum(len(part.rows) for part in self._parts)

    def add(self, placed: PlacedSteps) -> None:
        """Takes rows of any steps."""
        in_time = placed.where(placed.places >= self._taken_below)
        self.late_row_count += len(placed.rows) - len(in_time.rows)
        self._parts.append(in_time)

    def take_below(self, below: float) -> Iterator[PlacedSteps]:
        """Yields the rows whose places are below this, some steps at a time and in their order."""
        self._taken_below = max(below, self._taken_below)
        masks = [(part, part.places < below) for part in self._parts]
        due = [part.where(is_due) for part, is_due in masks if is_due.any()]
        self._parts = [part.where(~is_due) for part, is_due in masks if not is_due.all()]
        if not due:
            return
        placed = PlacedSteps.join(due)
        ranks, _ = distinct(placed.rows["rank"])
        steps, step_index = distinct(placed.places)
        steps_at_once = max(_MAX_CELLS_AT_ONCE // len(ranks), 1)
        if len(steps) <= steps_at_once:
            yield placed
            return
        shares = step_index // steps_at_once
        for share in range(shares.max() + 1):
            yield placed.where(shares == share)
