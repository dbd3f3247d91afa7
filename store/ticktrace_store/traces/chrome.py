"""Writes Chrome's JSON trace format."""

import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import NO_STEP, Array
from ticktrace_store.traces import byte_columns
from ticktrace_store.traces.arguments import to_json
from ticktrace_store.traces.drawing import Drawing
from ticktrace_store.traces.pieces import MARK_DURATION, DrawnItems, DrawnPiece
from ticktrace_store.traces.trace import Trace
from ticktrace_store.traces.tracks import Track

_BACKSLASH_BEFORE_QUOTE = re.compile(r'(?<!\\)((?:\\\\)*)\\\\(?=")')
_NS_PER_US = 1000
_NO_DECIMALS = _NS_PER_US  # the position of the empty fragment in `_LineEncoder._decimals`
# The bits that say how a slice's arguments end.
_HAS_USER_ARGS = 1
_IS_UNFINISHED = 2


def write(trace: Trace, file: BinaryIO) -> None:
    """Writes a trace as one JSON object, with an event on each line."""
    drawing = Drawing(trace)
    # A double cannot hold epoch microseconds to the nanosecond, so times count from a base.
    base_ns = trace.base_ns
    file.write(b'{"baseTimeNanoseconds":%d,' % base_ns)
    if len(drawing.ranks) == 1:  # Holistic Trace Analysis looks for the space.
        file.write(b'"distributedInfo":{"rank": %d},' % drawing.ranks[0])
    metadata = ",\n".join(_metadata_events(drawing.tracks))
    file.write(f'"traceEvents":[\n{metadata}'.encode(errors="replace"))

    id_fields = [f",{_id_fields(track)}" for track in drawing.tracks]
    for piece in drawing.pieces():
        for lane in drawing.tracks[len(id_fields) :]:
            id_fields.append(f",{_id_fields(lane)}")
            for event in _name_and_order_events(lane, "thread", lane.name, lane.order):
                file.write(f",\n{event}".encode(errors="replace"))
        encoder = _LineEncoder(piece, id_fields, base_ns)
        for chunk in piece.slice_chunks():
            byte_columns.write(file, encoder.slices(chunk))
        for chunk in piece.counters.chunks():
            byte_columns.write(file, encoder.counters(chunk))
        for chunk in piece.flow_points.chunks():
            byte_columns.write(file, encoder.flow_points(chunk))
    file.write(b"\n]}\n")


def _quote(text: str) -> str:
    return _escape_final_backslashes(to_json(text))


def _escape_final_backslashes(json_text: str) -> str:
    """Spells a backslash that ends a string by its code.

    Perfetto takes any quote after a backslash as escaped, and then refuses the whole file.
    """
    if '\\\\"' not in json_text:
        return json_text
    return _BACKSLASH_BEFORE_QUOTE.sub(r"\1\\u005c", json_text)


def _escape_in_column(texts: pa.Array) -> pa.Array:
    """Applies `_escape_final_backslashes` to a column of bytes."""
    has_backslash = byte_columns.has_byte(texts, b"\\")
    if not has_backslash.any():
        return texts
    escaped = byte_columns.from_fragments(
        _escape_final_backslashes(text.decode()) for text in texts.filter(has_backslash).to_pylist()
    )
    return pc.replace_with_mask(texts, pa.array(has_backslash), escaped)


def _id_fields(track: Track) -> str:
    return f'"pid":{track.process.pid},"tid":{track.tid}'


def _metadata_events(tracks: list[Track]) -> Iterator[str]:
    """Yields the events that give each process and thread its name and its sort order."""
    described_pids: set[int] = set()
    for track in tracks:
        process = track.process
        if process.pid not in described_pids:
            described_pids.add(process.pid)
            yield from _name_and_order_events(track, "process", process.name, process.order)
        yield from _name_and_order_events(track, "thread", track.name, track.order)


def _name_and_order_events(track: Track, scope: str, name: str, order: int) -> Iterator[str]:
    head = f'{{"ph":"M",{_id_fields(track)},"name":"{scope}'
    yield f'{head}_name","args":{{"name":{_quote(name)}}}}}'
    yield f'{head}_sort_index","args":{{"sort_index":{order}}}}}'


class _LineEncoder:
    """Encodes items as JSON events. Each begins with the comma that follows the one before."""

    def __init__(self, piece: DrawnPiece, id_fields: list[str], base_ns: int) -> None:
        """`id_fields` has the `pid` and `tid` of each track."""
        self._piece = piece
        self._base_ns = base_ns
        self._id_fields = byte_columns.from_fragments(id_fields)
        args = _escape_in_column(piece.args)
        self._has_user_args = byte_columns.lengths(args) > len("{}")
        # The built-in arguments take the place of the closing brace.
        self._args_and_braces = byte_columns.split_off_last_bytes(args)
        decimals = [f".{ns:03d}" for ns in range(_NS_PER_US)]
        self._decimals = byte_columns.from_fragments([*decimals, ""])

    def slices(self, items: DrawnItems) -> pa.Array:
        """Encodes spans as complete events, and marks as instant ones."""
        is_mark = items["duration"] == MARK_DURATION
        heads = byte_columns.from_fragments([',\n{"ph":"X","dur":', ',\n{"ph":"i","s":"t"'])
        ending_bits = np.where(items["unfinished"], _IS_UNFINISHED, 0)
        ending_bits |= np.where(self._has_user_args[items["args"]], _HAS_USER_ARGS, 0)
        return byte_columns.join(
            heads.take(is_mark.astype(np.int64)),
            *self._microseconds(items["duration"], is_absent=is_mark),
            *self._common_fields(items, suffix=',"args":'),
            self._args_and_braces.take(2 * items["args"]),
            byte_columns.map_pairs(items["step"], ending_bits, _slice_ending),
        )

    def counters(self, items: DrawnItems) -> pa.Array:
        """Encodes counter values, each as a series named "value"."""
        return byte_columns.join(
            b',\n{"ph":"C"',
            *self._common_fields(items, suffix=',"args":{"value":'),
            _to_digits(pa.array(items["value"])),
            b"}}",
        )

    def flow_points(self, items: DrawnItems) -> pa.Array:
        """Encodes the starts and ends of flows, which bind to the slice around them."""
        heads = byte_columns.from_fragments([',\n{"ph":"s","id":', ',\n{"ph":"f","bp":"e","id":'])
        return byte_columns.join(
            heads.take(items["is_end"].astype(np.int64)),
            _to_digits(pa.array(items["value"].astype(np.int64))),
            *self._common_fields(items, suffix="}"),
        )

    def _common_fields(self, items: DrawnItems, suffix: str) -> list[pa.Array | bytes]:
        """Returns the columns for `ts`, `pid`, `tid`, `name` and `cat`, followed by `suffix`."""
        names = self._piece.names
        categories = self._piece.categories

        def label(name: int, category: int) -> str:
            return f',"name":{_quote(names[name])},"cat":{_quote(categories[category])}{suffix}'

        since_base_ns = (items["ns"] - self._base_ns).view(np.uint64)
        return [
            b',"ts":',
            *self._microseconds(since_base_ns),
            self._id_fields.take(items["track"]),
            byte_columns.map_pairs(items["name"], items["category"], label),
        ]

    def _microseconds(self, ns: Array, is_absent: Array | None = None) -> list[pa.Array]:
        """Returns two columns, the whole microseconds and the decimals. Absent ones are empty."""
        whole_us, rest_ns = np.divmod(ns, _NS_PER_US)
        if is_absent is None or not is_absent.any():
            return [_to_digits(pa.array(whole_us)), self._decimals.take(rest_ns)]
        digits = _to_digits(pa.array(whole_us, mask=is_absent)).fill_null(b"")
        return [digits, self._decimals.take(np.where(is_absent, _NO_DECIMALS, rest_ns))]


def _to_digits(numbers: pa.Array) -> pa.Array:
    return numbers.cast(pa.large_string()).view(pa.large_binary())


def _slice_ending(step: int, ending_bits: int) -> str:
    """Returns what follows the user's arguments: the built-in ones, and the closing braces."""
    members = []
    if step != NO_STEP:
        members.append(f'"step":{step}')
    if ending_bits & _IS_UNFINISHED:
        members.append('"unfinished":true')
    comma = "," if members and ending_bits & _HAS_USER_ARGS else ""
    return comma + ",".join(members) + "}}"
