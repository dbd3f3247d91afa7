"""What live diagnosis knows of one attempt."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from ticktrace_analysis import restarts
from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.errors import ErrorLog
from ticktrace_analysis.findings import BlindSpot, Course, Failure, RenderedFinding
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.history import History
from ticktrace_analysis.model.job import JobModel, hang_limit_ns
from ticktrace_analysis.restarts import Suspect
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.steps import Steps

MAX_STEPS = 300
STALLED_SECONDS = 15
_MAX_COURSES = 256
_FINAL_SECONDS = 120  # Nothing more is expected of a failed attempt that is silent for so long.


class LiveDiagnosis(NamedTuple):
    """An attempt as the rules saw it, and the findings that hold now."""

    job: JobModel
    findings: list[RenderedFinding]
    ended: Sequence[RenderedFinding] = ()  # in the steps that are kept


class _Progress(NamedTuple):
    last_step: int
    seen_at: float  # when the rank was first seen to have finished it


class LiveAttempt:
    """The history of one attempt. Times are seconds on the clock of whoever reads the log."""

    def __init__(self) -> None:
        self.processes: set[str] = set()  # the streams that it follows
        self._trainers: set[str] = set()
        self._history = History(MAX_STEPS)
        self._progress: dict[int, _Progress] = {}  # by rank
        self._courses: list[Course] = []
        self._failure: Failure | None = None
        self._failure_inputs: tuple[int, bool] | None = None  # what `_failure` was made from

    @property
    def errors(self) -> ErrorLog:
        """The rules and sources of evidence that have failed on it."""
        return self._history.errors

    @property
    def hang_limit_ns(self) -> float:
        """For how long a rank may make no progress before that is a hang."""
        return hang_limit_ns(self._history.usual_step_ns)

    def follow(self, attempt: Attempt, known_since_ns: Mapping[str, int]) -> None:
        """Takes the attempt's streams as they are now, and from when each one's events are known.

        That time is 0 for a stream that is known from its first event.
        """
        self.processes = {stream.stream for stream in attempt.processes}
        for stream in attempt.trainers:
            if stream.stream in self._trainers:
                continue
            self._trainers.add(stream.stream)
            since_ns = known_since_ns.get(stream.stream, stream.seen_ns)
            if not since_ns:
                self._history.seen_from_start.add(stream.rank)
            elif not stream.has_ended:
                self._history.first_heard_ns[stream.rank] = since_ns

    def add_steps(self, steps: Steps) -> None:
        """Takes new summaries of steps."""
        self._history.add_steps(steps)

    def add_evidence(self, rows: pa.Table) -> None:
        """Takes new evidence, as rows of the store's table."""
        self._history.add_evidence(rows, self._trainers)
        self._history.add_last_spans(rows, self._trainers)

    def add_last_spans(self, rows: pa.Table, batch: Batch) -> None:
        """Takes the last spans of ranks that stand still, in both forms."""
        self._history.add_last_spans(rows, self._trainers, batch)

    def diagnose(
        self,
        attempt: Attempt,
        now: float,
        lost_events: Mapping[str, tuple[int, int]],
        failures: list[Failure],
    ) -> LiveDiagnosis:
        """Runs the rules. It remembers each fault's course, which may outlast the kept steps."""
        job = self._model(attempt, now, lost_events, failures)
        findings = diagnose(job)
        new = [finding.course for finding in findings if finding.course]
        earlier = [old for old in self._courses if not any(each.takes_in(old) for each in new)]
        self._courses = [*earlier, *new][-_MAX_COURSES:]
        holding = [finding for finding in findings if finding.holds]
        return LiveDiagnosis(job, holding, [finding for finding in findings if not finding.holds])

    def failure(self, suspect: Suspect, now: float) -> Failure | None:
        """What ended the attempt, if it failed. Once that is final, its steps are let go."""
        received_ns = max(stream.logged_ns for stream in suspect.attempt.processes)
        inputs = received_ns, suspect.has_failed
        if inputs != self._failure_inputs:
            self._failure_inputs = inputs
            job = self._model(suspect.attempt, now, lost_events={}, failures=[])
            self._failure = restarts.failure(job, diagnose(job), suspect.has_failed)
        elif now - received_ns / 1e9 > _FINAL_SECONDS and self._history.last_step:
            self._history = History(MAX_STEPS)
        return self._failure

    def _model(
        self,
        attempt: Attempt,
        now: float,
        lost_events: Mapping[str, tuple[int, int]],
        failures: list[Failure],
    ) -> JobModel:
        running = [stream.rank for stream in attempt.trainers if not stream.has_ended]
        self._history.catch_up(attempt.trainers)
        self._history.settle(self._complete_below(running, now))
        return JobModel(
            attempt,
            self._history,
            silence_seconds={each.stream: now - each.logged_ns / 1e9 for each in attempt.streams},
            lost_events=lost_events,
            is_live=True,
            failures=failures,
            view_limits=self._unread_beginning(),
            courses=self._courses,
        )

    def _unread_beginning(self) -> list[BlindSpot]:
        history = self._history
        if not len(history.trend) or len(history.seen_from_start) >= len(self._trainers):
            return []
        summary = (
            f"The log was read from step {history.trend.numbers[0]} on, so a finding may have"
            " begun earlier. `ticktrace report` reads the whole attempt."
        )
        return [BlindSpot("truncated", summary)]

    def _complete_below(self, running: list[int], now: float) -> float:
        """The place below which steps are complete. A rank that has stalled is not waited for."""
        history = self._history
        if not running:
            return max(history.last_step.values(), default=-1) + 1
        for rank in running:
            step = history.last_step.get(rank, -1)
            if rank not in self._progress or self._progress[rank].last_step != step:
                self._progress[rank] = _Progress(step, now)
        progress = [self._progress[rank] for rank in running]
        stalled_before = max(seen_at for _, seen_at in progress) - STALLED_SECONDS
        return min(step for step, seen_at in progress if seen_at > stalled_before) + 1
