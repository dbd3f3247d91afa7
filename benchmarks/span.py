"""One span in the trainer, beside `with contextlib.nullcontext()` in the same process."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext

import ticktrace
from benchmarks import processes

ROUNDS, SPANS = 50, 10_000


def nothing():
    for _ in range(SPANS):
        with nullcontext():
            pass


def plain():
    for _ in range(SPANS):
        with ticktrace.span("forward"):
            pass


def with_arguments():
    for _ in range(SPANS):
        with ticktrace.span("forward", category="model", tokens=4096):
            pass


def trainer():
    """The default ring, and a real shipper, which empties it between the timed loops."""
    times = {loop.__name__: [] for loop in (nothing, plain, with_arguments)}
    for _ in range(ROUNDS):
        for loop in (nothing, plain, with_arguments):
            start = time.thread_time_ns()
            loop()
            times[loop.__name__].append((time.thread_time_ns() - start) / SPANS)
            assert ticktrace.flush(60)
    print(json.dumps(times))


def measure():
    """Nanoseconds for each span, round by round."""
    with tempfile.TemporaryDirectory() as folder:
        environment = processes.environment(folder, files="none")
        command = [sys.executable, "-m", "ticktrace_cli"]

        def output(*arguments):
            return subprocess.run(
                [*command, *arguments], env=environment, check=True, capture_output=True
            ).stdout

        times = json.loads(output("run", "--", sys.executable, "-m", "benchmarks.span"))
        (job,) = json.loads(output("jobs", "--json"))
    assert (job["events"], job["dropped"]) == (2 * ROUNDS * SPANS, 0), job
    return times


if __name__ == "__main__":
    trainer()
