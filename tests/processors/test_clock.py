from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ticktrace_processors.clock import to_ns
from ticktrace_schemas.errors import BadRecord

u64 = st.integers(0, 2**64 - 1)
rates = st.integers(1, 2**64 - 1) | st.integers(1, 2**50) | st.integers(1, 4)
EPOCH = 1_800_000_000 * 10**9


def convert(*columns):
    kinds = (np.uint64, np.uint64, np.int64, np.uint64, np.uint64)
    return to_ns(*(np.array(c, kind) for c, kind in zip(columns, kinds, strict=True))).tolist()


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


@pytest.mark.parametrize("bits", [8, 33, 48, 58, 62])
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


def test_a_stated_frequency_gives_mindspores_own_result():
    rate = 1000 / Fraction("2445.405920")
    line = [3099590845910], [1798199007215130258], [rate.numerator], [rate.denominator]
    assert convert([3099592779500], *line) == [1798199007215920961]
