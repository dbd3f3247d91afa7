"""What the live rules know of one attempt."""

from collections.abc import Mapping

import pyarrow as pa

from ticktrace_analysis import restarts
from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.findings import BlindSpot, Failure, RenderedFinding
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.history import History
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.restarts import Suspect

MAX_STEPS = 300
STALLED_SECONDS = 15
_FINAL_SECONDS = 120  # Nothing more is expected of a failed attempt that is silent for so long.


class LiveAttempt:
    """Times are seconds on the clock of whoever reads the log."""

    def __init__(self) -> None:
        self.processes: set[str] = set()  # the streams that it follows
        self._trainers: set[str] = set()
        self._history = History(MAX_STEPS, keeps_backlog=True)
        self._stepped: dict[int, tuple[int, float]] = {}  # by rank: its last step, and when
        self._onsets: dict[object, RenderedFinding] = {}
        self._failure: Failure | None = None
        self._judged_on: tuple[int, bool] | None = None  # what `_failure` was made from

    def follow(self, attempt: Attempt, known_since_ns: Mapping[str, int]) -> None:
        """Takes the attempt's streams as they are now, and from when each one's events are known.

        That time is 0 for a stream that is known from its first event.
        """
        self.processes = {stream.stream for stream in attempt.processes}
        for stream in attempt.trainers:
            if stream.stream not in self._trainers:
                self._trainers.add(stream.stream)
                since_ns = known_since_ns.get(stream.stream, stream.seen_ns)
                if not since_ns:
                    self._history.seen_from_start.add(stream.rank)
                elif not stream.ended:
                    self._history.first_heard_ns[stream.rank] = since_ns

    def add(self, rows: pa.Table) -> None:
        self._history.add(rows, self._trainers)

    def diagnose(
        self,
        attempt: Attempt,
        now: float,
        lost: Mapping[str, tuple[int, int]],
        failures: list[Failure],
    ) -> tuple[JobModel, list[RenderedFinding]]:
        """The job as the rules saw it, and the findings that hold."""
        job = self._job(attempt, now, lost, failures)
        found = [finding for finding in diagnose(job) if finding.holds]
        self._onsets = {(f.kind, f.phase, *f.ranks): self._with_onset(f) for f in found}
        return job, found

    def failure(self, suspect: Suspect, now: float) -> Failure | None:
        """What ended it, if it failed. Once that is final, its steps are let go."""
        heard_ns = max(stream.logged_ns for stream in suspect.attempt.processes)
        if self._judged_on != (heard_ns, suspect.has_failed):
            self._judged_on = heard_ns, suspect.has_failed
            job = self._job(suspect.attempt, now, {}, [])
            self._failure = restarts.failure(job, diagnose(job), suspect.has_failed)
        elif now - heard_ns / 1e9 > _FINAL_SECONDS and self._history.last_step:
            self._history = History(MAX_STEPS, keeps_backlog=True)
        return self._failure

    def _job(
        self,
        attempt: Attempt,
        now: float,
        lost: Mapping[str, tuple[int, int]],
        failures: list[Failure],
    ) -> JobModel:
        history = self._history
        history.catch_up(attempt.trainers)
        history.settle(self._complete_below([s.rank for s in attempt.trainers if not s.ended], now))
        silence = {stream.stream: now - stream.logged_ns / 1e9 for stream in attempt.streams}
        limits = []
        if len(history.trend) and len(history.seen_from_start) < len(self._trainers):
            summary = (
                f"The log was read from step {history.trend.numbers[0]} on, so a finding may have"
                " begun earlier. `ticktrace report` reads the whole attempt."
            )
            limits.append(BlindSpot("truncated", summary))
        return JobModel(
            attempt, history, silence, lost, is_live=True, failures=failures, view_limits=limits
        )

    def _complete_below(self, running: list[int], now: float) -> float:
        """A rank that has stopped while the others go on is not waited for."""
        history = self._history
        if not running:
            return max(history.last_step.values(), default=-1) + 1
        for rank in running:
            if (step := history.last_step.get(rank, -1)) != self._stepped.get(rank, (None,))[0]:
                self._stepped[rank] = step, now
        stepped = [self._stepped[rank] for rank in running]
        latest = max(at for _, at in stepped)
        return history.finished_below(step for step, at in stepped if latest - at < STALLED_SECONDS)

    def _with_onset(self, finding: RenderedFinding) -> RenderedFinding:
        """A cause may be older than the steps that are kept."""
        old = self._onsets.get((finding.kind, finding.phase, *finding.ranks))
        if not (old and old.steps and finding.steps and "pattern" in finding.evidence):
            return finding
        if (old.since_ns or 0) < (finding.since_ns or 0):
            since = (f"since step {steps[0]}" for steps in (finding.steps, old.steps))
            finding.summary = finding.summary.replace(next(since), next(since), 1)
            finding.steps = old.steps[0], finding.steps[1]
            finding.since_ns = old.since_ns
            if "pass" in finding.evidence:
                finding.evidence["pass"] = old.evidence.get("pass", 1)
        return finding
