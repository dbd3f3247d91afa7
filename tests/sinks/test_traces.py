import shutil
import threading

import pytest

from tests.support.batches import converted, delivered, event
from tests.support.deployment import eventually
from tests.support.stores import age, events, tidy
from tests.support.traces import load_trace
from ticktrace_schemas import metrics
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.messages import Flush, Flushed
from ticktrace_schemas.topics import Topic
from ticktrace_sinks.traces import Rolling, TraceSink
from ticktrace_store import heartbeats
from ticktrace_store.files import StoreFiles
from ticktrace_store.traces import WRITERS


def make_sink(folder, suffix=".json.gz", seconds=300, **limits):
    return TraceSink(StoreFiles(str(folder)), Rolling(suffix, seconds, **limits))


def feed(sink, *messages, first=0):
    sink.process([delivered(Topic.TIMELINE, m, offset) for offset, m in enumerate(messages, first)])
    return [output.message for output in sink.poll()]


def written(folder):
    """The trace files, once none is on order."""
    eventually(lambda: not files(folder, "trace-orders"))
    return files(folder, "traces")


def files(folder, below):
    return sorted(p.relative_to(folder / below).as_posix() for p in (folder / below).rglob("*.*"))


def test_a_flush_commits_its_job_when_every_part_is_in_and_other_jobs_hold_the_offset(tmp_path):
    sink = make_sink(tmp_path)
    assert (
        feed(sink, converted(event()), converted(event(), job="other"), Flush("f", "job", 0, 2))
        == []
    )
    assert (files(tmp_path, "events"), sink.oldest_held_offset(0)) == ([], 0)
    assert feed(sink, Flush("f", "job", 1, 2), first=3) == [Flushed("f", "job", 0)]
    assert (files(tmp_path, "events"), sink.oldest_held_offset(0)) == (
        ["job/0000-00000001.parquet"],
        1,
    )
    assert written(tmp_path) == ["job/0000-00000001.json.gz"]
    assert load_trace(tmp_path / "traces/job/0000-00000001.json.gz").names() == ["work"]


@pytest.mark.parametrize("limit", [{"seconds": 0}, {"max_bytes": 10}, {"max_total_bytes": 10}])
def test_files_roll_by_age_and_by_size(tmp_path, limit):
    sink = make_sink(tmp_path, None, **limit)
    for first in range(2):
        feed(sink, converted(event(), first=first), first=first)
    assert (
        len(files(tmp_path, "events")),
        files(tmp_path, "traces"),
        sink.oldest_held_offset(0),
    ) == (
        2,
        [],
        None,
    )


def test_a_successor_stores_nothing_twice_and_writes_the_trace_file_that_is_missing(tmp_path):
    feed(make_sink(tmp_path, None, 0), converted(event()))
    feed(make_sink(tmp_path, ".pftrace.gz", 0), converted(event()))
    assert files(tmp_path, "events") == ["job/0000-00000001.parquet"]
    assert written(tmp_path) == ["job/0000-00000001.pftrace.gz"]


def test_a_trace_file_that_hangs_holds_up_no_commit_and_is_right_after_a_merge(
    tmp_path, monkeypatch
):
    may_write = threading.Event()
    write = WRITERS[".json.gz"]
    monkeypatch.setitem(WRITERS, ".json.gz", lambda *given: may_write.wait(60) and write(*given))
    sink = make_sink(tmp_path, seconds=0)
    for n in range(5):
        assert feed(sink, events(n, n + 1), Flush(str(n), "job", 0, 1)) == [
            Flushed(str(n), "job", 0)
        ]
    waiting = {each.metric: each.value for each in sink.samples()}[metrics.TRACE_FILES_WAITING]
    assert (len(files(tmp_path, "events")), files(tmp_path, "traces"), waiting) == (5, [], 5)
    tidy(StoreFiles(str(tmp_path)), merges_all=True)
    may_write.set()
    traces = [load_trace(tmp_path / "traces" / name) for name in written(tmp_path)]
    assert [trace.names() for trace in traces] == [["work"]] * 5


def test_a_sink_that_ends_leaves_its_backlog_of_trace_files_to_a_successor(tmp_path, monkeypatch):
    may_write = threading.Event()
    write = WRITERS[".json.gz"]
    monkeypatch.setitem(WRITERS, ".json.gz", lambda *given: may_write.wait(60) and write(*given))
    sink = make_sink(tmp_path, seconds=0, trace_wait_seconds=0)
    for n in range(3):
        feed(sink, events(n, n + 1))
    sink.close()
    may_write.set()
    eventually(lambda: len(files(tmp_path, "trace-orders")) == 2)
    successor = make_sink(tmp_path)
    successor.drain()
    successor.close()
    assert (len(files(tmp_path, "traces")), files(tmp_path, "trace-orders")) == (3, [])


def test_a_trace_file_that_fails_holds_up_no_commit_and_a_later_sink_writes_it(tmp_path, caplog):
    (tmp_path / "traces").write_text("in the way")
    sink = make_sink(tmp_path, seconds=0)
    feed(sink, converted(event()))
    sink.close()
    assert (len(files(tmp_path, "events")), sink.oldest_held_offset(0)) == (1, None)
    assert "0000-00000001.json.gz is not written, and will be tried again" in caplog.text
    (tmp_path / "traces").unlink()
    age(tmp_path / "trace-orders")
    feed(make_sink(tmp_path))
    assert written(tmp_path) == ["job/0000-00000001.json.gz"]


def test_a_flush_is_answered_only_once_the_store_takes_the_file(tmp_path):
    sink = make_sink(store := tmp_path / "store")
    shutil.rmtree(store)
    store.write_text("in the way")
    with pytest.raises(RetryLater, match="store"):
        feed(sink, converted(event()), Flush("f", "job", 0, 1))
    assert sink.oldest_held_offset(0) == 0
    store.unlink()
    assert (feed(sink), len(files(store, "events"))) == ([Flushed("f", "job", 0)], 1)


def test_the_last_heartbeat_is_kept_with_its_open_spans_and_a_late_one_does_not_undo_it(tmp_path):
    sink = make_sink(tmp_path, seconds=0)
    feed(sink, converted(event("stuck", kind="open"), events=0, seen_ns=9))
    feed(sink, converted(events=0, seen_ns=5))
    (status,) = heartbeats.load(StoreFiles(str(tmp_path)), "job").values()
    assert (status.seen_ns, [span.name for span in status.open_spans]) == (9, ["stuck"])
    assert files(tmp_path, "events") == []


def test_a_stalled_sink_does_not_undo_the_heartbeats_of_its_successor(tmp_path, monkeypatch):
    feed(make_sink(tmp_path, seconds=0), converted(seen_ns=1))
    create = StoreFiles.create

    def stalled(*arguments):
        monkeypatch.undo()
        feed(make_sink(tmp_path, seconds=0), converted(seen_ns=3), converted(stream=2, seen_ns=4))
        return create(*arguments)

    monkeypatch.setattr(StoreFiles, "create", stalled)
    feed(make_sink(tmp_path, seconds=0), converted(seen_ns=2))
    for _ in range(2):
        assert sorted(
            s.seen_ns for s in heartbeats.load(StoreFiles(str(tmp_path)), "job").values()
        ) == [
            3,
            4,
        ]
        feed(make_sink(tmp_path, seconds=0), converted())
    assert len(files(tmp_path, "streams")) == 1
