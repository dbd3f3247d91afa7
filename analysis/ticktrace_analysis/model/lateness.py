"""How much later than its peers each rank is in each step, and in which phase.

Ranks that wait for each other have the same step time. So the rank that waits least is the one
with the most time of its own, which can be compared without any agreement between clocks.
A rank that is a pipeline's stage by itself has no peers, and is compared with its own past.

Steps and ranks here are indexes: the rows and columns of a `StepTimes`.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import mean, median, noise, quantile
from ticktrace_analysis.model.early_pace import EarlyPace
from ticktrace_analysis.model.episodes import CRITICAL_SHARE, MIN_STEPS, WARNING_SHARE, Episode
from ticktrace_analysis.model.pauses import few_generate
from ticktrace_analysis.model.step_times import OWN_PARTS, PAUSES, WORK, StepTimes
from ticktrace_schemas.rows import Array

_MIN_DEVIATIONS = 2  # beyond the greatest lateness that noise alone would give


class LatenessStats(NamedTuple):
    """A late rank beside its peers, as means over some steps."""

    late_ms: float
    phase_ms: float
    peers_phase_ms: float
    wait_ms: float
    peers_wait_ms: float
    transfer_ms: float


class LateRanks(NamedTuple):
    """Ranks that are late in the same phase at the same time."""

    phase: str
    ranks: list[int]
    latest: int  # the one that loses the greatest share
    episode: Episode  # that one's


class _Bout(NamedTuple):
    rank: int
    episode: Episode


class Lateness:
    """Each rank's own time beyond that of its peers. Arrays are nanoseconds by step and rank."""

    def __init__(self, times: StepTimes, peers: list[Array], early_pace: EarlyPace) -> None:
        self._times = times
        self._early_pace = early_pace
        lone = [ranks for ranks in peers if len(ranks) == 1 and len(peers) > 1]
        self._lone_ranks = np.concatenate([np.zeros(0, int), *lone])
        self._own_parts = {part: times[part] for part in OWN_PARTS}
        # A rank that generates for the others has more work than they have, and is not late.
        lone_rollout_ns = np.nan_to_num(times["rollout"]) * few_generate(times["rollout"])[:, None]
        self._own_parts["rollout"] = times["rollout"] - lone_rollout_ns
        self._own_ns: Array = np.asarray(sum(self._own_parts.values()))
        self._baselines = [(ranks, self._baseline_ranks(ranks)) for ranks in peers]
        self.late_ns = self._beyond_peers(self._own_ns)

        # Where no collective is traced, the wait hides in a later phase of the ranks that wait.
        is_untraced = ~(times.total(("wait", "transfer")) > times["worker_wait"]).any(axis=0)
        if is_untraced.any():
            by_phase = {phase: self._own_parts[phase] for phase in WORK}
            # The optimizer needs the gradients, so it is where a job blocks that only queues them.
            by_phase["optimizer"] = np.where(times["overlapped"] > 0, 0, times["optimizer"])
            elapsed_ns = np.cumsum(list(by_phase.values()), axis=0)
            max_lag_ns = np.max([self._beyond_peers(ns) for ns in elapsed_ns], axis=0)
            # A rank whose collectives stay open longer than its peers' may be waiting for them.
            max_lag_ns -= self._beyond_peers(times["overlapped"]).clip(min=0)
            late_ns = np.maximum(max_lag_ns, self.late_ns)
            late_ns -= np.minimum(late_ns.clip(min=0), _held_up_ns(times, lone_rollout_ns))
            self.late_ns[:, is_untraced] = late_ns[:, is_untraced]
        elif len(self._lone_ranks):
            self.late_ns[:, self._lone_ranks] = self._beyond_past(OWN_PARTS)

    @property
    def late_with_gc_ns(self) -> Array:
        """`late_ns`, and the garbage collection that a rank has beyond its peers."""
        return np.asarray(self.late_ns + self._beyond_peers(self._times["gc"]))

    @cached_property
    def significant_ns(self) -> Array:
        """`late_ns` where that is well above the normal spread between ranks, and 0 elsewhere."""
        deviation = noise(self._own_ns - quantile(self._own_ns, 0.1, axis=0))
        expected_max = np.sqrt(2 * np.log(len(self._times.ranks)))  # of so many normal values
        threshold = (expected_max + _MIN_DEVIATIONS) * deviation
        return np.where(self.late_ns > threshold, self.late_ns, 0)

    def phase(self, steps: Array, ranks: Array | int) -> str:
        """The phase with the most lateness in these steps, of one rank or of one for each step."""
        return max(OWN_PARTS, key=lambda part: float(mean(self._by_phase[part][steps, ranks])))

    def stats(self, steps: Array, ranks: Array | int, phase: str) -> LatenessStats:
        """The means over these steps, of one rank or of one for each step."""

        def average(ns: Array) -> float:
            return float(mean(ns[steps, ranks]))

        phase_ns = average(self._times[phase])
        means_ns = {
            "late_ms": average(self.late_ns),
            "phase_ms": phase_ns,
            "peers_phase_ms": phase_ns - average(self._by_phase[phase]),
            "wait_ms": average(self._times["wait"]),
            "peers_wait_ms": average(self._peers_wait_ns),
            "transfer_ms": average(self._times["transfer"]),
        }
        return LatenessStats(**{name: round(ns / 1e6, 2) for name, ns in means_ns.items()})

    def find_late_ranks(self, is_short_run: bool) -> list[LateRanks]:
        """The ranks that are late step after step."""
        step_ns = self._times.step_ns
        by_phase: dict[str, list[_Bout]] = defaultdict(list)
        for rank in self._often_late(is_short_run).tolist():
            late_ns = self.late_ns[:, rank]
            episode = episodes.find_lasting(late_ns, step_ns, is_short_run)
            for bout in episodes.bouts(episode, late_ns, step_ns) if episode else ():
                by_phase[self.phase(bout.affected, rank)].append(_Bout(rank, bout))

        # Along a pipeline, a rank inherits lateness in waits that may not be traced.
        is_pipeline = len(self._baselines) > 1
        if is_pipeline and by_phase.keys() - {"other"}:
            by_phase.pop("other", None)

        late_ranks = []
        for phase, bouts in by_phase.items():
            for together in _simultaneous(bouts):
                latest = max(together, key=lambda bout: bout.episode.share)
                ranks = sorted({bout.rank for bout in together})
                late_ranks.append(LateRanks(phase, ranks, *latest))
        return late_ranks

    def _often_late(self, is_short_run: bool) -> Array:
        """The ranks that could have an episode. It is far quicker than looking for one in each."""
        is_late = episodes.lost_shares(self.late_ns.T, self._times.step_ns) >= WARNING_SHARE
        if is_short_run:
            return np.flatnonzero(is_late.any(axis=1))
        counts = np.pad(np.cumsum(is_late, axis=1), ((0, 0), (1, 0)))
        in_window: Array = counts[:, MIN_STEPS:] - counts[:, :-MIN_STEPS]
        return np.flatnonzero((in_window >= MIN_STEPS // 3).any(axis=1))

    def _baseline_ranks(self, peers: Array) -> Array:
        """The peers that the others are measured against: all, or the fast if most are slow."""
        recent = slice(-MIN_STEPS, None)
        own_ns = median(self._own_ns[recent, peers], axis=0)
        wait_ns = median(self._times["wait"][recent, peers], axis=0)
        fast_ns = quantile(own_ns, 0.25)
        usual_ns = median(own_ns)
        is_fast = own_ns < (fast_ns + usual_ns) / 2
        critical_ns = CRITICAL_SHARE * np.median(self._times.step_ns[recent])
        if usual_ns - fast_ns >= critical_ns and wait_ns[is_fast].min() >= critical_ns:
            return np.asarray(peers[is_fast])
        return peers

    def _beyond_peers(self, ns: Array) -> Array:
        excess_ns = np.zeros_like(ns)
        for peers, baseline in self._baselines:
            excess_ns[:, peers] = ns[:, peers] - median(ns[:, baseline])[:, None]
        return np.nan_to_num(excess_ns)

    def _beyond_past(self, parts: Sequence[str]) -> Array:
        """For the ranks without peers, how much more these parts have grown than most ranks'."""
        early_ns = self._early_pace.of(parts, self._times.ranks)
        now_ns = np.asarray(sum(self._own_parts[part] for part in parts))
        common_growth = median(now_ns / np.where(early_ns > 0, early_ns, np.nan))
        expected_ns = early_ns * np.fmax(common_growth, 1)[:, None]
        return np.asarray(np.nan_to_num(now_ns - expected_ns)[:, self._lone_ranks])

    @cached_property
    def _by_phase(self) -> dict[str, Array]:
        by_phase = {part: self._beyond_peers(ns) for part, ns in self._own_parts.items()}
        if len(self._lone_ranks):
            for part, ns in by_phase.items():
                ns[:, self._lone_ranks] = self._beyond_past([part])
        return by_phase

    @cached_property
    def _peers_wait_ns(self) -> Array:
        """For each rank, the upper median of its peers' waits."""
        wait_ns = self._times["wait"]
        return np.asarray(wait_ns + self._beyond_peers(-wait_ns))


def _held_up_ns(times: StepTimes, lone_rollout_ns: Array) -> Array:
    """For how long each rank may wait for the pauses of others, of this step and the last."""
    paused_ns = np.nan_to_num(times.total((*PAUSES, "worker_wait"))) + lone_rollout_ns
    beyond_own_ns = paused_ns.max(axis=1, keepdims=True) - paused_ns
    return np.asarray(beyond_own_ns + np.pad(beyond_own_ns[:-1], ((1, 0), (0, 0))))


def _simultaneous(bouts: list[_Bout]) -> list[list[_Bout]]:
    """Groups the bouts that lie mostly within a costlier one."""
    groups: list[list[_Bout]] = []
    for bout in sorted(bouts, key=lambda bout: -bout.episode.lost_ns):
        for group in groups:
            costliest = group[0].episode
            is_within = np.isin(bout.episode.steps, costliest.steps).mean() > 0.5
            if is_within and costliest.holds == bout.episode.holds:
                group.append(bout)
                break
        else:
            groups.append([bout])
    return groups
