"""Which ranks pause training, and how long steps take without their pauses."""

import numpy as np

from ticktrace_analysis.model.arrays import median
from ticktrace_analysis.model.grid import Grid
from ticktrace_analysis.model.step_times import PAUSES, StepTimes
from ticktrace_schemas.rows import Array

MIN_PAUSE_NS = 5e6  # A shorter one is no overhead, however short the steps are.
_MIN_SHARE_OF_LONGEST = 0.5  # A rank that pauses for less than this mostly waits for the others.


def pausing_ranks(times: StepTimes, part: str) -> list[int]:
    """The ranks that spend about as much time in this pause as any does."""
    by_rank = np.nansum(times[part], axis=0)
    ranks: list[int] = times.ranks[_is_pausing(by_rank)].tolist()
    return ranks


def few_generate(rollout_ns: Array) -> Array:
    """By step, whether at most half of its ranks have a rollout."""
    return np.asarray((rollout_ns > 0).sum(axis=1) <= (rollout_ns == 0).sum(axis=1))


def _is_pausing(paused_ns: Array) -> Array:
    """Its last axis has the ranks."""
    longest_ns = np.fmax.reduce(paused_ns, axis=-1, initial=0, keepdims=True)
    return np.asarray((paused_ns > 0) & (paused_ns >= _MIN_SHARE_OF_LONGEST * longest_ns))


class Pauses:
    """Follows an attempt's pauses. It is given the steps in their order, some at a time."""

    def __init__(self) -> None:
        self.last_ranks: dict[str, list[int]] = {}  # by part: those that paused for it last
        self._paused_in_last_step = np.zeros(0, np.int64)  # ranks
        self._generated_in_last_step = True  # Nothing is known of the time before the first.

    def take_lone_rollouts(self, grid: Grid, ns_by_part: dict[str, Array]) -> None:
        """Counts as evaluation what few ranks generate now and then, such as samples to look at."""
        if "rollout" not in ns_by_part:
            self._generated_in_last_step = False
            return
        rollout_ns = grid.lay_out(ns_by_part["rollout"])
        generates = np.asarray((rollout_ns > 0).any(axis=1))
        generated_before = np.append(self._generated_in_last_step, generates[:-1])
        self._generated_in_last_step = bool(generates[-1])
        is_evaluation = generates & ~generated_before & few_generate(rollout_ns)
        moved_ns = ns_by_part["rollout"] * is_evaluation[grid.row]
        ns_by_part["rollout"] = ns_by_part["rollout"] - moved_ns
        ns_by_part["evaluation"] = ns_by_part.get("evaluation", 0) + moved_ns

    def step_ns_without(self, ranks: Array, layers: dict[str, Array]) -> Array:
        """The job's time for each of these steps, without pauses and without the waits for them.

        The other ranks wait for a pause in its step or in the next. So in those two steps, only
        the ranks that paused show how long training took.
        """
        pause_layers = [layers[name] for name in (*PAUSES, "capture") if name in layers]
        if not pause_layers and not len(self._paused_in_last_step):
            return np.asarray(np.maximum(median(layers["step"]), 1), np.float64)
        paused_ns = sum(pause_layers, layers["step"] * 0)
        step_ns = layers["step"] - paused_ns
        pauses = _is_pausing(paused_ns)
        paused_before = np.vstack([np.isin(ranks, self._paused_in_last_step), pauses[:-1]])
        self._paused_in_last_step = ranks[pauses[-1]]

        typical_ns = median(step_ns)
        for has_paused in (pauses, paused_before):
            rows = np.flatnonzero(has_paused.any(axis=1))
            of_pausing_ns = median(np.where(has_paused[rows], step_ns[rows], np.nan))
            typical_ns[rows] = np.fmin(typical_ns[rows], of_pausing_ns)
        return np.asarray(np.maximum(typical_ns, 1), np.float64)

    def note_ranks(self, times: StepTimes) -> None:
        """Remembers who pauses in these steps, for when they are no longer kept."""
        for part in PAUSES:
            if times.longest(part).max() >= MIN_PAUSE_NS:
                self.last_ranks[part] = pausing_ranks(times, part)
