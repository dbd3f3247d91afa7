"""Each process's last spans. They include those that it stood in until an exception."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.arrays import numbers, run_starts
from ticktrace_schemas.rows import NO_STEP, Array, EventFlag, positions_by_key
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


class LastSpans:
    """Holds rows as they come, and reads those of a process only when it is asked about."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._row_count = 0
        self._trim_above = MAX_SPANS_OF_RANK
        self._positions: dict[int, Array] | None = None  # by rank, in the one table that is left
        self._read: dict[str, list[PastSpan]] = {}  # by stream
        self._unfinished: dict[str, list[PastSpan]] = {}  # by stream

    def add(self, rows: pa.Table) -> None:
        """Takes finished spans, as rows of the store's table. Any may have come before."""
        self._tables.append(rows.select(_TEXT_COLUMNS + _NUMBER_COLUMNS))
        self._row_count += len(rows)
        self._positions = None
        self._read = {}
        if self._row_count > self._trim_above:
            self._trim()

    def add_unfinished(self, rows: pa.Table) -> None:
        """Takes the spans that were open when their processes ended."""
        for stream, span in _to_spans(rows):
            if stream in self._unfinished or len(self._unfinished) < _MAX_UNFINISHED_STREAMS:
                of_stream = self._unfinished.setdefault(stream, [])
                if span not in of_stream:
                    of_stream.append(span)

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
        if self._positions is None:
            self._trim()
            self._tables = [self._tables[0].combine_chunks()]
            self._positions = positions_by_key(numbers(self._tables[0]["rank"]))
        if stream.rank not in self._positions:
            return []
        of_rank = _to_spans(self._tables[0].take(self._positions[stream.rank]))
        spans = [span for owner, span in of_rank if owner == stream.stream]
        return sorted(spans, key=lambda span: span.end_ns)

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
        kept = [_with_plain_texts(table.filter(mask)) for table, mask in pairs if mask.any()]
        self._tables = [pa.concat_tables(kept, promote_options="permissive")]
        self._row_count = len(self._tables[0])
        self._trim_above = 4 * room * len(ends)


def _with_plain_texts(table: pa.Table) -> pa.Table:
    """A dictionary would keep the texts of all the rows that are gone."""
    texts = {name: table[name].cast(pa.string()) for name in _TEXT_COLUMNS}
    return pa.table(texts | {name: table[name] for name in _NUMBER_COLUMNS})


def _to_spans(rows: pa.Table) -> list[tuple[str, PastSpan]]:
    """Each row's stream, and its span."""
    return [
        (
            row["stream"],
            PastSpan(
                name=row["name"],
                category=row["category"],
                args=row["args"],
                start_ns=row["start_ns"],
                step=NO_STEP if row["step"] is None else row["step"],
                tid=row["tid"],
                thread="",
                flags=row["flags"] & ~EventFlag.UNFINISHED,
                end_ns=row["start_ns"] + row["duration_ns"],
            ),
        )
        for row in rows.select(_TEXT_COLUMNS + _NUMBER_COLUMNS).to_pylist()
    ]
