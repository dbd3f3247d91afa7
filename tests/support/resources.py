"""Gives a simulated job's steps the counters that a trainer records of its resources."""

import json

from tests.support.timelines import MS, counter
from ticktrace_schemas import resources
from ticktrace_schemas.resources import Source

GIB = 1 << 30
HOST_SOURCES = Source.PROCESS | Source.SCHEDULER | Source.CGROUP_CPU | Source.PRESSURE | Source.DISK
ORDINARY_LEVELS = {
    "resident_bytes": 2 * GIB,
    "memory_used_bytes": 16 * GIB,
    "memory_limit_bytes": 64 * GIB,
    "cpus": 8,
    "threads": 4,
    "sources": HOST_SOURCES,
}


def record(timeline, rank, step, ms, values):
    """Adds these columns' counters at a time in a step. They have to come before its own span."""
    assert values.keys() <= set(resources.COLUMNS), values
    steady = {name: int(values[name]) for name in resources.STEADY_LEVELS if values.get(name)}
    for name, value in values.items():
        if value and name not in steady:
            args = json.dumps(steady) if name == resources.SAMPLED else ""
            counter(timeline, rank, name, value, ms, step, category=resources.CATEGORY, args=args)


def with_resources(timeline, values=lambda step, rank, sampled_ns: {}, every=1):
    """Gives each step of a timeline what `values` returns, beside an ordinary rank's sample.

    One step in `every` has a sample, which covers `sampled_ns`: the time since the last. The others
    take only the `STEP_COUNTS` of `values`.
    """
    for rank, events in list(timeline.events.items()):
        timeline.events[rank] = []
        sampled_ns = 0
        for event in events:
            if event["name"] == "step":
                step = event["step"]
                sampled_ns += event["payload"] - event["start"]
                given = values(step, rank, sampled_ns)
                if step % every == every - 1:
                    ordinary = {"sampled_ns": sampled_ns, "cpu_ns": sampled_ns, **ORDINARY_LEVELS}
                    given = ordinary | given
                    sampled_ns = 0
                else:
                    given = {name: given.get(name, 0) for name in resources.STEP_COUNTS}
                record(timeline, rank, step, (event["start"] + event["payload"]) / 2 / MS, given)
            timeline.events[rank].append(event)
    return timeline
