"""A damaged record is refused with a reason, or is fit for every stage after it."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.fuzz.mutations import damage, number, rounds
from tests.support.batches import event, raw
from ticktrace_processors.convert import Convert, convert
from ticktrace_processors.pair import Pair, PairLimits
from ticktrace_processors.summarize import Summarize
from ticktrace_schemas import codec
from ticktrace_schemas.batch import concat
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.messages import DeadLetter, Flush, Flushed, Sweep, Tick
from ticktrace_schemas.packing import pack
from ticktrace_schemas.rows import EventFlag, StreamRole
from ticktrace_schemas.stage import Delivery
from ticktrace_schemas.topics import Topic
from ticktrace_shipper import spool
from ticktrace_sinks.prometheus import PrometheusSink
from ticktrace_sinks.steps import StepSink
from ticktrace_sinks.traces import Rolling, TraceSink
from ticktrace_store.files import StoreFiles
from ticktrace_store.reader import JobReader, Query

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TEXTS = ["", "{", "[1]", "null", '{"a":1e999}', '{"step":[]}', '{"a":"\\ud800"}', "[" * 5000, "\0"]
TEXTS += ['{"a":' + "9" * 5000 + "}", '{"a":' + "9" * 30 + "}", '{"a":' * 400 + "1" + "}" * 400]


def sample():
    events = [
        event("step", 10, 900, step=3, args='{"a":[1,{"b":2.5}]}'),
        event("all_reduce", 20, 300, category="collective", flags=EventFlag.RANGE, tid=2),
        event("f", 30, kind="flow_start", key="k"),
        event("f", 400, kind="flow_end", key="k", payload=0, tid=2),
        event("loss", 500, kind="counter", payload=1 << 62),
        event("m", 600, kind="mark"),
        event("stuck", 700, kind="open"),
    ]
    return concat([raw(*events, dropped=1, role=StreamRole.TRAINER), raw(stream=2, rank=1)])


def with_odd_values(chance, batch):
    """Whole in its framing, so that the damage gets past the decoder."""
    for _ in range(chance.randint(1, 3)):
        table = chance.choice(
            [batch.events, batch.events, batch.streams, batch.threads, batch.anchors]
        )
        if len(table):
            column = table[chance.choice(table.dtype.names)]
            value = np.array([number(chance)], np.uint64).view(column.dtype)[0]
            column[chance.randrange(len(column))] = value
    strings = list(batch.strings)
    strings[chance.randrange(1, len(strings))] = chance.choice(TEXTS)
    return replace(batch, strings=strings) if chance.random() < 0.5 else batch


def run_pipeline(topic, value, suffix):
    MemoryFileSystem.store.clear()  # Each listing goes through all of it.
    files = StoreFiles("memory://fuzz")
    sinks = TraceSink(files, Rolling(suffix, 0)), Summarize(1)
    steps = {Topic.RAW: [Convert(1, 1, 1)], Topic.HALVES: [Pair(1, 1, 1, PairLimits(0, 1, 99))]}
    steps[Topic.STEPS] = StepSink(files, 0), PrometheusSink()
    steps[Topic.TIMELINE], waiting, jobs = sinks, [(topic, value)], set()
    while waiting:
        topic, value = waiting.pop(0)
        for step in steps.get(topic, []):
            try:
                message = codec.decode(topic, value)
                outputs = step.process([Delivery(0, 0, 0, message)])
            except BadRecord:
                return "refused"
            outputs += step.drain() + step.close()
            waiting += [(o.topic, v) for o in outputs for v in codec.encode(o.topic, o.message)]
            jobs |= {getattr(message, "job", None)} if topic == Topic.TIMELINE else set()
    _, prometheus = steps[Topic.STEPS]
    prometheus.is_active = True
    prometheus.poll()
    json.dumps([sample[1:] for sample in prometheus.samples()], allow_nan=False)
    for job in filter(None, jobs):
        reader = JobReader(files, job, [])
        reader.read(Query(list(reader.streams.values())))
    return "stored"


@pytest.mark.slow
@pytest.mark.parametrize("topic", [Topic.RAW, Topic.HALVES, Topic.TIMELINE])
def test_no_damaged_batch_stops_a_worker(topic):
    outcomes = Counter()
    for chance in rounds(300):
        batch = sample() if topic == Topic.RAW else convert(sample())
        packed, way = pack(batch), chance.randrange(4)
        if way == 1:
            field = chance.choice(packed._fields)
            packed = packed._replace(**{field: damage(chance, getattr(packed, field))})
        elif way > 1:
            packed = pack(with_odd_values(chance, batch))
        (value,) = codec.encode(topic, packed)
        suffix = chance.choice([".json.gz", ".pftrace.gz"])
        outcomes[run_pipeline(topic, value if way else damage(chance, value), suffix)] += 1
    assert min(outcomes["stored"], outcomes["refused"]) > 30


def test_no_damaged_small_message_stops_a_reader():
    messages = [
        (topic, m)
        for topic in (Topic.RAW, Topic.HALVES)
        for m in (Flush("i", "j", 0, 1), Sweep(0, 5))
    ]
    messages += [(Topic.HALVES, Tick()), (Topic.CONTROL, Flushed("i", "j", 0))]
    messages += [(Topic.DEAD_LETTERS, DeadLetter("raw", 0, 0, "convert", "why", b"x"))]
    read = 0
    for chance in rounds(1000):
        topic, message = chance.choice(messages)
        (value,) = codec.encode(topic, message)
        value = value[:10] + damage(chance, value[10:])
        with suppress(BadRecord):
            assert type(codec.decode(topic, value)) is type(message)
            read += run_pipeline(topic, value, None) == "stored"
    assert read > 30


def test_a_damaged_spool_file_is_refused_or_unchanged(tmp_path):
    values = [b"", *codec.encode(Topic.RAW, sample())]
    path = spool.write(tmp_path, values, 1 << 20, None).path
    whole, refused = path.read_bytes(), 0
    for chance in rounds(1000):
        path.write_bytes(damage(chance, whole))
        try:
            assert spool.read(path) == values
        except ValueError:
            refused += 1
    assert refused > 800
