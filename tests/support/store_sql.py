"""Reads the store independently, with DuckDB, also while a worker replaces its files."""

import re
import time
from itertools import permutations

import duckdb

_SECONDS = 60


def query(store, table, sql, *parameters):
    """Rows as dicts. All jobs' files of the table are a view of its name.

    As a user has to, it asks again if a file was being replaced meanwhile.
    """
    pattern = f"{table}/*/*.parquet"
    deadline = time.monotonic() + _SECONDS
    while True:
        before = set(store.glob(pattern))
        try:
            rows = _run(store / pattern, table, sql, parameters)
        except duckdb.IOException:
            if before <= set(store.glob(pattern)):
                raise
        else:
            listed = before | set(store.glob(pattern))
            if not any(_replaces(*pair) for pair in permutations(map(_commits, listed), 2)):
                return rows
        assert time.monotonic() < deadline, f"replaced files stay among {sorted(before)}"
        time.sleep(0.05)


def _run(files, table, sql, parameters):
    with duckdb.connect() as database:
        database.read_parquet(str(files), union_by_name=True).create_view(table)
        result = database.execute(sql, parameters)
        names = [column[0] for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


def _commits(path):
    """A file's chain, and the first and last commit that it stands for."""
    numbers = [int(each) for each in re.findall(r"\d+", path.stem.replace("expired", "0"))]
    if len(numbers) == 1:  # A file of incidents stands for all before it.
        return path.parent, 0, numbers[0]
    return (path.parent, numbers[0]), numbers[1], numbers[-1]


def _replaces(newer, older):
    return newer[0] == older[0] and newer[1] <= older[1] and older[2] <= newer[2]
