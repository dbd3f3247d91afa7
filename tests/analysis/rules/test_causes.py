"""A finding's cause comes from its ranks' evidence, beside their peers' and their own past."""

import pytest

from tests.support.resources import GIB, with_resources
from tests.support.timelines import Timeline, counter
from ticktrace_schemas.resources import ThrottleReason

CULPRIT = 2
HEALTHY_GPU = {
    "device_clock_mhz": 1700,
    "device_throttle_reasons": ThrottleReason.POWER_CAP,
    "device_temperature_celsius": 60,
}
HOT_GPU = {
    "device_clock_mhz": 1100,
    "device_throttle_reasons": ThrottleReason.SOFTWARE_THERMAL | ThrottleReason.POWER_CAP,
    "device_temperature_celsius": 88,
}


def findings(phase, of_culprits, of_all=None, ranks=(CULPRIT,), onset=30, steps=80):
    """Some ranks lose a third of each step. A float is a share of the time, or a rate in 1/ns."""

    def is_faulty(step, rank):
        return rank in ranks and step >= onset

    def values(step, rank, sampled_ns):
        given = (of_all or {}) | (of_culprits if is_faulty(step, rank) else {})
        return {
            name: value * sampled_ns if isinstance(value, float) else value
            for name, value in given.items()
        }

    timeline = Timeline().train(steps, lambda step, rank: {phase: 50 * is_faulty(step, rank)})
    return with_resources(timeline, values, every=4).findings()


SIGNS = {
    "cpu_contention": ("backward", {"cpu_wait_ns": 0.35, "cpu_ns": 0.6}, {"cpu_wait_ns": 0.02}),
    "cpu_throttled": (
        "forward",
        {"throttled_ns": 0.33, "cpu_wait_ns": 0.33, "cpu_quota_millicores": 500},
        {},
    ),
    "memory_pressure": (
        "forward",
        {"major_faults": 400e-9, "disk_wait_ns": 0.3, "memory_used_bytes": 63 * GIB},
        {},
    ),
    "disk_io": ("data", {"workers_disk_wait_ns": 1.5, "workers_cpu_ns": 0.2}, {}),
    "device_throttled": ("backward", HOT_GPU, HEALTHY_GPU),
    "more_work": ("forward", {"input_elements": 1500}, {"input_elements": 1000}),
    "loader_too_slow": ("data", {"workers_cpu_ns": 2.0, "workers_disk_wait_ns": 0.2}, {}),
}


@pytest.mark.parametrize("onset", [0, 30])
@pytest.mark.parametrize("cause", SIGNS)
def test_a_late_rank_gets_the_cause_that_sets_it_apart_from_its_peers(cause, onset):
    (found,) = findings(*SIGNS[cause], onset=onset)
    assert (found.kind, found.ranks, found.cause) == ("straggler", [CULPRIT], cause)
    assert found.cost_seconds == pytest.approx(0.05 * (80 - max(onset, 1)), rel=0.1)


@pytest.mark.parametrize("cause", SIGNS)
def test_a_fault_of_all_ranks_gets_the_cause_that_sets_them_apart_from_their_past(cause):
    (found,) = findings(*SIGNS[cause], ranks=range(4))
    assert (found.cause, len(found.ranks) % 4) == (cause, 0)


@pytest.mark.parametrize("onset", [12, 16, 20])
def test_a_fault_of_all_ranks_that_begins_early_is_not_taken_for_their_past(onset):
    (found,) = findings(*SIGNS["memory_pressure"], ranks=range(4), onset=onset)
    assert (found.cause, found.steps) == ("memory_pressure", (onset, 79))


@pytest.mark.parametrize("cause", SIGNS)
def test_only_evidence_against_the_host_leads_to_advice_to_drain_it(cause):
    (found,) = findings(*SIGNS[cause])
    assert ("drain" in found.advice.lower()) == (cause in ("device_throttled", "cpu_contention"))


@pytest.mark.parametrize(
    "everywhere",
    [
        {},
        {"cpu_wait_ns": 0.4},
        HEALTHY_GPU,
        {"major_faults": 400e-9, "disk_wait_ns": 0.3},
        {"device_ecc_corrected": 1},
    ],
)
def test_what_the_peers_have_too_is_no_cause(everywhere):
    (found,) = findings("backward", {}, everywhere)
    assert (found.ranks, found.cause, "drain" in found.advice) == ([CULPRIT], "unknown", False)


@pytest.mark.parametrize(
    "slight",
    [{"cpu_wait_ns": 0.04}, {"input_elements": 1030}, {"device_clock_mhz": 1650}],
)
def test_a_sign_that_is_too_small_for_the_lost_time_is_no_cause(slight):
    (found,) = findings("backward", slight, HEALTHY_GPU | {"input_elements": 1000})
    assert found.cause == "unknown"


def test_a_rank_that_computes_more_on_a_busy_host_is_not_said_to_lack_a_cpu():
    more = {"cpu_ns": 0.6, "cpu_wait_ns": 0.4}
    (found,) = findings("forward", more, {"cpu_ns": 0.3, "cpu_wait_ns": 0.2})
    assert (found.ranks, found.cause) == ([CULPRIT], "unknown")


@pytest.mark.parametrize(
    ("errors", "cause"),
    [
        ({"device_xids": 1, "device_last_xid": 92}, "device_errors"),
        ({"device_ecc_uncorrected": 1}, "device_errors"),
        ({"device_ecc_corrected": 50}, "device_errors"),
        ({"device_xids": 1, "device_last_xid": 31}, "unknown"),
        ({"device_last_xid": 92}, "unknown"),
    ],
)
def test_a_devices_errors_count_unless_they_are_the_programs_or_are_old(errors, cause):
    (found,) = findings("backward", errors)
    assert (found.cause, "Drain" in found.advice) == (cause, cause != "unknown")


def test_a_low_power_limit_is_a_setting_and_no_reason_to_drain():
    (found,) = findings("backward", {"device_clock_mhz": 1100}, HEALTHY_GPU)
    assert (found.cause, "rain" in found.advice) == ("device_throttled", False)
    assert "Its GPU ran at 1,100 MHz, against 1,700 MHz on the other ranks." in found.details[-1]


def test_workers_that_start_in_each_epoch_are_told_from_workers_that_are_slow():
    def first_batch(step, rank, sampled_ns):
        return {"loader_starts": 1, "loader_start_ns": 700e6} if step % 15 == 0 else {}

    def slow_start():
        return Timeline(2).train(90, lambda step, rank: {"data": 700 * (step % 15 == 0)})

    (found,) = with_resources(slow_start(), first_batch).findings()
    assert (found.cause, found.evidence["loader_starts"]) == ("loader_restart", 5)
    assert "persistent_workers=True" in found.advice
    assert with_resources(slow_start()).findings()[0].cause == "loader_too_slow"


def test_a_quota_that_all_ranks_have_had_from_the_start_is_found():
    quota = {"throttled_ns": 0.3, "cpu_wait_ns": 0.3, "cpu_quota_millicores": 2000}
    (found,) = findings("forward", quota, ranks=range(4), onset=0)
    assert (found.kind, found.ranks, found.cause) == ("cpu_saturation", [], "cpu_throttled")


def test_a_quota_that_holds_up_only_the_loaders_workers_costs_nothing():
    assert findings("forward", {}, {"throttled_ns": 0.5}, ranks=()) == []


@pytest.mark.parametrize(("waiting", "kinds"), [(14.0, ["cpu_saturation"]), (1.5, [])])
def test_too_many_threads_are_a_finding_and_a_busy_host_is_none(waiting, kinds):
    load = {"threads_cpu_wait_ns": waiting, "cpu_wait_ns": 0.5, "cpu_ns": 0.9}
    found = findings("forward", {}, load, ranks=())
    assert [(each.kind, each.ranks) for each in found] == [(kind, []) for kind in kinds]


@pytest.mark.parametrize(("refaults", "cause"), [(400e-9, "memory_pressure"), (0, "disk_io")])
def test_pages_that_were_reclaimed_are_told_from_those_that_were_never_read(refaults, cause):
    faults = {"major_faults": 400e-9, "disk_wait_ns": 0.3, "refaults": refaults}
    (found,) = findings("forward", faults)
    assert (found.ranks, found.cause) == ([CULPRIT], cause)


def test_one_sample_that_finds_a_rank_in_a_read_is_no_slow_disk():
    def one_read(step, rank, sampled_ns):
        return {"disk_wait_ns": sampled_ns * (rank == CULPRIT and step == 43)}

    timeline = Timeline().train(
        52, lambda step, rank: {"forward": 20 * (rank == CULPRIT and step > 30)}
    )
    (found,) = with_resources(timeline, one_read, every=4).findings()
    assert (found.ranks, found.cause) == ([CULPRIT], "unknown")


def test_no_rank_is_named_for_a_quota_that_all_of_them_run_out_of():
    worst = {"throttled_ns": 0.33, "cpu_wait_ns": 0.33, "throttled_periods": 8e-9}
    everywhere = {"throttled_ns": 0.05, "cpu_wait_ns": 0.05, "throttled_periods": 4e-9}
    (found,) = findings("forward", worst, everywhere, onset=0)
    assert (found.ranks, found.cause) == ([], "cpu_throttled")
    (found,) = findings("forward", worst, {"throttled_periods": 1e-9}, onset=0)
    assert (found.ranks, found.cause) == ([CULPRIT], "cpu_throttled")


def test_ranks_that_starve_in_turns_on_one_disk_lose_each_steps_longest_wait():
    def starved(step, rank):
        return {"data": 100 * (step // 15 % 4 == rank and step % 2)}

    def reading(step, rank, sampled_ns):
        return {"workers_disk_wait_ns": 1.8 * sampled_ns}

    (found,) = with_resources(Timeline().train(60, starved), reading).findings()
    assert (found.kind, found.ranks, found.cause) == ("input_starvation", [0, 1, 2, 3], "disk_io")
    assert found.cost_seconds == pytest.approx(3, rel=0.1)


def test_stalls_that_thin_out_are_all_charged():
    stalls = [*range(20, 45), 49, 55, 62, 70, 78]
    timeline = Timeline().train(80, lambda step, rank: {"data": 60 * (step in stalls)})
    (found,) = timeline.findings()
    assert (found.steps, found.cost_seconds) == ((20, 78), pytest.approx(0.06 * 30, rel=0.05))


@pytest.mark.parametrize(("peers_wait", "ranks"), [(0.2, [CULPRIT]), (1.8, [0, 1, 2, 3])])
def test_ranks_whose_storage_is_as_slow_as_the_late_ranks_are_named_too(peers_wait, ranks):
    waits = ({"workers_disk_wait_ns": share} for share in (2.0, peers_wait))
    (found,) = findings("data", *waits)
    assert (found.ranks, found.cause) == (ranks, "disk_io")
    assert found.hosts == [f"h{rank}" for rank in ranks]


def test_workers_that_deliver_in_turn_are_too_slow_though_their_queue_is_seldom_empty():
    timeline = Timeline(2).train(80, lambda step, rank: {"data": 400 * (step % 8 == 7)})
    for step in range(80):
        for rank in range(2):
            counter(timeline, rank, "prefetch queue", 7 - step % 8, 150 * step, step)
    (found,) = timeline.findings()
    assert (found.cause, "more workers" in found.advice) == ("loader_too_slow", True)


def test_ranks_that_share_a_core_while_they_compile_have_only_that_finding():
    def compiling(step, rank):
        return {"compile": (100 if rank < 2 else 50) * (step % 2)}

    def waiting(step, rank, sampled_ns):
        return {"cpu_wait_ns": 0.22 * sampled_ns * (rank < 2), "cpu_ns": 0.25 * sampled_ns}

    timeline = Timeline().train(60, compiling)
    (found,) = with_resources(timeline, waiting, every=4).findings()
    assert found.cause == "recompilation"


@pytest.mark.parametrize(("refaults", "causes"), [(5000e-9, ["memory_pressure"]), (0, [])])
def test_ranks_that_have_all_thrashed_from_the_start_lose_their_wait_for_pages(refaults, causes):
    faults = {"major_faults": 5000e-9, "refaults": refaults, "disk_wait_ns": 0.3}
    found = findings("forward", {}, faults, ranks=())
    assert [(each.ranks, each.cause) for each in found] == [([], cause) for cause in causes]
    assert all(each.cost_seconds == pytest.approx(0.3 * 7.9, rel=0.05) for each in found)


def test_thrashing_that_has_slowed_the_job_is_charged_once():
    faults = {"major_faults": 5000e-9, "refaults": 5000e-9, "disk_wait_ns": 0.3}
    (found,) = findings("forward", faults, ranks=range(4))
    assert (found.cause, found.cost_seconds) == ("memory_pressure", pytest.approx(2.5, rel=0.05))


def test_a_fault_that_is_back_after_one_good_step_still_holds():
    def late(step, rank):
        return {"data": 50 * (rank == CULPRIT and step >= 20 and step not in (54, 55))}

    (found,) = Timeline().train(61, late).findings()
    assert (found.steps, found.holds) == ((20, 60), True)


@pytest.mark.parametrize(
    ("extra_ms", "cause", "is_sound"),
    [(45, "more_work", True), (150, "more_work", False), (300, "unknown", False)],
)
def test_a_rank_is_called_sound_only_if_its_work_explains_its_time(extra_ms, cause, is_sound):
    def inputs(step, rank, sampled_ns):
        return {"input_elements": 1400 if rank == CULPRIT else 1000}

    timeline = Timeline().train(40, lambda step, rank: {"forward": extra_ms * (rank == CULPRIT)})
    (found,) = with_resources(timeline, inputs).findings()
    assert (found.cause, "is sound" in found.advice) == (cause, is_sound)
