"""The cost of a fault is checked against the same job, scheduled without it."""

import numpy as np
import pytest

from tests.support.pipelines import Pipeline, gpipe, one_forward_one_backward
from tests.support.timelines import Timeline, brief, collective, span

STEPS = 41


def lost_seconds(faulty, healthy):
    """The first step is no part of a cost."""
    return (faulty.now - healthy.now) / 1000 * (STEPS - 1) / STEPS


@pytest.mark.parametrize("schedule", [one_forward_one_backward, gpipe])
@pytest.mark.parametrize(("stages", "microbatches"), [(2, 4), (4, 8), (4, 32)])
@pytest.mark.parametrize("stage", [0, -1])
def test_a_slow_rank_of_a_pipeline_costs_what_the_job_would_gain(
    schedule, stages, microbatches, stage
):
    slow = stage % stages * 2 + 1
    shape = stages, 2, microbatches, schedule
    faulty = Pipeline(*shape).run(STEPS, lambda step, rank, _: 1.8 if rank == slow else 1)
    (found,) = faulty.findings()
    assert (found.kind, found.ranks) == ("straggler", [slow])
    truth = lost_seconds(faulty, Pipeline(*shape).run(STEPS))
    assert found.cost_seconds == pytest.approx(truth, rel=0.1)


def test_a_heavy_stage_costs_what_an_even_split_would_gain():
    faulty = Pipeline(4, 2, 8).run(STEPS, lambda step, rank, _: 2.2 if rank >= 6 else 0.6)
    (found,) = faulty.findings()
    assert (found.kind, found.ranks) == ("stage_imbalance", [6, 7])
    truth = lost_seconds(faulty, Pipeline(4, 2, 8).run(STEPS))
    assert found.cost_seconds == pytest.approx(truth, rel=0.1)


def test_a_late_rank_of_a_stage_that_has_time_to_spare_is_no_finding():
    def factor(step, rank, _):
        return {0: 1.5, 6: 2, 7: 2}.get(rank, 1)

    job = Pipeline(4, 2, 16).run(STEPS, factor)
    assert job.job().late_ranks[0].ranks == [0]
    assert [each[:2] for each in brief(job.findings())] == [("stage_imbalance", [6, 7])]


@pytest.mark.parametrize("stages", [2, 4])
def test_a_rank_that_is_a_stage_by_itself_is_compared_with_its_own_past(stages):
    faulty = Pipeline(stages, 1, 8).run(60, lambda step, rank, _: 1.5 ** (rank == 1 and step >= 25))
    (found,) = faulty.findings()
    assert (found.kind, found.ranks, found.steps) == ("straggler", [1], (25, 59))
    truth = (faulty.now - Pipeline(stages, 1, 8).run(60).now) / 1000
    assert found.cost_seconds == pytest.approx(truth, rel=0.1)


def test_stages_that_all_slow_down_alike_are_not_late():
    job = Pipeline(4, 1, 8).run(60, lambda step, rank, _: 1.5 ** (step >= 25))
    assert [each[:2] for each in brief(job.findings())] == [("slowdown", [])]


def test_two_faults_that_hide_each_other_are_both_found_and_share_their_cost():
    def late(step, rank):
        return {1: {"data": 50}, 2: {"other": 50}}.get(rank, {})

    faulty = Timeline(8).train(STEPS, late)
    found = faulty.findings()
    assert sorted(each.ranks for each in found) == [[1], [2]]
    assert [each.severity for each in found] == ["critical"] * 2
    truth = lost_seconds(faulty, Timeline(8).train(STEPS))
    assert sum(each.cost_seconds for each in found) == pytest.approx(truth)


def test_a_slowdown_is_not_charged_for_a_straggler_that_began_with_it():
    def both(step, rank):
        return {"forward": 30 * (rank == 2), "backward": 100} if step >= 40 else {}

    faulty = Timeline().train(100, both)
    costs = {each.kind: each.cost_seconds for each in faulty.findings()}
    assert costs == pytest.approx({"slowdown": 6.0, "straggler": 1.8})


def test_ranks_that_are_each_last_at_one_of_two_meetings_both_cost_time():
    timeline = Timeline()
    for step in range(STEPS):
        at = 204 * step
        for rank in range(4):
            loaded = at + (50 if rank == 0 else 1)
            computed = at + 52 + (150 if rank == 3 else 101)
            timeline.events[rank] += [
                span("data", at, loaded, step),
                collective(loaded, at + 52, step, 2 * step, "all_gather"),
                span("backward", at + 52, computed, step),
                collective(computed, at + 204, step, 2 * step + 1),
                span("step", at, at + 204, step),
            ]
    timeline.now = 204 * STEPS
    found = timeline.findings()
    assert sorted(each.ranks for each in found) == [[0], [3]]
    assert [each.cost_seconds for each in found] == pytest.approx([1.96, 1.96])


def with_random_sequences(seed, replicas, microbatches, hidden_stage):
    """Attention's time grows with the square of a length. The last stage has the loss too."""
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(0, 0.6, (STEPS, replicas, microbatches)).clip(max=4)
    lengths /= lengths.mean()
    pauses = rng.random((STEPS, 2 * replicas, microbatches)) < 0.01

    def factor(step, rank, microbatch):
        of_stage = 1.15 if rank >= replicas else 1
        return (
            of_stage * lengths[step, rank % replicas, microbatch] + pauses[step, rank, microbatch]
        )

    return Pipeline(2, replicas, microbatches).run(STEPS, factor, hidden_stage)


@pytest.mark.parametrize("hidden_stage", [None, 1])
@pytest.mark.parametrize(("replicas", "microbatches"), [(4, 4), (32, 4), (16, 8)])
def test_unequal_sequences_in_a_pipeline_accuse_no_rank(replicas, microbatches, hidden_stage):
    even = Pipeline(2, replicas, microbatches).run(
        STEPS, lambda _, rank, __: 1.15 ** (rank >= replicas)
    )
    for seed in range(3):
        faulty = with_random_sequences(seed, replicas, microbatches, hidden_stage)
        (found,) = faulty.findings()
        assert (found.kind, found.ranks, found.cause) == ("sequence_imbalance", [], "more_work")
        assert found.cost_seconds == pytest.approx(lost_seconds(faulty, even), rel=0.25)


def test_a_rank_whose_waits_alone_are_not_traced_does_not_hide_unequal_sequences():
    job = with_random_sequences(0, 16, 4, hidden_stage=None)
    job.events[20] = [each for each in job.events[20] if each["name"] != "recv"]
    assert job.job().late_ranks[0].ranks == [20]
    assert [each[:2] for each in brief(job.findings())] == [("sequence_imbalance", [])]


@pytest.mark.parametrize(("slower", "named"), [(1.15, []), (2.5, [[3]])])
def test_among_unequal_sequences_a_rank_is_named_only_beyond_chance(slower, named):
    lengths = np.random.default_rng(1).lognormal(0, 0.3, (STEPS, 32))
    lengths[:, 3] = lengths[:, 3].clip(min=1.1) * slower

    def extra(step, rank):
        return {
            "forward": 30 * (lengths[step, rank] - 1),
            "backward": 60 * (lengths[step, rank] - 1),
        }

    job = Timeline(32).train(STEPS, extra)
    assert job.job().late_ranks[0].ranks == [3]
    assert [each.ranks for each in job.findings() if each.kind == "straggler"] == named
