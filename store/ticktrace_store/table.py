"""The schema of the store's one table, and the conversion of batches to its rows."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas import collectives
from ticktrace_schemas.batch import Batch, distinct_strings, look_up, mark_used
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import KIND_NAMES, NO_STEP, Array, EventFlag, EventKind
from ticktrace_store import whole_arguments

ROW_GROUP_EVENTS = 100_000
TEXT = pa.dictionary(pa.int32(), pa.string())

SCHEMA = pa.schema(
    [
        pa.field("job", TEXT, nullable=False),
        pa.field("attempt", TEXT, nullable=False),
        pa.field("rank", pa.int32(), nullable=False),
        pa.field("host", TEXT, nullable=False),
        pa.field("stream", TEXT, nullable=False),
        pa.field("index", pa.int64(), nullable=False),
        pa.field("pid", pa.int64(), nullable=False),
        pa.field("tid", pa.int64(), nullable=False),
        pa.field("kind", TEXT, nullable=False),
        pa.field("category", TEXT, nullable=False),
        pa.field("name", TEXT, nullable=False),
        pa.field("start_ns", pa.int64(), nullable=False),
        pa.field("duration_ns", pa.int64(), nullable=False),
        pa.field("step", pa.int64()),
        pa.field("value", pa.float64()),
        pa.field("args", TEXT, nullable=False),
        pa.field("unfinished", pa.bool_(), nullable=False),
        pa.field("flags", pa.int32(), nullable=False),
        pa.field("process", TEXT, nullable=False),
        pa.field("thread", TEXT, nullable=False),
        pa.field("process_order", pa.int32(), nullable=False),
        pa.field("thread_order", pa.int32(), nullable=False),
        # Only a flow's end has this: the `index` of the flow's own row.
        pa.field("flow_index", pa.int64()),
        # Only a flow has these, which describe its start. Its other columns describe its end.
        pa.field("peer_stream", TEXT),
        pa.field("peer_host", TEXT),
        pa.field("peer_thread", TEXT),
        pa.field("peer_rank", pa.int32()),
        pa.field("peer_index", pa.int64()),
        pa.field("peer_pid", pa.int64()),
        pa.field("peer_tid", pa.int64()),
        # Only a collective has these, which its `args` has too. Older files lack the columns.
        pa.field("group", TEXT),
        pa.field("seq", pa.int64()),
        pa.field("bytes", pa.int64()),
    ]
)
TEXT_COLUMNS = [field.name for field in SCHEMA if field.type == TEXT]


def to_table(batch: Batch, positions: Array) -> pa.Table:
    """Converts the batch's events at these positions to rows of SCHEMA."""
    batch = replace(batch, events=batch.events.take(positions))
    events = batch.events
    kinds = events["kind"]
    flags = (events["flags"] & ~np.uint8(EventFlag.SHORT_ARGS)).astype(np.int32)
    args = _text_column(batch.strings, events["args"], if_empty="{}")
    groups = _text_column(batch.strings, events["group"])
    links = events["link"].view(np.int64)
    is_flow = kinds == EventKind.FLOW
    has_value = (kinds == EventKind.COUNTER) | (kinds == EventKind.PROBE)
    columns = {
        "index": events["index"].view(np.int64),
        "kind": pa.DictionaryArray.from_arrays(kinds.astype(np.int32), KIND_NAMES, safe=False),
        "start_ns": events["start_ns"],
        "duration_ns": events["duration_ns"],
        "step": _nullable(events["step"], events["step"] > NO_STEP),
        "value": _nullable(events["value"], has_value),
        "unfinished": (flags & EventFlag.UNFINISHED) > 0,
        "flags": flags,
        "flow_index": _nullable(links, kinds == EventKind.FLOW_END),
        "peer_index": _nullable(links, is_flow),
        "category": _text_column(batch.strings, events["category"]),
        "name": _text_column(batch.strings, events["name"]),
        "args": whole_arguments.restore(events, args, groups),
        **_collective_columns(events, groups),
    }

    threads = pa.array(events["thread"])
    has_flows = is_flow.any()
    peer_threads = _nullable(events["peer_thread"], is_flow) if has_flows else None
    for name, by_thread in _thread_columns(batch).items():
        columns[name] = by_thread.take(threads)
        peer_name = f"peer_{name}"
        if peer_name not in SCHEMA.names:
            continue
        if has_flows:
            columns[peer_name] = by_thread.take(peer_threads)
        else:
            columns[peer_name] = pa.nulls(len(threads), by_thread.type)
    return pa.Table.from_arrays([columns[name] for name in SCHEMA.names], schema=SCHEMA)


def row_ends_ns(rows: pa.Table) -> Array:
    """Returns when each row ends."""
    return np.asarray(pc.add(rows["start_ns"], rows["duration_ns"]))


def with_plain_args(rows: pa.Table) -> pa.Table:
    """Turns the `args` column, if there is one, from a dictionary into plain strings.

    Arguments often differ from row to row, and merging such dictionaries is very slow.
    """
    if "args" not in rows.column_names:
        return rows
    index = rows.column_names.index("args")
    return rows.set_column(index, "args", rows["args"].cast(pa.large_string()))


def _collective_columns(events: Columns, groups: pa.Array) -> dict[str, pa.Array]:
    has_group = events["group"] > 0
    names = pa.array(map(collectives.group_name, groups.dictionary.to_pylist()), pa.string())
    names = names.dictionary_encode()  # Groups of the same name may have different members.
    codes = _nullable(np.asarray(names.indices).take(np.asarray(groups.indices)), has_group)
    return {
        "group": pa.DictionaryArray.from_arrays(codes, names.dictionary, safe=False),
        "seq": _nullable(events["seq"], has_group & (events["seq"] >= 0)),
        "bytes": _nullable(events["bytes"], has_group & (events["bytes"] >= 0)),
    }


def with_all_columns(rows: pa.Table, names: Iterable[str]) -> pa.Table:
    """Adds, as nulls, those of these columns that the file of an earlier release lacks."""
    for name in names:
        if name not in rows.column_names:
            rows = rows.append_column(
                SCHEMA.field(name), pa.nulls(len(rows), SCHEMA.field(name).type)
            )
    return rows


def _thread_columns(batch: Batch) -> dict[str, pa.Array]:
    """Returns the columns that depend only on an event's thread, with a value for each thread."""
    threads = batch.threads
    streams = batch.streams.take(threads["stream"])
    ids, id_codes = np.unique(streams["id"], return_inverse=True)
    hex_ids = pa.array([f"{stream_id:016x}" for stream_id in ids.tolist()], pa.string())
    return {
        "job": _text_column(batch.strings, streams["job"]),
        "attempt": _text_column(batch.strings, streams["attempt"]),
        "host": _text_column(batch.strings, streams["host"]),
        "rank": pa.array(streams["rank"].astype(np.int32)),
        "stream": pa.DictionaryArray.from_arrays(id_codes.astype(np.int32), hex_ids),
        "process": _text_column(batch.strings, threads["process_name"]),
        "thread": _text_column(batch.strings, threads["name"]),
        "pid": pa.array(threads["pid"].copy()),
        "tid": pa.array(threads["tid"].copy()),
        "process_order": pa.array(threads["process_order"].copy()),
        "thread_order": pa.array(threads["order"].copy()),
    }


def _nullable(values: Array, is_valid: Array) -> pa.Array:
    """Makes a column of contiguous numbers that shares them. With a mask, `pa.array` copies."""
    buffers = [pa.py_buffer(np.packbits(is_valid, bitorder="little")), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _text_column(strings: list[str], numbers: Array, if_empty: str = "") -> pa.Array:
    """Makes a TEXT column from numbers into a string table.

    Its dictionary has only the strings that it uses, since Parquet writes all of it.
    """
    is_used = np.zeros(len(strings), bool)
    mark_used(is_used, numbers)
    texts, used_codes = distinct_strings(strings, np.flatnonzero(is_used))
    codes = np.zeros(len(strings), np.int32)
    codes[is_used] = used_codes
    if if_empty:
        texts = [text or if_empty for text in texts]
    dictionary = pa.array(texts, pa.string())
    return pa.DictionaryArray.from_arrays(look_up(codes, numbers), dictionary, safe=False)
