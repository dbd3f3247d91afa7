"""Finds the point from which a job's steps have been slower than before."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import noise
from ticktrace_analysis.model.episodes import MIN_STEPS, WARNING_SHARE, Episode
from ticktrace_analysis.model.step_times import TRAINING, StepTimes
from ticktrace_schemas.rows import Array

_BASELINE_STEPS = 200


class PaceChange(NamedTuple):
    """Steps that are slower than those before them. Times are medians."""

    times: StepTimes  # the steps that `episode` indexes
    episode: Episode
    step_before_ns: float
    step_after_ns: float
    part: str  # that has grown the most
    part_before_ns: float
    part_after_ns: float


def find_pace_changes(trend: StepTimes) -> list[PaceChange]:
    """Looks for lasting slowdowns in the times of the job's typical rank."""
    # Steps of an evaluation are quicker, and no measure for those of training.
    with_backward = np.flatnonzero(trend["backward"].ravel() > 0)
    if 0 < len(with_backward) < len(trend):
        trend = trend.during(with_backward)
    onsets = _onsets(trend)
    changes = [_change_at(trend, onset, stop) for onset, stop in pairwise([*onsets, len(trend)])]
    return [change for change in changes if change]


def _change_at(trend: StepTimes, onset: int, stop: int) -> PaceChange | None:
    """The slowdown among the steps from `onset` up to `stop`, if there is one."""
    # The best of many stretches is better than the job ever was, so ask the steps just before.
    first = max(onset - _BASELINE_STEPS, 0)
    before = slice(onset - first)
    times = trend.during(slice(first, stop))
    step_ns = times.step_ns
    step_before_ns = np.median(step_ns[before])
    lost_ns = np.where(np.arange(len(times)) >= before.stop, step_ns - step_before_ns, 0)
    episode = episodes.find_steady(lost_ns, step_ns)
    if not episode or np.median(lost_ns[episode.steps]) < 2 * noise(step_ns[before]):
        return None
    step_after_ns = np.median(step_ns[episode.steps])
    if _was_as_slow_in_first_pass(trend, step_after_ns):
        return None

    parts_before_ns = {part: np.median(times[part][before]) for part in TRAINING}
    parts_after_ns = {part: np.median(times[part][episode.steps]) for part in TRAINING}
    part = max(TRAINING, key=lambda part: float(parts_after_ns[part] - parts_before_ns[part]))
    steps, affected = episode.steps + first, episode.affected + first
    return PaceChange(
        trend,
        replace(
            episode, steps=steps, affected=affected, holds=episode.holds and stop == len(trend)
        ),
        float(step_before_ns),
        float(step_after_ns),
        part,
        float(parts_before_ns[part]),
        float(parts_after_ns[part]),
    )


def _onsets(trend: StepTimes) -> list[int]:
    """Each index from which steps are steadily slower than the best block of steps before them."""
    blocks = len(trend) // MIN_STEPS
    if blocks < 2:
        return []
    step_ns = trend.step_ns
    paces_ns = np.median(step_ns[: blocks * MIN_STEPS].reshape(blocks, MIN_STEPS), axis=1)
    best_before_ns = np.repeat(np.r_[np.inf, np.minimum.accumulate(paces_ns)], MIN_STEPS)
    episode = episodes.find_steady(step_ns - best_before_ns[: len(trend)], step_ns)
    if not episode:
        return []
    onsets = [int(steps[0]) for steps in episodes.split_at_gaps(episode.steps)]
    if onsets[0] == MIN_STEPS:
        onsets[0] = _onset_in_first_block(step_ns)
    return onsets


def _onset_in_first_block(step_ns: Array) -> int:
    """No block is before the first, so its last steps count if they are more like the second's."""
    first_ns, second_ns = step_ns[: 2 * MIN_STEPS].reshape(2, MIN_STEPS)
    halfway_ns = (np.median(first_ns) + np.median(second_ns)) / 2
    return int(np.flatnonzero(first_ns <= halfway_ns).max(initial=MIN_STEPS // 2)) + 1


def _was_as_slow_in_first_pass(trend: StepTimes, slow_step_ns: float) -> bool:
    """Where step numbers begin again, the quicker steps may be those of a different loop."""
    first_pass_ns = trend.step_ns[: np.argmax(np.diff(trend.numbers) < 0)]
    if len(first_pass_ns) < MIN_STEPS:
        return False
    return bool(np.median(first_pass_ns) >= (1 - WARNING_SHARE) * slow_step_ns)
