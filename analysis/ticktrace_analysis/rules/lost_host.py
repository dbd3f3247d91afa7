"""Ranks whose heartbeats had stopped before the others died. Those only waited for them."""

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
        return "Its host has failed, was taken away or is cut off. Check the host."

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return super().evidence(job) | {"state": "silent"}


def detect(job: JobModel) -> Iterator[LostHost]:
    """Yields the ranks that were last heard from clearly before the first death."""
    if not job.stoppage.failed:
        return
    before_ns = min(state.stream.seen_ns for state in job.stoppage.failed) - _CLEARLY_EARLIER_NS
    silent = [
        state
        for state in job.rank_states.values()
        if state.is_silent(min_silence_seconds=0) and state.stream.seen_ns < before_ns
    ]
    if silent:
        ranks = [state.rank for state in silent]
        yield LostHost(
            culprit=silent[0], ranks=ranks, wait=job.stoppage.waits.for_ranks(set(ranks))
        )
