"""One span in the trainer, beside each peer in the same process, with a real shipper."""

import json
import tempfile
from pathlib import Path

from benchmarks import processes
from benchmarks.report import Row, ratios, spread

CHEAPER = {
    "viztracer": ("VizTracer's `log_event`", 15),
    "record_function": ("`record_function` while profiling", 15),
    "opentelemetry": ("an OpenTelemetry span", 100),
}


def measure(tool, *peers):
    with tempfile.TemporaryDirectory() as folder:
        variables = processes.environment(folder, files="none")
        result = Path(folder, "result.json")
        processes.output(variables, "run", "--", *processes.peer(tool, "spans"), result, *peers)
        (job,) = json.loads(processes.output(variables, "jobs", "--json"))
        found = json.loads(result.read_text())
    assert (job["events"], job["dropped"]) == (found["spans"], 0), job
    return found["ns"]


def rows():
    found = measure("peers", "nullcontext", "viztracer", "opentelemetry")
    for name, times in (found | measure("pytorch", "record_function")).items():
        ours, theirs = zip(*times, strict=True)
        costs = f"{spread(ours, 0)} ns; {spread(theirs, 0)} ns"
        if name in CHEAPER:
            label, least = CHEAPER[name]
            yield Row(f"A span; {label}", costs, ratios(theirs, ours), "times cheaper", least)
        else:
            yield Row("A span; `nullcontext()`", costs, ratios(ours, theirs), "of it", most=0.4)
