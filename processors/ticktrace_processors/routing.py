"""Sends events to the partitions that they belong to."""

from collections.abc import Iterator

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, Strings
from ticktrace_schemas.rows import Array, Flag, State
from ticktrace_schemas.stage import Output
from ticktrace_schemas.topics import Topic, partition_of, timeline_partition


def to_timeline(batch: Batch, partitions: int) -> Iterator[Output]:
    """One batch for each job and partition, with the heartbeats of the streams that go there."""
    text, streams = batch.strings, batch.streams
    places = np.array(
        [timeline_partition(text[j], r, partitions) for j, r in streams[["job", "rank"]].tolist()]
    )
    places += _job_numbers(batch) * partitions
    if (places == places[0]).all() and streams["state"].all():
        yield Output(Topic.TIMELINE, int(places[0]) % partitions, batch)
        return
    events = rows.groups(batch.for_each_event(places))
    reported, none = np.flatnonzero(streams["state"] != State.UNREPORTED), np.zeros(0, int)
    reports = {place: reported[at] for place, at in rows.groups(places[reported]).items()}
    for place in sorted(events.keys() | reports.keys()):
        part = batch.select(events.get(place, none), reports.get(place))
        yield Output(Topic.TIMELINE, place % partitions, part)


def to_halves(batch: Batch, halves: Array, partitions: int) -> Iterator[Output]:
    """The events at these positions, each to the partition of its key."""
    if not len(halves):
        return
    batch = batch.select(halves)
    batch.streams["state"] = State.UNREPORTED
    places = batch.for_each_event(_job_numbers(batch)) * partitions
    if partitions > 1:
        places += [partition_of("\0".join(key), partitions) for key in flow_keys(batch)]
    for place, events in rows.groups(places).items():
        yield Output(Topic.HALVES, place % partitions, batch.select(events))


def flow_keys(batch: Batch) -> list[tuple[str, ...]]:
    """For each half: job, attempt, scope, category, name and key."""
    text = batch.strings
    scopes = [
        {
            0: (text[job], text[attempt], "job"),
            Flag.RANK_SCOPE: (text[job], text[attempt], f"rank {rank}"),
            Flag.STREAM_SCOPE: (text[job], text[attempt], f"stream {stream}"),
            Flag.RANK_SCOPE | Flag.STREAM_SCOPE: (text[job], text[attempt], f"stream {stream}"),
        }
        for job, attempt, rank, stream in batch.streams[["job", "attempt", "rank", "id"]].tolist()
    ]
    events = batch.events
    scope_flags = events["flags"] & (Flag.RANK_SCOPE | Flag.STREAM_SCOPE)
    columns = batch.stream_rows(), scope_flags, events["category"], events["name"], events["key"]
    return [
        (*scopes[stream][scope], text[category], text[name], text[key])
        for stream, scope, category, name, key in zip(*(c.tolist() for c in columns), strict=True)
    ]


def _job_numbers(batch: Batch) -> Array:
    jobs = Strings()
    return np.array([jobs(batch.strings[job]) for job in batch.streams["job"].tolist()])
