"""Writing traces, and the size of the store, on a simulated job of 8 ranks."""

import gzip
import io
import json
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import processes
from benchmarks.report import Row, ratios, spread
from ticktrace_store.files import StoreFiles
from ticktrace_store.reader import JobReader, Query
from ticktrace_store.traces import WRITERS
from ticktrace_store.traces.trace import Trace

RUNS = 5


def timed(work, count):
    start = time.process_time()
    work()
    return (time.process_time() - start) / count * 1e9


def rows():
    with tempfile.TemporaryDirectory() as folder:
        flags = "--ranks=8", "--spans=200", "--step-seconds=0.2", "--seconds=60", "--fast"
        processes.output(processes.environment(folder, files="none"), "loadgen", *flags)
        reader = JobReader(StoreFiles(f"{folder}/store"), "loadgen", [])
        trace = Trace(reader.read(Query(list(reader.streams.values()))), reader.streams)
        stored = sum(path.stat().st_size for path in Path(folder, "store").rglob("*.*"))
    count = len(trace.rows)
    WRITERS[".json"](trace, file := io.BytesIO())
    events = json.loads(file.getvalue())
    assert sum(event["ph"] == "X" for event in events["traceEvents"]) == count

    def written(suffix):
        return timed(lambda: WRITERS[suffix](trace, io.BytesIO()), count)

    def builder():
        return float(subprocess.check_output(processes.peer("peers", "builder"))) * 1e9

    for what, suffix, peer, least in (
        ("Chrome JSON; `json.dumps`", ".json", lambda: timed(lambda: json.dumps(events), count), 5),
        ("Perfetto protobuf; `perfetto`'s builder", ".pftrace", builder, 20),
    ):
        runs = [(written(suffix), peer()) for _ in range(RUNS)]
        ours, theirs = zip(*runs, strict=True)
        costs = f"{spread(ours, 0)} ns a span; {spread(theirs, 0)} ns"
        yield Row(f"Writing {what}", costs, ratios(theirs, ours), "times as fast", least)
    packed = len(gzip.compress(file.getvalue(), 6))
    costs = f"{stored / count:.1f} bytes an event; {packed / count:.1f}"
    yield Row("The store; gzipped Chrome JSON", costs, [stored / packed], "of it", most=0.6)
