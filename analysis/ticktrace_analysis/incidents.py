"""Findings as the incidents that are kept, and back."""

import hashlib
import json
from dataclasses import replace

from ticktrace_analysis.findings import RenderedFinding, Tier
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_schemas.incident import Incident

_ID_BYTES = 8


def first_stream(attempt: Attempt) -> str:
    """The stream that stands for an attempt, whose name depends on what else is known."""
    return min(attempt.processes, key=lambda each: (each.rank, each.started_ns, each.stream)).stream


def to_incidents(attempt: Attempt, findings: list[RenderedFinding], now_ns: int) -> list[Incident]:
    """Each finding as an incident. Its id follows from the attempt, the culprit and the start."""
    if not findings:
        return []
    stream = first_stream(attempt)
    return [_to_incident(attempt, stream, finding, now_ns) for finding in findings]


def _to_incident(attempt: Attempt, stream: str, finding: RenderedFinding, now_ns: int) -> Incident:
    first_step, last_step = finding.steps or (None, None)
    key = [
        stream,
        finding.kind,
        finding.phase,
        finding.ranks,
        finding.process,
        first_step,
        finding.since_ns,  # Step numbers may repeat.
    ]
    start_ns = attempt.started_ns if finding.since_ns is None else finding.since_ns
    goes_on = finding.holds and attempt.state == "running"
    end_ns = attempt.seen_ns if finding.until_ns is None else finding.until_ns
    return Incident(
        id=hashlib.blake2b(json.dumps(key).encode(), digest_size=_ID_BYTES).hexdigest(),
        job=attempt.job,
        attempt=attempt.name,
        stream=stream,
        kind=finding.kind,
        cause=finding.cause,
        severity=finding.severity,
        summary=finding.summary,
        advice=finding.advice,
        ranks=finding.ranks,
        hosts=finding.hosts,
        process=finding.process,
        phase=finding.phase,
        first_step=first_step,
        last_step=last_step,
        start_ns=start_ns,
        end_ns=None if goes_on else max(end_ns, start_ns),
        details=finding.details,
        evidence=json.dumps(finding.evidence),
        cost_seconds=finding.cost_seconds,
        tier=int(finding.tier),
        share=finding.share,
        updated_ns=now_ns,
    )


def as_recovered(hang: Incident, end_ns: int) -> Incident:
    """A hang that was seen while it lasted, once the job has come out of it."""
    evidence = json.loads(hang.evidence)
    if evidence.get("state") in ("recovered", "ended"):
        return hang
    # Its cost is as of when it was last told, and it has lasted until it was seen to be over.
    seen_seconds = round((hang.end_ns - hang.start_ns) / 1e9, 3) if hang.end_ns else 0.0
    return replace(
        hang,
        severity="warning",
        summary=f"the job came out of a hang, of which the last look said: {hang.summary}",
        evidence=json.dumps(evidence | {"state": "recovered"}),
        cost_seconds=max(hang.cost_seconds, seen_seconds),
        end_ns=hang.end_ns or max(end_ns, hang.start_ns),
    )


def to_finding(incident: Incident) -> RenderedFinding:
    """An incident that diagnosis can no longer see, as a finding that is over."""
    first, last = incident.first_step, incident.last_step
    return RenderedFinding(
        kind=incident.kind,
        severity=incident.severity,
        summary=incident.summary,
        advice=incident.advice,
        cause=incident.cause,
        ranks=incident.ranks,
        hosts=incident.hosts,
        process=incident.process,
        steps=None if first is None or last is None else (first, last),
        since_ns=incident.start_ns,
        until_ns=incident.end_ns,
        phase=incident.phase,
        details=incident.details,
        evidence=json.loads(incident.evidence),
        cost_seconds=incident.cost_seconds,
        holds=False,
        tier=Tier(incident.tier),
        share=incident.share,
    )
