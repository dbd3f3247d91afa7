"""Decides when lost time counts: once it has lasted, or keeps coming back.

Every function takes the nanoseconds that were lost in each step, and the length of each step.
"""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from ticktrace_schemas.rows import Array

WARNING_SHARE = 0.10  # of a step
CRITICAL_SHARE = 0.20
MIN_STEPS = 20  # of an episode; a job with fewer is a short run
MIN_STEPS_BEFORE = 5  # an episode, for those to show what was usual
MAX_GAP_STEPS = 100  # A fault that comes back after more steps is another incident.

_MIN_LOST_NS = 1e6  # Less is the scheduler's noise, whatever share of a step it is.
_MIN_LOST_IN_SHORT_RUN_NS = 50e6
_MIN_STALLS = 4
_MIN_GAIN_OF_RECURRING = 1.15  # Stalls may come in every step for a while, and now and then beside.
_USUAL_GAP_STEPS = 10  # Stalls that are no further apart are of one fault.
_MAX_BOUTS = 16
_SLOW_STEPS_PER_FAST = 4  # In a steady episode, this many slow steps outweigh one that is not.
_MAX_STEPS_SINCE = 5  # An episode still holds if it ended no longer ago than this.


class Pattern(StrEnum):
    """How lost time is spread over the steps. The values are those of `evidence.pattern`."""

    STEADY = "steady"
    RECURRING = "recurring"
    SHORT_RUN = "capture"
    OVERALL = "overall"


@dataclass(frozen=True, eq=False)
class Episode:
    """Steps in which enough time was lost to report it. They are indexes into the given arrays."""

    steps: Array
    affected: Array  # those of them that lost any time to speak of
    share: float  # of their time, that was lost
    lost_ns: float
    holds: bool  # It lasts to the newest step.
    pattern: Pattern


def find(lost_ns: Array, step_ns: Array, is_short_run: bool) -> Episode | None:
    """The episode of any pattern, if there is one."""
    if is_short_run:
        return _find_in_short_run(lost_ns, step_ns)
    steady = find_steady(lost_ns, step_ns)
    recurring = _find_recurring(lost_ns, step_ns)
    if steady and recurring and recurring.lost_ns > _MIN_GAIN_OF_RECURRING * steady.lost_ns:
        return recurring
    return steady or recurring


def find_lasting(lost_ns: Array, step_ns: Array, is_short_run: bool) -> Episode | None:
    """As `find`, but stalls that keep coming back do not count."""
    if is_short_run:
        return _find_in_short_run(lost_ns, step_ns)
    return find_steady(lost_ns, step_ns)


def split_at_gaps(steps: Array) -> list[Array]:
    """Divides steps where they are far apart. Of too many such gaps, it takes the longest."""
    gaps = np.diff(steps)
    cuts = np.flatnonzero(gaps > MAX_GAP_STEPS)
    longest = cuts[np.argsort(gaps[cuts])[1 - _MAX_BOUTS :]]
    return np.split(steps, np.sort(longest) + 1)


def bouts(episode: Episode, lost_ns: Array, step_ns: Array) -> list[Episode]:
    """An episode for each time that the fault of a steady one has come."""
    parts = split_at_gaps(episode.steps)
    if len(parts) == 1:
        return [episode]
    shares = lost_shares(lost_ns, step_ns)
    found = []
    for steps in parts:
        holds = episode.holds and steps is parts[-1]
        steps = _trim_noise(lost_ns, steps, holds)
        share = float(np.median(shares[steps]))
        found.append(_episode(lost_ns, step_ns, steps, share, holds, episode.pattern))
    return found


def lost_shares(lost_ns: Array, step_ns: Array) -> Array:
    """The share of each step that was lost. `lost_ns` may also have a row for each rank."""
    return np.where(lost_ns >= _MIN_LOST_NS, lost_ns / step_ns, 0)


def find_steady(lost_ns: Array, step_ns: Array) -> Episode | None:
    """The stretches in which the median step loses `WARNING_SHARE`, and four in five half that."""
    shares = lost_shares(lost_ns, step_ns)
    is_chosen = np.zeros(len(lost_ns), bool)
    to_search = [range(len(lost_ns))]
    while to_search:
        within = to_search.pop()
        stretches = _long_stretches(shares, within)
        if not stretches:
            continue
        costly = [s for s in stretches if np.median(shares[s.start : s.stop]) >= WARNING_SHARE]
        searched = (costly or stretches)[0]
        is_chosen[searched.start : searched.stop] = bool(costly)
        to_search.append(range(within.start, searched.start))
        to_search.append(range(searched.stop, within.stop))

    steps = np.flatnonzero(is_chosen)
    if not len(steps):
        return None
    # A pause may refill a queue, or renew a quota, and the fault is then back after a few steps.
    since = shares[steps[-1] + 1 :]
    if 0 < len(since) < MIN_STEPS and np.median(since) >= np.median(shares[steps]) / 2:
        steps = np.append(steps, steps[-1] + 1 + np.flatnonzero(since >= WARNING_SHARE))
    holds = len(lost_ns) - steps[-1] <= _MAX_STEPS_SINCE
    steps = _trim_noise(lost_ns, steps, holds)
    share = float(np.median(shares[steps]))
    return _episode(lost_ns, step_ns, steps, share, holds, Pattern.STEADY)


def find_overall(lost_ns: Array, step_ns: Array, is_complete: bool) -> Episode | None:
    """The steps that lose any time, if that is `WARNING_SHARE` of all, however it is spread.

    A job that goes on is judged by whole periods from one loss to the next, so that its share does
    not leap with each loss and sink until the next.
    """
    losses = np.flatnonzero(lost_ns > 0)
    if not len(losses) or lost_ns.sum() < _MIN_LOST_IN_SHORT_RUN_NS:
        return None
    longest_gap = int(np.diff(losses, prepend=-1).max())
    holds = len(lost_ns) - losses[-1] <= max(2 * longest_gap, _MAX_STEPS_SINCE)
    stretches = [slice(None)]
    if not is_complete:
        if len(losses) < 2 or len(lost_ns) < MIN_STEPS:
            return None
        if holds:
            stop = losses[-1] + 1
            stretches = [slice(0, stop), slice(losses[0] + 1, stop)]
    share = min(float(lost_ns[each].sum() / step_ns[each].sum()) for each in stretches)
    if share < WARNING_SHARE:
        return None
    steps = np.arange(losses[0], losses[-1] + 1)
    return Episode(steps, losses, min(share, 1), float(lost_ns.sum()), bool(holds), Pattern.OVERALL)


def _long_stretches(shares: Array, within: range) -> list[range]:
    """The best stretch in which four steps in five lose time, for each of two thresholds.

    Those are half of `WARNING_SHARE`, and all of it. A stretch under `MIN_STEPS` is left out.
    """
    if len(within) < MIN_STEPS:
        return []
    stretches = []
    for level in (WARNING_SHARE / 2, WARNING_SHARE):
        scores = np.where(shares[within.start : within.stop] >= level, 1, -_SLOW_STEPS_PER_FAST)
        best = _max_subarray(scores)
        stretches.append(within[best.start : best.stop])
    return [stretch for stretch in stretches if len(stretch) >= MIN_STEPS]


def _find_recurring(lost_ns: Array, step_ns: Array) -> Episode | None:
    """Stalls that together cost `WARNING_SHARE` of a stretch, though no single one of them does."""
    is_stall = lost_shares(lost_ns, step_ns) >= WARNING_SHARE
    if is_stall.sum() < _MIN_STALLS:
        return None
    lost_ns = np.where(is_stall, lost_ns, 0)
    # Stalls are capped, so that one huge stall cannot pay for a long healthy stretch.
    capped_ns = np.minimum(lost_ns, 2 * np.median(lost_ns[is_stall]))
    capped_step_ns = step_ns - lost_ns + capped_ns
    # Over a stretch, this sums to more than 0 if that loses more than `WARNING_SHARE`.
    excess_ns = capped_ns - WARNING_SHARE * capped_step_ns
    stretch = _max_subarray(excess_ns)
    stalls = stretch.start + np.flatnonzero(is_stall[stretch.start : stretch.stop])
    if len(stalls) < _MIN_STALLS:
        return None
    wider = _with_neighbours(lost_ns, stalls)
    between = slice(wider[0], wider[-1] + 1)
    if (
        len(wider) > len(stalls)
        and lost_ns[between].sum() >= WARNING_SHARE * step_ns[between].sum()
    ):
        stalls = wider
        stretch = range(between.start, between.stop)
    if len(stretch) < MIN_STEPS:
        return None
    longest_gap = int(np.diff(stalls).max())
    if longest_gap > len(stretch) / 2:
        return None

    whole_periods = np.arange(max(stretch.start - longest_gap + 1, 0), stretch.stop)
    share = float(lost_ns[whole_periods].sum() / step_ns[whole_periods].sum())
    if share < WARNING_SHARE:
        return None
    holds = len(lost_ns) - stretch.stop <= max(2 * longest_gap, _MAX_STEPS_SINCE)
    stalls = _trim_noise(lost_ns, stalls, holds)
    steps = np.arange(stalls[0], stalls[-1] + 1)
    return _episode(lost_ns, step_ns, steps, share, holds, Pattern.RECURRING)


def _with_neighbours(lost_ns: Array, stalls: Array) -> Array:
    """These stalls, and those of half their size or more that go on before and after them."""
    max_gap = max(int(np.diff(stalls).max()), _USUAL_GAP_STEPS)
    alike = np.union1d(stalls, np.flatnonzero(lost_ns >= np.median(lost_ns[stalls]) / 2))
    runs = np.split(alike, np.flatnonzero(np.diff(alike) > max_gap) + 1)
    return next(run for run in runs if stalls[0] in run)


def _find_in_short_run(lost_ns: Array, step_ns: Array) -> Episode | None:
    """Nearly all steps if each loses `WARNING_SHARE`, or stalls that cost as much of the run."""
    is_slow = lost_shares(lost_ns, step_ns) >= WARNING_SHARE
    slow_ns = lost_ns[is_slow].sum()
    is_spread_out = lost_ns.max() < slow_ns / 2 or len(lost_ns) <= 2
    if is_slow.mean() >= 0.8 and slow_ns >= _MIN_LOST_IN_SHORT_RUN_NS and is_spread_out:
        steps = np.flatnonzero(is_slow)
    else:
        min_stall_ns = max(WARNING_SHARE * step_ns.sum(), _MIN_LOST_IN_SHORT_RUN_NS)
        steps = np.flatnonzero(lost_ns >= min_stall_ns)
    share = float(lost_ns[steps].sum() / step_ns.sum())
    if share < WARNING_SHARE:
        return None
    return _episode(lost_ns, step_ns, steps, share, holds=True, pattern=Pattern.SHORT_RUN)


def _trim_noise(lost_ns: Array, steps: Array, holds: bool) -> Array:
    """Drops the steps at either end that lose far less than the steps beside them.

    Noise can pass the thresholds, and would date a large fault too early.
    An episode that holds keeps its newest steps: the fault may only have eased.
    """
    steps = steps[_count_leading_noise(lost_ns[steps]) :]
    if holds:
        return steps
    trailing = _count_leading_noise(lost_ns[steps[::-1]])
    return steps[: len(steps) - trailing]


def _count_leading_noise(lost_ns: Array) -> int:
    """How many steps come before the first that loses half as much as is usual at that end."""
    usual_ns = np.median(lost_ns[:MIN_STEPS])
    return int(np.argmax(lost_ns >= usual_ns / 2))


def _episode(
    lost_ns: Array, step_ns: Array, steps: Array, share: float, holds: bool, pattern: Pattern
) -> Episode:
    affected = steps[lost_shares(lost_ns[steps], step_ns[steps]) >= WARNING_SHARE / 2]
    total_ns = float(lost_ns[affected].sum())
    return Episode(steps, affected, min(share, 1), total_ns, bool(holds), pattern)


def _max_subarray(scores: Array) -> range:
    """The stretch of scores that has the greatest sum."""
    sums = np.r_[0, np.cumsum(scores)]
    stop = int(np.argmax(sums - np.minimum.accumulate(sums)))
    length = int(np.argmin(sums[stop::-1]))
    return range(stop - length, stop)
