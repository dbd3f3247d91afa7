"""What a view needs from the log: the records that are not in the store yet."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress

from ticktrace_schemas import codec
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord, RetryLater
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import Log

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


def uncommitted(log: Log, group: str) -> Iterator[Batch]:
    """The batches of `timeline` from the group's commit to the present end."""
    starts = [checkpoint.offset for checkpoint in log.checkpoints(group, Topic.TIMELINE)]
    bounds = enumerate(log.bounds(Topic.TIMELINE))
    ends = {n: bound.stop for n, bound in bounds if bound and bound.stop > starts[n]}
    if not ends:
        return
    with closing(log.read(Topic.TIMELINE, starts)) as reader:
        deadline = time.monotonic() + _STALLED_SECONDS
        while ends:
            if time.monotonic() >= deadline:
                raise RetryLater("the log stopped answering")
            for record in reader.poll(0.2).records:
                if record.partition not in ends:
                    continue
                if record.offset + 1 >= ends[record.partition]:
                    del ends[record.partition]
                with suppress(BadRecord):  # The trace sink sets it aside.
                    message = codec.decode(Topic.TIMELINE, record.value)
                    if isinstance(message, Batch):
                        yield message
                deadline = time.monotonic() + _STALLED_SECONDS
