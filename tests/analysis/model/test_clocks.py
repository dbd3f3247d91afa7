from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from tests.support.simulation import plans
from tests.support.simulation.job import Simulation
from tests.support.timelines import MS, Timeline, collective, started, wait
from ticktrace_analysis.model import clock_sample, clocks
from ticktrace_analysis.model.clock_sample import ClockSample
from ticktrace_store.table import to_table


def estimate(rows):
    sample = ClockSample()
    for first in range(0, len(rows), 5000):
        sample.add(rows.slice(first, 5000))
    return sample.estimate()


def errors(plan, **clock):
    """By host: the worst error after alignment, and the stated bound."""
    rows, true = Simulation(plan, **clock).rows, Simulation(plan, 0, 0).rows
    found, (which, names) = estimate(rows), clocks.clock_names(rows)
    aligned, true_ns = (np.asarray(t["start_ns"]) for t in (clocks.apply(rows, found), true))
    reference = np.flatnonzero(which == names.index(next(iter(found))))
    ends = reference[[true_ns[reference].argmin(), true_ns[reference].argmax()]]
    drift = np.polyfit(true_ns[ends] - true_ns[ends[0]], (aligned - true_ns)[ends], 1)
    wrong = np.abs(aligned - true_ns - np.polyval(drift, true_ns - true_ns[ends[0]]))
    return {n: (wrong[which == at].max(), found[n].error_bound_ns) for at, n in enumerate(names)}


@pytest.mark.parametrize("steps", [1, 3, 40, 400])
@pytest.mark.parametrize("fault", ["healthy", "straggler"])
def test_with_offsets_of_ten_seconds_and_drift_clocks_agree_within_the_bound(steps, fault):
    for seed in range(3):
        plan = replace(plans.draw(seed, fault, 32, 1), steps=steps, onset=0)
        found = errors(plan, offset_seconds=5, drift_ppm=200)
        assert all(error <= bound + 2 for error, bound in found.values()), (plan, found)
        assert steps < 40 or max(error for error, _ in found.values()) < MS, (plan, found)


def test_a_host_goes_by_a_neighbour_or_else_stays_as_it_is():
    timeline, offsets = Timeline(4), [0, 5000, -3000, 777]
    for step in range(10):
        for pair in ([0, 1], [1, 2]):
            at = 10_000 + 100 * step + 10 * pair[0]
            for rank in pair:
                start = at + offsets[rank]
                timeline.events[rank].append(collective(start, start + 2, step, step, ranks=pair))
    timeline.events[3].append(collective(0, 2, 0, 0, name="broadcast"))
    batches = map(timeline.batch, range(4))
    rows = pa.concat_tables(to_table(b, np.arange(len(b.events))) for b in batches)
    found = estimate(rows.unify_dictionaries())
    assert [round(clock.offsets[0] / MS) for clock in found.values()] == [0, 5000, -3000, 0]
    first, second, third, alone = (clock.error_bound_ns for clock in found.values())
    assert (first, alone, 2 * MS <= second < third - MS) == (0, None, True)


def test_an_end_that_is_seen_only_at_a_late_wait_moves_no_clock():
    timeline = Timeline(2)
    for seq in range(40):
        for rank, offset in enumerate([0, 5000]):
            start = 100 * seq + offset
            is_late = rank == 1 and seq % 4 > 0
            end = start + (60 if is_late else 10)
            blocked = 0.005 if is_late else 5
            timeline.events[rank] += [started(start, end, 0, seq), wait(end - blocked, end, 0, seq)]
    batches = map(timeline.batch, range(2))
    rows = pa.concat_tables(to_table(batch, np.arange(len(batch.events))) for batch in batches)
    assert estimate(rows.unify_dictionaries())["h1"].offsets.tolist() == [5000 * MS] * 2


@pytest.mark.parametrize("has_seq", [True, False])
def test_a_sample_that_is_thinned_out_keeps_the_only_link_to_a_host(monkeypatch, has_seq):
    monkeypatch.setattr(clock_sample, "MAX_CALLS", 400)
    timeline, offsets = Timeline(3), [0, 5000, -3000]
    for step in range(4000):
        for pair in [[0, 1], [1, 2]] if step == 1234 else [[0, 1]]:
            for rank in pair:
                start = 10_000 + 100 * step + 10 * pair[0] + offsets[rank]
                seq = step if has_seq else None
                call = collective(start, start + 2, step, seq, group=f"g{pair[0]}", ranks=pair)
                timeline.events[rank].append(call)
    batches = map(timeline.batch, range(3))
    rows = pa.concat_tables(to_table(batch, np.arange(len(batch.events))) for batch in batches)
    found = estimate(rows.unify_dictionaries())
    assert [round(clock.offsets[0] / MS) for clock in found.values()] == offsets
    assert 50 < found["h1"].collectives <= 200
