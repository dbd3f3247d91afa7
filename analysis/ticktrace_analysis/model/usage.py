"""What each rank has used and waited for during some steps, by its resource samples."""

from functools import cached_property

import numpy as np

from ticktrace_analysis.model.arrays import mean, median
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.resources import SAMPLED
from ticktrace_schemas.rows import Array


class Usage:
    """Names are those of `ticktrace_schemas.resources`.

    Each result has a value for each column of the times, which is NaN for a rank without samples.
    """

    def __init__(self, times: StepTimes, rows: slice) -> None:
        self._times = times
        self._rows = rows

    @cached_property
    def sampled_ns(self) -> Array:
        """The time that the samples cover."""
        sampled_ns = self._sums(SAMPLED)
        return np.where(sampled_ns > 0, sampled_ns, np.nan)

    def total(self, *names: str) -> Array:
        """The sum of these amounts."""
        return np.asarray(sum(map(self._sums, names)) + self.sampled_ns * 0)

    def share(self, *names: str) -> Array:
        """These times as a share of the wall time. That of several threads may exceed 1."""
        return np.asarray(self.total(*names) / self.sampled_ns)

    def per_second(self, *names: str) -> Array:
        """The rate of these amounts."""
        return self.share(*names) * 1e9

    def level(self, name: str) -> Array:
        """The median of a level."""
        return median(self.levels(name), axis=0)

    def levels(self, name: str) -> Array:
        """A level by step and rank, which is NaN in a step without a sample."""
        return np.where(self._times[SAMPLED][self._rows] > 0, self._times[name][self._rows], np.nan)

    def per_step(self, *names: str) -> Array:
        """The mean of figures that every step has, with or without a sample."""
        return np.asarray(sum(mean(self._times[name][self._rows], axis=0) for name in names))

    def _sums(self, name: str) -> Array:
        if name not in self._times.layers:
            return np.zeros(len(self._times.ranks))
        return np.asarray(np.nansum(self._times[name][self._rows], axis=0, dtype=np.float64))


def shares_by_step(times: StepTimes, name: str) -> Array:
    """By step and rank, a time as a share of the wall time, in the sample that covers that step.

    The newest steps go by the last sample. A rank without any has 0.
    """
    sampled_ns = times[SAMPLED]
    has_sample = sampled_ns > 0
    shares = np.where(has_sample, times[name] / np.where(has_sample, sampled_ns, 1), 0)
    rows = np.arange(len(times))[:, None]
    last_sample = np.where(has_sample, rows, 0).max(axis=0)
    next_sample = np.minimum.accumulate(np.where(has_sample, rows, last_sample)[::-1])[::-1]
    return np.take_along_axis(shares, next_sample, axis=0)
