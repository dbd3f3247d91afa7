"""Lays a trace out on tracks, a piece at a time, for every format."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from ticktrace_schemas.rows import Array
from ticktrace_schemas.status import StreamStatus
from ticktrace_store.traces import arguments, pieces
from ticktrace_store.traces.events import SortedEvents
from ticktrace_store.traces.lanes import Lanes
from ticktrace_store.traces.pieces import DrawnPiece
from ticktrace_store.traces.trace import Trace
from ticktrace_store.traces.tracks import ThreadInfo, TrackTable


class Drawing:
    """A trace's `ranks`, its `tracks`, and its pieces. A piece may add the tracks of new lanes."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._events = SortedEvents(trace)
        self._threads = self._events.threads()
        self.ranks = _training_ranks(trace, self._threads)
        self._track_table = TrackTable(trace, is_one_rank=len(self.ranks) == 1)
        self.tracks = self._track_table.tracks
        self._lanes = Lanes()
        self._own_tracks: dict[tuple[int, str, int, int], int] = {}  # by the thread's identity
        # A stream's "events lost" mark goes to the last event of its first thread.
        self._first_tracks: dict[str, int] = {}  # by stream
        self._last_times_ns: dict[int, int] = {}  # by a thread's own track
        for thread in self._threads:
            track = self._own_tracks[thread.identity] = self._track_table.add_thread(thread)
            self._first_tracks.setdefault(thread.stream, track)
        for status in trace.lossy_streams_without_rows():
            track = self._track_table.add_thread(_stand_in_thread(status))
            self._first_tracks[status.stream] = track
            self._last_times_ns[track] = status.seen_ns

    def pieces(self) -> Iterator[DrawnPiece]:
        """Yields the events in the order of the trace's slots, and then any "events lost" marks."""
        if self._trace.slots is None:
            yield self._draw(self._events, self._threads)
        for slot in self._trace.slots or ():
            events = SortedEvents(self._trace, slot)
            yield self._draw(events, events.threads())

        lossy = list(filter(self._trace.lost_events, self._first_tracks))
        if lossy:
            tracks = [self._first_tracks[stream] for stream in lossy]
            ns = [self._last_times_ns[track] for track in tracks]
            args = [arguments.to_json(self._trace.lost_events(stream)) for stream in lossy]
            yield pieces.of_marks("events lost", "ticktrace", np.array(tracks), np.array(ns), args)

    def _draw(self, events: SortedEvents, threads: list[ThreadInfo]) -> DrawnPiece:
        own_tracks = [self._own_tracks[thread.identity] for thread in threads]
        bounds = events.thread_bounds()
        self._last_times_ns.update(zip(own_tracks, events.ns[bounds[1:] - 1].tolist(), strict=True))

        lanes, points_outside_spans = self._lanes.assign(events, np.array(own_tracks, np.int64))
        lane_counts: Array = np.maximum.reduceat(lanes, bounds[:-1]) + 1
        by_thread = map(self._track_table.lane_tracks, own_tracks, lane_counts.tolist())
        lane_tracks = np.fromiter(chain.from_iterable(by_thread), np.int64)
        first_lanes = np.cumsum(lane_counts) - lane_counts
        tracks = lane_tracks[first_lanes[events.thread] + lanes]
        return pieces.of_events(events, tracks, points_outside_spans)


def _stand_in_thread(status: StreamStatus) -> ThreadInfo:
    """A thread for the mark of a stream that has nothing else to draw."""
    return ThreadInfo(
        stream=status.stream,
        rank=status.rank,
        host=status.host,
        pid=status.pid,
        tid=status.pid,
        thread="ticktrace",
        process="",
        process_order=status.rank,
        thread_order=0,
    )


def _training_ranks(trace: Trace, threads: list[ThreadInfo]) -> list[int]:
    """Returns the ranks of these threads in order, leaving out the samples of hosts."""
    host_streams = {stream for stream, status in trace.streams.items() if status.role == "host"}
    return sorted({thread.rank for thread in threads if thread.stream not in host_streams})
