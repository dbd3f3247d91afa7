"""Rank 0 of two waits in each step for processes that do not train."""

import json
import random

import pytest

from tests.support.timelines import MS, Timeline, arguments, brief, opened, span
from ticktrace_analysis import blind_spots


def job_with_workers(task_ms, workers=2, steps=40, is_awaited=True, numbered=True, model=True):
    """`task_ms(step, index)` is a task's time, or 0 for none."""
    times = [[task_ms(step, index) for index in range(workers)] for step in range(steps)]

    def waits(step, rank):
        return {"wait for worker": max(times[step])} if is_awaited and rank == 0 else {}

    timeline = Timeline(2).train(steps, waits)
    starts = [each["start"] / MS for each in timeline.events[0] if each["name"] == "step"]
    for index in range(workers):
        role = {"role": "rollout", "model": model} | ({"index": index} if numbered else {})
        tasks = [
            span("task", start, start + of_step[index], category="role", args=json.dumps(role))
            for start, of_step in zip(starts, times, strict=True)
            if of_step[index]
        ]
        timeline.workers.append((tasks, []))
    return timeline


def one_is_slow(step, index):
    return 240 if index == 1 else 40


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize("steps", [6, 40])
def test_a_slow_worker_is_named_and_the_rank_that_waits_for_it_is_not(numbered, steps):
    (found,) = job_with_workers(one_is_slow, steps=steps, numbered=numbered).findings()
    assert (found.kind, found.ranks, found.hosts) == ("straggler", [], ["w1"])
    assert (found.evidence["role"], found.evidence["index"]) == ("rollout", 1)
    assert found.summary.startswith(
        "rollout 1 takes 240 ms for a task against 40 ms on its peers; rank 0 waits for it"
    )


def test_workers_with_one_name_are_told_apart_by_their_pids():
    timeline = job_with_workers(one_is_slow)
    for tasks, _ in timeline.workers:
        for task in tasks:
            task["args"] = json.dumps({"role": "rollout", "model": True, "index": 0})
    (found,) = timeline.findings()
    assert (found.hosts, found.process) == (["w1"], f"rollout 0 (pid {found.evidence['pid']})")


def test_a_slow_worker_is_found_where_one_task_feeds_several_steps():
    timeline = job_with_workers(lambda step, index: (step % 4 == 0) * one_is_slow(step, index))
    assert [found.process for found in timeline.findings()] == ["rollout 1"]


def test_a_worker_that_has_become_slow_explains_the_slowdown():
    timeline = job_with_workers(
        lambda step, index: one_is_slow(step, index * (step > 50)), steps=90
    )
    assert [(found.process, found.steps[0]) for found in timeline.findings()] == [("rollout 1", 51)]


def test_waiting_for_generators_that_are_equally_fast_is_no_finding():
    assert job_with_workers(lambda step, index: 400).findings() == []
    for seed in range(5):
        rng = random.Random(seed)
        timeline = job_with_workers(lambda step, index, rng=rng: rng.uniform(100, 400), steps=300)
        assert [found for found in timeline.findings() if found.kind != "slowdown"] == []


def test_a_slow_worker_that_nobody_waits_for_is_no_finding():
    assert job_with_workers(one_is_slow, is_awaited=False).findings() == []


def test_two_slow_workers_are_two_faults():
    findings = job_with_workers(lambda step, index: 240 if index > 2 else 40, workers=5).findings()
    assert len({found.course.identity for found in findings}) == 2


def test_waiting_for_workers_that_run_no_model_is_starvation_of_no_rank():
    timeline = job_with_workers(lambda step, index: 100, model=False)
    assert brief(timeline.findings()) == [("input_starvation", [], "data")]
    assert brief(job_with_workers(one_is_slow, model=False).findings()) == [
        ("straggler", [], "task")
    ]


@pytest.mark.parametrize(
    ("task_began_seconds_ago", "hosts"), [(15, [["w1"]]), (None, [[]]), (1, [])]
)
def test_a_rank_that_waits_for_a_worker_is_never_the_culprit_of_a_hang(
    task_began_seconds_ago, hosts
):
    timeline = job_with_workers(lambda step, index: 40, steps=5)
    end = timeline.now
    now = end + 15_000
    if task_began_seconds_ago:
        task = opened("task", now - 1000 * task_began_seconds_ago, category="role")
        timeline.workers[1][1].append(task)
    stands = [
        opened("wait for worker", end, 5, category="wait"),
        opened("all_reduce", end, 5, arguments(5)),
    ]
    changes = {
        rank: {"state": "running", "seen_ns": now * MS, "open_spans": [opened("step", end, 5), at]}
        for rank, at in enumerate(stands)
    }
    findings = timeline.findings(changes)
    assert [(found.kind, found.ranks, found.hosts) for found in findings] == [
        ("hang", [], each) for each in hosts
    ]


def test_a_long_wait_for_processes_that_are_not_traced_is_a_blind_spot():
    timeline = job_with_workers(one_is_slow)
    timeline.workers.clear()
    assert timeline.findings() == []
    assert [spot.kind for spot in blind_spots.find(timeline.job(), [])] == ["untraced_workers"]
