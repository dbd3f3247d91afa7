"""What the rules about ranks that wait for a CPU share."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.episodes import Episode
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.usage import Usage
from ticktrace_schemas.rows import Array


class HeldUp(NamedTuple):
    """Ranks that lose time in a run queue."""

    episode: Episode
    lost_ns: Array  # by step, of whichever rank loses most
    columns: Array  # of the ranks that lose at least half as much as the worst
    usage: Usage  # during the episode


@dataclass(kw_only=True, eq=False)
class LackOfCpu(LostTime):
    """It makes any part of a step longer, so it may be why other candidates are late."""

    lost_by_step_ns: Array

    def accounts_for(self, delay: LostTime) -> bool:
        """Whether it takes half of that lost time or more, in the same steps."""
        own_ns = self.lost_by_step_ns[delay.episode.steps].sum()
        return self.overlaps(delay) and bool(2 * own_ns > delay.episode.lost_ns)


def find_held_up(job: JobModel, lost_shares: Array) -> HeldUp | None:
    """Takes the share of its time that each rank loses, by step and rank."""
    step_ns = job.times.step_ns
    lost_ns = lost_shares.max(axis=1).clip(max=1) * step_ns
    episode = episodes.find_lasting(lost_ns, step_ns, job.is_short_run)
    if not episode:
        return None
    by_rank = lost_shares[episode.steps].mean(axis=0)
    return HeldUp(
        replace(episode, share=episode.lost_ns / float(step_ns[episode.affected].sum())),
        lost_ns,
        np.flatnonzero(by_rank >= by_rank.max() / 2),
        Usage(job.times, slice(episode.steps[0], episode.steps[-1] + 1)),
    )


def typical(by_rank: Array, columns: Array) -> float:
    """The median of these columns."""
    return float(np.median(np.nan_to_num(by_rank[columns])))
