"""Runs `programs/train.py`, and says what it records without asking ticktrace."""

import json
from collections import Counter

from tests.compatibility.release import PROGRAMS

RANKS = (0, 1)
STEPS = range(5)
EVENT_COUNT = 82  # On each rank, eight in each step and one after the last.


def train(deployment, python, job, **variables):
    """Runs both ranks with the library of this Python, the sender of the flows first."""
    variables |= {"TICKTRACE_JOB": job, "TICKTRACE_ATTEMPT": "first", "WORLD_SIZE": "2"}
    for rank in RANKS:
        identity = {"RANK": str(rank), "TICKTRACE_HOST": f"host-{rank}"}
        deployment.run([python, PROGRAMS / "train.py"], **variables, **identity)


def expected_rows():
    """Each row of the store as (rank, step, kind, name, value), with some of its arguments."""
    rows = {}
    for rank in RANKS:
        half = "flow_start" if rank == 0 else "flow_end"
        for step in STEPS:
            collective = {"group": "pair", "seq": step, "ranks": [0, 1]}
            rows[rank, step, "span", "step", None] = {}
            rows[rank, step, "span", "data", None] = {}
            rows[rank, step, "span", "forward", None] = {"layer": "größe", "size": step}
            rows[rank, step, "mark", "batch", None] = {"ids": [rank, step]}
            rows[rank, step, "span", "all_reduce", None] = collective
            rows[rank, step, half, "gradient", None] = {"key": step}
            rows[rank, step, "counter", "loss", step + 0.5] = {}
            rows[rank, step, "probe", "weights", step + 1.0] = {"max": step + 1.0}
        rows[rank, None, "span", "upload", None] = {"path": "model.pt"}
    for step in STEPS:
        rows[1, step, "flow", "gradient", None] = {}
    return rows


def assert_stored_whole(deployment, job):
    """The store has each event of the job once and nothing else, and `jobs` counts the same."""
    rows = deployment.query(f"SELECT * FROM events WHERE job = '{job}'")
    expected = expected_rows()
    assert Counter(map(_key, rows)) == Counter(list(expected))
    for row in rows:
        assert expected[_key(row)].items() <= json.loads(row["args"] or "{}").items()
        assert (row["attempt"], row["host"]) == ("first", f"host-{row['rank']}")
        assert not row["unfinished"]
    assert_listed_whole(deployment, job)


def assert_listed_whole(deployment, job):
    (listed,) = (row for row in deployment.jobs("--all") if row["job"] == job)
    expected = {"attempt": "first", "state": "finished", "ranks": 2}
    expected |= {"events": EVENT_COUNT, "dropped": 0, "missing": 0}
    assert {key: listed[key] for key in expected} == expected


def _key(row):
    return row["rank"], row["step"], row["kind"], row["name"], row["value"]
