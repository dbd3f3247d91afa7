"""Holds a file's events on disk until its end is read.

Only then are its id, rank, base time and thread names known, and only then is it known to be sound.
"""

import pickle
import sqlite3
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.batch import Strings
from ticktrace_schemas.rows import Array

ZERO_TICK = 1 << 63  # A file's times travel as ticks of 1 ns, which may lie before its zero.
_CHUNK_ROWS, _CHUNK_CHARACTERS = 8192, 8 << 20


class Rows:
    """Finished events, numbered in the order that they are added."""

    def __init__(self) -> None:
        self.count = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._rows: list[tuple[int, ...]] = []
        self._strings, self._characters, self._chunks = Strings(), 0, 0

    def add(
        self,
        kind: int,
        flags: int,
        start_ns: int,
        payload: int,
        step: int,
        thread: int,
        name: str,
        category: str,
        args: str,
        key: str = "",
    ) -> None:
        text = self._strings
        self._rows.append(
            (
                *(self.count, ZERO_TICK + start_ns, payload, step, thread),
                *(text(name), text(category), text(args), text(key), 0, 0, kind, flags),
            )
        )
        self.count += 1
        self._characters += len(args) + len(name)
        if len(self._rows) >= _CHUNK_ROWS or self._characters >= _CHUNK_CHARACTERS:
            self._write()

    def chunks(self) -> Iterator[tuple[Array, list[str]]]:
        """RAW_EVENT rows with their strings."""
        if self._rows:
            self._write()
        self._file.seek(0)
        for _ in range(self._chunks):
            yield pickle.load(self._file)

    def close(self) -> None:
        self._file.close()

    def _write(self) -> None:
        pickle.dump((np.array(self._rows, rows.RAW_EVENT), self._strings.table()), self._file)
        self._rows, self._strings, self._characters = [], Strings(), 0
        self._chunks += 1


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

    def add(self, *edge: Any) -> None:
        self._database.execute("INSERT INTO edges VALUES (?, ?, ?, ?, ?, ?, ?, ?)", edge)

    def in_order(self) -> Iterator[Edge]:
        """The file's order breaks ties, except that a flow's start comes first."""
        sql = "SELECT * FROM edges ORDER BY track, ns, phase != 's', rowid"
        return map(Edge._make, self._database.execute(sql))

    def close(self) -> None:
        self._database.close()
