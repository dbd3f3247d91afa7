"""What the default PyTorch hooks add to a step, beside the same job without them."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import processes
from benchmarks.report import spread, verdict
from devtools.broker import TOOLS

ROUNDS, TARGET_US = 60, 250
JOB = [TOOLS / "pytorch" / "bin" / "python", Path(__file__).with_name("hooks_job.py")]
TICKTRACE = [sys.executable, "-m", "ticktrace_cli"]


def ask(job, what):
    print(what, file=job.stdin, flush=True)
    return float(job.stdout.readline())


def compare(label, plain, traced):
    for caches in ("warm", "cold"):
        rounds = [(ask(plain, caches), ask(traced, caches)) for _ in range(ROUNDS)]
        added = [ours - peer for peer, ours in rounds]
        print(
            f"{label}, {caches} caches: {spread([peer for peer, _ in rounds], 0)} us untraced,"
            f" {spread([ours / peer for peer, ours in rounds])} times that with hooks,"
            f" which add {spread(added, 0)} us;"
            f" target {TARGET_US}: {verdict(statistics.median(added) < TARGET_US)}"
        )


def main():
    with tempfile.TemporaryDirectory() as folder:
        variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        options = {
            "env": processes.environment(folder, files="none", hooks_off="") | variables,
            "cwd": folder,
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            subprocess.Popen(JOB, **options, **pipes) as plain,
            subprocess.Popen([*TICKTRACE, "run", "--", *JOB], **options, **pipes) as traced,
        ):
            ask(plain, "warm"), ask(traced, "warm")
            compare("before a capture", plain, traced)
            ask(traced, "capture")
            compare("after a capture", plain, traced)
        (job,) = json.loads(subprocess.check_output([*TICKTRACE, "jobs", "--json"], **options))
    assert job["events"] > 4 * ROUNDS * 20 * 10, job
    assert not job["dropped"], job


if __name__ == "__main__":
    main()
