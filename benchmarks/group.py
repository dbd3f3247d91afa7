"""A collective in a large group beside one in the world, today and in the last release."""

import json
import subprocess
import sys
import tempfile
import uuid

from benchmarks import processes
from benchmarks.report import Row, ratios, spread

_MEMBERS = 1024
_ROUNDS = 41
_CALLS_PER_ROUND = 100
_KINDS = ("list", "tuple", "range")
# It prints, for each way to give the members, the CPU microseconds of a call in each round.
# It waits for its shipper between rounds, so that no call is cheaper for being dropped.
# The calls after that wait find cold caches, and are not measured.
_TRAINER = """
import json, sys, time, ticktrace
members, rounds, calls = map(int, sys.argv[1:])
ranks = range(0, 8 * members, 8)
groups = {"world": None, "list": list(ranks), "tuple": tuple(ranks), "range": ranks}
results = {group: [] for group in groups}
for _ in range(rounds):
    for _ in range(calls):
        with ticktrace.collective("warm", bytes=4096, group="warm"): pass
    for group, ranks in groups.items():
        start = time.thread_time_ns()
        for _ in range(calls):
            with ticktrace.collective("all_reduce", group, ranks, bytes=4096): pass
        results[group].append((time.thread_time_ns() - start) / calls / 1000)
    assert ticktrace.flush(60)
print(json.dumps(results))
"""


def _measure(python):
    """Returns the microseconds of a call in each round, by group, with one Python's ticktrace."""
    with tempfile.TemporaryDirectory() as folder:
        ring_dir = f"/dev/shm/{uuid.uuid4().hex}"
        variables = processes.environment(folder, ring_dir=ring_dir, shipper="external")
        shipper = processes.start(variables, "ship")
        try:
            command = [python, "-c", _TRAINER, *map(str, (_MEMBERS, _ROUNDS, _CALLS_PER_ROUND))]
            results = json.loads(subprocess.check_output(command, env=variables, cwd=folder))
        finally:
            shipper.terminate()
            processes.finish(shipper)
            processes.remove_rings(variables)
        processes.output(variables, "serve", "--drain", "--files=none")
        _check_stored(folder)
    return results


def _check_stored(folder):
    import duckdb  # It is imported late, because a child's peak memory starts from its parent's.

    query = f"SELECT args FROM '{folder}/store/events/*/*.parquet' WHERE name = 'all_reduce'"
    members = list(range(0, 8 * _MEMBERS, 8))
    numbers = {group: [] for group in ("world", *_KINDS)}
    for (text,) in duckdb.sql(query).fetchall():
        args = json.loads(text)
        group = args.pop("group")
        numbers[group].append(args.pop("seq"))
        assert args == {"bytes": 4096, "ranks": None if group == "world" else members}, text
    assert all(sorted(each) == list(range(_ROUNDS * _CALLS_PER_ROUND)) for each in numbers.values())


def rows():
    """Yields what a large group adds to a collective, for each way to give its members."""
    ours = _measure(sys.executable)
    release = _measure(processes.python_of("release"))
    for kind in _KINDS:
        title = f"A collective of {_MEMBERS:,} ranks in a {kind}; of the world"
        costs = (
            f"{spread(ours[kind], 1)} us; {spread(ours['world'], 1)} us."
            f" 327b941: {spread(release[kind], 0)} us; {spread(release['world'], 1)} us"
        )
        yield Row(title, costs, ratios(ours[kind], ours["world"]), "times the time", at_most=1.2)
