"""What tracing costs a training host: at the start, and while its ranks record."""

import json
import subprocess
import sys
import tempfile
import time
import uuid

from benchmarks import processes
from benchmarks.report import Row, ratios, spread

_RANKS = 8
_WINDOW_SECONDS = 5
_WINDOWS = 5
_STEPS_PER_SECOND = 10
_SPANS_PER_STEP = 200
_START_RUNS = 21
# It prints the CPU seconds and the resident bytes that a statement takes.
_TIME_STATEMENT = """
import time
def resident(): return int(open("/proc/self/statm").read().split()[1]) * 4096
size = resident()
start = time.process_time()
{}
print(time.process_time() - start, resident() - size)
"""
# It records 2,000 spans a second, in steps of 100 ms, and prints the cores that this takes. A step
# without tracing is timed too, and subtracted. The first step is left out.
_TRAINER = """
import sys, time, ticktrace
from contextlib import nullcontext
names = [f"layer{n}" for n in range(197)]
spent = 0
began = time.monotonic()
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
    added = clock(traced) - clock(untraced)
    if step > 0: spent += added
print(spent / step * 10)
"""


def _measure_statement(statement, variables):
    """Returns the CPU milliseconds and the megabytes that a statement takes in a new process."""
    command = [sys.executable, "-c", _TIME_STATEMENT.format(statement)]
    seconds, size_bytes = map(float, subprocess.check_output(command, env=variables).split())
    return seconds * 1000, size_bytes / 1e6


def start_rows():
    """Yields the time and the memory of a first event.

    A shipper is already running, as it is in a pod, or for every rank but a host's first.
    """
    our_ms = []
    our_megabytes = []
    peer_ms = []
    with tempfile.TemporaryDirectory() as folder:
        variables = processes.environment(folder, ring_dir=f"/dev/shm/{uuid.uuid4().hex}")
        shipper = processes.start(variables, "ship")
        time.sleep(5)
        for _ in range(_START_RUNS):
            ms, megabytes = _measure_statement("import ticktrace; ticktrace.mark('m')", variables)
            our_ms.append(ms)
            our_megabytes.append(megabytes)
            ms, _ = _measure_statement("import logging", variables)
            peer_ms.append(ms)
        shipper.terminate()
        processes.finish(shipper)
        processes.output(variables, "serve", "--drain")
        processes.remove_rings(variables)
        assert processes.count_stored(folder) == {"mark": _START_RUNS}

    title = "`import ticktrace` and the first event"
    costs = f"{spread(our_ms, 1)} ms; {spread(peer_ms, 1)} ms"
    slowdowns = ratios(our_ms, peer_ms)
    yield Row(f"{title}; `import logging`", costs, slowdowns, "times the time", at_most=2)
    yield Row(title, "beside the ring's 9.6 MB of shared memory", our_megabytes, "MB", at_most=10)


def rows(brokers):
    """Yields the share of a host's cores that its busy ranks and their shipper use for tracing."""
    steps = _STEPS_PER_SECOND * _WINDOW_SECONDS * (_WINDOWS + 2)
    with tempfile.TemporaryDirectory() as folder:
        variables = processes.environment(
            folder,
            brokers=brokers,
            topic_prefix=uuid.uuid4().hex,
            host_seconds=1,
            ring_dir=f"/dev/shm/{uuid.uuid4().hex}",
            shipper="external",
            job="j",
        )
        processes.output(variables, "topics", "create", "--partitions=1")
        shipper = processes.start(variables, "ship")
        command = [sys.executable, "-c", _TRAINER, str(steps)]
        trainers = [
            subprocess.Popen(command, env=variables | {"RANK": str(rank)}, stdout=subprocess.PIPE)
            for rank in range(_RANKS)
        ]
        time.sleep(1.5 * _WINDOW_SECONDS)
        shipper_cores = processes.measure_cores(shipper, _WINDOW_SECONDS, _WINDOWS)
        trainer_cores = sum(float(trainer.communicate()[0]) for trainer in trainers)
        shipper.terminate()
        processes.finish(shipper)
        processes.output(variables, "process", "convert", "--drain")
        (job,) = json.loads(processes.output(variables, "jobs", "--json"))
        processes.remove_rings(variables)
    assert job["events"] >= _RANKS * steps * _SPANS_PER_STEP, job
    assert job["dropped"] == 0, job

    title = "A host of 8 ranks, each 2,000 spans a second"
    shipper_ms = [cores * 1000 for cores in shipper_cores]
    costs = f"shipper {spread(shipper_ms, 0)} ms a second, ranks {trainer_cores * 1000:.0f}"
    percents = [(cores + trainer_cores) / _RANKS * 100 for cores in shipper_cores]
    yield Row(title, costs, percents, "% of 8 cores", at_most=0.5)
