"""Bus bandwidth, slow links, and reductions that are too many or have stopped."""

import pytest

from tests.support.resources import with_resources
from tests.support.timelines import Timeline, arguments, report_of, span

MB = 10**6
PAIRS = {"tp": [[0, 1], [2, 3]], "dp": [[0, 2], [1, 3]]}


def call(name, start, end, step, seq, size, group="world", ranks=None, **more):
    args = arguments(seq, group, ranks, bytes=size, **more)
    return span(name, start, end, step, category="collective", args=args)


def in_groups(groups, transfer_ms, steps=80, name="all_reduce", size=10 * MB, compute_ms=(90,) * 4):
    """Each rank computes, and then has one call in each of its groups in turn."""
    timeline = Timeline()
    for step in range(steps):
        start = timeline.now
        ready = [start + ms for ms in compute_ms]
        for rank in range(4):
            timeline.events[rank].append(span("backward", start, ready[rank], step))
        for group, sets in groups.items():
            for ranks in sets:
                end = max(ready[rank] for rank in ranks) + transfer_ms(step, ranks)
                for rank in ranks:
                    made = call(name, ready[rank], end, step, step, size, group, ranks)
                    timeline.events[rank].append(made)
                    ready[rank] = end
        timeline.now = max(ready) + 1
        for rank in range(4):
            timeline.events[rank].append(call("barrier", ready[rank], timeline.now, step, step, 0))
            timeline.events[rank].append(span("step", start, timeline.now, step))
    return timeline


WORLD = {"dp": [[0, 1, 2, 3]]}


@pytest.mark.parametrize(
    ("name", "bus_mb"),
    [
        ("all_reduce", 15),
        ("reduce_scatter", 7.5),
        ("all_gather", 30),
        ("all_to_all", 7.5),
        ("broadcast", 10),
    ],
)
def test_bus_bandwidth_is_as_nccl_tests_count_it(name, bus_mb):
    content = report_of(in_groups(WORLD, lambda *_: 10, name=name).job()).to_dict()
    (flow,) = content["bandwidth"]
    assert (flow["bytes"], flow["ranks"], flow["host_count"]) == (10 * MB, [0, 1, 2, 3], 4)
    rates = [flow["bus_bytes_per_second"], flow["best_bus_bytes_per_second"]]
    assert [*rates, *content["bandwidth_by_host"].values()] == pytest.approx(
        [bus_mb * 100 * MB] * 6
    )


def test_the_wait_for_a_small_last_bucket_is_that_of_the_large_one_before_it():
    timeline = Timeline(2)
    for step in range(60):
        at = timeline.now
        timeline.now = end = at + 50 + (10 if step < 30 else 60)
        awaited = arguments(2 * step + 1)
        for rank in range(2):
            timeline.events[rank] += [
                span("backward", at, end, step),
                call("all_reduce", at + 49, end - 1, step, 2 * step, 30 * MB, **{"async": True}),
                call("all_reduce", at + 50, end, step, 2 * step + 1, 300, **{"async": True}),
                span("wait all_reduce", at + 50, end, step, category="wait", args=awaited),
                span("step", at, end, step),
            ]
    (found,) = timeline.findings()
    assert (found.cause, found.evidence["bytes"]) == ("slow_link", 30 * MB)
    assert found.cost_seconds == pytest.approx(30 * 0.05, rel=0.1)


def test_buckets_that_queue_behind_each_other_are_not_slower_for_it():
    timeline = Timeline(2)
    for step in range(30):
        at = 100 * step
        for rank in range(2):
            timeline.events[rank] += [
                call(
                    "all_reduce",
                    at + n,
                    at + 10 * (n + 1),
                    step,
                    4 * step + n,
                    MB,
                    **{"async": True},
                )
                for n in range(4)
            ]
            timeline.events[rank].append(span("step", at, at + 100, step))
    timeline.now = 3000
    (flow,) = report_of(timeline.job()).to_dict()["bandwidth"]
    assert flow["bus_bytes_per_second"] == pytest.approx(100 * MB)


@pytest.mark.parametrize("onset", [0, 30])
def test_the_host_that_all_slow_groups_share_has_the_slow_link(onset):
    faulty = in_groups(PAIRS, lambda step, ranks: 30 if 3 in ranks and step >= onset else 5)
    (found,) = faulty.findings()
    assert (found.kind, found.cause) == ("communication", "slow_link")
    assert (found.ranks, found.hosts) == ([3], ["h3"])
    assert found.cost_seconds == pytest.approx(0.05 * (80 - max(onset, 1)))


def test_a_link_that_slows_after_a_dozen_steps_is_slower_than_its_past():
    (found,) = in_groups(WORLD, lambda step, ranks: 20 if step < 12 else 55).findings()
    assert (found.kind, found.cause, found.steps) == ("communication", "slow_link", (12, 79))


def test_a_slow_link_of_ranks_that_have_time_to_spare_is_no_finding():
    def transfer_ms(step, ranks):
        return 30 if ranks == [0, 1] else 5

    pairs = {"tp": PAIRS["tp"]}
    assert [each.cause for each in in_groups(pairs, transfer_ms).findings()] == ["slow_link"]
    behind_others = in_groups(pairs, transfer_ms, compute_ms=[90, 90, 130, 130])
    assert [each.kind for each in behind_others.findings()] == ["straggler"]


def test_a_slow_group_whose_hosts_cannot_be_told_apart_names_none():
    (found,) = in_groups(WORLD, lambda step, ranks: 40 if step >= 30 else 5).findings()
    assert (found.cause, found.ranks, found.hosts) == ("slow_link", [], [])
    assert (found.evidence["group_hosts"], "Drain" in found.advice) == (
        ["h0", "h1", "h2", "h3"],
        False,
    )


def test_a_host_whose_ports_count_errors_is_the_slow_one_of_its_group():
    timeline = in_groups(WORLD, lambda step, ranks: 40 if step >= 30 else 5)
    with_resources(timeline, lambda step, rank, _: {"link_errors": 3 * (rank == 1 and step >= 30)})
    (found,) = timeline.findings()
    assert (found.cause, found.hosts, found.evidence["link_errors"]) == ("slow_link", ["h1"], 150)


@pytest.mark.parametrize(
    ("before_ms", "during_ms", "hosts"),
    [
        ([0.1] * 4, [0.1, 0.2, 9, 0.1], ["h2"]),
        ([0.1] * 4, [0.1, 8, 9, 0.1], []),
        ([0.1, 0.1, 9, 0.1], [0.1, 0.1, 9, 0.1], []),
        ([0] * 4, [0, 0, 9, 0], []),
        ([0.01] * 4, [0.01, 0.01, 0.5, 0.01], []),
    ],
    ids=["one", "two", "always far", "the only one with TCP", "too short to matter"],
)
def test_a_host_whose_connections_have_all_slowed_is_the_slow_one(before_ms, during_ms, hosts):
    def round_trips(step, rank, _):
        return {"round_trip_ns": 1e6 * (during_ms if step >= 30 else before_ms)[rank]}

    timeline = in_groups(WORLD, lambda step, ranks: 40 if step >= 30 else 5)
    (found,) = with_resources(timeline, round_trips).findings()
    assert (found.cause, found.hosts) == ("slow_link", hosts)


def test_transfers_that_a_starved_rank_slows_are_not_the_links_fault():
    def starved(step, rank, sampled_ns):
        waits = dict.fromkeys(("throttled_ns", "threads_cpu_wait_ns"), 0.35 * sampled_ns)
        return waits if rank == 3 and step >= 30 else {}

    timeline = in_groups(PAIRS, lambda step, ranks: 30 if 3 in ranks and step >= 30 else 5)
    (found,) = with_resources(timeline, starved).findings()
    assert (found.ranks, found.cause, found.cost_seconds) == ([3], "cpu_throttled", 2.5)


def waiting_threads(ranks, onset):
    def waits(step, rank, sampled_ns):
        share = 0.8 if rank in ranks and step >= onset else 0.1
        return {"threads_cpu_wait_ns": share * sampled_ns, "cpu_ns": 0.15 * sampled_ns}

    return waits


@pytest.mark.parametrize("onset", [0, 30])
def test_a_rank_whose_threads_queue_is_named_though_it_delays_only_the_transfers(onset):
    timeline = in_groups(WORLD, lambda step, _: 45 if step >= onset else 5, size=1000)
    (found,) = with_resources(timeline, waiting_threads([3], onset)).findings()
    assert (found.ranks, found.cause) == ([3], "cpu_contention")


def test_a_rank_whose_threads_queue_is_not_named_while_it_has_time_to_spare():
    timeline = in_groups(WORLD, lambda *_: 45, size=1000, compute_ms=(90, 90, 90, 85))
    assert with_resources(timeline, waiting_threads([3], onset=0)).findings() == []


def test_transfers_that_slow_as_all_ranks_threads_queue_are_not_the_links_fault():
    timeline = in_groups(WORLD, lambda step, _: 45 if step >= 30 else 5)
    (found,) = with_resources(timeline, waiting_threads(range(4), onset=30)).findings()
    assert (found.ranks, found.cause) == ([], "cpu_contention")


@pytest.mark.parametrize(
    ("transfer_ms", "size", "kinds"),
    [(90, 10 * MB, ["communication"]), (40, 10 * MB, []), (90, 1000, [])],
)
def test_a_large_share_of_blocking_transfers_is_a_finding(transfer_ms, size, kinds):
    found = in_groups(WORLD, lambda *_: transfer_ms, size=size).findings()
    assert [(each.kind, each.ranks) for each in found] == [(kind, []) for kind in kinds]


def accumulating(sizes, name="all_reduce", steps=30):
    """`sizes(step)` has what is reduced after each backward pass of a step."""
    timeline = Timeline(2)
    seq = 0
    for step in range(steps):
        start = now = timeline.now
        events = []
        for size in sizes(step):
            events += [
                span("forward", now, now + 10, step),
                span("backward", now + 10, now + 30, step),
            ]
            now += 30
            if size:
                events.append(call(name, now, now + 15, step, seq, size))
                now += 15
                seq += 1
        timeline.now = now
        for rank in range(2):
            timeline.events[rank] += [*events, span("step", start, now, step)]
    return timeline


def test_gradients_that_are_reduced_in_every_microbatch_cost_all_but_the_last_reduction():
    (found,) = accumulating(lambda step: [MB] * 4).findings()
    assert (found.cause, found.ranks, found.evidence["microbatches"]) == ("redundant_sync", [], 4)
    assert found.cost_seconds == pytest.approx(29 * 3 * 0.015)


@pytest.mark.parametrize(
    ("sizes", "name"),
    [
        ([0, 0, 0, MB], "all_reduce"),
        ([MB, 2 * MB], "all_reduce"),
        ([MB] * 4, "reduce_scatter"),
        ([4] * 4, "all_reduce"),
    ],
    ids=["no_sync", "two models", "sharded gradients", "a loss"],
)
def test_other_reductions_between_backward_passes_are_no_finding(sizes, name):
    assert accumulating(lambda step: sizes, name).findings() == []


@pytest.mark.parametrize("afterwards", [0, 4, 4000], ids=["nothing", "the loss", "metrics"])
def test_ranks_that_stop_exchanging_gradients_are_found(afterwards):
    (found,) = accumulating(lambda step: [MB if step < 20 else afterwards], steps=45).findings()
    assert (found.cause, found.severity, found.ranks) == ("no_gradient_exchange", "critical", [])
    assert (found.steps, found.cost_seconds) == ((20, 44), 0)


def test_one_large_reduction_does_not_make_small_gradients_look_like_metrics():
    assert accumulating(lambda step: [MB if step == 10 else 4000], steps=45).findings() == []


def test_a_job_that_exchanges_every_so_many_steps_has_not_stopped():
    assert accumulating(lambda step: [0, MB * (step % 25 == 0)], steps=124).findings() == []
