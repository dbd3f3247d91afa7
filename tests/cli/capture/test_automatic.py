"""The budget of automatic captures, their flags, and how a trainer treats one."""

import json
import time
from contextlib import closing

import pytest

from tests.support.deployment import eventually
from tests.support.jobs import Job
from ticktrace_cli.capture.budget import AutomaticCapture, CaptureBudget
from ticktrace_schemas import codec
from ticktrace_schemas.messages import CaptureRequest
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import LogEntry

MINUTE = 60_000


@pytest.fixture
def log(local):
    with closing(local.settings.open_log()) as log:
        yield log


def now():
    return time.time_ns() // 10**6


def send(log, request_id, lifetime_ms=0, job="job", streams=(), **settings):
    request = CaptureRequest(request_id, job, list(streams), lifetime_ms, json.dumps(settings))
    log.append([LogEntry(Topic.CONTROL, 0, *codec.encode(Topic.CONTROL, request))])


def took(log, fault, seconds, tries=1):
    """Leaves what Kafka keeps of a capture that has just ended."""
    capture = AutomaticCapture(fault, now() - seconds * 1000)
    for attempt in range(tries):
        send(log, capture.request_id(attempt))


def restarted(log, per_hour=2):
    budget = CaptureBudget(log, per_hour)
    budget.catch_up(now())
    return budget


def test_a_new_worker_knows_what_each_job_has_spent(log):
    assert restarted(log).allows("job", "a", now())
    took(log, "a", 5, tries=3)
    assert restarted(log).allows("job", "b", now() + 10 * MINUTE)
    took(log, "b", 5)
    assert not restarted(log).allows("job", "c", now() + 59 * MINUTE)
    assert restarted(log).allows("job", "c", now() + 61 * MINUTE)
    assert restarted(log).allows("other", "c", now())


def test_a_finding_that_comes_and_goes_is_captured_once_an_hour(log):
    took(log, "a", 5)
    allowed = [restarted(log).allows("job", "a", now() + n * MINUTE) for n in (10, 59, 61)]
    assert allowed == [False, False, True]


@pytest.mark.parametrize(("seconds", "rest_minutes"), [(1, 1), (30, 10), (300, 100)])
def test_a_job_rests_twenty_times_as_long_as_its_capture_took(log, seconds, rest_minutes):
    took(log, "a", seconds)
    budget = restarted(log)
    for share, is_allowed in ((0.9, False), (1.1, True)):
        budget.catch_up(then := now() + round(share * rest_minutes * MINUTE))
        assert budget.allows("job", "b", then) == is_allowed


def test_a_persons_capture_keeps_it_from_starting_and_calls_it_off(log):
    own = AutomaticCapture("a", now())
    send(log, own.request_id(0), MINUTE)
    budget = restarted(log)
    assert not budget.must_yield("job", own, now())
    send(log, own.request_id(0))
    send(log, "of a person", 30 * MINUTE)
    budget.catch_up(now())
    assert budget.must_yield("job", own, now())
    assert not budget.allows("job", "b", now() + 29 * MINUTE)
    send(log, "of a person")
    budget.catch_up(now())
    assert budget.allows("job", "b", now() + 29 * MINUTE)


def test_of_two_workers_that_start_at_once_the_later_one_yields(log):
    captures = AutomaticCapture("b", now() - 1), AutomaticCapture("a", now())
    for capture in captures:
        send(log, capture.request_id(0), MINUTE)
    assert [restarted(log).must_yield("job", each, now()) for each in captures] == [False, True]


@pytest.mark.parametrize(
    ("variable", "text"), [("AUTO_CAPTURE", "maybe"), ("CAPTURES_PER_HOUR", "-1")]
)
def test_a_wrong_setting_is_named_and_the_command_still_runs(local, variable, text):
    done = local.command("run", "--", "echo", "ran", **{f"TICKTRACE_{variable}": text})
    assert (done.stdout, f"is {text!r}, expected" in done.stderr) == ("ran\n", True)


@pytest.mark.slow
@pytest.mark.parametrize("persons_steps", ["20-24", "22-24", "18-24"])
def test_in_a_trainer_it_gives_way_to_a_persons_capture_without_a_word(local, log, persons_steps):
    script = local.script("""
        import glob, os, time
        ticktrace.mark("ready")
        def has_both():
            paths = glob.glob(os.environ["TICKTRACE_RING_DIR"] + "/*.requests")
            return paths and "person" in open(paths[0]).read()
        while not has_both():
            time.sleep(0.05)
        for _ in ticktrace.steps(range(30)):
            ticktrace.mstx.mark("captured")
            time.sleep(0.02)
        """)
    local.worker("ship")
    process = local.start(script, TICKTRACE_SHIPPER="external")
    streams = [eventually(lambda: next(local.rings.glob("*.ring"), None)).stem]
    send(log, AutomaticCapture("a", 1).request_id(0), MINUTE, streams=streams, steps="20-23")
    send(log, "person", MINUTE, streams=streams, steps=persons_steps, mstx=True)
    assert (process.wait(), process.log.read_text()) == (0, "")

    job = Job(local, ranks=0)
    eventually(lambda: len(job.answers()) == 3)
    assert job.answers() == [(0, "failed"), (0, "saved"), (0, "done")]
    assert job.captured() == {0: [*range(int(persons_steps[:2]), 25)]}
