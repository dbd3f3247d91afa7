"""Batches to and from the `bytes` fields of their records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ticktrace_schemas import columns, rows
from ticktrace_schemas.batch import Batch, references, shift_references
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.rows import Array, EventKind, StreamRole, StreamState

MAX_NAME_CHARACTERS = 8192  # of a job, attempt, host, pod or hint
_MAX_RANK = (1 << 31) - 1
_STRING_SEPARATOR = b"\xff"  # never a part of UTF-8
_ROW_LAYOUTS = {"streams": rows.REPORT, "threads": rows.THREAD, "anchors": rows.ANCHOR}


class PackedBatch(NamedTuple):
    """A batch as it travels. Those of `raw` stay so until a whole poll is unpacked at once."""

    strings: bytes
    streams: bytes
    threads: bytes
    events: bytes
    anchors: bytes = b""
    hints: bytes = b""  # a row for each of `streams`, or none


def pack(batch: Batch) -> PackedBatch:
    """Turns each table of a batch into bytes. Hints are left out if no stream has any."""
    streams = _byte_matrix(batch.streams.tobytes(), rows.STREAM)
    reports, hints = np.hsplit(streams, [rows.REPORT.itemsize])
    return PackedBatch(
        strings=_STRING_SEPARATOR.join(map(str.encode, batch.strings)),
        streams=reports.tobytes(),
        threads=batch.threads.tobytes(),
        events=batch.events.tobytes(),
        anchors=batch.anchors.tobytes(),
        hints=hints.tobytes() if hints.any() else b"",
    )


def unpack(records: Sequence[PackedBatch], event_layout: columns.Layout) -> Batch:
    """Makes one batch of all the records. Raises BadRecord if any of them is inconsistent."""
    # Each field's bytes in every record, by the field's name.
    fields = dict(zip(PackedBatch._fields, zip(*records, strict=True), strict=True))
    tables: dict[str, Any] = {}
    sizes: dict[str, Array] = {}  # how many rows of each table each record has
    for name, layout in _ROW_LAYOUTS.items():
        byte_counts = np.array(list(map(len, fields[name])))
        sizes[name], extra_bytes = np.divmod(byte_counts, layout.itemsize)
        if extra_bytes.any():
            raise BadRecord(f"{name} is not a whole number of {layout.itemsize}-byte rows")
        tables[name] = np.frombuffer(bytearray().join(fields[name]), layout)
    tables["streams"] = _with_hints(tables["streams"], fields["hints"], sizes["streams"])
    tables["events"], sizes["events"] = columns.unpack(fields["events"], event_layout)
    strings, string_starts, sizes["strings"] = _unpack_strings(fields["strings"])

    _check_references(tables, sizes)
    if len(records) > 1:
        shift_references(tables, sizes, string_starts)
    batch = Batch(strings, **tables)
    _check_events(batch.events)
    _check_streams(batch)
    _check_names(batch)
    return batch


def _byte_matrix(table: bytes, layout: columns.Layout) -> Array:
    """Views packed rows as a matrix of bytes, so that tables can be cut and joined sideways."""
    return np.frombuffer(table, np.uint8).reshape(-1, layout.itemsize)


def _with_hints(reports: Array, hint_fields: Sequence[bytes], stream_counts: Array) -> Array:
    """Joins reports and hints into rows of STREAM. A record without hints gets empty ones."""
    sizes = (stream_counts * rows.HINTS.itemsize).tolist()
    hints = [field or bytes(size) for field, size in zip(hint_fields, sizes, strict=True)]
    if list(map(len, hints)) != sizes:
        raise BadRecord("hints has not one row for each stream")
    report_bytes = _byte_matrix(reports.tobytes(), rows.REPORT)
    hint_bytes = _byte_matrix(b"".join(hints), rows.HINTS)
    return np.hstack((report_bytes, hint_bytes)).view(rows.STREAM).ravel()


def _unpack_strings(fields: Sequence[bytes]) -> tuple[list[str], Array, Array]:
    """Returns the joined string table, and each record's start and size in it.

    Ranks often send the same table, which is then decoded and kept only once.
    """
    strings: list[str] = []
    extents: dict[bytes, tuple[int, int]] = {}
    for packed in dict.fromkeys(fields):
        try:
            table = list(map(bytes.decode, packed.split(_STRING_SEPARATOR)))
        except UnicodeDecodeError as error:
            raise BadRecord(f"a string is not UTF-8: {error.reason}") from None
        if table[0]:
            raise BadRecord("string 0 is not empty")
        extents[packed] = (len(strings), len(table))
        strings += table
    starts, sizes = np.array([extents[packed] for packed in fields]).T
    return strings, starts, sizes


def _check_references(tables: dict[str, Any], sizes: dict[str, Array]) -> None:
    """Raises BadRecord unless every record's rows point into that record's own tables."""
    for name, table in tables.items():
        pointers = references(name, table)
        if not (len(table) and pointers):
            continue
        has_rows = sizes[name] > 0
        starts = (sizes[name].cumsum() - sizes[name])[has_rows]
        # These have a row for each column that points, and a column for each record.
        highest = np.array([np.maximum.reduceat(table[column], starts) for column, _ in pointers])
        target_sizes = np.array([sizes[target] for _, target in pointers])[:, has_rows]
        is_past_end = highest >= target_sizes
        if is_past_end.any():
            _, target = pointers[is_past_end.any(axis=1).argmax()]
            raise BadRecord(f"a row of {name} points past the end of {target}")


def _check_events(events: columns.Columns) -> None:
    if not len(events):
        return
    kinds = events["kind"]
    if kinds.min() < EventKind.SPAN or kinds.max() > EventKind.OPEN:
        raise BadRecord("an event is of an unknown kind")
    if events["index"].max() > rows.MAX_INDEX:
        raise BadRecord("an event's index is out of range")
    if events.dtype == rows.EVENT and rows.sum_overflows(events["start_ns"], events["duration_ns"]):
        raise BadRecord("an event ends outside the years 1678 to 2262")


def _check_streams(batch: Batch) -> None:
    streams = batch.streams
    if not len(streams):
        raise BadRecord("the batch has no stream")
    if streams["state"].max() >= len(StreamState) or streams["role"].max() >= len(StreamRole):
        raise BadRecord("a stream has an unknown state or role")
    if streams["rank"].max() > _MAX_RANK:
        raise BadRecord("a rank is out of range")
    if not all(batch.strings[job] for job in set(streams["job"].tolist())):
        raise BadRecord("a stream has no job")


def _check_names(batch: Batch) -> None:
    if max(map(len, batch.strings)) <= MAX_NAME_CHARACTERS:
        return
    is_long = np.fromiter(map(len, batch.strings), int) > MAX_NAME_CHARACTERS
    if any(is_long[batch.streams[column]].any() for column in rows.REFERENCES["streams"]):
        raise BadRecord(f"a stream has a name of over {MAX_NAME_CHARACTERS} characters")
