"""A worker's own measurements (throughput, cost, lag and health), and the retries behind them."""

import gc
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ticktrace_schemas import metrics
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.metrics import Metric, Sample

_T = TypeVar("_T")
_COUNTERS = (
    metrics.RECORDS,
    metrics.BYTES,
    metrics.WORKER_EVENTS,
    metrics.EXPIRED,
    metrics.BAD_RECORDS,
    metrics.RETRIES,
    metrics.RESTARTS,
)
_STUCK_SECONDS = 120
_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0
_WARNING_INTERVAL_SECONDS = 60
_GC_INTERVAL_SECONDS = 10

logger = logging.getLogger("ticktrace")


class WorkerStopped(Exception):
    """The worker was told to stop, or gave up retrying, while the log or the store was away."""


class WorkerStats:
    """One worker's counters and health. Its thread writes them, and the metrics server's reads."""

    def __init__(self, stage_name: str) -> None:
        self.stage_name = stage_name
        self.counts: Counter[Metric] = Counter()
        self.lag: dict[int, int] = {}  # unread records, by partition
        self.is_ready = False  # whether its last use of the log and the store has worked
        self.misconfigurations = 0  # of the topic that it reads
        self.max_retry_seconds = float("inf")  # how long one call may keep failing
        self._cpu_seconds: dict[str, float] = {}  # by activity
        self._last_beat_at = time.monotonic()
        self._next_gc_at = 0.0
        self._next_warning_at: dict[str, float] = {}  # by kind

    def mark_alive(self) -> None:
        """Notes that the worker's loop is turning."""
        self._last_beat_at = time.monotonic()

    @property
    def is_healthy(self) -> bool:
        """Whether the loop is turning. A log that is away makes a worker unready, not unhealthy."""
        return time.monotonic() - self._last_beat_at < _STUCK_SECONDS

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Adds the CPU time that this thread spends in the block to an activity's total."""
        start = time.thread_time()
        try:
            yield
        finally:
            spent = time.thread_time() - start
            self._cpu_seconds[activity] = self._cpu_seconds.get(activity, 0.0) + spent

    def retry(self, call: Callable[[], _T], stop: threading.Event) -> _T:
        """Calls a function until it no longer raises RetryLater, and returns its result.

        Raises WorkerStopped if it fails once `stop` is set, or for longer than `max_retry_seconds`.
        """
        backoff_seconds = _FIRST_BACKOFF_SECONDS
        began_at = time.monotonic()
        while True:
            try:
                return call()
            except RetryLater as error:
                self.note_failure(error)
                is_overdue = time.monotonic() - began_at > self.max_retry_seconds
                if is_overdue or stop.wait(backoff_seconds):
                    raise WorkerStopped(str(error)) from error
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def note_failure(self, error: RetryLater) -> None:
        """Counts and logs a call that will be tried again, and marks the worker as unready."""
        self.is_ready = False
        self.counts[metrics.RETRIES] += 1
        self.mark_alive()
        self.warn("failed", f"{error}; trying again")
        # A failed call's frames hold its records, in cycles that an idle process would never free.
        if time.monotonic() >= self._next_gc_at:
            gc.collect()
            self._next_gc_at = time.monotonic() + _GC_INTERVAL_SECONDS

    def warn(self, kind: str, message: str) -> None:
        """Logs a warning, but at most one of each kind in a minute. The counters have them all."""
        if time.monotonic() >= self._next_warning_at.get(kind, 0.0):
            logger.warning("%s: %s", self.stage_name, message)
            self._next_warning_at[kind] = time.monotonic() + _WARNING_INTERVAL_SECONDS

    def samples(self) -> Iterator[Sample]:
        """Yields the measurements as metrics. It is called from another thread."""
        for metric in _COUNTERS:
            yield Sample(metric, (self.stage_name,), self.counts[metric])
        yield Sample(metrics.MISCONFIGURATIONS, (self.stage_name,), self.misconfigurations)
        for activity, seconds in list(self._cpu_seconds.items()):
            yield Sample(metrics.CPU, (self.stage_name, activity), seconds)
        for partition, lag in list(self.lag.items()):
            yield Sample(metrics.LAG, (self.stage_name, str(partition)), lag)
