import os
import time

import pyarrow.dataset
import pytest

from tests.store.test_chain import events
from ticktrace_schemas.status import reports
from ticktrace_store import heartbeats
from ticktrace_store.chain import FileChain
from ticktrace_store.files import StoreFiles
from ticktrace_store.reader import JobReader, Query
from ticktrace_store.retention import Retention

JOB, DAY = "a job.1", 86_400


def commit(files, first, last):
    batch = events(first, last, job=JOB)
    rows, _, seen, _ = FileChain(files, JOB, 0).commit([batch], last)
    heartbeats.update(files, JOB, 0, reports(batch), seen)
    return rows


def age(folder, pattern="*"):
    for path in folder.rglob(pattern):
        os.utime(path, (0, time.time() - 2 * DAY))


def expire(folder):
    (retention := Retention(StoreFiles(str(folder)), DAY)).finish_pass()
    return retention.expired_files


def stored(folder):
    return sorted(pyarrow.dataset.dataset(folder / "events").to_table()["index"].to_pylist())


def test_only_old_files_go_and_what_they_held_is_neither_missing_nor_stored_again(tmp_path):
    files = StoreFiles(str(tmp_path))
    for first in (0, 2, 4):
        commit(files, first, first + 2)
    for name in ("0000-00000001.json.gz", "0000-00000003.json.gz", "notes.txt"):
        files.create(f"traces/a%20job%2E1/{name}", b"")
    for pattern in ("*-00000001.*", "*-00000002.*", "*.txt"):
        age(tmp_path, pattern)
    assert (expire(tmp_path), stored(tmp_path)) == (3, [4, 5])
    assert files.list_names("traces/a%20job%2E1") == ["0000-00000003.json.gz", "notes.txt"]
    assert (commit(files, 0, 7), stored(tmp_path)) == (1, [4, 5, 6])
    reader = JobReader(files, JOB, [])
    assert [reader.count_missing(stream) for stream in reader.streams.values()] == [0]


def test_a_job_that_has_wholly_expired_leaves_only_its_ranges(tmp_path, monkeypatch):
    files = StoreFiles(str(tmp_path))
    with monkeypatch.context() as past:
        past.setattr(time, "time_ns", lambda: 1)
        commit(files, 0, 5)
    for removed in (1, 0):
        age(tmp_path)
        assert (expire(tmp_path), stored(tmp_path)) == (removed, [])
        assert JobReader(files, JOB, []).streams == {}
    assert commit(files, 0, 5) == 0


def test_one_empty_file_stays_however_often_files_expire_and_a_damaged_one_expires_too(tmp_path):
    files = StoreFiles(str(tmp_path))
    commit(files, 0, 2)
    for number in range(1, 5):
        path = tmp_path / FileChain(files, JOB, 0).path(number)
        commit(files, 2 * number, 2 * number + 2)
        if number == 3:
            path.write_bytes(b"damaged")
        age(tmp_path, path.name)
        assert (expire(tmp_path), stored(tmp_path)) == (1, [2 * number, 2 * number + 1])
        assert FileChain(files, JOB, 0).numbers() == [number, number + 1]
    reader = JobReader(files, JOB, [])
    assert [reader.count_missing(stream) for stream in reader.streams.values()] == [0]


def test_a_reader_goes_on_when_files_expire_under_it(tmp_path, monkeypatch):
    files = StoreFiles(str(tmp_path))
    commit(files, 0, 2)
    age(tmp_path)
    commit(files, 2, 4)
    reader = JobReader(files, JOB, [])
    expire(tmp_path)
    assert reader.read(Query(list(reader.streams.values())))["index"].to_pylist() == [2, 3]

    def expiring(path):
        if path.endswith(".parquet"):
            monkeypatch.undo()
            age(tmp_path, "*.parquet")
            expire(tmp_path)
        return StoreFiles.open(files, path)

    monkeypatch.setattr(files, "open", expiring)
    reader = JobReader(files, JOB, [(0, events(0, 5, job=JOB))])
    assert reader.read(Query(list(reader.streams.values())))["index"].to_pylist() == [4]


@pytest.mark.slow
def test_a_writer_that_stalls_past_the_retention_at_any_point_doubles_nothing(
    tmp_path, monkeypatch
):
    def stalled_at(point, folder):
        files, passed = StoreFiles(str(folder)), []
        commit(files, 0, 2)

        def stalling(call):
            def after_a_pause(*arguments, **keywords):
                passed.append(call)
                if len(passed) == point + 1:
                    commit(files, 2, 4)
                    age(folder)
                    commit(files, 4, 8)
                    expire(folder)
                return call(*arguments, **keywords)

            return after_a_pause

        with monkeypatch.context() as patch:
            for name in ("listdir", "link", "unlink", "stat"):
                patch.setattr(os, name, stalling(getattr(os, name)))
            FileChain(files, JOB, 0).commit([events(2, 9, job=JOB)], 9)
        assert files.list_names("claims/a%20job%2E1") == []
        return stored(folder) if len(passed) > point else None

    outcomes = []
    while (found := stalled_at(len(outcomes), tmp_path / str(len(outcomes)))) is not None:
        outcomes.append(found)
    # Once its file is there, that is as old as the pause, and expires with the others.
    assert {tuple(found) for found in outcomes} == {(4, 5, 6, 7, 8), ()}
    assert len(outcomes) > 10


def test_the_sink_takes_its_retention_from_a_setting(local):
    local.command("run", "--", *local.script("ticktrace.mark('m')"))
    local.command("sink", "traces", "--drain", "--retention", "1d")
    assert (local.count(), len(local.jobs())) == (1, 1)
    local.command("sink", "traces", "--drain", TICKTRACE_RETENTION="1ms")
    assert (local.count(), local.jobs(), list(local.store.glob("traces/*/*"))) == (0, [], [])
    errors = local.command("serve", "--retention", "30", code=2).stderr
    assert "--retention is '30', expected an age" in errors
