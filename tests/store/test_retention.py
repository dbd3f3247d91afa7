import json
import time
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from tests.query.test_summaries import job_of
from tests.support import stores
from tests.support.stores import DAY, age, events, globbed, read_all, read_job, spans_of, tidy
from tests.support.summaries import in_pieces, store
from tests.support.timelines import Timeline
from ticktrace_cli.store.upkeep import UpkeepWorker
from ticktrace_schemas import metrics
from ticktrace_schemas.rows import StreamState
from ticktrace_store import heartbeats
from ticktrace_store.chain import FileChain
from ticktrace_store.files import StoreFiles
from ticktrace_store.inventory import Inventory
from ticktrace_store.layout import JobFolder
from ticktrace_store.reader import JobReader, Query
from ticktrace_store.retention import Retention

JOB = "a job.1"


def commit(files, first, last):
    return stores.commit(files, first, last, JOB)


def expire(folder):
    return tidy(StoreFiles(str(folder)), JOB, Retention(DAY, DAY))[metrics.FILES_EXPIRED]


def test_only_old_files_go_and_what_they_held_is_neither_missing_nor_stored_again(tmp_path):
    files = StoreFiles(str(tmp_path))
    for first in (0, 2, 4):
        commit(files, first, first + 2)
    for name in ("0000-00000001.json.gz", "0000-00000003.json.gz", "notes.txt"):
        files.create(f"traces/a%20job%2E1/{name}", b"")
    for pattern in ("*-00000001.*", "*-00000002.*", "*.txt"):
        age(tmp_path, pattern)
    assert (expire(tmp_path), globbed(tmp_path)) == (3, [4, 5])
    assert files.list_names("traces/a%20job%2E1") == ["0000-00000003.json.gz", "notes.txt"]
    assert (commit(files, 0, 7), globbed(tmp_path)) == (1, [4, 5, 6])
    reader = JobReader(files, JOB, [])
    assert [reader.count_missing(stream) for stream in reader.streams.values()] == [0]


def test_a_job_that_has_wholly_expired_leaves_only_its_ranges(tmp_path, monkeypatch):
    files = StoreFiles(str(tmp_path))
    with monkeypatch.context() as past:
        past.setattr(time, "time_ns", lambda: 1)
        commit(files, 0, 5)
    for removed in (1, 0):
        age(tmp_path)
        assert (expire(tmp_path), globbed(tmp_path)) == (removed, [])
        assert JobReader(files, JOB, []).streams == {}
    assert commit(files, 0, 5) == 0


def test_one_mark_stays_however_often_files_expire_and_a_damaged_one_expires_too(tmp_path):
    files = StoreFiles(str(tmp_path))
    commit(files, 0, 2)
    for number in range(1, 5):
        path = tmp_path / FileChain(files, JOB, 0).path_of_commit(number)
        commit(files, 2 * number, 2 * number + 2)
        if number == 3:
            path.write_bytes(b"damaged")
        age(tmp_path, path.name)
        assert (expire(tmp_path), globbed(tmp_path)) == (1, [2 * number, 2 * number + 1])
        assert spans_of(files, JOB) == [(0, number), (number + 1, number + 1)]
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


def test_a_merged_file_expires_by_the_age_of_its_last_commit_and_not_by_its_own(tmp_path):
    files = StoreFiles(str(tmp_path))
    for first in range(9):
        commit(files, first, first + 1)
    age(tmp_path, "*-0000000[1-4].parquet", days=3)
    age(tmp_path, "*-0000000[5-8].parquet", days=0.5)
    tidy(files, JOB, merges_all=True)
    assert spans_of(files, JOB) == [(1, 4), (5, 8), (9, 9)]  # None spans more than a day.
    reader = JobReader(files, JOB, [])
    assert (expire(tmp_path), globbed(tmp_path)) == (1, [4, 5, 6, 7, 8])
    assert read_all(reader) == read_job(files, JOB) == ([4, 5, 6, 7, 8], 0)


def test_merging_keeps_no_row_much_longer_than_the_retention(tmp_path):
    files = StoreFiles(str(tmp_path))
    for first in range(9):
        commit(files, first, first + 1)
    age(tmp_path, "*-0000000[1-4].parquet", days=0.5)
    tidy(files, JOB, Retention(DAY, DAY), merges_all=True)
    assert spans_of(files, JOB) == [(1, 4), (5, 8), (9, 9)]


def test_summaries_and_incidents_may_be_kept_longer_than_the_events(local):
    script = "for n in ticktrace.steps(range(5)): pass\nraise ValueError('no')"
    local.command("run", "--job=j", "--", *local.script(script), code=1)
    local.command("sink", "traces", "--drain", "--retention=1ms", "--summary-retention=1d")
    report = json.loads(local.command("report", "--job=j", "--json").stdout)
    assert (local.count(), report["steps"], list(local.store.glob("traces/*/*"))) == (0, 5, [])
    assert [finding["kind"] for finding in report["findings"]] == ["dead"]
    assert [(row["worst"]["kind"], row["missing"]) for row in local.jobs()] == [("dead", 0)]

    local.command("compact", "--retention=1ms")
    local.command("compact", "--retention=1ms")
    rows = {path: pq.read_metadata(path).num_rows for path in local.store.glob("*/j/*.parquet")}
    assert (set(rows.values()), local.jobs()) == ({0}, [])


@pytest.mark.parametrize("state", [StreamState.FINISHED, StreamState.RUNNING])
def test_events_are_summed_up_before_they_expire_and_then_a_damaged_summary_costs_itself(
    local, state
):
    batches = list(in_pieces(Timeline().train(100), 200, state=state))
    store(local, batches, summarized=lambda number: number < 8)
    files = local.settings.open_store()
    heartbeats.update(files, "job", 0, just_heard(files), Inventory(files, "job").seen())
    UpkeepWorker(local.settings, "1ms", "1d").visit([JobFolder("job")], False, lambda: None)
    assert (local.count(), len(job_of(local).steps())) == (0, 400)
    assert "have expired" in local.command("export", "--job=job", "-o", "trace.json").stderr

    path = sorted(local.store.glob("steps/job/*"))[1]
    row_count = pq.read_metadata(path).num_rows
    path.write_bytes(b"damaged")
    job = job_of(local)
    assert len(job.steps()) == 400 - row_count
    assert [warning for warning in job.warnings if "Restore it" in warning and path.name in warning]
    assert [spot for spot in job.blind_spots() if path.name in spot.summary]


def just_heard(files):
    statuses = heartbeats.load(files, "job").values()
    return [replace(each, seen_ns=each.seen_ns + 1, logged_ns=time.time_ns()) for each in statuses]


def test_a_heartbeat_stays_while_a_merged_file_has_events_of_its_stream(tmp_path, monkeypatch):
    files = StoreFiles(str(tmp_path))
    with monkeypatch.context() as past:
        past.setattr(time, "time_ns", lambda: 1)
        commit(files, 0, 5)
    assert (expire(tmp_path), len(heartbeats.load(files, JOB))) == (0, 1)
    age(tmp_path)
    assert (expire(tmp_path), heartbeats.load(files, JOB)) == (1, {})


@pytest.mark.parametrize("flags", [["--retention=2d"], []])
def test_summaries_cannot_be_kept_shorter_than_the_events(local, flags):
    errors = local.command("sink", "traces", "--summary-retention=1d", *flags, code=2).stderr
    assert "--summary-retention is '1d', expected at least --retention" in errors


def test_the_sink_takes_its_retention_from_a_setting(local):
    local.command("run", "--", *local.script("ticktrace.mark('m')"))
    local.command("sink", "traces", "--drain", "--retention", "1d")
    assert (local.count(), len(local.jobs())) == (1, 1)
    local.command("sink", "traces", "--drain", TICKTRACE_RETENTION="1ms")
    assert (local.count(), local.jobs(), list(local.store.glob("traces/*/*"))) == (0, [], [])
    errors = local.command("serve", "--retention", "30", code=2).stderr
    assert "--retention is '30', expected an age" in errors
