"""Aligned clocks in a trace: its rows moved, and a mark on each host that says by how much."""

import json
import math
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model import clocks
from ticktrace_analysis.model.arrays import equals, numbers
from ticktrace_analysis.model.clock_sample import ClockSample
from ticktrace_analysis.model.clocks import Clock
from ticktrace_schemas.rows import positions_by_key
from ticktrace_schemas.status import StreamStatus
from ticktrace_store.selection import Selection

_MAX_CLOCKS_NAMED = 5
_MAX_MINUTES_PER_RATE = 2


class Alignment:
    """Puts the hosts of a selection on one clock. Call `add` with each part, and then `estimate`.

    Attributes:
        clocks: By name, the reference first. Empty if nothing is moved.
    """

    def __init__(self, streams: list[StreamStatus]) -> None:
        """Without streams, or with those of one host, it moves nothing."""
        self.clocks: dict[str, Clock] = {}
        self._has_several_clocks = len({stream.host or stream.rank for stream in streams}) > 1
        self._sample = ClockSample()
        self._first_events: dict[str, dict[str, int]] = {}  # by clock
        self._schema: pa.Schema | None = None

    def add(self, rows: pa.Table, drawn_rows: pa.Table) -> None:
        """Takes a part with all its events, and with only those that match the patterns."""
        if not self._has_several_clocks:
            return
        self._sample.add(rows)
        self._schema = rows.schema
        row_clocks, names = clocks.clock_names(drawn_rows)
        starts_ns = numbers(drawn_rows["start_ns"])
        events = np.flatnonzero(~equals(drawn_rows["kind"], "flow"))
        for index, own in positions_by_key(row_clocks[events]).items():
            first = events[own[starts_ns[events[own]].argmin()]]
            known = self._first_events.get(names[index])
            if not known or starts_ns[first] < known["start_ns"]:
                (self._first_events[names[index]],) = drawn_rows.slice(first, 1).to_pylist()

    def estimate(self, selection: Selection) -> None:
        """Works out the clocks. For a very long selection, it reads that once more."""
        self.clocks = self._sample.estimate()
        minutes = max((clock.minutes_per_rate for clock in self.clocks.values()), default=0)
        if self._sample.thinning > 1 and minutes > _MAX_MINUTES_PER_RATE:
            count = min(math.ceil(minutes), self._sample.thinning)
            self.clocks = _in_stretches(selection, self.clocks, count)
        self._sample = ClockSample()

    def move(self, rows: pa.Table) -> pa.Table:
        """The rows on the reference clock."""
        return clocks.apply(rows, self.clocks) if self.clocks else rows

    def marks(self) -> list[pa.Table]:
        """A table with a mark beside each clock's first event, if any clock is moved."""
        if not self.clocks or not self._first_events:
            return []
        reference = next(iter(self.clocks))
        marks = [
            event | _mark(self.clocks[name], reference)
            for name, event in self._first_events.items()
        ]
        return [self.move(pa.Table.from_pylist(marks, self._schema))]

    @property
    def warnings(self) -> list[str]:
        """A warning if some clocks share no collective with the others."""
        unaligned = [name for name, clock in self.clocks.items() if clock.error_bound_ns is None]
        if not unaligned:
            return []
        names = ", ".join(unaligned[:_MAX_CLOCKS_NAMED])
        if len(unaligned) > _MAX_CLOCKS_NAMED:
            names += f" and {len(unaligned) - _MAX_CLOCKS_NAMED} more"
        return [f"not aligned, for want of a collective with the others: {names}"]


def _in_stretches(selection: Selection, rough: dict[str, Clock], count: int) -> dict[str, Clock]:
    """Estimates the clocks anew in so many stretches, each of which has a sample of its own."""
    reference = next(iter(rough))
    moved = {name: clock for name, clock in rough.items() if clock.error_bound_ns}
    edges = [clock.align(clock.edges_ns) for clock in moved.values()]
    first_ns = int(np.min(edges))
    length_ns = int(np.max(edges)) + 1 - first_ns
    bounds_ns = [first_ns + length_ns * number // count for number in range(count + 1)]
    margin_ns = int(max(np.abs(clock.offsets).max() for clock in moved.values())) + 1

    stretches = []
    for since_ns, until_ns in pairwise(bounds_ns):
        sample = ClockSample()
        for rows in selection.unfiltered_parts(since_ns - margin_ns, until_ns + margin_ns):
            starts_ns = numbers(clocks.apply(rows, rough)["start_ns"])
            sample.add(rows.filter((starts_ns >= since_ns) & (starts_ns < until_ns)))
        sample.drop_cut_steps()
        found = sample.estimate()
        has_same_reference = next(iter(found), None) == reference
        stretches.append(
            {n: c for n, c in found.items() if has_same_reference and c.error_bound_ns}
        )
    return rough | {
        name: clocks.join(clock, bounds_ns, [stretch.get(name) for stretch in stretches])
        for name, clock in moved.items()
    }


def _mark(clock: Clock, reference: str) -> dict[str, object]:
    args = {
        "offset_ns": round(clock.offsets[0]),
        "drift_ppm": round(clock.drift_ppm, 2),
        "error_bound_ns": clock.error_bound_ns,
        "end_spread_ns": clock.end_spread_ns,
        "collectives": clock.collectives,
        "reference": reference,
    }
    return {
        "kind": "mark",
        "category": "ticktrace",
        "name": "clock alignment",
        "args": json.dumps(args),
        "duration_ns": 0,
        "flags": 0,
        "step": None,
        "value": None,
    }
