import gzip
import json
import re
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ticktrace_importers import json_stream
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import EventFlag

SPANS = [
    {
        "ph": "X",
        "name": "é",
        "cat": "op",
        "pid": 1,
        "tid": 2,
        "ts": 10,
        "dur": 2.5,
        "args": {"a": 1},
    },
    {"ph": "X", "name": "b", "pid": 1, "tid": 2, "ts": 11.001, "dur": 1},
]
ARRAY = json.dumps(SPANS, indent=1, ensure_ascii=False)


def brief(events, *columns):
    return [tuple(event[column] for column in columns) for event in events]


@pytest.mark.parametrize(
    "content",
    [
        ARRAY,
        ARRAY[:-1],
        ARRAY[:-2] + ",\n",
        ARRAY[:-2] + ",]",
        ARRAY.replace("\n", "\r\n").encode("utf-8-sig"),
        ARRAY.encode("utf-16"),
        gzip.compress(ARRAY.encode(), mtime=0),
        '{"before": {"traceEvents": 1}, "traceEvents": ' + ARRAY + ', "after": [1.5],}',
        "\n".join(map(json.dumps, SPANS)),
        "\r\n".join(map(json.dumps, SPANS)).replace("}", ",}"),
        json.dumps([{k: str(v) if k != "args" else v for k, v in span.items()} for span in SPANS]),
    ],
    ids=[
        "array",
        "unclosed",
        "comma",
        "closed-comma",
        "windows",
        "utf16",
        "gzip",
        "object",
        "lines",
        "inner-commas",
        "strings",
    ],
)
@pytest.mark.parametrize("chunk", [7, 1 << 20])
def test_every_way_of_saving_a_trace_reads_the_same(load, monkeypatch, content, chunk):
    monkeypatch.setattr(json_stream, "_CHUNK_BYTES", chunk)
    assert brief(
        load(content), "name", "category", "pid", "tid", "start_ns", "duration_ns", "args"
    ) == [
        ("é", "op", 1, 2, 10_000, 2500, '{"a":1}'),
        ("b", "", 1, 2, 11_001, 1000, ""),
    ]


def test_timestamps_are_exact_and_the_base_may_come_last(load):
    times = ["1704161511420306.491", '"1704161511420306.491"', "0.0005", "0.0015", "-2.5e0"]
    events = ",".join(f'{{"ph":"i","ts":{ts}}}' for ts in times)
    found = load(f'{{"traceEvents":[{events}],"baseTimeNanoseconds":"1000"}}')
    assert [e["start_ns"] - 1000 for e in found] == [*[1704161511420306491] * 2, 0, 2, -2500]


def test_begins_and_ends_match_by_thread_in_time_order(load):
    found = load(
        [
            {"ph": "E", "ts": 9, "tid": "1", "name": "whatever", "args": {"result": 2}},
            {"ph": "B", "ts": 1, "tid": 1, "name": "outer", "args": {"input": 1}},
            {"ph": "B", "ts": 2, "tid": 1, "name": "inner"},
            {"ph": "E", "ts": 3, "tid": 1},
            {"ph": "B", "ts": 4, "tid": 2, "name": "never closed"},
            {"ph": "E", "ts": 0, "tid": 2},
        ]
    )
    assert brief(found, "name", "start_ns", "duration_ns", "args", "flags") == [
        ("inner", 2000, 1000, "", 0),
        ("outer", 1000, 8000, '{"input":1,"result":2}', 0),
        ("never closed", 4000, 5000, "", EventFlag.UNFINISHED),
    ]
    assert load.summary.skipped == {"ends of spans that never began": 1}


def test_async_events_match_by_id_and_name(load):
    steps = [
        ("b", "x", 1),
        ("b", "y", 1),
        ("b", "x", 2),
        ("n", "note", 1),
        ("e", "x", 1),
        ("e", "y", 1),
    ]
    found = load([{"ph": p, "name": n, "id": i, "ts": ts} for ts, (p, n, i) in enumerate(steps)])
    assert brief(found, "kind", "name", "start_ns", "duration_ns", "flags") == [
        ("mark", "note", 3000, 0, 0),
        ("span", "x", 0, 4000, EventFlag.RANGE),
        ("span", "y", 1000, 4000, EventFlag.RANGE),
        ("span", "x", 2000, 3000, EventFlag.RANGE | EventFlag.UNFINISHED),
    ]


def test_counters_have_a_row_for_each_series(load):
    found = load(
        '[{"ph":"C","ts":1,"name":"memory","args":{"value":"1.5","free":NaN,"label":"x"}}]'
    )
    assert [(e["name"], str(e["value"])) for e in found] == [
        ("memory", "1.5"),
        ("memory.free", "nan"),
    ]
    assert load.summary.skipped == {"counter values that are not numbers": 1}


def test_a_flow_step_ends_and_starts_and_bind_ids_count_too(load):
    flow = {"cat": "c", "name": "n", "id": 2**63 + 1}
    found = load(
        [
            *(flow | {"ph": phase, "ts": ts} for phase, ts in (("f", 3), ("t", 2), ("s", 1))),
            {"ph": "X", "ts": 5, "bind_id": "0x1", "flow_out": True},
            {"ph": "X", "ts": 6, "bind_id": "0x1", "flow_in": True},
        ]
    )
    halves = sorted((e for e in found if e["key"]), key=lambda e: (e["start_ns"], e["index"]))
    assert [(e["kind"][5:], e["start_ns"] // 1000) for e in halves] == [
        *[("start", 1), ("end", 2), ("start", 2), ("end", 3), ("start", 5), ("end", 6)]
    ]
    assert [len({e["key"] for e in part}) for part in (halves[:4], halves[4:], halves)] == [1, 1, 2]
    assert all(e["flags"] & EventFlag.STREAM_SCOPE for e in halves)
    assert sorted(e["link"] for e in halves if e["kind"] == "flow_end") == [0, 1, 2]


def test_names_may_follow_their_events_and_ids_may_be_words(load):
    found = load(
        [
            {"ph": "i", "ts": 1, "pid": 7, "tid": "7"},
            {"ph": "I", "ts": 1, "pid": "Spans", "tid": "stream 7"},
            {"ph": "M", "name": "thread_name", "pid": "7", "tid": 7, "args": {"name": "main"}},
            {"ph": "M", "name": "process_name", "pid": 7, "args": {"name": "python"}},
            {"ph": "M", "name": "process_labels", "pid": 7, "args": {"labels": "CPU"}},
        ]
    )
    assert brief(found, "process", "thread") == [("python (CPU)", "main"), ("Spans", "stream 7")]


def test_what_is_skipped_is_counted(load):
    odd = [
        {},
        5,
        {"ph": "P", "ts": 1},
        {"ph": "X"},
        {"ph": "X", "ts": 1, "dur": -1},
        {"ph": "s", "ts": 1},
    ]
    large = {"ph": "i", "ts": 1, "args": {"stack": "x" * 2_000_000, "kept": "\ud800"}}
    assert brief(load([*odd, large]), "args") == [(r'{"kept":"\\ud800"}',)]
    assert load.summary.skipped.total() == len(odd) + 1


@pytest.mark.parametrize(
    ("name", "top", "rank"),
    [
        ("rank3/rank_4.json", {"distributedInfo": {"rank": 5}}, 5),
        ("rank3/Rank-04.pt.trace.json", {}, 4),
        ("host_rank3/trace.json", {"distributedInfo": {"rank": -1}}, 3),
        ("128-ranks/trace.json", {}, 0),
    ],
)
def test_the_rank_comes_from_the_content_then_the_name_then_the_folder(load, name, top, rank):
    assert {e["rank"] for e in load({"traceEvents": SPANS} | top, name)} == {rank}


def test_the_stream_is_the_same_for_the_same_job_content_and_rank(load):
    def stream(*arguments, **more):
        return load(*arguments, **more)[0]["stream"]

    assert stream(ARRAY) == stream(gzip.compress(ARRAY.encode()), "copy.json.gz")
    others = stream(ARRAY, job="other"), stream(ARRAY, "rank1.json"), stream(SPANS[:1])
    assert len({stream(ARRAY), *others}) == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            '[{"ph":"i","ts":1,"name":"é"},\n{"ph":"X","ts":"abc"}]',
            'line 2, byte 32: "ts" is "abc", expected a number',
        ),
        ('[{"ph":"X","ts":1,"dur":NaN}]', '"dur" is "NaN", expected a number'),
        ('[{"ph":"X","ts":1e999999999}]', "within 146 years"),
        ('[{"ph":"X","ts":1},{"ph":"X","na', "the file is cut short"),
        ('{"traceEvents":[{"ph":"X","ts":1}', "the file is cut short"),
        ('[{"ph":"X" "ts":1}]', "line 1, byte 11: not JSON"),
        ('[{"ph":"X","ts":1}] [', "more text follows"),
        ("[" * 100_000, "too deep"),
        ("", "is empty"),
        ("rank,ts\n", "its format is unknown: it begins 'rank,ts"),
        ('{"steps": 3}', 'JSON with no "traceEvents"'),
        ("[1, 2]", 'and no "ph"'),
        (gzip.compress(ARRAY.encode())[:-20], "ended before"),
        ('{"traceEvents":[],"distributedInfo":{"rank":"x"}}', '"distributedInfo.rank" is "x"'),
    ],
    ids=lambda value: repr(value)[-24:] if isinstance(value, str) else "gzip",
)
def test_a_faulty_file_is_named_with_place_and_cause_and_nothing_is_published(
    load, content, message
):
    with pytest.raises(BadInput, match=rf"trace\.json: .*{re.escape(message)}"):
        load(content)
    assert load.published == []


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("profile.bin", b"\x0a\x5b\x12\x0e/host:metadata"),
        ("profile.gz", gzip.compress(b"\x0a\x81\x02\x08\x01\x12\x0d/device:TPU:0", mtime=0)),
        ("host.xplane.pb", b"\x22\x04host"),
    ],
    ids=["content", "gzip", "name"],
)
def test_an_xplane_file_is_named_as_one_with_the_json_to_use(load, name, content):
    with pytest.raises(BadInput, match=r"is an XPlane profile .* HOST\.trace\.json\.gz"):
        load(content, name)


def test_a_file_of_many_chunks_is_numbered_densely(load):
    found = load([{"ph": "X", "ts": n, "name": str(n % 7), "tid": n % 3} for n in range(9000)])
    assert len(load.published) > 1
    assert brief(found, "index", "name", "tid") == [(n, str(n % 7), n % 3) for n in range(9000)]


def test_events_take_the_profiler_step_that_they_start_in(load):
    steps = [{"ph": "X", "name": f"ProfilerStep#{n}", "ts": 10 * n, "dur": 9} for n in (2, 1)]
    on_device = steps[0] | {"cat": "gpu_user_annotation", "ts": 15, "tid": 7}
    marks = [{"ph": "i", "ts": ts, "tid": 2} for ts in (5, 10, 18, 19, 25, 40)]
    assert [e["step"] for e in load([*marks, *steps, on_device])][:8] == [-1, 1, 1, -1, 2, -1, 2, 1]
    assert {e["step"] for e in load([*marks, steps[0], steps[1] | {"tid": 3}])} == {-1}


@given(st.lists(st.decimals(-(10**15), 4 * 10**15, places=3).map(Decimal.normalize), min_size=1))
def test_times_that_are_read_by_the_column_are_exact(load, times):
    events = ",".join(f'{{"ph":"i","ts":{ts:f}}},{{"ph":"i","ts":"{ts:f}"}}' for ts in times)
    assert [e["start_ns"] for e in load(f"[{events}]")][::2] == [int(ts * 1000) for ts in times]


@pytest.mark.parametrize("chunk", [40, 300, 5000])
def test_neither_the_events_nor_a_faults_place_depend_on_the_chunks(load, monkeypatch, chunk):
    def entry(n):
        args = {
            "of": [{"ph": "nested"}],
            "text": '},{"ph"',
            "step": n,
            "v": [1, float("nan")][n == 7],
        }
        return {"ph": "XiCsfBEM"[n % 8], "name": f"n{n % 3}", "ts": n, "id": n // 8, "args": args}

    text = json.dumps([entry(n) for n in range(90)], indent=0)
    whole = load(text)
    monkeypatch.setattr(json_stream, "_CHUNK_BYTES", chunk)
    assert (repr(load(text)), len(whole)) == (repr(whole), 12 + 12 + 22 + 22 + 11)
    at = text.rindex("{", 0, text.index('"ts": 81'))
    place = f"line {text.count(chr(10), 0, at) + 1}, byte {at}:"
    with pytest.raises(BadInput, match=place):
        load(text.replace('"ts": 81', '"ts": "x"'))
