"""What the evidence of a rank's resources costs: a trainer's step, and a host of 8 ranks."""

import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import psutil

from benchmarks import processes
from benchmarks.report import Row, spread
from ticktrace_shipper import links

_FAKE_NVML = Path(__file__).parents[2] / "tests" / "support" / "fake_nvml.c"
_FIGURES = ("clock", "max_clock", "temperature", "reasons", "used", "corrected", "uncorrected")
_LAUNCHES = 3
_RANKS = 8
_WARM_UP_SECONDS = 45  # until the sampling threads keep to their share of a core
_WINDOW_SECONDS = 10
_WINDOWS = 5


def _step_rows():
    script = Path(__file__).with_name("step_job.py")
    command = [*processes.TICKTRACE, "run", "--", processes.python_of("pytorch"), script]
    launches = []
    for _ in range(_LAUNCHES):
        with tempfile.TemporaryDirectory() as folder:
            variables = processes.environment(folder, hooks_off="") | processes.PYTORCH_VARIABLES
            done = subprocess.run(command, env=variables, capture_output=True, check=True)
        launches.append(json.loads(done.stdout.splitlines()[0]))
    step_us = statistics.median(launch["step"] for launch in launches)
    for kind in ("without", "with"):
        added_us = [launch[kind] for launch in launches]
        title = f"Resources: a PyTorch step {kind} a sample"
        yield Row(title, f"the step takes {step_us:,.0f} us", added_us, "us more", at_most=20)


def _cpu_ns(task):
    return int(Path(task, "schedstat").read_text().split()[0])


def _threads(pid):
    return list(Path(f"/proc/{pid}/task").iterdir())


@contextmanager
def _host(brokers, hooks_off):
    """Runs a shipper and its ranks. It gives the shipper, the ranks, and their ring folder."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/libnvidia-ml.so.1"
        subprocess.run(["cc", "-w", "-shared", "-fPIC", _FAKE_NVML, "-o", library], check=True)
        for name in _FIGURES:
            Path(folder, name).write_text("1")
        rings = f"/dev/shm/{uuid.uuid4().hex}"
        settings = {"brokers": brokers, "topic_prefix": uuid.uuid4().hex, "shipper": "external"}
        variables = processes.environment(folder, ring_dir=rings, hooks_off=hooks_off, **settings)
        variables |= {"FAKE_NVML": folder, "LD_LIBRARY_PATH": folder}
        processes.output(variables, "topics", "create", "--partitions=1")
        shipper = processes.start(variables, "ship")
        command = [sys.executable, Path(__file__).with_name("rank_job.py")]
        ranks = [
            subprocess.Popen(command, env=variables | {"RANK": str(rank)}, stdin=subprocess.PIPE)
            for rank in range(_RANKS)
        ]
        try:
            yield shipper, ranks, rings
        finally:
            for rank in ranks:
                rank.communicate()
            shipper.terminate()
            processes.finish(shipper)
            processes.remove_rings(variables)


def _link_counters(folder):
    """Returns the shipper's reader of InfiniBand, on files for a port of each rank."""
    for rank in range(_RANKS):
        counters = Path(folder, f"mlx5_{rank}", "ports", "1", "counters")
        counters.mkdir(parents=True)
        for name in links._COUNTERS:
            (counters / name).write_text("1")
    links.ADAPTERS = Path(folder)
    return links.LinkCounters()


def _host_row(brokers):
    """A second host, whose sampling is off, runs at the same time. Its costs are subtracted."""
    with ExitStack() as stack:
        shipper, ranks, rings = stack.enter_context(_host(brokers, "gc"))
        other_shipper, other_ranks, _ = stack.enter_context(_host(brokers, "gc,resources"))
        time.sleep(_WARM_UP_SECONDS)
        threads = [thread for rank in ranks for thread in _threads(rank.pid)]
        other_threads = [thread for rank in other_ranks for thread in _threads(rank.pid)]
        samplers = [each for each in threads if (each / "comm").read_text() == "ticktrace-usage\n"]
        readers = [
            f"/proc/{each.pid}"
            for each in psutil.process_iter(["cmdline"])
            if rings in " ".join(each.info["cmdline"] or ())
        ]
        assert len(samplers) == len(readers) == _RANKS
        link_counters = _link_counters(stack.enter_context(tempfile.TemporaryDirectory()))
        link_rings = [SimpleNamespace(is_trainer=True, header=[0] * 64)] * _RANKS
        (link_thread,) = (each for each in threading.enumerate() if each.name == "links")
        tasks = {
            "InfiniBand": ([f"/proc/self/task/{link_thread.native_id}"], []),
            "sampling threads": (samplers, []),
            "GPUs' readers": (readers, []),
            "the ranks' other threads": (set(threads) - set(samplers), other_threads),
            "shipper": (_threads(shipper.pid), _threads(other_shipper.pid)),
        }
        totals_ns = []
        for window in range(_WINDOWS + 1):
            for _ in range(_WINDOW_SECONDS if window else 0):
                link_counters.post(link_rings)
                time.sleep(1)
            totals_ns.append(
                [sum(map(_cpu_ns, on)) - sum(map(_cpu_ns, off)) for on, off in tasks.values()]
            )
    percents = [
        [(after - before) / _WINDOW_SECONDS / 1e7 for before, after in zip(*pair, strict=True)]
        for pair in pairwise(totals_ns)
    ]
    by_part = zip(tasks, zip(*percents, strict=True), strict=True)
    costs = ", ".join(f"{name} {spread(values)}" for name, values in by_part)
    title = "Resources: a host of 8 ranks, each with 64 threads, 4 workers and a GPU"
    return Row(title, costs, list(map(sum, percents)), "% of a core", at_most=0.5)


def rows(brokers):
    """Yields the time that is added to a step, and the share of a core that a host spends."""
    yield from _step_rows()
    yield _host_row(brokers)
