"""Short jobs, one after another, which each have the same two incidents.

Run as a module, it is one of them: a value is NaN from some step on, and then it raises.
"""

import math
import subprocess
import sys
import threading
import time

import ticktrace

JOB_PREFIX = "faulty-"
FIRST_WRONG_STEP = 3
STEPS = 12  # too few for any finding about time, which a busy machine would give by chance
_STEP_SECONDS = 0.4  # The Prometheus sink sees the NaN while the job still runs.


class FaultyJobs:
    """Counts the jobs that it has run."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.count = 0
        self._environment = environment

    def run_until(self, is_over: threading.Event) -> None:
        """Runs at least one job."""
        while not (self.count and is_over.is_set()):
            command = [sys.executable, "-m", __name__, f"{JOB_PREFIX}{self.count}"]
            subprocess.run(command, env=self._environment, stderr=subprocess.DEVNULL, check=False)
            self.count += 1


def _train(job: str) -> None:
    ticktrace.init(job=job, rank=0, world_size=1, attempt="1")
    for step in range(STEPS):
        with ticktrace.step():
            ticktrace.probe("weight", math.nan if step >= FIRST_WRONG_STEP else 1.0)
            time.sleep(_STEP_SECONDS)
    raise RuntimeError("planted")


if __name__ == "__main__":
    _train(sys.argv[1])
