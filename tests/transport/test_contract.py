"""What the pipeline needs from a log, asked of both back ends."""

import threading
import time
from contextlib import ExitStack, closing

import pytest

from tests.support.deployment import eventually
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import Checkpoint, LogEntry

RAW = Topic.RAW


@pytest.fixture(params=["local", "on_kafka"])
def either(request):
    """These tests start no worker, so they are quick on Kafka too."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def log(either):
    with closing(either.settings.open_log()) as log:
        assert log.create_topics(2, None) == list(Topic)
        yield log


def take(consumer, count, pause=0.0):
    assigned, records = {}, []

    def enough():
        polled = consumer.poll(0.1)
        assigned.update(polled.assigned)
        records.extend(polled.records)
        time.sleep(pause)
        return len(records) >= count and len(assigned) == 2

    eventually(enough)
    return assigned, sorted(records)


def test_creating_topics_again_changes_nothing(log):
    assert log.create_topics(5, None) == []
    assert [log.partitions(topic) for topic in Topic] == [2, 2, 2, 2, 1, 1]
    assert log.bounds(RAW) == [range(0), range(0)]


def test_records_keep_their_order_and_bytes_and_get_the_logs_time(log):
    values = [b"", b"\x00\xff", bytes(range(256)) * 3800]
    before = time.time_ns() // 10**6
    log.append([LogEntry(RAW, 1, value) for value in values] + [LogEntry(RAW, 0, b"other")])
    after = time.time_ns() // 10**6
    assert [len(bound) for bound in log.bounds(RAW)] == [1, 3]
    with closing(log.read(RAW, [0, 0])) as reader:
        _, records = take(reader, 4)
        assert [reader.end(0), reader.end(1)] == [1, 3]
    assert [(r.partition, r.offset, r.value) for r in records] == [
        (0, 0, b"other"),
        *((1, offset, value) for offset, value in enumerate(values)),
    ]
    assert all(before <= record.time_ms <= after for record in records)


def test_a_reader_starts_where_it_is_told(log):
    log.append([LogEntry(RAW, n % 2, bytes([n])) for n in range(6)])
    with closing(log.read(RAW, [2, 3])) as reader:
        assert [record.value for record in take(reader, 1)[1]] == [b"\x04"]


def test_a_successor_starts_at_the_commit_and_groups_are_independent(log):
    log.append([LogEntry(RAW, 0, bytes([n])) for n in range(4)])
    with closing(log.join("group", RAW)) as first:
        assert take(first, 4)[0] == {0: Checkpoint(0, 0), 1: Checkpoint(0, 0)}
        first.commit({0: Checkpoint(1, 3)})
    assert log.checkpoints("group", RAW) == [Checkpoint(1, 3), Checkpoint(0, 0)]
    assert log.checkpoints("other", RAW) == [Checkpoint(0, 0)] * 2
    with closing(log.join("group", RAW)) as second:
        assigned, records = take(second, 3)
    assert (assigned[0], [record.offset for record in records]) == (Checkpoint(1, 3), [1, 2, 3])


def test_a_member_that_works_between_polls_still_joins(log):
    log.append([LogEntry(RAW, 0, b"x")])
    with closing(log.join("group", RAW)) as consumer:
        assert len(take(consumer, 1, pause=0.7)[1]) == 1


def test_each_partition_has_one_owner_and_passes_on_when_that_leaves(either, log):
    owned, stops = [set(), set()], [threading.Event(), threading.Event()]

    def member(number):
        with closing(either.settings.open_log()) as own, closing(own.join("g", RAW)) as consumer:
            while not stops[number].is_set():
                polled = consumer.poll(0.05)
                owned[number] = owned[number] - set(polled.revoked) | set(polled.assigned)

    with ExitStack() as stack:
        for number in range(2):
            (thread := threading.Thread(target=member, args=(number,))).start()
            stack.callback(thread.join)
            stack.callback(stops[number].set)
            eventually(lambda: owned[0])
        shares = [1, 1] if either.settings.brokers else [2, 0]
        eventually(lambda: [*map(len, owned)] == shares and owned[0] | owned[1] == {0, 1})
        stops[0].set()
        assert eventually(lambda: owned[1] == {0, 1})
