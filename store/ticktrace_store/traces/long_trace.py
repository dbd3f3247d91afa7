"""Prepares a trace that is too long for memory: its rows in slots, and an outline of them.

The outline is the few rows from which a writer knows what it has to say first: one of each thread,
the earliest of all, and for each process the last that says its role.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Array
from ticktrace_store.table import SCHEMA, TEXT, row_ends_ns
from ticktrace_store.traces.slots import SlotFile
from ticktrace_store.traces.trace import DRAWN_KINDS, titles_by_row
from ticktrace_store.traces.tracks import ThreadInfo

_THREAD_KEY = ["stream", "pid", "tid"]
_COLUMNS = [
    *ThreadInfo._fields,
    *("kind", "category", "name", "start_ns", "duration_ns", "step", "value", "args", "flags"),
    *("peer_stream", "peer_rank", "peer_host", "peer_pid", "peer_tid", "peer_thread"),
]
# A dictionary would keep the texts of all the rows that have been left out.
_OUTLINE_SCHEMA = pa.schema(
    (name, pa.string() if SCHEMA.field(name).type == TEXT else SCHEMA.field(name).type)
    for name in _COLUMNS
)


def sort_into(slot_file: SlotFile, parts: Iterable[pa.Table]) -> pa.Table:
    """Puts the rows that are drawn into slots, and returns their outline."""
    outline = _OUTLINE_SCHEMA.empty_table()
    flow_count = 0
    for part in parts:
        rows = part.select(_COLUMNS).filter(pc.is_in(part["kind"], pa.array(DRAWN_KINDS)))
        if not len(rows):
            continue
        is_flow = _is_flow(rows)
        flows = np.flatnonzero(is_flow)
        values = np.array(rows["value"])
        values[flows] = flow_count + np.arange(1, len(flows) + 1)
        flow_count += len(flows)
        rows = rows.set_column(_COLUMNS.index("value"), "value", pa.array(values))
        slot_file.add(rows, second_times=(flows, row_ends_ns(rows)[flows]))
        outline = _outline(pa.concat_tables([outline, _outline(rows).cast(_OUTLINE_SCHEMA)]))
    return outline


def _outline(rows: pa.Table) -> pa.Table:
    numbered = rows.append_column("row", pa.array(np.arange(len(rows))))
    starts_ns = np.asarray(rows["start_ns"])
    last_tasks = {rows["stream"][row].as_py(): row for row in titles_by_row(rows)}
    chosen = [
        _first_rows(numbered, _THREAD_KEY),
        _first_rows(numbered.filter(_is_flow(rows)), [f"peer_{name}" for name in _THREAD_KEY]),
        np.array([np.minimum(starts_ns, row_ends_ns(rows)).argmin(), *last_tasks.values()]),
    ]
    return rows.take(np.unique(np.concatenate(chosen)))


def _first_rows(numbered: pa.Table, key: list[str]) -> Array:
    groups = numbered.select([*key, "row"]).group_by(key, use_threads=False)
    return np.asarray(groups.aggregate([("row", "min")])["row_min"])


def _is_flow(rows: pa.Table) -> Array:
    return np.asarray(pc.is_in(rows["kind"], pa.array(["flow"])))
