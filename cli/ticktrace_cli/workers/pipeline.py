"""The pipeline as `run` and `import` see it: started where missing, flushed at the end."""

import ctypes
import math
import time
from collections.abc import Callable, Collection
from contextlib import closing, suppress

from ticktrace_cli import console
from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.group import Runnable, WorkerGroup
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.topics import Topic
from ticktrace_settings.settings import Settings
from ticktrace_transport import tail
from ticktrace_transport.flush import flush_and_wait, send_flush
from ticktrace_transport.log import Checkpoint, Log
from ticktrace_transport.worker import Worker

_FLUSH_RETRY_SECONDS = 5
_SUMMARY_GROUPS = (("summarize", Topic.TIMELINE), ("steps", Topic.STEPS))
_LAST_GROUPS = (("traces", Topic.TIMELINE), *_SUMMARY_GROUPS)

# What the workers hold beside an import, which sends a flow's halves together, and fast.
_LOW_MEMORY_HALVES = 30_000
_LOW_MEMORY_FILE_BYTES = 16_000_000
_LOW_MEMORY_EVENTS = 25_000

# Options of glibc's mallopt.
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


class Pipeline:
    """The workers beside a command that sends a job. With brokers there are none.

    On the embedded log they stand by behind any that are running already.
    """

    def __init__(
        self,
        settings: Settings,
        files: wiring.RollingFormat,
        low_memory: bool = False,
        live_workers: list[Runnable] | None = None,
    ) -> None:
        """`low_memory` is for an import, which has no incidents until it is stored.

        `live_workers` take the place of the one that finds a running job's incidents.
        """
        self.stored_jobs: set[str] = set()  # by its own trace sink, unless `low_memory`
        workers: list[Runnable] = []
        if settings.brokers:
            settings.security.client_settings()  # A wrong file is named now, not after the job.
        elif low_memory:
            workers += _low_memory_workers(settings, files)
        else:
            from ticktrace_cli.store.upkeep import UpkeepWorker

            workers = [wiring.convert(settings), wiring.pair(settings), wiring.summarize(settings)]
            workers.append(wiring.trace_sink(settings, files, on_commit=self.stored_jobs.add))
            workers.append(wiring.step_sink(settings))
            workers += live_workers or [wiring.incident_watch(settings)]
            workers.append(UpkeepWorker(settings, is_beside_job=True))
        self._settings = settings
        self._is_low_memory = low_memory
        self._group = WorkerGroup(workers)
        self._group.start()

    def flush(
        self,
        jobs: Collection[str],
        wait: bool,
        timeout_seconds: float = math.inf,
        on_progress: Callable[[], None] | None = None,
    ) -> None:
        """Asks for all that the log has of these jobs to be stored, and with `wait` waits for it.

        `on_progress` is called whenever the sinks are seen to have read further.
        """
        self._group.limit_retries(_FLUSH_RETRY_SECONDS)
        deadline = time.monotonic() + timeout_seconds
        last_checkpoints: list[Checkpoint] = []

        def keep_waiting() -> bool:
            nonlocal last_checkpoints
            if on_progress and not self._settings.brokers:
                checkpoints = [each for group in _LAST_GROUPS for each in log.checkpoints(*group)]
                if checkpoints != last_checkpoints:
                    last_checkpoints = checkpoints
                    on_progress()
            return not self._group.stop.is_set() and time.monotonic() < deadline

        with closing(self._settings.open_log()) as log:
            if not wait:
                for job in jobs:
                    send_flush(log, job)
                return
            with console.progress("Storing"):
                is_stored = flush_and_wait(log, jobs, keep_waiting)
                if is_stored and not self._settings.brokers:
                    _wait_for_summaries(log, keep_waiting)
        if not is_stored:
            self.close()  # A worker's own error says more.
            raise RetryLater(
                f"the events are in the log, but not in the store after {timeout_seconds:g} s;"
                " are the workers running (`ticktrace serve`)?"
            )

    def conclude(
        self, jobs: Collection[str], on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """Ends the workers, and concludes these flushed jobs. With brokers, a sink does that."""
        self.close()
        if not self._settings.brokers:
            from ticktrace_cli.store.finishing import finish_jobs

            finish_jobs(self._settings, jobs, not self._is_low_memory, on_progress)

    def close(self) -> None:
        """Lets the workers commit, and raises the first error that any of them had."""
        self._group.finish()


def _wait_for_summaries(log: Log, keep_waiting: Callable[[], bool]) -> None:
    """Waits until the step sink has the summaries of all that is on `timeline` now."""
    for group, topic in _SUMMARY_GROUPS:
        bounds = log.bounds(topic)
        while tail.lag_within(log, group, topic, bounds) and keep_waiting():
            time.sleep(0.02)


def _low_memory_workers(settings: Settings, files: wiring.RollingFormat) -> list[Worker]:
    _share_one_heap()
    workers = [
        wiring.convert(settings),
        wiring.pair(settings, max_halves=_LOW_MEMORY_HALVES),
        wiring.summarize(settings),
        wiring.trace_sink(settings, files, roll_bytes=_LOW_MEMORY_FILE_BYTES),
        wiring.step_sink(settings),
    ]
    for worker in workers:
        worker.events_at_once = _LOW_MEMORY_EVENTS
    return workers


def _share_one_heap() -> None:
    """Makes all threads and Arrow share one heap, whose large blocks go back to the system.

    Importing the 200 MB trace of `make bench-import` peaks at 365 MB with the two `mallopt` calls,
    and at 444 MB without them, for the same CPU time. Arrow's own pool would not heed them.
    """
    import pyarrow as pa

    pa.set_memory_pool(pa.system_memory_pool())
    with suppress(AttributeError):  # It is not glibc.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)
