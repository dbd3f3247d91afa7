"""One job's findings and the numbers behind them, as series."""

import logging
from collections.abc import Iterator

from ticktrace_analysis.findings import Finding
from ticktrace_analysis.job import Job
from ticktrace_analysis.live import LiveJob
from ticktrace_analysis.recent import Recent
from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.rows import Array
from ticktrace_store.table import to_table

MAX_RANKS_NAMED = 64

logger = logging.getLogger("ticktrace")


class JobFindings:
    """A job's odd events may defeat a rule. That costs its findings, and not the sink."""

    def __init__(self, job: str) -> None:
        self.samples: list[Sample] = []
        self.reviewed_at = 0.0
        self._job, self._live = job, LiveJob(to_table)
        self._has_failed = False

    def take(self, batch: Batch, new: Array, now: float) -> None:
        try:
            self._live.take(batch, new, now)
        except Exception:
            self._start_anew()

    def review(self, now: float) -> None:
        self.reviewed_at, labels = now, set[tuple[str, ...]]()
        recent: list[Sample] = []
        try:
            for job, findings in self._live.diagnose(now):
                labels |= {(f.kind, f.severity, *who) for f in findings for who in _named(job, f)}
                is_stepping = job.attempt.state == "running" and len(job.times)
                recent = list(self._recent(Recent.of(job))) if is_stepping else []
        except Exception:
            self._start_anew()
        self.samples = [Sample(metrics.FINDING, (self._job, *each), 1) for each in sorted(labels)]
        self.samples += recent

    def _recent(self, recent: Recent) -> Iterator[Sample]:
        for rank, share in recent.lateness().items():
            yield Sample(metrics.RANK_LATENESS, (self._job, str(rank)), share)
        for part, ns in recent.parts_ns().items():
            yield Sample(metrics.STEP_PART, (self._job, part), ns / 1e9)
        for name, queue in recent.queues().items():
            for state, count in (("empty", queue.empty), ("full", queue.full)):
                yield Sample(metrics.INPUT_QUEUE, (self._job, name, state), count / queue.total)

    def _start_anew(self) -> None:
        if not self._has_failed:
            logger.exception("the diagnosis of job %r has failed, and starts anew", self._job)
        self._live, self._has_failed = LiveJob(to_table), True


def _named(job: Job, finding: Finding) -> list[tuple[str, str]]:
    """Ranks and their hosts. One of no single rank, or of too many, has empty labels."""
    if not 0 < len(finding.ranks) <= MAX_RANKS_NAMED:
        return [("", "")]
    return [(str(rank), job.hosts.get(rank, "")) for rank in finding.ranks]
