"""Writes Perfetto's protobuf trace format, as TrackEvent packets.

The uuid of a thread's track, and the interned id of a name or a category, is its position in its
list plus 1, since Perfetto reserves 0. Each piece of a trace interns its own names.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Array
from ticktrace_store.traces import byte_columns, protobuf
from ticktrace_store.traces.arguments import builtin_args, from_json, to_json
from ticktrace_store.traces.drawing import Drawing
from ticktrace_store.traces.perfetto_fields import (
    TRACE_PACKET,
    DebugAnnotation,
    InternedData,
    LegacyEvent,
    ProcessDescriptor,
    ThreadDescriptor,
    TracePacket,
    TrackDescriptor,
    TrackEvent,
)
from ticktrace_store.traces.pieces import MARK_DURATION, DrawnItems, DrawnPiece
from ticktrace_store.traces.protobuf import (
    WIDE_VARINT_BYTES,
    double_field,
    int_field,
    message_field,
    string_field,
)
from ticktrace_store.traces.trace import Trace
from ticktrace_store.traces.tracks import IdAllocator, Track

_SEQUENCE_ID = int_field(TracePacket.TRUSTED_PACKET_SEQUENCE_ID, 1)
_STATE_CLEARED = int_field(TracePacket.SEQUENCE_FLAGS, TracePacket.SEQ_INCREMENTAL_STATE_CLEARED)
_NEEDS_STATE = int_field(TracePacket.SEQUENCE_FLAGS, TracePacket.SEQ_NEEDS_INCREMENTAL_STATE)
_TIMESTAMP_KEY = protobuf.int_key(TracePacket.TIMESTAMP)
_TIMESTAMP_BYTES = len(_TIMESTAMP_KEY) + WIDE_VARINT_BYTES
_CACHED_ARGUMENTS = 1 << 14
_FIRST_SPARE_UUID = 1 << 27  # for processes and counters, above those of threads
_split_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def write(trace: Trace, file: BinaryIO) -> None:
    """Writes a trace as a sequence of packets."""
    drawing = Drawing(trace)
    tracks = _TrackDeclarations(drawing.tracks)
    shift_ns = max(-trace.base_ns, 0)  # Timestamps cannot be negative.
    for piece in drawing.pieces():
        file.write(_interned_data(piece))
        file.write(b"".join(tracks.declare_new(piece)))
        encoder = _PacketEncoder(piece, tracks, shift_ns)
        for chunk in piece.slice_chunks():
            for packets in encoder.slices(chunk):
                byte_columns.write(file, packets)
        for chunk in piece.counters.chunks():
            byte_columns.write(file, encoder.counters(chunk))
        for chunk in piece.flow_points.chunks():
            byte_columns.write(file, encoder.flow_points(chunk))


class _TrackDeclarations:
    """Declares each process, thread and counter once, before the first piece that has it."""

    def __init__(self, tracks: list[Track]) -> None:
        """`tracks` is the drawing's own list, which grows."""
        self._tracks = tracks
        self._declared_count = 0
        self._spare_uuids = count(_FIRST_SPARE_UUID)
        # Here an id must not be 0, and a tid must be unique in the whole trace.
        self._pids = IdAllocator(min_id=1)
        self._tids = IdAllocator(min_id=1)
        self._written_pids: dict[int, int] = {}  # by the drawing's pid
        self._process_uuids: dict[int, int] = {}  # by the drawing's pid
        self._counter_uuids: dict[tuple[int, str], int] = {}  # by the drawing's pid, and name

    def declare_new(self, piece: DrawnPiece) -> Iterator[bytes]:
        """Yields the packets that declare the tracks that are new in this piece."""
        new_tracks = self._tracks[self._declared_count :]
        for uuid, track in enumerate(new_tracks, self._declared_count + 1):
            yield from self._declare_thread(uuid, track)
        self._declared_count = len(self._tracks)
        counters = piece.counters
        pairs = zip(counters["track"].tolist(), counters["name"].tolist(), strict=True)
        for position, name_code in dict.fromkeys(pairs):
            yield from self._declare_counter(position, piece.names[name_code])

    def counter_uuid(self, track: int, name: str) -> int:
        """Returns the uuid of a counter of the process that has this track."""
        return self._counter_uuids[self._tracks[track].process.pid, name]

    def _declare_thread(self, uuid: int, track: Track) -> Iterator[bytes]:
        process = track.process
        if process.pid not in self._written_pids:
            self._written_pids[process.pid] = self._pids.allocate(process.pid)
            self._process_uuids[process.pid] = next(self._spare_uuids)
            descriptor = message_field(
                TrackDescriptor.PROCESS,
                int_field(ProcessDescriptor.PID, self._written_pids[process.pid]),
                int_field(ProcessDescriptor.LEGACY_SORT_INDEX, process.order),
                string_field(ProcessDescriptor.PROCESS_NAME, process.name),
            )
            yield _track_packet(self._process_uuids[process.pid], descriptor)
        descriptor = message_field(
            TrackDescriptor.THREAD,
            int_field(ThreadDescriptor.PID, self._written_pids[process.pid]),
            int_field(ThreadDescriptor.TID, self._tids.allocate(track.tid)),
            int_field(ThreadDescriptor.LEGACY_SORT_INDEX, track.order),
            string_field(ThreadDescriptor.THREAD_NAME, track.name),
        )
        yield _track_packet(uuid, descriptor)

    def _declare_counter(self, track: int, name: str) -> Iterator[bytes]:
        pid = self._tracks[track].process.pid
        if (pid, name) not in self._counter_uuids:
            self._counter_uuids[pid, name] = next(self._spare_uuids)
            yield _track_packet(
                self._counter_uuids[pid, name],
                int_field(TrackDescriptor.PARENT_UUID, self._process_uuids[pid]),
                string_field(TrackDescriptor.NAME, name),
                message_field(TrackDescriptor.COUNTER),
            )


class _PacketEncoder:
    """Encodes a piece as packets.

    Perfetto sorts packets by time, and keeps the file's order where that is the same.
    """

    def __init__(self, piece: DrawnPiece, tracks: _TrackDeclarations, shift_ns: int) -> None:
        self._piece = piece
        self._tracks = tracks
        self._shift_ns = shift_ns
        self._user_annotations = byte_columns.from_fragments(_user_annotations(piece.args))

    def slices(self, items: DrawnItems) -> Iterator[pa.Array]:
        """Yields the packets of spans and marks.

        Ends come first, so that a slice is closed before the next begins at the same time. Only a
        span of no length has its end right after its own begin.
        """
        ns = items["ns"]
        durations = items["duration"]
        tracks = items["track"]
        has_length = durations > 0
        if has_length.any():
            ends = byte_columns.map_values(tracks[has_length], _slice_end)
            yield byte_columns.join(*self._packet_columns((ns + durations)[has_length], ends))

        is_mark = durations == MARK_DURATION
        types = np.where(is_mark, TrackEvent.TYPE_INSTANT, TrackEvent.TYPE_SLICE_BEGIN)
        columns = self._packet_columns(
            ns,
            byte_columns.map_pairs(tracks, types, _track_and_type),
            self._labels(items),
            self._user_annotations.take(items["args"]),
            byte_columns.map_pairs(items["step"], items["unfinished"], _builtin_annotations),
        )
        is_empty_span = durations == 0
        if is_empty_span.any():
            ends = byte_columns.map_values(tracks, _slice_end)
            end_packets = byte_columns.join(*self._packet_columns(ns, ends))
            columns.append(pc.if_else(is_empty_span, end_packets, b""))
        yield byte_columns.join(*columns)

    def counters(self, items: DrawnItems) -> pa.Array:
        """Encodes counter values, on one track for each process and name."""

        def before_value(track: int, name: int) -> bytes:
            uuid = self._tracks.counter_uuid(track, self._piece.names[name])
            return (
                int_field(TrackEvent.TRACK_UUID, uuid)
                + int_field(TrackEvent.TYPE, TrackEvent.TYPE_COUNTER)
                + protobuf.double_key(TrackEvent.DOUBLE_COUNTER_VALUE)
            )

        heads = byte_columns.map_pairs(items["track"], items["name"], before_value)
        values = protobuf.double_column(items["value"])
        return byte_columns.join(*self._packet_columns(items["ns"], heads, values))

    def flow_points(self, items: DrawnItems) -> pa.Array:
        """Encodes the starts and ends of flows, as legacy events.

        `flow_ids` would tie a flow to where its slices begin, and reverse it if the receiver began
        first. The legacy fields tie it to a moment inside each slice, as JSON does.
        """
        heads = byte_columns.map_pairs(items["track"], items["is_end"], _before_flow_id)
        ids = protobuf.wide_varint_column(items["value"].astype(np.int64))
        columns = self._packet_columns(items["ns"], self._labels(items), heads, ids)
        return byte_columns.join(*columns)

    def _labels(self, items: DrawnItems) -> pa.Array:
        """Encodes each item's name, and its category unless that is empty."""

        def label(name: int, category: int) -> bytes:
            fields = int_field(TrackEvent.NAME_IID, name + 1)
            if self._piece.categories[category]:
                fields += int_field(TrackEvent.CATEGORY_IIDS, category + 1)
            return fields

        return byte_columns.map_pairs(items["name"], items["category"], label)

    def _packet_columns(self, ns: Array, *event_columns: pa.Array) -> list[pa.Array]:
        """Wraps the columns of TrackEvents in those of packets: a header, and a timestamp after."""
        event_sizes = sum(map(byte_columns.lengths, event_columns), np.zeros(len(ns), np.int64))
        headers = byte_columns.map_values(event_sizes, _packet_header)
        timestamps = protobuf.wide_varint_column(ns + self._shift_ns, key=_TIMESTAMP_KEY)
        return [headers, *event_columns, timestamps]


def _interned_data(piece: DrawnPiece) -> bytes:
    """Encodes the packet that replaces the names and the categories with those of a piece."""
    interned = message_field(
        TracePacket.INTERNED_DATA,
        *_interned_strings(InternedData.EVENT_NAMES, piece.names),
        *_interned_strings(InternedData.EVENT_CATEGORIES, piece.categories),
    )
    return message_field(TRACE_PACKET, _SEQUENCE_ID, _STATE_CLEARED, interned)


def _interned_strings(table: int, texts: list[str]) -> Iterator[bytes]:
    for iid, text in enumerate(texts, 1):
        yield message_field(
            table,
            int_field(InternedData.ENTRY_IID, iid),
            string_field(InternedData.ENTRY_NAME, text),
        )


def _track_packet(uuid: int, *fields: bytes) -> bytes:
    uuid_field = int_field(TrackDescriptor.UUID, uuid)
    descriptor = message_field(TracePacket.TRACK_DESCRIPTOR, uuid_field, *fields)
    return message_field(TRACE_PACKET, _SEQUENCE_ID, descriptor)


def _packet_header(event_size: int) -> bytes:
    """Encodes all of a packet that comes before the fields of a TrackEvent of this size."""
    event_header = protobuf.message_header(TracePacket.TRACK_EVENT, event_size)
    head = _SEQUENCE_ID + _NEEDS_STATE + event_header
    return protobuf.message_header(TRACE_PACKET, len(head) + event_size + _TIMESTAMP_BYTES) + head


def _track_and_type(track: int, event_type: int) -> bytes:
    return int_field(TrackEvent.TRACK_UUID, track + 1) + int_field(TrackEvent.TYPE, event_type)


def _slice_end(track: int) -> bytes:
    return _track_and_type(track, TrackEvent.TYPE_SLICE_END)


def _before_flow_id(track: int, is_end: int) -> bytes:
    """Encodes a flow point's track and its legacy event, up to the wide varint of its id."""
    legacy = (
        int_field(LegacyEvent.PHASE, ord("f" if is_end else "s"))
        + int_field(LegacyEvent.BIND_TO_ENCLOSING, True)
        + protobuf.int_key(LegacyEvent.UNSCOPED_ID)
    )
    header = protobuf.message_header(TrackEvent.LEGACY_EVENT, len(legacy) + WIDE_VARINT_BYTES)
    return int_field(TrackEvent.TRACK_UUID, track + 1) + header + legacy


def _builtin_annotations(step: int, unfinished: int) -> bytes:
    args = builtin_args(step, unfinished)
    return b"".join(map(_annotation, args.keys(), args.values()))


def _user_annotations(args: pa.Array) -> Iterator[bytes]:
    """Encodes each of a column's JSON objects. They share most members, which are cached."""

    @lru_cache(maxsize=_CACHED_ARGUMENTS)
    def encode_member(name: str, value: bytes) -> bytes:
        return _annotation(name, from_json(value.decode()))

    for text in args.to_pylist():
        try:
            members = _split_members(text)
            yield b"".join(map(encode_member, members, map(bytes, members.values())))
        except (ValueError, RecursionError):  # A number or a depth is too much for Python.
            yield _annotation("text", text.decode())


def _annotation(name: str, value: object) -> bytes:
    return message_field(
        TrackEvent.DEBUG_ANNOTATIONS, _annotation_name(name), _annotation_value(value)
    )


@lru_cache(maxsize=4096)
def _annotation_name(name: str) -> bytes:
    return string_field(DebugAnnotation.NAME, name or '""')


def _annotation_value(value: object) -> bytes:
    """Encodes a scalar as itself, and anything else as its JSON."""
    if isinstance(value, bool):
        return int_field(DebugAnnotation.BOOL_VALUE, value)
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        return int_field(DebugAnnotation.INT_VALUE, value)
    if isinstance(value, float):
        return double_field(DebugAnnotation.DOUBLE_VALUE, value)
    text = value if isinstance(value, str) else to_json(value)
    return string_field(DebugAnnotation.STRING_VALUE, text)
