"""A fault whose cause is sought, and what its ranks are to be compared with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.model.episodes import MIN_STEPS_BEFORE
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.step_times import COMPUTE
from ticktrace_analysis.model.usage import Usage
from ticktrace_schemas.rows import Array

_MIN_SHARE_EXPLAINED = 1 / 3  # of the lost time, that a cause has to account for
_STEPS_BEFORE = 200
_WORST_OF_ALL = 0.9  # Without a culprit, this quantile of the ranks is looked at.


class Reading(NamedTuple):
    """A figure of the ranks at fault, beside what is usual."""

    value: float
    usual: float  # 0 without a basis
    basis: str  # "on the other ranks", "before", or nothing

    @property
    def excess(self) -> float:
        """How far it is above what is usual; NaN if it was not measured."""
        return self.value - self.usual

    def beside_usual(self, show: Callable[[float], str]) -> str:
        """Such as ", against 2% before"; or nothing without a basis."""
        return f", against {show(self.usual)} {self.basis}" if self.basis else ""

    def evidence(self, name: str) -> dict[str, Any]:
        """The figure under this name, and what is usual under `usual_NAME`."""
        usual = {f"usual_{name}": round(self.usual, 3)} if self.basis else {}
        return {name: round(self.value, 3)} | usual


class Suspicion:
    """Its `suspects` and `peers` are columns of `job.times`. With no culprit, all are suspects."""

    def __init__(self, job: JobModel, candidate: LostTime) -> None:
        times = job.times
        self.job = job
        self.phase = candidate.phase
        self.lost_share = candidate.episode.share
        is_named = np.isin(times.ranks, candidate.ranks)
        self.has_culprit = bool(is_named.any() and not is_named.all())
        self.suspects = np.flatnonzero(is_named | (not self.has_culprit))
        others = np.setdiff1d(np.arange(len(times.ranks)), self.suspects)
        stage = next(peers for peers in job.peers if self.suspects[0] in peers)
        self.peers = np.setdiff1d(stage, self.suspects)
        self._others = self.peers if len(self.peers) else others

        first, last = candidate.steps or (0, 0)
        start, stop = np.searchsorted(times.steps, [first, last + 1]).tolist()
        self.during = Usage(times, slice(start, stop))
        has_past = start >= MIN_STEPS_BEFORE
        self.before = (
            Usage(times, slice(max(start - _STEPS_BEFORE, 0), start)) if has_past else None
        )
        self.step_count = stop - start  # It is 0 if they are older than those that are kept.

    @property
    def is_in_data(self) -> bool:
        """Whether the time is lost in waiting for batches."""
        return self.phase == "data"

    @property
    def is_in_compute(self) -> bool:
        """Whether the time is lost in a pass or in the optimizer."""
        return self.phase in COMPUTE

    def accounts_for(self, share: float) -> bool:
        """Whether so much of the time is enough to be the cause."""
        return share >= _MIN_SHARE_EXPLAINED * self.lost_share

    def read(self, measure: Callable[[Usage], Array], of_like_work: bool = False) -> Reading:
        """The suspects' figure, beside the other ranks' or else beside their own past.

        `of_like_work` leaves out the ranks of other stages.
        """
        during = measure(self.during)
        suspects = self.suspects
        level = 0.5 if self.has_culprit else _WORST_OF_ALL
        value = _quantile(during[suspects], level)
        others = self.peers if of_like_work else self._others
        of_others = _quantile(during[others], 0.5)
        of_past = _quantile(measure(self.before)[suspects], level) if self.before else np.nan
        if not np.isnan(of_others) and (len(self.peers) or np.isnan(of_past)):
            return Reading(value, of_others, "on the other ranks")
        if not np.isnan(of_past):
            return Reading(value, of_past, "before")
        return Reading(value, 0, "")


def percent(share: float) -> str:
    """A share as text such as "31%"."""
    return f"{share:.0%}"


def _quantile(values: Array, level: float) -> float:
    known = values[~np.isnan(values)]
    return float(np.quantile(known, level, method="nearest")) if len(known) else np.nan
