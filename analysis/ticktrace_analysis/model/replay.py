"""Replays steps with some of the ranks' time taken away, to see what the job would gain.

It works on each rank's totals for a step, so it needs neither agreeing clocks nor the two ends of
each message. Steps and ranks here are indexes: the rows and columns of a `StepTimes`.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ticktrace_analysis.model.arrays import median
from ticktrace_analysis.model.step_times import PAUSES, WORK, StepTimes
from ticktrace_schemas.rows import Array

_BUSY_PARTS = (*WORK, "gc", "worker_wait")


class Replay:
    """How the length of each step depends on each rank's own time."""

    def __init__(self, times: StepTimes, stages: list[Array], is_pipeline: bool) -> None:
        """`stages` has the sets of peers. Outside a pipeline, it is not known what joins them."""
        passes = np.nan_to_num(median(times["forward_passes"])).clip(min=1)
        self._microbatches = passes if is_pipeline else np.ones(len(times))
        self._times = times
        self._stages = stages
        self._busy_ns = np.nan_to_num(times.total(_BUSY_PARTS))
        self._other_ns = np.nan_to_num(times["other"])

    def gain_ns(self, excesses_ns: Sequence[Array], evens_microbatches: bool = False) -> Array:
        """By step, how much shorter it would be without these times, each by step and rank.

        A negative excess is work that a rank would take over from others.
        With `evens_microbatches`, all of a rank's microbatches would take equally long.
        """
        excess_ns = np.asarray(sum(excesses_ns))
        at_most_ns = np.sum([each.max(axis=1) for each in excesses_ns], axis=0)
        if self._hides_waits:
            gain_ns = excess_ns.max(axis=1)
        elif len(self._stages) > 1:
            gain_ns = self._gain_of_pipeline_ns(excess_ns, evens_microbatches)
        else:
            gain_ns = np.fmin(self._gain_of_peers_ns(excess_ns), at_most_ns)
        return np.asarray(gain_ns.clip(min=0), np.float64)

    @cached_property
    def _hides_waits(self) -> bool:
        """Whether some rank is never seen to wait, so that its own time may have waits in it."""
        times = self._times
        return not (times.total(("wait", "transfer")) > times["worker_wait"]).any(axis=0).all()

    def _gain_of_peers_ns(self, excess_ns: Array) -> Array:
        """Peers go at the pace of the busiest, until another has no wait left."""
        own_ns = self._busy_ns + self._other_ns
        by_busiest_ns = own_ns.max(axis=1) - (own_ns - excess_ns).max(axis=1)
        # Ranks that meet several times in a step may each be the last once, and then all wait.
        slack_ns = self._times["wait"] - self._times["worker_wait"]
        by_slack_ns = np.fmin.reduce(slack_ns + excess_ns, axis=1)
        return np.asarray(np.fmax(by_busiest_ns, by_slack_ns))

    def _gain_of_pipeline_ns(self, excess_ns: Array, evens_microbatches: bool) -> Array:
        """A schedule may hide a part of the bubble, so no step counts as longer than it was."""
        mended_ns = self._mended_ns(excess_ns)
        times = self._times
        observed_ns = np.fmax.reduce(times["step"] - times.total(PAUSES), axis=1)
        observed_ns = observed_ns - np.fmin.reduce(times["transfer"], axis=1)
        slowest_ns, others_ns = self._slowest_and_others_ns(mended_ns + excess_ns)
        # One microbatch passes every stage, and the rest follow at the pace of the slowest.
        # Where microbatches are not traced one by one, the step's length says how many there are.
        fitted = ((observed_ns - slowest_ns) / others_ns.clip(min=1)).clip(0, 1)
        in_bubble = np.where(self._microbatches > 1, 1 / self._microbatches, fitted)
        real_ns = np.fmin(slowest_ns + others_ns * in_bubble, observed_ns)
        if evens_microbatches:  # Uneven ones make bubbles that no rank's total shows.
            real_ns = np.where(excess_ns.any(axis=1), observed_ns, real_ns)

        slowest_ns, others_ns = self._slowest_and_others_ns(mended_ns)
        return np.asarray(real_ns - (slowest_ns + others_ns * in_bubble))

    def _mended_ns(self, excess_ns: Array) -> Array:
        """Each rank's own time. Waits that are not traced are `other`, and go with their cause."""
        beyond_peers_ns = np.zeros_like(self._busy_ns)
        for stage in self._stages:
            busy_ns = self._busy_ns[:, stage]
            beyond_peers_ns[:, stage] = busy_ns - busy_ns.min(axis=1, keepdims=True)
        of_work_ns = np.minimum(excess_ns, beyond_peers_ns)
        other_ns = self._other_ns - (excess_ns - of_work_ns)
        usual_other_ns = median(self._other_ns)[:, None]
        return np.asarray(self._busy_ns - of_work_ns + np.minimum(other_ns, usual_other_ns))

    def _slowest_and_others_ns(self, own_ns: Array) -> tuple[Array, Array]:
        """By step, the time of the slowest stage, and that of the others' microbatches together."""
        by_stage_ns = np.array([own_ns[:, stage].max(axis=1) for stage in self._stages])
        slowest_ns = by_stage_ns.max(axis=0)
        optimizers_ns = (len(self._stages) - 1) * np.nan_to_num(median(self._times["optimizer"]))
        return slowest_ns, by_stage_ns.sum(axis=0) - slowest_ns - optimizers_ns
