"""Sums up the stored events that no summary stands for: the newest, or all of an older store's."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_analysis.model import event_rows
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.summaries.open_steps import Closed
from ticktrace_analysis.summaries.rebuilding import LAST_EVENTS, Rebuilder
from ticktrace_query._arguments import Progress
from ticktrace_query._stored_job import StoredJob
from ticktrace_schemas.seen import SeenEvents
from ticktrace_schemas.status import StreamStatus
from ticktrace_schemas.steps import Steps
from ticktrace_store import lookup, summaries
from ticktrace_store.reader import Query
from ticktrace_store.summaries import Piece
from ticktrace_store.table import SCHEMA

COLUMNS = event_rows.COLUMNS
_LATE_EVENTS = 1000  # after a step's own span, among which its device's may be
_MAX_COMMIT_BYTES = 64_000_000


class Rebuilding:
    """One pass over the events that some streams' summaries lack."""

    def __init__(self, stored: StoredJob, streams: list[StreamStatus], with_events: bool) -> None:
        """Without `with_events`, only the steps are wanted."""
        self.wanted = SeenEvents()
        self._stored = stored
        self._rebuilder = Rebuilder(streams)
        self._unread = Counter[str]()
        reader = stored.reader
        for stream in streams:
            key = stream.stream
            ranges = list(_ranges(stored, stream, with_events))
            for low, high in ranges:
                self.wanted.add(key, low, high)
            if ranges:
                self._unread[key] = reader.count_arrived(key, self.wanted.ranges(key))

    def pieces(self, query: Query, columns: list[str] = COLUMNS) -> list[Piece[pa.Table]]:
        """Those events, as far as they may match a query. Give them to `take` by their times."""
        if not self.wanted.bounds:
            return []
        return self._stored.reader.pieces_with(self.wanted, replace(query, columns=columns))

    def take(self, rows: pa.Table) -> tuple[Closed, pa.Table, pa.Table]:
        """The rows and the evidence that are not stored, and the events that may be last spans."""
        counts = pc.value_counts(rows["stream"]).to_pylist()
        self._unread.subtract({each["values"]: each["counts"] for each in counts})
        exhausted = {each["values"] for each in counts if self._unread[each["values"]] <= 0}
        closed, is_passed_on, is_recent = self._rebuilder.take(rows, exhausted)
        evidence = rows.filter(is_passed_on)
        if len(evidence):
            evidence = evidence.filter(~lookup.is_among(evidence, self._stored.evidence.covered))
        return self._not_stored(closed), evidence, rows.filter(is_recent)

    def finish(self) -> Closed:
        """The rows that have waited for events that did not come."""
        return self._not_stored(self._rebuilder.finish())

    def _not_stored(self, closed: Closed) -> Closed:
        rows = closed.steps.rows
        ids, id_numbers = np.unique(rows["stream"], return_inverse=True)
        keys = [f"{stream_id:016x}" for stream_id in ids.tolist()]
        is_new = ~self._stored.steps.covered.has_each(keys, id_numbers, rows["index"])
        return Closed(closed.steps.where(is_new), closed.is_whole[is_new])


def _ranges(
    stored: StoredJob, stream: StreamStatus, with_events: bool
) -> Iterator[tuple[int, int]]:
    reader = stored.reader
    if stream.role == "trainer":
        for low, high in reader.absent_from(stored.steps.covered, stream.stream):
            yield (0, 1 << 62) if stream.imported else (max(low - 1, 0), high + _LATE_EVENTS)
        if with_events and not stream.imported:
            yield max(stream.events - LAST_EVENTS, 0), stream.events + _LATE_EVENTS
    if with_events:
        yield from reader.absent_from(stored.evidence.covered, stream.stream)


def store_missing(stored: StoredJob, attempt: Attempt, progress: Progress) -> None:
    """Adds to the store the summaries that an attempt lacks, but for steps with missing events."""
    streams = [stream for stream in attempt.streams if stream.role != "capture"]
    rebuilding = Rebuilding(stored, streams, with_events=True)
    steps: list[Steps] = []
    evidence = [SCHEMA.empty_table()]

    def commit_steps() -> None:
        stored.steps.chain.append(partial(summaries.new_steps, attempt.job, Steps.join(steps)), 0)
        steps.clear()

    pieces = rebuilding.pieces(Query(streams), SCHEMA.names)
    for done, piece in enumerate(sorted(pieces, key=lambda piece: piece.from_ns)):
        progress(done, len(pieces))
        rows = piece.read()
        if rows is not None:
            closed, passed_on, _ = rebuilding.take(rows)
            steps.append(closed.steps.where(closed.is_whole))
            evidence.append(passed_on.cast(SCHEMA))
        if sum(each.size_bytes() for each in steps) > _MAX_COMMIT_BYTES:
            commit_steps()
    closed = rebuilding.finish()
    steps.append(closed.steps.where(closed.is_whole))
    commit_steps()

    read = SeenEvents()
    for stream in streams:
        for low, high in stored.reader.absent_from(stored.evidence.covered, stream.stream):
            read.add(stream.stream, low, high)
    rows = pa.concat_tables(evidence).unify_dictionaries()
    stored.evidence.chain.append(partial(summaries.new_rebuilt_evidence, rows, read), 0)
