"""What the rules about hangs and deaths share."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.findings import Tier
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.rank_state import RankState


@dataclass(kw_only=True, eq=False)
class Stop(Candidate):
    """Training has stopped, at the step in which `culprit` stands."""

    tier: ClassVar[Tier] = Tier.STOPPED

    culprit: RankState  # the first of the ranks at fault, or else of those that stand still
    severity: str = "critical"

    def __post_init__(self) -> None:
        step = self.culprit.step
        if step >= 0:
            self.steps = step, step
            self.example = max(step - 2, 0), step + 1


@dataclass(kw_only=True, eq=False)
class Standstill(Stop):
    """A stop in which ranks live and make no progress."""

    kind = "hang"
    summary_without_blame = "a trainer has stood still"

    timed: RankState  # the rank on whose clock it has lasted

    def __post_init__(self) -> None:
        super().__post_init__()
        self.since_ns = self.timed.progress_ns
        self.phase = self.culprit.phase

    def evidence(self, job: JobModel) -> dict[str, Any]:
        """For how long it has lasted, and what is known of the culprit's process."""
        span = self.culprit.innermost_span
        sample = self.culprit.stack_sample
        return {
            "idle_seconds": round(self.timed.idle_ns / 1e9, 1),
            "usual_step_seconds": round(job.history.usual_step_ns / 1e9, 3),
            "open_span": span.name if span else None,
            "pid": self.culprit.stream.pid,
        } | {key: sample[key] for key in ("cpu_percent", "stack") if key in sample}
