"""Holds a file's events on disk until its end is read.

Only then are its id, rank, base time and thread names known, and only then is it known to be sound.
"""

import pickle
import struct
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.rows import NO_STEP, Array, EventKind

ZERO_TICK = 1 << 63
"""The tick of a file's time 0. Its times travel as unsigned ticks of 1 ns, and may be negative."""

_CHUNK_ROWS = 4096
_CHUNK_CHARACTERS = 1 << 19
_TEXT_COLUMNS = ("name", "category", "args", "key")


def to_ticks(ns: Any) -> Array:
    """Converts a column of a file's signed nanoseconds to ticks, by adding ZERO_TICK."""
    return np.asarray(ns, np.int64).view(np.uint64) ^ np.uint64(ZERO_TICK)


class EventRow(NamedTuple):
    """One imported event, with its strings still as text."""

    kind: int
    start: int  # in ticks
    payload: int  # a span's last tick, or the bits of a counter's or a probe's value
    thread: int  # a number from `ThreadTable`
    name: str
    category: str = ""
    args: str = ""
    step: int = NO_STEP
    flags: int = 0
    key: str = ""


def value_row(
    kind: int,
    ns: int,
    value: float,
    thread: int,
    name: str,
    category: str,
    args: str = "",
    step: int = NO_STEP,
) -> EventRow:
    """Makes the row of a counter or a probe, whose payload is its value as a double."""
    payload = int.from_bytes(struct.pack(">d", value))
    return EventRow(kind, ZERO_TICK + ns, payload, thread, name, category, args, step)


def to_columns(events: Sequence[EventRow]) -> dict[str, Any]:
    """Transposes rows into one column for each field of `EventRow`."""
    return dict(zip(EventRow._fields, zip(*events, strict=True), strict=True))


class EventSpool:
    """A temporary file of finished events. It numbers them in the order that they are added."""

    def __init__(self) -> None:
        self.event_count = 0
        self.flow_end_count = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._chunk_count = 0
        self._pending: list[EventRow] = []
        self._pending_characters = 0

    def add(self, row: EventRow) -> None:
        """Adds one event."""
        self._pending.append(row)
        self._pending_characters += len(row.args) + len(row.name)
        if len(self._pending) >= _CHUNK_ROWS or self._pending_characters >= _CHUNK_CHARACTERS:
            self._flush()

    def add_many(self, *parts: Mapping[str, Any], order: Array | None = None) -> None:
        """Adds events as one chunk.

        Each part maps fields of `EventRow` to a column, or to one value for the whole column. The
        parts are joined end to end, and `order` then picks the rows by their position in that.
        """
        self._flush()
        texts = chain.from_iterable(part.get(name, ()) for part in parts for name in _TEXT_COLUMNS)
        strings = list(dict.fromkeys(chain([""], texts)))
        string_numbers = dict(zip(strings, count()))
        chunk = rows.concat_rows([_to_raw_events(part, string_numbers) for part in parts])
        if order is not None:
            chunk = chunk.take(order)
        if not len(chunk):
            return
        chunk["index"] = self.event_count + np.arange(len(chunk))
        self.event_count += len(chunk)
        flow_ends = np.flatnonzero(chunk["kind"] == EventKind.FLOW_END)
        chunk["payload"][flow_ends] = self.flow_end_count + np.arange(len(flow_ends))
        self.flow_end_count += len(flow_ends)
        pickle.dump((chunk, strings), self._file)
        self._chunk_count += 1

    def chunks(self) -> Iterator[tuple[Array, list[str]]]:
        """Reads the events back, as arrays of RAW_EVENT that each have their own string table."""
        self._flush()
        self._file.seek(0)
        for _ in range(self._chunk_count):
            yield pickle.load(self._file)

    def close(self) -> None:
        self._file.close()

    def _flush(self) -> None:
        pending = self._pending
        self._pending = []
        self._pending_characters = 0
        if pending:
            self.add_many(to_columns(pending))


def _to_raw_events(columns: Mapping[str, Any], string_numbers: dict[str, int]) -> Array:
    events = np.zeros(len(columns["name"]), rows.RAW_EVENT)
    events["step"] = NO_STEP
    for name, column in columns.items():
        if name in _TEXT_COLUMNS:
            column = list(map(string_numbers.__getitem__, column))
        events[name] = np.asarray(column, events.dtype[name])
    return events
