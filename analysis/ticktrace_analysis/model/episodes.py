"""When a loss of time counts: once it has held, or keeps coming back."""

from dataclasses import dataclass

import numpy as np

from ticktrace_schemas.rows import Array

WARNING, CRITICAL = 0.10, 0.20  # shares of the job's time
HELD_STEPS = 20
LEAST_NS = 1e6  # Less is the scheduler's noise, whatever share of a step it is.
_LEAST_STALLS, _LEAST_IN_CAPTURE_NS, _LAPSE_STEPS = 4, 50e6, 5


@dataclass(frozen=True, eq=False)
class Episode:
    at: Array  # the places of its steps
    share: float  # of their time, that was lost
    lost_ns: float
    holds: bool  # It lasts to the newest step.
    hits: Array  # the places of those that lost any time to speak of
    pattern: str  # "steady", "recurring", or "capture" for fewer steps than it has to hold


def find(lost: Array, step_ns: Array, is_capture: bool) -> Episode | None:
    return held(lost, step_ns, is_capture) or (None if is_capture else recurring(lost, step_ns))


def held(lost: Array, step_ns: Array, is_capture: bool) -> Episode | None:
    return _in_capture(lost, step_ns) if is_capture else steady(lost, step_ns)


def shares(lost: Array, step_ns: Array) -> Array:
    """`lost` is by step, or by rank and step."""
    return np.where(lost >= LEAST_NS, lost / step_ns, 0)


def steady(lost: Array, step_ns: Array) -> Episode | None:
    """Stretches in which the median step loses WARNING, and four in five lose half of that."""
    share, chosen = shares(lost, step_ns), np.zeros(len(lost), bool)
    rest = [(0, len(lost))]
    while rest:
        first, last = rest.pop()
        if last - first < HELD_STEPS:
            continue
        stretches = [
            _best(np.where(share[first:last] >= level, 1, -4), first)
            for level in (WARNING / 2, WARNING)
        ]
        long = [(a, b) for a, b in stretches if b - a >= HELD_STEPS]
        found = next(((a, b) for a, b in long if np.median(share[a:b]) >= WARNING), None)
        if found:
            chosen[slice(*found)] = True
        if long:
            rest += (first, (found or long[0])[0]), ((found or long[0])[1], last)
    if not len(at := np.flatnonzero(chosen)):
        return None
    holds = len(lost) - at[-1] <= _LAPSE_STEPS
    return _episode(lost, step_ns, at, float(np.median(share[at])), holds, "steady")


def recurring(lost: Array, step_ns: Array) -> Episode | None:
    """Stalls that cost WARNING of a stretch, without any one of them making the case."""
    is_hit = shares(lost, step_ns) >= WARNING
    if is_hit.sum() < _LEAST_STALLS:
        return None
    lost = np.where(is_hit, lost, 0)
    capped = np.minimum(lost, 2 * np.median(lost[is_hit]))
    first, last = _best(capped - WARNING * (step_ns - lost + capped), 0)
    hits = first + np.flatnonzero(is_hit[first:last])
    if len(hits) < _LEAST_STALLS or last - first < HELD_STEPS:
        return None
    if (longest_gap := int(np.diff(hits).max())) > (last - first) / 2:
        return None
    at = np.arange(max(first - longest_gap + 1, 0), last)  # whole periods
    if (share := float(lost[at].sum() / step_ns[at].sum())) < WARNING:
        return None
    holds = len(lost) - last <= max(2 * longest_gap, _LAPSE_STEPS)
    return _episode(lost, step_ns, np.arange(first, last), share, holds, "recurring")


def _in_capture(lost: Array, step_ns: Array) -> Episode | None:
    """One stall that costs WARNING of it, or a loss of that much in nearly every step."""
    is_hit, whole_ns = shares(lost, step_ns) >= WARNING, step_ns.sum()
    is_steady = is_hit.mean() >= 0.8 and lost[is_hit].sum() >= _LEAST_IN_CAPTURE_NS
    stalls = lost >= max(WARNING * whole_ns, _LEAST_IN_CAPTURE_NS)
    is_steady &= lost.max() < lost[is_hit].sum() / 2 or len(lost) <= 2
    at = np.flatnonzero(is_hit if is_steady else stalls)
    share = float(lost[at].sum() / whole_ns)
    return _episode(lost, step_ns, at, share, True, "capture") if share >= WARNING else None


def _episode(
    lost: Array, step_ns: Array, at: Array, share: float, holds: bool, pattern: str
) -> Episode:
    hits = at[shares(lost[at], step_ns[at]) >= WARNING / 2]
    return Episode(at, min(share, 1), float(lost[hits].sum()), bool(holds), hits, pattern)


def _best(scores: Array, offset: int) -> tuple[int, int]:
    """The half-open stretch with the greatest sum."""
    sums = np.r_[0, np.cumsum(scores)]
    last = int(np.argmax(sums - np.minimum.accumulate(sums)))
    return offset + last - int(np.argmin(sums[last::-1])), offset + last
