"""Step numbers that begin again are different steps."""

import random
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.batches import event
from tests.support.timelines import MS, Timeline, brief, opened, span
from ticktrace_analysis.model.step_order import StepOrder

STEP = np.dtype([(name, "i8") for name in ("rank", "start", "end", "step")])
PASSES = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 30)), min_size=1, max_size=6)


def numbered(passes):
    return [number for first, count in passes for number in range(first, first + count)]


def places_by_rank(numbers, firsts, offsets_ns, seed, seen_from_start):
    """Feeds the ranks' steps in pieces of any size. A step takes 10 s."""
    order, chance, found = StepOrder(), random.Random(seed), [{} for _ in firsts]
    pieces = []
    for rank, first in enumerate(firsts):
        while first < len(numbers):
            stop = min(first + chance.randint(1, 40), len(numbers))
            pieces.append((first, rank, stop))
            first = stop
    for first, rank, stop in sorted(pieces):
        starts = np.arange(first, stop) * 10**10 + offsets_ns[rank]
        rows = [
            (rank, s, s + 10**10 - 9, n) for s, n in zip(starts, numbers[first:stop], strict=True)
        ]
        steps = np.array(rows, STEP)
        order.add(steps, seen_from_start)
        places = order.places(steps["rank"], steps["step"], steps["start"] + 5)
        found[rank] |= dict(zip(range(first, stop), places.tolist(), strict=True))
    return order, found


@given(PASSES, st.integers(0, 100))
def test_every_step_has_a_place_of_its_own_on_all_ranks_whatever_their_clocks(passes, seed):
    numbers = numbered(passes)
    order, found = places_by_rank(numbers, [0, 0, 0], [0, 10**15, -(10**9)], seed, {0, 1, 2})
    places = list(found[0].values())
    assert found[0] == found[1] == found[2]
    assert places == sorted(set(places))
    assert [order.number(place) for place in places] == numbers


@given(st.integers(2, 20), st.lists(st.integers(0, 50), min_size=3, max_size=3), st.integers(0, 99))
def test_ranks_that_are_first_seen_in_different_epochs_fall_into_step(length, firsts, seed):
    numbers = [step % length for step in range(100)]
    _, found = places_by_rank(numbers, firsts, [0, 10**8, -(10**8)], seed, set())
    for step in range(max(firsts) + length + 1, 100):
        assert found[0][step] == found[1][step] == found[2][step] > found[0][step - 1]


def renumbered(timeline, number):
    for events in timeline.events.values():
        for each in events:
            each["step"] = number(each["step"])
    return timeline


def test_a_straggler_in_the_last_epoch_is_named_with_the_jobs_own_step_numbers():
    slow = lambda step, rank: {"forward": 50} if rank == 1 and step >= 165 else {}  # noqa: E731
    timeline = renumbered(Timeline().train(200, slow), lambda step: step % 40)
    job = timeline.job()
    (finding,) = timeline.findings()
    assert (len(job.history.times()), np.median(job.times.step_ns)) == (200, 100 * MS)
    assert (finding.ranks, finding.steps, finding.evidence["pass"]) == ([1], (5, 39), 5)
    assert "since step 5:" in finding.summary
    assert (finding.example, finding.example_ns) == ((5, 14), (16_000 * MS, None))


def test_noise_at_the_end_of_an_epoch_does_not_move_the_example_of_a_fault_in_the_next():
    def slow(step, rank):
        late_ms = 200 if step >= 120 else 10 if step == 119 else 0
        return {"forward": late_ms} if rank == 1 else {}

    (finding,) = renumbered(Timeline().train(160, slow), lambda step: step % 40).findings()
    assert (finding.steps, finding.evidence["pass"], finding.example) == ((0, 39), 4, (0, 9))


def test_steps_that_a_resume_repeats_or_that_share_a_number_are_not_added_up():
    for number in (lambda step: step if step < 50 else step - 20, lambda step: step // 4):
        times = renumbered(Timeline().train(80), number).job().history.times()
        assert times.numbers.tolist() == [number(step) for step in range(80)]
        assert set(times.step_ns.tolist()) == {100 * MS}


def test_a_device_span_that_runs_into_the_next_epoch_stays_in_its_own_step():
    timeline = Timeline(1)
    for at in range(6):
        timeline.events[0] += [span("step", 10 * at, 10 * at + 10, at % 3)]
        late = 10 * at + 12
        timeline.events[0] += [
            span("device forward", late, late + at + 1, at % 3, category="device")
        ]
    history = timeline.job().history
    waiting = history.order.places(
        np.zeros(6, int), np.arange(6) % 3, (10 * np.arange(6) + 12) * MS
    )
    assert waiting.tolist() == history.times().steps.tolist()


def test_ranks_stay_in_step_when_only_one_numbers_its_evaluation():
    timeline = Timeline(2).train(90, lambda step, rank: {"forward": 50 * rank * (step >= 50)})
    between = [span("step", 3000 + n / 10, 3000.05 + n / 10, n) for n in range(3)]
    for each in timeline.events[0]:
        if each["step"] >= 30 and each["start"] == 3000 * MS:
            each["start"] += MS // 2
    timeline.events[0][180:180] = between
    timeline.events = dict(sorted(timeline.events.items()))
    assert brief(timeline.findings()) == [("straggler", [1], "forward")]


def test_a_hang_and_a_nan_in_the_first_step_of_an_epoch_are_in_that_step():
    timeline = renumbered(Timeline(2).train(60), lambda step: step % 30)
    args, nan = '{"max":"NaN","min":"NaN"}', 0x7FF8 << 48
    probe = event("loss", 6001 * MS, kind="probe", step=0, payload=nan, args=args)
    timeline.events[1].append(probe)
    still = {"state": "running", "seen_ns": 60_000 * MS, "step": 0}
    waiting = opened("all_reduce", 6090, 0, '{"group":"world","seq":60,"ranks":null}')
    found = timeline.findings(
        {
            0: still | {"open_spans": [opened("step", 6000, 0), waiting]},
            1: still | {"open_spans": [opened("step", 6000, 0), opened("forward", 6002, 0)]},
        }
    )
    assert [(f.kind, f.ranks, f.steps, f.evidence["pass"]) for f in found] == [
        ("hang", [1], (0, 0), 3),
        ("non_finite", [1], (0, 0), 3),
    ]


@pytest.mark.parametrize("has_phases", [True, False])
def test_an_evaluation_with_steps_of_its_own_is_not_the_measure_of_training(has_phases):
    timeline, now = Timeline(1), 0
    for _, (count, took) in product(range(4), [(40, 20), (60, 10)]):
        for step in range(count):
            if has_phases and took == 20:
                timeline.events[0].append(span("backward", now + 10, now + took, step))
            timeline.events[0].append(span("step", now, now + took, step))
            now += took
    assert timeline.findings() == []
