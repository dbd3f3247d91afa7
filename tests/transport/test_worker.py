import threading
import weakref
from contextlib import closing

import pytest

from tests.support.batches import event, plain, raw
from ticktrace_cli.workers import wiring
from ticktrace_processors.convert import Convert
from ticktrace_schemas import codec, metrics
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.messages import Flush
from ticktrace_schemas.topics import Topic
from ticktrace_transport import embedded, stats
from ticktrace_transport.embedded import EmbeddedLog
from ticktrace_transport.log import Checkpoint, LogEntry
from ticktrace_transport.stats import WorkerStopped
from ticktrace_transport.worker import Worker


def publish(log, *messages):
    values = [m if isinstance(m, bytes) else codec.encode(Topic.RAW, m)[0] for m in messages]
    log.append([LogEntry(Topic.RAW, 0, value) for value in values])


def contents(log, topic):
    found, (bounds,) = [], log.bounds(topic)
    with closing(log.read(topic, [0])) as reader:
        while len(found) < len(bounds):
            found += [codec.decode(topic, record.value) for record in reader.poll(0.1).records]
    return found


def test_bad_records_become_dead_letters_and_the_partition_goes_on(either):
    inconsistent = raw(event("bad"))
    inconsistent.events["name"][0] = 99
    with closing(either.settings.open_log()) as log:
        log.create_topics(1, None)
        publish(log, raw(event("a")), b"foreign", inconsistent, raw(event("b"), first=1))
        wiring.convert(either.settings).run(threading.Event(), drain=True)
        assert [e["name"] for b in contents(log, Topic.TIMELINE) for e in plain(b)] == ["a", "b"]
        letters = contents(log, Topic.DEAD_LETTERS)
        assert log.checkpoints("convert", Topic.RAW) == [Checkpoint(4, 4)]
    assert [(d.topic, d.offset, d.stage, d.reason) for d in letters] == [
        ("raw", 1, "convert", "not in Avro's single-object encoding"),
        ("raw", 2, "convert", "a row of events points past the end of strings"),
    ]
    assert letters[0].value == b"foreign"


class Watched(EmbeddedLog):
    def __init__(self, folder, failures):
        super().__init__(folder, "t")
        self.failures, self.calls = failures, []

    def append(self, entries):
        if self.failures:
            self.failures -= 1
            raise RetryLater("away")
        self.calls.append({entry.topic for entry in entries})
        super().append(entries)

    def commit(self, group, topic, checkpoints):
        if checkpoints[0].offset:
            self.calls.append("commit")
        super().commit(group, topic, checkpoints)


@pytest.fixture
def log(tmp_path):
    with closing(EmbeddedLog(tmp_path, "t")) as log:
        publish(log, raw(event()), Flush("f", "job", 0, 1))
        yield log


def test_outputs_come_first_then_the_flush_then_the_commit(log, tmp_path):
    watched = Watched(tmp_path, failures=2)
    worker = Worker(watched, "convert", lambda: Convert(1, 1, 1))
    worker.run(threading.Event(), drain=True)
    assert watched.calls == [{Topic.TIMELINE}, {Topic.HALVES}, "commit"]
    assert worker.stats.counts[metrics.RETRIES] == 2


def test_nothing_is_committed_while_the_outputs_cannot_be_written(log, tmp_path):
    worker = Worker(Watched(tmp_path, failures=100), "convert", lambda: Convert(1, 1, 1))
    worker.stats.max_retry_seconds = 0
    with pytest.raises(WorkerStopped, match="away"):
        worker.run(threading.Event(), drain=True)
    assert log.checkpoints("convert", Topic.RAW) == [Checkpoint(0, 0)]


def test_records_that_expired_unread_are_counted(log):
    log.query("DELETE FROM records WHERE offset = 0")
    worker = Worker(log, "convert", lambda: Convert(1, 1, 1))
    worker.run(threading.Event(), drain=True)
    assert worker.stats.counts[metrics.EXPIRED] == 1


def test_a_worker_whose_polls_keep_failing_runs_out_of_patience(log, monkeypatch):
    def away(consumer, timeout):
        raise RetryLater("away")

    monkeypatch.setattr(embedded._EmbeddedConsumer, "poll", away)
    worker = Worker(log, "convert", lambda: Convert(1, 1, 1))
    worker.stats.max_retry_seconds = 0.5
    with pytest.raises(WorkerStopped, match="away"):
        worker.run(threading.Event(), drain=True)


def test_what_failed_calls_held_is_freed_during_an_outage(monkeypatch):
    class Records:
        def __init__(self):
            self.cycle = self
            held.add(self)

    def failing():
        most.append(len(held))
        if len(most) < 5:
            raise RetryLater("away") from OSError(Records())

    monkeypatch.setattr(stats, "_GC_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(stats, "_MAX_BACKOFF_SECONDS", 0)
    held, most = weakref.WeakSet(), []
    stats.WorkerStats("convert").retry(failing, threading.Event())
    assert max(most) == 1
