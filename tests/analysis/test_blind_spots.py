from dataclasses import replace

from tests.support.timelines import MS, Timeline, brief, opened, span
from ticktrace_analysis import blind_spots, restarts
from ticktrace_analysis.diagnosis import diagnose


def spots(job):
    return {spot.kind: spot.summary for spot in blind_spots.find(job, diagnose(job))}


def test_a_healthy_job_that_is_traced_whole_has_none():
    assert spots(Timeline().train(30).job()) == {}
    assert spots(Timeline(1).train(30, hidden=True).job()) == {}


def test_ranks_without_collectives_are_one():
    assert list(spots(Timeline().train(30, hidden=True).job())) == ["no_collectives"]


def test_the_ranks_that_are_missing_are_named():
    found = spots(Timeline().train(30).job(world_size=8))
    assert "ranks 4-7 of 8" in found.pop("missing_ranks")
    assert found == {}


def test_a_job_or_a_rank_without_a_step_is_one():
    timeline = Timeline().train(30)
    timeline.events[2] = [each for each in timeline.events[2] if each["name"] != "step"]
    assert "of rank 2 was seen" in spots(timeline.job())["no_steps"]
    assert list(spots(Timeline().job())) == ["no_steps"]


def test_lost_events_are_one():
    job = Timeline().train(30).job()
    lost = {job.trainers[0].stream: (3, 4)}
    assert "7 of them" in spots(replace(job, lost_events=lost))["missing_events"]


def test_a_job_that_exits_cleanly_after_standing_still_is_one():
    idle = Timeline().train(30).job({1: {"seen_ns": 63_000 * MS}})
    assert "rank 1 had stood still for 60 s" in spots(idle)["ended_while_stalled"]


def test_a_long_last_checkpoint_is_none():
    timeline = Timeline().train(30)
    timeline.events[0].append(span("checkpoint", 3000, 63_000))
    assert spots(timeline.job({0: {"seen_ns": 63_000 * MS}})) == {}


def guessed(job):
    return replace(job, attempt=replace(job.attempt, is_guess=True))


def test_trainers_that_cannot_be_told_apart_are_one_and_nobody_is_blamed():
    timeline = Timeline().train(40, lambda step, rank: {"forward": 50 * (rank == 1)})
    job = guessed(timeline.job({2: {"state": "dead"}}))
    (finding,) = diagnose(job)
    assert (finding.kind, finding.ranks, finding.hosts) == ("dead", [], [])
    assert "rank" not in finding.summary
    assert restarts.failure(job, [finding], True).culprits == []
    assert list(spots(job)) == ["ambiguous_trainers"]


def test_the_hang_of_a_lone_trainer_is_its_own_whatever_else_runs():
    stuck = {"state": "running", "seen_ns": 60_000 * MS, "open_spans": [opened("data", 3000, 30)]}
    job = guessed(Timeline(1).train(30, hidden=True).job({0: stuck}))
    assert (brief(diagnose(job)), spots(job)) == ([("hang", [0], "data")], {})


def test_a_restart_count_without_an_earlier_attempt_is_one():
    assert list(spots(Timeline().train(30).job(failures=1))) == ["missing_attempts"]


def test_a_hang_that_a_signals_handler_ends_is_one_and_has_not_gone_on():
    job = (
        Timeline().train(30, lambda step, rank: {"data": 40_000 * ((step, rank) == (29, 1))}).job()
    )
    assert list(spots(job)) == ["ended_while_stalled"]
    assert diagnose(job)[0].summary.endswith("for 40 s in step 29, and then the job ended")
