"""What the rules about a job that has slowed share."""

from dataclasses import dataclass
from typing import Any, Self

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.pace import PaceChange
from ticktrace_analysis.wording import PART_NAMES, duration, ms


@dataclass(kw_only=True, eq=False)
class SlowerSteps(LostTime):
    """Steps that take longer than those before them, on all ranks."""

    includes_other_faults = True

    change: PaceChange

    @classmethod
    def of(cls, job: JobModel, change: PaceChange, **fields: Any) -> Self:
        """The candidate for this change of pace. Its example has steps from before and after."""
        first = int(change.times.steps[change.episode.steps[0]])
        return cls(
            change=change,
            episode=change.episode,
            times=change.times,
            phase=change.part,
            witnesses=job.times.ranks[:2].tolist(),
            example=(max(first - 5, 0), first + 4),
            **fields,
        )

    def effect(self) -> str:
        """How the step has changed, as words for a summary."""
        change = self.change
        return (
            f"a step takes {ms(change.step_after_ns):,.1f} ms {self.when()}, against"
            f" {ms(change.step_before_ns):,.1f} ms before; the {PART_NAMES[change.part]} has grown"
            " the most"
        )

    def details(self, job: JobModel) -> list[str]:
        """By how much that part has grown."""
        change = self.change
        return [
            f"The {PART_NAMES[change.part]} went from {duration(change.part_before_ns)} to"
            f" {duration(change.part_after_ns)}."
        ]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        """The step before the change, and the part that has grown the most."""
        return {
            "step_before_ms": ms(self.change.step_before_ns),
            "phase_ms": ms(self.change.part_after_ns),
            "phase_before_ms": ms(self.change.part_before_ns),
        }
