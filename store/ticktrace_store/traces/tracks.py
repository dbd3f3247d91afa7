"""Arranges rows as processes and tracks, the same for every file format."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Flag
from ticktrace_schemas.status import Status
from ticktrace_store.table import with_plain_args
from ticktrace_store.traces.arguments import to_json, with_step
from ticktrace_store.traces.lanes import Lanes

_THREAD = ["stream", "rank", "host", "pid", "tid", "thread"]
_PROCESS = ["process", "process_order", "thread_order"]
_EVENT = ["kind", "start_ns", "duration_ns", "name", "category", "args", "step", "flags", "value"]
_DRAWN = ["span", "mark", "counter", "probe"]
_LARGEST_ID = (1 << 31) - 1


class Slice(NamedTuple):
    start_ns: int
    duration_ns: int | None  # None for a mark
    name: str
    category: str
    args: str  # a JSON object


class FlowPoint(NamedTuple):
    is_end: bool
    id: int
    ns: int
    name: str
    category: str


@dataclass
class Track:
    tid: int
    name: str
    order: int
    slices: list[Slice] = field(default_factory=list)  # nested, in order of start
    flow_points: list[FlowPoint] = field(default_factory=list)  # each inside a slice or on a mark
    counters: list[tuple[int, str, str, float]] = field(default_factory=list)  # ns, name, category


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    order: int


class Ids:
    """Keeps an id where it is valid and free, and else gives another."""

    def __init__(self, least: int = 0) -> None:
        self._used: set[int] = set()
        self._least, self._spare = least, _LARGEST_ID

    def take(self, wanted: int = -1) -> int:
        while wanted in self._used or not self._least <= wanted <= _LARGEST_ID:
            wanted, self._spare = self._spare, self._spare - 1
        self._used.add(wanted)
        return wanted


@dataclass
class Trace:
    rows: pa.Table
    streams: Mapping[str, Status]
    # For each stream that the trace is about, with rows or without: its events lost on the way.
    missing: Mapping[str, int] = field(default_factory=dict)
    progress: Callable[[int, int], None] = lambda done, total: None
    given_base_ns: int | None = None

    @property
    def base_ns(self) -> int:
        if self.given_base_ns is not None:
            return self.given_base_ns
        start = self.rows["start_ns"]
        earliest = pc.min_element_wise(start, pc.add(start, self.rows["duration_ns"]))
        marks = (status.seen_ns for status in self._lost_without_rows())
        return min([*marks, *([pc.min(earliest).as_py()] if len(start) else [])], default=0)

    @property
    def ranks(self) -> list[int]:
        hosts = pa.array([key for key, s in self.streams.items() if s.role == "host"], pa.string())
        rows = self.rows.select(["stream", "rank"]).filter(~pc.field("stream").isin(hosts))
        return sorted(pc.unique(rows["rank"]).to_pylist())

    def tracks(self) -> Iterator[tuple[Process, Track]]:
        """One thread at a time, so that only one is ever held as Python objects."""
        rows, pids = _in_order(with_plain_args(self.rows), self._owners()), Ids()
        processes: dict[tuple[str, int], tuple[Process, Ids]] = {}
        told_of_loss: set[str] = set()
        one_rank = len(self.ranks) == 1
        keys = np.stack([_codes(rows["stream"]), rows["pid"].to_numpy(), rows["tid"].to_numpy()])
        changes = np.flatnonzero((keys[:, 1:] != keys[:, :-1]).any(axis=0)) + 1
        for first, last in pairwise([0, *changes.tolist(), len(rows)] if len(rows) else []):
            part = rows.slice(first, last - first)
            # A flow's start knows less about its thread than the thread's own events do.
            own = int(np.argmax(_codes(part["kind"]) != _code_of(part["kind"], "s")))
            (about,) = part.select(_THREAD + _PROCESS).slice(own, 1).to_pylist()
            stream = about["stream"]
            if (stream, about["pid"]) not in processes:
                order = about["process_order"] if one_rank else about["rank"]
                process = Process(pids.take(about["pid"]), self._process_name(about), order)
                processes[stream, about["pid"]] = process, Ids()
            process, tids = processes[stream, about["pid"]]
            name = about["thread"] or f"thread {about['tid']}"
            tid = tids.take(about["tid"] or process.pid)  # To Perfetto, tid 0 is the pid.
            main = Track(
                tid if about["tid"] or tid != process.pid else 0, name, about["thread_order"]
            )
            tracks = _fill(main, part, tids)
            if stream not in told_of_loss:
                told_of_loss.add(stream)
                self._show_loss(stream, main, part["start_ns"][-1].as_py())
            yield from ((process, track) for track in tracks)
            self.progress(last, len(rows))
        for status in self._lost_without_rows():
            about = {
                "process": "",
                **{n: getattr(status, n) for n in ("stream", "rank", "host", "pid")},
            }
            process = Process(pids.take(status.pid), self._process_name(about), status.rank)
            self._show_loss(
                status.stream, track := Track(process.pid, "ticktrace", 0), status.seen_ns
            )
            yield process, track

    def _owners(self) -> dict[str, str]:
        """A capture is drawn on the threads of its process, where operators nest in its spans."""
        latest: dict[tuple[object, ...], str] = {}
        owners = {}
        for status in sorted(self.streams.values(), key=lambda status: status.started_ns):
            process = status.attempt, status.rank, status.host, status.pid
            if status.role != "capture":
                latest[process] = status.stream
            elif process in latest:
                owners[status.stream] = latest[process]
        return owners

    def _lost_without_rows(self) -> list[Status]:
        lost = [s for key, n in self.missing.items() if (s := self.streams[key]).dropped or n]
        if not lost:
            return []
        drawn = self.rows.select(["stream", "kind"]).filter(
            pc.field("kind").isin([*_DRAWN, "flow"])
        )
        present = set(pc.unique(drawn["stream"]).to_pylist())
        return [status for status in lost if status.stream not in present]

    def _process_name(self, about: dict[str, Any]) -> str:
        name, status = f"rank {about['rank']}", self.streams.get(about["stream"])
        if status and status.role == "host":
            return f"host {about['host']}"
        if about["process"] or (status and status.imported):
            return f"{name}: {about['process'] or about['pid']}"
        role = " worker" if status and status.role == "worker" else ""
        return f"{name}{role} ({about['host']}, pid {about['pid']})"

    def _show_loss(self, stream: str, track: Track, ns: int) -> None:
        status = self.streams.get(stream)
        lost = {"dropped": status.dropped if status else 0, "missing": self.missing.get(stream, 0)}
        if any(lost.values()):
            track.slices.append(Slice(ns, None, "events lost", "ticktrace", to_json(lost)))


def _in_order(rows: pa.Table, owners: dict[str, str]) -> pa.Table:
    """The rows that are drawn, and the two points of each flow, by thread and time."""
    drawn = rows.filter(pc.field("kind").isin(_DRAWN)).select(_THREAD + _PROCESS + _EVENT)
    flows = rows.filter(pc.field("kind") == "flow")
    parts = [{name: drawn[name] for name in drawn.column_names}]
    for kind, prefix in (("s", "peer_"), ("f", "")):
        point = {name: flows[prefix * (name in _THREAD) + name] for name in drawn.column_names}
        point["kind"] = pa.repeat(kind, len(flows)).dictionary_encode()
        point["duration_ns"] = np.full(len(flows), -1)  # after whatever starts at the same time
        point["value"] = np.arange(1.0, len(flows) + 1)  # the flow's id
        if kind == "f":
            point["start_ns"] = pc.add(flows["start_ns"], flows["duration_ns"])
        parts.append(point)
    rows = pa.concat_tables(map(pa.table, parts)).unify_dictionaries().combine_chunks()
    if owners and len(rows):
        names = rows["stream"].chunk(0).dictionary.to_pylist()
        shown = pa.array([owners.get(name, name) for name in names]).dictionary_encode()
        rows = rows.set_column(0, "stream", shown.take(_codes(rows["stream"])))
    stream, pid, tid = _codes(rows["stream"]), rows["pid"].to_numpy(), rows["tid"].to_numpy()
    by_time = -rows["duration_ns"].to_numpy(), rows["start_ns"].to_numpy()
    return rows.take(np.lexsort((*by_time, tid, pid, stream, rows["rank"].to_numpy())))


def _fill(main: Track, part: pa.Table, tids: Ids) -> list[Track]:
    tracks, lanes = [main], Lanes()
    columns = (_values(part[name]) for name in _EVENT)
    for kind, ns, duration, name, category, args, step, flags, value in zip(*columns, strict=True):
        if kind == "span":
            lane = lanes.place(ns, ns + duration, bool(flags & Flag.RANGE))
            if lane == len(tracks):
                tracks.append(Track(tids.take(), f"{main.name} (overlap {lane})", main.order))
            args = with_step(args, step, flags & Flag.UNFINISHED)
            tracks[lane].slices.append(Slice(ns, duration, name, category, args))
        elif kind in ("s", "f"):
            around = lanes.around(ns)
            if around is None and not (main.slices and main.slices[-1][:2] == (ns, None)):
                main.slices.append(Slice(ns, None, name, category, "{}"))
            point = FlowPoint(kind == "f", int(value), ns, name, category)
            tracks[around or 0].flow_points.append(point)
        elif kind == "counter" and math.isfinite(value):
            main.counters.append((ns, name, category, value))
        else:
            if kind == "counter":  # A graph cannot show NaN or infinity, and JSON cannot hold it.
                args = f'{{"value":"{json.dumps(value)}"}}'
            main.slices.append(Slice(ns, None, name, category, with_step(args, step, 0)))
    return tracks


def _codes(column: pa.ChunkedArray) -> Any:
    return column.chunk(0).indices.to_numpy() if len(column) else np.zeros(0, int)


def _code_of(column: pa.ChunkedArray, text: str) -> int:
    return int(column.chunk(0).dictionary.index(text).as_py())


def _values(column: pa.ChunkedArray) -> list[Any]:
    if not pa.types.is_dictionary(column.type):
        return list(column.to_pylist() if column.null_count else column.to_numpy().tolist())
    used, codes = np.unique(_codes(column), return_inverse=True)
    texts = column.chunk(0).dictionary.take(used).to_pylist()
    return [texts[code] for code in codes.tolist()]
