"""A different rank is late in each step, so time is lost though no rank is a straggler."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.lateness import LatenessStats
from ticktrace_analysis.wording import (
    NO_CULPRIT,
    PART_NAMES,
    counted,
    describe_lateness,
    listed,
    name_ranks,
)
from ticktrace_schemas.rows import Array

_MIN_TURNS = 3  # of a rank that is named
_MIN_SHARE_OF_TURNS = 0.8  # that the named ranks have together


@dataclass(kw_only=True, eq=False)
class TakingTurns(LostTime):
    """Ranks that take turns at being late. They are named only if they are few."""

    kind = "straggler"

    phase: str
    turns: Counter[int]  # by rank: in how many steps it was the latest
    stats: LatenessStats

    def excess_ns(self, job: JobModel) -> Array | None:
        return self._in_its_steps(job.unevenness.late_ns) if job.unevenness else None

    def summary(self, job: JobModel) -> str:
        who = name_ranks(self.ranks) if self.ranks else f"{NO_CULPRIT}: {len(self.turns)} ranks"
        return (
            f"{who} take turns at being late, in their {PART_NAMES[self.phase]}, which costs"
            f" {self.episode.share:.0%} of the time {self.when()}"
        )

    def advice(self, job: JobModel) -> str:
        return (
            "Draining one host will not help. Look for work that moves from rank to rank: uneven"
            " batches, logging, a shared file system, or too few cores for a host's processes."
        )

    def details(self, job: JobModel) -> list[str]:
        turns = [
            f"rank {rank} in {counted(count, 'step')}" for rank, count in self.turns.most_common(3)
        ]
        return [
            *describe_lateness(self.stats, "The late rank"),
            f"Most often the latest was {listed(turns)}.",
        ]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        turns = {str(rank): count for rank, count in self.turns.most_common(5)}
        return self.stats._asdict() | {"pattern": "rotating", "turns": turns}


class StarvingInTurn(TakingTurns):
    """Ranks that take turns at waiting for data: all their loaders are too slow."""

    kind = "input_starvation"
    summary_without_blame = "a trainer waits for its data"

    @property
    def ranks_waiting_for_data(self) -> list[int]:
        return sorted(self.turns)


def detect(job: JobModel) -> Iterator[TakingTurns]:
    """Yields the episode of uneven steps, unless it is mostly one rank's."""
    uneven = job.unevenness
    if not uneven or not uneven.episode or uneven.is_mostly_one_rank:
        return
    steps = uneven.episode.affected
    phase = job.lateness.phase(steps, uneven.latest_ranks)
    turns = Counter(job.times.ranks[uneven.latest_ranks].tolist())
    regulars = sorted(rank for rank, count in turns.items() if count >= _MIN_TURNS)
    are_few = 1 < len(regulars) <= len(job.times.ranks) / 2
    have_most = sum(turns[rank] for rank in regulars) >= _MIN_SHARE_OF_TURNS * turns.total()
    candidate_type = StarvingInTurn if phase == "data" else TakingTurns
    yield candidate_type(
        episode=uneven.episode,
        times=job.times,
        ranks=regulars if are_few and have_most else [],
        phase=phase,
        witnesses=[rank for rank, _ in turns.most_common(4)],
        turns=turns,
        stats=job.lateness.stats(steps, uneven.latest_ranks, phase),
    )
