"""What `doctor` does: a tiny real job, followed one hop at a time."""

import os
import random
import subprocess
import sys
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from ticktrace._shared import ring_folder
from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.group import Runnable, WorkerGroup
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.topics import Topic
from ticktrace_settings import log_choice
from ticktrace_settings.settings import DOCTOR_JOB, Settings
from ticktrace_shipper import folder as rings
from ticktrace_store.reader import JobReader, Query
from ticktrace_transport import tail
from ticktrace_transport.flush import flush_and_wait, send_flush
from ticktrace_transport.log import Log, MissingTopic
from ticktrace_transport.stats import Stopped

_JOB = """
import sys, ticktrace
ticktrace.flow_start("probe"); ticktrace.flow_end("probe")
print(flush=True); sys.stdin.readline()
print(ticktrace.flush(float(sys.argv[1])))
"""
_ACLS = "give this user the ACLs of `doctor`, which are in docs/security.md"
_ROWS = ["flow", "flow_end", "flow_start"]


class HopFailed(Exception):
    def __init__(self, cause: str, fix: str) -> None:
        self.cause, self.fix = cause, fix


class Doctor(ExitStack):
    """Each hop returns what it found, or raises Stuck."""

    def __init__(self, settings: Settings, seconds: float, metrics_urls: list[str]) -> None:
        super().__init__()
        self._settings, self._seconds, self._urls = settings, seconds, metrics_urls
        with suppress(RetryLater, BadInput, OSError):  # The first hop says what is wrong.
            self._settings = self.enter_context(log_choice.claimed(settings))
        self._log = self.enter_context(closing(self._settings.open_log()))
        # A rank of its own tells this probe's series from the last one's.
        self._attempt, self._rank = uuid.uuid4().hex[:12], random.randrange(10**6)

    def hops(self) -> dict[str, Callable[[], str]]:
        hops: dict[str, Callable[[], str]] = {
            "log": self._reach_log,
            "ring": self._write_ring,
            "shipper": self._ship,
            "convert": self._convert,
            "pair": self._pair,
            "trace sink": self._commit,
            "store": self._read_back,
        }
        return hops | {"metrics": self._scrape} if self._urls else hops

    def _reach_log(self) -> str:
        settings = self._settings
        fix = "check --brokers, that Kafka is up, and the TLS and SASL settings"
        with _stuck_on_error(
            fix if settings.brokers else "choose a --dir on a writable local disk"
        ):
            try:
                for topic in Topic:
                    self._log.bounds(topic)
            except MissingTopic as error:
                raise HopFailed(str(error), "`ticktrace topics create`, or the ACLs") from None
            self._raw_ends = _ends(self._log)
            if wrong := self._log.misconfigurations():
                raise HopFailed("; ".join(wrong), "change the topic's settings with Kafka's tools")
        where = f"Kafka at {settings.brokers}" if settings.brokers else settings.log_home / "log"
        return f"{where} has the topics of {settings.prefix}"

    def _write_ring(self) -> str:
        folder, pipe = self._settings.ring_dir, subprocess.PIPE
        identity = {"TICKTRACE_JOB": DOCTOR_JOB, "TICKTRACE_ATTEMPT": self._attempt}
        identity["TICKTRACE_RANK"] = str(self._rank)
        before = rings.ring_names(folder) if folder.is_dir() else set()
        self._job = self.enter_context(
            subprocess.Popen(
                [sys.executable, "-c", _JOB, str(self._seconds)],
                env=self._settings.environment() | identity,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                text=True,
            )
        )
        self.callback(self._job.kill)
        assert self._job.stdout
        self._job.stdout.readline()
        if folder.is_dir() and rings.ring_names(folder) - before:
            return f"{folder} takes events"
        if said := self._job.communicate()[1].strip():
            fix = "set TICKTRACE_RING_DIR to a writable folder in memory with more room"
            raise HopFailed(said.splitlines()[-1].removeprefix("ticktrace: "), fix)
        raise HopFailed("the library records nothing", "unset TICKTRACE_DISABLE")

    def _ship(self) -> str:
        folder = self._settings.ring_dir
        shipped, warnings = self._job.communicate()
        if shipped.strip() == "True":
            with _stuck_on_error(_ACLS):
                if _ends(self._log) == self._raw_ends:
                    cause = f"{rings.holder(folder)} has sent the probe to another log or prefix"
                    raise HopFailed(cause, "stop it with SIGTERM, or choose another --ring-dir")
            notes = [*warnings.replace("ticktrace: ", "").splitlines(), *self._spool_warning()]
            return "; warning: ".join(["the probe is in the log", *notes])
        if not ring_folder.has_shipper(str(folder)):
            if ring_folder.shipper_is_external():
                fix = f"run `ticktrace ship --ring-dir {folder}`, or unset TICKTRACE_SHIPPER"
                raise HopFailed(f"no shipper serves {folder}", fix)
            cause = rings.last_words(folder) or "it says nothing"
            raise HopFailed(f"it does not start: {cause}", "run `ticktrace ship` to see why")
        if cause := rings.outage(folder):
            raise HopFailed(cause, f"mend that, or stop {rings.holder(folder)} with SIGTERM")
        cause = f"{rings.holder(folder)} has not shipped the probe in {self._seconds:g} s"
        raise HopFailed(cause, "if it is stopped or hung, kill it; if it is catching up, wait")

    def _spool_warning(self) -> list[str]:
        folder = self._settings.spool
        parent = next(path for path in (folder, *folder.parents) if path.exists())
        if ring_folder.shipper_is_external() or (parent.is_dir() and os.access(parent, os.W_OK)):
            return []
        return [f"{folder} cannot be written, so there is no spool for an outage"]

    def _convert(self) -> str:
        self._stand_in(wiring.convert)
        with _stuck_on_error(_ACLS):
            send_flush(self._log, DOCTOR_JOB)  # It spares the flow its grace period.
        return self._await("convert", Topic.RAW)

    def _pair(self) -> str:
        self._stand_in(wiring.pair)
        return self._await("pair", Topic.HALVES)

    def _await(self, stage: str, topic: Topic) -> str:
        with _stuck_on_error(_ACLS):
            lag = tail.lag_after(self._log, stage, topic, self._seconds)
        if lag:
            cause = f"after {self._seconds:g} s it is still behind on {topic}, by {lag} records"
            raise HopFailed(cause, self._worker_fix(f"process {stage}"))
        return f"it has handled {topic}"

    def _commit(self) -> str:
        if not self._settings.brokers:
            with _stuck_on_error("check --store, its permissions and credentials"):
                self._settings.open_store().check()
        self._stand_in(wiring.trace_sink)
        deadline = time.monotonic() + self._seconds
        with _stuck_on_error(_ACLS):
            if flush_and_wait(self._log, [DOCTOR_JOB], lambda: time.monotonic() < deadline):
                return "it has answered the probe's flush"
        cause = f"it has not answered a flush in {self._seconds:g} s"
        raise HopFailed(cause, self._worker_fix("sink traces"))

    def _stand_in(self, make: Callable[[Settings], Runnable]) -> None:
        """As `run` does on the embedded log. It stands by if that worker is running already."""
        if not self._settings.brokers:
            crew = WorkerGroup([make(self._settings)])
            crew.start()
            self.callback(crew.finish)

    def _read_back(self) -> str:
        store = self._settings.store
        fix = (
            "set TICKTRACE_STORE to the trace sink's store; then see `ticktrace dead-letters list`"
        )
        with _stuck_on_error(fix):
            reader = JobReader(self._settings.open_store(), DOCTOR_JOB, [])
            streams = [s for s in reader.streams.values() if s.attempt == self._attempt]
            kinds = reader.read(Query(streams, columns=["kind"]))["kind"].to_pylist()
        if sorted(kinds) != _ROWS:
            raise HopFailed(f"{store} has {len(kinds)} of the probe's {len(_ROWS)} rows", fix)
        return f"{store} has the probe's events and its flow"

    def _scrape(self) -> str:
        series = f'rank="{self._rank}",training_job="{DOCTOR_JOB}"'
        fix = "run `ticktrace sink prometheus`, and give the /metrics of each shard's active sink"
        deadline = time.monotonic() + self._seconds
        while time.monotonic() < deadline:
            for url in self._urls:
                with _stuck_on_error(fix, f"{url}: "):
                    if not url.startswith(("http://", "https://")):
                        raise ValueError("expected an address that begins with http://")
                    with urllib.request.urlopen(url, timeout=self._seconds) as response:
                        lines = response.read().decode(errors="replace").splitlines()
                if any(series in line for line in lines):
                    return f"{url} has the probe"
            time.sleep(0.5)
        raise HopFailed(f"no series has the probe after {self._seconds:g} s", fix)

    def _worker_fix(self, command: str) -> str:
        if self._settings.brokers:
            return f"start `ticktrace {command}` or `serve`; if it runs, read its log and its lag"
        return f"a stopped or hung `{command}` or `serve` holds the log's lock; kill it"


def _ends(log: Log) -> list[int]:
    return [bound.stop for bound in log.bounds(Topic.RAW)]


@contextmanager
def _stuck_on_error(fix: str, place: str = "") -> Iterator[None]:
    try:
        yield
    except (BadInput, RetryLater, Stopped, OSError, ValueError) as error:
        raise HopFailed(f"{place}{error}", fix) from None
