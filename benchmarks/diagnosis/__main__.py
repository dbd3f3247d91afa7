"""`python -m benchmarks.diagnosis`: prints a table for simulated jobs, and one for real ones."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import processes
from benchmarks.diagnosis import plans
from benchmarks.diagnosis.simulation import HOST_RANKS, Simulation
from benchmarks.report import verdict
from devtools.broker import TOOLS

TICKTRACE = [sys.executable, "-m", "ticktrace_cli"]
JOB = [TOOLS / "pytorch" / "bin" / "python", Path(__file__).with_name("real_job.py")]
REAL_RANKS, SIMULATED_RANKS = 4, 1024


def simulated(seed, count):
    drawn = list(plans.draw_many(seed, count, SIMULATED_RANKS, stages=4))
    with ProcessPoolExecutor() as pool:
        yield from zip(drawn, pool.map(simulate, drawn), strict=True)


def simulate(plan):
    return Simulation(plan).findings()


def real(seed, count):
    """Each is diagnosed by `ticktrace report`: after its end, or while it hangs."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/errors", "w") as errors:
        variables = processes.environment(
            folder, files="none", hooks_off="", host_seconds=1, roll_seconds=10
        )
        options = {"env": variables | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}}
        pipes = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": errors,
            "text": True,
        }
        with subprocess.Popen([*TICKTRACE, "run", "--", *JOB], **options, **pipes) as driver:

            def report(plan, step_seconds):
                name = f"{plan.fault} {plan.seed}"
                more = {"job": name, "extra": plan.extra, "step_seconds": step_seconds}
                print(json.dumps(asdict(plan) | more), file=driver.stdin, flush=True)
                assert driver.stdout.readline(), Path(errors.name).read_text()
                command = [*TICKTRACE, "report", "--json", "--job", name]
                found = json.loads(subprocess.check_output(command, **options))
                print(file=driver.stdin, flush=True)
                return found

            # A fault's strength goes by the step time that this machine gives a healthy job.
            usual = report(plans.draw(seed - 1, plans.HEALTHY, REAL_RANKS, 1), 0)
            step_seconds = usual["by_rank"][0]["mean_ms"]["step"] / 1000
            for plan in plans.draw_many(seed, count, REAL_RANKS, stages=2):
                if plan.fault == "divergence":  # Of two replicas, nobody can tell which is wrong.
                    plan = replace(plan, stages=1)
                yield plan, report(plan, step_seconds)["findings"]


def score(title, results, host_ranks, most_false):
    jobs, right, misses = Counter(), Counter(), []
    for plan, findings in results:
        jobs[plan.fault] += 1
        right[plan.fault] += (is_met := plan.is_met_by(findings, host_ranks))
        if not is_met:
            said = "; ".join(f"{f['kind']}: {f['summary']}" for f in findings[:2]) or "nothing"
            misses.append(f"- {plan}\n  got {said}")
    print(f"\n| {title} | Jobs | Right |\n|---|---|---|")
    for fault in (*plans.KINDS, plans.HEALTHY):
        print(f"| {fault} | {jobs[fault]} | {right[fault]} |")
    healthy, quiet = jobs.pop(plans.HEALTHY, 0), right.pop(plans.HEALTHY, 0)
    print(
        f"\nRight first: {right.total()} of {jobs.total()};"
        f" target 95%: {verdict(right.total() >= 0.95 * jobs.total())}",
        f"Healthy with a finding: {healthy - quiet} of {healthy};"
        f" target {most_false}: {verdict(healthy - quiet <= most_false)}",
        *misses,
        sep="\n",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    parser.add_argument("--simulated", type=int, default=200, help="faulty jobs")
    parser.add_argument("--real", type=int, default=40, help="faulty jobs")
    given = parser.parse_args()
    if given.simulated:
        score(
            "Simulated", simulated(given.seed, given.simulated), HOST_RANKS, given.simulated // 100
        )
    if given.real:
        score("Real", real(given.seed, given.real), REAL_RANKS, 1)


if __name__ == "__main__":
    main()
