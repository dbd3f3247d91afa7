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

    def __init__(self, times: StepTimes, stages: list[Array]) -> None:
        """`stages` has the ranks of each stage of a pipeline, or else one set of them all."""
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
        """It is the lesser of two estimates, since a schedule may hide a part of the bubble."""
        # Along a pipeline, waits that are not traced are `other`, and shrink with their cause.
        usual_other_ns = median(self._other_ns)[:, None]
        mended_ns = np.minimum(
            self._busy_ns + self._other_ns - excess_ns,
            self._busy_ns + usual_other_ns - np.minimum(excess_ns, 0),
        )
        ideal_ns = self._makespan_ns(mended_ns)
        by_schedule_ns = self._makespan_ns(mended_ns + excess_ns) - ideal_ns

        times = self._times
        observed_ns = np.fmax.reduce(times["step"] - times.total(PAUSES), axis=1)
        transfer_ns = np.fmin.reduce(times["transfer"], axis=1)
        return np.asarray(np.fmin(by_schedule_ns, observed_ns - ideal_ns - transfer_ns))

    def _makespan_ns(self, own_ns: Array) -> Array:
        """One microbatch passes every stage, and the rest follow at the pace of the slowest."""
        by_stage_ns = np.array([own_ns[:, stage].max(axis=1) for stage in self._stages])
        microbatches = np.nan_to_num(median(self._times["forward_passes"])).clip(min=1)
        slowest_ns = by_stage_ns.max(axis=0)
        return np.asarray(slowest_ns + (by_stage_ns.sum(axis=0) - slowest_ns) / microbatches)
