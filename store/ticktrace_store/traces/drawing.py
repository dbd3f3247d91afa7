"""Arranges a trace as slices, counter values and flow points on tracks, for every format."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ticktrace_schemas.rows import NO_STEP, Array, EventFlag, EventKind
from ticktrace_store.traces import arguments, byte_columns, lanes
from ticktrace_store.traces.events import SortedEvents
from ticktrace_store.traces.trace import Trace
from ticktrace_store.traces.tracks import ThreadInfo, TrackTable

MARK_DURATION = -1
"""The duration of a slice that is an instant, and not a span."""

_CHUNK_BYTES = 16 << 20
_ITEM_BYTES = 256  # what one item counts as in a chunk, besides its arguments


@dataclass(frozen=True)
class DrawnItems:
    """Slices, counter values or flow points, as columns of one length.

    All have `ns`, and `track`, `name` and `category`, which are positions in the drawing's lists.
    """

    columns: dict[str, Array]

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def __len__(self) -> int:
        return len(self["ns"])

    def take(self, positions: Array | slice) -> "DrawnItems":
        """Returns the items at these positions."""
        return DrawnItems({name: column[positions] for name, column in self.columns.items()})

    def chunks(self, args_bytes: Array | int = 0) -> Iterator["DrawnItems"]:
        """Splits the items into chunks that are each small enough to be held once encoded."""
        sizes = np.full(len(self), _ITEM_BYTES) + args_bytes
        chunk_numbers = np.cumsum(sizes) // _CHUNK_BYTES
        stops = np.flatnonzero(np.diff(chunk_numbers, append=-1)) + 1
        for start, stop in pairwise([0, *stops]):
            yield self.take(slice(start, stop))


class _MarkPlace(NamedTuple):
    """Where a stream's "events lost" mark goes, if it needs one."""

    track: int
    ns: int


class Drawing:
    """A trace, laid out so that a writer only has to encode it.

    - `slices` are spans and marks, with `duration`, `step`, `unfinished` and `args`, which is a
      position in `args`, a column of bytes. On each track they nest, and are in order of start.
    - `counters` have a finite `value`.
    - `flow_points` have `is_end`, and their flow's number as `value`. Each is inside a span or on a
      mark, since a viewer attaches a flow to a slice.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        events = SortedEvents(trace)
        threads = events.threads()
        self.ranks = _training_ranks(trace, threads)
        self._track_table = TrackTable(trace, is_one_rank=len(self.ranks) == 1)
        self.tracks = self._track_table.tracks
        name_codes, self.names = events.text_column("name")
        category_codes, self.categories = events.text_column("category")
        args_codes, self._stored_args = events.arguments()
        self._added_args: list[str] = []

        is_span = events.kind == EventKind.SPAN
        is_point = events.kind >= EventKind.FLOW_START
        is_counter = (events.kind == EventKind.COUNTER) & np.isfinite(events.value)
        self._lost_event_places: dict[str, _MarkPlace] = {}  # by stream
        tracks, points_outside_spans = self._assign_tracks(events, threads, is_span, is_point)
        # A flow point that is in no span is also drawn as a mark, to which it can attach.
        is_slice = ~(is_point | is_counter)
        is_slice[points_outside_spans] = True
        is_slice[_redundant_marks(is_slice, is_span, is_point, tracks, events.ns)] = False

        common = {"track": tracks, "ns": events.ns, "name": name_codes, "category": category_codes}
        values = {"value": events.value}
        self.counters = DrawnItems(common | values).take(np.flatnonzero(is_counter))

        # At equal times a viewer keeps the file's order: slices, then starts, then ends.
        points = np.flatnonzero(is_point)
        points = points[np.argsort(events.kind[points], kind="stable")]
        is_end = events.kind == EventKind.FLOW_END
        self.flow_points = DrawnItems(common | values | {"is_end": is_end}).take(points)

        slices = np.flatnonzero(is_slice)
        columns = DrawnItems(common).take(slices).columns
        columns |= self._argument_columns(events, slices, args_codes[slices])
        columns["duration"] = np.where(is_span, events.duration, MARK_DURATION)[slices]
        self.slices = DrawnItems(self._with_lost_event_marks(columns))
        added_args = byte_columns.from_fragments(self._added_args)
        self.args = pa.concat_arrays([*self._stored_args.chunks, added_args])

    def slice_chunks(self) -> Iterator[DrawnItems]:
        """Splits the slices into chunks, and reports the trace's progress after each."""
        args_lengths = byte_columns.lengths(self.args)
        done = 0
        for chunk in self.slices.chunks(args_bytes=args_lengths[self.slices["args"]]):
            yield chunk
            done += len(chunk)
            self._trace.progress(done, len(self.slices))

    def _assign_tracks(
        self, events: SortedEvents, threads: list[ThreadInfo], is_span: Array, is_point: Array
    ) -> tuple[Array, Array]:
        """Adds each thread's tracks, and notes where to mark a stream's lost events.

        Returns each event's track, and the positions of the flow points that are in no span.
        """
        is_range = (events.flags & EventFlag.RANGE) > 0
        event_lanes, points_outside_spans = lanes.assign(
            events.thread, events.ns, events.duration, is_span, is_range, is_point
        )
        bounds = events.thread_bounds()
        lane_counts = np.maximum.reduceat(event_lanes, bounds[:-1]) + 1
        first_tracks = list(map(self._track_table.add_thread, threads, lane_counts.tolist()))
        last_times_ns = events.ns[bounds[1:] - 1].tolist()
        for thread, track, ns in zip(threads, first_tracks, last_times_ns, strict=True):
            self._lost_event_places.setdefault(thread.stream, _MarkPlace(track, ns))
        return np.array(first_tracks, np.int64)[events.thread] + event_lanes, points_outside_spans

    def _argument_columns(
        self, events: SortedEvents, slices: Array, args_codes: Array
    ) -> dict[str, Array]:
        """Returns the slices' `args`, `step` and `unfinished`, which a writer can simply append.

        Where that would clash with the user's arguments, the merged JSON is added to `args`,
        and the other two are cleared.
        """
        kinds = events.kind[slices]
        steps = events.step[slices]
        is_unfinished = ((events.flags[slices] & EventFlag.UNFINISHED) > 0) & (
            kinds == EventKind.SPAN
        )
        is_point = kinds >= EventKind.FLOW_START
        needs_merge = arguments.need_reencoding(self._stored_args)[args_codes] & ~is_point
        needs_merge |= kinds == EventKind.COUNTER
        args_codes[is_point] = self._add_args("{}")
        steps[is_point] = NO_STEP

        for i in np.flatnonzero(needs_merge).tolist():
            if kinds[i] == EventKind.COUNTER:
                # A graph cannot show NaN or infinity, nor JSON hold it.
                text = f'{{"value":"{json.dumps(events.value[slices[i]])}"}}'
            else:
                text = self._stored_args[args_codes[i]].as_py().decode()
            merged = arguments.merge(text, int(steps[i]), bool(is_unfinished[i]))
            args_codes[i] = self._add_args(merged)
        steps[needs_merge] = NO_STEP
        is_unfinished[needs_merge] = False
        return {"args": args_codes, "step": steps, "unfinished": is_unfinished}

    def _add_args(self, text: str) -> int:
        self._added_args.append(text)
        return len(self._stored_args) + len(self._added_args) - 1

    def _with_lost_event_marks(self, slices: dict[str, Array]) -> dict[str, Array]:
        """Appends an "events lost" mark for each stream that has lost some."""
        for status in self._trace.lossy_streams_without_rows():
            thread = ThreadInfo(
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
            track = self._track_table.add_thread(thread, lane_count=1)
            self._lost_event_places[status.stream] = _MarkPlace(track, status.seen_ns)

        marks = []
        for stream, place in self._lost_event_places.items():
            lost_events = self._trace.lost_events(stream)
            if lost_events:
                mark = {
                    "track": place.track,
                    "ns": place.ns,
                    "name": len(self.names),
                    "category": len(self.categories),
                    "args": self._add_args(arguments.to_json(lost_events)),
                    "step": NO_STEP,
                    "unfinished": False,
                    "duration": MARK_DURATION,
                }
                marks.append(mark)
        if not marks:
            return slices
        self.names.append("events lost")
        self.categories.append("ticktrace")
        return {
            name: np.r_[column, [mark[name] for mark in marks]] for name, column in slices.items()
        }


def _training_ranks(trace: Trace, threads: list[ThreadInfo]) -> list[int]:
    """Returns the ranks of these threads in order, leaving out the samples of hosts."""
    host_streams = {stream for stream, status in trace.streams.items() if status.role == "host"}
    return sorted({thread.rank for thread in threads if thread.stream not in host_streams})


def _redundant_marks(
    is_slice: Array, is_span: Array, is_point: Array, tracks: Array, ns: Array
) -> Array:
    """Finds the flow points that need no mark, since the slice before is one at the same time."""
    slices = np.flatnonzero(is_slice)
    is_for_point = is_point[slices[1:]]
    points = slices[1:][is_for_point]
    previous = slices[:-1][is_for_point]
    is_same_place = (ns[points] == ns[previous]) & (tracks[points] == tracks[previous])
    redundant: Array = points[is_same_place & ~is_span[previous]]
    return redundant
