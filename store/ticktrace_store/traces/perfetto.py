"""Perfetto's protobuf trace format, as TrackEvent packets.

Packets are assembled from cached pieces of wire format, so the few fields used here need no
protobuf runtime. Field numbers are from Perfetto's `perfetto_trace.proto`.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import count, islice
from typing import BinaryIO

from ticktrace_store.traces.arguments import from_json, to_json
from ticktrace_store.traces.tracks import Ids, Process, Trace, Track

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
    file.write(_bytes(1, _int(_SEQUENCE, 1), _int(_SEQUENCE_FLAGS, _STATE_CLEARED)))
    packets = _Packets(max(-trace.base_ns, 0)).of(trace)
    while chunk := list(islice(packets, 8192)):
        file.write(b"".join(chunk))


class _Packets:
    def __init__(self, shift_ns: int) -> None:
        self._shift_ns = shift_ns  # Timestamps cannot be negative.
        self._uuids, self._pids, self._tids = count(1), Ids(least=1), Ids(least=1)
        self._processes: dict[int, tuple[int, int]] = {}
        self._counters: dict[tuple[int, str], int] = {}
        self._interned: dict[int, dict[str, int]] = {_CATEGORIES: {}, _NAMES: {}}
        self._labels: dict[tuple[str, str], bytes] = {}
        self._new = b""

    def of(self, trace: Trace) -> Iterator[bytes]:
        points = []
        for process, track in trace.tracks():
            uuid = next(self._uuids)
            yield from self._describe(process, track, uuid)
            yield from self._slices(track, _int(_TRACK, uuid))
            yield from self._counter_values(track, self._processes[process.pid][0])
            points += [(point, uuid) for point in track.flow_points]
        # `flow_ids` would tie a flow to where its slices begin, and reverse it if the receiver
        # began first. The legacy fields tie it to a moment inside each slice, as JSON does.
        for (is_end, flow, ns, name, category), uuid in sorted(points):
            phase, unscoped_id, bind_to_enclosing = (
                _int(2, ord("sf"[is_end])),
                _int(6, flow),
                _int(12, 1),
            )
            legacy = _bytes(_LEGACY, phase, unscoped_id, bind_to_enclosing)
            yield self._event(ns, _int(_TRACK, uuid) + self._label(name, category) + legacy)

    def _describe(self, process: Process, track: Track, uuid: int) -> Iterator[bytes]:
        if process.pid not in self._processes:
            parent, pid = self._processes[process.pid] = (
                next(self._uuids),
                self._pids.take(process.pid),
            )
            about = _int(1, pid), _int(3, process.order), _string(6, process.name)
            yield _descriptor(_int(_UUID, parent), _bytes(_PROCESS, *about))
        pid, tid = self._processes[process.pid][1], self._tids.take(track.tid)
        thread = _int(1, pid), _int(2, tid), _int(3, track.order), _string(5, track.name)
        yield _descriptor(_int(_UUID, uuid), _bytes(_THREAD, *thread))

    def _slices(self, track: Track, on_track: bytes) -> Iterator[bytes]:
        begin, end, instant = (on_track + _int(_TYPE, kind) for kind in (_BEGIN, _END, _INSTANT))
        open_ends: list[int] = []
        for ns, duration, name, category, args in track.slices:
            while open_ends and open_ends[-1] <= ns:
                yield self._event(open_ends.pop(), end)
            kind = instant if duration is None else begin
            yield self._event(ns, kind + self._label(name, category) + _annotations(args))
            if duration is not None:
                open_ends.append(ns + duration)
        while open_ends:
            yield self._event(open_ends.pop(), end)

    def _counter_values(self, track: Track, parent: int) -> Iterator[bytes]:
        for ns, name, _, value in track.counters:
            if (parent, name) not in self._counters:
                uuid = self._counters[parent, name] = next(self._uuids)
                about = _int(_PARENT, parent), _string(_NAME, name), _bytes(_IS_COUNTER)
                yield _descriptor(_int(_UUID, uuid), *about)
            on_track = _int(_TRACK, self._counters[parent, name])
            yield self._event(ns, on_track + _int(_TYPE, _COUNTER) + _double(_VALUE, value))

    def _label(self, name: str, category: str) -> bytes:
        if (name, category) not in self._labels:
            label = _int(_NAME_IID, self._intern(_NAMES, name))
            if category:
                label += _int(_CATEGORY_IID, self._intern(_CATEGORIES, category))
            self._labels[name, category] = label
        return self._labels[name, category]

    def _intern(self, table: int, text: str) -> int:
        known = self._interned[table]
        if text not in known:
            known[text] = len(known) + 1
            self._new += _bytes(table, _int(1, known[text]), _string(2, text))
        return known[text]

    def _event(self, ns: int, event: bytes) -> bytes:
        new, self._new = self._new and _bytes(_INTERNED, self._new), b""
        return _bytes(
            1, _int(_TIMESTAMP, ns + self._shift_ns), _IN_SEQUENCE, new, _bytes(_EVENT, event)
        )


def _descriptor(*fields: bytes) -> bytes:
    return _bytes(1, _int(_SEQUENCE, 1), _bytes(_DESCRIPTOR, *fields))


@lru_cache(maxsize=4096)
def _annotations(args: str) -> bytes:
    return b"".join(
        _bytes(_ANNOTATION, _annotation_name(name), _annotation_value(value))
        for name, value in from_json(args).items()
    )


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
