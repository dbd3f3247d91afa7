"""`export` of a large job, beside the last release's on the same events.

The job is `loadgen`'s default, with collectives and flows, on eight hosts whose clocks are aligned.
Each version's own workers store it, on the embedded log.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from benchmarks import processes
from benchmarks.report import Row
from benchmarks.workers import PARTITIONS, RELEASE, TODAY
from ticktrace_loadgen import sending
from ticktrace_loadgen.hosts import SimulatedHosts
from ticktrace_loadgen.job import SimulatedJob
from ticktrace_loadgen.shape import JobShape
from ticktrace_schemas.topics import Topic
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings
from ticktrace_transport.log import LogEntry

EVENTS = 16_000_000
_RANKS = 64
_HOST_RANKS = 8
_STEP_SECONDS = 0.4
_START_NS = 179 * 10**16
_BATCH_NS = 10 * 10**9  # of the job's time: a shipper's many small batches would take too long
_FORMATS = {"json": "Chrome JSON", "pftrace": "Perfetto protobuf"}
# A process starts with the peak memory of its parent, so a small parent runs the command.
_MEASURE = """
import json, resource, subprocess, sys
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
assert done.returncode == 0, done.stderr
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime, done.stdout]))
"""


class _Export(NamedTuple):
    megabytes: float  # the peak of resident memory
    seconds: float  # of CPU
    output: str

    @property
    def counts(self):
        """What the command says that it has written."""
        return self.output.partition("; spans: ")[2].splitlines()[0]


def _send_job(version, folder):
    """Appends the job to `raw`, and returns how long it lasts."""
    job = SimulatedJob(JobShape(_RANKS, _STEP_SECONDS))
    hosts = SimulatedHosts(job, "large", "1", _HOST_RANKS, _START_NS)
    with closing(Settings.resolve(data_dir=folder).open_log()) as log:
        ns = 0
        is_last = False
        while not is_last:
            ns += _BATCH_NS
            is_last = hosts.events >= EVENTS
            for host, batch in hosts.batches(range(len(hosts)), ns, is_last):
                partition = sending.host_partition(host, PARTITIONS)
                log.append([LogEntry(Topic.RAW, partition, each) for each in version.encode(batch)])
    return ns


def _store_job(version, folder):
    """Stores the job in a folder, unless an earlier run has. Returns how long the job lasts."""
    done = folder / "stored"
    if not done.exists():
        folder.mkdir(parents=True)
        variables = processes.environment(folder)
        version.run(variables, "topics", "create", f"--partitions={PARTITIONS}")
        length_ns = _send_job(version, folder)
        for stage, worker in version.workers.items():
            if stage != "prometheus":
                flags = ["--files=none"] if stage == "traces" else []
                version.run(variables, *worker.arguments, *flags, "--drain")
        done.write_text(str(length_ns))
    return int(done.read_text())


def _export(version, folder, suffix, *flags):
    path = folder / f"trace.{suffix}"
    command = version.command("export", "--job=large", f"--output={path}", *flags)
    measure = [sys.executable, "-c", _MEASURE, *command]
    result = subprocess.check_output(measure, env=processes.environment(folder))
    path.unlink()
    return _Export(*json.loads(result))


def rows(kept_folder=None):
    """Yields the memory and the time of `export`, and how the memory grows with the events."""
    with tempfile.TemporaryDirectory() as temporary_folder:
        root = Path(kept_folder or temporary_folder).resolve()
        _store_job(RELEASE, root / "release-export")
        length_ns = _store_job(TODAY, root / "today-export")
        first_quarter = f"--until={notation.rfc3339(_START_NS + length_ns // 4)}"
        for suffix, name in _FORMATS.items():
            ours = _export(TODAY, root / "today-export", suffix)
            theirs = _export(RELEASE, root / "release-export", suffix)
            quarter = _export(TODAY, root / "today-export", suffix, first_quarter)
            assert "Aligned 7 clocks" in ours.output, ours.output
            assert ours.counts == theirs.counts, (ours.output, theirs.output)

            title = f"`export` of {EVENTS // 10**6} M events as {name}; the last release"
            costs = f"{ours.megabytes:,.0f} MB; {theirs.megabytes:,.0f} MB"
            yield Row(title, costs, [ours.megabytes], "MB", at_most=1000)
            costs = f"{ours.seconds:.1f} s; {theirs.seconds:.1f} s"
            ratio = ours.seconds / theirs.seconds
            yield Row("The same, in time", costs, [ratio], "times the time", at_most=1.25)
            costs = f"{ours.megabytes:,.0f} MB; {quarter.megabytes:,.0f} MB"
            ratio = ours.megabytes / quarter.megabytes
            title = "The same; a quarter of those events"
            yield Row(title, costs, [ratio], "times the memory", at_most=1.25)
