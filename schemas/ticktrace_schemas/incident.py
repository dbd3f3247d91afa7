"""An incident: a finding as it is kept, with an id, a start and an end."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

SEVERITIES = ("critical", "warning")
_STOPS = ("hang", "dead")
_UNKNOWN = "unknown"
_NO_END_NS = 1 << 63


@dataclass(frozen=True, slots=True)
class Incident:
    """`avro/incident.v1.avsc` describes each field."""

    id: str
    job: str
    attempt: str
    stream: str
    kind: str
    cause: str
    severity: str
    summary: str
    advice: str
    ranks: list[int]
    hosts: list[str]
    process: str
    phase: str | None
    first_step: int | None
    last_step: int | None
    start_ns: int
    end_ns: int | None
    details: list[str]
    evidence: str
    cost_seconds: float
    tier: int
    share: float
    updated_ns: int

    @property
    def sort_key(self) -> tuple[bool, int, float]:
        """Puts the worst first, as a report does."""
        return self.severity != SEVERITIES[0], self.tier, -self.share

    def is_same_fault(self, other: "Incident") -> bool:
        """Whether two looks at one attempt have found the same fault.

        They may differ about its first step, and it may have spread or ended the job meanwhile.
        """
        if self.id == other.id:
            return True
        first_end_ns = min(self.end_ns or _NO_END_NS, other.end_ns or _NO_END_NS)
        if max(self.start_ns, other.start_ns) > first_end_ns:
            return False
        if self.kind in _STOPS and other.kind in _STOPS:
            return True
        shares_rank = not (self.ranks and other.ranks and set(self.ranks).isdisjoint(other.ranks))
        is_alike = (self.kind, self.phase, self.process) == (other.kind, other.phase, other.process)
        return is_alike and shares_rank

    def after(self, earlier: "Incident") -> "Incident":
        """This look at a fault, with the id of an earlier one, and its start if that is sooner."""
        first = min(self, earlier, key=lambda incident: incident.start_ns)
        return replace(self.known_as(earlier), start_ns=first.start_ns, first_step=first.first_step)

    def known_as(self, earlier: "Incident") -> "Incident":
        """This look with the id of an earlier one, and a cause that only that one could see."""
        has_lost_cause = self.cause == _UNKNOWN != earlier.cause
        if not (has_lost_cause and (self.kind, self.ranks) == (earlier.kind, earlier.ranks)):
            return replace(self, id=earlier.id)
        evidence = json.loads(earlier.evidence) | json.loads(self.evidence)
        # The sentences about a cause come last, after those that this look has too.
        details = self.details + earlier.details[len(self.details) :]
        return replace(
            self, id=earlier.id, cause=earlier.cause, details=details, evidence=json.dumps(evidence)
        )


def with_known_ids(found: list[Incident], known: Iterable[Incident]) -> list[Incident]:
    """Gives each of an attempt's incidents the id that it is known by, if any. No two get one."""
    unused = {incident.id: incident for incident in known}
    exact = {incident.id: unused.pop(incident.id, None) for incident in found}
    named = []
    for incident in found:
        match = exact[incident.id] or next(filter(incident.is_same_fault, unused.values()), None)
        if match:
            unused.pop(match.id, None)
        named.append(incident.known_as(match) if match else incident)
    return named
