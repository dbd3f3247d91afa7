"""Earlier attempts of the launch that failed, which a healthy restart would hide."""

from ticktrace_analysis.attempts import Attempt
from ticktrace_analysis.findings import NO_CULPRIT, Failure, Finding, agree
from ticktrace_analysis.job import SILENT_SECONDS, Job
from ticktrace_analysis.standing import standings

MAX_FAILURES = 8  # the latest, that are looked into
_BEFORE_NS = 5 * 10**9  # Heartbeats come every second.


def find(job: Job) -> list[Finding]:
    if not job.failures:
        return []
    failures = job.failures[-MAX_FAILURES:]
    last = failures[-1]
    summary = f"an earlier attempt of this launch, {last.attempt}, failed: {last.cause.summary}"
    if others := failures[-2::-1]:
        told = "; ".join(f"{each.attempt}: {each.cause.summary}" for each in others[:2])
        summary += f". Before it, {len(others)} more failed ({told})"
    culprits = sorted({culprit for failure in failures for culprit in failure.culprits})
    return [
        Finding(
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


def may_have_failed(attempt: Attempt, now_ns: int) -> bool:
    """From its heartbeats alone: one of its trainers has died, or is no longer heard from."""
    return any(
        stream.state in ("dead", "failed")
        or (not stream.ended and now_ns - stream.heard_ns > SILENT_SECONDS * 1e9)
        for stream in attempt.processes
    )


def failure(job: Job, findings: list[Finding]) -> Failure:
    """What ended an attempt that `may_have_failed`, given its own findings."""
    ends = (f for f in findings if f.kind in ("dead", "hang") and f.severity == "critical")
    cause = _lost_host(job) or next(ends, None) or _before_training(job)
    has_culprit = not job.attempt.is_guess and len(cause.ranks) < max(job.attempt.ranks, 2)
    culprits = [(rank, job.hosts.get(rank, "")) for rank in cause.ranks] if has_culprit else []
    return Failure(job.attempt.name, cause, culprits)


def _lost_host(job: Job) -> Finding | None:
    """Ranks that fell silent before the others died are the cause, and the others only waited."""
    ranks = standings(job).values()
    deaths_ns = [each.stream.seen_ns for each in ranks if each.stream.state in ("dead", "failed")]
    silent = [each for each in ranks if not each.stream.ended]
    if deaths_ns:
        silent = [each for each in silent if each.stream.seen_ns < min(deaths_ns) - _BEFORE_NS]
    silent = [each for each in silent if each.silence > _BEFORE_NS / 1e9]
    if not silent:
        return None
    numbers = [each.rank for each in silent]
    if deaths_ns and not job.attempt.is_guess:
        summary = f"{agree(numbers, 'went', 'went')} silent {silent[0].place}"
    else:
        summary, numbers = f"{NO_CULPRIT}: its heartbeats stopped {silent[0].place}", []
    return Finding("dead", "critical", summary, "", numbers, since_ns=silent[0].stream.seen_ns)


def _before_training(job: Job) -> Finding:
    summary = f"{NO_CULPRIT}: a process failed before any step or collective"
    return Finding("dead", "critical", summary, "", since_ns=job.attempt.seen_ns)
