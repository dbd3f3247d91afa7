"""The events of a Chrome trace that have to be matched up: flows, and spans in two parts."""

import json
from collections.abc import Callable, Iterable
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

import numpy as np

from ticktrace_importers.entries import Entry
from ticktrace_importers.recording import Recording
from ticktrace_importers.spool import ZERO_TICK, Edge, Edges, Row, ticks
from ticktrace_importers.values import MAX_NAME_CHARACTERS, to_json, to_text, whole_number
from ticktrace_schemas.rows import Flag, Kind

FLOWS, PAIRED = frozenset("stf"), frozenset("BEbeSF")


class ChromeEdges:
    def __init__(self, recording: Recording, fitted: Callable[[dict[str, Any]], str]) -> None:
        """`fitted` makes arguments JSON of a size that a record can hold."""
        self._recording, self._fitted = recording, fitted
        self._flows, self._spans = Edges(), Edges()

    def add(self, found: Iterable[tuple[Entry, int, int, int, str, str, str]]) -> None:
        """Each entry with its ns, thread, step, name, category and arguments."""
        flows, spans = [], []
        for entry, ns, thread, step, name, category, args in found:
            phase = entry.ph
            if phase in "BE":
                spans.append((f"thread {thread}", ns, phase, thread, step, name, category, args))
            elif phase not in FLOWS and phase not in PAIRED:
                pass
            elif (key := _id_of(entry)) is None:
                self._recording.skipped["flow and async events with no id"] += 1
            elif phase in FLOWS:
                track, args = f"{key} {name} {category}", _with_key(key, args)
                flows.append((track, ns, phase, thread, step, name, category, args))
            else:
                track, edge = f"async {(category, key)!a}", "B" if phase in "bS" else "E"
                spans.append((track, ns, edge, thread, step, name, category, args))
            if entry.bind_id is not None and phase not in FLOWS:
                ends, starts, key = bool(entry.flow_in), bool(entry.flow_out), _text(entry.bind_id)
                what = thread, step, "flow", "bind_id", _with_key(key, "")
                edge = "t" if ends and starts else "sf"[ends]
                flows += [(key, ns, edge, *what)] * (ends or starts)
        self._flows.add(flows)
        self._spans.add(spans)

    def finish(self) -> None:
        for chunk in self._flows.in_order():
            self._add_halves(Edge._make(zip(*chunk, strict=True))._asdict())
        edges = map(Edge._make, chain.from_iterable(self._spans.in_order()))
        for track, own in groupby(edges, attrgetter("track")):
            self._add_spans(own, Flag.RANGE if track.startswith("async") else 0)

    def close(self) -> None:
        self._flows.close()
        self._spans.close()

    def _add_halves(self, edges: dict[str, Any]) -> None:
        """One flow's halves travel together and in time order, so a slow import pairs the same."""
        phases = np.array(edges["phase"])
        order = np.repeat(np.arange(len(phases)), 1 + (phases == "t"))
        columns = {name: edges[name] for name in ("thread", "step", "name", "category", "args")}
        columns["key"] = [track[:MAX_NAME_CHARACTERS] for track in edges["track"]]
        columns["start"] = ticks(edges["ns"])
        columns["flags"] = Flag.STREAM_SCOPE | Flag.RELAY * (phases == "t")
        parts = [columns | {"kind": np.where(phases == "s", Kind.FLOW_START, Kind.FLOW_END)}]
        if len(order) > len(phases):  # A relay is an end and then a start.
            parts.append(columns | {"kind": Kind.FLOW_START})
            order[1:] += len(phases) * (order[1:] == order[:-1])
        self._recording.rows.add_many(*parts, order=order)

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
                self._recording.skipped["ends of spans that never began"] += 1
                continue
            begin = stacks[name].pop()
            if not stacks[name]:
                del stacks[name]
            args = begin.args or edge.args
            if begin.args and edge.args:
                args = self._fitted(json.loads(begin.args) | json.loads(edge.args))
            begin = begin._replace(step=max(begin.step, edge.step), args=args)
            self._add_span(begin, edge.ns, flags)
        for stack in stacks.values():
            for begin in stack:
                self._add_span(begin, self._recording.last_ns, flags | Flag.UNFINISHED)

    def _add_span(self, begin: Edge, end_ns: int, flags: int) -> None:
        _, ns, _, thread, step, name, category, args = begin
        row = Row(
            Kind.SPAN, ZERO_TICK + ns, ZERO_TICK + end_ns, thread, name, category, args, step, flags
        )
        self._recording.steps.note(row)
        self._recording.rows.add(row)


def _with_key(key: str, args: str) -> str:
    if args:
        return to_json({"key": key} | json.loads(args))
    return f'{{"key":"{key}"}}' if key.isalnum() else to_json({"key": key})


def _id_of(entry: Entry) -> str | None:
    key, scoped = entry.id, entry.id2
    if key is None and type(scoped) is dict:
        key = scoped.get("global")
        if "local" in scoped:
            key = f"{_text(scoped['local'])} in {_text(entry.pid)}"
    if key is None:
        return None
    return f"{to_text(entry.scope)}/{_text(key)}" if entry.scope else _text(key)


def _text(value: Any) -> str:
    if type(value) is int:
        return str(value)
    number = whole_number(value) if type(value) is not str else None
    return to_text(value if number is None else number)
