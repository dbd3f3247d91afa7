"""Every view gives the same finding and first step, or says what it has not read."""

import re
from html import unescape

import pytest

from tests.analysis.rules.test_workers import job_with_workers, one_is_slow
from tests.reports.test_report import import_timeline, report
from tests.sinks.test_prometheus import Harness
from tests.support.batches import event
from tests.support.deployment import total
from tests.support.timelines import MS, Timeline
from tests.support.traces import load_trace
from tests.web.test_web import Server
from ticktrace_query import Traces, _step_window
from ticktrace_schemas.rows import StreamState
from ticktrace_schemas.status import reports
from ticktrace_store import heartbeats
from ticktrace_store.chain import FileChain
from ticktrace_store.files import StoreFiles

FAULTS = {
    "slowdown": lambda step, rank: {"backward": 50 * (step >= 300)},
    "straggler": lambda step, rank: {"backward": 50 * (step >= 300) * rank},
    "non_finite": lambda step, rank: {},
}


def store(deployment, timeline, events_in_a_file):
    """As the sink would, with a partition for each rank."""
    files = StoreFiles(str(deployment.store))
    for rank, events in timeline.events.items():
        for first in range(0, len(events), events_in_a_file):
            batch = timeline.batch(rank, events[first : first + events_in_a_file], first=first)
            seen = FileChain(files, "job", rank).commit([batch], 0).seen
            heartbeats.update(files, "job", rank, reports(batch), seen)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAULTS)
def test_the_report_and_the_web_page_find_a_fault_that_began_4700_steps_ago(local, kind):
    timeline = Timeline(2).train(5000, FAULTS[kind])
    if kind == "non_finite":
        nan = {"payload": 0x7FF8 << 48, "args": '{"max":"NaN","min":"NaN"}', "kind": "probe"}
        timeline.events[0] += [event("loss", n * 100 * MS, step=n, **nan) for n in range(300, 5000)]
    store(local, timeline, 7000)
    found = report(local, "job")
    (finding,) = found["findings"]
    assert (finding["kind"], finding["steps"][0], found["blind_spots"]) == (kind, 300, [])
    page = Server(local).ask("report", job="job").body.decode()
    assert finding["summary"] in unescape(re.sub("</?code>", "`", page))


def test_a_run_and_top_give_the_first_nan_of_5000_steps(local):
    _source = """
        for step in ticktrace.steps(range(5000)):
            ticktrace.probe("loss", float("nan") if step >= 300 else 1.0)
        """
    said = "is the first value that is not finite, on rank 0 in step 300"
    assert said in " ".join(local.command("run", "--", *local.script(_source)).stderr.split())
    assert said in local.command("top", "--once").stdout


def test_several_ranges_of_steps_mean_those_steps_and_the_verdict_says_so(local):
    late = lambda step, rank: {"data": 50 * (rank == 2) * (20 <= step < 80)}  # noqa: E731
    import_timeline(local, Timeline().train(120, late))
    found = report(local, "train", "--steps=0-10,90-100")
    assert (found["steps"], found["findings"]) == (22, [])
    assert [spot["kind"] for spot in found["blind_spots"]] == ["narrowed"]
    text = local.command("report", "--job=train", "--steps=0-10,90-100").stdout
    page = Server(local).ask("report", job="train", steps="0-10,90-100").body.decode()
    for view in (text, page):
        assert ("Only steps 0-10,90-100 were read" in view, "No findings." in view) == (True, False)
    assert report(local, "train", "--last=120")["blind_spots"] == []


@pytest.mark.parametrize("epoch", [1000, 70])
def test_a_job_that_is_cut_at_the_limit_says_so(local, monkeypatch, epoch):
    monkeypatch.setattr(_step_window, "MAX_ROWS", 200)
    timeline = Timeline(2)
    for first in range(0, 280, epoch):
        timeline.train(min(epoch, 280 - first))
    store(local, timeline, 200)
    made = Traces(local.settings).job("job").report()
    assert made.step_numbers.tolist() == [step % epoch for step in range(180, 280)]
    assert [spot.kind for spot in made.blind_spots] == ["truncated"]
    assert f"from step {180 % epoch} on" in made.blind_spots[0].summary


@pytest.mark.parametrize("number", [1, 2])
def test_a_data_file_that_is_gone_is_a_blind_spot(local, number):
    store(local, Timeline(2).train(60), 120)
    (path := local.store / "events" / "job" / f"0001-{number:08d}.parquet").unlink()
    of_events, spot = report(local, "job")["blind_spots"]
    assert (of_events["kind"], local.jobs()[0]["missing"]) == ("missing_events", 120)
    assert (spot["kind"], str(path) in spot["summary"]) == ("missing_files", True)
    assert spot["summary"].startswith("120 of its events")


def test_every_view_has_the_wall_time_as_the_step_on_ranks_that_pause_and_that_wait(local):
    timeline = Timeline(2).train(30, lambda step, rank: {"evaluation": 50 * (rank == 0)})
    store(local, timeline, 1000)
    job = Traces(local.settings).job("job")
    assert set(job.steps()["duration_ns"].to_pylist()) == {150 * MS}
    for row in report(local, "job")["by_rank"]:
        step_ms = row["mean_ms"].pop("step")
        assert (step_ms, sum(row["mean_ms"].values())) == (150, 150)
    assert job.compare(job)["a"]["median_ms"]["step"] == 150
    assert Server(local).ask("report", job="job").body.decode().count("<b>150.0 ms</b>") == 2

    samples = Harness().feed(*(timeline.batch(n, state=StreamState.RUNNING) for n in range(2)))
    assert total(samples, "ticktrace_step_part_seconds") == pytest.approx(0.15)
    assert total(samples, "ticktrace_step_duration_seconds_sum") == pytest.approx(60 * 0.15)


def test_every_view_has_the_roles_of_processes_and_groups(local):
    timeline = job_with_workers(one_is_slow)
    store(local, timeline, 1000)
    files = StoreFiles(str(local.store))
    batches = [timeline.worker_batch(index) for index in range(2)]
    seen = FileChain(files, "job", 2).commit(batches, 0).seen
    heartbeats.update(files, "job", 2, [each for batch in batches for each in reports(batch)], seen)

    found = report(local, "job")
    assert found["groups"] == [{"name": "world", "role": "data", "ranks": [0, 1]}]
    roles = [
        (row["index"], row["host"], row["tasks"], row["mean_task_ms"]) for row in found["roles"]
    ]
    assert roles == [(0, "w0", 40, 40), (1, "w1", 40, 240)]
    text = local.command("report", "--job=job").stdout
    page = Server(local).ask("report", job="job").body.decode()
    for view in (text, re.sub("<.*?>", " ", page)):
        assert "Groups: data (ranks 0-1)." in view
        assert "rollout 1 w1 1101 40 240.0" in " ".join(view.split())
    local.command("export", "--job=job", "-o", "roles.json")
    names = load_trace(local.folder / "roles.json").phase("M", "process_name")
    assert "rollout 1 (w1, pid 1101)" in [each["args"]["name"] for each in names]
