"""The Prometheus sink: reads all of `steps`, and diagnoses and measures the jobs in its shard.

Its caps limit the series that Prometheus gets. Every job and rank is diagnosed all the same.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ticktrace_analysis.live.capture_plans import CaptureExchange
from ticktrace_analysis.live.repeats import Repeats
from ticktrace_schemas import metrics
from ticktrace_schemas.incident import Incident
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.stage import Delivery, Output, Stage
from ticktrace_schemas.summary import Summary
from ticktrace_schemas.topics import Topic, partition_of
from ticktrace_sinks.job_findings import JobFindings
from ticktrace_sinks.job_metrics import JobMetrics, share_room_for_resources

EXPIRY_SECONDS = 600
MAX_JOBS = 200
MAX_RANKS = 50_000
_LIMITS = ("jobs", "attempts", "ranks", "streams", "names")
_SWEEP_SECONDS = 30
_MAX_REVIEW_TURN_SECONDS = 0.2
_REVIEW_CPU_SHARE = 0.06
_URGENT_REVIEW_CPU_SHARE = 0.7
_MAX_REST_SECONDS = 10


@dataclass
class _Job:
    findings: JobFindings
    partition: int  # of `steps`
    repeats: Repeats = field(default_factory=Repeats)
    series: JobMetrics | None = None  # None while it is past the cap
    heard_at: float = 0.0


class PrometheusSink(Stage):
    """Keeps metrics and live findings. Of the sinks with the same shard, one is active.

    That one also appends the incidents that it finds to `steps`, from where they are stored.
    """

    name = "prometheus"
    topic = Topic.STEPS
    # The recent past gives a new sink its totals, and tells it which summaries are repeats.
    # It stays out of histograms, where Prometheus would take it for a burst of new events.
    lookback_records = 1000
    writes_dead_letters = False
    review_seconds = 1.0  # between two looks at a job, at the least
    has_series = True

    def __init__(
        self,
        shard: int = 0,
        shards: int = 1,
        clock: Callable[[], float] | None = None,
        captures: CaptureExchange | None = None,
    ) -> None:
        """With `captures`, it offers its plans for automatic captures there."""
        self._captures = captures
        origin = time.time() - time.monotonic()  # A step of the wall clock must expire nothing.
        self._clock = clock or (lambda: origin + time.monotonic())
        self._shard = shard
        self._shards = shards
        # Two sinks that served the same series would double every sum.
        self.lease_name = f"prometheus-{shard}-of-{shards}"
        self.is_active = False
        self._jobs: dict[str, _Job] = {}
        self._overflow: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._sweep_at = 0.0
        self._turn_at = 0.0
        self._turn_cpu_seconds = 0.0

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        now = self._clock()
        for delivery in deliveries:
            message = delivery.message
            if not isinstance(message, Summary | Incident) or not self._is_in_shard(message.job):
                continue
            heard_at = min(delivery.time_ms / 1000, now) if delivery.is_repeat else now
            if now - heard_at >= EXPIRY_SECONDS:
                continue
            with self._lock:
                if message.job not in self._jobs:
                    findings = JobFindings(message.job, plans_captures=bool(self._captures))
                    self._jobs[message.job] = _Job(findings, delivery.partition)
                job = self._jobs[message.job]
                if isinstance(message, Incident):
                    job.findings.incidents.note(message)
                else:
                    self._take(job, message, delivery, heard_at)
        return []

    def poll(self) -> list[Output]:
        """Lets go of silent jobs, and diagnoses the others, whenever each is due."""
        now = self._clock()
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_SECONDS
            with self._lock:
                self._forget(now - EXPIRY_SECONDS)
        return self._review(now) + list(self._tell_captures(now))

    def _tell_captures(self, now: float) -> Iterator[Output]:
        """Yields the incidents for which a capture has just come."""
        for planned_for, capture in self._captures.take_results() if self._captures else ():
            job = self._jobs.get(planned_for.job)
            if job:
                incident = job.findings.incidents.add_capture(
                    planned_for, capture, round(now * 1e9)
                )
                yield Output(Topic.STEPS, job.partition, incident)

    def _take(self, job: _Job, summary: Summary, delivery: Delivery, heard_at: float) -> None:
        job.heard_at = max(heard_at, job.heard_at)
        summary = job.repeats.without(summary)
        job.findings.take(summary, heard_at)
        if not self.has_series:
            return
        if not job.series:
            if sum(1 for _ in self._series()) >= MAX_JOBS:
                self._overflow["jobs"] += 1
                return
            seen = job.repeats.events
            job.series = JobMetrics(summary.job, seen, self._overflow, self._count_histograms)
        totals = job.series.totals
        room = MAX_RANKS - sum(len(other.totals.ranks) for other in self._series())
        totals.max_ranks = len(totals.ranks) + room
        totals.now = job.heard_at
        if summary.heartbeats:
            totals.take(summary.heartbeats, delivery.time_ms)
        if not delivery.is_repeat:
            job.series.observe(summary)

    def _forget(self, before: float) -> None:
        self._jobs = {name: job for name, job in self._jobs.items() if job.heard_at >= before}
        for job in self._jobs.values():
            streams = set(job.findings.live.stream_ids())
            if job.series:
                job.series.totals.forget(before)
                streams |= job.series.totals.stream_ids()
            job.repeats.keep_only(streams)

    def _review(self, now: float) -> list[Output]:
        """Runs the rules on the jobs that are due, first on those that have waited longest.

        A turn is short, and the next comes late enough to leave most of the CPU to reading.
        """
        rest_seconds = now - self._turn_at
        if rest_seconds < self._turn_cpu_seconds / _URGENT_REVIEW_CPU_SHARE:
            return []
        due = [
            job
            for job in self._jobs.values()
            if now - job.findings.reviewed_at >= self.review_seconds
        ]
        if rest_seconds < min(self._turn_cpu_seconds / _REVIEW_CPU_SHARE, _MAX_REST_SECONDS):
            due = [job for job in due if job.findings.live.is_near_hang(now)]
        if not due:
            return []
        outputs = []
        began = time.thread_time()
        for job in sorted(due, key=lambda job: job.findings.reviewed_at):
            news = job.findings.review(now)
            outputs += [Output(Topic.STEPS, job.partition, incident) for incident in news]
            if self._captures:
                self._captures.offer(job.findings.job, job.findings.plans if self.is_active else [])
            self._overflow["attempts"] += job.findings.live.unwatched
            if time.thread_time() - began >= _MAX_REVIEW_TURN_SECONDS:
                break
        self._turn_at = now
        self._turn_cpu_seconds = time.thread_time() - began
        return outputs if self.is_active else []

    def samples(self) -> list[Sample]:
        """The jobs' series, if this sink is the active one, and its own."""
        is_active = self.is_active
        of_sink = [Sample(metrics.ACTIVE, (), is_active), Sample(metrics.SHARDS, (), self._shards)]
        if not is_active:
            return of_sink
        with self._lock:
            share_room_for_resources(self._series())
            samples = [sample for job in self._jobs.values() for sample in _samples_of(job)]
        samples += (Sample(metrics.OVERFLOW, (limit,), self._overflow[limit]) for limit in _LIMITS)
        return samples + of_sink

    def _is_in_shard(self, job: str) -> bool:
        return partition_of(job, self._shards) == self._shard

    def _series(self) -> Iterator[JobMetrics]:
        return (job.series for job in self._jobs.values() if job.series)

    def _count_histograms(self) -> int:
        return sum(series.histogram_count for series in self._series())


def _samples_of(job: _Job) -> Iterator[Sample]:
    """A job that is past the cap has its findings alone."""
    yield from job.findings.verdicts
    if job.series:
        yield from job.findings.measures
        yield from job.series.samples(job.findings.lateness)


class IncidentWatch(PrometheusSink):
    """Finds incidents beside a job that no Prometheus watches. It has no series, and is thrifty."""

    name = "incidents"
    lookback_records = 0
    review_seconds = 5.0
    has_series = False

    def __init__(self, captures: CaptureExchange | None = None) -> None:
        super().__init__(captures=captures)
        self.lease_name = None
        self.is_active = True
