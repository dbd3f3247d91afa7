"""Sends events to the partitions that they belong to.

An output has one job and one partition. A *destination* is both in one integer, by which NumPy can
group events: `job_number * partitions + partition`.
"""

from collections.abc import Iterator
from itertools import repeat

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, distinct_strings
from ticktrace_schemas.rows import Array, EventFlag, StreamState
from ticktrace_schemas.stage import Output
from ticktrace_schemas.topics import Topic, partition_of, timeline_partition

_SCOPE_FLAGS = EventFlag.RANK_SCOPE | EventFlag.STREAM_SCOPE


def to_timeline(batch: Batch, partitions: int) -> Iterator[Output]:
    """Yields a batch for each job and partition, with the reports of the streams that go there."""
    jobs, job_numbers = _jobs(batch)
    # A job's ranks take the partitions in turn, from that of rank 0.
    first_partitions = np.array([timeline_partition(job, 0, partitions) for job in jobs])
    stream_partitions = (first_partitions[job_numbers] + batch.streams["rank"]) % partitions
    destinations = job_numbers * partitions + stream_partitions
    is_reported = batch.streams["state"] != StreamState.UNREPORTED
    if (destinations == destinations[0]).all() and is_reported.all():
        yield Output(Topic.TIMELINE, int(destinations[0]) % partitions, batch)
        return

    events = rows.positions_by_key(batch.per_event(destinations))
    reported_rows = np.flatnonzero(is_reported)
    reports = {
        destination: reported_rows[positions]
        for destination, positions in rows.positions_by_key(destinations[reported_rows]).items()
    }
    no_events = np.zeros(0, int)
    for destination in sorted(events.keys() | reports.keys()):
        part = batch.select(events.get(destination, no_events), reports.get(destination))
        yield Output(Topic.TIMELINE, destination % partitions, part)


def to_halves(halves: Batch, partitions: int) -> Iterator[Output]:
    """Yields batches that take halves to the partitions of their keys. It clears their reports."""
    halves.streams["state"] = StreamState.UNREPORTED
    _, job_numbers = _jobs(halves)
    destinations = halves.per_event(job_numbers) * partitions
    if partitions > 1:
        keys = map("\0".join, flow_keys(halves))
        destinations += np.fromiter(map(partition_of, keys, repeat(partitions)), int)
    for destination, events in rows.positions_by_key(destinations).items():
        yield Output(Topic.HALVES, destination % partitions, halves.select(events))


def flow_keys(batch: Batch) -> list[tuple[str, ...]]:
    """Returns the full key of each half: its job, attempt, scope, category, name and key."""
    events = batch.events
    streams = batch.streams.take(batch.stream_rows())
    scopes = [
        f"stream {stream}" if flags & EventFlag.STREAM_SCOPE else f"rank {rank}" if flags else "job"
        for flags, rank, stream in zip(
            (events["flags"] & _SCOPE_FLAGS).tolist(),
            streams["rank"].tolist(),
            streams["id"].tolist(),
            strict=True,
        )
    ]
    jobs_and_attempts = (batch.texts(streams[column]) for column in ("job", "attempt"))
    labels = (batch.texts(events[column]) for column in ("category", "name", "key"))
    return list(zip(*jobs_and_attempts, scopes, *labels, strict=True))


def _jobs(batch: Batch) -> tuple[list[str], Array]:
    """Returns the names of the batch's jobs, and for each stream the position of its job."""
    string_numbers, positions = np.unique(batch.streams["job"], return_inverse=True)
    jobs, job_numbers = distinct_strings(batch.strings, string_numbers)
    return jobs, job_numbers[positions]
