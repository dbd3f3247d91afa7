"""What the default PyTorch hooks add to a step, beside the same job without them."""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks import processes
from benchmarks.report import ratios, spread, verdict

_ROUNDS = 60
_STEPS_PER_ROUND = 20  # as in hooks_job.py
_MIN_EVENTS_PER_STEP = 10
_TARGET_US = 250
_JOB_COMMAND = [processes.python_of("pytorch"), Path(__file__).with_name("hooks_job.py")]


def _run_round(job, mode):
    """Has a job run one round of steps, and returns the CPU microseconds of a step."""
    print(mode, file=job.stdin, flush=True)
    return float(job.stdout.readline())


def _compare(label, untraced, traced):
    for caches in ("warm", "cold"):
        rounds = [
            (_run_round(untraced, caches), _run_round(traced, caches)) for _ in range(_ROUNDS)
        ]
        untraced_us, traced_us = zip(*rounds, strict=True)
        added_us = [with_hooks - without_hooks for without_hooks, with_hooks in rounds]
        print(
            f"{label}, {caches} caches: {spread(untraced_us, 0)} us untraced,"
            f" {spread(ratios(traced_us, untraced_us))} times that with hooks,"
            f" which add {spread(added_us, 0)} us;"
            f" target {_TARGET_US}: {verdict(statistics.median(added_us) < _TARGET_US)}"
        )


def main():
    """Runs both jobs in turns, before and after a capture, and checks that one was traced."""
    with tempfile.TemporaryDirectory() as folder:
        variables = processes.environment(folder, files="none", hooks_off="")
        variables |= processes.PYTORCH_VARIABLES

        def start(command):
            pipe = subprocess.PIPE
            return subprocess.Popen(
                command, env=variables, cwd=folder, stdin=pipe, stdout=pipe, text=True
            )

        with (
            start(_JOB_COMMAND) as untraced,
            start([*processes.TICKTRACE, "run", "--", *_JOB_COMMAND]) as traced,
        ):
            _run_round(untraced, "warm")
            _run_round(traced, "warm")
            _compare("before a capture", untraced, traced)
            _run_round(traced, "capture")
            _compare("after a capture", untraced, traced)
        (job,) = json.loads(processes.output(variables, "jobs", "--json"))
    compared_steps = 4 * _ROUNDS * _STEPS_PER_ROUND  # two comparisons, each warm and cold
    assert job["events"] > compared_steps * _MIN_EVENTS_PER_STEP, job
    assert not job["dropped"], job


if __name__ == "__main__":
    main()
