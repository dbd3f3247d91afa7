"""Ticks to nanoseconds: exact for any 64-bit counter, and vectorised."""

from fractions import Fraction

import numpy as np

from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.rows import Array, sum_overflows

# Below these the float estimate is off by under 2^12, so its remainder fits in 63 bits.
# Anything larger takes the slow path, with Python's integers.
_FAST_RATE_LIMIT = 1 << 50
_FAST_ELAPSED_LIMIT_NS = 2.0**61
_FAST_ANCHOR_LIMIT_NS = 1 << 62
_INT64_RANGE = range(-(1 << 63), 1 << 63)
# Below this a float's five roundings add up to less than 2^-10 ns.
_FLOAT_ELAPSED_LIMIT_NS = 2.0**40
_FLOAT_SURE_WITHIN_NS = 0.5 - 2.0**-10


def to_unix_ns(ticks: Array, anchors: Array, anchor_rows: Array, origins_ns: Array) -> Array:
    """Converts each tick exactly, by its row of the anchors and its stream's origin.

    Most ticks are near their anchor, where a float is exact unless it is very near a half.
    Raises BadRecord past the range of int64.
    """
    anchor_rows = anchor_rows.astype(np.intp)
    anchor_ticks = anchors["tick"].take(anchor_rows)
    monotonic_ns = anchors["monotonic_ns"].take(anchor_rows)
    if sum_overflows(origins_ns, monotonic_ns):
        raise BadRecord("an anchor is outside the years 1678 to 2262")
    anchor_ns = origins_ns + monotonic_ns

    elapsed_ticks = (ticks - anchor_ticks).view(np.int64)
    estimate_ns = elapsed_ticks * (anchors["rate_ns"] / anchors["rate_ticks"]).take(anchor_rows)
    rounded_ns = np.rint(estimate_ns.clip(-_FLOAT_ELAPSED_LIMIT_NS, _FLOAT_ELAPSED_LIMIT_NS))
    ns: Array = anchor_ns + rounded_ns.astype(np.int64)

    is_unsure = np.abs(estimate_ns - rounded_ns) >= _FLOAT_SURE_WITHIN_NS  # or it was clipped
    is_unsure |= (elapsed_ticks < 0) != (ticks < anchor_ticks)  # The difference has overflowed.
    is_unsure |= (anchor_ns >= _FAST_ANCHOR_LIMIT_NS) | (anchor_ns <= -_FAST_ANCHOR_LIMIT_NS)
    unsure = np.flatnonzero(is_unsure)
    if len(unsure):
        rates = (anchors[name].take(anchor_rows[unsure]) for name in ("rate_ns", "rate_ticks"))
        ns[unsure] = to_ns(ticks[unsure], anchor_ticks[unsure], anchor_ns[unsure], *rates)
    return ns


def to_ns(
    ticks: Array, anchor_ticks: Array, anchor_ns: Array, rate_ns: Array, rate_ticks: Array
) -> Array:
    """Returns `anchor_ns + (ticks - anchor_ticks) * rate_ns / rate_ticks`, rounded half to even.

    The product overflows 64 bits after two seconds at 3 GHz, and a float has only 53. So a float
    estimates the quotient, and the remainder, which wrapping arithmetic gives exactly, corrects it.
    `anchor_ns` is int64 and the rest are uint64. Raises BadRecord past the range of int64.
    """
    elapsed_ticks = (ticks - anchor_ticks).view(np.int64)
    factor = rate_ns.view(np.int64)
    divisor = rate_ticks.view(np.int64)
    estimate_ns = elapsed_ticks * (factor / divisor)

    is_slow = (elapsed_ticks < 0) != (ticks < anchor_ticks)  # The difference has overflowed.
    is_slow |= (rate_ns | rate_ticks) >= _FAST_RATE_LIMIT
    is_slow |= np.abs(estimate_ns) >= _FAST_ELAPSED_LIMIT_NS
    is_slow |= (anchor_ns >= _FAST_ANCHOR_LIMIT_NS) | (anchor_ns <= -_FAST_ANCHOR_LIMIT_NS)
    if is_slow.any():  # These rows are overwritten below, and only have to be harmless until then.
        estimate_ns[is_slow] = 0
        divisor = np.where(is_slow, 1, divisor)

    quotient = estimate_ns.astype(np.int64)
    correction, remainder = np.divmod(elapsed_ticks * factor - quotient * divisor, divisor)
    ns: Array = anchor_ns + quotient + correction
    # Above a half it rounds up, and at exactly a half only from an odd number.
    rounds_up = 2 * remainder + (ns & 1) > divisor
    ns += rounds_up

    for row in np.flatnonzero(is_slow).tolist():
        rate = Fraction(int(rate_ns[row]), int(rate_ticks[row]))
        elapsed_ns = (int(ticks[row]) - int(anchor_ticks[row])) * rate
        exact_ns = round(int(anchor_ns[row]) + elapsed_ns)
        if exact_ns not in _INT64_RANGE:
            raise BadRecord(f"tick {ticks[row]} is outside the years 1678 to 2262")
        ns[row] = exact_ns
    return ns
