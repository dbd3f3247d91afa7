"""Arranges a trace as slices, counter values and flow points on tracks, for every format."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ticktrace_schemas.rows import NO_STEP, Array, Flag, Kind
from ticktrace_store.traces import arguments, lanes
from ticktrace_store.traces.events import Events
from ticktrace_store.traces.trace import Trace
from ticktrace_store.traces.tracks import Tracks

MARK = -1  # as a slice's duration
_AT_ONCE, _ARGS_AT_ONCE = 1 << 16, 16 << 20


@dataclass(frozen=True)
class Items:
    """Columns of one length. `name`, `category` and `args` are places in the drawing's lists."""

    columns: dict[str, Array]

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def __len__(self) -> int:
        return len(self["ns"])

    def take(self, at: Array | slice, *names: str) -> "Items":
        return Items({name: self[name][at] for name in names or self.columns})


class Drawing:
    """A track's slices nest, and are in order of start. A point is inside a slice or on a mark."""

    def __init__(self, trace: Trace) -> None:
        self._trace, events = trace, Events(trace)
        threads = list(events.threads())
        roles = {key: status.role for key, status in trace.streams.items()}
        self.ranks = sorted(
            {row["rank"] for _, row in threads if roles.get(row["stream"]) != "host"}
        )
        self._tracks = Tracks(trace, len(self.ranks) == 1)
        self.tracks = self._tracks.all
        (name, self.names), (category, self.categories) = map(events.texts, ("name", "category"))

        kind, ns, track = events.kind, events.ns, np.zeros(len(events.ns), np.int64)
        is_span, is_point = kind == Kind.SPAN, kind >= Kind.FLOW_START
        is_counter = (kind == Kind.COUNTER) & np.isfinite(events.value)
        is_slice, is_range = ~is_point & ~is_counter, events.flags & Flag.RANGE > 0
        losses: dict[str, tuple[int, int]] = {}
        for at, row in threads:
            columns = ns[at], events.duration[at], is_span[at], is_range[at], is_point[at]
            lane, is_loose = lanes.assign(*columns)
            track[at] = (first := self._tracks.add(row, int(lane.max()) + 1)) + lane
            is_slice[at] |= is_loose
            losses.setdefault(row["stream"], (first, int(ns[at][-1])))
        _spare_marks(is_slice, is_span, is_point, track, ns)

        placed = {"track": track, "ns": ns, "name": name, "category": category}
        every = Items(placed | {"value": events.value, "is_end": kind == Kind.FLOW_END})
        self.counters = every.take(np.flatnonzero(is_counter), *placed, "value")
        # At equal times a viewer keeps the file's order: slices, then starts, then ends.
        points = np.flatnonzero(is_point)
        self.points = every.take(points[np.argsort(kind[points], kind="stable")])
        slices = np.flatnonzero(is_slice)
        own = every.take(slices, *placed).columns | self._arguments(events, slices)
        own["duration"] = np.where(is_span, events.duration, MARK)[slices]
        self.slices = self._with_losses(own, losses)

    def chunks(self, items: Items) -> Iterator[Items]:
        """Each small enough to be held as text."""
        sizes = np.full(len(items), _ARGS_AT_ONCE // _AT_ONCE)
        if items is self.slices:
            sizes += np.fromiter(map(len, self.args), int, len(self.args))[items["args"]]
        stops = np.flatnonzero(np.diff(np.cumsum(sizes) // _ARGS_AT_ONCE, append=-1)) + 1
        for first, stop in zip([0, *stops], stops, strict=False):
            yield items.take(slice(first, stop))
            if items is self.slices:
                self._trace.progress(int(stop), len(items))

    def _arguments(self, events: Events, at: Array) -> dict[str, Array]:
        """A writer adds `step` and `unfinished` to the user's, with which they no longer clash."""
        (args, self.args), kind = events.texts("args"), events.kind[at]
        args, step, is_point = args[at], events.step[at], kind >= Kind.FLOW_START
        unfinished = (events.flags[at] & Flag.UNFINISHED > 0) & (kind == Kind.SPAN)
        args[is_point], step[is_point] = len(self.args), NO_STEP
        self.args.append("{}")
        is_odd = np.array([*map(arguments.is_odd, self.args)])[args] | (kind == Kind.COUNTER)
        for n in np.flatnonzero(is_odd).tolist():
            text = self.args[args[n]]
            if kind[n] == Kind.COUNTER:  # A graph cannot show NaN or infinity, nor JSON hold it.
                text = f'{{"value":"{json.dumps(events.value[at[n]])}"}}'
            self.args.append(arguments.with_ours(text, int(step[n]), bool(unfinished[n])))
            args[n], step[n], unfinished[n] = len(self.args) - 1, NO_STEP, False
        return {"args": args, "step": step, "unfinished": unfinished}

    def _with_losses(self, slices: dict[str, Array], places: dict[str, tuple[int, int]]) -> Items:
        for status in self._trace.lost_without_rows():
            row = {name: getattr(status, name) for name in ("stream", "rank", "host", "pid")}
            row |= {"tid": status.pid, "thread": "ticktrace", "thread_order": 0}
            track = self._tracks.add(row | {"process": "", "process_order": status.rank}, 1)
            places[status.stream] = track, status.seen_ns
        marks = []
        for stream, (track, ns) in places.items():
            if lost := self._trace.lost(stream):
                mark = {"track": track, "ns": ns, "duration": MARK, "args": len(self.args)}
                mark |= {"name": len(self.names), "category": len(self.categories)}
                marks.append(mark | {"step": NO_STEP, "unfinished": False})
                self.args.append(arguments.to_json(lost))
        if marks:
            self.names.append("events lost")
            self.categories.append("ticktrace")
            slices = {name: np.r_[a, [mark[name] for mark in marks]] for name, a in slices.items()}
        return Items(slices)


def _spare_marks(is_slice: Array, is_span: Array, is_point: Array, track: Array, ns: Array) -> None:
    """A point needs no mark of its own where the slice before it is a mark at the same time."""
    at = np.flatnonzero(is_slice)
    later, before = at[1:], at[:-1]
    later, before = later[is_point[later]], before[is_point[later]]
    is_same = (ns[later] == ns[before]) & (track[later] == track[before]) & ~is_span[before]
    is_slice[later[is_same]] = False
