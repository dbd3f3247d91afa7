import io
import json
import random
import re
import struct
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.batches import converted, event
from tests.support.traces import assert_nested, parse_trace
from ticktrace_schemas.batch import concat
from ticktrace_schemas.rows import EventFlag, EventKind, StreamRole
from ticktrace_schemas.status import reports
from ticktrace_store.table import to_table
from ticktrace_store.traces import WRITERS, long_trace
from ticktrace_store.traces.slots import SlotFile
from ticktrace_store.traces.trace import Trace

EPOCH = 1_800_000_000_123_456_789


def written(batch, suffix=".json", missing=None):
    rows = to_table(batch, np.arange(len(batch.events)))
    streams = {report.stream: report for report in reports(batch)}
    WRITERS[suffix](Trace(rows, streams, missing or {}), file := io.BytesIO())
    return file.getvalue()


def written_in_slots(batch, cuts_ns, suffix=".json"):
    slot_file = SlotFile(io.BytesIO(), np.array(sorted(cuts_ns), np.int64))
    positions = np.arange(len(batch.events))
    parts = (to_table(batch, part) for part in np.array_split(positions, 3))
    outline = long_trace.sort_into(slot_file, parts)
    streams = {report.stream: report for report in reports(batch)}
    trace = Trace(outline, streams, slots=slot_file.slots(lambda done, total: None))
    WRITERS[suffix](trace, file := io.BytesIO())
    return file.getvalue()


def chrome(*events, **about):
    return parse_trace(written(converted(*events, **about)))


def with_flows(spans, flows):
    """Flows are (start, end), from thread 1 to thread 2."""
    made = [event("flow", start, end, tid=2) for start, end in flows]
    batch = converted(*made, *spans, event("other", tid=1, kind="flow_start"))
    batch.events["kind"][: len(flows)] = EventKind.FLOW
    peers = np.where(batch.events["kind"] == EventKind.FLOW, 0, batch.events["thread"])
    return type(batch)(
        batch.strings, batch.streams, batch.threads, batch.events.replace(peer_thread=peers)
    )


def test_times_have_three_exact_decimals_counted_from_the_base():
    data = written(
        converted(event("a", 5, 1006), event("b", 3_000_000_012, kind="mark"), origin_ns=EPOCH)
    )
    assert b'"dur":1.001,"ts":0.000' in data
    trace = parse_trace(data)
    assert [trace.ns(e) for e in trace.phase("X") + trace.phase("i")] == [
        EPOCH + 5,
        EPOCH + 3_000_000_012,
    ]


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 8), st.booleans()), max_size=25))
def test_any_spans_are_kept_and_nest_on_their_tracks(spans):
    trace = chrome(
        *(event("s", at, at + ns, flags=EventFlag.RANGE * aside) for at, ns, aside in spans)
    )
    assert_nested(trace)
    found = sorted((trace.ns(e), e["dur"] * 1000) for e in trace.phase("X"))
    assert found == sorted(span[:2] for span in spans)


SPANS = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 8), st.booleans()), max_size=12)


@given(st.lists(SPANS, min_size=2, max_size=3), st.sampled_from([30, 2**61]))
def test_a_threads_lanes_do_not_depend_on_other_threads_or_on_spans_long_before(threads, later):
    def lanes(*events):
        trace = chrome(*events)
        names = {e["tid"]: e["args"]["name"] for e in trace.phase("M", "thread_name")}
        return sorted((e["name"], names[e["tid"]]) for e in trace.phase("X"))

    runs = [
        [
            event(f"{n}", base + at, base + at + ns, tid=tid, flags=EventFlag.RANGE * aside)
            for n, (at, ns, aside) in enumerate(spans)
        ]
        for tid, spans in enumerate(threads, 1)
        for base in (0, later)
    ]
    assert lanes(*chain(*runs)) == sorted(chain(*(lanes(*run) for run in runs)))


@given(
    st.lists(SPANS, min_size=2, max_size=2),
    st.lists(st.tuples(st.integers(0, 28), st.integers(0, 28)), max_size=6),
    st.sets(st.integers(0, 28)),
)
def test_however_time_is_cut_spans_nest_and_each_flow_point_is_on_a_slice(threads, flows, cuts_ns):
    spans = [
        event("s", at, at + ns, tid=tid, flags=EventFlag.RANGE * aside)
        for tid, own in enumerate(threads, 1)
        for at, ns, aside in own
    ]
    batch = with_flows(spans, [sorted(flow) for flow in flows])
    trace, whole = parse_trace(written_in_slots(batch, cuts_ns)), parse_trace(written(batch))
    assert_nested(trace)
    for phase in "Xisf":
        found, expected = (
            sorted((each.ns(e), e.get("dur"), e.get("id")) for e in each.phase(phase))
            for each in (trace, whole)
        )
        assert found == expected
    for point in trace.phase("s") + trace.phase("f"):
        on_track = [e for e in trace.phase("X") + trace.phase("i") if e["tid"] == point["tid"]]
        assert any(0 <= point["ts"] - e["ts"] < e.get("dur", 0.0001) for e in on_track)


def test_a_process_has_the_title_of_a_role_that_only_a_later_slot_says():
    role = event("task", 50, 60, category="role", args='{"role":"rollout","index":1}')
    others = [event("a", 0, 1), event("b", 2, 3), role, event("mine", 70, category="role")]
    trace = parse_trace(written_in_slots(converted(*others, role=StreamRole.WORKER), [10]))
    (process,) = trace.phase("M", "process_name")
    assert process["args"]["name"].startswith("rollout 1 (")


@pytest.mark.parametrize(
    "texts",
    [
        ['{"a":1} {"b":2}'],
        ['{"a":1}\n{"b":2}', '{"a":[{"b":2}', '{"c":3}]}'],
        ['{"a":1}\n{"b":2}', '{"a":"}', '{"}'],
    ],
)
def test_arguments_that_are_json_only_in_pieces_or_together_are_shown_as_text(texts):
    trace = chrome(*(event("a", at, args=text) for at, text in enumerate(texts)))
    assert [e["args"] for e in trace.phase("X")] == [{"text": text} for text in texts]


def test_spans_that_nest_stay_on_their_thread_and_a_range_does_not_push_them_off():
    trace = chrome(
        *(
            event("range", 0, 15, flags=EventFlag.RANGE),
            event("step", 10, 20),
            event("forward", 10, 12),
        )
    )
    names = {e["tid"]: e["args"]["name"] for e in trace.phase("M", "thread_name")}
    assert {e["name"]: names[e["tid"]] for e in trace.phase("X")} == {
        "step": "thread-1",
        "forward": "thread-1",
        "range": "thread-1 (overlap 1)",
    }


def test_step_and_unfinished_join_the_users_arguments_without_replacing_any():
    trace = chrome(
        event("a", step=3, args='{"step":"mine"}', flags=EventFlag.UNFINISHED),
        event("b", args="{oops"),
    )
    assert [e["args"] for e in trace.phase("X")] == [
        {"step": 3, "user_step": "mine", "unfinished": True},
        {"text": "{oops"},
    ]


def test_a_flow_is_one_s_and_one_f_and_a_half_outside_any_span_gets_a_mark():
    trace = parse_trace(written(with_flows([event("sender", 0, 10)], [(5, 20), (5, 30)])))
    points = [[(e["id"], e["tid"], trace.ns(e)) for e in trace.phase(phase)] for phase in "sf"]
    assert points == [[(1, 1, 5), (2, 1, 5)], [(1, 2, 20), (2, 2, 30)]]
    assert [(e["tid"], trace.ns(e)) for e in trace.phase("i")] == [(2, 20), (2, 30)]


def test_processes_with_the_same_pid_on_two_hosts_stay_apart():
    batches = [converted(event(), stream=n, rank=n, host=f"h{n}", role=1) for n in (1, 2)]
    for batch in batches:
        batch.threads["pid"] = 7
    trace = parse_trace(written(concat(batches)))
    assert len({e["pid"] for e in trace.phase("X")}) == 2
    names = [e["args"]["name"] for e in trace.phase("M", "process_name")]
    assert names == ["rank 1 (h1, pid 7)", "rank 2 (h2, pid 7)"]


def with_text_everywhere(text):
    args = json.dumps({text: [text], "last": text})
    odd_args = json.dumps({"step": text})
    events = event(text, 0, 1, category=text, args=args), event("odd", 2, 3, step=1, args=odd_args)
    return written(converted(*events, host=text, role=1))


@given(st.text('\\"a', min_size=1))
def test_no_string_ends_in_a_bare_backslash_and_every_text_is_kept(text):
    data = with_text_everywhere(text)
    first, odd = parse_trace(data).phase("X")
    assert (first["name"], first["cat"]) == (text, text)
    assert first["args"] == {text: [text], "last": text}
    assert odd["args"] == {"step": 1, "user_step": text}
    strings = re.findall(rb'"(?:[^"\\]|\\.)*"', data)
    assert [string for string in strings if string.endswith(b'\\"')] == []


@pytest.mark.slow
def test_perfetto_opens_a_trace_whose_texts_end_in_a_backslash(perfetto, tmp_path):
    (path := tmp_path / "trace.json").write_bytes(with_text_everywhere("data\\"))
    assert perfetto.query(path, "select count(*) as n from slice") == [[{"n": 2}]]


def test_loss_is_shown():
    trace = parse_trace(written(converted(event(), dropped=4), missing={f"{1:016x}": 2}))
    assert [e["args"] for e in trace.phase("i", "events lost")] == [{"dropped": 4, "missing": 2}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "in_slots"),
    [*((each, False) for each in WRITERS), (".json", True), (".pftrace", True)],
)
def test_perfetto_keeps_every_slice_flow_and_value_of_a_tangled_trace(
    perfetto, tmp_path, suffix, in_slots
):
    pick = random.Random(1).randrange
    spans = [(pick(300), pick(12), 1 + pick(2), pick(4) == 0) for _ in range(600)]
    flows = [(at := pick(400), at + pick(5)) for _ in range(200)]
    name, args = 'q"\\\n é😀', {"text": "a 😀", "int": -3, "real": 0.5, "on": True, "list": [1]}
    strange = {"": None, "big": 2**70, "😀": [[], {"\0": "😀"}], "tiny": 1e-300, "u64": 2**64 - 1}
    numbers = [struct.unpack("Q", struct.pack("d", v))[0] for v in (1.5, -1e300, np.nan, np.inf)]
    others = [
        *(
            event("span", at, at + ns, tid=tid, flags=EventFlag.RANGE * r)
            for at, ns, tid, r in spans
        ),
        *(event("loss", 500 + n, kind="counter", payload=bits) for n, bits in enumerate(numbers)),
        event("\0\x1b\x7f\u2028", 700, 701, category="\0", args=json.dumps(strange)),
        event("", 702, 703, args='{"lone":"\\ud800"}'),
        event(name, 600, 601, args=json.dumps(args)),
    ]
    batch = with_flows(others, flows)
    data = written_in_slots(batch, range(0, 700, 3), suffix) if in_slots else written(batch, suffix)
    (path := tmp_path / f"trace{suffix}").write_bytes(data)
    slices, flow_count, counters, odd = perfetto.query(
        path,
        "select count(*) as n, sum(dur) as ns from slice where name = 'span'",
        "select count(*) as n from flow",
        "select value from counter order by ts",
        "select name, flat_key, display_value from slice join args using (arg_set_id)"
        " where ts = 600",
    )
    assert slices == [{"n": len(spans), "ns": sum(span[1] for span in spans)}]
    assert (flow_count, counters) == ([{"n": len(flows)}], [{"value": 1.5}, {"value": -1e300}])
    shown = {row["flat_key"].partition(".")[2]: row["display_value"] for row in odd}
    assert {row["name"] for row in odd} == {name}
    assert shown.items() >= {"text": "a 😀", "int": "-3", "real": "0.5", "on": "true"}.items()
