"""One job's findings and the numbers behind them, as series."""

from collections import Counter
from collections.abc import Iterator

from ticktrace_analysis.errors import ErrorLog
from ticktrace_analysis.findings import RenderedFinding
from ticktrace_analysis.live.live_job import LiveJob
from ticktrace_analysis.live.recent import RecentSteps
from ticktrace_analysis.model.job import JobModel
from ticktrace_schemas import metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.rows import Array
from ticktrace_store.table import to_table

MAX_LABEL_CHARACTERS = 200
_MAX_RANKS_NAMED = 64


class JobFindings:
    """Diagnoses one job. An exception costs one batch or one look, and never the job's history."""

    def __init__(self, job: str) -> None:
        self.samples: list[Sample] = []
        self.reviewed_at = 0.0
        self._job = job
        self._live = LiveJob(to_table)
        self._errors = ErrorLog()  # for what lies outside the rules and the sources of evidence
        self._error_counts = Counter[str]()

    def take(self, batch: Batch, new: Array, now: float) -> None:
        """Takes a batch, with the positions of its events that have not come before."""
        with self._errors.guard_source("reading"):
            self._live.take(batch, new, now)

    @property
    def unwatched(self) -> int:
        """How many running attempts were past the cap at the last review."""
        return self._live.unwatched

    def review(self, now: float) -> None:
        """Runs the rules, and makes `samples` anew."""
        self.reviewed_at = now
        findings: set[tuple[str, ...]] = set()
        recent: list[Sample] = []
        with self._errors.guard_rule("review"):
            newest_running = None
            for job, of_job in self._live.diagnose(now):
                findings.update(labels for each in of_job for labels in _labels(job, each))
                if job.attempt.state == "running":
                    newest_running = job
            if newest_running and len(newest_running.times):
                recent = list(self._recent_samples(RecentSteps.of_last_scrape(newest_running)))
        self._error_counts += self._live.take_error_counts() + self._errors.take_counts()

        job_name = self._job
        samples = [Sample(metrics.FINDING, (job_name, *labels), 1) for labels in sorted(findings)]
        samples += recent
        samples.append(Sample(metrics.UNWATCHED, (job_name,), self.unwatched))
        for rule, count in self._error_counts.items():
            samples.append(Sample(metrics.DIAGNOSIS_ERRORS, (job_name, rule), count))
        self.samples = samples

    def _recent_samples(self, recent: RecentSteps) -> Iterator[Sample]:
        for rank, share in recent.lateness().items():
            yield Sample(metrics.RANK_LATENESS, (self._job, str(rank)), share)
        for part, ns in recent.parts_ns().items():
            yield Sample(metrics.STEP_PART, (self._job, part), ns / 1e9)
        yield Sample(metrics.STEP_OVERLAPPED, (self._job,), recent.overlapped_ns() / 1e9)
        for name, queue in recent.queues().items():
            for state, count in (("empty", queue.empty), ("full", queue.full)):
                yield Sample(metrics.INPUT_QUEUE, (self._job, name, state), count / queue.total)


def _labels(job: JobModel, finding: RenderedFinding) -> Iterator[tuple[str, ...]]:
    """A finding's labels for each rank at fault. With none, or too many, it names none.

    A process that is no rank is named by its host alone.
    """
    culprits = [(str(rank), host) for rank, host in finding.culprits]
    if not 0 < len(culprits) <= _MAX_RANKS_NAMED:
        culprits = [("", finding.hosts[0] if finding.process else "")]
    attempt = job.attempt.name[:MAX_LABEL_CHARACTERS]
    for rank, host in culprits:
        yield attempt, finding.kind, finding.cause, finding.severity, rank, host
