"""Judges what a tracer says about one run."""

from dataclasses import dataclass, field

from benchmarks.diagnosis.faults import LEAK, truth_of
from benchmarks.diagnosis.records import Record

_TOLERANCE = 0.25


@dataclass(frozen=True)
class Finding:
    """What a tracer says is wrong."""

    kind: str
    ranks: list[int]
    summary: str = ""
    cause: str = "unknown"
    hosts: list[str] = field(default_factory=list)
    cost_seconds: float = 0
    seconds_to_limit: float | None = None


@dataclass(frozen=True)
class Verdict:
    """A run, the findings about it, worst first, and how right those are."""

    record: Record
    findings: list[Finding]
    right_causes: set[str]
    one_culprit_will_do: bool = False

    @property
    def has_right_ranks(self):
        if not self._first:
            return False
        named = self._named_by(self._first)
        if self.one_culprit_will_do and named and named <= self._truth.culprits:
            return True
        return named in self._truth.answers

    @property
    def has_right_cause(self):
        if self.record.name == LEAK:
            return bool(self._first)
        return bool(self._first) and self._first.cause in self.right_causes

    @property
    def said_cost_seconds(self):
        """The job has one fault, and no second is charged twice, so the findings' costs add up."""
        return sum(finding.cost_seconds for finding in self.findings)

    @property
    def has_right_amount(self):
        """Whether the cost, or a leak's time to the limit, is within a quarter of the truth."""
        if self.record.name == LEAK:
            said = self._first and self._first.seconds_to_limit
            return bool(said) and _is_close(said, self.record.seconds_to_limit)
        return _is_close(self.said_cost_seconds, self.record.cost_seconds)

    @property
    def accuses_innocent(self):
        named = filter(None, map(self._named_by, self.findings))
        return any(map(self._truth.accuses_innocent, named))

    @property
    def _truth(self):
        return truth_of(self.record.job, self.record.fault)

    @property
    def _first(self):
        """The finding that is judged. A leak costs no time, so its finding need not come first."""
        findings = self.findings
        if self.record.name == LEAK:
            findings = [finding for finding in findings if finding.kind == LEAK]
        return findings[0] if findings else None

    def _named_by(self, finding):
        """Returns a finding's ranks, or else those of the hosts that it singles out."""
        job = self.record.job
        on_hosts = {rank for rank in job.ranks if job.host_name_of(rank) in finding.hosts}
        return set(finding.ranks) or (on_hosts if on_hosts != set(job.ranks) else set())


def _is_close(said, truth):
    return abs(said - truth) <= _TOLERANCE * truth
