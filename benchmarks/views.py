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

_RUNS = 7
_RANKS = 16
_SPANS_PER_STEP = 20
_STEPS_PER_SECOND = 16
_STEPS_PER_FILE = 64
_BYTES_PER_SPAN = 74  # in the sink's buffer
_FILES_IN_SMALL_STORE = 2


def _fill_store(folder, file_count):
    """Stores a simulated job in small files, and returns the settings and the number of steps."""
    settings = Settings.resolve(data_dir=folder)
    steps = _STEPS_PER_FILE * file_count
    shape = JobShape(_RANKS, step_seconds=1 / _STEPS_PER_SECOND, spans=_SPANS_PER_STEP, flows=0)
    hosts = SimulatedHosts(
        SimulatedJob(shape), name="j", attempt="1", host_ranks=8, start_ns=18 * 10**17
    )
    with closing(settings.open_log()) as log:
        seconds = steps // _STEPS_PER_SECOND
        sending.send(log, hosts, seconds, is_paced=False, should_stop=lambda: False)
    file_bytes = _STEPS_PER_FILE * _RANKS * _SPANS_PER_STEP * _BYTES_PER_SPAN
    for worker in (
        wiring.convert(settings),
        wiring.summarize(settings),
        wiring.trace_sink(settings, wiring.RollingFormat.NONE, roll_bytes=file_bytes),
        wiring.step_sink(settings),
    ):
        worker.run(threading.Event(), drain=True)
    return settings, steps


def _export_middle_steps(settings, steps):
    middle = steps // 2
    trace = Traces(settings).job("j").trace(ranks=range(8), steps=range(middle, middle + 10))
    trace.write(io.BytesIO(), "pftrace")
    assert trace.counts == {"span": 8 * 10 * _SPANS_PER_STEP}


def _report_last_steps(settings, steps):
    report = Traces(settings).job("j").report(last=100)
    assert len(report.step_numbers) in (99, 100)


def _cpu_ms(view, store):
    start = time.process_time()
    view(*store)
    return (time.process_time() - start) * 1000


def rows():
    """Yields how much longer each view takes from the larger store.

    They run in this process, because a command's start would hide the difference.
    """
    with (
        tempfile.TemporaryDirectory() as small_folder,
        tempfile.TemporaryDirectory() as large_folder,
    ):
        large_store = _fill_store(large_folder, 100 * _FILES_IN_SMALL_STORE)
        small_store = _fill_store(small_folder, _FILES_IN_SMALL_STORE)
        for name, view in (
            ("`export` of 10 steps of 8 ranks", _export_middle_steps),
            ("`report` of 100 steps", _report_last_steps),
        ):
            runs = [(_cpu_ms(view, large_store), _cpu_ms(view, small_store)) for _ in range(_RUNS)]
            large_ms, small_ms = zip(*runs, strict=True)
            title = f"{name}; from a store 100 times smaller"
            costs = f"{spread(large_ms, 0)} ms; {spread(small_ms, 0)} ms"
            yield Row(title, costs, ratios(large_ms, small_ms), "times the time", at_most=2)
