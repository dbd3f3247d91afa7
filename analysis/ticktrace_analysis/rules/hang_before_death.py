"""Ranks that were stuck until a timeout or a cancellation ended the job."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.rules._stopped import Standstill
from ticktrace_analysis.wording import seconds, subject_and_verb, where


@dataclass(kw_only=True, eq=False)
class HangBeforeDeath(Standstill):
    """Ranks that had stood still for as long as a hang takes when they died."""

    holds: bool = False

    def summary(self, job: JobModel) -> str:
        summary = (
            f"{subject_and_verb(self.ranks, 'was', 'were')} stuck {where(self.culprit)}"
            f" for {seconds(self.culprit.idle_ns)}, until the job ended"
        )
        stack = self.culprit.stack
        return f"{summary}; it was at {stack[0]}" if stack else summary

    def advice(self, job: JobModel) -> str:
        if self.culprit.stack:
            return "See its stack."
        return (
            "Its open span says where. For the Python stack, install py-spy where the shipper runs."
        )

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return super().evidence(job) | {"state": self.culprit.stream.state}


def detect(job: JobModel) -> Iterator[HangBeforeDeath]:
    """Yields the dead ranks that had long stood still outside any collective, unless all had."""
    gone = job.dead_ranks
    if not gone:
        return
    idle = [state for state in gone if state.idle_ns > job.hang_limit_ns and not state.is_excused]
    stopped = [state for state in idle if state.is_stopped]
    by_themselves = [state for state in idle if not (state.collectives or state.waits_for_worker)]
    culprits = stopped or by_themselves
    is_whole_job = len(culprits) > 1 and len(culprits) == len(job.rank_states)
    if not culprits or is_whole_job:
        return
    ranks = [state.rank for state in culprits]
    others = sorted({state.rank for state in gone} - set(ranks))
    yield HangBeforeDeath(culprit=culprits[0], timed=culprits[0], ranks=ranks, witnesses=others[:1])
