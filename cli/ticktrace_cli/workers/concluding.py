"""The worker that goes through the store's jobs, and concludes the attempts that are over."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator

from ticktrace_query._concluding import Concluder
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.metrics import Sample
from ticktrace_settings.settings import Settings
from ticktrace_transport.stats import WorkerStats, logger

_MIN_PAUSE_SECONDS = 5
_MAX_PAUSE_SECONDS = 300
_PAUSE_PER_PASS = 50  # times as long as the last pass took


class _Stopped(BaseException):
    """Ends a diagnosis, which nothing in it may take for a failure of its own."""


class ConcludingWorker:
    """Its work may take long, and nothing waits for it, so it is always healthy."""

    def __init__(self, settings: Settings) -> None:
        self.stats: WorkerStats = _AlwaysHealthy("conclude")
        self.stats.is_ready = True
        self._concluder = Concluder(settings)

    def samples(self) -> Iterator[Sample]:
        """The worker's own metrics."""
        return self.stats.samples()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Makes passes until `stop` is set, or with `drain` one pass."""
        while True:
            began = time.monotonic()
            with self.stats.timing("process"):
                self._make_pass(stop, is_flushed=drain)
            pause_seconds = _PAUSE_PER_PASS * (time.monotonic() - began)
            if drain or stop.wait(min(max(pause_seconds, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)):
                return

    def _make_pass(self, stop: threading.Event, is_flushed: bool) -> None:
        def check_stop(done: int, total: int) -> None:
            if stop.is_set():
                raise _Stopped

        try:
            for job in self._concluder.changed_jobs():
                check_stop(0, 0)
                _conclude(self._concluder, job, is_flushed, check_stop)
        except RetryLater as error:
            self.stats.warn("failed", str(error))
        except _Stopped:
            pass


def conclude_flushed(
    settings: Settings, jobs: Iterable[str], on_progress: Callable[[], None]
) -> None:
    """Concludes these jobs at once. The log has nothing more of them."""
    concluder = Concluder(settings)
    for job in jobs:
        _conclude(concluder, job, True, lambda done, total: on_progress())


def _conclude(
    concluder: Concluder, job: str, is_flushed: bool, progress: Callable[[int, int], None]
) -> None:
    """A failure is logged. The events are safe, and a later pass tries again."""
    try:
        concluder.conclude(job, is_flushed, progress)
    except (BadInput, RetryLater) as error:
        logger.warning("conclude: job %r: %s", job, error)
    except Exception:
        logger.exception("conclude: job %r has failed", job)


class _AlwaysHealthy(WorkerStats):
    is_healthy = True
