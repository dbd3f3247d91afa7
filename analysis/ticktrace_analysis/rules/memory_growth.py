"""Memory that keeps growing, on the host or on the device, and when it will reach its limit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ticktrace_analysis.candidates import Candidate
from ticktrace_analysis.findings import Tier
from ticktrace_analysis.model.evidence.memory_use import MemoryCurve, MemoryUse
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import name_ranks, size, time_span
from ticktrace_schemas.rows import Array

_PIECES = 4  # of a stretch of time; the least use has to rise from each to the next
_STRETCHES = (0.8, 0.5, 0.25)  # the last so much of a job; the beginning is its warm-up
_MIN_PERIODS = 12
_MIN_RISE_OF_MEAN = 0.5  # A piece that rises by less has begun to level off.
_MIN_LAST_RISE_OF_FIRST = 0.7
_MIN_GROWTH_BYTES = 32e6
_MIN_GROWTH_SHARE = 0.02
# Until then it may be a cache that is filling, unless the limit is as near.
_MIN_SECONDS_LIVE = 600
_CRITICAL_SECONDS = 3600
_MAX_SECONDS = 30 * 24 * 3600  # A limit that is further away is no finding.

_ADVICE = {
    "host": "Look for what the loop keeps: a list of losses or batches, a cache without a bound, a"
    " dataset that its workers add to. `tracemalloc` or memray shows where it is allocated.",
    "device": "Look for tensors that the loop keeps, such as a loss that is summed without"
    " `.detach()` or `.item()`. `torch.cuda.memory._record_memory_history` shows where they arise.",
}


@dataclass(kw_only=True, eq=False)
class MemoryGrowth(Candidate):
    """Ranks whose memory grows. The figures are of the one that will reach its limit first."""

    kind = "memory_growth"
    tier = Tier.CONTEXT

    memory: str  # "host" or "device"
    bytes_per_second: float
    used_bytes: float
    limit_bytes: float  # 0 if that is not known
    seconds_left: float | None

    def summary(self, job: JobModel) -> str:
        summary = (
            f"the {self.memory} memory of {name_ranks(self.ranks)} grows by"
            f" {size(self.bytes_per_second * 60)} a minute"
        )
        if self.seconds_left is None:
            return summary
        will = "will reach" if job.attempt.state == "running" else "would have reached"
        left = time_span(self.seconds_left)
        return f"{summary}, and {will} the limit of {size(self.limit_bytes)} in {left}"

    def advice(self, job: JobModel) -> str:
        return _ADVICE[self.memory]

    def details(self, job: JobModel) -> list[str]:
        return [f"It has reached {size(self.used_bytes)}, and shows no sign of levelling off."]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        return {
            "memory": self.memory,
            "growth_bytes_per_second": round(self.bytes_per_second),
            "used_bytes": round(self.used_bytes),
            "limit_bytes": round(self.limit_bytes) or None,
            "seconds_to_limit": None if self.seconds_left is None else round(self.seconds_left),
        }


class _Growth(NamedTuple):
    """By rank. A rate of 0 is no growth."""

    bytes_per_second: Array
    pool_bytes_per_second: Array  # of all that shares its limit, such as other ranks
    first_period: Array


def detect(job: JobModel) -> Iterator[MemoryGrowth]:
    """Yields the growth of each kind of memory that goes on until the newest sample."""
    use = job.evidence(MemoryUse)
    for memory, whole_curve in use.curves.items():
        curve = whole_curve if job.attempt.state == "running" else _before_teardown(whole_curve)
        periods = int(np.flatnonzero((~np.isnan(curve.floors)).any(axis=0)).max(initial=-1)) + 1
        if periods < _MIN_PERIODS:
            continue
        growth = _find_growth(curve, periods, use.period_ns / 1e9)
        if not growth.bytes_per_second.any():
            continue
        seconds_left = _seconds_left(curve, growth)
        is_growing = (growth.bytes_per_second > 0) & ~(seconds_left > _MAX_SECONDS)
        if job.attempt.state == "running":
            seconds_seen = (periods - growth.first_period) * use.period_ns / 1e9
            is_growing &= (seconds_seen >= _MIN_SECONDS_LIVE) | (seconds_left < _MIN_SECONDS_LIVE)
        growing = np.flatnonzero(is_growing)
        if len(growing):
            order = np.lexsort((-growth.bytes_per_second[growing], seconds_left[growing]))
            worst = int(growing[order[0]])
            left = float(seconds_left[worst])
            yield MemoryGrowth(
                severity="critical" if left < _CRITICAL_SECONDS else "warning",
                ranks=use.ranks[growing].tolist(),
                phase=f"{memory} memory",
                since_ns=int(use.first_ns[worst] + growth.first_period[worst] * use.period_ns),
                memory=memory,
                bytes_per_second=float(growth.bytes_per_second[worst]),
                used_bytes=float(np.nanmax(curve.floors[worst])),
                limit_bytes=float(curve.limit_bytes[worst]),
                seconds_left=None if np.isnan(left) else left,
            )


def _before_teardown(curve: MemoryCurve) -> MemoryCurve:
    """Leaves out a rank's last period if memory fell in it, as it does when a script returns."""
    periods = np.arange(curve.floors.shape[1])
    is_known = ~np.isnan(curve.floors)
    last = (periods * is_known).max(axis=1, initial=0)
    previous = (periods * (is_known & (periods < last[:, None]))).max(axis=1, initial=0)
    ranks = np.arange(len(last))
    fell = ranks[curve.floors[ranks, last] < curve.floors[ranks, previous]]
    kept = MemoryCurve(*(each.copy() for each in curve))
    kept.floors[fell, last[fell]] = kept.pool_floors[fell, last[fell]] = np.nan
    kept.free_bytes[fell] = curve.limit_bytes[fell] - curve.pool_floors[fell, previous[fell]]
    return kept


def _find_growth(curve: MemoryCurve, periods: int, period_seconds: float) -> _Growth:
    """Takes the longest stretch in which a rank's floor rises evenly."""
    ranks = len(curve.floors)
    growth = _Growth(np.zeros(ranks), np.zeros(ranks), np.zeros(ranks, np.int64))
    for share in _STRETCHES:
        length = max(int(periods * share), _MIN_PERIODS) // _PIECES
        first = periods - length * _PIECES
        pieces = curve.floors[:, first:periods].reshape(ranks, _PIECES, length)
        lows = np.fmin.reduce(pieces, axis=2)
        low_periods = np.nan_to_num(pieces, nan=np.inf).argmin(axis=2) + length * np.arange(_PIECES)
        rises = np.diff(lows, axis=1)
        slopes = rises / np.diff(low_periods, axis=1)
        total = rises.sum(axis=1)
        is_growing = total >= np.maximum(_MIN_GROWTH_BYTES, _MIN_GROWTH_SHARE * lows[:, 0])
        is_growing &= slopes.min(axis=1) >= _MIN_RISE_OF_MEAN * slopes.mean(axis=1)
        is_growing &= slopes[:, -1] >= _MIN_LAST_RISE_OF_FIRST * slopes[:, 0]
        # The last piece's least use is from its beginning, so it may have levelled off since.
        newest = np.fmin.reduce(pieces[:, -1, length // 2 :], axis=1)
        is_growing &= newest - lows[:, -1] >= rises.mean(axis=1) / 8
        # The pages of a mapped file are resident too, but the kernel takes them back.
        pool_lows = np.fmin.reduce(
            curve.pool_floors[:, first:periods].reshape(pieces.shape), axis=2
        )
        is_growing &= ~(pool_lows[:, -1] - pool_lows[:, 0] < total / 2)
        is_new = is_growing & (growth.bytes_per_second == 0)
        # The first piece may be from before the growth began.
        seconds = (low_periods[:, -1] - low_periods[:, 1]) * period_seconds
        rate = (lows[:, -1] - lows[:, 1]) / seconds
        pool_rate = np.fmax(rate, (pool_lows[:, -1] - pool_lows[:, 1]) / seconds)
        growth.bytes_per_second[is_new] = rate[is_new]
        growth.pool_bytes_per_second[is_new] = pool_rate[is_new]
        growth.first_period[is_new] = first
    return growth


def _seconds_left(curve: MemoryCurve, growth: _Growth) -> Array:
    """By rank; NaN without a limit or growth."""
    rate = growth.pool_bytes_per_second
    is_known = (curve.limit_bytes > 0) & (rate > 0)
    return np.asarray(curve.free_bytes.clip(min=0) / np.where(is_known, rate, np.nan))
