"""An incident: a finding as it is kept, with an id, a start and an end."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

import msgspec

from ticktrace_schemas.errors import BadRecord

SEVERITIES = ("critical", "warning")
_STOPS = ("hang", "dead")
_UNKNOWN = "unknown"
_NO_END_NS = 1 << 63


@dataclass(frozen=True, slots=True)
class CapturedCode:
    """An operator, a kernel or a Python frame, with its self time in a mean captured step."""

    kind: str
    name: str
    self_ms: float
    peer_self_ms: float | None


@dataclass(frozen=True, slots=True)
class CaptureResult:
    """What an automatic capture has shown. An incident has it as JSON."""

    steps: tuple[int, int]  # the first and the last
    rank: int
    peer: int | None  # None: nothing was compared, and `code` is what takes the most time
    code: list[CapturedCode]  # what takes `rank` longer than `peer`, the most first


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
    capture: str = ""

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

    def with_capture_of(self, earlier: "Incident") -> "Incident":
        """This look with the capture of an earlier one, unless it has one of its own."""
        return replace(self, capture=self.capture or earlier.capture)

    def known_as(self, earlier: "Incident") -> "Incident":
        """This look with the id of an earlier one, its capture, and a cause that only it saw."""
        look = replace(self.with_capture_of(earlier), id=earlier.id)
        has_lost_cause = self.cause == _UNKNOWN != earlier.cause
        if not (has_lost_cause and (self.kind, self.ranks) == (earlier.kind, earlier.ranks)):
            return look
        evidence = json.loads(earlier.evidence) | json.loads(self.evidence)
        # The sentences about a cause come last, after those that this look has too.
        details = self.details + earlier.details[len(self.details) :]
        return replace(look, cause=earlier.cause, details=details, evidence=json.dumps(evidence))


def check_capture(text: str) -> None:
    """Raises BadRecord unless this is what an incident may have as its `capture`."""
    try:
        if text:
            msgspec.json.decode(text, type=CaptureResult)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadRecord(f"an incident's capture is wrong: {error}") from None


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
