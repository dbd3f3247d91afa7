"""A large job as it runs, on Kafka: `loadgen` in real time, and each worker as a process."""

import re
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from benchmarks import processes, scraping
from benchmarks.pipeline import measure_quix
from benchmarks.report import Row, spread
from benchmarks.workers import GRACE_SECONDS, TODAY
from devtools.broker import free_port

_EVENTS_PER_SECOND = 50  # of each rank
_WARM_UP_SECONDS = 10
_WINDOW_SECONDS = 10
_WINDOWS = 4
_LOAD_SECONDS = (_WINDOWS + 1) * _WINDOW_SECONDS + 2
_STRAGGLER_RANK = 37
# They follow the chart's flags, and so take their place.
_TRACE_SINK_FLAGS = ("--files=none", f"--roll-seconds={_WINDOW_SECONDS}")
# Patterns for the lines of a scrape.
_LOAD_EVENTS = 'ticktrace_events_total{.*training_job="loadgen"'
_TRAINER_STEPS = 'ticktrace_step_duration_seconds_count{.*"real"'
_TRAINER_FLOWS = 'ticktrace_flow_latency_seconds_count{.*"real"'
# It prints when each step and its flow ended.
_TRAINER = """
import sys, time, ticktrace
for step in ticktrace.steps(range(int(sys.argv[1]))):
    ticktrace.flow_start(step); time.sleep(0.05); ticktrace.flow_end(step)
    print(time.time())
"""


class Usage(NamedTuple):
    """What the workers have used, in each window."""

    cores: dict[str, list[float]]  # by stage
    pace: str  # how fast the job ran, in words


class Cluster:
    """The worker processes of one pipeline, and the means to load and check them."""

    def __init__(self, folder, variables, metrics_port):
        self.folder = folder
        self.variables = variables
        self.workers = {}  # by stage
        self._metrics_port = metrics_port

    def scrape(self):
        """Returns the Prometheus sink's page."""
        return scraping.scrape(self._metrics_port)

    def start_load(self, ranks, seconds=_LOAD_SECONDS):
        """Starts a plain job with a straggler, like the peer's, and returns its process."""
        command = [
            *processes.TICKTRACE,
            "loadgen",
            f"--ranks={ranks}",
            f"--seconds={seconds}",
            f"--spans={_EVENTS_PER_SECOND}",
            f"--step-seconds={1 / 1.3}",  # With the straggler's 30%, a step takes a second.
            "--fault=straggler",
            "--fault-step=0",
            f"--fault-rank={_STRAGGLER_RANK}",
        ]
        return subprocess.Popen(command, env=self.variables, stdout=subprocess.PIPE, text=True)

    def check_metrics(self, load):
        """Waits until the sink has counted every event, and names the straggler alone.

        Returns the number of events that the load has sent.
        """
        output, _ = load.communicate()
        sent = int(re.search(r"Sent ([\d,]+)", output)[1].replace(",", ""))
        expected = (sent, [("straggler", str(_STRAGGLER_RANK))])
        actual = None
        deadline = time.monotonic() + 60
        while actual != expected:
            assert time.monotonic() < deadline, (sent, actual)
            time.sleep(2)
            page = self.scrape()
            actual = (scraping.total(_LOAD_EVENTS, page), scraping.findings(page))
        return sent

    def check_store(self, sent):
        """Stops the trace sink, and checks that it has stored this many spans."""
        sink = self.workers.pop("traces")
        sink.terminate()
        processes.finish(sink)
        assert processes.count_stored(self.folder)["span"] == sent

    def measure_usage(self, ranks):
        """Measures the workers under load. Each window has one scrape, and one commit.

        A window lasts as long as the job took for its events: less, if the machine cannot keep up.
        """
        readings = []
        scrape_seconds = 0
        for _ in range(_WINDOWS + 1):
            time.sleep(max(_WINDOW_SECONDS - scrape_seconds, 0))
            began_at = time.monotonic()
            page = self.scrape()
            scrape_seconds = time.monotonic() - began_at
            job_seconds = scraping.total(_LOAD_EVENTS, page) / ranks / _EVENTS_PER_SECOND
            readings.append([job_seconds, *map(processes.cpu_seconds, self.workers.values())])
        window_seconds, *cpu_seconds_by_worker = np.diff(readings, axis=0).T
        cores = {
            stage: list(cpu_seconds / window_seconds)
            for stage, cpu_seconds in zip(self.workers, cpu_seconds_by_worker, strict=True)
        }
        pace = f"at {window_seconds.mean() / _WINDOW_SECONDS:.0%} of real time"
        return Usage(cores, pace)

    def measure_delays(self, steps=400):
        """Runs a real trainer, and returns the delays in seconds of its steps and of its flows.

        A delay lasts until the end of the first scrape that has counted the step or the flow.
        """
        command = [sys.executable, "-c", _TRAINER, str(steps)]
        variables = self.variables | {"TICKTRACE_JOB": "real", "TICKTRACE_SHIPPER": "external"}
        trainer = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE)
        scrape_times = [0]
        step_counts = [0]
        flow_counts = [0]
        deadline = time.monotonic() + 120
        while min(step_counts[-1], flow_counts[-1]) < steps:
            assert time.monotonic() < deadline, (step_counts[-1], flow_counts[-1])
            page = self.scrape()
            scrape_times.append(time.time())
            step_counts.append(scraping.total(_TRAINER_STEPS, page))
            flow_counts.append(scraping.total(_TRAINER_FLOWS, page))
            time.sleep(0.2)
        output, _ = trainer.communicate()
        end_times = np.array(output.split(), float)

        def delays(counts):
            first_scrapes = np.searchsorted(counts, np.arange(steps) + 1)
            return np.array(scrape_times)[first_scrapes] - end_times

        return delays(step_counts), delays(flow_counts)


@contextmanager
def running(brokers):
    """Runs a worker of each stage on new topics, and yields their Cluster."""
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        variables = processes.environment(folder, brokers=brokers, topic_prefix=uuid.uuid4().hex)
        processes.output(variables, "topics", "create")
        cluster = Cluster(folder, variables, port)
        try:
            flags = {"traces": _TRACE_SINK_FLAGS, "prometheus": [f"--metrics-port={port}"]}
            for stage, worker in TODAY.workers.items():
                arguments = [*worker.arguments, *flags.get(stage, ())]
                cluster.workers[stage] = processes.start(variables, *arguments)
            time.sleep(_WARM_UP_SECONDS)
            yield cluster
        finally:
            for worker in cluster.workers.values():
                worker.kill()
                worker.wait()


def rows(brokers, ranks=4096):
    """Yields the cores that the whole pipeline uses, and its comparison with Quix Streams."""
    with running(brokers) as cluster:
        load = cluster.start_load(ranks)
        usage = cluster.measure_usage(ranks)
        sent = cluster.check_metrics(load)
        cluster.check_store(sent)
    title = f"{ranks:,} ranks of {_EVENTS_PER_SECOND} events a second, to the store and metrics"
    by_stage = [f"{stage} {np.median(cores):.2f}" for stage, cores in usage.cores.items()]
    total_cores = [sum(window) for window in zip(*usage.cores.values(), strict=True)]
    yield Row(title, ", ".join([*by_stage, usage.pace]), total_cores, "cores", at_most=0.5)

    our_ns = [cores / (ranks * _EVENTS_PER_SECOND) * 1e9 for cores in total_cores]
    peer_ns = [measure_quix(brokers, ranks, "metrics") * 1e9 for _ in range(3)]
    costs = f"{spread(our_ns, 0)} ns an event; {spread(peer_ns, 0)} ns"
    speedups = [float(np.median(peer_ns)) / ns for ns in our_ns]
    yield Row("The same; Quix Streams", costs, speedups, "times the events", at_least=20)


def delay_rows(brokers, ranks=1024):
    """Yields how long an event and a flow take to reach `/metrics`, beside a large job."""
    with running(brokers) as cluster:
        cluster.workers["ship"] = processes.start(cluster.variables, "ship")
        load = cluster.start_load(ranks, seconds=30)
        time.sleep(5)
        step_delays, flow_delays = cluster.measure_delays()
        cluster.check_metrics(load)
    for name, delays, target_seconds in (
        ("an event", step_delays, 3),
        ("a flow", flow_delays, 3 + GRACE_SECONDS),
    ):
        title = f"From {name} to `/metrics`, by the wall clock"
        costs = f"beside a job of {ranks:,} ranks: {spread(delays, 1)} s"
        yield Row(
            title, costs, [float(np.quantile(delays, 0.99))], "s for 99%", at_most=target_seconds
        )
