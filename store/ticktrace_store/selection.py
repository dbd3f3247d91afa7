"""Selects the part of a job that an export asks for, and reads it in parts of a bounded size."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Array
from ticktrace_schemas.seen import SeenEvents
from ticktrace_store.reader import JobReader, Query, RowGroup, TooMany
from ticktrace_store.table import row_ends_ns

PART_BYTES = 16 << 20  # Row groups are joined until they have so much.
MAX_HELD_BYTES = 128 << 20  # A larger selection is read anew for each use.

# Takes how much is done, and how much there is to do.
Progress = Callable[[int, int], None]
_Read = Callable[[], pa.Table]


@dataclass(frozen=True)
class NamePatterns:
    """Which threads and event names to keep. `*` stands for any text; an empty list keeps all."""

    threads: list[str]  # a pattern for the thread's name, or its exact tid
    names: list[str]

    def filter(self, rows: pa.Table) -> pa.Table:
        """Keeps the rows that match, and of the flows those whose start matches too."""
        if self.names:
            rows = rows.filter(matches(rows["name"], self.names))
        if self.threads:
            start_matches = ~_is_kind(rows, "flow") | self._thread_matches(rows, "peer_")
            rows = rows.filter(self._thread_matches(rows, "") & start_matches)
        return rows

    def _thread_matches(self, rows: pa.Table, prefix: str) -> Array:
        tids = pc.cast(rows[f"{prefix}tid"], pa.string())
        tid_matches = np.asarray(pc.is_in(tids, pa.array(self.threads)))
        return np.asarray(matches(rows[f"{prefix}thread"], self.threads) | tid_matches)


class _Part(NamedTuple):
    """Row groups that are read together, and the least and the greatest start among their rows."""

    reads: list[_Read]
    first_ns: int
    last_ns: int
    matching_count: int
    has_unsure_flows: bool  # Their starts had not been found when the part was first read.

    def read(self) -> pa.Table:
        return _joined([read() for read in self.reads])


class Selection:
    """The rows that match some patterns and one of some queries, whose times follow one another.

    A choice of steps also brings what loaders and hosts did then. A flow is among the rows if both
    of its halves are. Go through `survey` once, before anything else.

    Attributes:
        counts: How many rows it has of each kind.
        vanished_rows: How many the last use of `parts` has not found in the store any more.
    """

    def __init__(self, reader: JobReader, queries: list[Query], patterns: NamePatterns) -> None:
        self.counts: Counter[str] = Counter()
        self.vanished_rows = 0
        self._size_bytes = 0
        self._reader = reader
        self._queries = queries
        self._patterns = patterns
        streams = {status.stream for query in queries for status in query.streams}
        self._streams = pa.array(streams, pa.string())
        self._parts: list[_Part] = []
        self._held: list[pa.Table] | None = []  # the rows of each part, while all of them fit
        self._flow_starts = SeenEvents()  # with the events beside them, which makes few ranges

    def survey(self, progress: Progress) -> Iterator[tuple[pa.Table, pa.Table]]:
        """Reads all parts, and yields each one's rows before and after the patterns.

        Raises TooMany as soon as there are more than the first query allows.
        """
        row_count = 0
        max_rows = self._queries[0].max_rows
        for reads, rows in _in_parts(self._nonempty_row_groups(progress)):
            row_count += len(rows)
            if row_count > max_rows:
                raise TooMany(
                    f"the selection has over {max_rows:,} events; choose fewer ranks, fewer steps"
                    " or a shorter time"
                )
            matching = self._patterns.filter(rows)
            self._note(reads, rows, matching)
            yield rows, matching

        for position, part in enumerate(self._parts):
            if part.has_unsure_flows:
                self.counts["flow"] += int(_is_kind(self._read(position), "flow").sum())
        self.counts = +self.counts

    def parts(self, progress: Progress) -> Iterator[pa.Table]:
        """Yields the rows. Those of one stream are in the order in which they were stored."""
        self.vanished_rows = 0
        for position in range(len(self._parts)):
            rows = self._read(position)
            if len(rows):
                yield rows
            progress(position + 1, len(self._parts))

    def unfiltered_parts(self, since_ns: int, until_ns: int) -> Iterator[pa.Table]:
        """Yields the parts in which a row may start in this time, without applying the patterns."""
        for part in self._parts:
            if part.first_ns <= until_ns and part.last_ns >= since_ns:
                yield part.read()

    def _read(self, position: int) -> pa.Table:
        if self._held is None:
            part = self._parts[position]
            rows = self._patterns.filter(part.read())
            self.vanished_rows += part.matching_count - len(rows)
        else:
            rows = self._held[position]
        is_dangling = self._is_dangling(rows)
        return rows.filter(~is_dangling) if is_dangling.any() else rows

    def _note(self, reads: list[_Read], rows: pa.Table, matching: pa.Table) -> None:
        _add_flow_starts(self._flow_starts, rows)
        counts = {
            row["values"]: row["counts"] for row in pc.value_counts(matching["kind"]).tolist()
        }
        dangling_streams = matching["peer_stream"].filter(self._is_dangling(matching))
        has_unsure_flows = bool(pc.any(pc.is_in(dangling_streams, self._streams)).as_py())
        if "flow" in counts:
            counts["flow"] = 0 if has_unsure_flows else counts["flow"] - len(dangling_streams)
        self.counts.update(counts)

        starts_ns = pc.min_max(rows["start_ns"]).as_py()
        part = _Part(reads, starts_ns["min"], starts_ns["max"], len(matching), has_unsure_flows)
        self._parts.append(part)
        self._size_bytes += matching.get_total_buffer_size()
        if self._held is not None and self._size_bytes <= MAX_HELD_BYTES:
            self._held.append(matching)
        else:
            self._held = None

    def _is_dangling(self, rows: pa.Table) -> Array:
        """Whether each row is a flow whose start has not been found."""
        is_flow = _is_kind(rows, "flow")
        is_dangling = np.zeros(len(rows), bool)
        if is_flow.any():
            streams = rows["peer_stream"].filter(is_flow).combine_chunks()
            indexes = np.asarray(rows["peer_index"].filter(is_flow))
            is_dangling[is_flow] = ~self._flow_starts.has_each(
                streams.dictionary.to_pylist(), np.asarray(streams.indices), indexes
            )
        return is_dangling

    def _nonempty_row_groups(self, progress: Progress) -> Iterator[tuple[_Read, pa.Table]]:
        """Yields the rows of each row group, after the function that reads them again."""
        earlier: Query | None = None
        for query in self._queries:
            step_times = _StepTimes()
            for read, rows in self._read_all(query, partial(_own_rows, query, earlier), progress):
                if query.steps:
                    step_times.add(rows)
                yield read, rows
            if step_times.streams:
                background = step_times.background_query(query)
                yield from self._read_all(background, partial(_stepless, background), progress)
            earlier = query

    def _read_all(
        self, query: Query, narrow: Callable[[RowGroup], pa.Table], progress: Progress
    ) -> Iterator[tuple[_Read, pa.Table]]:
        groups = self._reader.row_groups(query)
        for done, group in enumerate(groups, 1):
            rows = narrow(group)
            if len(rows):
                yield partial(narrow, group), rows
            progress(done, len(groups))


class _StepTimes:
    """The time that the rows of some steps take, and the streams that have such rows."""

    def __init__(self) -> None:
        self.streams: set[str] = set()
        self._times_ns: list[int] = []

    def add(self, rows: pa.Table) -> None:
        self.streams.update(pc.unique(rows["stream"]).to_pylist())
        self._times_ns += [pc.min(rows["start_ns"]).as_py(), int(row_ends_ns(rows).max())]

    def background_query(self, query: Query) -> Query:
        """Selects the events of loaders and hosts, which have no steps, by that time."""
        streams = [
            status
            for status in query.streams
            if status.role in ("worker", "host") and status.stream not in self.streams
        ]
        return replace(
            query,
            streams=streams,
            steps=[],
            since_ns=max(min(self._times_ns), query.since_ns),
            until_ns=min(max(self._times_ns), query.until_ns),
        )


def matches(column: pa.ChunkedArray, patterns: list[str]) -> Array:
    """Whether each text matches any of the patterns."""
    alternatives = [re.escape(pattern).replace(r"\*", ".*") for pattern in patterns]
    regex = re.compile("|".join(alternatives), re.DOTALL)
    texts = pc.unique(column).drop_null().to_pylist()
    return np.asarray(pc.is_in(column, pa.array(filter(regex.fullmatch, texts), pa.string())))


def _own_rows(query: Query, earlier: Query | None, group: RowGroup) -> pa.Table:
    """A query's rows, but for those that the one before it has, and the flows that end after it."""
    rows = group.read()
    is_left_out = _is_kind(rows, "flow") & (row_ends_ns(rows) > query.until_ns)
    if earlier:
        is_left_out |= np.asarray(rows["start_ns"]) <= earlier.until_ns
    return rows.filter(~is_left_out) if is_left_out.any() else rows


def _stepless(query: Query, group: RowGroup) -> pa.Table:
    rows = _own_rows(query, None, group)
    return rows.filter(pc.is_null(rows["step"]))


def _in_parts(
    row_groups: Iterator[tuple[_Read, pa.Table]],
) -> Iterator[tuple[list[_Read], pa.Table]]:
    reads = []
    tables = []
    size_bytes = 0
    for read, rows in row_groups:
        reads.append(read)
        tables.append(rows)
        size_bytes += rows.get_total_buffer_size()
        if size_bytes >= PART_BYTES:
            yield reads, _joined(tables)
            reads = []
            tables = []
            size_bytes = 0
    if tables:
        yield reads, _joined(tables)


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables).combine_chunks()


def _add_flow_starts(seen: SeenEvents, rows: pa.Table) -> None:
    """Adds each run of consecutive events that has a flow's start."""
    is_start = _is_kind(rows, "flow_start")
    if not is_start.any():
        return
    events = np.flatnonzero(~_is_kind(rows, "flow"))  # Flows have a numbering of their own.
    column = rows["stream"].combine_chunks()
    streams = np.asarray(column.indices)[events]
    indexes = np.asarray(rows["index"])[events]
    firsts = np.flatnonzero(np.r_[True, (np.diff(streams) != 0) | (np.diff(indexes) != 1)])
    sizes = np.diff(firsts, append=len(events))
    has_start = np.logical_or.reduceat(is_start[events], firsts)
    firsts = firsts[has_start]
    ids = column.dictionary.take(streams[firsts]).to_pylist()
    lows = indexes[firsts]
    for run in zip(ids, lows.tolist(), (lows + sizes[has_start]).tolist(), strict=True):
        seen.add(*run)


def _is_kind(rows: pa.Table, kind: str) -> Array:
    kinds = rows["kind"].combine_chunks()
    code = kinds.dictionary.index(kind).as_py()
    return np.asarray(np.asarray(kinds.indices) == code)
