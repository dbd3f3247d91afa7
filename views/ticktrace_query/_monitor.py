"""Diagnoses the running jobs from the log alone, for `top`."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress

from ticktrace_analysis.live.capture_plans import known_incidents
from ticktrace_analysis.live.capture_results import with_capture
from ticktrace_analysis.live.live_attempt import LiveDiagnosis
from ticktrace_analysis.live.live_job import LiveJob
from ticktrace_analysis.live.repeats import Repeats
from ticktrace_processors.summarize import Summarize
from ticktrace_query._tail import PROCESSORS, Tail
from ticktrace_schemas.errors import BadRecord, RetryLater
from ticktrace_schemas.incident import Incident
from ticktrace_schemas.summary import Summary
from ticktrace_schemas.topics import Topic
from ticktrace_settings import log_choice
from ticktrace_settings.settings import DOCTOR_JOB, Settings
from ticktrace_sinks.prometheus import EXPIRY_SECONDS, PrometheusSink
from ticktrace_store.table import to_table
from ticktrace_transport.log import Log, Record

_MAX_STALL_SECONDS = 10


class Monitor:
    """Follows the log. It reads as far back as the Prometheus sink, and so finds what that does."""

    def __init__(self, log: Log, only_job: str | None, warnings: list[str]) -> None:
        self.warnings = warnings
        self._only_job = only_job
        self._jobs: dict[str, LiveJob] = defaultdict(lambda: LiveJob(to_table))
        self._repeats: dict[str, Repeats] = defaultdict(Repeats)
        self._captured: dict[str, dict[str, Incident]] = defaultdict(dict)  # by job and id
        self._heard_at: dict[str, float] = {}  # by job
        bounds = log.bounds(Topic.STEPS)
        # By partition, until it has caught up there: the end of what was in the log at the start.
        self._backlog_ends = {index: bound.stop for index, bound in enumerate(bounds) if bound}
        starts = [
            max(bound.start, bound.stop - PrometheusSink.lookback_records) for bound in bounds
        ]
        self._reader = log.read(Topic.STEPS, starts)

    def read(self, seconds: float) -> None:
        """Reads the log for this long, and at the start until it has caught up."""
        until = time.monotonic() + seconds
        progress_at = until
        while self._backlog_ends or time.monotonic() < until:
            if time.monotonic() > progress_at + _MAX_STALL_SECONDS:
                raise RetryLater("the log stopped answering")
            for record in self._reader.poll(0.1).records:
                progress_at = time.monotonic()
                self._take(record)

    def diagnose(self) -> list[LiveDiagnosis]:
        """The current attempts of the jobs that were heard of in the last minutes."""
        now = time.time()
        for name, heard_at in list(self._heard_at.items()):
            if now - heard_at > EXPIRY_SECONDS:
                del self._heard_at[name]
                del self._jobs[name]
                del self._repeats[name]
                self._captured.pop(name, None)
        return [
            _with_captures(each, self._captured[name].values())
            for name in sorted(self._jobs)
            for each in self._jobs[name].diagnose(now)
        ]

    @property
    def unwatched(self) -> dict[str, int]:
        """By job, the running attempts that were past the cap at the last look."""
        return {name: job.unwatched for name, job in sorted(self._jobs.items()) if job.unwatched}

    def close(self) -> None:
        """Closes its reader of the log."""
        self._reader.close()

    def _take(self, record: Record) -> None:
        heard_at = time.time()
        if record.partition in self._backlog_ends:
            heard_at = min(record.time_ms / 1000, heard_at)
            if record.offset + 1 >= self._backlog_ends[record.partition]:
                del self._backlog_ends[record.partition]
        if time.time() - heard_at >= EXPIRY_SECONDS:
            return
        with suppress(BadRecord):
            message = record.decode(Topic.STEPS)
            if isinstance(message, Incident) and message.capture and message.job in self._jobs:
                self._captured[message.job][message.id] = message
            if not isinstance(message, Summary) or message.job == DOCTOR_JOB:
                return
            job = message.job
            if self._only_job in (None, job):
                self._heard_at[job] = heard_at
                self._jobs[job].take(self._repeats[job].without(message), heard_at)


def _with_captures(diagnosis: LiveDiagnosis, captured: Collection[Incident]) -> LiveDiagnosis:
    if not captured:
        return diagnosis
    incidents = known_incidents(diagnosis, captured)
    return diagnosis._replace(findings=list(map(with_capture, diagnosis.findings, incidents)))


@contextmanager
def monitoring(settings: Settings, only_job: str | None) -> Iterator[Monitor]:
    """A monitor of this store's log, which has caught up."""
    settings.require_log()
    settings = log_choice.find(settings)
    with closing(settings.open_log()) as log:
        tail = Tail(settings)
        tail.check_processors(log, (*PROCESSORS, Summarize))
        with closing(Monitor(log, only_job, tail.warnings)) as monitor:
            monitor.read(0)
            yield monitor
