"""Reads a job's events: those in the store, and those in the log's tail that are not stored yet."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas import status
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import NO_STEP, Array, EventFlag
from ticktrace_schemas.seen import SeenEvents
from ticktrace_schemas.status import StreamStatus
from ticktrace_store import lookup
from ticktrace_store.extent import Extent
from ticktrace_store.files import StoreFiles
from ticktrace_store.inventory import Inventory
from ticktrace_store.snapshot import Part, Snapshot
from ticktrace_store.summaries import Piece
from ticktrace_store.table import SCHEMA, row_ends_ns, to_table, with_plain_args

_MIN_INT64 = -(1 << 63)
_MAX_INT64 = (1 << 63) - 1
_EMPTY_RANGE = (0, -1)


class TooMany(BadInput):
    """A query matches more rows than it allows. The caller has to select less.

    Example:
        >>> try:
        ...     trace = job.trace(max_events=100)
        ... except ticktrace_query.TooMany:
        ...     trace = job.trace(ranks=0, steps=10)
    """


@dataclass(frozen=True)
class Query:
    """Selects events by stream, step and time.

    Bounds include both ends. An event matches a time range if any part of it is inside.
    """

    streams: list[StreamStatus]
    steps: list[tuple[int, int]] = field(default_factory=list)  # ranges; none at all means any step
    since_ns: int = _MIN_INT64
    until_ns: int = _MAX_INT64
    columns: list[str] = field(default_factory=lambda: list(SCHEMA.names))
    with_stepless: bool = False  # `steps` also takes the rows in no step that are stored near them.
    max_rows: int = _MAX_INT64  # A `Selection` raises TooMany as soon as it has found more.

    @property
    def columns_to_read(self) -> set[str]:
        """The columns of the result, and those that `filter` looks at."""
        return {*self.columns, "stream", "start_ns", "duration_ns", "step"}

    def filter(self, rows: pa.Table) -> pa.Table:
        """Returns the chosen columns of the matching rows."""
        start_ns = pc.field("start_ns")
        end_ns = start_ns + pc.field("duration_ns")
        matches = pc.field("stream").isin(self._stream_ids)
        matches &= (start_ns <= self.until_ns) & (end_ns >= self.since_ns)
        if self.steps:
            step = pc.field("step")
            step_matches = step.is_null() & self.with_stepless
            for first, last in self.steps:
                step_matches |= (step >= first) & (step <= last)
            matches &= step_matches
        return with_plain_args(rows.filter(matches).select(self.columns))

    def may_match(self, extent: Extent) -> bool:
        """Whether rows within this extent could match, so that they have to be read."""
        if "rank" not in extent.bounds:  # There are no rows.
            return False
        min_rank, max_rank = extent.bounds["rank"]
        min_start_ns, _ = extent.bounds["start_ns"]
        return (
            min_start_ns <= self.until_ns
            and extent.max_end_ns >= self.since_ns
            and self._may_match_steps(extent)
            and any(min_rank <= stream.rank <= max_rank for stream in self.streams)
        )

    def _may_match_steps(self, extent: Extent) -> bool:
        if not self.steps or (self.with_stepless and extent.has_stepless):
            return True
        min_step, max_step = extent.bounds.get("step", _EMPTY_RANGE)
        return any(first <= max_step and last >= min_step for first, last in self.steps)

    @cached_property
    def _stream_ids(self) -> pa.Array:
        return pa.array([stream.stream for stream in self.streams], pa.string())


class RowGroup(NamedTuple):
    """Some of a job's events that are yet to be read. They may be read any number of times."""

    extent: Extent
    row_count: int  # before the query's filter
    read: Callable[[], pa.Table]  # returns the rows that match the query


class JobReader:
    """Answers queries about one job, as it was when the reader was made."""

    def __init__(self, files: StoreFiles, job: str, tail: Iterable[tuple[int, Batch]]) -> None:
        """`tail` has the log's uncommitted batches, each after the Unix ms when the log took it.

        It is read before the files are listed, so a commit in between leaves no gap.
        """
        batches = []
        logged_ns = []
        for time_ms, batch in tail:
            if batch.job == job:
                batches.append(batch)
                logged_ns.append(time_ms * 10**6)
        self.inventory = Inventory(files, job)
        self._seen = self.inventory.seen()
        self._tail_rows = SCHEMA.empty_table()
        if batches:
            batch = concat(batches)
            status.merge_reports(self.inventory.streams, status.latest_reports(batches, logged_ns))
            self._tail_rows = to_table(batch, self._seen.admit(batch))

    @cached_property
    def recovered_streams(self) -> dict[str, StreamStatus]:
        """The streams whose heartbeats are lost, with a status rebuilt from their events."""
        return self.inventory.recover_streams()

    @cached_property
    def streams(self) -> dict[str, StreamStatus]:
        """The latest status of each of the job's streams, by its id."""
        return self.inventory.streams | self.recovered_streams

    def count_missing(self, stream: StreamStatus) -> int:
        """Counts events that have not arrived, or whose files are gone or known to be damaged."""
        return self._seen.count_missing(stream.stream, stream.events) + self.inventory.count_lost(
            stream.stream
        )

    def read(self, query: Query) -> pa.Table:
        """Returns the matching rows. Spans that are open now are among them, as unfinished."""
        tables = [query.filter(SCHEMA.empty_table())]
        tables += (group.read() for group in self.row_groups(query))
        return pa.concat_tables(tables).unify_dictionaries()

    def row_groups(self, query: Query) -> list[RowGroup]:
        """The parts of what `read` returns, in its order. Each partition's are in that of time."""
        groups = self._stored_row_groups(query)
        for rows in filter(len, [self._tail_rows, _open_span_rows(query.streams)]):
            groups.append(RowGroup(Extent.of_rows(rows), len(rows), partial(query.filter, rows)))
        return groups

    def scan(self, query: Query) -> Iterator[pa.Table]:
        """Yields the matching rows in pieces, in the order of their step numbers.

        Open spans are left out.
        """
        groups = self._stored_row_groups(query)
        groups.sort(key=lambda group: group.extent.bounds.get("step", (NO_STEP, NO_STEP))[0])
        for group in groups:
            yield group.read()
        yield query.filter(self._tail_rows)

    def count_arrived(self, stream: str, ranges: list[tuple[int, int]]) -> int:
        """Counts the stream's events in these half-open ranges."""
        return self._seen.count_among(
            SeenEvents({stream: [bound for each in ranges for bound in each]})
        )

    def absent_from(self, covered: SeenEvents, stream: str) -> list[tuple[int, int]]:
        """The ranges of a stream's events that have arrived, and that `covered` lacks."""
        return [
            gap
            for low, high in self._seen.ranges(stream)
            for gap in covered.absent(stream, low, high)
        ]

    def pieces_with(self, wanted: SeenEvents, query: Query) -> list[Piece[pa.Table]]:
        """Finds these events, in the row groups that may match a query. Flows are left out.

        Sorted by their times, the pieces have each stream's events in the order of recording.
        """
        pieces: list[Piece[pa.Table]] = []
        tail_rows = self._tail_rows.filter(lookup.is_event_among(self._tail_rows, wanted))
        tail_rows = tail_rows.select(query.columns)
        later_ns = pc.min(tail_rows["start_ns"]).as_py() if len(tail_rows) else _MAX_INT64
        if len(tail_rows):
            pieces.append(Piece(later_ns, lambda: tail_rows))
        for snapshot in self.inventory.snapshots:
            from_ns = later_ns
            for part in lookup.parts_with(snapshot, wanted):
                if query.may_match(part.extent):
                    from_ns = min(from_ns, part.extent.bounds["start_ns"][0])
                    read = partial(lookup.read_among, snapshot, part, wanted, query.columns)
                    pieces.append(Piece(from_ns, read))
        return pieces[::-1]

    def latest_ends_ns(self, query: Query, count: int) -> Array:
        """When the `count` matching rows that end last do so, in order. Open spans are left out.

        It reads only the row groups that could have one of them.
        """
        query = replace(query, columns=["start_ns", "duration_ns"])
        groups = self._stored_row_groups(query)
        latest_ns = np.sort(row_ends_ns(query.filter(self._tail_rows)))[-count:]
        for group in sorted(groups, key=lambda group: -group.extent.max_end_ns):
            if len(latest_ns) == count and group.extent.max_end_ns <= latest_ns[0]:
                break
            latest_ns = np.sort(np.r_[latest_ns, row_ends_ns(group.read())])[-count:]
        return latest_ns

    def _stored_row_groups(self, query: Query) -> list[RowGroup]:
        """Finds the row groups that may have matching rows, in the order of writing."""
        if not query.streams:
            return []
        return [
            RowGroup(part.extent, part.row_count, partial(_read_matching, snapshot, part, query))
            for snapshot in self.inventory.snapshots
            for part in snapshot.matching_parts(query.may_match)
        ]


def _read_matching(snapshot: Snapshot, part: Part, query: Query) -> pa.Table:
    rows = snapshot.read(part, list(query.columns_to_read))
    return query.filter(SCHEMA.empty_table() if rows is None else rows)


def _open_span_rows(streams: list[StreamStatus]) -> pa.Table:
    """Makes rows of the spans that were open at each stream's last report.

    A stream that ends has its open spans stored as events, and keeps only the shipper's
    observations. Of those, a stack sample is drawn; how it has ended is for findings to say.
    """
    rows = [
        {
            "job": stream.job,
            "attempt": stream.attempt,
            "rank": stream.rank,
            "host": stream.host,
            "stream": stream.stream,
            "index": -1,
            "pid": stream.pid,
            "tid": span.tid,
            "kind": "span",
            "category": span.category,
            "name": span.name,
            "start_ns": span.start_ns,
            "duration_ns": max(stream.seen_ns - span.start_ns, 0),
            "step": span.step if span.step >= 0 else None,
            "args": span.args or "{}",
            "unfinished": True,
            "flags": span.flags | EventFlag.UNFINISHED,
            "process": "",
            "thread": span.thread,
            "process_order": 0,
            "thread_order": 0,
        }
        for stream in streams
        for span in stream.open_spans
        if span.category != status.OBSERVATION or span.name == status.STACK_SAMPLE
    ]
    return pa.Table.from_pylist(rows, SCHEMA)
