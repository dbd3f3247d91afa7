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
MAX_JOBS = 200
MAX_RANKS = 50_000
_LIMITS = ("jobs", "attempts", "ranks", "streams", "names")
_SWEEP_SECONDS = 5
_REVIEW_SECONDS = 1
_MAX_REVIEW_TURN_SECONDS = 0.2
_MAX_REVIEW_CPU_SHARE = 0.2
_TOGETHER_MS = 1000


class PrometheusSink(Stage):
    """Keeps metrics and live findings. Of the sinks with the same shard, one is active."""

    name = "prometheus"
    topic = Topic.TIMELINE
    # The recent past gives a new sink its totals, and tells it which events are repeats. It stays
    # out of histograms, where Prometheus would take it for a burst of new events.
    lookback_records = 600

    def __init__(
        self, shard: int = 0, shards: int = 1, clock: Callable[[], float] | None = None
    ) -> None:
        origin = time.time() - time.monotonic()  # A step of the wall clock must expire nothing.
        self._clock = clock or (lambda: origin + time.monotonic())
        self._shard = shard
        self._shards = shards
        # Two sinks that served the same series would double every sum.
        self.lease_name = f"prometheus-{shard}-of-{shards}"
        self.is_active = False
        self._jobs: dict[str, JobMetrics] = {}
        self._overflow: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._sweep_at = 0.0
        self._review_at = 0.0

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        """Takes a job's new batches of one second together, at much the same cost as one."""
        now = self._clock()
        gathered: dict[str, list[tuple[Batch, int]]] = {}  # by job; each with its Unix ms
        with self._lock:
            for delivery in deliveries:
                batch = delivery.message
                if not isinstance(batch, Batch) or not self._is_in_shard(batch.job):
                    continue
                if delivery.is_repeat:
                    heard_at = min(delivery.time_ms / 1000, now)
                    if now - heard_at < EXPIRY_SECONDS:
                        self._take(batch, delivery.time_ms, heard_at, is_repeat=True)
                    continue
                of_job = gathered.setdefault(batch.job, [])
                if of_job and abs(delivery.time_ms - of_job[0][1]) > _TOGETHER_MS:
                    self._take_together(of_job, now)
                    of_job.clear()
                of_job.append((batch, delivery.time_ms))
            for of_job in gathered.values():
                self._take_together(of_job, now)
        return []

    def poll(self) -> list[Output]:
        """Lets go of silent jobs, and diagnoses the others, whenever each is due."""
        now = self._clock()
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_SECONDS
            before = now - EXPIRY_SECONDS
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
        """Runs the rules on the jobs that are due, first on those that have waited longest.

        A turn is short, and the next comes late enough to leave most of the CPU to reading.
        """
        began = time.thread_time()
        cpu_seconds = 0.0
        jobs = sorted((job.findings for job in self._jobs.values()), key=lambda f: f.reviewed_at)
        for findings in jobs:
            is_due = now - findings.reviewed_at >= _REVIEW_SECONDS
            if is_due and cpu_seconds < _MAX_REVIEW_TURN_SECONDS:
                findings.review(now)
                self._overflow["attempts"] += findings.unwatched
                cpu_seconds = time.thread_time() - began
        self._review_at = now + cpu_seconds / _MAX_REVIEW_CPU_SHARE

    def samples(self) -> list[Sample]:
        """The jobs' series, if this sink is the active one, and its own."""
        is_active = self.is_active
        of_sink = [Sample(metrics.ACTIVE, (), is_active), Sample(metrics.SHARDS, (), self._shards)]
        if not is_active:
            return of_sink
        with self._lock:
            samples = [sample for job in self._jobs.values() for sample in job.samples()]
        samples += (Sample(metrics.OVERFLOW, (limit,), self._overflow[limit]) for limit in _LIMITS)
        return samples + of_sink

    def _is_in_shard(self, job: str) -> bool:
        return partition_of(job, self._shards) == self._shard

    def _count_histograms(self) -> int:
        return sum(job.histogram_count for job in self._jobs.values())

    def _take_together(self, timed: list[tuple[Batch, int]], now: float) -> None:
        batches, times_ms = zip(*timed, strict=True)
        self._take(concat(batches).with_distinct_strings(), max(times_ms), now, is_repeat=False)

    def _take(self, batch: Batch, time_ms: int, heard_at: float, is_repeat: bool) -> None:
        if batch.job not in self._jobs:
            if len(self._jobs) >= MAX_JOBS:
                self._overflow["jobs"] += 1
                return
            self._jobs[batch.job] = JobMetrics(batch.job, self._overflow, self._count_histograms)
        job = self._jobs[batch.job]
        room = MAX_RANKS - sum(len(other.totals.ranks) for other in self._jobs.values())
        job.heard_at = max(heard_at, job.heard_at)
        new = job.totals.admit(batch, time_ms, job.heard_at, room)
        job.findings.take(batch, new, heard_at)
        if not is_repeat:
            job.observe(batch, new)
