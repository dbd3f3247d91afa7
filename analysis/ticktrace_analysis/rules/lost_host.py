"""Ranks whose heartbeats have stopped, and that the others wait for, or have died waiting for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.rules._stopped import Demise
from ticktrace_analysis.wording import name_ranks, where

_CLEARLY_EARLIER_NS = 5 * 10**9  # Heartbeats come every second.


@dataclass(kw_only=True, eq=False)
class LostHost(Demise):
    """Ranks that have gone silent, and never reported an end."""

    cause: Cause = Cause.HOST_LOST

    def summary(self, job: JobModel) -> str:
        return f"{name_ranks(self.ranks)} went silent {where(self.culprit)}{self.who_waits(job)}"

    def advice(self, job: JobModel) -> str:
        return "Its host has failed, was taken away or is cut off, or its shipper has stopped too."

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return super().evidence(job) | {"state": "silent"}


def detect(job: JobModel) -> Iterator[LostHost]:
    """Yields the silent ranks that others hang on, or that fell silent before the first death."""
    stoppage = job.stoppage
    if stoppage.failed:
        before_ns = min(state.stream.seen_ns for state in stoppage.failed) - _CLEARLY_EARLIER_NS
        lost = {rank for rank in stoppage.silent if job.rank_states[rank].end_ns < before_ns}
    elif stoppage.held_up:
        lost = stoppage.silent & stoppage.waits.awaited_by(stoppage.held_up)
    else:
        return
    if lost:
        first = job.rank_states[min(lost)]
        yield LostHost(culprit=first, ranks=sorted(lost), wait=stoppage.waits.for_ranks(lost))
