"""Each worker's memory and time at ten times the input, and `pair` under a flood of starts."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from benchmarks import processes
from devtools.broker import broker, free_port

_RANKS = 8
_BASE_EVENTS = 10_000_000
# Each step has 100 events. Waiting for the shipper now and then keeps the ring from dropping any.
_TRAINER = """
import sys, ticktrace
for step in ticktrace.steps(range(int(sys.argv[1]) // 100)):
    ticktrace.flow_start(step, scope="rank")
    for layer in range(96):
        with ticktrace.span("layer"): pass
    ticktrace.flow_end(step, scope="rank")
    if step % 500 == 499: assert ticktrace.flush(600)
"""
_FLOODING_TRAINER = """
import sys, ticktrace
for key in range(int(sys.argv[1])):
    ticktrace.flow_start(key, scope="rank")
    if key % 50_000 == 49_999: assert ticktrace.flush(600)
"""


@contextmanager
def _filled_raw_topic(brokers, script, events, partitions):
    """Fills `raw` with real trainers and a real shipper, so that each worker meets a backlog.

    Yields the data folder, the environment, and the shipper's cost.
    """
    with tempfile.TemporaryDirectory() as folder:
        variables = processes.environment(
            folder, brokers=brokers, topic_prefix=uuid.uuid4().hex, shipper="external", job="scale"
        )
        processes.run(variables, "topics", "create", f"--partitions={partitions}")
        shipper = processes.start(variables, "ship")
        command = [sys.executable, "-c", script, str(events // _RANKS)]
        trainers = [
            subprocess.Popen(command, env=variables | {"RANK": str(rank)}) for rank in range(_RANKS)
        ]
        assert [trainer.wait() for trainer in trainers] == [0] * _RANKS
        shipper.terminate()
        yield folder, variables, processes.finish(shipper)


def _wait_for_metrics(port, *lines):
    while True:
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            text = page.read().decode()
            if all(line in text for line in lines):
                return
        time.sleep(1)


def measure_pipeline(brokers, events, partitions, files):
    """Takes this many events through each worker in turn, and returns each one's cost."""
    with _filled_raw_topic(brokers, _TRAINER, events, partitions) as (
        folder,
        variables,
        shipper_cost,
    ):
        costs = {"ship": shipper_cost}
        port = free_port()
        prometheus_sink = processes.start(variables, "sink", "prometheus", f"--metrics-port={port}")
        _wait_for_metrics(port, "ticktrace_sink_active 1")
        costs["convert"] = processes.run(variables, "process", "convert", "--drain")
        # The whole backlog is inside one window, so only a cap that both sizes reach bounds it.
        costs["pair"] = processes.run(variables, "process", "pair", "--drain", "--max-halves=20000")
        costs["summarize"] = processes.run(variables, "process", "summarize", "--drain")
        costs["traces"] = processes.run(variables, "sink", "traces", "--drain", f"--files={files}")
        _wait_for_metrics(port, 'ticktrace_streams{state="finished",training_job="scale"} 8')
        prometheus_sink.terminate()
        costs["prometheus"] = processes.finish(prometheus_sink)
        # Another process counts, because a child's peak memory starts from its parent's.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            counts = pool.apply(processes.count_stored, [folder])
    flows = counts.pop("flow")
    assert flows == events // 100, flows
    assert sum(counts.values()) == events, counts
    return costs


def measure_flood(brokers, starts):
    """Returns the cost of `pair` for this many flow starts that never end."""
    with _filled_raw_topic(brokers, _FLOODING_TRAINER, starts, partitions=1) as (_, variables, _):
        processes.run(variables, "process", "convert", "--drain")
        return {"pair": processes.run(variables, "process", "pair", "--drain")}


def compare(title, size, measure):
    """Prints each worker's cost at this size and at ten times that."""
    print(f"\n{title}: {size:,} and {10 * size:,}", flush=True)
    small_costs = measure(size)
    large_costs = measure(10 * size)
    for name, small in small_costs.items():
        large = large_costs[name]
        print(
            f"  {name:10} {small.megabytes:5.0f} to {large.megabytes:5.0f} MB"
            f" ({large.megabytes / small.megabytes:.2f})"
            f"  {small.seconds:6.1f} to {large.seconds:6.1f} CPU-s"
            f" ({large.seconds / small.seconds:.1f})",
            flush=True,
        )


def main():
    """Compares both sizes on Kafka, on the embedded log, and under a flood."""
    with tempfile.TemporaryDirectory() as folder, broker(Path(folder)) as brokers:
        on_kafka = partial(measure_pipeline, brokers, partitions=8, files="none")
        embedded = partial(measure_pipeline, "", partitions=1, files="chrome")
        compare("Kafka, 8 partitions, events", _BASE_EVENTS, on_kafka)
        compare("Embedded, with trace files", _BASE_EVENTS // 5, embedded)
        compare("Starts that never end", _BASE_EVENTS // 20, partial(measure_flood, brokers))


if __name__ == "__main__":
    main()
