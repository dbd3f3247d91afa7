"""Ranks that are not heard from. Their news is late; that does not make them stuck."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.findings import Tier
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.stops.rank_state import SILENT_SECONDS, RankState
from ticktrace_analysis.wording import subject_and_verb


@dataclass(kw_only=True, eq=False)
class LateHeartbeats(Candidate):
    """Running ranks whose last heartbeat is long ago."""

    kind = "data_loss"
    tier = Tier.CONTEXT
    summary_without_blame = "events or heartbeats are missing"

    states: dict[int, RankState]  # by rank
    silent_seconds: float = 0.0

    def __post_init__(self) -> None:
        silent = [self.states[rank] for rank in self.ranks]
        self.silent_seconds = min(state.silence_seconds for state in silent)
        self.since_ns = max(state.stream.seen_ns for state in silent)
        step = max(state.step for state in silent)
        self.steps = (step, step) if step >= 0 else None
        self.example = (max(step - 2, 0), step) if step >= 0 else None

    def summary(self, job: JobModel) -> str:
        doing = "they do" if len(self.ranks) > 1 else "it does"
        return (
            f"{subject_and_verb(self.ranks, 'has', 'have')} sent no heartbeat for"
            f" {self.silent_seconds:,.0f} s, so what {doing} is not known"
        )

    def advice(self, job: JobModel) -> str:
        return "Run `ticktrace doctor` on the host. If the host is gone, so is the rank."

    def details(self, job: JobModel) -> list[str]:
        return []  # The summary says it all.

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {"state": "telemetry late", "silent_seconds": round(self.silent_seconds, 1)}


def detect(job: JobModel) -> Iterator[LateHeartbeats]:
    """Yields the ranks that have been silent for too long."""
    states = job.rank_states
    ranks = [
        rank
        for rank, state in states.items()
        if state.silence_seconds > SILENT_SECONDS and not state.termination
    ]
    if ranks:
        yield LateHeartbeats(ranks=ranks, states=states)
