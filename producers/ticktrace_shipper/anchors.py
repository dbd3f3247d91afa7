"""A ring's clock anchors. They live in the ring, so every shipper gives a tick the same time.

An *anchor* is one reading of the counter, the monotonic clock and the wall clock. Time is a
straight *line* between neighbouring anchors, and a line has the number of its first anchor. A
*segment* is a run of anchors over which the counter has not jumped.
"""

import time

import numpy as np

from ticktrace._shared import layout, tick_source
from ticktrace_schemas import rows
from ticktrace_schemas.rows import Array

# An anchor in the ring's table. An entry whose `monotonic_ns` is 0 is free.
RING_ANCHOR = np.dtype(
    [("segment", "u8"), ("tick", "u8"), ("monotonic_ns", "i8"), ("wall_ns", "i8")]
)
_RECENT_ANCHORS_KEPT = 256
_ANCHORS_PER_PRUNE = 32
_MAX_ANCHORS_PER_EXTEND = 3
_MAX_TICK = (1 << 64) - 1
_MEASURE_SECONDS = 0.01
_RATE_TOLERANCE = 0.2  # chrony may slew the monotonic clock by 8%.
_JITTER_NS = 1_000_000


class TickCounter:
    """One kind of tick counter on this host, and its rate. `clock` is a `layout.CLOCK_*`."""

    def __init__(self, clock: int) -> None:
        self.ticks_per_ns = 1.0
        self.recent_tick = 0  # as of the last `update`
        self._clock = clock
        self.measure()

    def update(self) -> None:
        """Reads the present tick, once for all the rings that are about to be looked at."""
        self.recent_tick, _, _ = self.read()

    def read(self) -> tuple[int, int, int]:
        """Returns the present as a tick, monotonic ns and wall ns."""
        return tick_source.read_anchor(self._clock)

    def measure(self) -> None:
        """Measures the counter's rate again, which takes 10 ms."""
        if self._clock == layout.CLOCK_MONOTONIC:
            return
        tick, ns, _ = self.read()
        time.sleep(_MEASURE_SECONDS)
        later_tick, later_ns, _ = self.read()
        if later_tick > tick:
            self.ticks_per_ns = (later_tick - tick) / (later_ns - ns)

    def is_plausible(self, elapsed_ticks: int, elapsed_ns: int) -> bool:
        """Returns whether the counter can have advanced this far in this time, without a jump."""
        error_ns = abs(elapsed_ticks / self.ticks_per_ns - elapsed_ns)
        return elapsed_ticks > 0 and error_ns <= _RATE_TOLERANCE * elapsed_ns + _JITTER_NS


class Anchors:
    """Keeps up one ring's table of anchors, and finds the line for each tick in it.

    `contents` is a copy of the table. Line n runs from anchor n of `in_order` to the next.
    Raises ValueError for a table that has no anchor.
    """

    def __init__(self, table: Array, contents: Array, counter: TickCounter) -> None:
        self._table = table
        self._counter = counter
        self._boot_shift_ns = 0  # This makes the monotonic clock go on across a reboot.
        self._free_position = 0  # None below this is free.
        self._positions = np.flatnonzero(contents["monotonic_ns"])  # in the table
        self.in_order = contents.take(self._positions)
        self._segments: list[tuple[int, int]] = []  # the first and last anchor of each with a line
        self._sort()
        if not len(self.in_order):
            raise ValueError("it has no clock anchor")
        first = self.in_order[0]
        self.started_ns = int(first["wall_ns"])
        # Fixed for the stream, so that a step of the wall clock changes no duration.
        self.origin_ns = self.started_ns - int(first["monotonic_ns"])

    def extend(self, rebooted: bool) -> None:
        """Adds an anchor for the present, which brackets every tick read before this call."""
        if len(self.in_order) > len(self._table) - _MAX_ANCHORS_PER_EXTEND:
            self.prune(open_starts=[])
        tick, ns, wall_ns = self._counter.read()
        segment, last_tick, last_ns, last_wall_ns = self.in_order.item(-1)
        if rebooted or ns + self._boot_shift_ns <= last_ns:  # Only the wall clock spans two boots.
            self._boot_shift_ns = last_ns + max(wall_ns - last_wall_ns, _JITTER_NS) - ns
        ns += self._boot_shift_ns

        if not rebooted and self._has_run_evenly(tick - last_tick, ns - last_ns):
            self._add(segment, tick, ns, wall_ns)
            last = len(self.in_order) - 1
            if self._segments == [(0, last - 1)]:  # The usual case needs no sorting.
                self._segments = [(0, last)]
                return
        else:
            # The counter jumped at some time since the last anchor, so both segments cover it all:
            # the old one is extended to the present, and a new one reaches back as far.
            rate = self._counter.ticks_per_ns
            expected_ticks = max(round((ns - last_ns) * rate), 1)
            self._add(segment, min(last_tick + expected_ticks, _MAX_TICK), ns, wall_ns)
            back_ticks = min(expected_ticks, tick)
            if not rebooted and back_ticks:
                back_ns = round(back_ticks / rate)
                self._add(segment + 1, tick - back_ticks, ns - back_ns, wall_ns - back_ns)
                self._add(segment + 1, tick, ns, wall_ns)
        self._sort()

    def locate(self, ticks: Array, ends: tuple[Array, Array] | None = None) -> Array:
        """Returns the number of each tick's line, in the newest segment that has the tick.

        For the starts of spans, `ends` are the (lines, ticks) that they cannot come after.
        """
        located = np.zeros(len(ticks), np.intp)
        for segment_number, (first, last) in enumerate(self._segments):
            anchor_ticks = self.in_order["tick"][first : last + 1]
            lines = anchor_ticks[1:-1].searchsorted(ticks, "right")
            if first:
                lines += first
            if segment_number == 0:  # The oldest segment takes every tick that no later one has.
                located = lines
                continue
            is_inside = (ticks >= anchor_ticks[0]) & (ticks <= anchor_ticks[-1])
            if ends is not None:
                end_lines, end_ticks = ends
                ends_in_later_segment = end_lines > last
                ends_later_in_segment = (end_lines >= first) & (ticks <= end_ticks)
                is_inside &= ends_in_later_segment | ends_later_in_segment
            located[is_inside] = lines[is_inside]
        return located

    def latest(self, ticks: list[int]) -> tuple[int, int]:
        """Returns the one of these ticks that was read last, and its time in Unix ns."""
        line_numbers = self.locate(np.array(ticks, np.uint64)).tolist()
        line_number, tick = max(zip(line_numbers, ticks, strict=True))
        _, begin_tick, begin_ns, _ = self.in_order.item(line_number)
        _, end_tick, end_ns, _ = self.in_order.item(line_number + 1)
        elapsed_ns = (tick - begin_tick) * (end_ns - begin_ns) // max(end_tick - begin_tick, 1)
        return tick, self.origin_ns + begin_ns + elapsed_ns

    def prune(self, open_starts: list[int]) -> None:
        """Forgets old anchors, except the first two and those around the starts of open spans."""
        if len(self.in_order) < _RECENT_ANCHORS_KEPT + _ANCHORS_PER_PRUNE + 2 * len(open_starts):
            return
        open_lines = self.locate(np.array(open_starts, np.uint64))
        is_kept = np.zeros(len(self.in_order), bool)
        is_kept[:2] = True
        is_kept[-_RECENT_ANCHORS_KEPT:] = True
        is_kept[open_lines] = True
        is_kept[open_lines + 1] = True
        self._table["monotonic_ns"][self._positions[~is_kept]] = 0
        self._free_position = 0
        self._positions = self._positions[is_kept]
        self.in_order = self.in_order[is_kept]
        self._sort()

    def _has_run_evenly(self, elapsed_ticks: int, elapsed_ns: int) -> bool:
        """Returns whether the counter has not jumped. In doubt, it measures the rate again."""
        if self._counter.is_plausible(elapsed_ticks, elapsed_ns):
            return True
        self._counter.measure()
        return self._counter.is_plausible(elapsed_ticks, elapsed_ns)

    def _add(self, segment: int, tick: int, monotonic_ns: int, wall_ns: int) -> None:
        """Writes an anchor into the table, and appends it to `in_order`."""
        times = self._table["monotonic_ns"]
        position = self._free_position
        while times.item(position):
            position += 1
        self._free_position = position
        self._table[position] = (segment, tick, 0, wall_ns)
        # This is written last, because it is what makes the entry count.
        times[position] = monotonic_ns
        anchor = layout.ANCHOR.pack(segment, tick, monotonic_ns, wall_ns)
        self.in_order = np.frombuffer(self.in_order.tobytes() + anchor, RING_ANCHOR)
        self._positions = np.concatenate((self._positions, [position]))

    def _sort(self) -> None:
        """Puts the anchors in order, and finds the segments in them."""
        order = np.lexsort((self.in_order["tick"], self.in_order["segment"]))
        self.in_order = self.in_order.take(order)
        self._positions = self._positions[order]
        boundaries = (np.flatnonzero(np.diff(self.in_order["segment"])) + 1).tolist()
        extents = zip([0, *boundaries], [*boundaries, len(order)], strict=True)
        self._segments = [(start, stop - 1) for start, stop in extents if stop - start > 1]


def lines(anchors: Array, numbers: Array) -> Array:
    """Returns the lines from these anchors to the next ones, as rows of a batch's ANCHOR table."""
    begins = anchors.take(numbers)
    ends = anchors.take(numbers + 1)
    table = np.zeros(len(numbers), rows.ANCHOR)
    for column in ("tick", "monotonic_ns", "wall_ns"):
        table[column] = begins[column]
    table["rate_ticks"] = ends["tick"] - begins["tick"]
    table["rate_ns"] = ends["monotonic_ns"] - begins["monotonic_ns"]
    return table
