"""Sends a tiny real job through the pipeline, and follows it one hop at a time."""

import os
import random
import subprocess
import sys
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from ticktrace._shared import ring_folder
from ticktrace_cli.workers import claiming, wiring
from ticktrace_cli.workers.group import Runnable, WorkerGroup
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.topics import Topic
from ticktrace_settings.settings import DOCTOR_JOB, Settings
from ticktrace_shipper.folder import ring_names
from ticktrace_shipper.lock import describe_shipper
from ticktrace_shipper.outage import last_log_line, outage_cause
from ticktrace_store.reader import JobReader, Query
from ticktrace_transport import tail
from ticktrace_transport.flush import flush_and_wait, send_flush
from ticktrace_transport.log import Log, MissingTopic
from ticktrace_transport.stats import WorkerStopped

_SCRIPT = """
import sys, ticktrace
ticktrace.flow_start("probe"); ticktrace.flow_end("probe")
print(flush=True); sys.stdin.readline()
print(ticktrace.flush(float(sys.argv[1])))
"""
_ACLS = "give this user the ACLs of `doctor`, which are in docs/security.md"
_EXPECTED_KINDS = ["flow", "flow_end", "flow_start"]


class Hop(NamedTuple):
    """How the probe has fared at one part of the pipeline."""

    name: str
    outcome: str
    fix: str | None = None  # None if it has passed


class HopFailed(Exception):
    """The probe has not passed a hop."""

    def __init__(self, cause: str, fix: str) -> None:
        self.cause = cause
        self.fix = fix


def examine(settings: Settings, seconds: float, metrics_urls: list[str]) -> Iterator[Hop]:
    """Each hop as it is tried, up to the first that fails or takes over so many seconds."""
    with Doctor(settings, seconds, metrics_urls) as doctor:
        try:
            for name, check in doctor.checks().items():
                yield Hop(name, check())
            return
        except HopFailed as failure:
            failed = Hop(name, failure.cause, failure.fix)
    yield failed


class Doctor(ExitStack):
    """Holds the probe's process, the log and the stand-in workers while the hops are checked."""

    def __init__(self, settings: Settings, seconds: float, metrics_urls: list[str]) -> None:
        super().__init__()
        self._settings = settings
        self._seconds = seconds
        self._metrics_urls = metrics_urls
        with suppress(RetryLater, BadInput, OSError):  # The first hop says what is wrong.
            self._settings = self.enter_context(claiming.claimed_for_job(settings))
        self._log = self.enter_context(closing(self._settings.open_log()))
        self._attempt = uuid.uuid4().hex[:12]
        # A rank of its own tells this probe's series from the last one's.
        self._rank = random.randrange(10**6)

    def checks(self) -> dict[str, Callable[[], str]]:
        """By hop, in order, a check that returns what it has found or raises HopFailed."""
        checks: dict[str, Callable[[], str]] = {
            "log": self._reach_log,
            "ring": self._write_ring,
            "shipper": self._ship,
            "convert": self._convert,
            "pair": self._pair,
            "summarize": self._summarize,
            "trace sink": self._flush,
            "step sink": self._store_steps,
            "store": self._read_back,
        }
        if self._metrics_urls:
            checks["metrics"] = self._scrape
        return checks

    def _reach_log(self) -> str:
        settings = self._settings
        fix = "choose a --dir on a writable local disk"
        if settings.brokers:
            fix = "check --brokers, that Kafka is up, and the TLS and SASL settings"
        with _failing_on_error(fix):
            try:
                for topic in Topic:
                    self._log.bounds(topic)
            except MissingTopic as error:
                raise HopFailed(str(error), "`ticktrace topics create`, or the ACLs") from None
            self._offsets_at_start = _raw_end_offsets(self._log)
            wrong = self._log.misconfigurations()
            if wrong:
                raise HopFailed("; ".join(wrong), "change the topic's settings with Kafka's tools")
        where = f"Kafka at {settings.brokers}" if settings.brokers else settings.log_home / "log"
        return f"{where} has the topics of {settings.prefix}"

    def _write_ring(self) -> str:
        folder = self._settings.ring_dir
        identity = {
            "TICKTRACE_JOB": DOCTOR_JOB,
            "TICKTRACE_ATTEMPT": self._attempt,
            "TICKTRACE_RANK": str(self._rank),
        }
        before = ring_names(folder) if folder.is_dir() else set()
        self._job = self.enter_context(
            subprocess.Popen(
                [sys.executable, "-c", _SCRIPT, str(self._seconds)],
                env=self._settings.environment() | identity,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        self.callback(self._job.kill)
        assert self._job.stdout
        self._job.stdout.readline()
        if folder.is_dir() and ring_names(folder) - before:
            return f"{folder} takes events"
        _, warnings = self._job.communicate()
        if warnings.strip():
            fix = "set TICKTRACE_RING_DIR to a writable folder in memory with more room"
            raise HopFailed(warnings.strip().splitlines()[-1].removeprefix("ticktrace: "), fix)
        raise HopFailed("the library records nothing", "unset TICKTRACE_DISABLE")

    def _ship(self) -> str:
        folder = self._settings.ring_dir
        shipped, warnings = self._job.communicate()
        if shipped.strip() == "True":
            with _failing_on_error(_ACLS):
                if _raw_end_offsets(self._log) == self._offsets_at_start:
                    shipper = describe_shipper(folder)
                    cause = f"{shipper} has sent the probe to another log or prefix"
                    raise HopFailed(cause, "stop it with SIGTERM, or choose another --ring-dir")
            notes = [*warnings.replace("ticktrace: ", "").splitlines(), *self._spool_warning()]
            return "; warning: ".join(["the probe is in the log", *notes])
        if not ring_folder.has_shipper(str(folder)):
            if ring_folder.shipper_is_external():
                fix = f"run `ticktrace ship --ring-dir {folder}`, or unset TICKTRACE_SHIPPER"
                raise HopFailed(f"no shipper serves {folder}", fix)
            cause = last_log_line(folder) or "it says nothing"
            raise HopFailed(f"it does not start: {cause}", "run `ticktrace ship` to see why")
        cause = outage_cause(folder)
        shipper = describe_shipper(folder)
        if cause:
            raise HopFailed(cause, f"mend that, or stop {shipper} with SIGTERM")
        cause = f"{shipper} has not shipped the probe in {self._seconds:g} s"
        raise HopFailed(cause, "if it is stopped or hung, kill it; if it is catching up, wait")

    def _spool_warning(self) -> list[str]:
        folder = self._settings.spool
        parent = next(path for path in (folder, *folder.parents) if path.exists())
        if ring_folder.shipper_is_external() or (parent.is_dir() and os.access(parent, os.W_OK)):
            return []
        return [f"{folder} cannot be written, so there is no spool for an outage"]

    def _convert(self) -> str:
        self._stand_in(wiring.convert)
        with _failing_on_error(_ACLS):
            send_flush(self._log, DOCTOR_JOB)  # It spares the flow its grace period.
        return self._wait_for("convert", Topic.RAW, "process convert")

    def _pair(self) -> str:
        self._stand_in(wiring.pair)
        return self._wait_for("pair", Topic.HALVES, "process pair")

    def _summarize(self) -> str:
        self._stand_in(wiring.summarize)
        return self._wait_for("summarize", Topic.TIMELINE, "process summarize")

    def _store_steps(self) -> str:
        self._stand_in(wiring.step_sink)
        return self._wait_for("steps", Topic.STEPS, "sink traces")

    def _wait_for(self, stage: str, topic: Topic, command: str) -> str:
        with _failing_on_error(_ACLS):
            lag = tail.lag_after(self._log, stage, topic, self._seconds)
        if lag:
            cause = f"after {self._seconds:g} s it is still behind on {topic}, by {lag} records"
            raise HopFailed(cause, self._worker_fix(command))
        return f"it has handled {topic}"

    def _flush(self) -> str:
        if not self._settings.brokers:
            with _failing_on_error("check --store, its permissions and credentials"):
                self._settings.open_store().check()
        self._stand_in(wiring.trace_sink)
        deadline = time.monotonic() + self._seconds
        with _failing_on_error(_ACLS):
            if flush_and_wait(self._log, [DOCTOR_JOB], lambda: time.monotonic() < deadline):
                return "it has answered the probe's flush"
        cause = f"it has not answered a flush in {self._seconds:g} s"
        raise HopFailed(cause, self._worker_fix("sink traces"))

    def _stand_in(self, make_worker: Callable[[Settings], Runnable]) -> None:
        """On the embedded log, runs a worker as `run` does. It stands by behind one that runs."""
        if not self._settings.brokers:
            group = WorkerGroup([make_worker(self._settings)])
            group.start()
            self.callback(group.finish)

    def _read_back(self) -> str:
        store = self._settings.store
        fix = (
            "set TICKTRACE_STORE to the trace sink's store; then see `ticktrace dead-letters list`"
        )
        with _failing_on_error(fix):
            reader = JobReader(self._settings.open_store(), DOCTOR_JOB, [])
            streams = [s for s in reader.streams.values() if s.attempt == self._attempt]
            kinds = reader.read(Query(streams, columns=["kind"]))["kind"].to_pylist()
        if sorted(kinds) != _EXPECTED_KINDS:
            raise HopFailed(
                f"{store} has {len(kinds)} of the probe's {len(_EXPECTED_KINDS)} rows", fix
            )
        return f"{store} has the probe's events and its flow"

    def _scrape(self) -> str:
        labels = {"training_job": DOCTOR_JOB, "rank": str(self._rank)}
        fix = "run `ticktrace sink prometheus`, and give the /metrics of each shard's active sink"
        deadline = time.monotonic() + self._seconds
        while time.monotonic() < deadline:
            for url in self._metrics_urls:
                with _failing_on_error(fix, f"{url}: "):
                    if _has_series(url, labels, self._seconds):
                        return f"{url} has the probe"
            time.sleep(0.5)
        raise HopFailed(f"no series has the probe after {self._seconds:g} s", fix)

    def _worker_fix(self, command: str) -> str:
        if self._settings.brokers:
            return f"start `ticktrace {command}` or `serve`; if it runs, read its log and its lag"
        return f"a stopped or hung `{command}` or `serve` holds the log's lock; kill it"


def _has_series(url: str, labels: dict[str, str], timeout_seconds: float) -> bool:
    """Whether a scrape of this address has a series with these labels."""
    if not url.startswith(("http://", "https://")):
        raise ValueError("expected an address that begins with http://")
    with urllib.request.urlopen(url, timeout=timeout_seconds) as response:
        text = response.read().decode(errors="replace")
    try:
        families = list(text_string_to_metric_families(text))
    except ValueError:
        raise ValueError("its answer is not in Prometheus's text format") from None
    samples = (sample for family in families for sample in family.samples)
    return any(labels.items() <= sample.labels.items() for sample in samples)


def _raw_end_offsets(log: Log) -> list[int]:
    return [bound.stop for bound in log.bounds(Topic.RAW)]


@contextmanager
def _failing_on_error(fix: str, place: str = "") -> Iterator[None]:
    try:
        yield
    except (BadInput, RetryLater, WorkerStopped, OSError, ValueError) as error:
        raise HopFailed(f"{place}{error}", fix) from None
