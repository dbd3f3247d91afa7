import numpy as np
import pytest

from ticktrace._shared import layout
from ticktrace_processors.clock import to_ns
from ticktrace_shipper import anchors
from ticktrace_shipper.anchors import RING_ANCHOR, Anchors, TickCounter

SECOND, EPOCH, TICKS_PER_NS = 10**9, 1_800_000_000 * 10**9, 3


class Host(TickCounter):
    """A machine that has been up for five years, whose clocks the test moves."""

    def __init__(self):
        self.ns = 5 * 365 * 86400 * SECOND
        self.tick, self.wall, self.ticks_per_ns = self.ns * TICKS_PER_NS, EPOCH, TICKS_PER_NS
        self.table = np.zeros(layout.ANCHOR_COUNT, RING_ANCHOR)
        self.table[0] = (0, *self.read())
        self.anchors = Anchors(self.table, self.table.copy(), self)

    def read(self):
        return self.tick, self.ns, self.wall

    def measure(self):
        pass

    def wait(self, ns, jitter=0):
        self.tick += ns * TICKS_PER_NS + jitter
        self.ns, self.wall = self.ns + ns, self.wall + ns
        return self.tick

    def times(self, start, end):
        ticks = np.array([start, end], np.uint64)
        last = self.anchors.locate(ticks[1:])
        first = self.anchors.locate(ticks[:1], (last, ticks[1:]))
        lines = anchors.lines(self.anchors.in_order, np.r_[first, last])
        base = lines["monotonic_ns"] + self.anchors.origin_ns
        rates = lines["rate_ns"].copy(), lines["rate_ticks"].copy()
        return [ns - EPOCH for ns in to_ns(ticks, lines["tick"].copy(), base, *rates).tolist()]


def test_the_start_of_an_hour_old_span_keeps_its_nanosecond_through_pruning_and_a_restart():
    host, jitter = Host(), np.random.default_rng(0).integers(-150, 150, 3600).tolist()
    for second, noise in enumerate(jitter):
        if second == 10:
            start = host.wait(SECOND // 3)
        host.wait(SECOND, noise)
        host.anchors.extend(rebooted=False)
        if second == 10:
            first = host.times(start, start)
        host.anchors.prune([start] if second >= 10 else [])
    host.anchors = Anchors(host.table, host.table.copy(), host)
    assert host.times(start, host.tick)[0] == first[0]
    assert np.count_nonzero(host.table["monotonic_ns"]) < 600


@pytest.mark.parametrize("step", [600 * SECOND, -600 * SECOND])
def test_a_step_of_the_wall_clock_changes_no_time(step):
    host = Host()
    start = host.wait(SECOND)
    host.wall += step
    end = host.wait(SECOND)
    host.anchors.extend(rebooted=False)
    assert host.times(start, end) == [SECOND, 2 * SECOND]


@pytest.mark.parametrize("new_tick", [0, 10**12, 2**63 + 5])
def test_a_counter_that_jumps_starts_a_segment_and_durations_stay_right(new_tick):
    host = Host()
    old_start = host.wait(SECOND)
    host.anchors.extend(rebooted=False)
    start = host.wait(SECOND // 4)
    host.tick = new_tick
    end = host.wait(SECOND // 2)
    host.wait(SECOND // 4)
    host.anchors.extend(rebooted=False)
    later = host.wait(SECOND)
    host.anchors.extend(rebooted=False)
    assert host.times(start, end) == [1_250_000_000, 1_750_000_000]
    assert host.times(old_start, later) == [SECOND, 3 * SECOND]


def test_a_ring_from_before_a_reboot_is_timed_by_the_counters_rate():
    host = Host()
    start, end = host.wait(SECOND), host.wait(SECOND)
    host.wait(60 * SECOND)
    host.tick, host.ns = 10 * SECOND * TICKS_PER_NS, 10 * SECOND
    host.anchors.extend(rebooted=True)
    assert host.times(start, end) == [SECOND, 2 * SECOND]
