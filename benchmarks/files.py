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

_RUNS = 5
_LOAD_FLAGS = ["--ranks=8", "--spans=200", "--step-seconds=0.2", "--seconds=60", "--fast"]


def _cpu_ns(work):
    start = time.process_time()
    work()
    return (time.process_time() - start) * 1e9


def _store_a_job():
    """Returns the trace of a simulated job, and the bytes that it takes in the store."""
    with tempfile.TemporaryDirectory() as folder:
        processes.output(processes.environment(folder, files="none"), "loadgen", *_LOAD_FLAGS)
        reader = JobReader(StoreFiles(f"{folder}/store"), "loadgen", [])
        query = Query(list(reader.streams.values()))
        trace = Trace(reader.read(query), reader.streams)
        stored_bytes = sum(path.stat().st_size for path in Path(folder, "store").rglob("*.*"))
    return trace, stored_bytes


def rows():
    """Yields each trace writer's speed beside a peer's, and the store's size beside a trace's."""
    trace, stored_bytes = _store_a_job()
    span_count = len(trace.rows)
    chrome_file = io.BytesIO()
    WRITERS[".json"](trace, chrome_file)
    document = json.loads(chrome_file.getvalue())
    assert sum(event["ph"] == "X" for event in document["traceEvents"]) == span_count

    # Each of these returns the CPU ns for one span.
    def time_writer(suffix):
        return _cpu_ns(lambda: WRITERS[suffix](trace, io.BytesIO())) / span_count

    def time_json_dumps():
        return _cpu_ns(lambda: json.dumps(document)) / span_count

    def time_perfetto_builder():
        return float(subprocess.check_output(processes.peer_command("peers", "builder"))) * 1e9

    for title, suffix, time_peer, target in (
        ("Writing Chrome JSON; `json.dumps`", ".json", time_json_dumps, 5),
        ("Writing Perfetto protobuf; `perfetto`'s builder", ".pftrace", time_perfetto_builder, 20),
    ):
        runs = [(time_writer(suffix), time_peer()) for _ in range(_RUNS)]
        our_ns, peer_ns = zip(*runs, strict=True)
        costs = f"{spread(our_ns, 0)} ns a span; {spread(peer_ns, 0)} ns"
        yield Row(title, costs, ratios(peer_ns, our_ns), "times as fast", at_least=target)

    gzipped_bytes = len(gzip.compress(chrome_file.getvalue(), compresslevel=6))
    costs = f"{stored_bytes / span_count:.1f} bytes an event; {gzipped_bytes / span_count:.1f}"
    share = stored_bytes / gzipped_bytes
    yield Row("The store; gzipped Chrome JSON", costs, [share], "of it", at_most=0.6)
