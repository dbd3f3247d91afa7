"""Runs a command traced. Whatever goes wrong with its trace, the command runs as it would have."""

import os
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field

from ticktrace import _folder, _identity
from ticktrace_analysis.attempts import numbered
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
    run_id: str = ""  # Its processes record it, and `--attempt` takes it.
    stored: bool = False
    # For each job that a flush was sent for, the name of the last attempt that was seen of it.
    flushed: dict[str, str] = field(default_factory=dict)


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
    outcome = Outcome(0, f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")
    environment[_identity.RUN_ID] = outcome.run_id
    # Flows pair within a recorded name, so ranks that have a `run` each must not get one each.
    if not settings.brokers and not _identity.is_named_by_launcher():
        environment["TICKTRACE_ATTEMPT"] = outcome.run_id
    rings = _Rings(settings, environment, outcome.run_id)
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
            outcome.stored = timeout is not None
            own = rings.own_jobs | ({job} if job else set())
            outcome.flushed = {name: rings.last_attempt(name) for name in own}
    return outcome


class _Rings:
    """Keeps a shipper on the folder, also for a Python that has the library alone."""

    def __init__(self, settings: Settings, environment: dict[str, str], run_id: str) -> None:
        self.jobs: set[str] = set()
        self.own_jobs: set[str] = set()  # Other runs may share the folder.
        self._run_id = run_id
        self._not_training: dict[str, RingFile] = {}  # this run's, by file name
        self._trainers: Counter[tuple[str, int]] = Counter()  # this run's, by job and rank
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
                    self._note(name, RingFile(self._folder / name))
        for name, ring in list(self._not_training.items()):
            if ring.is_trainer:
                self._trainers[ring.identity["job"], ring.identity["rank"]] += 1
            if ring.is_trainer or name not in self._names:
                del self._not_training[name]

    def last_attempt(self, job: str) -> str:
        """Each of a rank's trainers is in an attempt of its own."""
        counts = (count for (name, _), count in self._trainers.items() if name == job)
        return numbered(self._run_id, max(counts, default=1))

    def _note(self, name: str, ring: RingFile) -> None:
        self.jobs.add(ring.identity["job"])
        if ring.identity.get("run") == self._run_id:
            self.own_jobs.add(ring.identity["job"])
            self._not_training[name] = ring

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
