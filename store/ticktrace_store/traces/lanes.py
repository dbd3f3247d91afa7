"""Spreads a thread's spans over lanes in which they nest. Perfetto drops a slice that does not.

Lane 0 is the thread's own track. The others are overlap lanes, which take the ranges, and the
spans that do not fit in lane 0.
"""

import heapq

import numpy as np

from ticktrace_schemas.rows import Array

_MAX_LANES_TRIED = 8
_MIN_NS = np.iinfo(np.int64).min


def assign(
    ns: Array, durations: Array, is_span: Array, is_range: Array, is_point: Array
) -> tuple[Array, Array]:
    """Gives a lane to each event of one thread. They are in order of start, the longer first.

    Returns the lanes, and which events are flow points that are inside no span.
    """
    ends = ns + durations
    is_plain_span = is_span & ~is_range
    if _all_nest(ns[is_plain_span], ends[is_plain_span]):  # the usual case, which needs no loop
        to_place = np.flatnonzero(is_span & is_range)
    else:
        to_place = np.flatnonzero(is_span)
    lanes = np.zeros(len(ns), np.int64)
    columns = [column[to_place].tolist() for column in (ns, ends, is_range)]
    lanes[to_place] = list(map(_LaneAllocator().place, *columns))

    # A flow point goes to the lane of a span around it, and lane 0 is preferred.
    is_outside_spans = is_point.copy()
    if is_point.any():
        for is_candidate in (is_span & (lanes == 0), is_span & (lanes > 0)):
            # For each event: the latest end of a candidate so far, and which candidate has it.
            latest_end = np.maximum.accumulate(np.where(is_candidate, ends, _MIN_NS))
            ends_latest = is_candidate & (ends == latest_end)
            enclosing = np.maximum.accumulate(np.where(ends_latest, np.arange(len(ns)), 0))
            is_inside = is_outside_spans & (latest_end > ns)
            lanes[is_inside] = lanes[enclosing[is_inside]]
            is_outside_spans &= ~is_inside
    return lanes, is_outside_spans


def _all_nest(starts: Array, ends: Array) -> bool:
    """Whether each of these sorted spans ends no later than its parent.

    A span's parent is the last span before it that is one level further out.
    """
    has_length = ends > starts
    starts = starts[has_length]
    ends = ends[has_length]
    if (starts[1:] >= ends[:-1]).all():
        return True
    count = len(starts)
    # A span's depth is how many spans have begun before it, less how many have ended.
    depths = np.arange(count) - np.searchsorted(np.sort(ends), starts, side="right")
    by_depth = np.argsort(depths.astype(np.min_scalar_type(depths.max())), kind="stable")
    sorted_keys = depths[by_depth] * count + by_depth  # by depth, and then by position
    children = by_depth[depths[by_depth] > 0]
    keys_one_level_out = (depths[children] - 1) * count + children
    parents = by_depth[np.searchsorted(sorted_keys, keys_one_level_out) - 1]
    return bool((ends[children] <= ends[parents]).all())


class _LaneAllocator:
    """Finds a lane for each span. They have to come in order of start, the longer first."""

    def __init__(self) -> None:
        self._open_ends: list[list[int]] = [[]]  # for each lane, a stack of its open spans' ends
        self._busy_lanes: list[tuple[int, int]] = []  # a heap of (free from, overlap lane)
        self._free_lanes: list[int] = []  # a heap of overlap lanes
        self._last_lane = 0  # the overlap lane that was used last, or 0 before the first

    def place(self, start: int, end: int, is_range: bool) -> int:
        """Returns the lane for the next span. A range never gets lane 0."""
        if not is_range and self._try_push(0, start, end):
            return 0
        while self._busy_lanes and self._busy_lanes[0][0] <= start:
            _, lane = heapq.heappop(self._busy_lanes)
            heapq.heappush(self._free_lanes, lane)
        # Trying every lane would be quadratic with thousands of concurrent tasks.
        for lane in (self._last_lane, *range(1, min(len(self._open_ends), _MAX_LANES_TRIED))):
            if lane and self._has_open_span(lane, start) and self._try_push(lane, start, end):
                self._last_lane = lane
                return lane
        if self._free_lanes:
            lane = heapq.heappop(self._free_lanes)
            self._open_ends[lane] = [end]
        else:
            lane = len(self._open_ends)
            self._open_ends.append([end])
        heapq.heappush(self._busy_lanes, (end, lane))
        self._last_lane = lane
        return lane

    def _has_open_span(self, lane: int, ns: int) -> bool:
        """Closes the lane's spans that have ended by this time, and returns whether any is left."""
        ends = self._open_ends[lane]
        while ends and ends[-1] <= ns:
            ends.pop()
        return bool(ends)

    def _try_push(self, lane: int, start: int, end: int) -> bool:
        """Opens a span in a lane, unless it would outlast the span that is open there."""
        if self._has_open_span(lane, start) and self._open_ends[lane][-1] < end:
            return False
        self._open_ends[lane].append(end)
        return True
