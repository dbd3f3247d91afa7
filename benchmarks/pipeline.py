"""From `raw` to the store: the real workers on a real log, with no rolling trace files."""

import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import closing

import numpy as np
import pyarrow.dataset

from benchmarks import processes
from benchmarks.report import Row, ratios, spread
from ticktrace_cli.workers import wiring
from ticktrace_schemas import codec
from ticktrace_schemas import rows as tables
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.topics import Topic
from ticktrace_settings.settings import Settings
from ticktrace_transport.log import LogEntry

RANKS, BATCHES, EVENTS_PER_BATCH, SPANS_PER_STEP = 8, 25, 10_000, 50
RUNS, EVENTS = 3, RANKS * BATCHES * EVENTS_PER_BATCH
NAMES = [f"layer{n}.{phase}" for n in range(10) for phase in ("forward", "backward")]
ARGS = ["", *(f'{{"tokens":{512 * n}}}' for n in range(1, 9))]
STRINGS = ["", "bench", "host", "model", *NAMES, *ARGS[1:]]


def raw_batch(rank, number, random):
    """A second of a busy rank: spans of random length, on a 2.6 GHz counter that is years old."""
    size, first = EVENTS_PER_BATCH, number * EVENTS_PER_BATCH
    anchor = {"tick": 10**17 + number * 2_600_000_011, "monotonic_ns": number * 10**9}
    anchor |= {"rate_ns": 10**9, "rate_ticks": 2_600_000_011}
    events = np.zeros(size, tables.RAW_EVENT)
    events["index"] = first + np.arange(size)
    events["start"] = anchor["tick"] + np.sort(random.integers(2_500_000_000, size=size))
    events["payload"] = events["start"] + random.integers(1000, 200_000, size=size, dtype=np.uint64)
    events["step"] = events["index"] // SPANS_PER_STEP
    events["kind"], events["category"] = tables.EventKind.SPAN, STRINGS.index("model")
    events["name"] = STRINGS.index(NAMES[0]) + events["index"] % len(NAMES)
    events["args"] = random.choice([STRINGS.index(args) for args in ARGS], size)
    stream = {"id": rank + 1, "rank": rank, "job": 1, "host": 2, "events": first + size}
    stream |= {"state": tables.StreamState.RUNNING, "origin_ns": 1_800_000_000 * 10**9}
    thread = tables.single_row(tables.THREAD, {"pid": 100 + rank, "tid": 100 + rank})
    return Batch(
        STRINGS,
        tables.single_row(tables.STREAM, stream),
        thread,
        Columns.of(events),
        tables.single_row(tables.ANCHOR, anchor),
    )


def measure(brokers):
    """Each stage's CPU seconds: those of the whole process, with all of its threads."""
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings.resolve(brokers=brokers, data_dir=folder, prefix=uuid.uuid4().hex)
        random = np.random.default_rng(0)
        with closing(settings.open_log()) as log:
            log.create_topics(None, None)
            partitions = log.partitions(Topic.RAW)
            for number in range(BATCHES):
                log.append(
                    [
                        LogEntry(Topic.RAW, rank % partitions, value)
                        for rank in range(RANKS)
                        for value in codec.encode(Topic.RAW, raw_batch(rank, number, random))
                    ]
                )
        sink = wiring.trace_sink(settings, wiring.RollingFormat.NONE)
        seconds = {}
        for worker in (wiring.convert(settings), wiring.pair(settings), sink):
            start = time.process_time()
            worker.run(threading.Event(), drain=True)
            seconds[worker.stats.stage_name] = time.process_time() - start
        stored = pyarrow.dataset.dataset(f"{settings.store}/events").to_table(["rank", "index"])
    assert len(stored) == len(stored.group_by(["rank", "index"]).aggregate([])) == EVENTS
    return seconds


def quix(brokers, ranks, *more):
    """Its CPU seconds for an event."""
    command = [*processes.peer("peers", "quix"), brokers, str(ranks), *more]
    with tempfile.TemporaryDirectory() as folder:
        return float(subprocess.check_output(command, cwd=folder))


def rows(brokers):
    runs = [(sum(measure(brokers).values()) / EVENTS, quix(brokers, RANKS)) for _ in range(RUNS)]
    ours, theirs = ([seconds * 1e9 for seconds in side] for side in zip(*runs, strict=True))
    costs = f"{spread(ours, 0)} ns an event; {spread(theirs, 0)} ns"
    what = "`raw` to the store, in large batches; Quix Streams"
    yield Row(what, costs, ratios(theirs, ours), "times the events", 50)
