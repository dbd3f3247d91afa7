"""The ranks have stopped exchanging gradients, and train on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.findings import Tier
from ticktrace_analysis.model.episodes import MIN_STEPS
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import NO_CULPRIT, counted

_MIN_STEPS_WITH_EXCHANGE = 3  # Fewer may be a part of start-up.
_GAPS_OF_SILENCE = 3  # A job may exchange only every so many steps.


@dataclass(kw_only=True, eq=False)
class ExchangeStopped(Candidate):
    """Steps have backward passes, and no longer the reductions that used to follow those."""

    kind = "communication"
    tier = Tier.WRONG_VALUES

    first_number: int
    steps_with: int
    steps_without: int

    def summary(self, job: JobModel) -> str:
        return (
            f"{NO_CULPRIT}: the ranks stopped exchanging gradients at step {self.first_number} and"
            " train on, so their replicas drift apart"
        )

    def advice(self, job: JobModel) -> str:
        return (
            "Unless that is meant, as in local SGD, stop the job and go back to a checkpoint from"
            " before. Look for a call of `model.module` in place of the wrapper, or a `no_sync`"
            " that never ends."
        )

    def details(self, job: JobModel) -> list[str]:
        return [
            f"Gradients were reduced in {counted(self.steps_with, 'step')}, and in none of the"
            f" {self.steps_without:,} since."
        ]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {"steps_with_exchange": self.steps_with, "steps_without": self.steps_without}


def detect(job: JobModel) -> Iterator[ExchangeStopped]:
    """Yields the stop, once it has lasted far longer than any gap before it."""
    exchange = job.history.gradient_exchange
    first = exchange.first_step_since
    if first is None or exchange.steps_with_exchange < _MIN_STEPS_WITH_EXCHANGE:
        return
    if exchange.steps_since < max(MIN_STEPS, _GAPS_OF_SILENCE * exchange.longest_gap):
        return
    if len(job.times.ranks) < 2:
        return
    place = int(first.steps[0])
    yield ExchangeStopped(
        severity="critical",
        cause=Cause.NO_GRADIENT_EXCHANGE,
        steps=(place, int(job.times.steps[-1])),
        since_ns=int(first.starts_ns[0]),
        witnesses=job.times.ranks[:2].tolist(),
        example=(max(place - 2, 0), place + 1),
        first_number=int(first.numbers[0]),
        steps_with=exchange.steps_with_exchange,
        steps_without=exchange.steps_since,
    )
