"""Sorts the events that have to be matched up, of which a file may have more than memory holds."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

_CHUNK_ROWS = 4096


class Edge(NamedTuple):
    """The begin or the end of a span, or one point of a flow.

    It means something only together with the other edges of its `group`: its thread, its async id
    or its flow.
    """

    group: str
    ns: int
    phase: str
    thread: int
    step: int
    name: str
    category: str
    args: str


class EdgeSorter:
    """Sorts edges by group and time, in a temporary database that spills to disk."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        columns = ", ".join(f'"{name}"' for name in Edge._fields)
        self._database.execute(f"CREATE TABLE edges ({columns})")

    def add(self, edges: Iterable[Sequence[Any]]) -> None:
        """Adds edges, each as a tuple of the fields of `Edge`."""
        self._database.executemany("INSERT INTO edges VALUES (?, ?, ?, ?, ?, ?, ?, ?)", edges)

    def sorted_chunks(self) -> Iterator[list[Any]]:
        """Yields the sorted edges as lists of tuples.

        Edges at the same time keep the file's order, except that a flow's start comes first.
        """
        cursor = self._database.execute(
            """SELECT * FROM edges ORDER BY "group", ns, phase != 's', rowid"""
        )
        while chunk := cursor.fetchmany(_CHUNK_ROWS):
            yield chunk

    def close(self) -> None:
        self._database.close()
