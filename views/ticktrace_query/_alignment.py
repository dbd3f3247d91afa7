"""Aligned clocks in a trace: its rows moved, and a mark on each host that says by how much."""

import json

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model import clocks
from ticktrace_analysis.model.arrays import mapped, numbers
from ticktrace_analysis.model.clocks import Clock
from ticktrace_cli import console
from ticktrace_schemas.rows import groups

MARK = "clock alignment"


def apply(rows: pa.Table, found: dict[str, Clock]) -> pa.Table:
    rows, marks = clocks.apply(rows, found), []
    which, names = clocks.clock_names(rows)
    is_event, starts = ~mapped(rows["kind"], "flow".__eq__), numbers(rows["start_ns"])
    for code, at in groups(np.where(is_event, which, -1)).items():
        if code >= 0:
            (first,) = rows.slice(at[starts[at].argmin()], 1).to_pylist()
            args = json.dumps(_about(found[names[code]]) | {"reference": next(iter(found))})
            mark = {"kind": "mark", "category": "ticktrace", "name": MARK, "args": args}
            marks.append(first | mark | {"duration_ns": 0, "flags": 0, "step": None, "value": None})
    return pa.concat_tables([rows, pa.Table.from_pylist(marks, rows.schema)]).unify_dictionaries()


def announce(found: dict[str, Clock]) -> None:
    bounds = [clock.error_bound_ns for clock in found.values() if clock.error_bound_ns is not None]
    if len(bounds) > 1:
        line = f"Aligned {len(bounds) - 1} clocks to that of {next(iter(found))}"
        print(console.printable(f"{line}, each to within {max(bounds) / 1e6:.3f} ms"))


def warn_of_unaligned(found: dict[str, Clock]) -> None:
    if alone := [name for name, clock in found.items() if clock.error_bound_ns is None]:
        named = ", ".join(alone[:5]) + f" and {len(alone) - 5} more" * (len(alone) > 5)
        console.say(f"warning: not aligned, for want of a collective with the others: {named}")


def _about(clock: Clock) -> dict[str, object]:
    return {
        "offset_ns": round(clock.offsets[0]),
        "drift_ppm": round(clock.drift_ppm, 2),
        "error_bound_ns": clock.error_bound_ns,
        "end_spread_ns": clock.end_spread_ns,
        "collectives": clock.collectives,
    }
