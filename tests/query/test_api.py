"""`ticktrace_query`, as a program uses it."""

import doctest
import inspect
import json
import os
import re
import sys
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

import ticktrace_query
from devtools.broker import TOOLS
from tests.conftest import require
from tests.query.test_views_agree import store
from tests.support.batches import event
from tests.support.timelines import MS, USUAL, Timeline, span
from ticktrace_query import _step_window
from ticktrace_schemas import resources
from ticktrace_schemas.rows import StreamRole
from ticktrace_schemas.status import reports
from ticktrace_store import heartbeats
from ticktrace_store.chain import FileChain
from ticktrace_store.files import StoreFiles
from ticktrace_store.table import SCHEMA

GUIDE = Path(__file__).parents[2] / "docs" / "query.md"
PARTS = ["data", "forward", "backward", "optimizer", "graph", "gc", "other", "wait", "transfer"]
PARTS += ["rollout", "checkpoint", "evaluation", "compile"]


def rank_2_is_late(step, rank):
    return {"backward": 50} if rank == 2 and step >= 10 else {}


@pytest.fixture
def traces(local, monkeypatch):
    """Opens the deployment as its commands do, by their variables."""
    monkeypatch.setattr(os, "environ", local.environment)
    monkeypatch.chdir(local.folder)
    return ticktrace_query.open()


@pytest.fixture
def job(local, traces):
    store(local, Timeline().train(40, rank_2_is_late), 100)
    return traces.job("job")


@pytest.fixture
def llama(local, traces):
    """Two attempts of the job that the examples read."""
    files = StoreFiles(str(local.store))
    timeline = Timeline().train(40, rank_2_is_late)
    for number in range(2):
        for rank in range(4):
            about = {"job": "llama", "attempt": str(number), "started_ns": number * 10**5 * MS}
            batch = timeline.batch(rank, stream=4 * number + rank + 1, **about)
            seen = FileChain(files, "llama", rank).commit([batch], 0).seen
            heartbeats.update(files, "llama", rank, reports(batch), seen)
    return traces.job("llama")


@pytest.mark.parametrize("idle_ms", [0, 1000, 8 * 3600 * 1000])
def test_a_trace_that_is_fitted_has_the_last_steps_however_long_the_job_idled_after_them(
    local, traces, idle_ms
):
    timeline = Timeline().train(100)  # A step has 24 events.
    timeline.now += idle_ms
    store(local, timeline, 100)
    job = traces.job("job")
    fitted = job.trace(fit_events=240)
    assert fitted.counts == job.trace(since=9001 * MS).counts
    assert "so this is its last" in fitted.warnings[-1]
    whole = job.trace(fit_events=2400)
    assert (whole.counts, whole.warnings) == ({"span": 2400}, [])


@pytest.mark.parametrize("has_timed_out", [False, True])
@pytest.mark.parametrize(("hang_seconds", "samples"), [(60, 60), (600, 0)])
def test_the_hosts_samples_of_a_hang_do_not_crowd_the_last_steps_out_of_a_fitted_trace(
    local, traces, has_timed_out, hang_seconds, samples
):
    timeline = Timeline().train(100)
    hung_at = timeline.now
    timeline.now += hang_seconds * 1000
    if has_timed_out:
        for events in timeline.events.values():
            events.append(span("step", hung_at, timeline.now, 100))
    store(local, timeline, 100)
    each_second = range(hung_at, timeline.now, 1000)
    counters = [event("cpu_busy_percent", ms * MS, kind="counter") for ms in each_second]
    batch = timeline.batch(0, counters, stream=9, role=StreamRole.HOST)
    files = StoreFiles(str(local.store))
    seen = FileChain(files, "job", 9).commit([batch], 0).seen
    heartbeats.update(files, "job", 9, reports(batch), seen)

    fitted = traces.job("job").trace(fit_events=240)
    assert fitted.counts.get("span") == 240
    assert fitted.counts.get("counter", 0) == samples
    assert ("samples of its hosts" in fitted.warnings[-1]) == (not samples)


def test_steps_has_each_ranks_times_to_the_nanosecond(job):
    rows = job.steps().to_pylist()
    assert [(row["step"], row["rank"]) for row in rows] == list(np.ndindex(40, 4))
    usual = {f"{part}_ns": USUAL.get(part, 0) * MS for part in (*PARTS, "overlapped")}
    step_12 = usual | {"step": 12, "start_ns": 1300 * MS, "duration_ns": 150 * MS}
    step_12["transfer_ns"] = 4 * MS
    step_12 |= dict.fromkeys(resources.COLUMNS, 0)
    assert rows[4 * 12 + 1] == step_12 | {"rank": 1, "host": "h1", "wait_ns": 50 * MS}
    assert rows[4 * 12 + 2] == step_12 | {"rank": 2, "host": "h2", "backward_ns": 110 * MS}
    assert all(sum(row[f"{part}_ns"] for part in PARTS) == row["duration_ns"] for row in rows)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (3, [3]),
        (np.int64(3), [3]),
        ([3, 0, 3], [0, 3]),
        (np.array([1, 2]), [1, 2]),
        (range(1, 3), [1, 2]),
        (range(0, 4, 2), [0, 2]),
        ("0,2-3", [0, 2, 3]),
        ([], []),
        (range(0), []),
        (99, []),
    ],
)
def test_ranks_and_steps_are_chosen_in_any_form_and_choosing_changes_no_row(job, given, expected):
    every = job.steps().to_pylist()
    for column, table in (("rank", job.steps(ranks=given)), ("step", job.steps(steps=given))):
        assert table.to_pylist() == [row for row in every if row[column] in expected]
        assert table.schema.names == list(every[0])
    assert sorted(set(job.events(ranks=given)["rank"].to_pylist())) == expected
    assert sorted(set(job.events(steps=given)["step"].to_pylist())) == expected


@pytest.mark.parametrize("given", [-1, [1.5], ["1"], "3-1", "x", 2.0, [2**70]])
def test_a_wrong_selection_names_its_argument(job, given):
    with pytest.raises(ticktrace_query.BadInput, match=r"^ranks (is|has) "):
        job.steps(ranks=given)


def test_steps_has_all_steps_also_past_a_reports_limit_and_in_every_epoch(
    local, traces, monkeypatch
):
    monkeypatch.setattr(_step_window, "MAX_ROWS", 128)
    store(local, Timeline(2).train(70).train(70).train(70), 100)
    job = traces.job("job")
    assert job.steps(ranks=0)["step"].to_pylist() == [*range(70)] * 3
    for step in (0, 5):
        starts = job.steps(ranks=1, steps=step)["start_ns"].to_pylist()
        assert starts == [(70 * epoch + step) * 100 * MS for epoch in range(3)]


def test_a_checkpoint_between_steps_is_a_part_of_the_next_however_that_is_chosen(local, traces):
    timeline = Timeline(1)
    timeline.events[0] = [
        span("step", 0, 10, 0),
        span("checkpoint", 10, 40),
        span("step", 40, 50, 1),
    ]
    store(local, timeline, 100)
    (row,) = traces.job("job").steps(steps=1).to_pylist()
    assert (row["start_ns"], row["duration_ns"], row["checkpoint_ns"]) == (
        40 * MS,
        40 * MS,
        30 * MS,
    )


def test_events_are_the_stores_rows_in_the_order_of_their_starts(local, job):
    events = job.events()
    assert events.schema.names == SCHEMA.names
    assert len(events) == local.count() == 4 * 40 * 6
    assert events["start_ns"].to_pylist() == sorted(events["start_ns"].to_pylist())
    chosen = job.events(ranks=2, steps=[12], names=["back*", "all_reduce"])
    assert chosen["duration_ns"].to_pylist() == [110 * MS, 4 * MS]
    assert (len(job.events(names="forward")), len(job.events(names=[]))) == (160, 0)
    until = datetime.fromtimestamp(0.25, UTC)
    assert job.events(0, names="step", since=150 * MS, until=until)["step"].to_pylist() == [1, 2]


def test_findings_blind_spots_and_jobs_are_those_of_the_commands(local, traces, job):
    printed = json.loads(local.command("report", "--job=job", "--json").stdout)
    assert [asdict(finding) for finding in job.findings()] == printed["findings"]
    assert [(each.kind, each.ranks, each.hosts) for each in job.findings()] == [
        ("straggler", [2], ["h2"])
    ]
    assert (job.blind_spots(), job.report().to_dict()) == ([], printed)
    counts = ["job", "attempt", "state", "ranks", "events", "dropped", "missing"]
    assert traces.jobs().select(counts).to_pylist() == [{n: local.jobs()[0][n] for n in counts}]


def test_incomplete_data_is_in_the_results_and_nothing_is_printed(local, traces, capfd):
    store(local, Timeline(2).train(60), 120)
    damaged = local.store / "events" / "job" / "0001-00000002.parquet"
    damaged.write_bytes(damaged.read_bytes()[:100])
    job = traces.job("job")
    for table in (traces.jobs(), job.steps(), job.events()):
        assert str(damaged) in " ".join(ticktrace_query.warnings_of(table))
    assert "120 events were dropped or are missing" in ticktrace_query.warnings_of(job.steps())
    assert traces.jobs()["missing"].to_pylist() == [120]
    assert {spot.kind for spot in job.blind_spots()} == {"missing_events", "missing_files"}
    assert str(damaged) in " ".join(job.trace().warnings)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_a_job_that_waits_in_the_log_is_not_found_and_the_error_says_why(local, traces):
    local.run(local.script("ticktrace.mark('m'); assert ticktrace.flush(60)"), TICKTRACE_JOB="late")
    with pytest.raises(ticktrace_query.NotFound, match="there is no job 'late'") as raised:
        traces.job("late")
    assert "convert lags" in raised.value.warnings[0]
    assert "convert lags" in local.command("report", "--job=late", code=2).stderr


def test_an_argument_of_open_wins_over_its_variable(local, job, tmp_path):
    assert ticktrace_query.open(store=tmp_path / "other").jobs().num_rows == 0
    assert ticktrace_query.open(tmp_path / "other", local.store).jobs().num_rows == 1
    assert not (tmp_path / "other").exists()
    with pytest.raises(TypeError, match="'stoer'"):
        ticktrace_query.open(stoer="x")
    with pytest.raises(ticktrace_query.BadInput, match="topic prefix is 'a b'"):
        ticktrace_query.open(topic_prefix="a b")


def test_a_job_without_steps_has_an_empty_table_and_says_so(local, traces):
    timeline = Timeline(1)
    timeline.events[0].append(event("loading", MS, kind="mark"))
    store(local, timeline, 100)
    job = traces.job("job")
    assert (job.steps().num_rows, job.events().num_rows) == (0, 1)
    assert [spot.kind for spot in job.blind_spots()] == ["no_steps"]


def test_it_loads_no_command_line_library(local):
    script = "import sys, ticktrace_query; print({'typer', 'click', 'rich'} & set(sys.modules))"
    assert local.run([sys.executable, "-c", script]).stdout == "set()\n"


def public_names():
    for name in ticktrace_query.__all__:
        value = getattr(ticktrace_query, name)
        yield name, value
        for member, attribute in vars(value).items() if inspect.isclass(value) else ():
            is_code = inspect.isroutine(attribute) or isinstance(attribute, property)
            if is_code and not member.startswith("_"):
                yield f"{name}.{member}", getattr(value, member)


def test_every_public_name_has_an_example_that_runs(traces, llama):
    for name, value in [("ticktrace_query", ticktrace_query), *public_names()]:
        examples = doctest.DocTestParser().get_examples(value.__doc__)
        assert examples, name
        scope = {"ticktrace_query": ticktrace_query, "traces": traces, "job": llama}
        exec("".join(example.source for example in examples), scope)


def test_the_guide_has_every_public_name():
    names = (name.rpartition(".")[2] for name, _ in public_names())
    assert [name for name in names if not re.search(rf"[`.]{name}\b", GUIDE.read_text())] == []


@pytest.mark.slow
def test_the_guides_code_finds_the_late_rank_in_pandas_polars_and_duckdb(local, llama):
    # They are apart from the other packages, since pyarrow would load pandas in every process.
    libraries = TOOLS / "dataframes"
    require(libraries.exists(), "pandas and Polars (devtools/install dataframes)")
    source = "".join(re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    source += "print(by_rank['backward_ns'].idxmax(), slowest['rank'][0], waits.fetchall()[0][0])"
    done = local.run([sys.executable, "-c", source], PYTHONPATH=str(libraries))
    assert done.stdout.splitlines()[-1] == "2 2 2"
