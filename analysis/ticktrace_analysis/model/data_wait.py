"""How long the ranks of a job wait for data in common."""

from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import mean, median
from ticktrace_analysis.model.episodes import Episode, Pattern
from ticktrace_analysis.model.evidence.input_queues import EMPTY_CRITICAL_SHARE, InputQueues
from ticktrace_analysis.model.lateness import LateRanks
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import Array


class SharedDataWait(NamedTuple):
    """The wait for data that most ranks of a stage have."""

    lost_ns: Array  # by step
    episode: Episode | None
    ranks: list[int]  # the indexes of those that wait during the episode


def is_last_of_the_starved(
    late: LateRanks, times: StepTimes, peers: list[Array], queues: InputQueues
) -> bool:
    """Whether these ranks are late for their data, and their peers' loaders are no faster.

    A loader that works ahead fills its queue unless it is as slow as the step. Where all are,
    one rank's batches still arrive last, and giving that rank a faster loader would gain nothing.
    """
    if late.phase != "data":
        return False
    stage = next(stage for stage in peers if late.latest in stage)
    punctual = times.ranks[np.setdiff1d(stage, late.ranks)]
    queue = queues.stats(punctual, times.steps[late.episode.steps]).get("host")
    return queue is not None and queue.empty_share > EMPTY_CRITICAL_SHARE


def measure_data_wait(
    times: StepTimes, peers: list[Array], last_of_the_starved: list[LateRanks], is_short_run: bool
) -> SharedDataWait:
    """Takes each stage's median, since one late rank is a straggler; and of those the longest.

    While all loaders are too slow, the job loses the whole wait of the rank that is served last.
    """
    data_ns = times["data"]
    usual_ns = np.nan_to_num([median(data_ns[:, stage]) for stage in peers]).max(axis=0)
    lost_ns = usual_ns.copy()
    for late in last_of_the_starved:
        steps = late.episode.steps
        lost_ns[steps] = np.fmax(lost_ns[steps], data_ns[steps, late.latest])
    episode = episodes.find(lost_ns, times.step_ns, is_short_run)
    if not episode:
        return SharedDataWait(lost_ns, None, [])
    if episode.pattern == Pattern.SHORT_RUN and len(episode.steps) < len(times) / 2:
        return SharedDataWait(lost_ns, None, [])  # as when a loader starts its workers
    by_rank = mean(data_ns[episode.affected], axis=0)
    ranks = np.flatnonzero(by_rank >= usual_ns[episode.affected].mean() / 2)
    return SharedDataWait(lost_ns, episode, ranks.tolist())
