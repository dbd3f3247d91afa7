"""The first probed value or loss that is NaN or infinite."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.model.evidence.losses import Losses
from ticktrace_analysis.model.evidence.probes import NonFiniteRun, Probes
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.rules._values import WrongValue
from ticktrace_analysis.wording import name_ranks


@dataclass(kw_only=True, eq=False)
class NonFinite(WrongValue):
    """The first probe of a run of steps whose values are not finite."""

    kind = "non_finite"
    summary_without_blame = "a value is not finite"

    first_step_ever: int

    def value_name(self) -> str:
        """What a summary calls the value."""
        return f"`{self.probe.name}`"

    def summary(self, job: JobModel) -> str:
        return (
            f"{self.value_name()} is the first value that is not finite,"
            f" on {name_ranks(self.ranks)} {self.when(job)}"
        )

    def advice(self, job: JobModel) -> str:
        return (
            "Probe that value's inputs in this step. On one rank, suspect its batch or its device;"
            " on all, the learning rate or the loss scale."
        )

    def details(self, job: JobModel) -> list[str]:
        details = super().details(job)
        if 0 <= self.first_step_ever < self.probe.step:
            first_number = job.history.order.number(self.first_step_ever)
            details.append(f"That had happened before, first in step {first_number}.")
        return details

    def evidence(self, job: JobModel) -> dict[str, Any]:
        first_number = job.history.order.number(self.first_step_ever)
        return super().evidence(job) | {"first_step_ever": first_number}


class NonFiniteLoss(NonFinite):
    """The same for the loss that was given to `backward`, which needs no probe."""

    def value_name(self) -> str:
        return "the loss"


def detect(job: JobModel) -> Iterator[NonFinite]:
    """Yields one value: a probe or the loss, whichever is earlier among those that still hold."""
    probes = job.evidence(Probes)
    losses = job.evidence(Losses)
    candidates = [
        *_first_of(NonFinite, probes.non_finite.runs(), probes.last_step),
        *_first_of(NonFiniteLoss, losses.non_finite.runs(), losses.last_step),
    ]
    if candidates:
        yield min(candidates, key=lambda candidate: (not candidate.holds, candidate.probe.step))


def _first_of(
    candidate_type: type[NonFinite], runs: list[NonFiniteRun], newest_step: int
) -> Iterator[NonFinite]:
    """Yields the run that has not ended, or else the first: loss scalers overflow now and then."""
    if not runs:
        return
    run = runs[-1] if runs[-1].last_step == newest_step else runs[0]
    yield candidate_type(
        probe=run.first_probes[0],
        ranks=sorted({probe.rank for probe in run.first_probes}),
        last_wrong_step=run.last_step,
        newest_step=newest_step,
        first_step_ever=runs[0].first_step,
    )
