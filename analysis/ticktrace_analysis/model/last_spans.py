"""Each process's last spans. They include those that it stood in until an exception."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.arrays import dictionary_codes, distinct, numbers, run_starts
from ticktrace_schemas.rows import NO_STEP, Array, EventFlag
from ticktrace_schemas.status import OpenSpan, StreamStatus

_TEXT_COLUMNS = ["stream", "name", "category", "args"]
_NUMBER_COLUMNS = ["rank", "index", "start_ns", "duration_ns", "step", "tid", "flags"]
_MAX_SPANS = 200_000  # of all ranks together
_MIN_SPANS_OF_RANK = 16
MAX_SPANS_OF_RANK = 128
_MAX_UNFINISHED_STREAMS = 100_000
_INDEX_BITS = 32

# A running process that has made no progress for so long has had its last spans passed on.
STILL_NS = 3 * 10**9


def room_for_each(processes: int) -> int:
    """How many last spans are kept of each of so many processes."""
    return min(max(_MAX_SPANS // max(processes, 1), _MIN_SPANS_OF_RANK), MAX_SPANS_OF_RANK)


@dataclass(slots=True)
class PastSpan(OpenSpan):
    """A span with its end. That of an unfinished one is its process's."""

    end_ns: int = 0

    @classmethod
    def of(cls, span: OpenSpan, end_ns: int) -> "PastSpan":
        """An open span, as if it had ended then."""
        texts = span.name, span.category, span.args
        return cls(*texts, span.start_ns, span.step, span.tid, span.thread, span.flags, end_ns)


class LastSpans:
    """Holds rows as they come, and reads those of a process only when it is asked about."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._row_count = 0
        self._trim_above = MAX_SPANS_OF_RANK
        self._lookup: _Lookup | None = None
        self._read: dict[str, list[PastSpan]] = {}  # by stream
        self._unfinished: dict[str, list[PastSpan]] = {}  # by stream

    def add(self, rows: pa.Table) -> None:
        """Takes finished spans, as rows of the store's table. Any may have come before."""
        self._tables.append(rows.select(_TEXT_COLUMNS + _NUMBER_COLUMNS))
        self._row_count += len(rows)
        self._lookup = None
        self._read = {}
        if self._row_count > self._trim_above:
            self._trim()

    def add_unfinished(self, rows: pa.Table) -> None:
        """Takes the spans that were open when their processes ended."""
        lookup = _Lookup(_with_own_dictionaries(rows))
        for stream in lookup.streams():
            if stream in self._unfinished or len(self._unfinished) < _MAX_UNFINISHED_STREAMS:
                of_stream = self._unfinished.setdefault(stream, [])
                of_stream += [span for span in lookup.spans_of(stream) if span not in of_stream]

    def finished(self, stream: StreamStatus) -> list[PastSpan]:
        """The last spans that a process has finished, in the order of their ends."""
        if stream.stream not in self._read:
            self._read[stream.stream] = self._read_finished(stream)
        return self._read[stream.stream]

    def unfinished(self, stream: StreamStatus) -> list[PastSpan]:
        """The spans that a process has left open at its end."""
        return self._unfinished.get(stream.stream, [])

    def _read_finished(self, stream: StreamStatus) -> list[PastSpan]:
        if not self._tables:
            return []
        if self._lookup is None:
            self._trim()
            self._lookup = _Lookup(self._tables[0])
        return self._lookup.spans_of(stream.stream)

    def _trim(self) -> None:
        """Leaves one table, with each rank's last rows."""
        ranks = np.concatenate([numbers(table["rank"]) for table in self._tables]).astype(np.int64)
        indexes = np.concatenate([numbers(table["index"]) for table in self._tables])
        keys = ranks << _INDEX_BITS | indexes.astype(np.int64) % (1 << _INDEX_BITS)
        is_kept = np.zeros(len(keys), bool)
        starts = np.concatenate([numbers(table["start_ns"]) for table in self._tables])
        order = np.argsort(keys, kind="stable")
        order = order[run_starts(keys[order], starts[order])]
        ends = np.flatnonzero(np.diff(ranks[order], append=-1)) + 1
        room = room_for_each(len(ends))
        later_rows = np.repeat(ends, np.diff(ends, prepend=0)) - np.arange(len(order))
        is_kept[order[later_rows <= room]] = True

        masks = np.split(is_kept, np.cumsum([len(table) for table in self._tables])[:-1])
        pairs = zip(self._tables, masks, strict=True)
        kept = [_with_own_dictionaries(table.filter(mask)) for table, mask in pairs if mask.any()]
        self._tables = [pa.concat_tables(kept, promote_options="permissive")]
        self._row_count = len(self._tables[0])
        self._trim_above = 4 * room * len(ends)


def _with_own_dictionaries(table: pa.Table) -> pa.Table:
    """The dictionaries that it came with have the texts of all the rows that are gone."""
    texts = {}
    for name in _TEXT_COLUMNS:
        codes, dictionary = dictionary_codes(table[name])
        used, new_codes = distinct(codes)
        in_use = dictionary.take(used).cast(pa.large_string())
        texts[name] = pa.DictionaryArray.from_arrays(new_codes.astype(np.int32), in_use)
    return pa.table(texts | {name: table[name] for name in _NUMBER_COLUMNS})


class _Lookup:
    """A table's columns as lists, in which each stream's spans are together, by their ends."""

    def __init__(self, rows: pa.Table) -> None:
        starts_ns = numbers(rows["start_ns"])
        ends_ns = starts_ns + numbers(rows["duration_ns"])
        codes, streams = dictionary_codes(rows["stream"])
        order = np.lexsort((ends_ns, codes))
        bounds = np.searchsorted(codes[order], np.arange(len(streams) + 1)).tolist()
        self._slices = dict(zip(streams.to_pylist(), map(slice, bounds, bounds[1:]), strict=True))

        def texts(name: str) -> Array:
            codes, dictionary = dictionary_codes(rows[name])
            return np.array(dictionary.to_pylist(), object).take(codes)

        columns = (  # as `PastSpan` takes them
            *map(texts, ("name", "category", "args")),
            starts_ns,
            numbers(rows["step"], NO_STEP),
            numbers(rows["tid"]),
            np.full(len(rows), "", object),
            numbers(rows["flags"]) & ~EventFlag.UNFINISHED,
            ends_ns,
        )
        self._columns = [column.take(order).tolist() for column in columns]

    def streams(self) -> Iterable[str]:
        return self._slices.keys()

    def spans_of(self, stream: str) -> list[PastSpan]:
        own = self._slices.get(stream, slice(0))
        return list(map(PastSpan, *(column[own] for column in self._columns)))
