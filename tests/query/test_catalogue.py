import shutil

import pytest

from tests.support.batches import converted, event
from tests.support.stores import commit
from ticktrace_query import Traces, _job_list, warnings_of
from ticktrace_query._job_rows import read_rows, update_catalogue
from ticktrace_schemas import codec
from ticktrace_schemas.rows import StreamState
from ticktrace_schemas.stage import Output
from ticktrace_schemas.topics import Topic
from ticktrace_store import catalogue
from ticktrace_store.agenda import Agenda
from ticktrace_store.files import StoreFiles
from ticktrace_store.layout import JobFolder
from ticktrace_transport import worker

JOBS = [JobFolder(f"job-{number:02d}") for number in range(12)]


@pytest.fixture
def files(local):
    """A store whose jobs have one event each, and are all in the catalogue."""
    files = local.settings.open_store()
    for job in JOBS:
        commit(files, 0, 1, str(job))
    update_catalogue(files, JOBS)
    return files


def listed(local):
    table = Traces(local.settings).jobs()
    assert warnings_of(table) == []
    return dict(zip(table["job"].to_pylist(), table["events"].to_pylist(), strict=True))


@pytest.fixture
def touched(monkeypatch):
    """The jobs whose own files or folders are used from now on."""
    jobs = set()
    for name in ("open", "list_names", "list_files", "exists"):

        def noting(self, path, operation=getattr(StoreFiles, name)):  # noqa: B008
            jobs.update(set(path.split("/")) & set(JOBS))
            return operation(self, path)

        monkeypatch.setattr(StoreFiles, name, noting)
    return jobs


def test_a_list_opens_the_newest_jobs_alone_and_one_job_opens_no_other(local, files, touched):
    assert Traces(local.settings).job(JOBS[3]).report().events == 1
    assert (Traces(local.settings).attempts_of_run("none"), touched) == ([], {JOBS[3]})
    touched.clear()
    assert (listed(local), touched) == (dict.fromkeys(JOBS, 1), set(JOBS[-5:]))


def test_a_change_is_listed_before_and_after_the_catalogue_has_taken_it_in(local, files):
    commit(files, 1, 5, "job-00")
    catalogue.mark_changed(files, JOBS[0])
    revisions = catalogue.load(files).revisions()
    assert listed(local)[JOBS[0]] == 5
    update_catalogue(files, JOBS[:1])
    after = catalogue.load(files)
    assert (listed(local)[JOBS[0]], after.marks, after.revisions()) == (5, {}, revisions)
    assert len(list(local.store.glob("catalogue/*.parquet"))) == 1


def test_jobs_that_are_copied_in_or_removed_by_hand_are_listed_as_they_are(local, files):
    commit(files, 0, 3, "copied")
    for parent in ("events", "streams"):
        shutil.rmtree(local.store / parent / JOBS[0])
    assert listed(local) == dict.fromkeys(JOBS[1:], 1) | {"copied": 3}


@pytest.mark.parametrize("content", [b"", b"PAR1 damaged PAR1", None])
def test_a_damaged_catalogue_is_done_without_and_written_anew(local, files, content, monkeypatch):
    (path,) = local.store.glob("catalogue/*.parquet")
    path.unlink() if content is None else path.write_bytes(content)
    assert listed(local) == dict.fromkeys(JOBS, 1)
    monkeypatch.setattr(_job_list, "_MANY_UNCATALOGUED", 10)
    (warning,) = warnings_of(Traces(local.settings).jobs())
    assert "12 jobs are not in the catalogue, so this is slow; `ticktrace compact`" in warning
    local.command("run", "--job=new", "--", *local.script("ticktrace.mark('m')"))
    assert catalogue.load(files).described_jobs() == {*JOBS, "new"}


def test_a_pass_notices_the_damage_of_an_older_job_whose_warning_goes_with_it(local, files):
    (path,) = local.store.glob(f"events/{JOBS[0]}/*")
    content = path.read_bytes()
    path.write_bytes(content[:100])
    local.command("compact")
    assert str(path) in local.command("jobs").stderr
    path.write_bytes(content)
    assert listed(local) == dict.fromkeys(JOBS, 1)


def test_a_stalled_update_does_not_undo_a_later_one(local, files):
    later_events = [4, 6]

    def describe(job):
        rows, _ = read_rows(files, job, {})
        while later_events:
            commit(files, 0, later_events.pop(0), str(job))
            catalogue.mark_changed(files, job)
            update_catalogue(files, [job])
        return rows

    commit(files, 0, 2, "job-00")
    catalogue.mark_changed(files, JOBS[0])
    catalogue.update(files, JOBS[:1], describe)
    (row,) = (row for row in catalogue.load(files).rows.to_pylist() if row["job"] == JOBS[0])
    assert row["events"] == 6


def test_a_worker_is_told_of_each_change_once_whoever_takes_it_in(files):
    agenda = Agenda(files, period_seconds=3600)
    assert (sorted(agenda.due(True)), list(agenda.due(True))) == (JOBS, [])
    for job in JOBS[:2]:
        catalogue.mark_changed(files, job)
    update_catalogue(files, JOBS[:1])
    assert sorted(agenda.due(True)) == JOBS[:2]
    update_catalogue(files, JOBS)
    assert list(agenda.due(True)) == []
    agenda.bring_forward(JOBS[5], 0)
    assert list(agenda.due(True)) == [JOBS[5]]


def test_a_read_decodes_its_own_jobs_tail_and_a_list_the_last_heartbeats(either, monkeypatch):
    running = {"state": StreamState.RUNNING}
    batches = [
        converted(event(), first=n, job=job, stream=stream, seen_ns=n, **running)
        for n in range(10)
        for stream, job in enumerate(["a", "ab"], 1)
    ]
    log = either.settings.open_log()
    log.create_topics(1, None)
    log.append([e for each in batches for e in worker._entries(Output(Topic.TIMELINE, 0, each))])
    log.close()
    decoded = []
    decode = codec.decode
    monkeypatch.setattr(codec, "decode", lambda *given: decoded.append(1) or decode(*given))
    assert (len(Traces(either.settings).job("a").events()), len(decoded)) == (10, 10)
    decoded.clear()
    jobs = Traces(either.settings).jobs()
    assert (jobs["events"].to_pylist(), len(decoded)) == ([10, 10], 2)
