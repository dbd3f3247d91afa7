"""Reads that stop at the log's present end, outside any group: for views and operators."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

from ticktrace_schemas import timeline_keys
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord, RetryLater
from ticktrace_schemas.messages import Message
from ticktrace_schemas.packing import PackedBatch
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import Log, Record

_STALLED_SECONDS = 10
_LAG_CHECK_SECONDS = 0.1
_POLL_SECONDS = 0.2


def lag_after(log: Log, group: str, topic: Topic, seconds: float) -> int:
    """Waits up to `seconds` for a group to handle the topic's present records. Returns the rest."""
    bounds = log.bounds(topic)
    deadline = time.monotonic() + seconds
    while True:
        lag = lag_within(log, group, topic, bounds)
        if not lag or time.monotonic() >= deadline:
            return lag
        time.sleep(_LAG_CHECK_SECONDS)


def lag_within(log: Log, group: str, topic: Topic, bounds: list[range]) -> int:
    """Returns how many records a group has not handled, of these offsets in each partition."""
    lag = 0
    for bound, checkpoint in zip(bounds, log.checkpoints(group, topic), strict=True):
        first_unhandled = max(checkpoint.progress, bound.start)
        lag += max(bound.stop - first_unhandled, 0)
    return lag


def has_uncommitted(log: Log, group: str, topic: Topic) -> bool:
    """Returns whether there are records past the group's commit."""
    pairs = zip(log.bounds(topic), log.checkpoints(group, topic), strict=True)
    return any(bound and checkpoint.offset < bound.stop for bound, checkpoint in pairs)


def has_unhandled_events(log: Log, group: str, topic: Topic) -> bool:
    """Returns whether a batch is among the records that the group has not handled."""
    starts = [checkpoint.progress for checkpoint in log.checkpoints(group, topic)]
    unhandled = read_to_end(log, topic, starts)
    return any(isinstance(message, Batch | PackedBatch) for _, message in unhandled)


def uncommitted_batches(log: Log, group: str, job: str = "") -> Iterator[tuple[int, Batch]]:
    """Yields the batches of `timeline` past the group's commit, each after its append time (ms).

    Given a job, it does not decode those whose keys say that they are another's.
    """
    prefix = timeline_keys.job_prefix(job) if job else b""
    records = _uncommitted_records(log, group)
    return _batches(record for record in records if record.key.startswith(prefix) or not record.key)


def uncommitted_heartbeats(log: Log, group: str) -> Iterator[tuple[int, Batch]]:
    """As `uncommitted_batches`, but leaves out those whose heartbeats all have later ones."""
    latest: dict[tuple[int, bytes], Record] = {}
    for record in _uncommitted_records(log, group):
        if timeline_keys.names_heartbeats(record.key):
            latest[record.partition, record.key] = record
        else:
            yield from _batches([record])
    yield from _batches(latest.values())


def read_to_end(log: Log, topic: Topic, starts: list[int]) -> Iterator[tuple[Record, Message]]:
    """Yields each record and its message, from these offsets to the present end.

    Records that cannot be read are skipped. Raises RetryLater if the log stops answering.
    """
    return _decoded(topic, _records_to_end(log, topic, starts))


def _uncommitted_records(log: Log, group: str) -> Iterator[Record]:
    starts = [checkpoint.offset for checkpoint in log.checkpoints(group, Topic.TIMELINE)]
    return _records_to_end(log, Topic.TIMELINE, starts)


def _batches(records: Iterable[Record]) -> Iterator[tuple[int, Batch]]:
    for record, message in _decoded(Topic.TIMELINE, records):
        if isinstance(message, Batch):
            yield record.time_ms, message


def _decoded(topic: Topic, records: Iterable[Record]) -> Iterator[tuple[Record, Message]]:
    for record in records:
        with suppress(BadRecord):
            yield record, record.decode(topic)


def _records_to_end(log: Log, topic: Topic, starts: list[int]) -> Iterator[Record]:
    unreached_ends = {
        partition: bound.stop
        for partition, bound in enumerate(log.bounds(topic))
        if bound and bound.stop > starts[partition]
    }
    if not unreached_ends:
        return
    with closing(log.read(topic, starts)) as consumer:
        deadline = time.monotonic() + _STALLED_SECONDS
        while unreached_ends:
            if time.monotonic() >= deadline:
                raise RetryLater("the log stopped answering")
            for record in consumer.poll(_POLL_SECONDS).records:
                if record.partition not in unreached_ends:
                    continue
                if record.offset + 1 >= unreached_ends[record.partition]:
                    del unreached_ends[record.partition]
                yield record
                deadline = time.monotonic() + _STALLED_SECONDS
