"""Each worker's memory and time at ten times the input, and `pair` under a flood of starts."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks import processes
from devtools.broker import broker, free_port

RANKS, USUAL = 8, 10_000_000
# Each step has 100 events. Waiting for the shipper now and then keeps the ring from dropping any.
JOB = """
import sys, ticktrace
for step in ticktrace.steps(range(int(sys.argv[1]) // 100)):
    ticktrace.flow_start(step, scope="rank")
    for layer in range(96):
        with ticktrace.span("layer"): pass
    ticktrace.flow_end(step, scope="rank")
    if step % 500 == 499: assert ticktrace.flush(600)
"""
FLOOD = """
import sys, ticktrace
for key in range(int(sys.argv[1])):
    ticktrace.flow_start(key, scope="rank")
    if key % 50_000 == 49_999: assert ticktrace.flush(600)
"""


@contextmanager
def shipped(brokers, job, events, partitions):
    """Real trainers and a real shipper fill `raw`. Each later worker meets its whole backlog."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "brokers": brokers,
            "topic_prefix": uuid.uuid4().hex,
            "shipper": "external",
            "job": "scale",
        }
        variables = processes.environment(folder, **settings)
        processes.run(variables, "topics", "create", f"--partitions={partitions}")
        shipper = processes.start(variables, "ship")
        command = [sys.executable, "-c", job, str(events // RANKS)]
        ranks = [subprocess.Popen(command, env=variables | {"RANK": str(n)}) for n in range(RANKS)]
        assert [rank.wait() for rank in ranks] == [0] * RANKS
        shipper.terminate()
        yield folder, variables, processes.finish(shipper)


def await_metrics(port, *lines):
    while True:
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            text = page.read().decode()
            if all(line in text for line in lines):
                return
        time.sleep(1)


def pipeline(brokers, events, partitions, files):
    with shipped(brokers, JOB, events, partitions) as (folder, variables, shipper):
        costs, port = {"ship": shipper}, free_port()
        metrics = processes.start(variables, "sink", "prometheus", f"--metrics-port={port}")
        await_metrics(port, "ticktrace_sink_active 1")
        costs["convert"] = processes.run(variables, "process", "convert", "--drain")
        # The whole backlog is inside one window, so only a cap that both sizes reach bounds it.
        costs["pair"] = processes.run(variables, "process", "pair", "--drain", "--max-halves=20000")
        costs["traces"] = processes.run(variables, "sink", "traces", "--drain", f"--files={files}")
        await_metrics(port, 'ticktrace_streams{state="finished",training_job="scale"} 8')
        metrics.terminate()
        costs["prometheus"] = processes.finish(metrics)
        with multiprocessing.get_context("spawn").Pool(1) as apart:
            counts = apart.apply(processes.stored, [folder])
    assert (counts.pop("flow"), sum(counts.values())) == (events // 100, events), counts
    return costs


def flood(brokers, starts):
    with shipped(brokers, FLOOD, starts, partitions=1) as (_, variables, _):
        processes.run(variables, "process", "convert", "--drain")
        return {"pair": processes.run(variables, "process", "pair", "--drain")}


def compare(title, usual, measure):
    print(f"\n{title}: {usual:,} and {10 * usual:,}", flush=True)
    small, large = measure(usual), measure(10 * usual)
    for name in small:
        (memory, seconds), (more_memory, more_seconds) = small[name], large[name]
        print(
            f"  {name:10} {memory:5.0f} to {more_memory:5.0f} MB ({more_memory / memory:.2f})"
            f"  {seconds:6.1f} to {more_seconds:6.1f} CPU-s ({more_seconds / seconds:.1f})",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, broker(Path(home)) as address:
        compare("Kafka, 8 partitions, events", USUAL, lambda n: pipeline(address, n, 8, "none"))
        compare("Embedded, with trace files", USUAL // 5, lambda n: pipeline("", n, 1, "chrome"))
        compare("Starts that never end", USUAL // 20, lambda n: flood(address, n))
