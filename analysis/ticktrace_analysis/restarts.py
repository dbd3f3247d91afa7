"""Earlier attempts of the launch that failed, which a healthy restart would hide."""

from itertools import pairwise
from typing import NamedTuple

from ticktrace_analysis.findings import NO_CULPRIT, Failure, RenderedFinding, name_ranks
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.job import SILENT_SECONDS, JobModel
from ticktrace_analysis.model.rank_state import standings

MAX_FAILURES = 8  # the latest, that are looked into
_BEFORE_NS = 5 * 10**9  # Heartbeats come every second.
_SKEW_NS = 10**9


def find(job: JobModel) -> list[RenderedFinding]:
    if not job.failures:
        return []
    failures = job.failures[-MAX_FAILURES:]
    last = failures[-1]
    summary = f"an earlier attempt of this launch, {last.attempt}, failed: {last.cause.summary}"
    if others := failures[-2::-1]:
        told = "; ".join(f"{each.attempt}: {each.cause.summary}" for each in others[:2])
        count = f"{len(others)} or more" if len(failures) == MAX_FAILURES else len(others)
        summary += f". Before it, {count} had failed ({told})"
    culprits = sorted({culprit for failure in failures for culprit in failure.culprits})
    return [
        RenderedFinding(
            "restart",
            "warning",
            summary,
            "Give that attempt to `ticktrace report --attempt` for its findings. The work since"
            " its last checkpoint was lost.",
            sorted({rank for rank, _ in culprits}),
            hosts=sorted({host for _, host in culprits if host}),
            steps=last.cause.steps,
            since_ns=last.cause.since_ns,
            phase=last.cause.phase,
            evidence={"failed_attempts": [failure.attempt for failure in failures]},
            witnesses=last.cause.witnesses,
            example=last.cause.example,
            example_ns=last.cause.example_ns,
            attempt=last.attempt,
            culprits=culprits,
        )
    ]


class Suspect(NamedTuple):
    """An earlier attempt that is worth a look."""

    attempt: Attempt
    has_failed: bool  # The heartbeats say so already.


def suspects(launch: list[Attempt], now_ns: int) -> list[Suspect]:
    """Of the attempts that were over when the newest began: the last, and the last that failed."""
    found = []
    for attempt, following in pairwise(launch):
        first_gone_ns = min(stream.seen_ns for stream in attempt.processes) - attempt.ahead_ns
        is_counted = following.failures > attempt.failures
        if is_counted or first_gone_ns <= launch[-1].started_ns + _SKEW_NS:
            found.append(Suspect(attempt, is_counted or _has_died(attempt, now_ns)))
    failed = {each.attempt.name for each in [s for s in found if s.has_failed][-MAX_FAILURES:]}
    older = [each for each in found[:-MAX_FAILURES] if each.attempt.name in failed]
    return older + found[-MAX_FAILURES:]


def _has_died(attempt: Attempt, now_ns: int) -> bool:
    return any(
        stream.has_died or (not stream.ended and now_ns - stream.heard_ns > SILENT_SECONDS * 1e9)
        for stream in attempt.processes
    )


def failure(job: JobModel, findings: list[RenderedFinding], has_failed: bool) -> Failure | None:
    """What ended a suspect, given its own findings. None if it ended well."""
    ends = (f for f in findings if f.kind in ("dead", "hang") and f.severity == "critical")
    # A hang that a signal's handler has ended leaves no dead process.
    cause = next((f for f in findings if f.evidence.get("state") == "ended"), None)
    if has_failed:
        cause = _lost_host(job) or next(ends, None) or cause or _unexplained(job)
    if not cause:
        return None
    has_culprit = not job.is_ambiguous and len(cause.ranks) < max(job.attempt.ranks, 2)
    return Failure(job.attempt.name, cause, job.with_hosts(cause.ranks) if has_culprit else [])


def _lost_host(job: JobModel) -> RenderedFinding | None:
    """Ranks that fell silent before the others died are the cause, and the others only waited."""
    ranks = standings(job).values()
    deaths_ns = [each.stream.seen_ns for each in ranks if each.stream.has_died]
    silent = [each for each in ranks if not each.stream.ended]
    if deaths_ns:
        silent = [each for each in silent if each.stream.seen_ns < min(deaths_ns) - _BEFORE_NS]
    silent = [each for each in silent if each.silence > _BEFORE_NS / 1e9]
    if not silent:
        return None
    numbers = [each.rank for each in silent]
    if deaths_ns and not job.is_ambiguous:
        summary = f"{name_ranks(numbers)} went silent {silent[0].place}"
    else:
        summary, numbers = f"{NO_CULPRIT}: its heartbeats stopped {silent[0].place}", []
    return RenderedFinding(
        "dead", "critical", summary, "", numbers, since_ns=silent[0].stream.seen_ns
    )


def _unexplained(job: JobModel) -> RenderedFinding:
    what = "a process exited with an error" if job.trainers else "it ended before any step"
    return RenderedFinding(
        "dead", "critical", f"{NO_CULPRIT}: {what}", "", since_ns=job.attempt.seen_ns
    )
