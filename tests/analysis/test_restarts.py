"""Which earlier attempts have failed, and who is named for it."""

from dataclasses import replace

from tests.analysis.model.test_attempts import SECOND, stream
from tests.support.timelines import MS, Timeline, collective, span
from ticktrace_analysis import restarts
from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.model.attempts import attempts


def suspects(*streams):
    launch = attempts(replace(each, attempt="7") for each in streams)
    return [(a.name, has_failed) for a, has_failed in restarts.suspects(launch, 100 * SECOND)]


def test_an_attempt_has_failed_if_a_trainer_died_or_torchrun_counted_a_failure_after_it():
    tries = stream(1, 0, 5, state="dead"), stream(2, 10, 15), stream(3, 20, 25, failures=1)
    found = suspects(*tries, stream(4, 30, 35, failures=1))
    assert found == [("7", True), ("7#2", True), ("7#3", False)]


def test_a_training_that_dies_beside_the_newest_was_not_restarted_by_it():
    assert suspects(stream(1, 0, 50, state="dead"), stream(2, 10, 40)) == []


def test_a_failure_is_not_pushed_out_by_many_attempts_that_end_well():
    later = [stream(n, 3 * n, 3 * n + 1) for n in range(2, 20)]
    assert suspects(stream(1, 0, 1, state="failed"), *later)[0] == ("7", True)


def test_an_attempt_that_ended_well_is_no_failure_and_one_that_ended_in_a_hang_is():
    healthy = Timeline().train(30).job()
    assert restarts.failure(healthy, diagnose(healthy), False) is None
    assert restarts.failure(healthy, diagnose(healthy), True).culprits == []
    job = (
        Timeline().train(30, lambda step, rank: {"data": 40_000 * ((step, rank) == (29, 1))}).job()
    )
    assert restarts.failure(job, diagnose(job), False).culprits == [(1, "h1")]


def test_a_rank_that_exits_early_is_named_and_not_the_one_whose_collective_then_fails():
    timeline = Timeline(2).train(25)
    timeline.events[0] += [collective(2590, 2700, 25, 25), span("step", 2500, 2700, 25)]
    (finding,) = timeline.findings({0: {"state": "failed", "seen_ns": 2700 * MS}})
    assert (finding.ranks, finding.evidence["state"]) == ([1], "finished")


def test_a_rank_that_crashes_after_the_others_have_finished_is_named_itself():
    (finding,) = Timeline(2).train(25).findings({0: {"state": "failed", "seen_ns": 2700 * MS}})
    assert finding.ranks == [0]


def test_a_restart_after_a_lost_host_names_its_rank_and_not_those_that_timed_out():
    timed_out = {"state": "failed", "seen_ns": 600_000 * MS}
    changes = dict.fromkeys(range(3), timed_out) | {3: {"state": "running"}}
    job = Timeline().train(30).job(changes, {3: 700})
    failure = restarts.failure(job, diagnose(job), True)
    assert failure.culprits == [(3, "h3")]
    assert failure.finding.summary == "rank 3 went silent after step 29"
