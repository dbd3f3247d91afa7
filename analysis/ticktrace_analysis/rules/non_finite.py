"""The first probed value that is NaN or infinite."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.model.evidence.probes import Probes
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.rules._values import WrongValue
from ticktrace_analysis.wording import name_ranks


@dataclass(kw_only=True, eq=False)
class NonFinite(WrongValue):
    """The first probe of a run of steps whose values are not finite."""

    kind = "non_finite"
    summary_without_blame = "a value is not finite"

    first_step_ever: int

    def summary(self, job: JobModel) -> str:
        return (
            f"`{self.probe.name}` is the first value that is not finite,"
            f" on {name_ranks(self.ranks)} {self.when(job)}"
        )

    def advice(self, job: JobModel) -> str:
        return (
            "Probe that value's inputs in this step. On one rank, suspect its batch or its device;"
            " on all, the learning rate or the loss scale."
        )

    def evidence(self, job: JobModel) -> dict[str, Any]:
        first_number = job.history.order.number(self.first_step_ever)
        return super().evidence(job) | {"first_step_ever": first_number}


def detect(job: JobModel) -> Iterator[NonFinite]:
    """Yields the run that has not ended, or else the first: loss scalers overflow now and then."""
    probes = job.evidence(Probes)
    runs = probes.non_finite_runs()
    if not runs:
        return
    run = runs[-1] if runs[-1].last_step == probes.last_step else runs[0]
    yield NonFinite(
        probe=run.first_probes[0],
        ranks=sorted({probe.rank for probe in run.first_probes}),
        last_wrong_step=run.last_step,
        newest_step=probes.last_step,
        first_step_ever=runs[0].first_step,
    )
