"""A worker's own measurements: throughput, cost, lag and health."""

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
    *(metrics.RECORDS, metrics.BYTES, metrics.WORKER_EVENTS),
    *(metrics.EXPIRED, metrics.BAD_RECORDS, metrics.RETRIES, metrics.RESTARTS),
)
_STUCK_SECONDS, _LONGEST_BACKOFF, _REPEAT_WARNING_SECONDS = 120, 5.0, 60
_COLLECT_SECONDS = 10

logger = logging.getLogger("ticktrace")


class Stopped(Exception):
    """The worker was told to stop, or ran out of patience, while the log or the store was away."""


class Stats:
    """Written by the worker's thread and read by the metrics server's."""

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.counts: Counter[Metric] = Counter()
        self.lag: dict[int, int] = {}
        self.ready = False
        self.misconfigurations = 0  # of the topic that it reads
        self.patience_seconds = float("inf")  # how long one call may keep failing
        self._cpu_seconds: dict[str, float] = {}
        self._beat = time.monotonic()
        self._collect_at = 0.0
        self._warn_at: dict[str, float] = {}

    def beat(self) -> None:
        self._beat = time.monotonic()

    @property
    def healthy(self) -> bool:
        """The loop is turning. A log that is away makes a worker unready, not unhealthy."""
        return time.monotonic() - self._beat < _STUCK_SECONDS

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.thread_time()
        try:
            yield
        finally:
            spent = time.thread_time() - start
            self._cpu_seconds[activity] = self._cpu_seconds.get(activity, 0.0) + spent

    def retry(self, call: Callable[[], _T], stop: threading.Event) -> _T:
        """Calls until it succeeds. Raises Stopped if it fails after `stop` is set, or too long."""
        delay, began = 0.1, time.monotonic()
        while True:
            try:
                return call()
            except RetryLater as error:
                self.failed(error)
                if time.monotonic() - began > self.patience_seconds or stop.wait(delay):
                    raise Stopped(str(error)) from error
                delay = min(2 * delay, _LONGEST_BACKOFF)

    def failed(self, error: RetryLater) -> None:
        self.ready = False
        self.counts[metrics.RETRIES] += 1
        self.beat()
        self.warn("failed", f"{error}; trying again")
        # A failed call's frames hold its records, in cycles that an idle process would never free.
        if self._beat >= self._collect_at:
            gc.collect()
            self._collect_at = time.monotonic() + _COLLECT_SECONDS

    def warn(self, kind: str, message: str) -> None:
        """At most one of a kind in a minute. The counters have them all."""
        if time.monotonic() >= self._warn_at.get(kind, 0.0):
            logger.warning("%s: %s", self.stage, message)
            self._warn_at[kind] = time.monotonic() + _REPEAT_WARNING_SECONDS

    def samples(self) -> Iterator[Sample]:
        for metric in _COUNTERS:
            yield Sample(metric, (self.stage,), self.counts[metric])
        yield Sample(metrics.MISCONFIGURATIONS, (self.stage,), self.misconfigurations)
        for activity, seconds in list(self._cpu_seconds.items()):
            yield Sample(metrics.CPU, (self.stage, activity), seconds)
        for partition, lag in list(self.lag.items()):
            yield Sample(metrics.LAG, (self.stage, str(partition)), lag)
