import struct

import pytest

from tests.support.batches import delivered, event, plain, raw
from ticktrace_processors.convert import Convert
from ticktrace_schemas.batch import concat
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.messages import Flush
from ticktrace_schemas.status import reports
from ticktrace_schemas.topics import Topic


def outputs(topic, *batches):
    found = Convert(2, 4, 4).process([delivered(Topic.RAW, batch) for batch in batches])
    return [output for output in found if output.topic == topic]


def test_ticks_become_unix_time_and_payloads_take_their_meaning():
    (bits,) = struct.unpack("Q", struct.pack("d", -2.5))
    events = event("s", 10, 30), event("c", 40, kind="counter", payload=bits), event("back", 50, 49)
    (output,) = outputs(Topic.TIMELINE, raw(*events, origin_ns=1000))
    assert [(e["start_ns"], e["duration_ns"], e["value"]) for e in plain(output.message)] == [
        (1010, 20, 0),
        (1040, 0, -2.5),
        (1050, 0, 0),
    ]


def test_a_poll_gives_one_record_for_each_job_and_partition_with_ranks_dealt_evenly():
    batches = [
        raw(*[event(f"{job}{rank}")] * (rank % 3), stream=100 * number + rank, job=job, rank=rank)
        for number, job in enumerate("ab")
        for rank in range(16)
    ]
    found = outputs(Topic.TIMELINE, concat(batches[:20]), *batches[20:])
    assert sorted((o.message.job, o.partition) for o in found) == [
        (job, partition) for job in "ab" for partition in range(4)
    ]
    assert all(len(list(reports(output.message))) == 4 for output in found)
    events = [e for output in found for e in plain(output.message)]
    assert len(events) == sum(len(batch.events) for batch in batches)
    assert all(e["name"] == f"{e['job']}{e['rank']}" for e in events)


def test_both_halves_of_a_flow_reach_one_partition_and_carry_no_heartbeat():
    starts = raw(*(event(kind="flow_start", key=str(n)) for n in range(40)), event(), stream=1)
    ends = raw(*(event(kind="flow_end", key=str(n)) for n in range(40)), stream=2, rank=1)
    places = []
    for batch in (starts, ends):
        found = outputs(Topic.HALVES, batch)
        places.append({e["key"]: o.partition for o in found for e in plain(o.message)})
        assert not [report for output in found for report in reports(output.message)]
    assert places[0] == places[1]
    assert (len(places[0]), len(set(places[0].values()))) == (40, 4)


def test_a_flush_is_passed_to_every_partition_with_its_origin():
    found = Convert(2, 3, 4).process([delivered(Topic.RAW, Flush("f", "job", 0, 1), partition=1)])
    assert [(o.topic, o.partition, o.message) for o in found] == [
        (Topic.HALVES, n, Flush("f", "job", 1, 2)) for n in range(3)
    ]


def test_a_zero_frequency_is_a_bad_record():
    batch = raw(event())
    batch.anchors["rate_ticks"] = 0
    with pytest.raises(BadRecord, match="rate of zero"):
        outputs(Topic.TIMELINE, batch)
