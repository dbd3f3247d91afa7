"""What `run` does beside its command: it keeps a shipper and the workers going, then stores all."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from ticktrace._shared import ring_folder
from ticktrace_analysis.model.attempts import numbered
from ticktrace_cli.workers.pipeline import Pipeline
from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.messages import EVERY_JOB
from ticktrace_settings import log_choice
from ticktrace_settings.settings import Settings
from ticktrace_shipper.folder import Backlog, holder, last_words, outage, ring_names
from ticktrace_shipper.ring_file import RingFile

NOT_STORED = "the trace is not stored: "
_SHIP_SECONDS, _CAPTURE_SECONDS, _SPOOL_SECONDS = 20, 240, 0.5


class Plan(NamedTuple):
    run_id: str
    job: str | None
    files: RollingFormat
    waits_for_store: bool
    # It is called last, with the name of the last attempt that was seen of each of the run's jobs.
    conclude: Callable[[dict[str, str]], None]


def trace(settings: Settings, plan: Plan, launcher: Connection) -> None:
    with ExitStack() as stack:
        settings = stack.enter_context(log_choice.claimed(settings))
        launcher.send(settings)
        rings = _Rings(settings, plan.run_id)
        pipeline = stack.enter_context(closing(Pipeline(settings, plan.files)))
        while not launcher.poll(0.1):
            rings.tend()
        rings.wait_until_shipped(lambda: launcher.send(None))
        # A script may name its own job, and end before its ring is seen here.
        named = {plan.job} if plan.job else set()
        jobs = rings.jobs | named if settings.brokers else {EVERY_JOB}
        pipeline.flush(jobs, plan.waits_for_store, on_progress=lambda: launcher.send(None))
    plan.conclude({job: rings.last_attempt(job) for job in rings.own_jobs | named})


class _Rings:
    """Keeps a shipper on the folder, also for a Python that has the library alone."""

    def __init__(self, settings: Settings, run_id: str) -> None:
        self.jobs: set[str] = set()
        self.own_jobs: set[str] = set()  # Other runs may share the folder.
        self._run_id = run_id
        self._not_training: dict[str, RingFile] = {}  # this run's, by file name
        self._trainers: Counter[tuple[str, int]] = Counter()  # this run's, by job and rank
        self._folder, self._environment = settings.ring_dir, settings.environment()
        self._spool = settings.spool
        self._external = settings.brokers and ring_folder.shipper_is_external()
        self._names: set[str] = set()

    def tend(self) -> None:
        with suppress(OSError):  # The job has said what is wrong with the folder.
            known, self._names = self._names, ring_names(self._folder)
            if self._names and not self._external:
                ring_folder.ensure_shipper(str(self._folder), self._environment)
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

    def wait_until_shipped(self, on_turn: Callable[[], None]) -> None:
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
            on_turn()
            self.tend()
            time.sleep(0.02)
