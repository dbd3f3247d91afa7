"""Replays steps with some of the ranks' time taken away, to see what the job would gain.

It works on each rank's totals for a step, so it needs neither agreeing clocks nor the two ends of
each message. Steps and ranks here are indexes: the rows and columns of a `StepTimes`.
"""

import numpy as np

from ticktrace_analysis.model.arrays import median
from ticktrace_analysis.model.step_times import PAUSES, WORK, StepTimes
from ticktrace_schemas.rows import Array

_BUSY_PARTS = (*WORK, "gc", "worker_wait")


class Replay:
    """How the length of each step depends on each rank's own time."""

    def __init__(self, times: StepTimes, stages: list[Array], is_pipeline: bool) -> None:
        """`stages` has the sets of peers. If they are no pipeline, it is not known what joins them."""
        passes = np.nan_to_num(median(times["forward_passes"])).clip(min=1)
        self._microbatches = passes if is_pipeline else np.ones(len(times))
        self._times = times
        self._stages = stages
        self._busy_ns = np.nan_to_num(times.total(_BUSY_PARTS))
        self._other_ns = np.nan_to_num(times["other"])

    def gain_ns(self, excess_ns: Array) -> Array:
        """By step, how much shorter it would be without this time, which is by step and rank.

        A negative excess is work that a rank would take over from others.
        """
        if self._hides_waits():
            return np.asarray(excess_ns.max(axis=1).clip(min=0), np.float64)
        if len(self._stages) > 1:
            gain_ns = self._gain_of_pipeline_ns(excess_ns)
        else:
            gain_ns = self._gain_of_peers_ns(excess_ns)
        return np.asarray(gain_ns.clip(min=0), np.float64)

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
        return np.asarray(np.fmin(np.fmax(by_busiest_ns, by_slack_ns), excess_ns.max(axis=1)))

    def _gain_of_pipeline_ns(self, excess_ns: Array) -> Array:
        """A schedule may hide a part of the bubble, so no step counts as longer than it was."""
        # Along a pipeline, waits that are not traced are `other`, and shrink with their cause.
        usual_other_ns = median(self._other_ns)[:, None]
        mended_ns = np.minimum(
            self._busy_ns + self._other_ns - excess_ns,
            self._busy_ns + usual_other_ns - np.minimum(excess_ns, 0),
        )
        times = self._times
        observed_ns = np.fmax.reduce(times["step"] - times.total(PAUSES), axis=1)
        observed_ns = observed_ns - np.fmin.reduce(times["transfer"], axis=1)
        slowest_ns, others_ns = self._slowest_and_others_ns(mended_ns + excess_ns)
        # One microbatch passes every stage, and the rest follow at the pace of the slowest.
        # Where microbatches are not traced one by one, the step's length says how many there are.
        fitted = ((observed_ns - slowest_ns) / others_ns.clip(min=1)).clip(0, 1)
        in_bubble = np.where(self._microbatches > 1, 1 / self._microbatches, fitted)
        real_ns = slowest_ns + others_ns * in_bubble

        slowest_ns, others_ns = self._slowest_and_others_ns(mended_ns)
        return np.asarray(np.fmin(real_ns, observed_ns) - (slowest_ns + others_ns * in_bubble))

    def _slowest_and_others_ns(self, own_ns: Array) -> tuple[Array, Array]:
        """By step, the time of the slowest stage, and that of the others together."""
        by_stage_ns = np.array([own_ns[:, stage].max(axis=1) for stage in self._stages])
        slowest_ns = by_stage_ns.max(axis=0)
        return slowest_ns, by_stage_ns.sum(axis=0) - slowest_ns
