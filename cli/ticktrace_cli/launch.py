"""Runs a command traced. Whatever goes wrong with its trace, the command runs as it would have."""

import os
import subprocess
import sys
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from ticktrace import _folder
from ticktrace_cli import console
from ticktrace_cli.pipeline import Pipeline
from ticktrace_cli.settings import HOOK_PATH, Settings
from ticktrace_cli.signals import Forwarder
from ticktrace_cli.wiring import TraceFiles
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.messages import EVERY_JOB
from ticktrace_shipper.folder import Backlog, holder, last_words, outage, ring_names
from ticktrace_shipper.ring_file import RingFile
from ticktrace_transport.stats import Stopped

_SHIP_SECONDS, _CAPTURE_SECONDS, _SPOOL_SECONDS = 20, 300, 0.5


@dataclass
class Outcome:
    code: int
    started_ns: int = 0
    attempt: str = ""
    stored: bool = False
    flushed: Collection[str] = ()  # the jobs that a flush was sent for


def launch(
    settings: Settings,
    command: list[str],
    job: str | None,
    files: TraceFiles,
    timeout: float | None,
) -> Outcome:
    """With a `timeout`, waits that long at most for the store once the command has ended."""
    environment = settings.environment() | ({"TICKTRACE_JOB": job} if job else {})
    paths = HOOK_PATH, environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    environment[_folder.LAUNCHER_PYTHON] = sys.executable
    if not settings.brokers and not environment.get("TICKTRACE_ATTEMPT"):
        environment["TICKTRACE_ATTEMPT"] = (
            f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        )
    outcome = Outcome(0, time.time_ns(), environment.get("TICKTRACE_ATTEMPT", ""))
    rings = _Rings(settings, environment)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        console.say(f"cannot run {command[0]}: {error.strerror}")
        return Outcome(127 if isinstance(error, FileNotFoundError) else 126)

    pipeline = None
    with closing(Forwarder(child)) as signals:
        with _reported():
            pipeline = Pipeline(settings, files)
        while child.poll() is None:
            rings.tend()
            signals.pass_on()
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
    outcome.code = child.returncode if child.returncode >= 0 else 128 - child.returncode
    if pipeline:
        with _reported(), closing(pipeline):
            rings.wait_until_shipped()
            # A script may name its own job, and end before its ring is seen here.
            jobs = rings.jobs | ({job} if job else set()) if settings.brokers else {EVERY_JOB}
            pipeline.flush(jobs, wait=timeout is not None, timeout=timeout or 0)
            outcome.stored, outcome.flushed = timeout is not None, jobs
    return outcome


class _Rings:
    """Keeps a shipper on the folder, also for a Python that has the library alone."""

    def __init__(self, settings: Settings, environment: dict[str, str]) -> None:
        self.jobs: set[str] = set()
        self._folder, self._environment = settings.ring_dir, environment
        self._spool = settings.spool
        self._external = settings.brokers and _folder.shipper_is_external()
        self._names: set[str] = set()

    def tend(self) -> None:
        with suppress(OSError):  # The job has said what is wrong with the folder.
            known, self._names = self._names, ring_names(self._folder)
            if self._names and not self._external:
                _folder.ensure_shipper(str(self._folder), self._environment)
            for name in self._names - known:
                with suppress(ValueError, KeyError):
                    self.jobs.add(RingFile(self._folder / name).identity["job"])

    def wait_until_shipped(self) -> None:
        """Gives up as soon as the shipper says that the log is away."""
        backlog, began = Backlog(self._folder, self._spool), time.monotonic()
        had_captures = bool(backlog.captures)
        while not backlog.shipped():
            waited = time.monotonic() - began
            if waited >= _SPOOL_SECONDS and (cause := outage(self._folder)):
                raise RetryLater(
                    f"{cause}; {holder(self._folder)} keeps the events, and goes on trying"
                )
            if waited >= (_CAPTURE_SECONDS if had_captures else _SHIP_SECONDS):
                raise RetryLater(
                    f"events are still in {self._folder} or {self._spool}, where the shipper"
                    f" keeps trying; it last said: {last_words(self._folder) or 'nothing'}"
                )
            self.tend()
            time.sleep(0.02)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (BadInput, RetryLater, Stopped, OSError) as error:
        console.say(f"the trace is not stored: {error}")
