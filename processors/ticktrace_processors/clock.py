"""Ticks to nanoseconds: exact for any 64-bit counter, and vectorised."""

from fractions import Fraction

import numpy as np

from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.rows import Array

# Below these the float estimate is off by under 2^12, so its remainder fits in 63 bits.
# Anything larger takes Python's integers.
_FAST_RATE, _FAST_TERM, _FAST_ANCHOR = 1 << 50, 2.0**61, 1 << 62


def to_ns(
    ticks: Array, anchor_ticks: Array, anchor_ns: Array, rate_ns: Array, rate_ticks: Array
) -> Array:
    """`anchor_ns + (ticks - anchor_ticks) * rate_ns / rate_ticks`, rounded half to even.

    The product overflows 64 bits after two seconds at 3 GHz, and a float has only 53. So a float
    estimates the quotient, and the remainder, which wrapping arithmetic gives exactly, corrects it.
    `anchor_ns` is int64 and the rest are uint64. Raises BadRecord past the range of int64.
    """
    delta = (ticks - anchor_ticks).view(np.int64)
    factor, divisor = rate_ns.view(np.int64), rate_ticks.view(np.int64)
    estimate = delta * (factor / divisor)
    slow = (delta < 0) != (ticks < anchor_ticks)
    slow |= ((rate_ns | rate_ticks) >= _FAST_RATE) | (np.abs(estimate) >= _FAST_TERM)
    slow |= (anchor_ns >= _FAST_ANCHOR) | (anchor_ns <= -_FAST_ANCHOR)
    if slow.any():
        estimate[slow], divisor = 0, np.where(slow, 1, divisor)

    quotient = estimate.astype(np.int64)
    correction, remainder = np.divmod(delta * factor - quotient * divisor, divisor)
    ns: Array = anchor_ns + quotient + correction
    ns += 2 * remainder + (ns & 1) > divisor

    for at in np.flatnonzero(slow).tolist():
        elapsed = (int(ticks[at]) - int(anchor_ticks[at])) * int(rate_ns[at])
        exact = round(int(anchor_ns[at]) + Fraction(elapsed, int(rate_ticks[at])))
        if not -(1 << 63) <= exact < 1 << 63:
            raise BadRecord(f"tick {ticks[at]} is outside the years 1678 to 2262")
        ns[at] = exact
    return ns
