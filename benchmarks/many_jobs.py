"""What a user waits for with 2,000 other jobs in the store, beside what they wait for with 20."""

import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import committing, processes
from benchmarks.report import Row, ratios, spread
from benchmarks.workers import RELEASE, TODAY
from ticktrace_loadgen.hosts import SimulatedHosts
from ticktrace_loadgen.job import SimulatedJob
from ticktrace_loadgen.shape import JobShape

_JOB_COUNTS = (2000, 20)
_RUNS = 7
_RANKS = 4
_STEPS = 20
_SCRIPT = "import ticktrace\nfor step in ticktrace.steps(range(20)): pass"
_TOKEN = "the benchmark's own token"


def _commits(job_count):
    """A commit for each of some short jobs, of which the first is the one that is looked at."""
    for number in range(job_count + 1):
        start_ns = time.time_ns() - 2 * _STEPS * 10**9
        job = SimulatedJob(JobShape(_RANKS, step_seconds=1))
        hosts = SimulatedHosts(job, f"job-{number}", "1", _RANKS, start_ns)
        yield time.time(), [batch for _, batch in hosts.batches(range(1), _STEPS * 10**9, True)]


def _fill_store(version, folder, job_count):
    if not (folder / "stored").exists():
        folder.mkdir(parents=True)
        committing.store_commits(version, folder, _commits(job_count))
        version.run(processes.environment(folder), "sink", "traces", "--drain")
        (folder / "stored").touch()


def _run_command(version, folder, *arguments):
    subprocess.run(
        version.command(*arguments),
        env=processes.environment(folder),
        capture_output=True,
        check=True,
    )


def _front_page(version, folder, stack):
    """Starts `web`, and returns a function that fetches its front page."""
    (folder / "token").write_text(_TOKEN)
    log = folder / "web.log"
    command = version.command("web", "--port=0", f"--token-file={folder / 'token'}")
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=processes.environment(folder), stdout=file, stderr=file
        )
    stack.enter_context(server)
    stack.callback(server.terminate)
    while not (address := re.search(r"http://[0-9a-z.]+:[0-9]+/", log.read_text())):
        assert server.poll() is None, log.read_text()
        time.sleep(0.1)
    request = urllib.request.Request(address[0], headers={"Authorization": f"Bearer {_TOKEN}"})

    def fetch():
        with urllib.request.urlopen(request) as response:
            assert b"job-" in response.read()

    return fetch


def _views(version, folder, stack):
    command = partial(partial, _run_command, version, folder)
    return {
        "`jobs`": command("jobs"),
        "`report`": command("report", "--job=job-0"),
        "`run`": command("run", "--job=new", "--", sys.executable, "-c", _SCRIPT),
        "The front page": _front_page(version, folder, stack),
    }


def _wall_ms(view):
    began = time.perf_counter()
    view()
    return (time.perf_counter() - began) * 1000


def _measure(version, folders):
    """Returns each view's times by the wall clock, in the large store and in the small one."""
    with ExitStack() as stack:
        large, small = (_views(version, folder, stack) for folder in folders)
        times = {}
        for name in large:
            _, *runs = [(_wall_ms(large[name]), _wall_ms(small[name])) for _ in range(_RUNS + 1)]
            times[name] = list(zip(*runs, strict=True))
        return times


def rows(kept_folder=None):
    """Yields how much longer each view takes beside the many jobs."""
    results = []
    with tempfile.TemporaryDirectory() as temporary_folder:
        parent = Path(kept_folder or temporary_folder).resolve()
        for name, version in (("today", TODAY), ("release", RELEASE)):
            folders = [parent / f"{name}-{job_count}-jobs" for job_count in _JOB_COUNTS]
            for folder, job_count in zip(folders, _JOB_COUNTS, strict=True):
                _fill_store(version, folder, job_count)
            results.append(_measure(version, folders))
    today, release = results
    for name, times in today.items():
        title = "{} with {:,} other jobs, and with {}; the last release".format(name, *_JOB_COUNTS)
        costs = "; ".join(
            f"{spread(large_ms, 0)} and {spread(small_ms, 0)} ms by the wall clock"
            for large_ms, small_ms in (times, release[name])
        )
        yield Row(title, costs, ratios(*times), "times the time", at_most=1.5)
