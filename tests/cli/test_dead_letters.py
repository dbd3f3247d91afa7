import base64
import json
import os
from contextlib import closing

import kafka
import numpy as np
import pytest
import zstandard

from tests.support.batches import event, plain, raw
from tests.support.deployment import TICKTRACE
from tests.transport.test_worker import contents, publish
from ticktrace_schemas import codec, columns, rows
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.messages import DeadLetter, Flush, Sweep
from ticktrace_schemas.packing import pack
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import LogEntry

(GOOD,) = codec.encode(Topic.RAW, raw(event("late"), first=1))
MOST_MEGABYTES = 400


def letters(deployment, *flags):
    return json.loads(deployment.command("dead-letters", "list", "--json", *flags).stdout)


def drain_in_bounded_memory(deployment):
    """Its data is limited, so a record that expands without end fails it."""
    limited = ["sh", "-c", f'ulimit -d {MOST_MEGABYTES * 1000}; exec "$@"', "sh", *TICKTRACE]
    one = dict.fromkeys(["OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"], "1")
    deployment.run([*limited, "process", "convert", "--drain"], **one)


def test_each_kind_of_bad_record_is_listed_with_its_reason_and_its_bytes(either):
    packed = pack(raw(event()))
    rows_of_a_billion = packed._replace(events=(10**9).to_bytes(4, "little") + packed.events[4:])
    bad = {
        GOOD[:-20]: "cut short",
        b'{"from": "another\x1b[2J service"}': "not in Avro's single-object encoding",
        b"\xc3\x01" + b"\x07" * 8 + GOOD[10:]: "schema 0707070707070707 is not known on raw",
        GOOD[:10] + b"\xfe\xff\xff\xff\xff\x7f" + GOOD[11:]: "cut short",
        codec.encode(Topic.RAW, rows_of_a_billion)[0]: "1000000000 rows, and the limit is 32768",
        GOOD + bytes(codec.MAX_RECORD_BYTES): "limit is 1000000 (only its beginning is kept)",
        codec.encode(Topic.RAW, Flush("f" * 10_000, "", 0, 1))[0]: "over 8192 characters",
        codec.encode(Topic.RAW, Sweep(7, 0))[0]: "partition 7, which halves lacks",
    }
    with closing(either.settings.open_log()) as log:
        log.create_topics(1, None)
        publish(log, *bad, raw(event("after")))
    either.command("serve", "--drain")
    assert either.query("SELECT name FROM events") == [{"name": "after"}]
    found = sorted(letters(either, "--values"), key=lambda letter: letter["offset"])
    for offset, (letter, (value, reason)) in enumerate(zip(found, bad.items(), strict=True)):
        assert (letter["topic"], letter["offset"], letter["stage"]) == ("raw", offset, "convert")
        assert reason in letter["reason"]
        assert base64.b64decode(letter["value"]) == value[: codec.MAX_RECORD_BYTES]
    assert [letter["id"] for letter in letters(either, "--ids", "1-2,5")] == [1, 2, 5]
    assert "an id in 99" in either.command("dead-letters", "replay", "--ids=99", code=2).stderr
    assert len(either.command("dead-letters", "list").stdout.splitlines()) == 1 + len(bad)


def test_replay_fills_an_old_hole_once_and_leaves_what_is_still_unreadable(either):
    with closing(either.settings.open_log()) as log:
        log.create_topics(1, None)
        publish(log, raw(event("early")), raw(event("last"), first=2), b"foreign")
        # As an older worker would have left it, twice.
        letter = DeadLetter("raw", 0, 77, "convert", "an event is of an unknown kind", GOOD)
        log.append([LogEntry(Topic.DEAD_LETTERS, 0, *codec.encode(Topic.DEAD_LETTERS, letter))] * 2)
    either.command("serve", "--drain")
    assert "events lost" in either.export("job").names("i")
    for _ in range(2):
        done = either.command("dead-letters", "replay")
        assert done.stdout == "replayed: 1, still unreadable: 1\n"
        assert "dead letter 2 still cannot be read: not in Avro's" in done.stderr
        if either.settings.brokers:
            either.command("serve", "--drain")
    names = [row["name"] for row in either.query("SELECT name FROM events ORDER BY index")]
    assert (names, len(letters(either))) == (["early", "late", "last"], 2)
    assert either.export("job").names("i") == []


def test_a_record_of_the_embedded_log_that_expands_without_end_is_set_aside(local):
    packer = zstandard.ZstdCompressor().compressobj()
    bomb = b"".join(packer.compress(bytes(1 << 20)) for _ in range(1000)) + packer.flush()
    with closing(local.settings.open_log()) as log:
        publish(log, b"", raw(event("after")))
        log.query("UPDATE records SET zstd = ? WHERE offset = 0", bomb)
        drain_in_bounded_memory(local)
        assert [e["name"] for b in contents(log, Topic.TIMELINE) for e in plain(b)] == ["after"]
    assert "expands past the limit" in letters(local)[0]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize(("compression", "megabytes"), [("zstd", 300), ("gzip", 20)])
def test_a_kafka_batch_that_expands_past_the_limit_is_set_aside(on_kafka, compression, megabytes):
    on_kafka.command("topics", "create", "--partitions", "1")
    settings = {"compression_type": compression, "max_request_size": 1 << 30}
    with closing(kafka.KafkaProducer(bootstrap_servers=on_kafka.settings.brokers, **settings)) as p:
        p.send(f"{on_kafka.settings.prefix}.raw", bytes(megabytes << 20)).get(60)
        p.send(f"{on_kafka.settings.prefix}.raw", GOOD).get(60)
    drain_in_bounded_memory(on_kafka)
    assert "expands past the limit" in letters(on_kafka)[0]["reason"]
    with closing(on_kafka.settings.open_log()) as log:
        assert [e["name"] for b in contents(log, Topic.TIMELINE) for e in plain(b)] == ["late"]


@pytest.mark.slow
def test_many_small_records_that_each_expand_are_taken_a_few_at_a_time(either):
    batch = raw(event())
    same = np.repeat(
        rows.single_row(rows.RAW_EVENT, {"kind": rows.EventKind.MARK}), columns.MAX_ROWS
    )
    (wide,) = codec.encode(Topic.RAW, pack(batch)._replace(events=Columns.of(same).tobytes()))
    assert len(wide) < 500
    with closing(either.settings.open_log()) as log:
        log.create_topics(1, None)
        publish(log, *[wide] * 300, *[bytes(990_000)] * 500)
        drain_in_bounded_memory(either)
        assert len(log.bounds(Topic.DEAD_LETTERS)[0]) == 500


def test_an_event_too_large_for_any_record_loses_its_text_and_stops_nothing(local):
    huge = pack(raw(event("big", args=json.dumps({"a": os.urandom(475_000).hex()}))))
    with closing(local.settings.open_log()) as log:
        publish(log, huge)
    local.command("serve", "--drain")
    assert local.query("SELECT name, args FROM events") == [
        {"name": "big", "args": '{"args":"<too large>"}'}
    ]
