"""Reads of the log that end: what a view or an operator needs, outside any group."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress

from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord, RetryLater
from ticktrace_schemas.messages import Message
from ticktrace_schemas.packing import PackedBatch
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import Log, Record

_STALLED_SECONDS = 10


def lag_after(log: Log, group: str, topic: Topic, seconds: float) -> int:
    """How many of the topic's present records the group has still not handled after this long."""
    bounds, deadline = log.bounds(topic), time.monotonic() + seconds
    while True:
        places = zip(bounds, log.checkpoints(group, topic), strict=True)
        lag = sum(len(range(max(done.progress, b.start), b.stop)) for b, done in places)
        if not lag or time.monotonic() >= deadline:
            return lag
        time.sleep(0.1)


def has_events(log: Log, group: str, topic: Topic) -> bool:
    """Whether a batch is among the records that the group has not handled."""
    starts = [checkpoint.progress for checkpoint in log.checkpoints(group, topic)]
    return any(isinstance(m, Batch | PackedBatch) for _, m in messages(log, topic, starts))


def uncommitted(log: Log, group: str) -> Iterator[tuple[int, Batch]]:
    """The batches of `timeline` from the group's commit to the present end, each with its time."""
    starts = [checkpoint.offset for checkpoint in log.checkpoints(group, Topic.TIMELINE)]
    found = messages(log, Topic.TIMELINE, starts)
    return ((record.time_ms, m) for record, m in found if isinstance(m, Batch))


def messages(log: Log, topic: Topic, starts: list[int]) -> Iterator[tuple[Record, Message]]:
    """From these offsets to the present end, without the records that cannot be read."""
    bounds = enumerate(log.bounds(topic))
    ends = {n: bound.stop for n, bound in bounds if bound and bound.stop > starts[n]}
    if not ends:
        return
    with closing(log.read(topic, starts)) as reader:
        deadline = time.monotonic() + _STALLED_SECONDS
        while ends:
            if time.monotonic() >= deadline:
                raise RetryLater("the log stopped answering")
            for record in reader.poll(0.2).records:
                if record.partition not in ends:
                    continue
                if record.offset + 1 >= ends[record.partition]:
                    del ends[record.partition]
                with suppress(BadRecord):
                    yield record, record.decode(topic)
                deadline = time.monotonic() + _STALLED_SECONDS
