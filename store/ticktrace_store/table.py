"""The store's one table, and batches as rows of it."""

import numpy as np
import pyarrow as pa

from ticktrace_schemas.batch import Batch, distinct, look_up, mark
from ticktrace_schemas.rows import KIND_NAMES, NO_STEP, Array, Flag, Kind

TEXT = pa.dictionary(pa.int32(), pa.string())


def _fields(kind: pa.DataType, names: str, nullable: bool = False) -> list[pa.Field]:
    return [pa.field(name, kind, nullable) for name in names.split()]


SCHEMA = pa.schema(
    [
        *_fields(TEXT, "job attempt"),
        *_fields(pa.int32(), "rank"),
        *_fields(TEXT, "host stream"),
        *_fields(pa.int64(), "index pid tid"),
        *_fields(TEXT, "kind category name"),
        *_fields(pa.int64(), "start_ns duration_ns"),
        *_fields(pa.int64(), "step", nullable=True),
        *_fields(pa.float64(), "value", nullable=True),
        *_fields(TEXT, "args"),
        *_fields(pa.bool_(), "unfinished"),
        *_fields(pa.int32(), "flags"),
        *_fields(TEXT, "process thread"),
        *_fields(pa.int32(), "process_order thread_order"),
        *_fields(pa.int64(), "flow_index", nullable=True),
        *_fields(TEXT, "peer_stream peer_host peer_thread", nullable=True),
        *_fields(pa.int32(), "peer_rank", nullable=True),
        *_fields(pa.int64(), "peer_index peer_pid peer_tid", nullable=True),
    ]
)
TEXT_COLUMNS = [field.name for field in SCHEMA if field.type == TEXT]


def to_table(batch: Batch, positions: Array) -> pa.Table:
    """The events at these positions."""
    events = batch.events.take(positions)
    kinds, flags = events["kind"], events["flags"].astype(np.int32)
    not_flow, link = kinds != Kind.FLOW, events["link"].view(np.int64)
    columns = {
        "index": events["index"].view(np.int64),
        "kind": pa.DictionaryArray.from_arrays(kinds.astype(np.int32), KIND_NAMES, safe=False),
        "start_ns": events["start_ns"],
        "duration_ns": events["duration_ns"],
        "step": pa.array(events["step"], mask=events["step"] <= NO_STEP),
        "value": pa.array(events["value"], mask=(kinds != Kind.COUNTER) & (kinds != Kind.PROBE)),
        "unfinished": flags & Flag.UNFINISHED > 0,
        "flags": flags,
        "flow_index": pa.array(link, mask=kinds != Kind.FLOW_END),
        "peer_index": pa.array(link, mask=not_flow),
        "category": _text(batch.strings, events["category"]),
        "name": _text(batch.strings, events["name"]),
        "args": _text(batch.strings, events["args"], empty="{}"),
    }
    threads = _thread_columns(batch)
    own = pa.array(events["thread"])
    peer = None if not_flow.all() else pa.array(events["peer_thread"], mask=not_flow)
    for name, column in threads.items():
        columns[name] = column.take(own)
        if f"peer_{name}" in SCHEMA.names:
            nothing = peer is None
            columns[f"peer_{name}"] = (
                pa.nulls(len(own), column.type) if nothing else column.take(peer)
            )
    return pa.Table.from_arrays([columns[name] for name in SCHEMA.names], schema=SCHEMA)


def with_plain_args(rows: pa.Table) -> pa.Table:
    """Arguments often differ from row to row, and merging such dictionaries is very slow."""
    if "args" not in rows.column_names:
        return rows
    at = rows.column_names.index("args")
    return rows.set_column(at, "args", rows["args"].cast(pa.large_string()))


def _thread_columns(batch: Batch) -> dict[str, pa.Array]:
    """The columns that depend only on an event's thread, with one value for each thread."""
    threads = batch.threads
    streams = batch.streams.take(threads["stream"])
    ids, id_codes = np.unique(streams["id"], return_inverse=True)
    return {
        **{name: _text(batch.strings, streams[name]) for name in ("job", "attempt", "host")},
        "rank": pa.array(streams["rank"].astype(np.int32)),
        "stream": pa.DictionaryArray.from_arrays(
            id_codes.astype(np.int32), pa.array([f"{i:016x}" for i in ids.tolist()], pa.string())
        ),
        "process": _text(batch.strings, threads["process_name"]),
        "thread": _text(batch.strings, threads["name"]),
        "thread_order": pa.array(threads["order"].copy()),
        **{name: pa.array(threads[name].copy()) for name in ("pid", "tid", "process_order")},
    }


def _text(strings: list[str], numbers: Array, empty: str = "") -> pa.Array:
    """A column whose dictionary has only what it uses, since Parquet writes all of it."""
    used = np.zeros(len(strings), bool)
    mark(used, numbers)
    codes = np.zeros(len(strings), np.int32)
    texts, codes[used] = distinct(strings, np.flatnonzero(used))
    dictionary = pa.array([text or empty for text in texts] if empty else texts, pa.string())
    return pa.DictionaryArray.from_arrays(look_up(codes, numbers), dictionary, safe=False)
