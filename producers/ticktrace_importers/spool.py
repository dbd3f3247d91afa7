"""Holds a file's events on disk until its end is read.

Only then are its id, rank, base time and thread names known, and only then is it known to be sound.
"""

import pickle
import sqlite3
import struct
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.rows import NO_STEP, Array, Kind

ZERO_TICK = 1 << 63  # A file's times travel as ticks of 1 ns, which may lie before its zero.
_CHUNK_ROWS, _CHUNK_CHARACTERS = 4096, 1 << 19
_TEXTS = ("name", "category", "args", "key")


def ticks(ns: Any) -> Array:
    return np.asarray(ns, np.int64).view(np.uint64) ^ np.uint64(ZERO_TICK)


class Row(NamedTuple):
    kind: int
    start: int  # in ticks
    payload: int  # a span's last tick, or a value's bits
    thread: int
    name: str
    category: str = ""
    args: str = ""
    step: int = NO_STEP
    flags: int = 0
    key: str = ""


def valued(kind: int, ns: int, value: float, *rest: Any, **more: Any) -> Row:
    """A counter or a probe."""
    return Row(kind, ZERO_TICK + ns, int.from_bytes(struct.pack(">d", value)), *rest, **more)


def columns_of(added: Sequence[Row]) -> dict[str, Any]:
    return dict(zip(Row._fields, zip(*added, strict=True), strict=True))


class Rows:
    """Finished events, in the order that they are added."""

    def __init__(self) -> None:
        self.count = self.flow_ends = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._rows: list[Row] = []
        self._characters = self._chunks = 0

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self._characters += len(row.args) + len(row.name)
        if len(self._rows) >= _CHUNK_ROWS or self._characters >= _CHUNK_CHARACTERS:
            self._flush()

    def add_many(self, *parts: Mapping[str, Any], order: Array | None = None) -> None:
        """Each part has columns of `Row`, or one value for a whole column."""
        self._flush()
        texts = chain.from_iterable(part.get(name, ()) for part in parts for name in _TEXTS)
        table = list(dict.fromkeys(chain([""], texts)))
        number = dict(zip(table, count())).__getitem__
        blocks = [np.zeros(len(part["name"]), rows.RAW_EVENT) for part in parts]
        for block, part in zip(blocks, parts, strict=True):
            block["step"] = NO_STEP
            for name, column in part.items():
                column = list(map(number, column)) if name in _TEXTS else column
                block[name] = np.asarray(column, block.dtype[name])
        if len(chunk := rows.join(blocks) if order is None else rows.join(blocks).take(order)):
            chunk["index"] = self.count + np.arange(len(chunk))
            ends = np.flatnonzero(chunk["kind"] == Kind.FLOW_END)
            chunk["payload"][ends] = self.flow_ends + np.arange(len(ends))
            self.count, self.flow_ends = self.count + len(chunk), self.flow_ends + len(ends)
            pickle.dump((chunk, table), self._file)
            self._chunks += 1

    def chunks(self) -> Iterator[tuple[Array, list[str]]]:
        """RAW_EVENT rows with their strings."""
        self._flush()
        self._file.seek(0)
        for _ in range(self._chunks):
            yield pickle.load(self._file)

    def close(self) -> None:
        self._file.close()

    def _flush(self) -> None:
        added, self._rows, self._characters = self._rows, [], 0
        if added:
            self.add_many(columns_of(added))


class Edge(NamedTuple):
    """An event that means something only beside the others of its track or flow."""

    track: str
    ns: int
    phase: str
    thread: int
    step: int
    name: str
    category: str
    args: str


class Edges:
    """Sorts edges by track and time, in a temporary database that spills to disk."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute(f"CREATE TABLE edges ({', '.join(Edge._fields)})")

    def add(self, edges: Iterable[Sequence[Any]]) -> None:
        self._database.executemany("INSERT INTO edges VALUES (?, ?, ?, ?, ?, ?, ?, ?)", edges)

    def in_order(self) -> Iterator[list[Any]]:
        """In chunks. The file's order breaks ties, except that a flow's start comes first."""
        found = self._database.execute(
            "SELECT * FROM edges ORDER BY track, ns, phase != 's', rowid"
        )
        return iter(lambda: found.fetchmany(_CHUNK_ROWS), [])

    def close(self) -> None:
        self._database.close()
