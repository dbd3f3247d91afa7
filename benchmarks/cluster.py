"""A large job as it runs, on Kafka: `loadgen` in real time, and each worker as a process."""

import re
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import contextmanager

import numpy as np

from benchmarks import processes
from benchmarks.pipeline import quix
from benchmarks.report import Row, spread
from devtools.broker import free_port

EVENTS_A_SECOND, WARM_SECONDS, SECONDS, WINDOWS = 50, 10, 10, 4
COMMANDS = {
    "convert": ("process", "convert"),
    "pair": ("process", "pair"),
    "traces": ("sink", "traces", "--files=none", f"--roll-seconds={SECONDS}"),
    "prometheus": ("sink", "prometheus"),
}
GRACE_SECONDS, COUNTED = 5, 'ticktrace_events_total{.*training_job="loadgen"'
# Prints when each step and its flow ended.
TRAINER = """
import sys, time, ticktrace
for step in ticktrace.steps(range(int(sys.argv[1]))):
    ticktrace.flow_start(step); time.sleep(0.05); ticktrace.flow_end(step)
    print(time.time())
"""


class Cluster:
    def __init__(self, folder, variables, port):
        self.folder, self.variables, self.workers = folder, variables, {}
        self._url = f"http://127.0.0.1:{port}"

    def get(self, path):
        with urllib.request.urlopen(self._url + path) as response:
            return response.read().decode()

    def total(self, series, text=None):
        found = re.findall(rf"^{series}.* (\S+)$", text or self.get("/metrics"), re.MULTILINE)
        return round(sum(map(float, found)))

    def series(self):
        return len(re.findall("^ticktrace_", self.get("/metrics"), re.MULTILINE))

    def load(self, ranks, seconds=(WINDOWS + 1) * SECONDS + 2):
        flags = f"--ranks={ranks}", f"--seconds={seconds}", f"--spans={EVENTS_A_SECOND}"
        # With the straggler's 30%, a step takes a second.
        flags += "--fault=straggler", "--fault-step=0", f"--step-seconds={1 / 1.3}"
        command = [sys.executable, "-m", "ticktrace_cli", "loadgen", *flags, "--fault-rank=37"]
        return subprocess.Popen(command, env=self.variables, stdout=subprocess.PIPE, text=True)

    def check(self, load):
        """The sink counts every event, and names the straggler alone."""
        sent = int(re.search(r"Sent ([\d,]+)", load.communicate()[0])[1].replace(",", ""))
        deadline, found = time.monotonic() + 60, None
        while found != (sent, [("straggler", "37")]):
            assert time.monotonic() < deadline, (sent, found)
            time.sleep(2)
            text = self.get("/metrics")
            named = re.findall(
                r'^ticktrace_finding{.*kind="(\w+)".*rank="(\d*)"', text, re.MULTILINE
            )
            found = self.total(COUNTED, text), named
        return sent

    def check_store(self, sent):
        (sink := self.workers.pop("traces")).terminate()
        processes.finish(sink)
        assert processes.stored(self.folder)["span"] == sent


@contextmanager
def running(brokers, stages):
    with tempfile.TemporaryDirectory() as folder:
        port, prefix = free_port(), uuid.uuid4().hex
        variables = processes.environment(folder, brokers=brokers, topic_prefix=prefix)
        processes.output(variables, "topics", "create")
        cluster = Cluster(folder, variables, port)
        try:
            for stage in stages:
                flags = [f"--metrics-port={port}"] * (stage == "prometheus")
                cluster.workers[stage] = processes.start(variables, *COMMANDS[stage], *flags)
            time.sleep(WARM_SECONDS)
            yield cluster
        finally:
            for worker in cluster.workers.values():
                worker.kill()
                worker.wait()


def usage(cluster, ranks):
    """By stage, its cores in each window. A window has one scrape, and one commit.

    A window lasts as long as the job took for its events: less, if the machine cannot keep up.
    """
    marks, scrapes = [], []
    for _ in range(WINDOWS + 1):
        time.sleep(max(SECONDS - sum(scrapes[-1:]), 0))
        began, text = time.monotonic(), cluster.get("/metrics")
        scrapes.append(time.monotonic() - began)
        seconds = cluster.total(COUNTED, text) / ranks / EVENTS_A_SECOND
        marks.append([seconds, *map(processes.cpu_seconds, cluster.workers.values())])
    seconds, *spent = np.diff(marks, axis=0).T
    cores = {stage: [*own / seconds] for stage, own in zip(cluster.workers, spent, strict=True)}
    return cores, scrapes, f"at {seconds.mean() / SECONDS:.0%} of real time"


def delays(cluster, steps=400):
    """Of a real trainer's steps and flows, each until the end of the first scrape that has it."""
    command = [sys.executable, "-c", TRAINER, str(steps)]
    variables = cluster.variables | {"TICKTRACE_JOB": "real", "TICKTRACE_SHIPPER": "external"}
    trainer = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE)
    series = "ticktrace_step_duration_seconds_count", "ticktrace_flow_latency_seconds_count"
    seen, deadline = [(0, 0, 0)], time.monotonic() + 120
    while min(seen[-1][1:]) < steps:
        assert time.monotonic() < deadline, seen[-1]
        text = cluster.get("/metrics")
        seen.append((time.time(), *(cluster.total(f'{s}{{.*"real"', text) for s in series)))
        time.sleep(0.2)
    ended, (times, *counts) = np.array(trainer.communicate()[0].split(), float), np.array(seen).T
    return [times[np.searchsorted(count, np.arange(steps) + 1)] - ended for count in counts]


def rows(brokers, ranks=4096):
    what = f"{ranks:,} ranks of {EVENTS_A_SECOND} events a second, to the store and metrics"
    with running(brokers, COMMANDS) as cluster:
        load = cluster.load(ranks)
        cores, _, pace = usage(cluster, ranks)
        cluster.check_store(cluster.check(load))
    each = ", ".join([*(f"{stage} {np.median(own):.2f}" for stage, own in cores.items()), pace])
    yield Row(
        what, each, together := [*map(sum, zip(*cores.values(), strict=True))], "cores", most=0.5
    )
    ours = [used / (ranks * EVENTS_A_SECOND) * 1e9 for used in together]
    theirs = [quix(brokers, ranks, "metrics") * 1e9 for _ in range(3)]
    costs = f"{spread(ours, 0)} ns an event; {spread(theirs, 0)} ns"
    faster = [float(np.median(theirs)) / ns for ns in ours]
    yield Row("The same; Quix Streams", costs, faster, "times the events", 20)


def delay_rows(brokers, ranks=1024):
    with running(brokers, COMMANDS) as cluster:
        cluster.workers["ship"] = processes.start(cluster.variables, "ship")
        load = cluster.load(ranks, 30)
        time.sleep(5)
        of_steps, of_flows = delays(cluster)
        cluster.check(load)
    for name, late, most in (("an event", of_steps, 3), ("a flow", of_flows, 3 + GRACE_SECONDS)):
        what = f"From {name} to `/metrics`, by the wall clock"
        costs = f"beside a job of {ranks:,} ranks: {spread(late, 1)} s"
        yield Row(what, costs, [float(np.quantile(late, 0.99))], "s for 99%", most=most)


def sink_rows(brokers, ranks=10_000):
    with running(brokers, ("convert", "prometheus")) as cluster:
        load = cluster.load(ranks)
        cores, scrapes, pace = usage(cluster, ranks)
        series = cluster.series()
        cluster.check(load)
    costs = f"beside `convert`'s {spread(cores['convert'])}, {pace}"
    yield Row(
        f"Metrics and diagnosis of {ranks:,} ranks", costs, cores["prometheus"], "cores", most=0.5
    )
    yield Row("Its scrape, by the wall clock", f"{series:,} series", scrapes, "s", most=1)
