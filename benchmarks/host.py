"""What tracing costs a training host: at the start, and while its ranks record."""

import json
import subprocess
import sys
import tempfile
import time
import uuid

from benchmarks import processes
from benchmarks.report import Row, ratios, spread

RANKS, SECONDS, WINDOWS = 8, 5, 5
START = """
import time
def resident(): return int(open("/proc/self/statm").read().split()[1]) * 4096
size, start = resident(), time.process_time()
{}
print(time.process_time() - start, resident() - size)
"""
# 2,000 spans a second, in steps of 100 ms. A step of no tracing is timed too, and taken off.
TRAINER = """
import sys, time, ticktrace
from contextlib import nullcontext
names, spent, began = [f"layer{n}" for n in range(197)], 0, time.monotonic()
def clock(step):
    start = time.thread_time()
    step()
    return time.thread_time() - start
def traced():
    with ticktrace.step():
        for name in names:
            with ticktrace.span(name): pass
        with ticktrace.span("forward", tokens=4096): pass
        with ticktrace.collective("all_reduce"): pass
def untraced():
    for name in names: pass
for step in range(int(sys.argv[1])):
    time.sleep(max(began + step / 10 - time.monotonic(), 0))
    spent += (clock(traced) - clock(untraced)) * (step > 0)
print(spent / step * 10)
"""


def start_rows():
    """With a shipper running, as in a pod or for every rank but a host's first."""
    with tempfile.TemporaryDirectory() as folder:
        variables = processes.environment(folder, ring_dir=f"/dev/shm/{uuid.uuid4().hex}")
        shipper = processes.start(variables, "ship")
        time.sleep(5)

        def cost(statement):
            command = [sys.executable, "-c", START.format(statement)]
            return [*map(float, subprocess.check_output(command, env=variables).split())]

        runs = [
            (cost("import ticktrace; ticktrace.mark('m')"), cost("import logging"))
            for _ in range(21)
        ]
        shipper.terminate()
        processes.finish(shipper)
        processes.output(variables, "serve", "--drain")
        processes.remove_rings(variables)
        assert processes.stored(folder) == {"mark": len(runs)}
    ours, theirs = ([seconds * 1000 for seconds, _ in side] for side in zip(*runs, strict=True))
    costs = f"{spread(ours, 1)} ms; {spread(theirs, 1)} ms"
    what = "`import ticktrace` and the first event"
    yield Row(f"{what}; `import logging`", costs, ratios(ours, theirs), "times the time", most=2)
    megabytes = [size / 1e6 for (_, size), _ in runs]
    yield Row(what, "beside the ring's 9.6 MB of shared memory", megabytes, "MB", most=10)


def rows(brokers):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"brokers": brokers, "topic_prefix": uuid.uuid4().hex, "host_seconds": 1}
        settings |= {"ring_dir": f"/dev/shm/{uuid.uuid4().hex}", "shipper": "external", "job": "j"}
        variables, steps = processes.environment(folder, **settings), 10 * SECONDS * (WINDOWS + 2)
        processes.output(variables, "topics", "create", "--partitions=1")
        shipper = processes.start(variables, "ship")
        command = [sys.executable, "-c", TRAINER, str(steps)]
        trainers = [
            subprocess.Popen(command, env=variables | {"RANK": str(rank)}, stdout=subprocess.PIPE)
            for rank in range(RANKS)
        ]
        time.sleep(1.5 * SECONDS)
        shipping = processes.cores([shipper], SECONDS, WINDOWS)
        recording = sum(float(trainer.communicate()[0]) for trainer in trainers)
        shipper.terminate()
        processes.finish(shipper)
        processes.output(variables, "process", "convert", "--drain")
        (job,) = json.loads(processes.output(variables, "jobs", "--json"))
        processes.remove_rings(variables)
    assert (job["events"] >= RANKS * steps * 200, job["dropped"]) == (True, 0), job
    costs = f"shipper {spread([c * 1000 for c in shipping], 0)} ms a second"
    costs += f", ranks {recording * 1000:.0f}"
    shares = [(cores + recording) / RANKS * 100 for cores in shipping]
    yield Row(
        "A host of 8 ranks, each 2,000 spans a second", costs, shares, "% of 8 cores", most=0.5
    )
