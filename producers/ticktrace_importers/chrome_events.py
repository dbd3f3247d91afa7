"""What each phase of the Chrome trace format becomes.

An event's index is the order in which it is added here, and is part of its identity in the store.
A change to that order needs a new stream id, or a second import would mix two numberings.
"""

import json
import struct
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import Any

from ticktrace_importers import values
from ticktrace_importers.spool import ZERO_TICK, Edge, Edges, Rows
from ticktrace_importers.steps import Steps
from ticktrace_importers.threads import Threads
from ticktrace_importers.values import to_json, to_ns, to_text, whole_number
from ticktrace_schemas.rows import NO_STEP, Flag, Kind

_MARKS, _ASYNC, _FLOWS = frozenset("iIRnTp"), frozenset("beSF"), frozenset("stf")
_TIMED = _MARKS | _ASYNC | _FLOWS | frozenset("XBEC")


class ChromeEvents:
    def __init__(self, rows: Rows, edges: Edges) -> None:
        self.threads, self.steps = Threads(), Steps()
        self.skipped: Counter[str] = Counter()
        self.is_trace = self.has_collectives = False
        self.last_ns = -(1 << 63)
        self._rows, self._edges, self._flow_ends = rows, edges, 0

    def add(self, event: Any) -> None:
        """Raises BadValue."""
        phase = event.get("ph") if type(event) is dict else None
        if type(phase) is not str:
            self.skipped["entries with no phase"] += 1
            return
        self.is_trace = True
        name, args = to_text(event.get("name")), event.get("args")
        if type(args) is not dict:
            args = {} if args is None else {"value": args}
        if phase == "M":
            if not self.threads.describe(name, event.get("pid"), event.get("tid"), args):
                self.skipped["metadata events of other kinds"] += 1
        elif phase not in _TIMED:
            self.skipped[f"events of phase {phase[:8]!a}"] += 1
        elif event.get("ts") is None:
            self.skipped["events with no ts"] += 1
        else:
            self._add_timed(event, phase, name, args)

    def finish(self) -> None:
        """Adds the events that needed the whole file."""
        for track, edges in groupby(self._edges.in_order(), attrgetter("track")):
            if track.startswith("flow"):
                self._add_flow(track, edges)
            else:
                self._add_spans(edges, Flag.RANGE if track.startswith("async") else 0)

    def _add_timed(
        self, event: dict[str, Any], phase: str, name: str, args: dict[str, Any]
    ) -> None:
        ns, category = to_ns("ts", event["ts"]), to_text(event.get("cat"))
        has_duration = phase == "X" and event.get("dur") is not None
        end = ns + to_ns("dur", event["dur"]) if has_duration else ns
        if end < ns:
            self.skipped["spans with a negative dur"] += 1
            return
        self.last_ns = max(self.last_ns, end)
        thread = self.threads.number(event.get("pid"), event.get("tid"))
        if phase == "C":
            self._add_counters(event, ns, thread, name, category, args)
            return
        step = whole_number(args["step"]) if "step" in args else None
        if step is None or step < 0:
            step = NO_STEP
        else:
            del args["step"]
        self.has_collectives |= category == "collective"
        if phase == "X":
            flags = Flag.UNFINISHED if args.get("unfinished") is True else 0
            if flags:
                del args["unfinished"]
            what = step, thread, name, category, self._json(args)
            self.steps.note(name, category, step, thread, ns, end)
            self._rows.add(Kind.SPAN, flags, ns, ZERO_TICK + end, *what)
        elif phase in _MARKS:
            self._rows.add(Kind.MARK, 0, ns, 0, step, thread, name, category, self._json(args))
        elif phase in "BE":
            track = f"thread {thread}"
            self._edges.add(track, ns, phase, thread, step, name, category, self._json(args))
        elif (key := _id_of(event)) is None:
            self.skipped["flow and async events with no id"] += 1
        elif phase in _FLOWS:
            track, text = f"flow {(category, name, key)!a}", self._json({"key": key, **args})
            self._edges.add(track, ns, phase, thread, step, name, category, text)
        else:
            track, edge = f"async {(category, key)!a}", "B" if phase in "bS" else "E"
            self._edges.add(track, ns, edge, thread, step, name, category, self._json(args))
        if "bind_id" in event and phase not in _FLOWS:
            self._add_bound_flow(event, ns, thread, step)

    def _add_counters(
        self, event: dict[str, Any], ns: int, thread: int, name: str, category: str, args: Any
    ) -> None:
        if (instance := event.get("id")) is not None:
            name = f"{name}[{to_text(instance)}]"
        for series, value in args.items() or [("value", None)]:
            if (number := values.to_float(value)) is None:
                self.skipped["counter values that are not numbers"] += 1
                continue
            (bits,) = struct.unpack("<Q", struct.pack("<d", number))
            full_name = name if series == "value" else f"{name}.{to_text(series)}"
            self._rows.add(Kind.COUNTER, 0, ns, bits, NO_STEP, thread, full_name, category, "")

    def _add_bound_flow(self, event: dict[str, Any], ns: int, thread: int, step: int) -> None:
        ends, starts = bool(event.get("flow_in")), bool(event.get("flow_out"))
        if ends or starts:
            key, phase = _id_text(event["bind_id"]), "t" if ends and starts else "sf"[ends]
            what = step, "flow", "bind_id", to_json({"key": key})
            self._edges.add(f"flow {key!a}", ns, phase, thread, *what)

    def _add_flow(self, track: str, edges: Iterable[Edge]) -> None:
        """One flow's halves travel together and in time order, so a slow import pairs the same."""
        for _, ns, phase, thread, step, *text in edges:
            flags = Flag.STREAM_SCOPE | (Flag.RELAY if phase == "t" else 0)
            name, category, args = text
            what = step, thread, name, category, args, track[-values.MAX_NAME_CHARACTERS :]
            if phase != "s":
                self._rows.add(Kind.FLOW_END, flags, ns, self._flow_ends, *what)
                self._flow_ends += 1
            if phase != "f":
                self._rows.add(Kind.FLOW_START, flags, ns, 0, *what)

    def _add_spans(self, edges: Iterable[Edge], flags: int) -> None:
        """On a thread an end closes the innermost span. An async end closes one of its name."""
        stacks: dict[str, list[Edge]] = {}
        for edge in edges:
            if edge.phase == "B":
                stacks.setdefault(edge.name if flags else "", []).append(edge)
                continue
            name = edge.name if flags else ""
            if flags and not name and stacks:
                name = max(stacks, key=lambda name: stacks[name][-1].ns)
            if name not in stacks:
                self.skipped["ends of spans that never began"] += 1
                continue
            begin = stacks[name].pop()
            if not stacks[name]:
                del stacks[name]
            args = begin.args or edge.args
            if begin.args and edge.args:
                args = self._json(json.loads(begin.args) | json.loads(edge.args))
            self._add_span(
                begin._replace(step=max(begin.step, edge.step), args=args), edge.ns, flags
            )
        for stack in stacks.values():
            for begin in stack:
                self._add_span(begin, self.last_ns, flags | Flag.UNFINISHED)

    def _add_span(self, begin: Edge, end_ns: int, flags: int) -> None:
        what = begin.step, begin.thread, begin.name, begin.category, begin.args
        self.steps.note(begin.name, begin.category, begin.step, begin.thread, begin.ns, end_ns)
        self._rows.add(Kind.SPAN, flags, begin.ns, ZERO_TICK + end_ns, *what)

    def _json(self, args: dict[str, Any]) -> str:
        text = to_json(args)
        if len(text) <= values.MAX_ARGS_CHARACTERS:
            return text
        self.skipped[f"arguments of over {values.MAX_ARGS_CHARACTERS:,} characters"] += 1
        sizes = {key: len(to_json({key: value})) for key, value in args.items()}
        room, kept = values.MAX_ARGS_CHARACTERS, set()
        for key in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[key]) >= 0:
                kept.add(key)
        return to_json({key: value for key, value in args.items() if key in kept})


def _id_of(event: dict[str, Any]) -> str | None:
    key, scoped = event.get("id"), event.get("id2")
    if key is None and type(scoped) is dict:
        key = scoped.get("global")
        if "local" in scoped:
            key = f"{_id_text(scoped['local'])} in {_id_text(event.get('pid'))}"
    if key is None:
        return None
    return f"{to_text(event['scope'])}/{_id_text(key)}" if event.get("scope") else _id_text(key)


def _id_text(value: Any) -> str:
    number = whole_number(value) if type(value) is not str else None
    return to_text(value if number is None else number)
