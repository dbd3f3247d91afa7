"""What the rules about ranks that wait for a CPU share."""

import numpy as np

from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.episodes import Episode
from ticktrace_analysis.model.job import JobModel
from ticktrace_schemas.rows import Array


def find_held_up(job: JobModel, lost_shares: Array) -> tuple[Episode | None, Array]:
    """The episode of whichever rank loses most, and the columns that lose at least half as much.

    `lost_shares` are by step and rank.
    """
    step_ns = job.times.step_ns
    lost_ns = lost_shares.max(axis=1).clip(max=1) * step_ns
    episode = episodes.find_lasting(lost_ns, step_ns, job.is_short_run)
    by_rank = lost_shares[episode.steps if episode else slice(None)].mean(axis=0)
    return episode, np.flatnonzero(by_rank >= by_rank.max() / 2)


def typical(by_rank: Array, columns: Array) -> float:
    """The median of these columns."""
    return float(np.median(np.nan_to_num(by_rank[columns])))
