"""A report of a long attempt reads its last steps alone, and still has the findings of all."""

import json
import time
from dataclasses import replace

import pytest

from tests.query.test_summaries import job_of, long_timeline
from tests.support.summaries import in_pieces, store
from tests.support.timelines import Timeline
from ticktrace_query import _reviewing, _step_window
from ticktrace_query._concluding import conclude
from ticktrace_schemas.rows import StreamState
from ticktrace_store import incidents


@pytest.fixture(autouse=True)
def few_rows(monkeypatch):
    """A report reads 250 steps of 4 ranks."""
    monkeypatch.setattr(_step_window, "RECENT_ROWS", 1000)
    monkeypatch.setattr(_reviewing, "_MIN_INTERVAL_NS", 0)


def slower_from_step_200():
    return Timeline().train(1300, lambda step, rank: {"forward": 60 * (step >= 200)})


def slower_from_the_second_step_that_is_read():
    return Timeline().train(1300, lambda step, rank: {"forward": 60 * (step >= 1052)})


def look(deployment):
    conclude(deployment.settings, "job", False, lambda done, total: None)


def told(report):
    return sorted((each.kind, each.ranks, each.steps[0], each.holds) for each in report.findings)


@pytest.mark.parametrize(
    "timeline", [long_timeline, slower_from_step_200, slower_from_the_second_step_that_is_read]
)
@pytest.mark.parametrize("is_running", [False, True])
def test_its_findings_are_those_of_all_its_steps(local, monkeypatch, timeline, is_running):
    state = StreamState.RUNNING if is_running else StreamState.FINISHED
    store(local, in_pieces(timeline(), 2000, state=state))
    monkeypatch.setattr(time, "time_ns", lambda: 2 * 10**6)  # Its last heartbeats have just come.
    whole = job_of(local).report()
    assert (len(whole.step_numbers), whole.blind_spots) == (1300, [])

    look(local)
    recent = job_of(local).report()
    assert (recent.step_numbers.tolist(), told(recent)) == (list(range(1050, 1300)), told(whole))
    assert "All steps before them have been diagnosed" in recent.blind_spots[0].summary
    assert json.loads(json.dumps(recent.to_dict()))["findings"]
    assert len(job_of(local).report(last=2000).step_numbers) == 1300
    assert local.jobs()[0]["worst"]["id"] in {each.id for each in recent.findings}


def test_steps_since_the_last_review_are_never_passed_over(local, monkeypatch):
    batches = list(in_pieces(long_timeline(), 1000, state=StreamState.RUNNING))
    monkeypatch.setattr(time, "time_ns", lambda: 2 * 10**6)
    store(local, batches[:16])  # up to step 665, while the first straggler holds
    look(local)
    (early,) = job_of(local).incidents().to_pylist()
    store(local, batches)
    assert (early["end_ns"], len(job_of(local).report().step_numbers)) == (None, 1300)

    look(local)
    kept = {row["id"]: row for row in job_of(local).incidents().to_pylist()}
    assert (len(kept), kept[early["id"]]["last_step"]) == (4, 699)
    assert len(job_of(local).report().step_numbers) == 250


def test_steps_that_no_diagnosis_has_read_stay_a_blind_spot(local, monkeypatch):
    monkeypatch.setattr(_step_window, "MAX_ROWS", 2400)
    store(local, in_pieces(long_timeline(), 4000))
    look(local)
    report = job_of(local).report()
    assert len(report.step_numbers) == 250
    assert "A fault may lie before them" in report.blind_spots[0].summary


def test_an_incident_that_is_over_expires_though_its_attempt_goes_on(local):
    store(local, in_pieces(long_timeline(), 4000))
    look(local)
    kept = incidents.load(local.settings.open_store(), "job")
    over, going, *_ = kept.incidents
    kept = replace(kept, incidents=[over, replace(going, end_ns=None)])
    assert kept.without((), over.updated_ns) == kept
    assert kept.without((), over.updated_ns + 1).incidents == kept.incidents[1:]
