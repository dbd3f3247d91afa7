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

_RUNS = 3
_RANKS = 8
_BATCHES_PER_RANK = 25
_EVENTS_PER_BATCH = 10_000
_EVENTS = _RANKS * _BATCHES_PER_RANK * _EVENTS_PER_BATCH
_SPANS_PER_STEP = 50
_TICKS_PER_SECOND = 2_600_000_011
_NAMES = [f"layer{layer}.{phase}" for layer in range(10) for phase in ("forward", "backward")]
_ARGS = ["", *(f'{{"tokens":{512 * n}}}' for n in range(1, 9))]
_STRINGS = ["", "bench", "host", "model", *_NAMES, *_ARGS[1:]]


def raw_batch(rank, second, rng):
    """Makes a second of a busy rank: spans of random length, on a counter that is years old."""
    size = _EVENTS_PER_BATCH
    first_index = second * size
    anchor = {
        "tick": 10**17 + second * _TICKS_PER_SECOND,
        "monotonic_ns": second * 10**9,
        "rate_ns": 10**9,
        "rate_ticks": _TICKS_PER_SECOND,
    }
    events = np.zeros(size, tables.RAW_EVENT)
    events["index"] = first_index + np.arange(size)
    events["start"] = anchor["tick"] + np.sort(rng.integers(2_500_000_000, size=size))
    events["payload"] = events["start"] + rng.integers(1000, 200_000, size=size, dtype=np.uint64)
    events["step"] = events["index"] // _SPANS_PER_STEP
    events["kind"] = tables.EventKind.SPAN
    events["category"] = _STRINGS.index("model")
    events["name"] = _STRINGS.index(_NAMES[0]) + events["index"] % len(_NAMES)
    events["args"] = rng.choice([_STRINGS.index(args) for args in _ARGS], size)
    stream = {
        "id": rank + 1,
        "rank": rank,
        "job": _STRINGS.index("bench"),
        "host": _STRINGS.index("host"),
        "events": first_index + size,
        "state": tables.StreamState.RUNNING,
        "origin_ns": 1_800_000_000 * 10**9,
    }
    return Batch(
        strings=_STRINGS,
        streams=tables.single_row(tables.STREAM, stream),
        threads=tables.single_row(tables.THREAD, {"pid": 100 + rank, "tid": 100 + rank}),
        events=Columns.of(events),
        anchors=tables.single_row(tables.ANCHOR, anchor),
    )


def _fill_raw_topic(settings):
    rng = np.random.default_rng(0)
    with closing(settings.open_log()) as log:
        log.create_topics(partitions=None, replicas=None)
        partitions = log.partitions(Topic.RAW)
        for second in range(_BATCHES_PER_RANK):
            entries = [
                LogEntry(Topic.RAW, rank % partitions, value)
                for rank in range(_RANKS)
                for value in codec.encode(Topic.RAW, raw_batch(rank, second, rng))
            ]
            log.append(entries)


def measure_stages(brokers):
    """Returns each stage's CPU seconds: those of the whole process, with all of its threads."""
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings.resolve(brokers=brokers, data_dir=folder, prefix=uuid.uuid4().hex)
        _fill_raw_topic(settings)
        seconds = {}
        for worker in (
            wiring.convert(settings),
            wiring.pair(settings),
            wiring.summarize(settings),
            wiring.trace_sink(settings, wiring.RollingFormat.NONE),
            wiring.step_sink(settings),
        ):
            start = time.process_time()
            worker.run(threading.Event(), drain=True)
            seconds[worker.stats.stage_name] = time.process_time() - start
        stored = pyarrow.dataset.dataset(f"{settings.store}/events").to_table(["rank", "index"])
    distinct = stored.group_by(["rank", "index"]).aggregate([])
    assert len(stored) == len(distinct) == _EVENTS
    return seconds


def measure_quix(brokers, ranks, *arguments):
    """Returns the CPU seconds for one event of the same pipeline on Quix Streams."""
    command = [*processes.peer_command("peers", "quix"), brokers, str(ranks), *arguments]
    with tempfile.TemporaryDirectory() as folder:
        return float(subprocess.check_output(command, cwd=folder))


def rows(brokers):
    """Yields the pipeline's throughput beside that of Quix Streams."""
    our_ns = []
    peer_ns = []
    for _ in range(_RUNS):
        our_ns.append(sum(measure_stages(brokers).values()) / _EVENTS * 1e9)
        peer_ns.append(measure_quix(brokers, _RANKS) * 1e9)
    title = "`raw` to the store, in large batches; Quix Streams"
    costs = f"{spread(our_ns, 0)} ns an event; {spread(peer_ns, 0)} ns"
    yield Row(title, costs, ratios(peer_ns, our_ns), "times the events", at_least=50)
