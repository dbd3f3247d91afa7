"""Spreads each thread's spans over lanes in which they nest. Perfetto drops a slice that does not.

Lane 0 is the thread's own track. The others are overlap lanes, which take the ranges, and the
spans that do not fit in lane 0.
"""

import heapq
from itertools import starmap

import numpy as np
import pyarrow as pa

from ticktrace_schemas.rows import Array, EventFlag, EventKind
from ticktrace_store.traces.events import SortedEvents

_MAX_LANES_TRIED = 8
_MAX_AXIS_NS = 2.0**62
_SHAPE_ROW = np.dtype([("start", "i4"), ("end", "i4"), ("is_range", "?"), ("lane", "i4")])
_OPEN_SPAN = np.dtype(
    [("track", "i8"), ("ns", "i8"), ("duration", "i8"), ("is_range", "?"), ("lane", "i4")]
)
_NO_LANE = -1


class Lanes:
    """Gives lanes to the events of a trace, one slot of time after another.

    The spans that are still open at the end of a slot keep their lanes in the next.
    """

    def __init__(self) -> None:
        self._open = np.zeros(0, _OPEN_SPAN)  # each thread's in order of start, the longer first

    def assign(self, events: SortedEvents, own_tracks: Array) -> tuple[Array, Array]:
        """Returns each event's lane, and the positions of the flow points that are in no span.

        `own_tracks` has a number for each of the events' threads, which is the same in every slot.
        """
        if not len(events.ns):
            return np.zeros(0, np.int64), np.zeros(0, int)
        has_events = np.isin(self._open["track"], own_tracks)
        carried = self._open[has_events]
        by_track = np.argsort(own_tracks)
        carried_threads = by_track[np.searchsorted(own_tracks, carried["track"], sorter=by_track)]
        places = events.thread_bounds()[carried_threads]

        def with_carried(column: Array, values: Array | int) -> Array:
            return np.insert(column, places, values) if len(carried) else column

        threads = with_carried(events.thread, carried_threads)
        ns = with_carried(events.ns, carried["ns"])
        durations = with_carried(events.duration, carried["duration"])
        kinds = with_carried(events.kind, EventKind.SPAN)
        is_span = kinds == EventKind.SPAN
        is_range = with_carried((events.flags & EventFlag.RANGE) > 0, carried["is_range"])
        kept_lanes = with_carried(np.full(len(events.ns), _NO_LANE, np.int32), carried["lane"])
        lanes, points = _assign(
            threads, ns, durations, is_span, is_range, kinds >= EventKind.FLOW_START, kept_lanes
        )

        last_ns = events.ns.max()
        going_on = np.flatnonzero(is_span & (ns + durations > last_ns))
        columns = [threads, ns, durations, is_range, lanes]
        still_open = np.rec.fromarrays([column[going_on] for column in columns], _OPEN_SPAN)
        still_open["track"] = own_tracks[threads[going_on]]
        idle = self._open[~has_events]
        self._open = np.concatenate([idle[idle["ns"] + idle["duration"] > last_ns], still_open])

        if not len(carried):
            return lanes, points
        is_new = kept_lanes == _NO_LANE
        return lanes[is_new], points - np.searchsorted(np.flatnonzero(~is_new), points)


def _assign(
    threads: Array,
    ns: Array,
    durations: Array,
    is_span: Array,
    is_range: Array,
    is_point: Array,
    kept_lanes: Array,
) -> tuple[Array, Array]:
    """Gives a lane to each event. They are in order of thread and start, the longer first.

    Threads are numbered from 0. Returns the lanes, and the flow points that are inside no span.
    """
    lanes = np.zeros(len(ns), np.int64)
    starts, ends = _on_one_axis(threads, ns, ns + np.maximum(durations, 0))

    # Plain spans usually nest, and then stay in lane 0.
    plain_spans = np.flatnonzero(is_span & ~is_range & (durations > 0))
    misfits = plain_spans[_outlasting_parents(starts[plain_spans], ends[plain_spans])]
    is_tangled = np.zeros(threads[-1] + 1, bool)
    is_tangled[threads[misfits]] = True
    to_place = np.flatnonzero(is_span & (is_range | is_tangled[threads] | (kept_lanes > 0)))
    if len(to_place):
        columns = starts, ends, is_range, kept_lanes
        lanes[to_place] = _place(*(column[to_place] for column in columns))

    # A flow point goes to the lane of a span around it, and lane 0 is preferred.
    points = np.flatnonzero(is_point)
    for is_candidate in (is_span & (lanes == 0), is_span & (lanes > 0)):
        candidates = np.flatnonzero(is_candidate)
        if len(points) and len(candidates):
            spans = _ending_last(candidates, ends[candidates], before=points)
            is_inside = (spans < points) & (ends[spans] > starts[points])
            lanes[points[is_inside]] = lanes[spans[is_inside]]
            points = points[~is_inside]
    return lanes, points


def _on_one_axis(threads: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
    """Moves each thread's times behind those of the one before, so that all can be one."""
    firsts = np.searchsorted(threads, np.arange(threads[-1] + 1))
    earliest = starts[firsts]
    latest = np.maximum.reduceat(ends, firsts)
    if (latest.astype(float) - earliest).sum() >= _MAX_AXIS_NS:
        return _on_one_axis(threads, *_as_ranks(starts, ends))
    lengths = latest - earliest + 1
    shifts = (np.cumsum(lengths) - lengths - earliest)[threads]
    return starts + shifts, ends + shifts


def _as_ranks(starts: Array, ends: Array) -> tuple[Array, Array]:
    """Replaces each time by how many distinct times are earlier. Only their order decides lanes."""
    _, ranks = np.unique(np.r_[starts, ends], return_inverse=True)
    return ranks[: len(starts)], ranks[len(starts) :]


def _outlasting_parents(starts: Array, ends: Array) -> Array:
    """Returns the positions of those of these sorted spans that end later than their parent.

    A span's parent is the last span before it that is one level further out.
    """
    if (starts[1:] >= ends[:-1]).all():
        return np.zeros(0, int)
    count = len(starts)
    # A span's depth is how many spans have begun before it, less how many have ended.
    depths = np.arange(count) - np.searchsorted(np.sort(ends), starts, side="right")
    by_depth = np.argsort(depths.astype(np.min_scalar_type(depths.max())), kind="stable")
    sorted_keys = depths[by_depth] * count + by_depth  # by depth, and then by position
    first_child = np.searchsorted(sorted_keys, count)
    children = by_depth[first_child:]
    keys_one_level_out = sorted_keys[first_child:] - count
    parents = by_depth[np.searchsorted(sorted_keys, keys_one_level_out) - 1]
    return np.asarray(children[ends[children] > ends[parents]])


def _ending_last(spans: Array, ends: Array, before: Array) -> Array:
    """For each position in `before`: of the spans before it, the one that ends last.

    Where there is none, it is the first span.
    """
    ends_last_so_far = spans[ends == np.maximum.accumulate(ends)]
    return np.asarray(ends_last_so_far.take(ends_last_so_far.searchsorted(before) - 1, mode="clip"))


def _place(starts: Array, ends: Array, is_range: Array, kept_lanes: Array) -> Array:
    """Returns a lane for each of these sorted spans.

    A *cluster* is a run of spans between two moments at which none is open. Its lanes depend only
    on its *shape*, the order of its starts and ends. Steps and ranks repeat a few shapes, and each
    is placed once.
    """
    begins_cluster = np.r_[True, starts[1:] >= np.maximum.accumulate(ends)[:-1]]
    bounds = np.r_[np.flatnonzero(begins_cluster), len(starts)]
    starts, ends = _as_ranks(starts, ends)
    origins = np.repeat(starts[bounds[:-1]], np.diff(bounds))
    spans = np.empty(len(starts), _SHAPE_ROW)
    spans["start"] = starts - origins
    spans["end"] = ends - origins
    spans["is_range"] = is_range
    spans["lane"] = kept_lanes

    buffers = [None, pa.py_buffer(bounds * spans.itemsize), pa.py_buffer(spans.view(np.uint8))]
    shapes = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers).dictionary_encode()
    lanes_by_shape = pa.array(map(_lanes_of, shapes.dictionary.to_pylist()))
    return np.asarray(lanes_by_shape.take(shapes.indices).flatten())


def _lanes_of(shape: bytes) -> list[int]:
    return list(starmap(_LaneAllocator().place, np.frombuffer(shape, _SHAPE_ROW).tolist()))


class _LaneAllocator:
    """Finds a lane for each span. They have to come in order of start, the longer first."""

    def __init__(self) -> None:
        self._open_ends: list[list[int]] = [[]]  # for each lane, a stack of its open spans' ends
        self._busy_lanes: list[tuple[int, int]] = []  # a heap of (free from, overlap lane)
        self._free_lanes: list[int] = []  # a heap of overlap lanes
        self._last_lane = 0  # the overlap lane that was used last, or 0 before the first

    def place(self, start: int, end: int, is_range: bool, kept_lane: int) -> int:
        """Returns the lane for the next span. A range never gets lane 0."""
        if kept_lane != _NO_LANE:
            self._keep(kept_lane, end)
            return kept_lane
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

    def _keep(self, lane: int, end: int) -> None:
        """Opens a span of an earlier slot in its lane. Those come first, and are open together."""
        self._free_lanes += range(len(self._open_ends), lane + 1)  # In order, they are a heap.
        self._open_ends += [[] for _ in range(len(self._open_ends), lane + 1)]
        if lane and not self._open_ends[lane]:
            self._free_lanes.remove(lane)
            heapq.heappush(self._busy_lanes, (end, lane))
        self._open_ends[lane].append(end)
        self._last_lane = lane or self._last_lane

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
