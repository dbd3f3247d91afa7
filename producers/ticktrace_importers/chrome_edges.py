"""Matches up the events of a Chrome trace that come in parts: flows, and begin and end pairs."""

import json
from collections.abc import Callable, Iterable
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

import numpy as np

from ticktrace_importers.edge_sorter import Edge, EdgeSorter
from ticktrace_importers.entries import ChromeEntry
from ticktrace_importers.recording import ParsedFile
from ticktrace_importers.spool import ZERO_TICK, EventRow, to_ticks
from ticktrace_importers.values import MAX_NAME_CHARACTERS, to_int, to_json, to_text
from ticktrace_schemas.rows import EventFlag, EventKind

_FLOW_PHASES = frozenset("stf")  # start, relay ("step" in Chrome's terms) and finish
_THREAD_PHASES = frozenset("BE")  # begin and end, matched by their thread
_ASYNC_PHASES = frozenset("beSF")  # begin and end, matched by their id; S and F are the older form
EDGE_PHASES = _FLOW_PHASES | _THREAD_PHASES | _ASYNC_PHASES


class EdgeMatcher:
    """Collects edges while a file is read, and at its end adds their spans and flow halves."""

    def __init__(self, recording: ParsedFile, encode_args: Callable[[dict[str, Any]], str]) -> None:
        """`encode_args` turns arguments into JSON of a size that a record can hold."""
        self._recording = recording
        self._encode_args = encode_args
        self._flow_edges = EdgeSorter()
        self._span_edges = EdgeSorter()

    def add(self, events: Iterable[tuple[ChromeEntry, int, int, int, str, str, str]]) -> None:
        """Collects the edges of entries that have one of EDGE_PHASES or a `bind_id`.

        Each entry comes with its ns, thread, step, name, category and arguments.
        """
        # These hold plain tuples with the fields of `Edge`, which are much quicker to make.
        flows = []
        spans = []
        for entry, ns, thread, step, name, category, args in events:
            phase = entry.ph
            if phase in _THREAD_PHASES:
                spans.append((f"thread {thread}", ns, phase, thread, step, name, category, args))
            elif phase in EDGE_PHASES:
                key = _entry_id(entry)
                if key is None:
                    self._recording.skipped["flow and async events with no id"] += 1
                elif phase in _FLOW_PHASES:
                    group = f"{key} {name} {category}"
                    args = _args_with_key(key, args)
                    flows.append((group, ns, phase, thread, step, name, category, args))
                else:
                    group = f"async {(category, key)!a}"
                    span_phase = "B" if phase in "bS" else "E"
                    spans.append((group, ns, span_phase, thread, step, name, category, args))

            if entry.bind_id is not None and phase not in _FLOW_PHASES:
                if entry.flow_in:
                    flow_phase = "t" if entry.flow_out else "f"
                elif entry.flow_out:
                    flow_phase = "s"
                else:
                    continue
                key = _id_text(entry.bind_id)
                args = _args_with_key(key, "")
                flows.append((key, ns, flow_phase, thread, step, "flow", "bind_id", args))
        self._flow_edges.add(flows)
        self._span_edges.add(spans)

    def finish(self) -> None:
        """Adds the flow halves to the recording, and then the spans."""
        for chunk in self._flow_edges.sorted_chunks():
            columns = zip(*chunk, strict=True)
            self._add_flow_halves(dict(zip(Edge._fields, columns, strict=True)))
        edges = map(Edge._make, chain.from_iterable(self._span_edges.sorted_chunks()))
        for group, group_edges in groupby(edges, attrgetter("group")):
            self._add_spans(group_edges, is_async=group.startswith("async"))

    def close(self) -> None:
        self._flow_edges.close()
        self._span_edges.close()

    def _add_flow_halves(self, edges: dict[str, Any]) -> None:
        """Adds sorted flow edges, given as columns.

        One flow's halves travel together and in time order, so a slow import pairs them the same
        way as a quick one.
        """
        phases = np.array(edges["phase"])
        is_relay = phases == "t"
        columns = {name: edges[name] for name in ("thread", "step", "name", "category", "args")}
        columns["key"] = [group[:MAX_NAME_CHARACTERS] for group in edges["group"]]
        columns["start"] = to_ticks(edges["ns"])
        columns["flags"] = EventFlag.STREAM_SCOPE | np.where(is_relay, EventFlag.RELAY, 0)
        halves = columns | {
            "kind": np.where(phases == "s", EventKind.FLOW_START, EventKind.FLOW_END)
        }
        if not is_relay.any():
            self._recording.spool.add_many(halves)
            return
        # A relay is an end and then a start. Its start comes from a second copy of the columns.
        starts = columns | {"kind": EventKind.FLOW_START}
        order = np.repeat(np.arange(len(phases)), np.where(is_relay, 2, 1))
        is_repeat = np.r_[False, order[1:] == order[:-1]]
        order[is_repeat] += len(phases)
        self._recording.spool.add_many(halves, starts, order=order)

    def _add_spans(self, edges: Iterable[Edge], is_async: bool) -> None:
        """Pairs the sorted begins and ends of one group.

        On a thread, an end closes the innermost span. An async end closes the innermost span of
        its name, or the latest of all if it has no name.
        """
        flags = EventFlag.RANGE if is_async else 0
        stacks: dict[str, list[Edge]] = {}  # the open begins, by name if they are async
        for edge in edges:
            name = edge.name if is_async else ""
            if edge.phase == "B":
                stacks.setdefault(name, []).append(edge)
                continue
            if is_async and not name and stacks:
                name = max(stacks, key=lambda name: stacks[name][-1].ns)
            if name not in stacks:
                self._recording.skipped["ends of spans that never began"] += 1
                continue
            begin = stacks[name].pop()
            if not stacks[name]:
                del stacks[name]
            if begin.args and edge.args:
                args = self._encode_args(json.loads(begin.args) | json.loads(edge.args))
            else:
                args = begin.args or edge.args
            begin = begin._replace(step=max(begin.step, edge.step), args=args)
            self._add_span(begin, edge.ns, flags)
        for stack in stacks.values():
            for begin in stack:
                self._add_span(begin, self._recording.last_ns, flags | EventFlag.UNFINISHED)

    def _add_span(self, begin: Edge, end_ns: int, flags: int) -> None:
        _, start_ns, _, thread, step, name, category, args = begin
        start = ZERO_TICK + start_ns
        end = ZERO_TICK + end_ns
        row = EventRow(EventKind.SPAN, start, end, thread, name, category, args, step, flags)
        self._recording.steps.note(row)
        self._recording.spool.add(row)


def _args_with_key(key: str, args: str) -> str:
    """Adds a flow's key to the JSON of its arguments."""
    if args:
        return to_json({"key": key} | json.loads(args))
    if key.isalnum():  # It needs no escaping, and this is much quicker.
        return f'{{"key":"{key}"}}'
    return to_json({"key": key})


def _entry_id(entry: ChromeEntry) -> str | None:
    """Returns what ties a flow or async event to its partners: its `id` or `id2`, and `scope`."""
    key = entry.id
    if key is None and type(entry.id2) is dict:
        if "local" in entry.id2:
            key = f"{_id_text(entry.id2['local'])} in {_id_text(entry.pid)}"
        else:
            key = entry.id2.get("global")
    if key is None:
        return None
    if entry.scope:
        return f"{to_text(entry.scope)}/{_id_text(key)}"
    return _id_text(key)


def _id_text(value: Any) -> str:
    """Converts an id to text, in which the numbers 7 and 7.0 are the same."""
    if type(value) is int:
        return str(value)
    number = None if type(value) is str else to_int(value)
    return to_text(value if number is None else number)
