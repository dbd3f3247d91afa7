"""What the rules about probed values share."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.findings import Tier
from ticktrace_analysis.model.episodes import MIN_STEPS
from ticktrace_analysis.model.evidence.probes import Probe
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import named_values


@dataclass(kw_only=True, eq=False)
class WrongValue(Candidate):
    """A probe that is wrong. Once values have been right again for a while, it only warns."""

    tier: ClassVar[Tier] = Tier.WRONG_VALUES

    probe: Probe  # the first that is wrong
    last_wrong_step: int
    newest_step: int  # that has any probe

    def __post_init__(self) -> None:
        self.holds = self.newest_step - self.last_wrong_step < MIN_STEPS
        self.severity = "critical" if self.holds else "warning"
        self.since_ns = self.probe.start_ns
        if self.probe.step >= 0:
            self.steps = self.probe.step, self.last_wrong_step
            self.example = max(self.probe.step - 1, 0), self.probe.step

    def when(self, job: JobModel) -> str:
        """The probe's step as words for a summary."""
        if self.probe.step < 0:
            return "outside the steps"
        return f"in step {job.history.order.number(self.probe.step)}"

    def details(self, job: JobModel) -> list[str]:
        """The probe's statistics, if it has any."""
        statistics = self.probe.statistics
        return (
            [f"On rank {self.probe.rank} it has {named_values(statistics)}."] if statistics else []
        )

    def evidence(self, job: JobModel) -> dict[str, Any]:
        """The probe's name and statistics, and its stack if it has one."""
        evidence = {"name": self.probe.name, **self.probe.statistics}
        if "stack" in self.probe.arguments:
            evidence["stack"] = self.probe.arguments["stack"]
        return evidence
