import pytest

from tests.support.simulation import plans
from tests.support.simulation.job import Simulation
from tests.support.timelines import MS, Timeline, brief, collective, counter, span, started


def late(share, steps=range(1000), ranks=(2,), phase="forward"):
    """So that the lateness is this share of the step."""
    added = {phase: 100 * share / (1 - share)}
    return lambda step, rank: added if step in steps and rank in ranks else {}


@pytest.mark.parametrize("fault", [*plans.KINDS, plans.HEALTHY])
def test_each_planted_fault_comes_first_in_a_noisy_job_and_nothing_else_is_said(fault):
    for seed in range(3):
        plan = plans.draw(seed, fault, ranks=32, stages=4)
        findings = Simulation(plan).findings()
        assert plan.is_met_by(findings, plans.HOST_RANKS), (plan, findings)
        assert len(findings) <= 1, (plan, findings)


@pytest.mark.parametrize(
    ("share", "severities"),
    [(0.095, []), (0.105, ["warning"]), (0.195, ["warning"]), (0.205, ["critical"])],
)
def test_lateness_warns_at_a_tenth_of_a_step_and_is_critical_at_a_fifth(share, severities):
    assert [f.severity for f in Timeline().train(60, late(share)).findings()] == severities


def test_it_has_to_hold_for_twenty_steps_and_the_finding_says_which():
    assert Timeline().train(80, late(0.4, range(30, 49))).findings() == []
    (over,) = Timeline().train(80, late(0.4, range(30, 50))).findings()
    assert (over.steps, over.holds, over.hosts) == ((30, 49), False, ["h2"])
    assert over.summary.startswith(
        "rank 2 was 40% late in steps 30-49: its forward pass takes 96.7"
    )
    (going,) = Timeline().train(80, late(0.4, range(30, 80), phase="data")).findings()
    assert going.summary.startswith("rank 2 has been 40% late since step 30: its data loader")
    assert (going.kind, going.since_ns, going.holds) == ("straggler", 3000 * MS, True)
    lost = 50 * 200 / 3
    assert going.evidence["share_of_job"] == round(lost / (7900 + lost), 3)
    assert [going.evidence[f"{n}_ms"] for n in ("wait", "peers_wait", "transfer")] == [0, 66.67, 4]


def test_a_late_rank_without_a_loader_may_be_slow_to_get_its_batches():
    timeline = Timeline().train(60, late(0.4, phase="other"))
    assert "batches" not in timeline.findings()[0].summary
    for events in timeline.events.values():
        events[:] = [each for each in events if each["name"] != "data"]
    (finding,) = timeline.findings()
    assert (finding.ranks, "includes getting its batches" in finding.summary) == ([2], True)


def job_with_unseen_waits(late_in, after_forward):
    """Rank 1 is late in one phase. `after_forward` gives the spans up to a step's end."""
    timeline = Timeline(2)
    for step in range(60):
        for rank in range(2):
            start = 100 * step + 60 * (rank == 1 and late_in == "other")
            ready = 100 * step + (90 if rank == 1 else 30)
            end = 100 * step + 100
            timeline.events[rank] += [
                span("forward", start, ready, step),
                *after_forward(ready, end, step),
                span("step", start, end, step),
            ]
    timeline.now = 6000
    return timeline


@pytest.mark.parametrize(("phase", "named"), [("forward", [[1]]), ("other", [])])
def test_where_collectives_are_only_queued_the_rank_that_blocks_later_is_not_named(phase, named):
    def queue(ready, end, step):
        return started(ready, ready + 0.1, step, step), span("optimizer", ready + 0.1, end, step)

    timeline = job_with_unseen_waits(phase, queue)
    assert [finding.ranks for finding in timeline.findings()] == named


@pytest.mark.parametrize(("phase", "named"), [("forward", [[1]]), ("other", [])])
def test_a_rank_that_polls_for_a_collective_in_its_backward_pass_is_not_named(phase, named):
    def poll(ready, end, step):
        return started(ready, end - 1, step, step), span("backward", ready, end, step)

    timeline = job_with_unseen_waits(phase, poll)
    assert [finding.ranks for finding in timeline.findings()] == named


def losing(ms_by_step, ranks=(2,), phase="forward"):
    return lambda step, rank: {phase: ms_by_step.get(step, 0)} if rank in ranks else {}


@pytest.mark.parametrize(
    ("kind", "ranks", "phase"),
    [
        ("straggler", [2], "forward"),
        ("input_starvation", range(4), "data"),
        ("slowdown", range(4), "backward"),
    ],
)
@pytest.mark.parametrize("noisy_steps", [[59], [56, 57, 58, 59], [53, 54, 55, 56, 57, 59]])
def test_noise_beside_a_fault_moves_neither_of_its_ends(kind, ranks, phase, noisy_steps):
    noise = dict.fromkeys([*noisy_steps, 100, 101], 20)
    fault = dict.fromkeys(range(60, 100), 200)
    (found,) = Timeline().train(120, losing(noise | fault, ranks, phase)).findings()
    assert (found.kind, found.steps, found.evidence["steps_affected"]) == (kind, (60, 99), 40)


def test_noise_beside_stalls_that_keep_coming_back_moves_neither_of_their_ends():
    stalls = dict.fromkeys(range(30, 70, 5), 300)
    (found,) = Timeline().train(120, losing({29: 20, 66: 20} | stalls)).findings()
    assert (found.evidence["pattern"], found.steps) == ("recurring", (30, 65))


def test_a_fault_that_grows_begins_where_it_was_mild():
    mild, severe = dict.fromkeys(range(30, 50), 20), dict.fromkeys(range(50, 200), 200)
    (found,) = Timeline().train(200, losing(mild | severe)).findings()
    assert found.steps == (30, 199)


def test_a_fault_that_has_only_eased_still_holds():
    severe, mild = dict.fromkeys(range(30, 72), 200), dict.fromkeys(range(72, 80), 20)
    (found,) = Timeline().train(80, losing(severe | mild)).findings()
    assert (found.steps, found.holds) == ((30, 79), True)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("hidden", [False, True], ids=["collectives", "none traced"])
def test_the_late_rank_is_blamed_and_not_those_that_wait(ranks, hidden):
    timeline = Timeline(ranks).train(40, late(0.3, ranks=[1]), hidden)
    assert brief(timeline.findings()) == [("straggler", [1], "forward")]


def test_half_of_the_ranks_being_late_is_one_finding():
    findings = Timeline().train(40, late(0.3, ranks=[2, 3], phase="backward")).findings()
    assert (brief(findings), findings[0].hosts) == (
        [("straggler", [2, 3], "backward")],
        ["h2", "h3"],
    )


def test_a_rank_that_stalls_again_and_again_is_a_straggler_and_one_stall_is_not():
    assert Timeline().train(60, late(0.9, [30])).findings() == []
    (found,) = Timeline().train(60, late(0.6, range(5, 60, 5))).findings()
    assert (found.ranks, found.evidence["pattern"], found.share) == (
        [2],
        "recurring",
        pytest.approx(150 / 650),
    )


@pytest.mark.parametrize(("steps", "ranks"), [(30, []), (300, [0])])
def test_one_of_two_ranks_that_both_stall_is_named_only_beyond_chance(steps, ranks):
    def stalls(step, rank):
        culprit = int(step % 8 == 0)
        return {"backward": 60} if step % 2 == 0 and rank == culprit else {}

    assert brief(Timeline(2).train(steps, stalls).findings()) == [("straggler", ranks, "backward")]


def test_in_a_short_capture_one_stall_counts_and_the_finding_says_so():
    (found,) = Timeline().train(11, late(0.6, [5], phase="other")).findings()
    assert (found.ranks, found.steps, found.severity) == ([2], (5, 5), "warning")
    assert found.summary.endswith("(one stall in a short run of 10)")
    assert Timeline().train(11, late(0.5, [5])).findings() == []
    assert Timeline().train(11, late(0.9, [0])).findings() == []
    assert Timeline().train(11, late(0.6, [5])).findings(state=1) == []


def test_a_long_stall_in_the_night_is_a_hang_that_has_passed():
    (found,) = Timeline().train(60, late(0.998, [30], phase="data")).findings()
    assert (found.kind, found.ranks, found.steps, found.holds) == ("hang", [2], (30, 30), False)


@pytest.mark.parametrize("name", ["checkpoint", "evaluation", "save_checkpoint", "Validation"])
def test_a_checkpoint_or_an_evaluation_on_one_rank_is_no_lateness(name):
    (found,) = Timeline().train(60, late(0.998, range(5, 60, 5), phase=name)).findings()
    assert (found.kind, found.ranks) == ("pause_overhead", [2])


def test_ranks_that_take_turns_have_no_single_culprit_unless_they_are_few():
    def turns(among):
        return lambda step, rank: {"optimizer": 50} if rank == among[step % len(among)] else {}

    (found,) = Timeline(8).train(60, turns(range(8))).findings()
    assert (found.ranks, found.phase, found.summary[:17]) == ([], "optimizer", "no single culprit")
    assert brief(Timeline(8).train(60, turns([1, 4, 6])).findings())[0][:2] == (
        "straggler",
        [1, 4, 6],
    )


def test_a_slowdown_is_told_beside_an_older_straggler_but_not_beside_its_own_cause():
    def both(step, rank):
        return {"forward": 30 * (rank == 2), "backward": 60 * (step >= 60)}

    found = Timeline().train(120, both).findings()
    assert brief(found) == [("slowdown", [], "backward"), ("straggler", [2], "forward")]
    assert found[0].steps == (60, 119)


def test_lateness_that_is_inherited_in_an_untraced_wait_is_not_blamed():
    timeline = Timeline()
    for step in range(30):
        at = 200 * step
        for rank, (computes, ready) in enumerate([(100, 100), (190, 190), (100, 100), (100, 195)]):
            peers = [rank // 2 * 2, rank // 2 * 2 + 1]
            timeline.events[rank] += [
                span("step", at, at + 200, step),
                span("forward", at, at + computes, step),
                collective(at + ready, at + 200, step, step, group="dp", ranks=peers),
            ]
    assert brief(timeline.findings()) == [("straggler", [1], "forward")]


@pytest.mark.parametrize(
    ("host", "device", "cpu", "stage", "advice"),
    [
        (0, None, 80.4, "data processing", "more workers (`num_workers`"),
        (0, 0, 81, "data processing", "The CPU is already saturated"),
        (4, 0, 50, "data transmission", "late on the device"),
        (4, None, 50, "the trainer", "taking one is slow"),
    ],
)
def test_starvation_names_the_stage_and_its_advice_fits(host, device, cpu, stage, advice):
    timeline = Timeline(2).train(31, late(0.5, ranks=[0, 1], phase="data"))
    for step in range(31):
        counter(timeline, 0, "prefetch queue", host, 200 * step, step, args='{"capacity":4}')
        counter(timeline, 0, "cpu_busy_percent", cpu, 200 * step)
        if device is not None:
            counter(timeline, 0, "device queue", device, 200 * step, step)
    (found,) = timeline.findings()
    assert (found.kind, found.ranks, found.evidence["stage"]) == ("input_starvation", [0, 1], stage)
    assert found.evidence["host_queue"] == {
        "empty": 30 * (not host),
        "full": 30 * bool(host),
        "total": 30,
    }
    assert (found.evidence["share_of_step"], advice in found.advice) == (0.505, True)


def one_rank_waits_longer_for_data(peers_wait_ms, peers_queue):
    def waits(step, rank):
        return {"data": 60 if rank == 1 else peers_wait_ms} if step >= 20 else {}

    timeline = Timeline().train(60, waits)
    for step in range(60):
        for rank in range(4):
            length = 2 if step < 20 else 0 if rank == 1 else peers_queue
            if length is not None:
                counter(timeline, rank, "prefetch queue", length, 100 * step, step)
    return timeline.findings()


@pytest.mark.parametrize("peers_wait_ms", [3, 25, 40])
def test_of_loaders_that_are_all_too_slow_the_last_to_deliver_is_no_straggler(peers_wait_ms):
    (found,) = one_rank_waits_longer_for_data(peers_wait_ms, peers_queue=0)
    assert (found.kind, found.ranks, found.steps) == ("input_starvation", [0, 1, 2, 3], (20, 59))
    assert found.evidence["share_of_step"] == pytest.approx(60 / 160, abs=0.01)


@pytest.mark.parametrize("peers_queue", [2, None], ids=["batches are ready", "no workers"])
def test_a_slow_loader_is_a_straggler_unless_its_peers_queues_are_empty_too(peers_queue):
    findings = one_rank_waits_longer_for_data(3, peers_queue)
    assert brief(findings) == [("straggler", [1], "data")]


@pytest.mark.parametrize(("empty", "severities"), [(30, []), (31, ["warning"]), (71, ["critical"])])
def test_without_the_wait_the_share_of_empty_queues_decides(empty, severities):
    timeline = Timeline(1)
    for batch in range(100):
        counter(timeline, 0, "host queue", batch >= empty, batch)
    assert [finding.severity for finding in timeline.findings()] == severities


def test_a_full_cpu_is_healthy_for_a_job_that_computes_on_it_until_it_slows_the_job():
    def findings(extra, busy):
        timeline = Timeline(2).train(80, extra)
        for second in range(11):
            counter(timeline, 1, "cpu_busy_percent", busy(second), 1000 * second + 500)
        return brief(timeline.findings())

    slower = late(0.4, range(40, 80), ranks=[0, 1])
    assert findings(late(0), lambda second: 100) == []
    assert findings(slower, lambda second: 100) == [("slowdown", [], "forward")]
    assert findings(slower, lambda s: 40 if s < 4 else 100) == [("cpu_saturation", [1], "forward")]


@pytest.mark.parametrize(("ranks", "slow"), [(3, [0, 2]), (8, [1, 2, 3, 4, 5])])
def test_a_slow_majority_is_measured_by_the_fast(ranks, slow):
    timeline = Timeline(ranks).train(40, late(0.5, ranks=slow))
    assert brief(timeline.findings()) == [("straggler", slow, "forward")]


@pytest.mark.parametrize("turn", [1, 10])
def test_two_ranks_that_take_turns_are_found(turn):
    timeline = Timeline(2).train(
        60, lambda step, rank: {"forward": 99 * (step // turn % 2 == rank)}
    )
    assert brief(timeline.findings()) == [("straggler", [], "forward")]


def test_a_stall_of_all_ranks_is_a_hang_that_has_passed():
    (found,) = Timeline().train(60, late(0.998, [30], ranks=range(4))).findings()
    assert (found.kind, found.ranks, found.steps, found.holds) == ("hang", [], (30, 30), False)


@pytest.mark.parametrize(
    ("steps", "stalls"), [(6, [4]), (6, [1, 5]), (12, [4, 8]), (24, [8, 16]), (90, [30, 60])]
)
def test_a_large_share_of_waiting_for_data_counts_however_few_steps_have_it(steps, stalls):
    timeline = Timeline().train(steps, losing(dict.fromkeys(stalls, 1000), range(4), "data"))
    assert brief(timeline.findings()) == [("input_starvation", [0, 1, 2, 3], "data")]


@pytest.mark.parametrize("first", [0, 5], ids=["a job", "a profile"])
def test_a_loaders_start_in_the_first_step_is_no_starvation(first):
    timeline = Timeline().train(5, losing({0: 1000}, range(4), "data"))
    for events in timeline.events.values():
        events[:] = [each | {"step": each["step"] + first} for each in events]
    assert timeline.findings(imported=bool(first)) == []


def ahead_of_their_devices(loads):
    """`loads` has each rank's `data` span, in ms from when its device ends the step before."""
    timeline = Timeline(len(loads))
    ready = max(end for _, end in loads) + 60
    step_ms = ready + 5
    for step in range(40):
        at = step_ms * (step + 1)
        for rank, (start, end) in enumerate(loads):
            on_device = {"category": "device", "tid": 9}
            timeline.events[rank] += [
                span("data", at + start, at + end, step),
                span("data", at + start, at + end, step),  # the script's own, around the hook's
                span("step", at + start, at + end, step),
                span("device backward", at + end, at + step_ms, step, **on_device),
                collective(at + end + 60, at + step_ms, step, step, tid=10),
            ]
    timeline.now = step_ms * 42
    return brief(timeline.findings())


@pytest.mark.parametrize("lead_ms", [0, 20, 45, 65])
def test_of_equally_slow_loaders_none_is_late_because_another_host_is_ahead(lead_ms):
    loads = [(-65, 85), (-65 - lead_ms, 85 - lead_ms), (-65, 85)]
    assert ahead_of_their_devices(loads) == [("input_starvation", [0, 1, 2], "data")]


def test_a_slow_loader_is_named_though_its_peers_hosts_are_blocked_in_their_copies():
    assert ahead_of_their_devices([(-149, 1), (-65, 85), (-149, 1)]) == [("straggler", [1], "data")]


def test_a_slower_loader_is_named_beside_slow_ones_whose_hosts_keep_step_with_their_devices():
    assert ("straggler", [1], "data") in ahead_of_their_devices([(0, 40), (0, 90), (0, 40)])
