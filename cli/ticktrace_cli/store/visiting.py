"""What the workers share that go through the store's jobs, and never see the log."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.metrics import Sample
from ticktrace_store.agenda import Agenda
from ticktrace_store.files import FileGone
from ticktrace_store.layout import JobFolder
from ticktrace_transport.stats import WorkerStats, logger

_MIN_PAUSE_SECONDS = 5
_MAX_PAUSE_SECONDS = 300
_PAUSE_PER_PASS = 50  # times the CPU time of the last pass: a look at a large job is costly
_RETRY_SECONDS = 600


class StopVisit(BaseException):
    """Ends a visit, in which nothing may take it for a failure of its own."""


class VisitingWorker:
    """Its work may take long, and nothing waits for it, so it is always healthy."""

    def __init__(self, name: str, agenda: Agenda) -> None:
        self.stats: WorkerStats = _AlwaysHealthy(name)
        self.stats.is_ready = True
        self.agenda = agenda
        self.failures = 0

    def visit(self, jobs: Iterable[JobFolder], is_flushed: bool, check: Callable[[], None]) -> None:
        """Does one pass's work. It calls `check` often, which may raise StopVisit."""
        raise NotImplementedError

    def samples(self) -> Iterator[Sample]:
        """The worker's own metrics."""
        return self.stats.samples()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Makes passes until `stop` is set, or with `drain` one pass."""

        def check() -> None:
            if stop.is_set():
                raise StopVisit

        while True:
            began = time.monotonic()
            began_cpu = time.thread_time()
            try:
                with self.stats.timing("process"):
                    self.visit(self.agenda.due(is_last_pass=drain), drain, check)
            except RetryLater as error:
                self.stats.warn("failed", str(error))
            except StopVisit:
                pass
            pause_seconds = _PAUSE_PER_PASS * (time.thread_time() - began_cpu)
            pause_seconds = min(max(pause_seconds, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)
            if self.agenda.is_behind:  # It catches up with half of its time, at most.
                pause_seconds = min(time.monotonic() - began, _MAX_PAUSE_SECONDS)
            if drain or stop.wait(pause_seconds):
                return

    @contextmanager
    def despite_failure(self, *jobs: JobFolder) -> Iterator[None]:
        """Logs a failure of the work on these jobs, which a later pass tries again."""
        try:
            yield
        except FileGone:  # Another process has been at the same files.
            for job in jobs:
                self.agenda.bring_forward(job, 0)
        except Exception as error:
            self.failures += 1
            is_expected = isinstance(error, BadInput | RetryLater)
            name = self.stats.stage_name
            logger.warning("%s: job %r: %s", name, str(jobs[0]), error, exc_info=not is_expected)
            for job in jobs:
                self.agenda.bring_forward(job, _RETRY_SECONDS)


class _AlwaysHealthy(WorkerStats):
    is_healthy = True
