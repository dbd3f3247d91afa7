"""The events of a recording, from the framework's trace and from the ring, on one clock."""

from __future__ import annotations

import json
import math
import mmap
import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ticktrace._collectives import as_json
from ticktrace._shared import credentials, layout, loose_json, tick_source

if TYPE_CHECKING:
    from ticktrace._capture.recording import ProfilerRecording
    from ticktrace._ring import ProcessRing

TraceEvent = dict[str, Any]  # as in a Chrome trace, but with `ts` and `dur` in ns

_PHASES_BY_KIND = {layout.SPAN: "X", layout.MARK: "i", layout.COUNTER: "C"}


class _RingRecord(NamedTuple):
    """The fields of `layout.EVENT`."""

    start_tick: int
    payload: int
    step: int
    name_ref: int
    category_ref: int
    tid: int
    text_offset: int
    text_size: int
    kind: int
    flags: int


def framework_events(recording: ProfilerRecording) -> Iterator[TraceEvent]:
    """Yield the metadata of the profiler's trace, and its events from the first window on."""
    if not recording.trace_path:
        return
    with open(recording.trace_path, encoding="utf-8", errors="replace") as file:
        trace = loose_json.Decoder().decode(file.read()).value
    if isinstance(trace, list):
        trace = {"traceEvents": trace}
    base_ns = int(trace.get("baseTimeNanoseconds", 0)) + recording.shift_ns
    window_starts_ns = [window.start_ns for window in recording.windows]
    for event in trace["traceEvents"]:
        if event.get("ph") == "M":
            yield {key: value for key, value in event.items() if key != "ts"}
        elif "ts" in event:
            event["ts"] = base_ns + _microseconds_to_ns(event["ts"])
            if "dur" in event:
                event["dur"] = _microseconds_to_ns(event["dur"])
            # A kernel runs after the step that launched it, so the last window has no end.
            window_index = bisect_right(window_starts_ns, event["ts"]) - 1
            if window_index >= 0:
                yield _with_step(event, recording.windows[window_index].step)


def ring_events(recording: ProfilerRecording) -> Iterator[TraceEvent]:
    """Yield the recording's spans, marks and counters that the ring still has.

    The ring keeps what is shipped until the space is needed.
    """
    ring = recording.stream.ring
    pid = os.getpid()
    to_ns = _tick_converter(ring)
    name_refs = recording.stream.name_refs.copy()  # Other threads may add to it.
    names = {ref: credentials.redact_name(name) for name, ref in name_refs.items()}
    steps = {window.step for window in recording.windows} - {layout.NO_STEP}
    for record, text in _read_ring(ring, recording.first_event):
        has_names = record.name_ref in names and record.category_ref in names
        if record.kind not in _PHASES_BY_KIND or not has_names:
            continue
        start_ns = to_ns(record.start_tick)
        if start_ns < recording.windows[0].start_ns and record.step not in steps:
            continue
        event = {
            "ph": _PHASES_BY_KIND[record.kind],
            "name": names[record.name_ref],
            "cat": names[record.category_ref],
            "args": json.loads(credentials.redact_arguments(text.decode())),
            "pid": pid,
            "tid": record.tid,
            "ts": start_ns,
        }
        if record.kind == layout.SPAN:
            event["dur"] = max(to_ns(record.payload) - start_ns, 0)
        elif record.kind == layout.COUNTER:
            (value,) = struct.unpack("=d", struct.pack("=Q", record.payload))
            event["args"] = {"value": value if math.isfinite(value) else None}
        yield _with_step(event, record.step)


def _read_ring(ring: ProcessRing, first_event: int) -> Iterator[tuple[_RingRecord, bytes]]:
    """Yield each record from `first_event` on with its arguments, or `{}` if overwritten."""
    capacity = ring.header[layout.CAPACITY]
    text_capacity = ring.header[layout.TEXT_CAPACITY]
    groups_at = layout.file_size(capacity, text_capacity)
    with open(ring.path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        head = ring.header[layout.HEAD]
        # Twice over, so that a text that wraps around is in one piece.
        texts = data[layout.file_size(capacity, 0) : groups_at] * 2
        records = []
        for index in range(max(first_event, head - capacity), head):
            offset = layout.EVENTS_AT + index % capacity * layout.EVENT_SIZE
            records.append(_RingRecord._make(layout.EVENT.unpack_from(data, offset)))
        file.seek(groups_at)
        groups = file.read()  # Read last, it has the group of every one of the records.
    if not records:
        return
    text_head = records[-1].text_offset + records[-1].text_size
    for record in records:
        written_since = (text_head - record.text_offset) & layout.UINT32_MASK
        if record.text_size and written_since <= text_capacity:
            start = record.text_offset % text_capacity
            yield record, as_json(texts[start : start + record.text_size], groups)
        else:
            yield record, b"{}"


def _tick_converter(ring: ProcessRing) -> Callable[[int], int]:
    """Return a function from ticks to Unix ns, at the clock's mean rate since the ring was made."""
    first_tick, first_monotonic_ns, first_wall_ns = ring.first_anchor
    now_tick, now_monotonic_ns, _ = tick_source.read_anchor(ring.header[layout.CLOCK])
    elapsed_ticks = now_tick - first_tick
    elapsed_ns = now_monotonic_ns - first_monotonic_ns

    def to_ns(tick: int) -> int:
        return first_wall_ns + (tick - first_tick) * elapsed_ns // elapsed_ticks

    return to_ns


def _microseconds_to_ns(microseconds: object) -> int:
    """A float cannot hold a Unix time to the nanosecond, so this goes by way of decimal digits."""
    return round(Decimal(str(microseconds)) * 1000)


def _with_step(event: TraceEvent, step: int) -> TraceEvent:
    """Add the step to an event's arguments. Those of a counter are all drawn as its values."""
    if step != layout.NO_STEP and event["ph"] != "C":
        event["args"] = (event.get("args") or {}) | {"step": step}
    return event
