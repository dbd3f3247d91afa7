"""A trace as SQLite, version 1: one table, whose columns are named as the store's are."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing

FORMAT_VERSION = 1
COLUMNS = {
    "rank": "INTEGER",
    "pid": "INTEGER",
    "tid": "INTEGER",
    "kind": "TEXT",
    "category": "TEXT",
    "name": "TEXT",
    "start_ns": "INTEGER",
    "duration_ns": "INTEGER",
    "step": "INTEGER",
    "value": "REAL",
    "args": "TEXT",
}


def write(path: str, rows: Iterable[Sequence[object]]) -> None:
    """Write rows, in the order of COLUMNS, to a new or empty file. Raises OSError."""
    columns = ", ".join(f"{name} {sql_type}" for name, sql_type in COLUMNS.items())
    try:
        with closing(sqlite3.connect(path)) as database, database:
            database.executescript(
                f"PRAGMA journal_mode = OFF; PRAGMA user_version = {FORMAT_VERSION};"
                f"CREATE TABLE events ({columns})"
            )
            placeholders = ", ".join("?" * len(COLUMNS))
            database.executemany(f"INSERT INTO events VALUES ({placeholders})", rows)
    except sqlite3.Error as error:
        raise OSError(0, str(error)) from None
