"""The shipper of a host on which PyTorch's hooks trace 8 ranks, beside the last release's.

Each version traces its own copy of one job. Both run at once, so they meet the same machine.
Today's hooks record all that the release's do, and a few events more.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

from benchmarks import processes
from benchmarks.report import Row, ratios, spread

_RANKS = 8
_STEPS_PER_SECOND = 10
_STEPS_PER_WINDOW = 100
_WINDOWS = 5
# A window before the measured ones is for starting, and half a one after them for ending.
_STEPS = _STEPS_PER_WINDOW * (_WINDOWS + 1) + _STEPS_PER_WINDOW // 2
_JOB = Path(__file__).with_name("hooks") / "host_job.py"
# The events that every run of the job has alike. Which worker loads a batch may differ.
_REPEATABLE_EVENTS = """
    SELECT rank, kind, category, name, count(*) FROM events
    WHERE category IN ('step', 'model', 'data', 'collective', 'wait', 'flow', 'user')
    GROUP BY ALL ORDER BY ALL"""
_COLLECTIVES = """
    SELECT rank, name, args ->> 'group', args ->> 'seq', args ->> 'bytes', args ->> 'ranks'
    FROM events WHERE category = 'collective'"""
_HOST_SAMPLES = "SELECT count(*) FROM events WHERE name = 'cpu_busy_percent'"


class _TracedHost:
    """The job, with the library and the shipper of the ticktrace that one Python has."""

    def __init__(self, python, folder, brokers):
        self._folder = folder
        self._variables = processes.environment(
            folder,
            brokers=brokers,
            topic_prefix=uuid.uuid4().hex,
            host_seconds=1,
            hooks_off="",
            ring_dir=f"/dev/shm/{uuid.uuid4().hex}",
            shipper="external",
            job="j",
        )
        processes.output(self._variables, "topics", "create", "--partitions=1")
        ticktrace = [python, "-m", "ticktrace_cli"]
        hook_path = subprocess.check_output([*ticktrace, "hook-path"], text=True).strip()
        self._shipper = subprocess.Popen([*ticktrace, "ship"], env=self._variables)
        # The kernel forgets the peak when `ship` starts itself afresh, which it does early on.
        self._early_megabytes = 0
        while not Path(self._variables["TICKTRACE_RING_DIR"], "shipper.lock").exists():
            self._early_megabytes = max(self._early_megabytes, self._peak_megabytes())
            time.sleep(0.002)
        arguments = map(str, (_RANKS, _STEPS, _STEPS_PER_SECOND, f"{folder}/rendezvous"))
        self._job = subprocess.Popen(
            [processes.python_of("pytorch"), _JOB, *arguments],
            env=self._variables | processes.PYTORCH_VARIABLES | {"PYTHONPATH": hook_path},
            stdout=subprocess.PIPE,
        )

    def measure_windows(self):
        """Returns each window's seconds, and the milliseconds of the shipper's CPU in it."""
        # This is what `clock_getcpuclockid` makes. psutil's times have steps of 10 ms.
        process_clock = (~self._shipper.pid << 3) | 2
        moments = []
        cpu_ms = []
        for window in range(_WINDOWS + 1):
            self.wait_for_step((window + 1) * _STEPS_PER_WINDOW)
            moments.append(time.monotonic())
            cpu_ms.append(1000 * time.clock_gettime(process_clock))
        return _differences(moments), _differences(cpu_ms)

    def wait_for_step(self, step):
        """Returns once the job has done this step."""
        assert any(int(line) == step for line in self._job.stdout), "the job has ended early"

    def finish(self):
        """Waits for the job, and stops the shipper. Returns its peak of resident megabytes."""
        self._job.communicate()
        assert self._job.returncode == 0
        megabytes = max(self._early_megabytes, self._peak_megabytes())
        self._shipper.terminate()
        processes.finish(self._shipper)
        return megabytes

    def stored(self):
        """Stores what was shipped. Returns the counts of events, and the collectives' arguments."""
        import duckdb

        processes.output(self._variables, "serve", "--drain", "--files=none")
        (job,) = json.loads(processes.output(self._variables, "jobs", "--json"))
        assert (job["ranks"], job["dropped"], job["missing"]) == (_RANKS, 0, 0), job
        database = duckdb.connect()
        database.read_parquet(f"{self._folder}/store/events/*/*.parquet").create_view("events")
        ((host_samples,),) = database.sql(_HOST_SAMPLES).fetchall()
        assert host_samples >= _STEPS / _STEPS_PER_SECOND / 2, host_samples
        counts = database.sql(_REPEATABLE_EVENTS).fetchall()
        return set(counts), set(database.sql(_COLLECTIVES).fetchall())

    def close(self):
        """Ends whatever still runs, and removes the rings."""
        for process in (self._job, self._shipper):
            process.kill()
            process.wait()
        processes.remove_rings(self._variables)

    def _peak_megabytes(self):
        status = Path(f"/proc/{self._shipper.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024 / 1e6


def _differences(values):
    return [later - earlier for earlier, later in pairwise(values)]


def rows(brokers):
    """Yields the shipper's CPU time beside the release's, and its memory."""
    with ExitStack() as stack:
        hosts = []
        for python in (sys.executable, processes.python_of("release")):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            hosts.append(stack.enter_context(closing(_TracedHost(python, folder, brokers))))
        with ThreadPoolExecutor() as threads:
            windows = list(threads.map(_TracedHost.measure_windows, hosts))
        our_megabytes, release_megabytes = (host.finish() for host in hosts)
        (counts, collectives), (its_counts, its_collectives) = (host.stored() for host in hosts)
    assert counts >= its_counts, its_counts - counts
    assert collectives >= its_collectives
    assert {kind for _, kind, *_ in counts} >= {"span", "counter", "flow"}, counts
    assert len(its_collectives) > _RANKS * _STEPS, len(its_collectives)

    our_ms, release_ms = (ratios(cpu_ms, seconds) for seconds, cpu_ms in windows)
    our_seconds, _ = windows[0]
    pace = _WINDOWS * _STEPS_PER_WINDOW / sum(our_seconds)
    title = f"The shipper of {_RANKS} hooked ranks at {pace:.1f} steps a second; 327b941's"
    costs = f"{spread(our_ms, 1)} ms a second; {spread(release_ms, 1)}"
    yield Row(title, costs, ratios(our_ms, release_ms), "of it", at_most=0.5)
    costs = f"peak resident memory; {release_megabytes:.1f} MB"
    yield Row(title, costs, [our_megabytes], "MB", at_most=60)
