"""How much later than its peers each rank is in each step, and in which phase.

Ranks that wait for each other have the same step time. So the rank that waits least is the one
with the most time of its own, which can be compared without any agreement between clocks.
"""

from functools import cached_property

import numpy as np

from ticktrace_analysis.model.arrays import mean, median, quantile, spread
from ticktrace_analysis.model.episodes import CRITICAL, HELD_STEPS
from ticktrace_analysis.model.step_times import WORK, StepTimes
from ticktrace_schemas.rows import Array

OWN = (*WORK, "other")
_STANDS_OUT = 2  # standard deviations beyond the greatest that noise would give


class Lateness:
    """Arrays are ns by step and rank."""

    def __init__(self, times: StepTimes, peers: list[Array]) -> None:
        self._times, self.own = times, times.total(OWN)
        self._peers = [(ranks, self._measure(ranks)) for ranks in peers]
        self.late = self.beyond_peers(self.own)
        # Where no collective is traced, the wait hides in a later phase of the ranks that wait.
        if (hidden := ~(times.total(("wait", "transfer")) > 0).any(axis=0)).any():
            so_far = np.cumsum([times[phase] for phase in WORK], axis=0)
            leads = np.max([self.beyond_peers(ns) for ns in so_far], axis=0)
            self.late[:, hidden] = np.maximum(leads, self.late)[:, hidden]

    def _measure(self, peers: Array) -> Array:
        """Those that the peers are measured by: all, unless most of them are the slow ones."""
        recent = slice(-HELD_STEPS, None)
        own, waits = (median(ns[recent, peers], axis=0) for ns in (self.own, self._times["wait"]))
        fast, usual = quantile(own, 0.25), median(own)
        is_fast = own < (fast + usual) / 2
        least = CRITICAL * np.median(self._times.step_ns[recent])
        return peers[is_fast] if usual - fast >= least and waits[is_fast].min() >= least else peers

    def beyond_peers(self, ns: Array) -> Array:
        beyond = np.zeros_like(ns)
        for peers, measure in self._peers:
            beyond[:, peers] = ns[:, peers] - median(ns[:, measure])[:, None]
        return np.nan_to_num(beyond)

    @property
    def late_with_collections(self) -> Array:
        return np.asarray(self.late + self.beyond_peers(self._times["gc"]))

    @cached_property
    def standing_out(self) -> Array:
        """`late`, where that is more than the ranks vary anyway."""
        noise = spread(self.own - quantile(self.own, 0.1, axis=0))
        greatest = np.sqrt(2 * np.log(len(self._times.ranks)))
        return np.where(self.late > (greatest + _STANDS_OUT) * noise, self.late, 0)

    def phase(self, steps: Array, ranks: Array | int) -> str:
        """That explains the most of the lateness at these places."""
        return max(OWN, key=lambda phase: float(mean(self._by_phase[phase][steps, ranks])))

    def evidence(self, steps: Array, ranks: Array | int, phase: str) -> dict[str, float]:
        own = float(mean(self._times[phase][steps, ranks]))
        beyond = float(mean(self._by_phase[phase][steps, ranks]))
        wait = self._times["wait"]
        values: dict[str, Array | float] = {
            "late_ms": mean(self.late[steps, ranks]),
            "phase_ms": own,
            "peers_phase_ms": own - beyond,
            "wait_ms": mean(wait[steps, ranks]),
            "peers_wait_ms": mean(self._longest_waits[steps, ranks]),
            "transfer_ms": mean(self._times["transfer"][steps, ranks]),
        }
        return {name: round(float(ns) / 1e6, 2) for name, ns in values.items()}

    @cached_property
    def _by_phase(self) -> dict[str, Array]:
        return {phase: self.beyond_peers(self._times[phase]) for phase in OWN}

    @cached_property
    def _longest_waits(self) -> Array:
        """The upper median of the peers."""
        wait = self._times["wait"]
        return np.asarray(wait + self.beyond_peers(-wait))
