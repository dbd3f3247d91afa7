"""Runs a job through a pipeline on Kafka, one worker after another, each of them in real time.

Two cores cannot run all of a large job's workers at once, and a backlog would hide what a worker
does by the clock. So each worker runs alone, on new topics, into which the output of those before
it is played at the times at which they wrote it. Delays then add up as if each had its own core.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
import urllib.error
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks import processes, scraping, tape
from benchmarks.workers import PARTITIONS, SCRAPE_INTERVAL_SECONDS
from devtools.broker import free_port
from ticktrace_loadgen import sending
from ticktrace_loadgen.hosts import SimulatedHosts
from ticktrace_loadgen.job import SimulatedJob
from ticktrace_schemas.topics import Topic
from ticktrace_settings.settings import Settings

_HOST_RANKS = 8
_START_SECONDS = 120
_DIAGNOSIS_SECONDS = 30
_SLOWEST_PACE = 50  # A worker that takes so many times as long as the job is given up on.
_RECORDS_READ = "ticktrace_worker_records_total"
_LAG = "ticktrace_worker_lag_records"


class Scrape(NamedTuple):
    """One reading of a worker's `/metrics`."""

    ended_at: float  # in seconds from the job's start
    seconds: float  # that it took
    page: str


@dataclass
class WorkerRun:
    """What one worker did with a job."""

    prefix: str  # of its topics
    cores: float = 0  # its CPU seconds for each second of the job
    scrapes: list[Scrape] = field(default_factory=list)  # The last is of when it had read it all.
    findings: list[tuple[str, str]] = field(default_factory=list)  # of the Prometheus sink
    output: list[tape.TapedRecord] = field(default_factory=list)
    stored_bytes: dict[str, int] = field(default_factory=dict)  # by the store's folder


class Relay:
    """One version's pipeline, with one job. Each worker is run once, when it is first needed.

    A job that `ends` has a last batch from each host. The Prometheus sink is scraped at the chart's
    interval, or every second from the moment `watch_from` of the job.
    """

    def __init__(self, version, brokers, shape, seconds, ends=True, watch_from=None):
        self.version = version
        self.seconds = seconds
        self._brokers = brokers
        self._watch_from = watch_from
        self._runs = {}  # by stage and flags
        self._raw = []
        self._events_by_time = {0.0: 0}  # how many had been sent at each moment of the job
        hosts = SimulatedHosts(SimulatedJob(shape), "large", "1", _HOST_RANKS, time.time_ns())
        job_seconds = seconds if ends else seconds + 1
        for sent_at, batches in sending.turns(hosts, job_seconds, True, lambda: False):
            if sent_at <= seconds:
                self._raw += [
                    tape.taped(sent_at, Topic.RAW, sending.host_partition(host, PARTITIONS), value)
                    for host, batch in batches
                    for value in version.encode(batch)
                ]
                self._events_by_time[sent_at] = hosts.events
        self.events = hosts.events

    def job_seconds(self, events):
        """Returns the moment of the job at which its hosts had sent so many events."""
        return next(at for at, sent in self._events_by_time.items() if sent >= events)

    def run(self, stage, *flags):
        """Returns a worker's run. `flags` take the place of the chart's."""
        if (stage, flags) not in self._runs:
            records = self._input(stage)
            with tempfile.TemporaryDirectory() as folder:
                self._runs[stage, flags] = self._run(stage, flags, records, folder)
        return self._runs[stage, flags]

    def _input(self, stage):
        topics = self.version.workers[stage].reads
        records = list(self._raw)
        for earlier, worker in self.version.workers.items():
            if set(worker.writes) & set(topics):
                records += self.run(earlier).output
        return [record for record in records if record.topic in topics]

    def _run(self, stage, flags, records, folder):
        worker = self.version.workers[stage]
        run = WorkerRun(prefix=uuid.uuid4().hex)
        settings = Settings.resolve(brokers=self._brokers, data_dir=folder, prefix=run.prefix)
        variables = processes.environment(folder, brokers=self._brokers, topic_prefix=run.prefix)
        self.version.run(variables, "topics", "create", f"--partitions={PARTITIONS}")
        command = self.version.command(*worker.arguments, *flags)
        with _started(command, variables, PARTITIONS * len(worker.reads)) as (process, port):
            cpu_at_start = processes.cpu_seconds(process)
            origin = time.time() + 1
            with _playing(settings, records, origin):
                cpu_at_end = self._follow(stage, process, port, records, origin, run.scrapes)
            if stage == "prometheus" and self._watch_from is None:
                run.findings = _wait_for_findings(port)
            time.sleep(worker.delay_seconds)
            process.terminate()
            cost = processes.finish(process)
        if stage != "prometheus":  # The others still have to write what they hold.
            cpu_at_end = cost.seconds
        run.cores = (cpu_at_end - cpu_at_start) / self.seconds
        for topic in worker.writes:
            run.output += tape.record(settings, topic, origin, run.scrapes[-1].ended_at)
        if stage == "traces":
            stored = processes.count_stored(folder)
            assert sum(stored.values()) - stored["flow"] == self.events, (stored, self.events)
            assert stored["flow"] == stored["flow_end"], stored
            run.stored_bytes = _bytes_by_folder(Path(folder, "store"))
        return run

    def _follow(self, stage, process, port, records, origin, scrapes):
        """Scrapes a worker until it has read every record. Returns its CPU time at that point."""
        is_watched = stage == "prometheus" and self._watch_from is not None
        played_at = max(record.seconds for record in records)
        done_at = played_at  # A worker that is behind then gets a later estimate.
        next_at = self._watch_from if is_watched else SCRAPE_INTERVAL_SECONDS / 2
        while True:
            time.sleep(max(origin + min(next_at, done_at + 1) - time.time(), 0))
            cpu_seconds = processes.cpu_seconds(process)
            began_at = time.time() - origin
            page = scraping.scrape(port)
            now = time.time() - origin
            scrapes.append(Scrape(now, now - began_at, page))
            unread = len(records) - scraping.total(_RECORDS_READ, page)
            if unread <= 0 and now > played_at and not scraping.total(_LAG, page):
                return cpu_seconds
            assert now < _SLOWEST_PACE * self.seconds, f"{stage} has {unread:,} records to go"
            next_at = now + 1 if is_watched else began_at + SCRAPE_INTERVAL_SECONDS
            if now > played_at:
                done_at = now + now * unread / max(len(records) - unread, 1)


@contextmanager
def _started(command, variables, partitions):
    """Yields a worker's process and its port, once it reads so many partitions."""
    port = free_port()
    log = Path(variables["TICKTRACE_DIR"], "worker.log")
    with log.open("w") as errors:
        command = [*command, f"--metrics-port={port}"]
        process = subprocess.Popen(command, env=variables, stderr=errors)
    try:
        deadline = time.monotonic() + _START_SECONDS
        page = ""
        while page.count(f"\n{_LAG}{{") < partitions:
            assert process.poll() is None, command
            assert time.monotonic() < deadline, command
            time.sleep(0.5)
            with suppress(urllib.error.URLError):
                page = scraping.scrape(port)
        yield process, port
    finally:
        process.kill()
        process.wait()
        lines = log.read_text().splitlines(keepends=True)
        sys.stderr.writelines(line for line in lines if "metrics at http" not in line)


@contextmanager
def _playing(settings, records, origin):
    """Plays a tape from a fork, where it cannot hold up this process's scrapes."""
    fork = multiprocessing.get_context("fork")
    player = fork.Process(target=tape.play, args=(settings, records, origin))
    player.start()
    try:
        yield
    finally:
        player.kill()
        player.join()


def _wait_for_findings(port):
    """A sink diagnoses a large job only now and then, so its last steps may be yet to count."""
    deadline = time.monotonic() + _DIAGNOSIS_SECONDS
    while True:
        findings = scraping.findings(scraping.scrape(port))
        if findings or time.monotonic() > deadline:
            return findings
        time.sleep(1)


def _bytes_by_folder(store):
    return {
        folder.name: sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        for folder in store.iterdir()
    }
