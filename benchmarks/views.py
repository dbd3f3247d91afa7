"""The views of a few steps, from a store and from one 100 times as large."""

import io
import tempfile
import threading
import time
from contextlib import closing

from benchmarks.report import Row, ratios, spread
from ticktrace_cli.workers import wiring
from ticktrace_loadgen import sending
from ticktrace_loadgen.hosts import SimulatedHosts
from ticktrace_loadgen.job import SimulatedJob
from ticktrace_loadgen.shape import JobShape
from ticktrace_query import Traces
from ticktrace_settings.settings import Settings

RANKS, SPANS, STEPS_IN_FILE, FILES, RUNS = 16, 20, 64, 2, 7


def fill(folder, times):
    """Files are small, so that the larger store also has 100 times as many."""
    settings, steps = Settings.resolve(data_dir=folder), STEPS_IN_FILE * FILES * times
    hosts = SimulatedHosts(
        SimulatedJob(JobShape(RANKS, 1 / 16, SPANS, 0)), "j", "1", 8, 18 * 10**17
    )
    with closing(settings.open_log()) as log:
        sending.send(log, hosts, steps // 16, False, lambda: False)
    size = STEPS_IN_FILE * RANKS * SPANS * 74
    for worker in (
        wiring.convert(settings),
        wiring.trace_sink(settings, wiring.RollingFormat.NONE, roll_bytes=size),
    ):
        worker.run(threading.Event(), drain=True)
    return settings, steps


def export(settings, steps):
    trace = (
        Traces(settings).job("j").trace(ranks=range(8), steps=range(steps // 2, steps // 2 + 10))
    )
    trace.write(io.BytesIO(), "pftrace")
    assert trace.counts == {"span": 8 * 10 * SPANS}


def last_steps(settings, steps):
    report = Traces(settings).job("j").report(last=100)
    assert len(report.step_numbers) in (99, 100)


def rows():
    """In this process: a command's start would hide the difference."""
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        stores = fill(large, 100), fill(small, 1)
        for what, view in (
            ("`export` of 10 steps of 8 ranks", export),
            ("`report` of 100 steps", last_steps),
        ):
            runs = [[], []]
            for _ in range(RUNS):
                for times, store in zip(runs, stores, strict=True):
                    start = time.process_time()
                    view(*store)
                    times.append((time.process_time() - start) * 1000)
            costs = f"{spread(runs[0], 0)} ms; {spread(runs[1], 0)} ms"
            yield Row(
                f"{what}; from a store 100 times smaller",
                costs,
                ratios(*runs),
                "times the time",
                most=2,
            )
