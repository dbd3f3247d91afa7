"""Finds the earlier attempts of a launch that have failed, and what ended each."""

from itertools import pairwise
from typing import NamedTuple

from ticktrace_analysis.findings import Failure, RenderedFinding
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.stops.rank_state import SILENT_SECONDS
from ticktrace_analysis.wording import NO_CULPRIT, where

MAX_FAILURES = 8  # Only the latest are looked into.
_CLOCK_SKEW_NS = 10**9


class Suspect(NamedTuple):
    """An earlier attempt that may have failed, and so has to be diagnosed."""

    attempt: Attempt
    has_failed: bool  # The heartbeats say so already.


def suspects(launch: list[Attempt], now_ns: int) -> list[Suspect]:
    """The attempts to look into, of those that were over when the launch's newest began.

    These are the last `MAX_FAILURES`, and any earlier one that is among the last so many to fail.
    """
    newest_started_ns = launch[-1].started_ns
    over = []
    for attempt, following in pairwise(launch):
        first_gone_ns = min(stream.seen_ns for stream in attempt.processes) - attempt.ahead_ns
        is_counted = following.restart_count > attempt.restart_count
        if is_counted or first_gone_ns <= newest_started_ns + _CLOCK_SKEW_NS:
            over.append(Suspect(attempt, has_failed=is_counted or _has_died(attempt, now_ns)))
    failed = [suspect.attempt.name for suspect in over if suspect.has_failed]
    last_failed = set(failed[-MAX_FAILURES:])
    older = [suspect for suspect in over[:-MAX_FAILURES] if suspect.attempt.name in last_failed]
    return older + over[-MAX_FAILURES:]


def _has_died(attempt: Attempt, now_ns: int) -> bool:
    return any(
        stream.has_died
        or (not stream.has_ended and now_ns - stream.received_ns > SILENT_SECONDS * 1e9)
        for stream in attempt.processes
    )


def failure(job: JobModel, findings: list[RenderedFinding], has_failed: bool) -> Failure | None:
    """What ended a suspect, given its own findings. None if it ended well."""
    stops = [finding for finding in findings if finding.kind in ("dead", "hang")]
    critical = next((stop for stop in stops if stop.severity == "critical"), None)
    # A hang that a signal's handler has ended leaves no dead process.
    cause = next((stop for stop in stops if stop.has_ended_job), None)
    if has_failed:
        preemption = next((stop for stop in stops if stop.kind == "dead"), None)
        cause = _fell_silent(job) or critical or cause or preemption or _unexplained(job)
    if not cause:
        return None
    names_some_ranks = len(cause.ranks) < max(job.attempt.ranks, 2)
    culprits = job.with_hosts(cause.ranks) if names_some_ranks and not job.is_ambiguous else []
    return Failure(job.attempt.name, cause, culprits)


def _fell_silent(job: JobModel) -> RenderedFinding | None:
    """With no death to compare it with, nothing says which host was lost first."""
    states = job.rank_states.values()
    silent = next((state for state in states if state.is_silent(min_silence_seconds=0)), None)
    if not silent or job.stoppage.failed:
        return None
    summary = f"{NO_CULPRIT}: its heartbeats stopped {where(silent)}"
    return RenderedFinding("dead", "critical", summary, since_ns=silent.stream.seen_ns)


def _unexplained(job: JobModel) -> RenderedFinding:
    what = "a process exited with an error" if job.trainers else "it ended before any step"
    summary = f"{NO_CULPRIT}: {what}"
    return RenderedFinding("dead", "critical", summary, since_ns=job.attempt.seen_ns)
