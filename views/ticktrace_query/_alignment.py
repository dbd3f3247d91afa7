"""Aligned clocks in a trace: its rows moved, and a mark on each host that says by how much."""

import json

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model import clocks
from ticktrace_analysis.model.arrays import equals, numbers
from ticktrace_analysis.model.clocks import Clock
from ticktrace_schemas.rows import positions_by_key

_MAX_CLOCKS_NAMED = 5


def align(rows: pa.Table, by_name: dict[str, Clock]) -> pa.Table:
    """The rows on the reference clock, with a mark beside each clock's first event."""
    rows = clocks.apply(rows, by_name)
    row_clocks, names = clocks.clock_names(rows)
    starts_ns = numbers(rows["start_ns"])
    reference = next(iter(by_name))
    marks = []
    for index, own in positions_by_key(
        np.where(equals(rows["kind"], "flow"), -1, row_clocks)
    ).items():
        if index >= 0:
            (first_event,) = rows.slice(own[starts_ns[own].argmin()], 1).to_pylist()
            marks.append(first_event | _mark(by_name[names[index]], reference))
    return pa.concat_tables([rows, pa.Table.from_pylist(marks, rows.schema)]).unify_dictionaries()


def unaligned_warnings(by_name: dict[str, Clock]) -> list[str]:
    """A warning if some clocks share no collective with the others."""
    unaligned = [name for name, clock in by_name.items() if clock.error_bound_ns is None]
    if not unaligned:
        return []
    names = ", ".join(unaligned[:_MAX_CLOCKS_NAMED])
    if len(unaligned) > _MAX_CLOCKS_NAMED:
        names += f" and {len(unaligned) - _MAX_CLOCKS_NAMED} more"
    return [f"not aligned, for want of a collective with the others: {names}"]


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
