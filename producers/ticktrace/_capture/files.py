"""The files that `profile()` leaves in its `output_path`: our events with the framework's."""

from __future__ import annotations

import json
import os
import re
from itertools import count
from typing import TYPE_CHECKING

from ticktrace._capture.trace_events import TraceEvent, framework_events, ring_events
from ticktrace._shared import layout

if TYPE_CHECKING:
    from ticktrace._capture.recording import ProfilerRecording

_KINDS_BY_PHASE = {"X": "span", "i": "mark", "I": "mark", "C": "counter"}
_LAST_BACKSLASH = re.compile(r'(?<!\\)((?:\\\\)*)\\\\(?=")')  # of a string in JSON


def write(recording: ProfilerRecording) -> list[str]:
    """Write a recording's files into a new folder, and return their paths."""
    settings = recording.settings
    rank = recording.stream.identity["rank"]
    steps = [window.step for window in recording.windows if window.step != layout.NO_STEP]
    name = f"rank{rank}"
    if steps:
        name += f"_start{steps[0]}_stop{steps[-1]}"
    folder = _make_new_folder(os.path.join(os.path.abspath(settings.output_path), name))
    events = [*ring_events(recording), *framework_events(recording)]
    paths = []
    if "text" in settings.export_type:
        path = os.path.join(folder, "trace_view.json")
        _write_chrome_trace(f"{path}.new", events, recording.windows[0].start_ns, rank)
        paths.append(path)
    if "db" in settings.export_type:
        from ticktrace._shared import trace_database

        path = os.path.join(folder, "trace.db")
        rows = (_database_row(event, rank) for event in events if event["ph"] in _KINDS_BY_PHASE)
        trace_database.write(f"{path}.new", rows)
        paths.append(path)
    for path in paths:
        os.rename(f"{path}.new", path)
    return paths


def _make_new_folder(path: str) -> str:
    """Make a folder at `path`, or if that is taken at `path_2` and so on. Returns its path."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    suffixes = count(2)
    folder = path
    while True:
        try:
            os.mkdir(folder)
            return folder
        except FileExistsError:
            folder = f"{path}_{next(suffixes)}"


def _write_chrome_trace(path: str, events: list[TraceEvent], base_ns: int, rank: object) -> None:
    trace = {
        "baseTimeNanoseconds": base_ns,
        "distributedInfo": {"rank": rank},
        "traceEvents": [_in_microseconds(event, base_ns) for event in events],
    }
    text = json.dumps(trace)
    # Perfetto takes any quote after a backslash as escaped, and then refuses the whole file.
    if '\\\\"' in text:
        text = _LAST_BACKSLASH.sub(r"\1\\u005c", text)
    with open(path, "w", encoding="ascii") as file:
        file.write(text)


def _in_microseconds(event: TraceEvent, base_ns: int) -> TraceEvent:
    converted = dict(event)
    if "ts" in event:
        converted["ts"] = (event["ts"] - base_ns) / 1000
    if "dur" in event:
        converted["dur"] = event["dur"] / 1000
    return converted


def _database_row(event: TraceEvent, rank: object) -> tuple[object, ...]:
    """Return an event's values in the order of `trace_database.COLUMNS`."""
    kind = _KINDS_BY_PHASE[event["ph"]]
    args = dict(event.get("args") or {})
    step = args.pop("step", None)
    value = args.get("value") if kind == "counter" else None
    return (
        rank,
        event.get("pid"),
        event.get("tid"),
        kind,
        event.get("cat", ""),
        event.get("name"),
        event["ts"],
        event.get("dur", 0),
        step,
        value,
        json.dumps(args),
    )
