"""Four ranks make steps of 100 ms, and some of them pause."""

import pytest

from tests.support.timelines import Timeline, brief, collective, span
from ticktrace_schemas.rows import StreamState


def pausing(ms, steps, ranks=(0,), name="checkpoint"):
    return lambda step, rank: {name: ms} if step in steps and rank in ranks else {}


@pytest.mark.parametrize(
    ("ms", "severities"), [(100, []), (130, ["warning"]), (240, ["warning"]), (260, ["critical"])]
)
def test_pauses_warn_at_a_tenth_of_the_wall_time_and_are_critical_at_a_fifth(ms, severities):
    findings = Timeline().train(61, pausing(ms, range(10, 61, 10))).findings()
    assert [finding.severity for finding in findings] == severities


def test_each_kind_of_pause_is_a_finding_of_its_own_with_the_ranks_that_pause():
    def extra(step, rank):
        saves = pausing(3000, [20, 40])(step, rank)
        evaluates = pausing(2000, [10, 30], [1, 2], "evaluation")(step, rank)
        return saves | evaluates | pausing(1000, [0, 5, 15, 25], range(4), "compile")(step, rank)

    findings = Timeline().train(50, extra).findings()
    assert brief(findings) == [
        ("pause_overhead", [0], "checkpoint"),
        ("pause_overhead", [1, 2], "evaluation"),
        ("pause_overhead", [0, 1, 2, 3], "compile"),
    ]
    assert "it compiled again 3 times" in findings[2].summary


@pytest.mark.parametrize("hidden", [False, True], ids=["collectives", "none traced"])
@pytest.mark.parametrize(
    ("steps", "pauses"),
    [(5, [2]), (60, [30]), (120, range(60, 120))],
    ids=["short", "once", "often"],
)
def test_the_ranks_that_wait_for_a_pause_are_in_no_finding(steps, pauses, hidden):
    timeline = Timeline().train(steps, pausing(20_000, pauses), hidden)
    assert brief(timeline.findings()) == [("pause_overhead", [0], "checkpoint")]


@pytest.mark.parametrize("hidden", [False, True], ids=["collectives", "none traced"])
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    ("every", "expected"), [(10, [("pause_overhead", [0], "evaluation")]), (1, [])]
)
def test_a_rank_that_generates_alone_is_no_straggler(every, expected, ranks, hidden):
    timeline = Timeline(ranks).train(90, pausing(900, range(0, 90, every), name="rollout"), hidden)
    assert brief(timeline.findings()) == expected


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_pause_that_the_others_wait_for_in_the_next_step_is_no_hang(ranks):
    timeline = Timeline(ranks)
    starts = [0] * ranks
    for step in range(40):
        synchronised = max(starts) + 100
        for rank in range(ranks):
            ready = starts[rank] + 96
            end = synchronised + (60_000 if (step, rank) == (20, 0) else 0)
            timeline.events[rank] += [
                span("forward", starts[rank], ready, step),
                collective(ready, synchronised, step, step),
                span("checkpoint", synchronised, end, step),
                span("step", starts[rank], end, step),
            ]
            starts[rank] = end
    timeline.now = max(starts)
    assert brief(timeline.findings()) == [("pause_overhead", [0], "checkpoint")]


def test_pauses_before_the_second_step_and_after_the_last_are_no_overhead():
    timeline = Timeline(1)
    timeline.now = 9000
    timeline.train(10, pausing(5000, [0], name="compile"))
    timeline.events[0] += [span("evaluation", 0, 9000), span("checkpoint", timeline.now, 60_000)]
    assert timeline.findings() == []


def test_saves_of_a_millisecond_are_no_overhead_however_short_the_steps_are():
    timeline = Timeline(1)
    for step in range(500):
        start = 2 * step
        timeline.events[0] += [
            span("step", start, start + 2, step),
            span("save", start, start + 1, step),
        ]
    assert timeline.findings(seen_ns=10**9) == []


def test_a_running_job_is_judged_by_whole_periods_so_that_no_alert_flaps():
    def holding(steps, ms):
        timeline = Timeline(2).train(steps, pausing(ms, range(30, 1000, 30)))
        return [
            each.severity for each in timeline.findings(state=StreamState.RUNNING) if each.holds
        ]

    assert holding(32, 3000) == []
    assert [holding(steps, 350) for steps in (62, 89, 92, 119)] == [["warning"]] * 4
    assert [holding(steps, 300) for steps in (62, 89, 92, 119)] == [[]] * 4


def test_checkpoints_that_have_become_slow_count_though_the_job_was_long_without():
    timeline = Timeline(1).train(900, pausing(1000, range(810, 900, 20)))
    (found,) = timeline.findings()
    assert (found.kind, found.steps) == ("pause_overhead", (810, 890))
