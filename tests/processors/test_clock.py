from fractions import Fraction
from math import gcd

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ticktrace_processors.clock import to_unix_ns
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.rows import ANCHOR

u64 = st.integers(0, 2**64 - 1)
rates = st.integers(1, 2**64 - 1) | st.integers(1, 2**50) | st.integers(1, 4)
EPOCH = 1_800_000_000 * 10**9


def convert(ticks, *lines):
    anchors = np.zeros(len(ticks), ANCHOR)
    for name, values in zip(("tick", "monotonic_ns", "rate_ns", "rate_ticks"), lines, strict=True):
        anchors[name] = np.array(values, ANCHOR[name])
    rows = np.arange(len(ticks))
    return to_unix_ns(np.array(ticks, np.uint64), anchors, rows, np.zeros_like(rows)).tolist()


def oracle(tick, anchor_tick, anchor_ns, rate_ns, rate_ticks):
    return round(anchor_ns + (tick - anchor_tick) * Fraction(rate_ns, rate_ticks))


@settings(max_examples=1000)
@given(u64, u64, st.integers(-(2**63), 2**63 - 1), rates, rates)
@example(2**64 - 1, 0, 0, 1, 3)
@example(0, 2**64 - 1, EPOCH, 1, 3)
@example(2**63, 0, 0, 1, 2)
@example(0, 2**63, 0, 1, 2)
def test_conversion_equals_exact_fractions_for_any_counter(tick, anchor, anchor_ns, ns, ticks):
    expected = oracle(tick, anchor, anchor_ns, ns, ticks)
    columns = [tick], [anchor], [anchor_ns], [ns], [ticks]
    if -(2**63) <= expected < 2**63:
        assert convert(*columns) == [expected]
    else:
        with pytest.raises(BadRecord, match="outside the years"):
            convert(*columns)


@pytest.mark.parametrize("bits", [8, 33, 41, 48, 58, 62])
def test_a_machine_up_for_years_converts_exactly_at_any_distance_from_its_anchor(bits):
    random, size = np.random.default_rng(bits), 10_000
    anchors = 2**63 + random.integers(2**62, size=size, dtype=np.uint64)
    ticks = anchors + random.integers(-(2**bits), 2**bits, size=size).view(np.uint64)
    rate_ticks = random.integers(4, 2 ** random.integers(3, 51, size), dtype=np.uint64)
    rate_ns = rate_ticks // random.integers(2, 5, size, dtype=np.uint64)
    columns = [c.tolist() for c in (ticks, anchors, EPOCH + np.arange(size), rate_ns, rate_ticks)]
    assert convert(*columns) == [oracle(*row) for row in zip(*columns, strict=True)]


def test_halves_round_to_the_even_nanosecond():
    ticks = [7, 9, 11, 13, 11]
    assert convert(ticks, [10] * 5, [0, 0, 0, 0, 1], [1] * 5, [2] * 5) == [-2, 0, 0, 2, 2]


@pytest.mark.parametrize("bits", [20, 39, 40, 41, 47])
def test_a_time_that_is_a_hair_from_a_half_rounds_to_its_own_side(bits):
    random = np.random.default_rng(bits)
    rows = []
    for rate_ticks in (2 * random.integers(2**bits, 2 ** (bits + 1), 500) + 1).tolist():
        rate_ns = rate_ticks // 2
        for remainder in (rate_ticks // 2, rate_ticks // 2 + 1):
            rate_ns -= 1
            if gcd(rate_ns, rate_ticks) == 1:
                tick = remainder * pow(rate_ns, -1, rate_ticks) % rate_ticks
                rows.append((tick, 0, EPOCH, rate_ns, rate_ticks))
    assert convert(*zip(*rows, strict=True)) == [oracle(*row) for row in rows]


def test_a_stated_frequency_gives_mindspores_own_result():
    rate = 1000 / Fraction("2445.405920")
    line = [3099590845910], [1798199007215130258], [rate.numerator], [rate.denominator]
    assert convert([3099592779500], *line) == [1798199007215920961]
