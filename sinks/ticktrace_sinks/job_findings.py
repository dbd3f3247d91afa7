"""One job's findings and the numbers behind them, as series."""

import logging
from collections.abc import Iterator

from ticktrace_analysis.findings import RenderedFinding
from ticktrace_analysis.live.live_job import LiveJob
from ticktrace_analysis.live.recent import RecentSteps
from ticktrace_analysis.model.job import JobModel
from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.rows import Array
from ticktrace_store.table import to_table

MAX_RANKS_NAMED, MAX_LABEL_CHARACTERS = 64, 200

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

    @property
    def unwatched(self) -> int:
        """How many running attempts were past the cap at the last review."""
        return self._live.unwatched

    def review(self, now: float) -> None:
        self.reviewed_at = now
        labels: set[tuple[str, ...]] = set()
        recent: list[Sample] = []
        try:
            diagnosed = list(self._live.diagnose(now))
            for job, findings in diagnosed:
                labels.update(each for finding in findings for each in _labels(job, finding))
            stepping = [job for job, _ in diagnosed if job.attempt.state == "running"]
            if stepping and len(stepping[-1].times):
                recent = list(self._recent(RecentSteps.of(stepping[-1])))
        except Exception:
            self._start_anew()
        self.samples = [Sample(metrics.FINDING, (self._job, *each), 1) for each in sorted(labels)]
        self.samples += [*recent, Sample(metrics.UNWATCHED, (self._job,), self.unwatched)]

    def _recent(self, recent: RecentSteps) -> Iterator[Sample]:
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


def _labels(job: JobModel, finding: RenderedFinding) -> Iterator[tuple[str, ...]]:
    """For each rank at fault. A finding of no single rank, or of too many, has empty labels."""
    named = [(str(rank), host) for rank, host in finding.culprits]
    for rank, host in named if 0 < len(named) <= MAX_RANKS_NAMED else [("", "")]:
        yield job.attempt.name[:MAX_LABEL_CHARACTERS], finding.kind, finding.severity, rank, host
