"""The Prometheus sink: reads all of `timeline`, and keeps the series of the jobs in its shard."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.stage import Delivery, Output, Stage
from ticktrace_schemas.topics import Topic, partition_of
from ticktrace_sinks.job_metrics import JobMetrics

EXPIRY_SECONDS = 600
MAX_JOBS, MAX_RANKS = 200, 50_000
_LIMITS = ("jobs", "attempts", "ranks", "streams", "names")
_SWEEP_SECONDS, _REVIEW_SECONDS, _TURN_SECONDS, _TOGETHER_MS = 5, 1, 0.2, 1000


class PrometheusSink(Stage):
    stage, topic = "prometheus", Topic.TIMELINE
    # The recent past gives a new sink its totals, and tells it which events are repeats. It stays
    # out of histograms, where Prometheus would take it for a burst of new events.
    reads_back = 600

    def __init__(
        self, shard: int = 0, shards: int = 1, clock: Callable[[], float] | None = None
    ) -> None:
        origin = time.time() - time.monotonic()  # A step of the wall clock must expire nothing.
        self._clock = clock or (lambda: origin + time.monotonic())
        self._shard, self._shards = shard, shards
        # Two sinks that served the same series would double every sum.
        self.lease, self.active = f"prometheus-{shard}-of-{shards}", False
        self._jobs: dict[str, JobMetrics] = {}
        self._overflow: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._sweep_at = self._review_at = 0.0

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        """A job's new batches of one second are taken together, at much the same cost as one."""
        now, new = self._clock(), dict[str, list[tuple[Batch, int]]]()
        with self._lock:
            for delivery in deliveries:
                batch, time_ms = delivery.message, delivery.time_ms
                if (
                    not isinstance(batch, Batch)
                    or partition_of(batch.job, self._shards) != self._shard
                ):
                    continue
                if not delivery.repeat:
                    own = new.setdefault(batch.job, [])
                    if own and abs(time_ms - own[0][1]) > _TOGETHER_MS:
                        self._take_together(own, now)
                        own.clear()
                    own.append((batch, time_ms))
                elif now - (heard_at := min(time_ms / 1000, now)) < EXPIRY_SECONDS:
                    self._take(batch, time_ms, heard_at, is_repeat=True)
            for own in new.values():
                self._take_together(own, now)
        return []

    def poll(self) -> list[Output]:
        now = self._clock()
        if now >= self._sweep_at:
            self._sweep_at, before = now + _SWEEP_SECONDS, now - EXPIRY_SECONDS
            with self._lock:
                self._jobs = {
                    name: job for name, job in self._jobs.items() if job.heard_at >= before
                }
                for job in self._jobs.values():
                    job.totals.forget(before)
        if now >= self._review_at:
            self._review(now)
        return []

    def _review(self, now: float) -> None:
        """Each job every second, or as often as a fifth of the time allows."""
        began, spent = time.thread_time(), 0.0
        jobs = sorted((job.findings for job in self._jobs.values()), key=lambda f: f.reviewed_at)
        for findings in jobs:
            if spent < _TURN_SECONDS and now - findings.reviewed_at >= _REVIEW_SECONDS:
                findings.review(now)
                self._overflow["attempts"] += findings.unwatched
                spent = time.thread_time() - began
        self._review_at = now + 5 * spent

    def samples(self) -> list[Sample]:
        own = [Sample(metrics.ACTIVE, (), self.active), Sample(metrics.SHARDS, (), self._shards)]
        if not own[0].value:
            return own
        with self._lock:
            samples = [sample for job in self._jobs.values() for sample in job.samples()]
        samples += (Sample(metrics.OVERFLOW, (limit,), self._overflow[limit]) for limit in _LIMITS)
        return samples + own

    def _histograms(self) -> int:
        return sum(job.histograms for job in self._jobs.values())

    def _take_together(self, timed: list[tuple[Batch, int]], now: float) -> None:
        batches, times_ms = zip(*timed, strict=True)
        self._take(concat(batches).with_distinct_strings(), max(times_ms), now, is_repeat=False)

    def _take(self, batch: Batch, time_ms: int, heard_at: float, is_repeat: bool) -> None:
        if batch.job not in self._jobs:
            if len(self._jobs) >= MAX_JOBS:
                self._overflow["jobs"] += 1
                return
            self._jobs[batch.job] = JobMetrics(batch.job, self._overflow, self._histograms)
        job = self._jobs[batch.job]
        room = MAX_RANKS - sum(len(other.totals.ranks) for other in self._jobs.values())
        job.heard_at = max(heard_at, job.heard_at)
        new = job.totals.admit(batch, time_ms, job.heard_at, room)
        job.findings.take(batch, new, heard_at)
        if not is_repeat:
            job.observe(batch, new)
