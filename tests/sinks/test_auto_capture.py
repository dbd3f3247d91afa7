"""From a live finding to a plan, from a capture's spans to a result, and on into the finding."""

import json
from dataclasses import replace

import numpy as np
import pytest

import ticktrace_query
from tests.sinks.test_findings import findings, pieces, slow
from tests.sinks.test_incidents import keep, watch
from tests.sinks.test_prometheus import Harness
from tests.support.batches import converted, event
from tests.support.summaries import in_pieces, store
from tests.support.timelines import MS, Timeline, brief, collective, span, started
from ticktrace_analysis.live.capture_plans import CaptureExchange
from ticktrace_analysis.live.capture_results import compare
from ticktrace_analysis.live.self_times import Code, RankProfile
from ticktrace_schemas import codec
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.topics import Topic
from ticktrace_sinks.prometheus import PrometheusSink

TID = 7
NAME = "<script>é{0}</script>"


def planning(timeline, steps, is_active=True):
    harness, exchange = Harness(), CaptureExchange()
    harness.sink = PrometheusSink(clock=lambda: harness.now, captures=exchange)
    harness.sink.is_active = is_active
    return watch(timeline, 0, steps, harness), exchange


def test_a_straggler_is_captured_with_a_peer_and_a_slowdown_on_one_rank():
    def ranks(extra, **more):
        _, exchange = planning(Timeline().train(90, extra), 90, **more)
        return [[each.rank for each in plan.targets] for plan in exchange.plans()]

    assert ranks(slow(range(30, 90))) == [[2, 0]]
    assert ranks(lambda step, rank: {"forward": 80 * (step > 50)}) == [[0]]
    assert ranks(slow(range(20, 50))) == []  # It is over.
    assert ranks(lambda step, rank: {"forward": 80 * (step % 4 == rank)}) == []
    assert ranks(slow(range(30, 90)), is_active=False) == []


@pytest.mark.parametrize(
    ("ms", "expected"), [(100, [(3, True)]), (5000, [(1, False)]), (70_000, [])]
)
def test_the_longer_a_step_the_less_is_recorded(ms, expected):
    timeline = Timeline().train(40, lambda step, rank: {"forward": ms * (1 if rank == 2 else 0.5)})
    _, exchange = planning(timeline, 40)
    assert [(plan.step_count, plan.with_frames) for plan in exchange.plans()] == expected


def test_the_result_stays_with_its_incident_and_is_text_in_the_report(local):
    timeline = Timeline().train(300, slow(range(30, 200)))
    harness, exchange = planning(timeline, 90)
    (plan,) = exchange.plans()
    own = {Code("operator", NAME): 160 * MS, Code("operator", "same"): 90 * MS}
    peers = {Code("operator", NAME): 10 * MS, Code("operator", "same"): 88 * MS}
    exchange.deliver(plan.incident, compare({2: own, 0: peers}, (95, 96), 150 * MS))
    for first in (90, 100):
        findings(harness, pieces(timeline, first, first + 10))
    assert exchange.plans() == []

    keep(local, *watch(timeline, 110, 300, harness).incidents)
    store(local, in_pieces(timeline, 3000))
    local.command("sink", "traces", "--drain")  # It concludes the attempt.
    (finding,) = ticktrace_query.Traces(local.settings).job("job").findings()
    assert finding.details[-1] == (
        f"In a capture of steps 95-96, rank 2 spends more of each step than rank 0 in `{NAME}`"
        " (80 ms against 5.0 ms)."
    )
    code = {"kind": "operator", "name": NAME, "self_ms": 80, "peer_self_ms": 5}
    assert finding.evidence["capture"] == {"steps": [95, 96], "rank": 2, "peer": 0, "code": [code]}
    local.command("report", "--job=job", "--html=page.html")
    page = (local.folder / "page.html").read_text()
    assert ("&lt;script&gt;é{0}" in page, "<script>" in page) == (True, False)

    (value,) = codec.encode(Topic.STEPS, replace(plan.incident, capture='{"rank": "x"}'))
    with pytest.raises(BadRecord, match="capture"):
        codec.decode(Topic.STEPS, value)


def test_captured_steps_make_no_finding_and_add_to_no_cost():
    def train(extra, captured):
        def with_overhead(step, rank):
            overhead = 15_000 * (rank in (0, 2) and step in (*captured, max(captured) + 1))
            return extra(step, rank) | {"backward": overhead}

        return Timeline().train(100, with_overhead)

    def marked(timeline, captured):
        for step in captured:
            timeline.events[2].append(event("automatic capture", MS, kind="mark", step=step))
        return timeline

    captured = range(60, 63)
    assert brief(train(slow(()), captured).findings()) != []
    assert marked(train(slow(()), captured), captured).findings() == []
    (finding,) = marked(train(slow(range(30, 100)), captured), captured).findings()
    assert finding.cost_seconds == pytest.approx(0.05 * (70 - 4), rel=0.02)


def frame(name, start, end, tid=TID):
    return span(name, start, end, 0, category="python_function", tid=tid + (1 << 30))


def operator(name, start, end, category="cpu_op", tid=TID):
    return span(name, start, end, 0, category=category, tid=tid)


def self_ms(captured, own=()):
    profile = RankProfile()
    trainer = converted(span("step", 1, 1000, 0, tid=TID), *own)
    profile.add_trainer(trainer, np.arange(len(trainer.events)))
    for _ in range(2):  # The log may deliver a batch again.
        profile.add_capture(converted(*captured), np.arange(len(captured)))
    return {code.name: ns / MS for code, ns in profile.self_ns().items()}


def test_self_time_leaves_out_callees_and_a_built_in_counts_for_its_caller():
    assert self_ms(
        [
            frame("a.py(1): forward", 10, 110),
            frame("<built-in function sleep>", 10, 40),
            frame("<built-in method mm of type object at 0x7f12>", 50, 100),
            operator("aten::mm", 55, 95),
            operator("a label", 5, 60, category="user_annotation"),
            frame("<built-in method read of File object at 0x7f34>", 200, 207),
            frame("threading.py(1): wait", 10, 900, tid=8),
        ]
    ) == {"a.py(1): forward": 60, "aten::mm": 40, "<built-in method read of File object>": 7}


def test_waiting_for_ranks_or_for_the_device_is_nobodys_time():
    captured = [
        frame("a.py(1): reduce", 10, 110),
        operator("aten::item", 200, 300),
        operator("cudaStreamSynchronize", 201, 300, category="cuda_runtime"),
        operator("gemm", 20, 50, category="kernel", tid=9),
        operator("ncclDevKernel_AllReduce", 50, 300, category="kernel", tid=9),
    ]
    own = [collective(20, 90, 0, 1), collective(80, 100, 0, 2), started(10, 300, 0, 3)]
    assert self_ms(captured, own) == {"a.py(1): reduce": 20, "aten::item": 1, "gemm": 30}


def test_only_the_few_largest_differences_are_named_and_noise_is_none():
    def named(own, peers):
        by_rank = [{Code("frame", k): v * MS for k, v in each.items()} for each in (own, peers)]
        result = json.loads(compare(dict(enumerate(by_rank)), (5, 5), 1000 * MS))
        return [each["name"] for each in result["code"]]

    assert named({"a": 50, "b": 200, "c": 100, "d": 60}, {}) == ["b", "c", "d"]
    assert named({"a": 550, "b": 15, "c": 1}, {"a": 500, "c": 400}) == []
    assert len(*named({"x" * 10_000: 100}, {})) < 200
