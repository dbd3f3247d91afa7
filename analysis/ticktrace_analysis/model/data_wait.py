"""How long the ranks of a job wait for data in common."""

from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import mean, median
from ticktrace_analysis.model.episodes import Episode, Pattern
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import Array


class SharedDataWait(NamedTuple):
    """The wait for data that most ranks of a stage have."""

    lost_ns: Array  # by step
    episode: Episode | None
    ranks: list[int]  # the indexes of those that wait during the episode


def measure_data_wait(times: StepTimes, peers: list[Array], is_short_run: bool) -> SharedDataWait:
    """Takes each stage's median, since one late rank is a straggler; and of those the longest."""
    data_ns = times["data"]
    lost_ns = np.nan_to_num([median(data_ns[:, stage]) for stage in peers]).max(axis=0)
    episode = episodes.find(lost_ns, times.step_ns, is_short_run)
    if not episode:
        return SharedDataWait(lost_ns, None, [])
    if episode.pattern == Pattern.SHORT_RUN and len(episode.steps) < len(times) / 2:
        return SharedDataWait(lost_ns, None, [])  # as when a loader starts its workers
    by_rank = mean(data_ns[episode.affected], axis=0)
    ranks = np.flatnonzero(by_rank >= lost_ns[episode.affected].mean() / 2)
    return SharedDataWait(lost_ns, episode, ranks.tolist())
