"""A trace that is fitted to a job that has hung."""

import io

import pytest

import ticktrace_query
from tests.query.test_views_agree import store
from tests.support.batches import event
from tests.support.timelines import MS, Timeline, span
from tests.support.traces import parse_trace
from ticktrace_schemas.rows import StreamRole, StreamState
from ticktrace_schemas.status import reports
from ticktrace_store import heartbeats
from ticktrace_store.chain import FileChain
from ticktrace_store.files import StoreFiles

HUNG_AT_MS = 10_000
END_MS = HUNG_AT_MS + 8 * 3600 * 1000
EVERY_10_S = range(HUNG_AT_MS, END_MS + 1, 10_000)


def commit(local, batch, partition):
    files = StoreFiles(str(local.store))
    seen = FileChain(files, "job", partition).commit([batch], 0).seen
    heartbeats.update(files, "job", partition, reports(batch), seen)


def hung_job(local, going_on, has_timed_out=False):
    """Four ranks make 100 steps of 24 events, and then stand for eight hours."""
    timeline = Timeline().train(100)
    timeline.now = END_MS
    polls = [span("poll", ms - 1, ms, tid=7) for ms in EVERY_10_S]
    if going_on == "thread":
        timeline.events[1] += [poll | {"step": 100} for poll in polls]
    if going_on == "loader":
        commit(local, timeline.batch(1, polls, stream=8, role=StreamRole.WORKER), 8)
    samples = [event("cpu", ms * MS, kind="counter") for ms in [*range(0, 9999, 500), *EVERY_10_S]]
    commit(local, timeline.batch(0, samples, stream=9, role=StreamRole.HOST), 9)
    for rank, events in timeline.events.items():
        events.append(span("forward", HUNG_AT_MS + 1, HUNG_AT_MS + 31, 100))
        if has_timed_out:
            events.append(span("step", HUNG_AT_MS, END_MS, 100))
            continue
        events.append(event("step", HUNG_AT_MS * MS, kind="open", step=100))
        events.append(event("stack sample", END_MS // 2 * MS, kind="open", category="ticktrace"))
        batch = timeline.batch(rank, state=StreamState.RUNNING)
        batch.streams["events"] -= 2
        commit(local, batch, rank)
    if has_timed_out:
        store(local, timeline, 1000)
    return ticktrace_query.Traces(local.settings).job("job")


def written(trace):
    trace.write(file := io.BytesIO(), "json")
    return parse_trace(file.getvalue())


def steps_in(trace):
    return sorted({e["args"]["step"] for e in trace.phase("X", "step")})


@pytest.mark.parametrize("has_timed_out", [False, True])
@pytest.mark.parametrize("going_on", ["thread", "loader"])
def test_what_goes_on_through_a_hang_does_not_crowd_out_the_steps(local, going_on, has_timed_out):
    fitted = hung_job(local, going_on, has_timed_out).trace(fit_events=480)
    trace = written(fitted)
    assert steps_in(trace) == list(range(90, 101))
    assert len([e for e in trace.phase("X", "step") if e["args"]["step"] == 100]) == 4
    assert len([e for e in trace.phase("X", "forward") if e["args"]["step"] == 100]) == 4
    assert len(trace.phase("X", "stack sample")) == (0 if has_timed_out else 4)
    assert max(trace.ns(e) for e in trace.phase("X", "poll")) == (END_MS - 1) * MS
    assert [trace.ns(e) // MS for e in trace.phase("C")][:2] == [9500, 10_000]
    assert 460 <= fitted.counts["span"] <= 500
    assert "the job has stopped making steps" in fitted.warnings[0]


@pytest.mark.parametrize("going_on", ["nothing", "loader"])
@pytest.mark.parametrize("until_ms", [HUNG_AT_MS + 30_100, END_MS // 2, END_MS])
def test_a_link_to_a_moment_of_the_hang_brings_the_steps_before_it(local, going_on, until_ms):
    job = hung_job(local, going_on)
    during = {"since": (until_ms - 30_000) * MS, "until": until_ms * MS}
    fitted = job.trace(**during, fit_events=480)
    assert steps_in(written(fitted))[-8:] == list(range(93, 101))
    assert "the job has stopped making steps" in fitted.warnings[0]
    assert steps_in(written(job.trace(**during))) == [100]


def test_a_time_before_the_hang_and_a_job_that_fits_whole_are_left_as_they_are(local):
    job = hung_job(local, "loader")
    before = {"since": 2050 * MS, "until": 2350 * MS}
    assert steps_in(written(job.trace(**before, fit_events=480))) == [20, 21, 22, 23]
    whole = job.trace(fit_events=6000)
    assert (whole.counts, whole.warnings) == (job.trace().counts, [])
