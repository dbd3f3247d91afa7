"""A ring's clock anchors. They live in the ring, so every shipper gives a tick the same time."""

import time
from collections.abc import Callable

import numpy as np

from ticktrace._shared import layout, tick_source
from ticktrace_schemas import rows
from ticktrace_schemas.rows import Array

ENTRY = np.dtype([("segment", "u8"), ("tick", "u8"), ("monotonic_ns", "i8"), ("wall_ns", "i8")])
_RECENT = 256
_RATE_TOLERANCE = 0.2  # chrony may slew the monotonic clock by 8%.
_JITTER_NS = 1_000_000


class Counter:
    """One kind of counter on this host."""

    def __init__(self, clock: int) -> None:
        self.read: Callable[[], tuple[int, int, int]] = lambda: tick_source.read_anchor(clock)
        self.ticks_per_ns = 1.0
        self._clock = clock
        self.measure()

    def measure(self) -> None:
        if self._clock != layout.CLOCK_MONOTONIC:
            tick, ns, _ = self.read()
            time.sleep(0.01)
            later_tick, later_ns, _ = self.read()
            if later_tick > tick:
                self.ticks_per_ns = (later_tick - tick) / (later_ns - ns)

    def fits(self, ticks: int, ns: int) -> bool:
        error = abs(ticks / self.ticks_per_ns - ns)
        return ticks > 0 and error <= _RATE_TOLERANCE * ns + _JITTER_NS


class Anchors:
    """Time is a straight line between neighbouring anchors of a segment."""

    def __init__(self, table: Array, counter: Counter) -> None:
        self._table, self._counter = table, counter
        self._shift_ns = 0
        self._load()
        if not len(self._sorted):
            raise ValueError("it has no clock anchor")
        # Fixed for the stream, so that a step of the wall clock changes no duration.
        self.origin_ns = int(self._sorted["wall_ns"][0]) - int(self._sorted["monotonic_ns"][0])
        self.started_ns = int(self._sorted["wall_ns"][0])

    def extend(self, rebooted: bool) -> None:
        """Adds the present, which brackets every tick that was read before this call."""
        if len(self._sorted) > len(self._table) - 3:
            self.prune(np.zeros(0, np.uint64))
        tick, ns, wall = self._counter.read()
        segment, last_tick, last_ns, last_wall = self._sorted[-1].tolist()
        if rebooted or ns + self._shift_ns <= last_ns:  # Only the wall clock spans two boots.
            self._shift_ns = last_ns + max(wall - last_wall, _JITTER_NS) - ns
        ns += self._shift_ns
        if not rebooted and not self._counter.fits(tick - last_tick, ns - last_ns):
            self._counter.measure()
        if not rebooted and self._counter.fits(tick - last_tick, ns - last_ns):
            self._add(segment, tick, ns, wall)
        else:
            # The counter jumped at some time since the last anchor, so both segments cover it all.
            rate = self._counter.ticks_per_ns
            ticks = max(round((ns - last_ns) * rate), 1)
            self._add(segment, min(last_tick + ticks, (1 << 64) - 1), ns, wall)
            if not rebooted and (ticks := min(ticks, tick)):
                back_ns = round(ticks / rate)
                self._add(segment + 1, tick - ticks, ns - back_ns, wall - back_ns)
                self._add(segment + 1, tick, ns, wall)
        self._load()

    def locate(self, ticks: Array, ends: tuple[Array, Array] | None = None) -> Array:
        """The line of each tick, in the newest segment that has it.

        For the starts of spans, `ends` are the (lines, ticks) that they cannot come after.
        """
        found = np.zeros(len(ticks), np.intp)
        for number, (first, last) in enumerate(self._segments):
            known = self._sorted["tick"][first : last + 1]
            lines = first + np.searchsorted(known[1:-1], ticks, side="right")
            fits = np.full(len(ticks), True)
            if number:
                fits = (ticks >= known[0]) & (ticks <= known[-1])
                if ends is not None:
                    fits &= (ends[0] > last) | ((ends[0] >= first) & (ticks <= ends[1]))
            found[fits] = lines[fits]
        return found

    def lines(self, numbers: Array) -> Array:
        here, following = self._sorted.take(numbers), self._sorted.take(numbers + 1)
        lines = np.zeros(len(numbers), rows.ANCHOR)
        for column in ("tick", "monotonic_ns", "wall_ns"):
            lines[column] = here[column]
        lines["rate_ticks"] = following["tick"] - here["tick"]
        lines["rate_ns"] = following["monotonic_ns"] - here["monotonic_ns"]
        return lines

    def latest(self, ticks: list[int]) -> tuple[int, int]:
        """The last of these ticks, and its time in Unix ns."""
        line, tick = max(zip(self.locate(np.array(ticks, np.uint64)).tolist(), ticks, strict=True))
        at, rate_ns, rate_ticks, ns, _ = self.lines(np.array([line]))[0].tolist()
        return tick, self.origin_ns + ns + (tick - at) * rate_ns // max(rate_ticks, 1)

    def prune(self, open_starts: Array) -> None:
        """Forgets old anchors, except the first two and those around the starts of open spans."""
        if len(self._sorted) < 2 * (_RECENT + len(open_starts)):
            return
        keep, lines = np.zeros(len(self._sorted), bool), self.locate(open_starts)
        keep[:2] = keep[-_RECENT:] = keep[lines] = keep[lines + 1] = True
        self._table["monotonic_ns"][self._places[~keep]] = 0
        self._load()

    def _add(self, segment: int, tick: int, ns: int, wall: int) -> None:
        at = int(np.argmax(self._table["monotonic_ns"] == 0))
        self._table[at] = (segment, tick, 0, wall)
        self._table["monotonic_ns"][at] = ns  # Last, since it is what makes the entry count.

    def _load(self) -> None:
        places = np.flatnonzero(self._table["monotonic_ns"])
        entries = self._table.take(places)
        order = np.lexsort((entries["tick"], entries["segment"]))
        self._places, self._sorted = places[order], entries.take(order)
        firsts = [0, *(np.flatnonzero(np.diff(self._sorted["segment"])) + 1).tolist()]
        lasts = [first - 1 for first in [*firsts[1:], len(order)]]
        self._segments = [(a, b) for a, b in zip(firsts, lasts, strict=True) if b > a]
