"""Reads a job: what the store has, with the log's tail on top."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ticktrace_schemas import status
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.rows import Flag
from ticktrace_schemas.seen import Seen
from ticktrace_schemas.status import Status
from ticktrace_store import datafile, heartbeats, layout
from ticktrace_store.chain import Chain
from ticktrace_store.files import Files, Gone
from ticktrace_store.table import SCHEMA, to_table, with_plain_args

_EARLIEST, _LATEST = -(1 << 63), (1 << 63) - 1


@dataclass(frozen=True)
class Query:
    """Bounds include both ends. An event matches a time range if any part of it is inside."""

    streams: list[Status]
    steps: list[tuple[int, int]] = field(default_factory=list)
    since_ns: int = _EARLIEST
    until_ns: int = _LATEST
    columns: list[str] = field(default_factory=lambda: list(SCHEMA.names))

    def keep(self, rows: pa.Table) -> pa.Table:
        start = pc.field("start_ns")
        wanted = pc.field("stream").isin(pa.array([s.stream for s in self.streams], pa.string()))
        wanted &= (start <= self.until_ns) & (start + pc.field("duration_ns") >= self.since_ns)
        if self.steps:
            step, within = pc.field("step"), pc.scalar(False)
            for first, last in self.steps:
                within |= (step >= first) & (step <= last)
            wanted &= within
        return with_plain_args(rows.filter(wanted).select(self.columns))

    def may_match(self, group: pq.RowGroupMetaData) -> bool:
        columns = (group.column(n) for n in range(group.num_columns))
        known = {
            column.path_in_schema: (column.statistics.min, column.statistics.max)
            for column in columns
            if column.is_stats_set and column.statistics.has_min_max
        }
        (low_rank, high_rank), (first, last) = known["rank"], known["start_ns"]
        low_step, high_step = known.get("step", (0, -1))
        return (
            first <= self.until_ns
            and last + known["duration_ns"][1] >= self.since_ns
            and any(low_rank <= stream.rank <= high_rank for stream in self.streams)
            and (not self.steps or any(a <= high_step and b >= low_step for a, b in self.steps))
        )


class JobReader:
    def __init__(self, files: Files, job: str, tail: Iterable[Batch]) -> None:
        """The tail is read before the files are listed, so a commit meanwhile leaves no gap."""
        batches = [batch for batch in tail if batch.job == job]
        self._files, self._seen = files, Seen()
        self.streams = heartbeats.load(files, job)
        found = layout.data_files(files.names(layout.events_folder(job)))
        self._paths = [layout.data_file(job, partition, number) for partition, number in found]
        for partition, number in dict(found).items():
            chain = Chain(files, job, partition)
            try:
                seen = chain.seen_up_to(number)
            except Gone:  # It has just expired, and a newer file has its ranges.
                _, seen = chain.seen()
            self._seen.bounds |= seen.bounds
        self._tail = SCHEMA.empty_table()
        if batches:
            batch = concat(batches)
            status.merge(self.streams, status.reports(batch))
            self._tail = to_table(batch, self._seen.admit(batch))

    def missing(self, stream: Status) -> int:
        """Events that have not arrived, though later ones or a report that counts them has."""
        return self._seen.missing(stream.stream, stream.events)

    def read(self, query: Query) -> pa.Table:
        """The matching rows, with the spans that are open now among them as unfinished."""
        parts = [query.keep(rows) for rows in self._row_groups(query)]
        parts += [query.keep(self._tail), query.keep(_open_spans(query.streams))]
        return pa.concat_tables(parts).unify_dictionaries()

    def _row_groups(self, query: Query) -> Iterator[pa.Table]:
        needed = {*query.columns, "stream", "start_ns", "duration_ns", "step"}
        for path in self._paths:
            with suppress(Gone), datafile.open_file(self._files, path) as (parquet, _):
                for number in range(parquet.num_row_groups):
                    if query.may_match(parquet.metadata.row_group(number)):
                        yield parquet.read_row_group(number, columns=needed)


def _open_spans(streams: list[Status]) -> pa.Table:
    """A stream that ends has its open spans stored as events, so only a running one has any."""
    rows = [
        {
            **{name: getattr(stream, name) for name in ("job", "attempt", "rank", "host", "pid")},
            **{name: getattr(span, name) for name in ("tid", "thread", "category", "name")},
            **{"stream": stream.stream, "index": -1, "kind": "span", "args": span.args or "{}"},
            **{"process": "", "process_order": 0, "thread_order": 0, "start_ns": span.start_ns},
            "duration_ns": max(stream.seen_ns - span.start_ns, 0),
            "step": span.step if span.step >= 0 else None,
            "unfinished": True,
            "flags": span.flags | Flag.UNFINISHED,
        }
        for stream in streams
        for span in stream.open_spans
    ]
    return pa.Table.from_pylist(rows, SCHEMA)
