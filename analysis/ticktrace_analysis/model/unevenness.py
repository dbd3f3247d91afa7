"""Lateness that comes and goes: what is left of it outside the lasting delays of a job.

Steps and ranks here are indexes: the rows and columns of a `StepTimes`.
"""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import mean, median
from ticktrace_analysis.model.episodes import MIN_STEPS, WARNING_SHARE, Episode
from ticktrace_analysis.model.lateness import Lateness, LateRanks
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import Array

MIN_UNEVEN_STEPS = 10

_MIN_STALL_NS = 5e6  # Busy cores take turns in slices of a few milliseconds.
_ONE_RANKS_SHARE = 0.7  # of the lost time: with so much, one rank is the culprit
_NEARLY_ALL = 0.9  # With less, it has to be beyond chance too.
_MIN_STANDARD_ERRORS = 3
_MIN_CORRELATION = 0.8
_MIN_TYPICAL_EXCESS = 0.03  # of a step: how far the median rank's work is from the mean
_MIN_SPREAD_OF_REST = 0.15  # of the range of the ranks' work, that is left without the longest


class Unevenness:
    """How the ranks differ from step to step, and whether their work explains it."""

    def __init__(
        self,
        times: StepTimes,
        peers: list[Array],
        lateness: Lateness,
        lasting: Iterable[tuple[Episode, list[int]]],
        is_short_run: bool,
    ) -> None:
        """`lasting` has the delays to leave out, each with its ranks."""
        self._times = times
        self._peers = peers
        self._lateness = lateness
        self._is_short_run = is_short_run
        self._is_included = np.ones_like(lateness.late_ns, bool)
        self._is_own_work = self._is_included.copy()  # No delay is inherited in a pass.
        for episode, ranks in lasting:
            steps = slice(episode.steps[0], episode.steps[-1] + 1)
            is_pipeline = len(peers) > 1  # All other stages inherit the delay.
            self._is_included[steps, slice(None) if is_pipeline else ranks] = False
            self._is_own_work[steps, ranks] = False

        forward_ns = self._deviations("forward")
        backward_ns = self._deviations("backward")
        scale = np.sqrt(mean(forward_ns**2, axis=0) * mean(backward_ns**2, axis=0))
        by_rank = mean(forward_ns * backward_ns, axis=0) / np.where(scale > 0, scale, np.nan)
        # Between a rank's forward and backward times; the median of the ranks.
        self.correlation = float(np.nan_to_num(median(by_rank)))
        self.passes_correlate = self.correlation >= _MIN_CORRELATION
        # By step and rank: the two passes beyond what is usual for that rank and that step.
        self.excess_work_ns = np.nan_to_num(forward_ns + backward_ns)

    @cached_property
    def work_varies_on_every_rank(self) -> bool:
        """Whether all ranks differ in the most uneven steps, and not one from the rest."""
        typical_excess = median(np.abs(self.excess_work_ns)) / self._times.step_ns
        is_wide = np.sort(typical_excess)[-MIN_STEPS:].min() >= _MIN_TYPICAL_EXCESS

        ordered = np.sort(self.excess_work_ns, axis=1)
        spread = ordered[:, -1] - ordered[:, 0]
        spread_of_rest = ordered[:, -2] - ordered[:, 0]
        widest = np.argsort(spread)[-MIN_STEPS:]
        share_of_rest = np.median(spread_of_rest[widest] / spread[widest].clip(1))
        has_two_ranks = ordered.shape[1] == 2
        return bool(is_wide and (share_of_rest > _MIN_SPREAD_OF_REST or has_two_ranks))

    @cached_property
    def episode(self) -> Episode | None:
        """The steps that lose time to whichever rank is latest, unless all ranks' work varies."""
        if self.passes_correlate and self.work_varies_on_every_rank:
            return None
        return episodes.find(self.late_ns.max(axis=1), self._times.step_ns, self._is_short_run)

    @cached_property
    def latest_ranks(self) -> Array:
        """The latest rank in each step that the episode affects."""
        return np.asarray(self.late_ns[self._affected].argmax(axis=1))

    @property
    def late_ranks_are_random(self) -> bool:
        """Whether steps often have several late ranks or none. One fault that moves has one."""
        if not self.episode:
            return False
        steps = self.episode.steps
        shares = episodes.lost_shares(self.late_ns[steps].T, self._times.step_ns[steps])
        late_ranks = (shares >= WARNING_SHARE).sum(axis=0)
        return bool((late_ranks != 1).mean() > 0.1) and len(np.unique(self.latest_ranks)) > 1

    @property
    def is_mostly_one_rank(self) -> bool:
        """Whether there is an episode, and one rank has caused most of it, beyond chance."""
        if not self.episode:
            return False
        lost_ns = self.late_ns[self._affected, self.latest_ranks].astype(np.float64)
        share = self._lost_by_rank.max() / self._lost_by_rank.sum()
        # If each stall fell on any rank alike, one rank's share would have this mean and error.
        chance = 1 / len(self._times.ranks)
        error = np.sqrt(chance * (1 - chance) * (lost_ns**2).sum()) / lost_ns.sum()
        is_clear = share >= _NEARLY_ALL or share - chance >= _MIN_STANDARD_ERRORS * error
        return bool(share >= _ONE_RANKS_SHARE and is_clear)

    @cached_property
    def stalling_rank(self) -> LateRanks | None:
        """The rank that causes most of the lost time, if its stalls alone are an episode."""
        if not self.is_mostly_one_rank:
            return None
        rank = int(self._lost_by_rank.argmax())
        episode = episodes.find(self.late_ns[:, rank], self._times.step_ns, self._is_short_run)
        if not episode:
            return None
        phase = self._lateness.phase(self._affected[self.latest_ranks == rank], rank)
        return LateRanks(phase, [rank], rank, episode)

    @cached_property
    def late_ns(self) -> Array:
        """By step and rank, the lateness that is neither noise nor a part of a lasting delay."""
        is_stall = self._is_included & (self._lateness.late_ns >= _MIN_STALL_NS)
        return np.where(is_stall, self._lateness.significant_ns, 0)

    @property
    def _affected(self) -> Array:
        return self.episode.affected if self.episode else np.zeros(0, int)

    @cached_property
    def _lost_by_rank(self) -> Array:
        return np.bincount(self.latest_ranks, self.late_ns[self._affected, self.latest_ranks])

    def _deviations(self, phase: str) -> Array:
        """A phase's time, less the rank's own mean, and less its peers' mean in that step."""
        ns = np.where(self._is_own_work, self._times[phase], np.nan)
        ns -= mean(ns, axis=0).astype(np.float32)
        for peers in self._peers:
            ns[:, peers] -= mean(ns[:, peers])[:, None]
        return ns
