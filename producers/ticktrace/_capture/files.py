"""The files that `profile()` leaves in its `output_path`: our events with the framework's."""

from __future__ import annotations

import json
import math
import mmap
import os
import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from decimal import Decimal
from itertools import count
from typing import TYPE_CHECKING, Any

from ticktrace._shared import credentials, layout, loose_json, tick_source

if TYPE_CHECKING:
    from ticktrace._capture.recording import Recording

Event = dict[str, Any]  # as in a Chrome trace, but with `ts` and `dur` in ns

_PHASES = {layout.SPAN: "X", layout.MARK: "i", layout.COUNTER: "C"}
_KINDS = {"X": "span", "i": "mark", "I": "mark", "C": "counter"}
_LAST_BACKSLASH = re.compile(r'(?<!\\)((?:\\\\)*)\\\\(?=")')  # of a string in JSON


def write(recording: Recording) -> list[str]:
    """Gives the paths. The folder is new, so nothing is overwritten."""
    settings, rank = recording.settings, recording.stream.identity["rank"]
    steps = [step for step, _, _ in recording.windows if step != layout.NO_STEP]
    name = f"rank{rank}" + (f"_start{steps[0]}_stop{steps[-1]}" if steps else "")
    folder = _new_folder(os.path.join(os.path.abspath(settings.output_path), name))
    events, paths = [*_own_events(recording), *_framework_events(recording)], []
    if "text" in settings.export_type:
        paths.append(os.path.join(folder, "trace_view.json"))
        _write_text(f"{paths[-1]}.new", events, recording.windows[0][1], rank)
    if "db" in settings.export_type:
        from ticktrace._shared import trace_database

        paths.append(os.path.join(folder, "trace.db"))
        trace_database.write(
            f"{paths[-1]}.new", (_row(e, rank) for e in events if e["ph"] in _KINDS)
        )
    for path in paths:
        os.rename(f"{path}.new", path)
    return paths


def _new_folder(wanted: str) -> str:
    os.makedirs(os.path.dirname(wanted), exist_ok=True)
    numbers, folder = count(2), wanted
    while True:
        try:
            os.mkdir(folder)
            return folder
        except FileExistsError:
            folder = f"{wanted}_{next(numbers)}"


def _write_text(path: str, events: list[Event], base_ns: int, rank: object) -> None:
    def in_microseconds(event: Event) -> Event:
        times = {"ts": event["ts"] - base_ns} if "ts" in event else {}
        times |= {"dur": event["dur"]} if "dur" in event else {}
        return event | {key: ns / 1000 for key, ns in times.items()}

    trace = {"baseTimeNanoseconds": base_ns, "distributedInfo": {"rank": rank}}
    text = json.dumps(trace | {"traceEvents": list(map(in_microseconds, events))})
    # Perfetto takes any quote after a backslash as escaped, and then refuses the whole file.
    if '\\\\"' in text:
        text = _LAST_BACKSLASH.sub(r"\1\\u005c", text)
    with open(path, "w", encoding="ascii") as file:
        file.write(text)


def _row(event: Event, rank: object) -> tuple[object, ...]:
    args, kind = dict(event.get("args") or {}), _KINDS[event["ph"]]
    step, value = args.pop("step", None), args.get("value") if kind == "counter" else None
    what = rank, event.get("pid"), event.get("tid"), kind, event.get("cat", ""), event.get("name")
    return (*what, event["ts"], event.get("dur", 0), step, value, json.dumps(args))


def _framework_events(recording: Recording) -> Iterator[Event]:
    if not recording.trace:
        return
    with open(recording.trace, encoding="utf-8", errors="replace") as file:
        trace = loose_json.Decoder().decode(file.read()).value
    if isinstance(trace, list):
        trace = {"traceEvents": trace}
    base_ns = int(trace.get("baseTimeNanoseconds", 0)) + recording.shift_ns
    starts = [start for _, start, _ in recording.windows]
    for event in trace["traceEvents"]:
        if event.get("ph") == "M":
            yield {key: value for key, value in event.items() if key != "ts"}
        elif "ts" in event:
            times = {k: round(Decimal(str(event[k])) * 1000) for k in ("ts", "dur") if k in event}
            event |= times | {"ts": base_ns + times["ts"]}
            # A kernel runs after the step that launched it, so the last window has no end.
            if (at := bisect_right(starts, event["ts"]) - 1) >= 0:
                yield _in_step(event, recording.windows[at][0])


def _in_step(event: Event, step: int) -> Event:
    if step != layout.NO_STEP and event["ph"] != "C":
        event["args"] = (event.get("args") or {}) | {"step": step}
    return event


def _own_events(recording: Recording) -> Iterator[Event]:
    """Those that the ring still has. It keeps what is shipped until the space is needed."""
    ring, pid = recording.stream.ring, os.getpid()
    header, (first_tick, first_monotonic, first_wall) = ring.header, ring.first_anchor
    tick, monotonic, _ = tick_source.read_anchor(header[layout.CLOCK])
    capacity, text_capacity = header[layout.CAPACITY], header[layout.TEXT_CAPACITY]
    names = {
        ref: credentials.redact_name(name) for name, ref in recording.stream.names.copy().items()
    }
    steps = {step for step, _, _ in recording.windows} - {layout.NO_STEP}

    def to_ns(ticks: int) -> int:
        elapsed = (ticks - first_tick) * (monotonic - first_monotonic) // (tick - first_tick)
        return first_wall + elapsed

    with open(ring.path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        head, texts = header[layout.HEAD], data[layout.file_size(capacity, 0) :] * 2
        places = (n % capacity for n in range(max(recording.first_event, head - capacity), head))
        rows = [layout.EVENT.unpack_from(data, layout.file_size(at, 0)) for at in places]
    text_head = sum(rows[-1][6:8]) if rows else 0
    for start, payload, step, name, category, tid, text_at, size, kind, _ in rows:
        if kind not in _PHASES or name not in names or category not in names:
            continue
        if to_ns(start) < recording.windows[0][1] and step not in steps:
            continue
        is_intact = size and (text_head - text_at) & 0xFFFFFFFF <= text_capacity
        text = texts[(at := text_at % text_capacity) : at + size] if is_intact else b"{}"
        args = json.loads(credentials.redact_arguments(text.decode()))
        event = {"ph": _PHASES[kind], "name": names[name], "cat": names[category], "args": args}
        event |= {"pid": pid, "tid": tid, "ts": to_ns(start)}
        if kind == layout.SPAN:
            event["dur"] = max(to_ns(payload) - to_ns(start), 0)
        elif kind == layout.COUNTER:
            (value,) = struct.unpack("=d", struct.pack("=Q", payload))
            event["args"] = {"value": value if math.isfinite(value) else None}
        yield _in_step(event, step)
