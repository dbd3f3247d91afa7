"""A real job hangs, on a real broker, and a real Prometheus names the rank.

With `-s` it prints how long that took, which docs/performance.md gives.
"""

import json
import os
import signal
import time

import pytest

from tests.support.charts import CHART
from tests.support.deployment import eventually
from tests.support.services import start_prometheus

JOB = """
    import multiprocessing, os, re, time
    def spin_with_the_gil():
        re.match("(a*)*b", "a" * 99)
    def train(rank):
        ticktrace.init(rank=rank, world_size=3)
        if rank == 1: print(os.getpid(), flush=True)
        while True:
            with ticktrace.step():
                with ticktrace.span("forward"):
                    time.sleep(0.02)
                    if rank == 1 and os.path.exists(os.environ["TICKTRACE_JOB"]):
                        spin_with_the_gil()
                with ticktrace.collective("all_reduce"):
                    barrier.wait()
    forks = multiprocessing.get_context("fork")
    barrier = forks.Barrier(3)
    os.setpgid(0, 0)
    for rank in range(3): forks.Process(target=train, args=(rank,)).start()
    """


@pytest.mark.slow
def test_a_stopped_rank_and_one_that_holds_the_gil_are_named(on_kafka, prometheus_program):
    on_kafka.command("topics", "create", "--partitions=2")
    alerts = [str(CHART / "files" / "alerts.yaml")]
    query = start_prometheus(on_kafka, prometheus_program, [on_kafka.worker("serve")], alerts)
    script, variables = (
        on_kafka.script(JOB),
        {"TICKTRACE_SHIPPER": "external", "TICKTRACE_HOST": "h"},
    )
    jobs = {n: on_kafka.start(script, TICKTRACE_JOB=n, **variables) for n in ("stops", "spins")}

    def named(job, kind="hang"):
        series = f'ticktrace_finding{{training_job="{job}",kind="{kind}"'
        return query(f'{series},rank="1",host="h"}}') == query(f"sum({series}}})") == [1]

    def alerted(alert, job, cause):
        return query(f'ALERTS{{alertname="{alert}",training_job="{job}",cause="{cause}",host="h"}}')

    def hang(job):
        findings = json.loads(on_kafka.command("report", "--json", "--job", job).stdout)["findings"]
        assert (findings[0]["kind"], findings[0]["ranks"]) == ("hang", [1])
        return findings[0]["evidence"]

    try:
        pids = {name: int(job.stdout.readline()) for name, job in jobs.items()}
        eventually(lambda: query("count(ticktrace_rank_steps_total > 30)") == [6])
        began = time.monotonic()
        os.kill(pids["stops"], signal.SIGSTOP)
        (on_kafka.folder / "spins").touch()
        for job in jobs:
            eventually(lambda: named(job))  # noqa: B023
            print(f"{job}: named after {time.monotonic() - began:.1f} s")

        eventually(lambda: alerted("TrainingJobHung", "stops", "stopped"))
        eventually(lambda: alerted("TrainingJobHung", "spins", "stuck_in_code"))
        assert hang("stops")["state"] == "stopped"
        spinning = hang("spins")
        assert (spinning["open_span"], spinning["collective"]) == ("forward", "all_reduce")
        assert [frame.split()[0] for frame in spinning["stack"][:2]] == [
            "match",
            "spin_with_the_gil",
        ]
        assert "rank 1 has been stuck in `forward`" in on_kafka.command("top", "--job=spins").stdout

        os.kill(pids["stops"], signal.SIGCONT)
        eventually(lambda: not query('ticktrace_finding{training_job="stops",kind="hang"}'))
        os.kill(pids["stops"], signal.SIGKILL)
        eventually(lambda: named("stops", "dead"))
        eventually(lambda: alerted("TrainingJobDied", "stops", "signal"))
    finally:
        for job in jobs.values():
            os.killpg(job.pid, signal.SIGKILL)
    eventually(lambda: query('ticktrace_streams{state="dead"}') == [3, 3])
    assert hang("spins")["stack"] == spinning["stack"]
