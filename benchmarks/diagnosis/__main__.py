"""`python -m benchmarks.diagnosis`: prints a table for simulated jobs, and one for real ones."""

import argparse
import json
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import processes
from benchmarks.diagnosis import plans
from benchmarks.diagnosis.simulation import Simulation
from benchmarks.report import verdict

_JOB_COMMAND = [processes.python_of("pytorch"), Path(__file__).with_name("real_job.py")]
_REAL_RANKS = 4
_SIMULATED_RANKS = 1024


def diagnose_simulated(seed, count):
    """Yields the plan and the findings of each simulated job."""
    all_plans = list(plans.draw_many(seed, count, _SIMULATED_RANKS, stages=4))
    with ProcessPoolExecutor() as pool:
        yield from zip(all_plans, pool.map(_simulate, all_plans), strict=True)


def _simulate(plan):
    return Simulation(plan).findings()


def diagnose_real(seed, count):
    """Yields the plan of each real job, and `ticktrace report`'s findings once it ends or hangs."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/errors", "w") as errors:
        variables = processes.environment(
            folder, files="none", hooks_off="", host_seconds=1, roll_seconds=10
        )
        variables |= processes.PYTORCH_VARIABLES
        with subprocess.Popen(
            [*processes.TICKTRACE, "run", "--", *_JOB_COMMAND],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as driver:

            def run_and_report(plan, step_seconds):
                job = f"{plan.fault} {plan.seed}"
                request = asdict(plan)
                request.update(
                    job=job, delay_per_step=plan.delay_per_step, step_seconds=step_seconds
                )
                print(json.dumps(request), file=driver.stdin, flush=True)
                assert driver.stdout.readline(), Path(errors.name).read_text()
                command = [*processes.TICKTRACE, "report", "--json", "--job", job]
                report = json.loads(subprocess.check_output(command, env=variables))
                print(file=driver.stdin, flush=True)  # This ends the job.
                return report

            # A fault's strength goes by the step time that this machine gives a healthy job.
            healthy_plan = plans.draw(seed - 1, plans.HEALTHY, _REAL_RANKS, stages=1)
            healthy_report = run_and_report(healthy_plan, step_seconds=0)
            step_seconds = healthy_report["by_rank"][0]["mean_ms"]["step"] / 1000
            for plan in plans.draw_many(seed, count, _REAL_RANKS, stages=2):
                if plan.fault == "divergence":  # Of two replicas, nobody can tell which is wrong.
                    plan = replace(plan, stages=1)
                yield plan, run_and_report(plan, step_seconds)["findings"]


def print_score(title, results, host_ranks, max_false_alarms):
    """Prints how many jobs of each fault were diagnosed rightly, and then those that were not."""
    jobs = Counter()
    right = Counter()
    misses = []
    for plan, findings in results:
        jobs[plan.fault] += 1
        if plan.is_met_by(findings, host_ranks):
            right[plan.fault] += 1
        else:
            summaries = [f"{finding['kind']}: {finding['summary']}" for finding in findings[:2]]
            misses.append(f"- {plan}\n  got {'; '.join(summaries) or 'nothing'}")

    print(f"\n| {title} | Jobs | Right |\n|---|---|---|")
    for fault in (*plans.KINDS, plans.HEALTHY):
        print(f"| {fault} | {jobs[fault]} | {right[fault]} |")
    healthy_jobs = jobs.pop(plans.HEALTHY, 0)
    false_alarms = healthy_jobs - right.pop(plans.HEALTHY, 0)
    print(
        f"\nRight first: {right.total()} of {jobs.total()};"
        f" target 95%: {verdict(right.total() >= 0.95 * jobs.total())}",
        f"Healthy with a finding: {false_alarms} of {healthy_jobs};"
        f" target {max_false_alarms}: {verdict(false_alarms <= max_false_alarms)}",
        *misses,
        sep="\n",
        flush=True,
    )


def main():
    """Scores the simulated jobs, and then the real ones."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    parser.add_argument("--simulated", type=int, default=200, help="faulty jobs")
    parser.add_argument("--real", type=int, default=40, help="faulty jobs")
    options = parser.parse_args()
    if options.simulated:
        results = diagnose_simulated(options.seed, options.simulated)
        print_score(
            "Simulated", results, plans.HOST_RANKS, max_false_alarms=options.simulated // 100
        )
    if options.real:
        results = diagnose_real(options.seed, options.real)
        print_score("Real", results, host_ranks=_REAL_RANKS, max_false_alarms=1)


if __name__ == "__main__":
    main()
