"""A finding as callers get it."""

import shlex
from dataclasses import dataclass, field
from typing import Any

from ticktrace._shared import selectors
from ticktrace_analysis.findings import RenderedFinding
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_schemas.incident import Incident
from ticktrace_settings.notation import rfc3339

_MAX_RANKS_EXPORTED = 8
_YEAR_2000_NS = 946_684_800 * 10**9  # Before it, an imported file counts from a zero of its own.


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a job. It has the fields of `ticktrace report --json`.

    Attributes:
        id: The same for one incident, while its job runs and afterwards.
        kind: Such as "straggler" or "hang".
        cause: Why it arose, such as "exception" or "deadlock"; or "unknown".
        severity: "warning" or "critical".
        summary: What is wrong, in one sentence. It is for people, and its words may change.
        ranks: The ranks at fault, never those that only waited. Empty with no single culprit.
        hosts: The hosts at fault.
        steps: The first and the last step, or None.
        phase: Such as "backward", or None.
        holds: Whether it is still so, as of the newest step or heartbeat.
        details: What the summary leaves out, in whole sentences. Their words may change too.
        evidence: The numbers behind the summary and the details.
        cost_seconds: The wall time that the job has lost to it; 0 if none, or if not known.
        advice: What to do next.
        since: When it began, in RFC 3339, or None.
        until: When it ended, or its attempt did; None while it lasts, or if that is not known.
        export: The command that writes the part of the trace that shows it.

    Example:
        >>> critical = [each for each in job.findings() if each.severity == "critical"]
        >>> hosts_to_check = {host for each in critical for host in each.hosts}
    """

    kind: str
    severity: str
    summary: str
    ranks: list[int]
    hosts: list[str]
    steps: list[int] | None
    phase: str | None
    holds: bool
    evidence: dict[str, Any]
    advice: str
    since: str | None
    export: str
    cause: str = "unknown"
    id: str = ""
    until: str | None = None
    details: list[str] = field(default_factory=list)
    cost_seconds: float = 0.0


def example_of(finding: RenderedFinding, attempt: Attempt) -> dict[str, str]:
    """The part of the trace that shows a finding, by the names of `export`'s flags."""
    example = {"job": attempt.job, "attempt": finding.attempt or attempt.name}
    ranks = finding.ranks[:_MAX_RANKS_EXPORTED] + finding.witnesses
    if ranks:
        example["ranks"] = selectors.format_ranges([(rank, rank) for rank in ranks])
    if finding.example:
        example["steps"] = selectors.format_ranges([finding.example])
    for flag, time_ns in zip(("since", "until"), finding.example_ns, strict=True):
        if time_ns is not None and time_ns >= _YEAR_2000_NS:
            example[flag] = rfc3339(time_ns, "microseconds")
    return example


def to_public(
    finding: RenderedFinding, incident: Incident, example: dict[str, str], flags: list[str]
) -> Finding:
    """`flags` are those with which another command finds the same store."""
    selection = [f"--{flag}={value}" for flag, value in example.items()]
    command = ["ticktrace", "export", *flags, *selection, "-o", f"{finding.kind}.pftrace"]
    return Finding(
        id=incident.id,
        kind=finding.kind,
        cause=finding.cause,
        severity=finding.severity,
        summary=finding.summary,
        ranks=finding.ranks,
        hosts=finding.hosts,
        steps=list(finding.steps) if finding.steps else None,
        phase=finding.phase,
        holds=finding.holds,
        details=finding.details,
        evidence=finding.evidence,
        cost_seconds=finding.cost_seconds,
        advice=finding.advice,
        since=_time_text(finding.since_ns),
        until=_time_text(incident.end_ns),
        export=shlex.join(command),
    )


def _time_text(time_ns: int | None) -> str | None:
    return rfc3339(time_ns) if time_ns and time_ns >= _YEAR_2000_NS else None
