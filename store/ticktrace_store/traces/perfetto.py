"""Perfetto's protobuf trace format, as TrackEvent packets.

Packets are assembled from pieces of wire format, so the few fields used here need no
protobuf runtime. Field numbers are from Perfetto's `perfetto_trace.proto`.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import NO_STEP, Array
from ticktrace_store.traces import byte_columns
from ticktrace_store.traces.arguments import from_json, to_json
from ticktrace_store.traces.drawing import MARK, Drawing, Items
from ticktrace_store.traces.trace import Trace
from ticktrace_store.traces.tracks import Ids

# TracePacket
_TIMESTAMP, _SEQUENCE, _EVENT, _INTERNED, _SEQUENCE_FLAGS, _DESCRIPTOR = 8, 10, 11, 12, 13, 60
_STATE_CLEARED, _NEEDS_STATE = 1, 2
# TrackEvent
_CATEGORY_IID, _ANNOTATION, _LEGACY, _TYPE, _NAME_IID, _TRACK, _VALUE = 3, 4, 6, 9, 10, 11, 44
_BEGIN, _END, _INSTANT, _COUNTER = 1, 2, 3, 4
# TrackDescriptor
_UUID, _NAME, _PROCESS, _THREAD, _PARENT, _IS_COUNTER = 1, 2, 3, 4, 5, 8
# InternedData
_CATEGORIES, _NAMES = 1, 2
_WIDE = 9  # bytes of a varint of 63 bits


def _varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    out.append(number)
    return bytes(out)


_small = lru_cache(maxsize=4096)(_varint)


def _int(field: int, number: int) -> bytes:
    return _small(field << 3) + _varint(number)


def _double(field: int, number: float) -> bytes:
    return _small(field << 3 | 1) + struct.pack("<d", number)


def _bytes(field: int, *parts: bytes) -> bytes:
    data = b"".join(parts)
    return _small(field << 3 | 2) + _small(len(data)) + data


def _string(field: int, text: str) -> bytes:
    return _bytes(field, text.encode("utf-8", "backslashreplace"))


_IN_SEQUENCE = _int(_SEQUENCE, 1) + _int(_SEQUENCE_FLAGS, _NEEDS_STATE)


def write(trace: Trace, file: BinaryIO) -> None:
    drawing = Drawing(trace)
    packets = _Packets(drawing, max(-trace.base_ns, 0))
    file.write(b"".join(packets.preamble()))
    for chunk in drawing.chunks(drawing.slices):
        for part in packets.slices(chunk):
            byte_columns.write(file, part)
    for items, make in ((drawing.counters, packets.counters), (drawing.points, packets.points)):
        for chunk in drawing.chunks(items):
            byte_columns.write(file, make(chunk))


class _Packets:
    """Perfetto sorts them by time, and keeps the file's order where that is the same."""

    def __init__(self, drawing: Drawing, shift_ns: int) -> None:
        self._drawing, self._shift_ns = drawing, shift_ns  # Timestamps cannot be negative.
        self._uuids = count(len(drawing.tracks) + 1)  # A track's is its place, from 1.
        self._processes: dict[int, tuple[int, int]] = {}  # by pid: its uuid, and its pid here
        self._counters: dict[tuple[int, str], int] = {}
        self._args = byte_columns.table(map(_annotations, drawing.args))

    def preamble(self) -> Iterator[bytes]:
        drawing, pids, tids = self._drawing, Ids(least=1), Ids(least=1)
        interned = (
            _bytes(table, _int(1, number), _string(2, text))
            for table, texts in ((_NAMES, drawing.names), (_CATEGORIES, drawing.categories))
            for number, text in enumerate(texts, 1)
        )
        start = _int(_SEQUENCE, 1), _int(_SEQUENCE_FLAGS, _STATE_CLEARED)
        yield _bytes(1, *start, _bytes(_INTERNED, *interned))
        for uuid, (process, tid, name, order) in enumerate(drawing.tracks, 1):
            if process.pid not in self._processes:
                parent, pid = self._processes[process.pid] = (
                    next(self._uuids),
                    pids.take(process.pid),
                )
                about = _int(1, pid), _int(3, process.order), _string(6, process.name)
                yield _descriptor(_int(_UUID, parent), _bytes(_PROCESS, *about))
            ids = _int(1, self._processes[process.pid][1]), _int(2, tids.take(tid))
            yield _descriptor(
                _int(_UUID, uuid), _bytes(_THREAD, *ids, _int(3, order), _string(5, name))
            )
        used = zip(
            drawing.counters["track"].tolist(), drawing.counters["name"].tolist(), strict=True
        )
        for parent, name in dict.fromkeys(self._counter(*each) for each in dict.fromkeys(used)):
            uuid = self._counters[parent, name] = next(self._uuids)
            about = _int(_PARENT, parent), _string(_NAME, name), _bytes(_IS_COUNTER)
            yield _descriptor(_int(_UUID, uuid), *about)

    def slices(self, items: Items) -> Iterator[pa.Array]:
        """Ends come first, so that a slice is closed before the next begins at the same time."""
        ns, durations, track = items["ns"], items["duration"], items["track"]
        if (lasts := durations > 0).any():
            ends = byte_columns.by_value(track[lasts], lambda track: _on_track(track, _END))
            yield byte_columns.joined(*self._packets((ns + durations)[lasts], ends))
        kinds = byte_columns.by_values(
            track, np.where(durations == MARK, _INSTANT, _BEGIN), _on_track
        )
        ours = byte_columns.by_values(items["step"], items["unfinished"], _ours)
        parts = self._packets(ns, kinds, self._labels(items), self._args.take(items["args"]), ours)
        if (is_empty := durations == 0).any():
            ends = byte_columns.by_value(track, lambda track: _on_track(track, _END))
            parts.append(pc.if_else(is_empty, byte_columns.joined(*self._packets(ns, ends)), b""))
        yield byte_columns.joined(*parts)

    def counters(self, items: Items) -> pa.Array:
        def start(track: int, name: int) -> bytes:
            uuid = self._counters[self._counter(track, name)]
            return _int(_TRACK, uuid) + _int(_TYPE, _COUNTER) + _double(_VALUE, 0)[:-8]

        values = _fixed(items["value"].astype("<f8").view(np.uint8).reshape(-1, 8))
        starts = byte_columns.by_values(items["track"], items["name"], start)
        return byte_columns.joined(*self._packets(items["ns"], starts, values))

    def points(self, items: Items) -> pa.Array:
        """`flow_ids` would tie a flow to where its slices begin, and reverse it if the receiver
        began first. The legacy fields tie it to a moment inside each slice, as JSON does.
        """

        def start(track: int, is_end: int) -> bytes:
            phase, bind_to_enclosing = _int(2, ord("sf"[is_end])), _int(12, 1)
            unscoped_id = _int(6, 0)[:-1] + bytes(_WIDE)
            legacy = _bytes(_LEGACY, phase, bind_to_enclosing, unscoped_id)[:-_WIDE]
            return _int(_TRACK, track + 1) + legacy

        starts = byte_columns.by_values(items["track"], items["is_end"], start)
        ids = _wide(items["value"].astype(np.int64))
        return byte_columns.joined(*self._packets(items["ns"], self._labels(items), starts, ids))

    def _counter(self, track: int, name: int) -> tuple[int, str]:
        return self._processes[self._drawing.tracks[track].process.pid][0], self._drawing.names[
            name
        ]

    def _labels(self, items: Items) -> pa.Array:
        def label(name: int, category: int) -> bytes:
            has_category = bool(self._drawing.categories[category])
            return _int(_NAME_IID, name + 1) + _int(_CATEGORY_IID, category + 1) * has_category

        return byte_columns.by_values(items["name"], items["category"], label)

    def _packets(self, ns: Array, *event: pa.Array) -> list[pa.Array]:
        """The columns of a packet for each of these TrackEvents. Its timestamp comes last."""
        sizes = sum(map(byte_columns.lengths, event), np.zeros(len(ns), np.int64))
        return [
            byte_columns.by_value(sizes, _header),
            *event,
            _wide(ns + self._shift_ns, _TIMESTAMP),
        ]


def _header(size: int) -> bytes:
    start = _IN_SEQUENCE + _small(_EVENT << 3 | 2) + _varint(size)
    return _small(1 << 3 | 2) + _varint(len(start) + size + 1 + _WIDE) + start


def _on_track(track: int, kind: int) -> bytes:
    return _int(_TRACK, track + 1) + _int(_TYPE, kind)


def _ours(step: int, unfinished: int) -> bytes:
    ours = ({} if step == NO_STEP else {"step": step}) | (
        {"unfinished": True} if unfinished else {}
    )
    return b"".join(map(_annotation, ours, ours.values()))


def _wide(numbers: Array, field: int | None = None) -> pa.Array:
    """Varints of one width, which the format allows and Unix nanoseconds need anyway."""
    digits = np.empty((len(numbers), 1 + _WIDE), np.uint8)
    digits[:, 0] = (field or 0) << 3
    for at in range(_WIDE):
        digits[:, 1 + at] = numbers >> 7 * at & 127 | 128 * (at < _WIDE - 1)
    return _fixed(digits if field else digits[:, 1:])


def _fixed(rows: Array) -> pa.Array:
    offsets = np.arange(len(rows) + 1) * rows.shape[1]
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(np.ascontiguousarray(rows))]
    return pa.Array.from_buffers(pa.large_binary(), len(rows), buffers)


def _descriptor(*fields: bytes) -> bytes:
    return _bytes(1, _int(_SEQUENCE, 1), _bytes(_DESCRIPTOR, *fields))


def _annotations(args: str) -> bytes:
    try:
        found = from_json(args)
        return b"".join(map(_annotation, found, found.values()))
    except (ValueError, RecursionError):  # A number or a depth is too much for Python.
        return _annotation("text", args)


def _annotation(name: str, value: object) -> bytes:
    return _bytes(_ANNOTATION, _annotation_name(name), _annotation_value(value))


@lru_cache(maxsize=4096)
def _annotation_name(name: str) -> bytes:
    return _string(10, name or '""')


def _annotation_value(value: object) -> bytes:
    if isinstance(value, bool):
        return _int(2, value)
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        return _int(4, value)
    if isinstance(value, float):
        return _double(5, value)
    return _string(6, value if isinstance(value, str) else to_json(value))
