import random
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.batches import converted, delivered, event, plain
from ticktrace_processors.pair import Pair, PairLimits
from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.messages import Flush, Sweep, Tick
from ticktrace_schemas.rows import EventFlag
from ticktrace_schemas.topics import Topic

GRACE, WINDOW = 5000, 300_000
_numbers = count(1)


def half(kind, ns, key="k", flags=0, name="flow", **stream):
    number = next(_numbers)
    made = event(name, ns, kind=f"flow_{kind}", key=key, flags=flags, payload=number)
    return converted(made, first=number, **stream)


class Run:
    def __init__(self, max_halves=1000, always_on=True):
        self.step = Pair(1, 1, 1, PairLimits(GRACE / 1000, WINDOW / 1000, max_halves, always_on))
        self.log, self.outputs, self.sweeps = [], [], []
        self.now, self.converting = 0, True

    def at(self, time_ms, *messages):
        """Time passes with ticks, as it does while the log works."""
        while time_ms - self.now > 10_000:
            self.after_silence(self.now + 10_000, Tick())
        return self.after_silence(time_ms, *(messages or [Tick()]))

    def after_silence(self, time_ms, *messages):
        self.now, waiting = time_ms, list(messages)
        while waiting:
            self.log.append(delivered(Topic.HALVES, waiting.pop(0), len(self.log), time_ms))
            for output in self.step.process(self.log[-1:]):
                if output.topic == Topic.RAW:
                    self.sweeps.append(output.message)
                else:
                    self.outputs.append(output)
            if self.converting:
                waiting, self.sweeps = waiting + self.sweeps, []
        return self

    @property
    def rows(self):
        return [
            row for o in self.outputs if isinstance(o.message, Batch) for row in plain(o.message)
        ]

    @property
    def flows(self):
        return sorted((row["start_ns"], row["start_ns"] + row["duration_ns"]) for row in self.rows)

    def count(self, metric, *labels):
        return next(s.value for s in self.step.samples() if s[:2] == (metric, labels))


def test_a_flow_is_identified_by_its_end_and_names_its_start():
    start, end = half("start", 10, stream=1, rank=3), half("end", 25, stream=2, rank=4)
    (flow,) = Run().at(0, start, end).at(GRACE).rows
    assert flow.items() >= {"kind": "flow", "start_ns": 10, "duration_ns": 15, "flags": 0}.items()
    assert (flow["stream"], flow["rank"], flow["index"]) == (2, 4, plain(end)[0]["link"])
    assert (flow["peer_stream"], flow["peer_rank"], flow["link"]) == (
        1,
        3,
        plain(start)[0]["index"],
    )


def test_end_before_start_still_pairs_and_is_flagged():
    run = Run().at(0, half("end", 5), half("start", 20), half("start", 9)).at(GRACE)
    assert (run.flows, run.rows[0]["flags"]) == ([(9, 5)], EventFlag.SKEWED)


@given(
    st.lists(st.tuples(st.booleans(), st.integers(0, 9), st.sampled_from("ab")), max_size=12),
    st.data(),
)
def test_within_the_grace_neither_order_nor_batch_boundaries_matter(halves, data):
    expected = []
    for is_end, ns, key in halves:
        starts = [at for other_is_end, at, other in halves if not other_is_end and other == key]
        if is_end and starts:
            expected.append((max((at for at in starts if at <= ns), default=min(starts)), ns))
    waiting = [half("end" if is_end else "start", ns, key) for is_end, ns, key in halves]
    waiting, run, now = data.draw(st.permutations(waiting)), Run(), 0
    while waiting:
        size, now = data.draw(st.integers(1, 4)), data.draw(st.integers(now, GRACE - 1))
        run.at(now, concat(waiting[:size]))
        waiting = waiting[size:]
    assert run.flows == []
    assert run.at(2 * GRACE).flows == sorted(expected)


def test_an_end_waits_the_window_for_a_start_and_then_the_grace_for_a_better_one():
    run = Run().at(0, half("end", 50)).at(200_000, half("start", 10)).at(204_000, half("start", 40))
    assert run.at(205_000).flows == [(40, 50)]


def test_one_start_serves_ends_until_the_window_closes():
    run = Run().at(0, half("start", 1)).at(10, half("end", 2)).at(WINDOW - 1, half("end", 3))
    run.at(WINDOW).at(WINDOW + 1, half("end", 4)).at(3 * WINDOW)
    assert run.flows == [(1, 2), (1, 3)]
    assert [run.count(metrics.HALVES_UNPAIRED, which) for which in ("start", "end")] == [0, 1]
    assert (run.count(metrics.HALVES_HELD), run.step.oldest_held_offset(0)) == (0, None)


def test_a_start_that_is_delivered_twice_is_one_start():
    start = half("start", 1)
    run = Run().at(0, start, start, half("start", 1, "alone"), half("end", 2)).at(2 * WINDOW)
    assert (run.flows, run.count(metrics.HALVES_UNPAIRED, "start")) == ([(1, 2)], 1)


@pytest.mark.parametrize(
    ("flags", "other", "pairs"),
    [
        (0, {"stream": 2, "rank": 1}, True),
        (0, {"job": "another"}, False),
        (0, {"attempt": "2"}, False),
        (0, {"name": "another"}, False),
        (EventFlag.RANK_SCOPE, {"stream": 2}, True),
        (EventFlag.RANK_SCOPE, {"stream": 2, "rank": 1}, False),
        (EventFlag.STREAM_SCOPE, {}, True),
        (EventFlag.STREAM_SCOPE, {"stream": 2}, False),
    ],
)
def test_halves_pair_only_within_their_scope(flags, other, pairs):
    run = Run().at(0, half("start", 1, flags=flags), half("end", 2, flags=flags, **other))
    assert run.at(GRACE).flows == [(1, 2)] * pairs


def test_a_relay_never_pairs_with_itself_or_a_later_relay_at_the_same_time():
    relays = [half(kind, 5, flags=EventFlag.RELAY) for _ in range(2) for kind in ("end", "start")]
    first, last = half("start", 1), half("end", 9)
    assert Run().at(0, *relays, first, last).at(GRACE).flows == [(1, 5), (5, 5), (5, 9)]
    assert Run().at(0, *relays[:2]).at(2 * WINDOW).flows == []


def test_a_flush_skips_the_grace_for_its_job_once_every_part_is_in():
    run = Run().at(0, half("start", 1), half("end", 2), half("end", 3, "alone"))
    run.at(0, half("start", 7, job="other"), half("end", 8, job="other"), Flush("f", "job", 0, 2))
    assert run.outputs == []
    assert run.at(1, Flush("f", "job", 1, 2)).flows == [(1, 2)]
    assert run.outputs[-1].message == Flush("f", "job", 0, 1)
    run.outputs += run.at(2, half("start", 0, "alone")).step.drain()
    assert run.flows == [(0, 3), (1, 2), (7, 8)]


def test_a_successor_rebuilds_from_the_held_offset_whatever_the_wall_clock_says():
    run = Run().at(0, half("start", 1, "old")).at(WINDOW - 1, half("start", 2)).at(WINDOW)
    assert run.log[run.step.oldest_held_offset(0)].time_ms == WINDOW - 1
    successor = Run()
    successor.now = WINDOW
    for delivery in run.log[run.step.oldest_held_offset(0) :]:
        delivery.is_repeat = True
        successor.step.process([delivery])
    assert successor.at(WINDOW + 1, half("end", 3)).at(WINDOW + 1 + GRACE).flows == [(2, 3)]


def test_an_outage_of_the_log_does_not_use_up_the_window():
    run = Run().at(0, half("start", 1)).after_silence(10 * WINDOW, Tick())
    assert run.at(10 * WINDOW + 60_000, half("end", 2)).at(11 * WINDOW).flows == [(1, 2)]


@pytest.mark.parametrize("always_on", [True, False])
def test_where_workers_come_and_go_the_time_between_them_counts(always_on):
    run = Run(always_on=always_on)
    run.step.process([delivered(Topic.HALVES, half("start", 1), is_repeat=True)])
    assert run.after_silence(10 * WINDOW, Tick()).count(metrics.HALVES_HELD) == always_on


def test_a_start_is_held_for_as_long_as_its_end_may_be_waiting_for_convert():
    run = Run()
    run.converting = False
    run.at(0, half("start", 1), half("start", 1, "alone")).at(3 * WINDOW, half("end", 2))
    assert run.count(metrics.HALVES_HELD) == 3
    run.converting = True
    assert run.at(3 * WINDOW + 1).flows == [(1, 2)]
    assert (run.count(metrics.HALVES_HELD), run.count(metrics.HALVES_UNPAIRED, "start")) == (1, 1)


def test_a_sweep_lets_go_only_when_it_is_back_from_every_partition_of_raw():
    run = Run().at(0, half("start", 1)).at(1, Sweep(0, 1, 0, 2), Sweep(0, 1, 0, 2))
    assert run.step.oldest_held_offset(0) == 0
    assert run.at(2, Sweep(0, 1, 1, 2)).step.oldest_held_offset(0) is None


def test_a_flood_of_starts_stays_under_the_cap_and_is_counted():
    run = Run(max_halves=10).at(0, half("start", 1), half("end", 2))
    run.at(1, *(half("start", 1, str(n)) for n in range(50)))
    # The end has its verdict as its start goes, so only starts are let go early.
    assert (run.count(metrics.HALVES_HELD), run.count(metrics.HALVES_EVICTED)) == (10, 41)
    assert run.flows == [(1, 2)]


def many(kind, keys, ns=1, **stream):
    """One batch, with a half for each of these keys."""
    numbers = [next(_numbers) for _ in keys]
    events = [
        event("flow", ns, kind=f"flow_{kind}", key=str(key), payload=number)
        for key, number in zip(keys, numbers, strict=True)
    ]
    return converted(*events, first=numbers[0], **stream)


@pytest.mark.parametrize("key_count", [2, 40, 400])
def test_each_end_takes_the_best_start_that_came_before_its_grace_was_over(key_count):
    chance = random.Random(key_count)
    run = Run(max_halves=10_000)
    sent = {"start": [], "end": []}
    for now in range(0, 100_000, 1000):
        batches = []
        for _ in range(chance.choice([1, 3, 30])):
            kind = chance.choice(["start", "end"])
            key = str(chance.randrange(key_count))
            ns = chance.randrange(-500, 500)
            sent[kind].append((key, ns, now))
            batches.append(half(kind, 0, key, origin_ns=ns))
        run.at(now, concat(batches))

    expected = []
    for key, ns, came in sent["end"]:
        starts = [(at, its_came) for its_key, at, its_came in sent["start"] if its_key == key]
        if starts:
            due = max(came, starts[0][1]) + GRACE
            times = [at for at, its_came in starts if its_came < due]
            expected.append((max((at for at in times if at <= ns), default=min(times)), ns))
    assert run.at(3 * WINDOW).flows == sorted(expected)
    assert run.count(metrics.HALVES_UNPAIRED, "end") == len(sent["end"]) - len(expected)


def test_a_relays_grace_begins_with_the_first_start_that_is_not_its_own():
    relay = concat([half(kind, 50, flags=EventFlag.RELAY) for kind in ("end", "start")])
    run = Run().at(0, relay).at(GRACE - 1, half("start", 10)).at(GRACE + 1, half("start", 40))
    assert run.at(2 * GRACE).flows == [(40, 50)]


def test_an_end_that_has_had_its_verdict_no_longer_counts_against_the_cap():
    run = Run(max_halves=650)
    for turn in range(5):
        keys = range(100 * turn, 100 * turn + 100)
        run.at(turn * GRACE, many("start", keys), many("end", [*keys, "alone"], ns=2))
    assert len(run.at(6 * GRACE).flows) == 500
    assert (run.count(metrics.HALVES_HELD), run.count(metrics.HALVES_EVICTED)) == (505, 0)
    assert len(run.at(6 * GRACE, half("start", 1, "alone")).at(7 * GRACE).flows) == 505


def test_flows_name_their_starts_threads_however_many_threads_come_and_go():
    run = Run(max_halves=280)
    for first in range(0, 100, 20):
        ranks = range(first, first + 20)
        run.at(0, concat([half("start", 1, str(n), stream=n, rank=n) for n in ranks]))
    run.at(0, many("end", range(100), ns=2, stream=1000)).at(GRACE)
    peers = {int(row["key"]): (row["peer_stream"], row["peer_rank"]) for row in run.rows}
    assert peers == {n: (n, n) for n in range(100)}
