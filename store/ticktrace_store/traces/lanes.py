"""Spreads a thread's spans over lanes in which they nest. Perfetto drops a slice that does not."""

import heapq

import numpy as np

from ticktrace_schemas.rows import Array

_LANES_TRIED = 8


def assign(
    ns: Array, durations: Array, is_span: Array, is_range: Array, is_point: Array
) -> tuple[Array, Array]:
    """Of one thread's events in order: each one's lane, and the points that are in no span."""
    lane, ends = np.zeros(len(ns), np.int64), ns + durations
    plain = is_span & ~is_range
    placed = np.flatnonzero(is_span & is_range if _nest(ns[plain], ends[plain]) else is_span)
    spans = (column[placed].tolist() for column in (ns, ends, is_range))
    lane[placed] = list(map(_Lanes().place, *spans))
    is_loose = is_point.copy()
    if is_point.any():
        for is_on in (is_span & (lane == 0), is_span & (lane > 0)):
            reach = np.maximum.accumulate(np.where(is_on, ends, np.iinfo(np.int64).min))
            longest = np.maximum.accumulate(
                np.where(is_on & (ends == reach), np.arange(len(ns)), 0)
            )
            is_inside = is_loose & (reach > ns)
            lane[is_inside], is_loose = lane[longest[is_inside]], is_loose & ~is_inside
    return lane, is_loose


def _nest(starts: Array, ends: Array) -> bool:
    """Whether each ends no later than the last one before it that is one level further out."""
    starts, ends = starts[ends > starts], ends[ends > starts]
    if (starts[1:] >= ends[:-1]).all():
        return True
    count = len(starts)
    depths = np.arange(count) - np.searchsorted(np.sort(ends), starts, side="right")
    order = np.argsort(depths.astype(np.min_scalar_type(depths.max())), kind="stable")
    keys, inner = depths[order] * count + order, order[depths[order] > 0]
    outer = order[np.searchsorted(keys, (depths[inner] - 1) * count + inner) - 1]
    return bool((ends[inner] <= ends[outer]).all())


class _Lanes:
    """Takes spans in order of start, the longer first. Lane 0 is the thread's own track."""

    def __init__(self) -> None:
        self._open: list[list[int]] = [[]]  # for each lane, the ends of its open spans
        self._free_at: list[tuple[int, int]] = []  # (when, lane) for the lanes beside lane 0
        self._free: list[int] = []
        self._last = 0

    def place(self, start: int, end: int, aside: bool) -> int:
        if not aside and self._push(0, start, end):
            return 0
        while self._free_at and self._free_at[0][0] <= start:
            heapq.heappush(self._free, heapq.heappop(self._free_at)[1])
        # Trying every lane would be quadratic with thousands of concurrent tasks.
        for lane in (self._last, *range(1, min(len(self._open), _LANES_TRIED))):
            if lane and self._covers(lane, start) and self._push(lane, start, end):
                self._last = lane
                return lane
        if not self._free:
            self._free.append(len(self._open))
            self._open.append([])
        self._last = lane = heapq.heappop(self._free)
        self._open[lane] = [end]
        heapq.heappush(self._free_at, (end, lane))
        return lane

    def _covers(self, lane: int, ns: int) -> bool:
        ends = self._open[lane]
        while ends and ends[-1] <= ns:
            ends.pop()
        return bool(ends)

    def _push(self, lane: int, start: int, end: int) -> bool:
        if self._covers(lane, start) and self._open[lane][-1] < end:
            return False
        self._open[lane].append(end)
        return True
