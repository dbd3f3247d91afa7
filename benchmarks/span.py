"""One span in the trainer, beside each peer in the same process, with a real shipper."""

import json
import tempfile
from pathlib import Path

from benchmarks import processes
from benchmarks.report import Row, ratios, spread

# By peer: its label, and how many times cheaper a span of ticktrace's has to be.
_TARGETS = {
    "viztracer": ("VizTracer's `log_event`", 15),
    "record_function": ("`record_function` while profiling", 15),
    "opentelemetry": ("an OpenTelemetry span", 100),
}


def _measure(tool, *peers):
    """Returns, by peer, the ns of our span and of the peer's in each round."""
    with tempfile.TemporaryDirectory() as folder:
        variables = processes.environment(folder, files="none")
        result_path = Path(folder, "result.json")
        command = processes.peer_command(tool, "spans")
        processes.output(variables, "run", "--", *command, result_path, *peers)
        (job,) = json.loads(processes.output(variables, "jobs", "--json"))
        result = json.loads(result_path.read_text())
    assert job["events"] == result["spans"], job
    assert job["dropped"] == 0, job
    return result["ns"]


def rows():
    """Yields the cost of a span beside each peer's."""
    rounds_by_peer = _measure("peers", "nullcontext", "viztracer", "opentelemetry")
    rounds_by_peer |= _measure("pytorch", "record_function")
    for peer, rounds in rounds_by_peer.items():
        our_ns, peer_ns = zip(*rounds, strict=True)
        costs = f"{spread(our_ns, 0)} ns; {spread(peer_ns, 0)} ns"
        if peer == "nullcontext":
            yield Row(
                "A span; `nullcontext()`", costs, ratios(our_ns, peer_ns), "of it", at_most=0.4
            )
        else:
            label, target = _TARGETS[peer]
            speedups = ratios(peer_ns, our_ns)
            yield Row(f"A span; {label}", costs, speedups, "times cheaper", at_least=target)
