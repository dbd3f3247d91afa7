"""`report` of a job that has run for a month, beside the last release's on the same events.

It is measured twice: as it is stored, when the report has to read every step, and once the
concluder has been at it, as in any deployment.
"""

import shutil
import tempfile
import time
from pathlib import Path

from benchmarks import committing, long_job, processes
from benchmarks.workers import RELEASE, TODAY
from ticktrace_loadgen.hosts import SimulatedHosts
from ticktrace_loadgen.job import SimulatedJob

DAYS = 30
MIN_DAYS = 2
_RANKS = 64
_HOST_RANKS = 8
_STEP_SECONDS = 10
_COMMIT_SECONDS = 300
_DAY_SECONDS = 86_400
_STRAGGLER_RANK = 37
_STRAGGLER_STEPS = [10_000, 10_600]  # in the second day


def _commits(days):
    shape = long_job.straggling_shape(_RANKS, _STEP_SECONDS, _STRAGGLER_RANK, _STRAGGLER_STEPS)
    seconds = days * _DAY_SECONDS
    start_seconds = round(time.time()) - seconds
    hosts = SimulatedHosts(SimulatedJob(shape), "long", "1", _HOST_RANKS, start_seconds * 10**9)
    for age in range(_COMMIT_SECONDS, seconds + 1, _COMMIT_SECONDS):
        batches = hosts.batches(range(_RANKS // _HOST_RANKS), age * 10**9, age == seconds)
        yield start_seconds + age, [batch for _, batch in batches]


def _measure(version, folder):
    """Returns the results before and after the concluder, which the last release lacks."""
    shutil.rmtree(folder / "store" / "incidents", ignore_errors=True)
    before = long_job.measure_reports(version, folder)
    if version is RELEASE:
        return before, before
    version.run(processes.environment(folder), "sink", "traces", "--drain")
    return before, long_job.measure_reports(version, folder)


def rows(days, kept_folder=None):
    """Yields the time and the memory of `report`, and whether it finds the straggler of day 2."""
    with tempfile.TemporaryDirectory() as temporary_folder:
        results = []
        for name, version in (("today", TODAY), ("release", RELEASE)):
            folder = Path(kept_folder or temporary_folder).resolve() / f"{name}-{days}-days"
            if not (folder / "stored").exists():
                folder.mkdir(parents=True)
                committing.store_commits(version, folder, _commits(days))
                (folder / "stored").touch()
            results.append(_measure(version, folder))
        (unreviewed, reviewed), (of_release, _) = results
    title = f"`report` of {days} days of {_RANKS} ranks; the last release"
    straggler = _STRAGGLER_RANK, _STRAGGLER_STEPS
    yield from long_job.report_rows(title, [reviewed, of_release], *straggler)
    title = "The same with no incidents kept, so that it reads every step"
    yield from long_job.report_rows(title, [unreviewed, of_release], *straggler)
