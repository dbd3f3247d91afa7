"""The first probed value on which replicas disagree."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.model.evidence.probes import Probe, Probes
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.rules._values import WrongValue
from ticktrace_analysis.wording import NO_CULPRIT, name_ranks, named_values


@dataclass(kw_only=True, eq=False)
class Divergence(WrongValue):
    """A replicated probe that differs between ranks."""

    kind = "divergence"

    usual: Probe  # one that has the most common value
    has_majority: bool  # Most replicas agree, so the others are at fault.

    def summary(self, job: JobModel) -> str:
        value = f"`{self.probe.name}` on {name_ranks(self.ranks)}"
        if self.has_majority:
            return f"{value} differs from its replicas {self.when(job)}"
        return f"{NO_CULPRIT}: the replicas of {value} differ {self.when(job)}"

    def advice(self, job: JobModel) -> str:
        return (
            "Look for an update that is not reduced across ranks, or for different seeds. If one"
            " rank alone goes wrong with the same code, test its device for silent corruption."
        )

    def details(self, job: JobModel) -> list[str]:
        usual = f"On rank {self.usual.rank} it has {named_values(self.usual.statistics)}."
        return [*super().details(job), usual] if self.usual.statistics else super().details(job)

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return super().evidence(job) | {"replicas": self.usual.statistics}


def detect(job: JobModel) -> Iterator[Divergence]:
    """Yields the first replicated probe that differs."""
    probes = job.evidence(Probes)
    if not probes.diverged:
        return
    usual, *minorities = probes.diverged
    # Replicas differ anyway once one of them has had a value that is not finite.
    step = usual[0].step
    if any(run.first_step <= step <= run.last_step + 1 for run in probes.non_finite.runs()):
        return
    odd = [probe for minority in minorities for probe in minority]
    has_majority = len(usual) > len(odd)
    named = odd if has_majority else usual + odd
    yield Divergence(
        probe=odd[0],
        ranks=sorted({probe.rank for probe in named}),
        witnesses=[usual[0].rank],
        last_wrong_step=probes.last_diverged_step,
        newest_step=probes.last_step,
        usual=usual[0],
        has_majority=has_majority,
    )
