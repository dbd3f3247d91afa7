"""Batches to and from the `bytes` fields of their records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ticktrace_schemas import columns, rows
from ticktrace_schemas.batch import Batch, references, shift_references
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.rows import Array, Kind, Role, State

LONGEST_NAME = 8192  # characters of a job, attempt, host, pod or hint
_BETWEEN_STRINGS = b"\xff"  # never a part of UTF-8


class Packed(NamedTuple):
    """A batch as it travels. `raw` stays in this form until a whole poll is unpacked at once."""

    strings: bytes
    streams: bytes
    threads: bytes
    events: bytes
    anchors: bytes = b""
    hints: bytes = b""  # a row for each of `streams`, or none


def pack(batch: Batch) -> Packed:
    strings = _BETWEEN_STRINGS.join(map(str.encode, batch.strings))
    streams = _as_bytes(batch.streams.tobytes(), rows.STREAM)
    reports, hints = np.hsplit(streams, [rows.REPORT.itemsize])
    return Packed(
        strings,
        reports.tobytes(),
        batch.threads.tobytes(),
        batch.events.tobytes(),
        batch.anchors.tobytes(),
        hints.tobytes() if hints.any() else b"",
    )


def unpack(records: Sequence[Packed], event: columns.Layout) -> Batch:
    """One batch of all the records. Raises BadRecord if any of them is inconsistent."""
    fields = dict(zip(Packed._fields, zip(*records, strict=True), strict=True))
    tables: dict[str, Any] = {}
    sizes: dict[str, Array] = {}
    for name, dtype in (
        ("streams", rows.REPORT),
        ("threads", rows.THREAD),
        ("anchors", rows.ANCHOR),
    ):
        sizes[name], extra = np.divmod(np.array([*map(len, fields[name])]), dtype.itemsize)
        if extra.any():
            raise BadRecord(f"{name} is not a whole number of {dtype.itemsize}-byte rows")
        tables[name] = np.frombuffer(bytearray().join(fields[name]), dtype)
    tables["streams"] = _with_hints(tables["streams"], fields["hints"], sizes["streams"])
    tables["events"], sizes["events"] = columns.unpack(fields["events"], event)
    strings, string_starts, sizes["strings"] = _unpack_strings(fields["strings"])

    for name, table in tables.items():
        filled = sizes[name] > 0
        starts = (np.cumsum(sizes[name]) - sizes[name])[filled]
        for column, target in references(name, table) if len(table) else ():
            if (np.maximum.reduceat(table[column], starts) >= sizes[target][filled]).any():
                raise BadRecord(f"a row of {name} points past the end of {target}")
    if len(records) > 1:
        shift_references(tables, sizes, string_starts)
    batch = Batch(strings, **tables)
    _check_values(batch)
    return batch


def _as_bytes(table: bytes, row: np.dtype[np.void]) -> Array:
    return np.frombuffer(table, np.uint8).reshape(-1, row.itemsize)


def _with_hints(reports: Array, fields: Sequence[bytes], counts: Array) -> Array:
    """Rows of STREAM. The streams of a record that has no hints get empty ones."""
    sizes = (counts * rows.HINTS.itemsize).tolist()
    filled = [field or bytes(size) for field, size in zip(fields, sizes, strict=True)]
    if [*map(len, filled)] != sizes:
        raise BadRecord("hints has not one row for each stream")
    parts = _as_bytes(reports.tobytes(), rows.REPORT), _as_bytes(b"".join(filled), rows.HINTS)
    return np.hstack(parts).view(rows.STREAM).ravel()


def _unpack_strings(fields: Sequence[bytes]) -> tuple[list[str], Array, Array]:
    """The joined table, and each record's start and size in it. Ranks often send the same one."""
    strings: list[str] = []
    places: dict[bytes, tuple[int, int]] = dict.fromkeys(fields, (0, 0))
    for packed in places:
        try:
            table = list(map(bytes.decode, packed.split(_BETWEEN_STRINGS)))
        except UnicodeDecodeError as error:
            raise BadRecord(f"a string is not UTF-8: {error.reason}") from None
        if table[0]:
            raise BadRecord("string 0 is not empty")
        places[packed] = len(strings), len(table)
        strings += table
    starts, sizes = np.array([places[packed] for packed in fields]).T
    return strings, starts, sizes


def _check_values(batch: Batch) -> None:
    kinds, streams = batch.events["kind"], batch.streams
    if len(kinds) and not Kind.SPAN <= kinds.min() <= kinds.max() <= Kind.OPEN:
        raise BadRecord("an event is of an unknown kind")
    if len(kinds) and batch.events["index"].max() >= 1 << 62:
        raise BadRecord("an event's index is out of range")
    events = batch.events
    if events.dtype == rows.EVENT and rows.sum_overflows(events["start_ns"], events["duration_ns"]):
        raise BadRecord("an event ends outside the years 1678 to 2262")
    if not len(streams):
        raise BadRecord("the batch has no stream")
    if streams["state"].max() >= len(State) or streams["role"].max() >= len(Role):
        raise BadRecord("a stream has an unknown state or role")
    if streams["rank"].max() >= 1 << 31:
        raise BadRecord("a rank is out of range")
    if not all(batch.strings[job] for job in set(streams["job"].tolist())):
        raise BadRecord("a stream has no job")
    names = {number for column in rows.REFERENCES["streams"] for number in streams[column].tolist()}
    if any(len(batch.strings[number]) > LONGEST_NAME for number in names):
        raise BadRecord(f"a stream has a name of over {LONGEST_NAME} characters")
