import json
from importlib import resources

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.support.batches import converted, event, plain, raw
from ticktrace_processors.convert import convert
from ticktrace_schemas import codec, columns, rows
from ticktrace_schemas.batch import concat
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.messages import DeadLetter, Flush, Flushed, Tick
from ticktrace_schemas.packing import pack, unpack
from ticktrace_schemas.status import reports
from ticktrace_schemas.steps import COLLECTIVE, STEP
from ticktrace_schemas.summary import BUCKET, RUN
from ticktrace_schemas.topics import Topic

# Stored records name their schema by these. A new version gets a new file; these never change.
FINGERPRINTS = {
    "raw.v1": "fb5bf9edc2908b37",
    "raw.v2": "4b059e73919e27d8",
    "events.v2": "f5d1426fe6193591",
    "summary.v1": "32a6224b63e4aaa4",
    "incident.v1": "f8af3675ae40b22a",
    "flush.v1": "1dd5fcbcdfd1c28c",
    "events.v1": "3e21d8fd303c608a",
    "sweep.v1": "9d2ab4fa6139ad7f",
    "tick.v1": "54ad1561d410b1c5",
    "flushed.v1": "f90dc9466e0edaa7",
    "capture.v1": "62e0b7f6d6db79cc",
    "dead-letter.v1": "000812b86f3ce499",
}


def declared(name):
    return json.loads((resources.files("ticktrace_schemas") / "avro" / f"{name}.avsc").read_text())


def test_every_topic_has_schemas_and_their_fingerprints_are_fixed():
    names = {name for topic in Topic for name in codec.SCHEMA_FILES[topic].values()}
    names |= set(codec.OLD_SCHEMA_FILES.values())
    assert {name: codec.schema(name).header.hex()[4:] for name in names} == FINGERPRINTS
    assert all(field["doc"] for name in names for field in declared(name)["fields"])


@pytest.mark.parametrize(
    ("name", "events"),
    [("raw.v2", rows.RAW_EVENT), ("events.v2", rows.EVENT), ("summary.v1", None)],
)
def test_the_schemas_describe_the_columns_as_they_are(name, events):
    layouts = {"streams": rows.REPORT, "threads": rows.THREAD, "anchors": rows.ANCHOR}
    layouts |= {"steps": STEP, "collectives": COLLECTIVE, "runs": RUN, "buckets": BUCKET}
    for field in declared(name)["fields"]:
        if layout := (layouts | {"events": events, "hints": rows.HINTS}).get(field["name"]):
            actual = [f"{c} {layout[c].kind}{8 * layout[c].itemsize}" for c in layout.names]
            assert [column.split(":")[0] for column in field["columns"]] == actual


@pytest.mark.parametrize(
    ("topic", "message"),
    [
        (Topic.RAW, Flush("id", "job", 0, 1)),
        (Topic.HALVES, Tick()),
        (Topic.CONTROL, Flushed("id", "job", 3)),
        (Topic.DEAD_LETTERS, DeadLetter("raw", 1, 2**40, "convert", "why", b"\xff")),
    ],
)
def test_small_messages_come_back_equal(topic, message):
    assert [codec.decode(topic, value) for value in codec.encode(topic, message)] == [message]


@given(st.lists(arrays(rows.EVENT, st.integers(0, 5)), min_size=1, max_size=4))
def test_any_columns_come_back_bit_for_bit_however_many_records_are_read_together(tables):
    found, counts = columns.unpack([Columns.of(table).tobytes() for table in tables], rows.EVENT)
    assert counts.tolist() == [*map(len, tables)]
    for name in rows.EVENT.names:
        assert found[name].tobytes() == b"".join(table[name].tobytes() for table in tables)


def test_records_that_are_unpacked_together_keep_their_own_strings_and_threads():
    batches = [
        raw(event("a", tid=1), event("b", tid=2), stream=1),
        raw(stream=2, job="idle"),
        raw(event("a", tid=1), event("b", tid=2), stream=3),
        raw(event("c", args='{"x":1}', tid=9), stream=4, job="other"),
    ]
    expected = [row for batch in batches for row in plain(batch)]
    assert plain(unpack([*map(pack, batches)], rows.RAW_EVENT)) == expected
    assert plain(concat(batches)) == expected


def test_a_large_batch_is_split_below_the_limit_with_every_event_and_heartbeat():
    busy = converted(*(event(args=f'{{"n":"{n:0500}"}}') for n in range(5000)))
    batch = concat([busy, converted(stream=2)])
    values = codec.encode(Topic.TIMELINE, batch)
    parts = [codec.decode(Topic.TIMELINE, value) for value in values]
    assert len(values) > 2
    assert max(map(len, values)) < 1_000_000
    assert plain(concat(parts)) == plain(batch)
    assert {report.stream[-1] for part in parts for report in reports(part)} == {"1", "2"}


(GOOD,) = codec.encode(Topic.TIMELINE, converted(event("a", 1, 5), event("b", 300, 70000, tid=2)))
ENDLESS = converted(event("a", 1, 5))
ENDLESS.events["duration_ns"][0] = (1 << 63) - 1


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (b"", "single-object"),
        (b'{"json": true}', "single-object"),
        (b"\xc3\x01" + bytes(20), "schema 0000000000000000 is not known"),
        (GOOD[:-9], "cut short"),
        (*codec.encode(Topic.TIMELINE, ENDLESS), "ends outside the years"),
        (GOOD + b"x", "1 bytes follow"),
        (GOOD[:10] + b"\xfe\xff\xff\xff\xff\x7f", "cut short"),
    ],
)
def test_a_bad_record_is_refused_with_its_reason(value, reason):
    with pytest.raises(BadRecord, match=reason):
        codec.decode(Topic.TIMELINE, value)


def test_hints_travel_as_an_extension_also_beside_records_that_have_none():
    batches = [raw(stream=1), raw(stream=2, launch="77", rendezvous="a:1", parent_pid=9)]
    records = [codec.decode(Topic.RAW, *codec.encode(Topic.RAW, batch)) for batch in batches]
    assert [len(record.hints) for record in records] == [0, 24]
    found = [
        (s.launch, s.rendezvous, s.parent_pid)
        for s in reports(convert(unpack(records, rows.RAW_EVENT)))
    ]
    assert found == [("", "", 0), ("77", "a:1", 9)]
    for hints in (records[1].hints * 2, b"\xff" * 24):
        with pytest.raises(BadRecord):
            unpack([records[1]._replace(hints=hints)], rows.RAW_EVENT)
