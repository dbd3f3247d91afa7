"""Chrome's JSON trace format."""

import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from ticktrace_schemas.rows import NO_STEP, Array
from ticktrace_store.traces import byte_columns
from ticktrace_store.traces.arguments import to_json
from ticktrace_store.traces.drawing import MARK, Drawing, Items
from ticktrace_store.traces.trace import Trace
from ticktrace_store.traces.tracks import Track

_LAST_BACKSLASH = re.compile(r'(?<!\\)((?:\\\\)*)\\\\(?=")')


def write(trace: Trace, file: BinaryIO) -> None:
    # A double cannot hold epoch microseconds to the nanosecond, so times count from a base.
    drawing, base_ns = Drawing(trace), trace.base_ns
    file.write(b'{"baseTimeNanoseconds":%d,' % base_ns)
    if len(drawing.ranks) == 1:  # Holistic Trace Analysis looks for the space.
        file.write(b'"distributedInfo":{"rank": %d},' % drawing.ranks[0])
    described = ",\n".join(_metadata(drawing.tracks))
    file.write(f'"traceEvents":[\n{described}'.encode(errors="replace"))
    lines = _Lines(drawing, base_ns)
    for items, make in (
        (drawing.slices, lines.slices),
        (drawing.counters, lines.counters),
        (drawing.points, lines.points),
    ):
        for chunk in drawing.chunks(items):
            byte_columns.write(file, make(chunk))
    file.write(b"\n]}\n")


def _quoted(text: str) -> str:
    return _for_perfetto(to_json(text))


def _for_perfetto(json_text: str) -> str:
    """Spells a backslash that ends a string by its code.

    Perfetto takes any quote after a backslash as escaped, and then refuses the whole file.
    """
    if '\\\\"' not in json_text:
        return json_text
    return _LAST_BACKSLASH.sub(r"\1\\u005c", json_text)


def _where(track: Track) -> str:
    return f'"pid":{track.process.pid},"tid":{track.tid}'


def _metadata(tracks: list[Track]) -> Iterator[str]:
    described: set[int] = set()
    for track in tracks:
        process, where = track.process, _where(track)
        named = [("process", process.name, process.order)] if process.pid not in described else []
        described.add(process.pid)
        for what, name, order in (*named, ("thread", track.name, track.order)):
            start = f'{{"ph":"M",{where},"name":"{what}'
            yield f'{start}_name","args":{{"name":{_quoted(name)}}}}}'
            yield f'{start}_sort_index","args":{{"sort_index":{order}}}}}'


class _Lines:
    """Each begins with the comma that parts it from the one before."""

    def __init__(self, drawing: Drawing, base_ns: int) -> None:
        self._drawing, self._base_ns = drawing, base_ns
        self._places = byte_columns.table(f",{_where(track)}" for track in drawing.tracks)
        self._args = byte_columns.table(_for_perfetto(text)[:-1] for text in drawing.args)
        self._has_args = byte_columns.lengths(self._args) > 1
        self._decimals = byte_columns.table([*(f".{ns:03d}" for ns in range(1000)), ""])

    def slices(self, items: Items) -> pa.Array:
        is_mark = items["duration"] == MARK
        phases = byte_columns.table([',\n{"ph":"X","dur":', ',\n{"ph":"i","s":"t"']).take(
            is_mark * 1
        )
        steps, flags = items["step"], items["unfinished"] << 1 | self._has_args[items["args"]]
        closing = byte_columns.by_values(steps, flags, _closing)
        return byte_columns.joined(
            phases,
            *self._microseconds(items["duration"], is_mark),
            *self._common(items, ',"args":'),
            self._args.take(items["args"]),
            closing,
        )

    def counters(self, items: Items) -> pa.Array:
        values = _digits(pa.array(items["value"]))
        common = self._common(items, ',"args":{"value":')
        return byte_columns.joined(b',\n{"ph":"C"', *common, values, b"}}")

    def points(self, items: Items) -> pa.Array:
        phases = byte_columns.table([',\n{"ph":"s","id":', ',\n{"ph":"f","bp":"e","id":'])
        ids = _digits(pa.array(items["value"].astype(np.int64)))
        return byte_columns.joined(phases.take(items["is_end"] * 1), ids, *self._common(items, "}"))

    def _common(self, items: Items, then: str) -> list[pa.Array | bytes]:
        names, categories = self._drawing.names, self._drawing.categories

        def named(name: int, category: int) -> str:
            return f',"name":{_quoted(names[name])},"cat":{_quoted(categories[category])}{then}'

        ns = (items["ns"] - self._base_ns).view(np.uint64)
        labels = byte_columns.by_values(items["name"], items["category"], named)
        where = self._places.take(items["track"])
        return [b',"ts":', *self._microseconds(ns), where, labels]

    def _microseconds(self, ns: Array, is_absent: Array | None = None) -> list[pa.Array]:
        whole, rest = np.divmod(ns, 1000)
        if is_absent is None or not is_absent.any():
            return [_digits(pa.array(whole)), self._decimals.take(rest)]
        digits = _digits(pa.array(whole, mask=is_absent)).fill_null(b"")
        return [digits, self._decimals.take(np.where(is_absent, 1000, rest))]


def _digits(numbers: pa.Array) -> pa.Array:
    return numbers.cast(pa.large_string()).view(pa.large_binary())


def _closing(step: int, flags: int) -> str:
    unfinished, has_args = divmod(flags, 2)
    ours = [f'"step":{step}'] * (step != NO_STEP) + ['"unfinished":true'] * unfinished
    return ",".join([""] * has_args + ours) + "}}"
