"""How long the ranks of a job wait for data in common."""

from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import mean, median
from ticktrace_analysis.model.episodes import MIN_STEPS, WARNING_SHARE, Episode
from ticktrace_analysis.model.evidence.input_queues import EMPTY_CRITICAL_SHARE, InputQueues
from ticktrace_analysis.model.lateness import LateRanks
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import Array

_MIN_STALLS_OF_RANK = 3
_MIN_SHARE_OF_RANKS = 0.75
_MIN_GAIN_OF_TURNS = 1.15  # of what the job waits, to what the rank that waits longest does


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
    times: StepTimes, peers: list[Array], last_of_the_starved: list[LateRanks], is_complete: bool
) -> SharedDataWait:
    """Takes each stage's median, since one late rank is a straggler; and of those the longest.

    While most loaders are too slow, the job loses the whole wait of the rank that is served last.
    """
    data_ns = times["data"]
    usual_ns = np.nan_to_num([median(data_ns[:, stage]) for stage in peers]).max(axis=0)
    lost_ns = usual_ns.copy()
    in_turns = [_stalling_in_turns(times, stage) for stage in peers]
    for ranks in filter(len, in_turns):
        lost_ns = np.fmax(lost_ns, np.fmax.reduce(data_ns[:, ranks], axis=1))
    for late in last_of_the_starved:
        steps = late.episode.steps
        lost_ns[steps] = np.fmax(lost_ns[steps], data_ns[steps, late.latest])
    episode = find_data_episode(lost_ns, times.step_ns, is_complete)
    if not episode:
        return SharedDataWait(lost_ns, None, [])
    by_rank = mean(data_ns[episode.affected], axis=0)
    ranks = np.flatnonzero(by_rank >= usual_ns[episode.affected].mean() / 2)
    return SharedDataWait(lost_ns, episode, np.union1d(ranks, np.concatenate(in_turns)).tolist())


def _stalling_in_turns(times: StepTimes, stage: Array) -> Array:
    """The ranks that often stall for their data, if that is most of them and not always at once."""
    data_ns = times["data"][:, stage]
    stalls_ns = np.where(
        episodes.lost_shares(data_ns.T, times.step_ns).T >= WARNING_SHARE, data_ns, 0
    )
    by_rank_ns = stalls_ns.sum(axis=0)
    is_often = (stalls_ns > 0).sum(axis=0) >= _MIN_STALLS_OF_RANK
    is_stalling = is_often & (by_rank_ns >= by_rank_ns.max() / 4)
    takes_turns = stalls_ns.max(axis=1).sum() > _MIN_GAIN_OF_TURNS * by_rank_ns.max()
    are_most = is_stalling.mean() >= _MIN_SHARE_OF_RANKS
    return np.asarray(stage[is_stalling & takes_turns & are_most])


def find_data_episode(lost_ns: Array, step_ns: Array, is_complete: bool) -> Episode | None:
    """The wait in any pattern, or else in none. A loader's start in the first step is not one."""
    is_stall = episodes.lost_shares(lost_ns, step_ns) >= WARNING_SHARE
    if len(lost_ns) > 1 and not is_stall[1:].any():
        return None
    is_short_run = is_complete and len(lost_ns) < MIN_STEPS
    episode = episodes.find(lost_ns, step_ns, is_short_run)
    if episode and (len(lost_ns) == 1 or episode.steps[-1] > 0):
        return episode
    stalls_ns = np.where(is_stall, lost_ns, 0)
    stalls_ns[0] = 0
    return episodes.find_overall(stalls_ns, step_ns, is_complete)
