"""A trace as SQLite, version 1: one table, whose columns are named as the store's are."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing

FORMAT_VERSION = 1
COLUMNS = {
    **dict.fromkeys(("rank", "pid", "tid"), "INTEGER"),
    **dict.fromkeys(("kind", "category", "name"), "TEXT"),
    **dict.fromkeys(("start_ns", "duration_ns", "step"), "INTEGER"),
    "value": "REAL",
    "args": "TEXT",
}


def write(path: str, rows: Iterable[Sequence[object]]) -> None:
    """The file is new, or empty."""
    columns = ", ".join(f"{name} {kind}" for name, kind in COLUMNS.items())
    try:
        with closing(sqlite3.connect(path)) as database, database:
            database.executescript(
                f"PRAGMA journal_mode = OFF; PRAGMA user_version = {FORMAT_VERSION};"
                f"CREATE TABLE events ({columns})"
            )
            places = ", ".join("?" * len(COLUMNS))
            database.executemany(f"INSERT INTO events VALUES ({places})", rows)
    except sqlite3.Error as error:
        raise OSError(0, str(error)) from None
