"""Sends events to the partitions that they belong to.

An output has one job and one partition. A *destination* is both in one integer, by which NumPy can
group events: `job_number * partitions + partition`.
"""

from collections.abc import Iterator

import numpy as np

from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, StringTable
from ticktrace_schemas.rows import Array, EventFlag, StreamState
from ticktrace_schemas.stage import Output
from ticktrace_schemas.topics import Topic, partition_of, timeline_partition

_SCOPE_FLAGS = EventFlag.RANK_SCOPE | EventFlag.STREAM_SCOPE


def to_timeline(batch: Batch, partitions: int) -> Iterator[Output]:
    """Yields a batch for each job and partition, with the reports of the streams that go there."""
    stream_partitions = [
        timeline_partition(batch.strings[job], rank, partitions)
        for job, rank in batch.streams[["job", "rank"]].tolist()
    ]
    destinations = _job_numbers(batch) * partitions + stream_partitions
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


def to_halves(batch: Batch, positions: Array, partitions: int) -> Iterator[Output]:
    """Yields batches that take the halves at these positions to the partitions of their keys."""
    if not len(positions):
        return
    halves = batch.select(positions)
    halves.streams["state"] = StreamState.UNREPORTED
    destinations = halves.per_event(_job_numbers(halves)) * partitions
    if partitions > 1:
        destinations += [partition_of("\0".join(key), partitions) for key in flow_keys(halves)]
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


def _job_numbers(batch: Batch) -> Array:
    """Returns for each stream a small number, which is the same for the streams of one job."""
    number_of = StringTable()
    return np.array([number_of(batch.strings[job]) for job in batch.streams["job"].tolist()])
