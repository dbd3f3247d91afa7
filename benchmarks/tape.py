"""Records with the times at which they reached the log, to be played into it again."""

import time
from bisect import bisect_right
from contextlib import closing
from operator import attrgetter
from typing import NamedTuple

import zstandard

from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import LogEntry

_APPEND_SECONDS = 0.025  # One append has the records of at most so long.


class TapedRecord(NamedTuple):
    """One record of a tape, which is a list of them. It is compressed, to fit in memory."""

    seconds: float  # from the job's start
    topic: Topic
    partition: int
    compressed: bytes


def taped(seconds, topic, partition, value):
    """Returns a record for a tape."""
    # This copy lets go of the room that the compressor has reserved, which is all of the value's.
    compressed = bytes(memoryview(zstandard.compress(value, 1)))
    return TapedRecord(seconds, topic, partition, compressed)


def play(settings, tape, origin):
    """Appends each record when its time has come. `origin` is the job's start, in Unix seconds."""
    by_time = attrgetter("seconds")
    tape = sorted(tape, key=by_time)
    with closing(settings.open_log()) as log:
        start = 0
        while start < len(tape):
            stop = bisect_right(tape, tape[start].seconds + _APPEND_SECONDS, key=by_time)
            entries = [
                LogEntry(record.topic, record.partition, zstandard.decompress(record.compressed))
                for record in tape[start:stop]
            ]
            time.sleep(max(origin + tape[stop - 1].seconds - time.time(), 0))
            log.append(entries)
            start = stop


def record(settings, topic, origin, max_seconds):
    """Returns all of a topic as a tape. What came after `max_seconds` gets that time."""
    tape = []
    with closing(settings.open_log()) as log:
        bounds = log.bounds(topic)
        with closing(log.read(topic, [offsets.start for offsets in bounds])) as consumer:
            while len(tape) < sum(map(len, bounds)):
                for each in consumer.poll(1).records:
                    seconds = min(each.time_ms / 1000 - origin, max_seconds)
                    tape.append(taped(seconds, topic, each.partition, each.value))
    return tape
