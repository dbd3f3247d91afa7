"""A part of a job as one trace, ready to be written."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, BinaryIO

import pyarrow as pa

from ticktrace._shared import selectors, trace_database
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_query._alignment import Alignment
from ticktrace_query._arguments import Progress, no_progress
from ticktrace_query._stored_job import StoredJob
from ticktrace_schemas import atomic_file
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.status import StreamStatus
from ticktrace_store.reader import Query
from ticktrace_store.selection import NamePatterns, Selection
from ticktrace_store.table import SCHEMA, with_plain_args
from ticktrace_store.traces import WRITERS, long_trace
from ticktrace_store.traces.slots import SlotFile, TimeSample
from ticktrace_store.traces.tables import TABLE_WRITERS
from ticktrace_store.traces.trace import Trace

# PyTorch's profiler counts from a multiple of this, and the same base gives its files' own numbers.
_KINETO_BASE_NS = 7_889_238 * 10**9
_DATABASE = ".db"
_ROWS_AT_ONCE = 16_384
_MAX_SORTED_IN_MEMORY_BYTES = 128 << 20  # of compressed rows: a server may have no folder for them
_PROGRESS_UNITS = 1000


class JobTrace:
    """Events that have been chosen for a trace viewer. `Job.trace` makes it.

    It holds few of them in memory. Those of a large trace are read again for each file.

    Attributes:
        FORMATS: The formats that `write` takes.
        counts: How many rows it has of each kind, such as "span". Empty if nothing matched.
        clock_errors_ns: For each aligned clock, the reference first, a bound of its error.
        warnings: Why it may be incomplete. Writing a file may add one.

    Example:
        >>> trace = job.trace(steps=[10, 11])
        >>> print(trace.counts, trace.warnings)
    """

    FORMATS = tuple(suffix.removeprefix(".") for suffix in WRITERS)

    def __init__(
        self,
        stored: StoredJob,
        queries: list[Query],
        patterns: NamePatterns,
        *,
        align: bool,
        base_ns: int | None,
        warnings: list[str],
        progress: Progress,
        on_rows: Callable[[pa.Table], None] | None,
    ) -> None:
        reader = stored.reader
        streams = list({each.stream: each for query in queries for each in query.streams}.values())
        self._selection = Selection(reader, queries, patterns)
        self._alignment = Alignment(streams if align else [])
        times = TimeSample()
        for rows, matching in self._selection.survey(progress):
            self._alignment.add(rows, matching)
            times.add(matching)
            if on_rows:
                on_rows(matching)
        self._alignment.estimate(self._selection)
        self._cuts_ns = times.cuts_ns(self._alignment.move)

        self.counts: dict[str, int] = dict(self._selection.counts)
        self.clock_errors_ns = {
            name: clock.error_bound_ns
            for name, clock in self._alignment.clocks.items()
            if clock.error_bound_ns is not None
        }
        self.warnings = stored.warnings + warnings + self._alignment.warnings
        lost = stored.lost_events(streams)
        if lost:
            self.warnings.append(f'{lost:,} events were lost; see the "events lost" marks')

        self._streams = reader.streams
        self._missing = {stream.stream: reader.count_missing(stream) for stream in streams}
        self._base_ns = base_ns

    @staticmethod
    def format_of(path: str | os.PathLike[str]) -> str:
        """The format that `save` takes from a file's name. Raises `BadInput` if there is none.

        Example:
            >>> ticktrace_query.JobTrace.format_of("trace.json.gz")
        """
        suffixes = [*WRITERS, _DATABASE, *TABLE_WRITERS]
        for suffix in suffixes:
            if Path(path).name.lower().endswith(suffix):
                return suffix.removeprefix(".")
        raise BadInput(f"{path}: expected a name that ends in {', '.join(suffixes)}")

    def save(self, path: str | os.PathLike[str], progress: Progress = no_progress) -> None:
        """Writes a file: .json or .pftrace, and maybe .gz; or as a table .db, .csv or .parquet.

        The file appears whole, or not at all. A large trace is sorted in a nameless file beside it.

        Example:
            >>> job.trace(ranks=0).save("rank-0.json.gz")
        """
        suffix = f".{self.format_of(path)}"
        path = Path(path)
        with atomic_file.writing(path) as file, tempfile.TemporaryFile(dir=path.parent) as scratch:
            if suffix == _DATABASE:
                trace_database.write(file.name, self._database_rows(progress))
            elif suffix in TABLE_WRITERS:
                TABLE_WRITERS[suffix](_no_rows().schema, self._in_order(scratch, progress), file)
            else:
                self._write_trace(file, suffix, scratch, progress)

    def write(self, file: BinaryIO, format: str, progress: Progress = no_progress) -> None:
        """Writes to an open binary file, in one of `FORMATS`.

        A large trace is sorted in a nameless file in the folder for temporary files.

        Example:
            >>> import io
            >>> job.trace(steps=10).write(io.BytesIO(), "pftrace")
        """
        if format not in self.FORMATS:
            raise BadInput(f"format is {format!r}, expected one of {', '.join(self.FORMATS)}")
        with tempfile.SpooledTemporaryFile(_MAX_SORTED_IN_MEMORY_BYTES) as scratch:
            self._write_trace(file, f".{format}", scratch, progress)

    def _parts(self, progress: Progress) -> Iterator[pa.Table]:
        yield from map(self._alignment.move, self._selection.parts(progress))
        yield from self._alignment.marks()
        vanished = self._selection.vanished_rows
        if vanished:
            self.warnings.append(
                f"{vanished:,} of its events are left out: they have expired, or can no longer be"
                " read, since they were counted"
            )

    def _all_rows(self, progress: Progress) -> pa.Table:
        return pa.concat_tables(list(self._parts(progress)) or [_no_rows()])

    def _write_trace(
        self, file: BinaryIO, suffix: str, scratch: IO[bytes], progress: Progress
    ) -> None:
        if len(self._cuts_ns):
            slot_file = SlotFile(scratch, self._cuts_ns)
            outline = long_trace.sort_into(slot_file, self._parts(_half(progress, 0)))
            slots = slot_file.slots(_half(progress, 1))
            trace = Trace(outline, self._streams, self._missing, slots)
        else:
            trace = Trace(self._all_rows(progress), self._streams, self._missing)
        if self._base_ns is not None:
            trace = replace(trace, base_ns_override=min(self._base_ns, trace.base_ns))
        WRITERS[suffix](trace, file)

    def _in_order(self, scratch: IO[bytes], progress: Progress) -> Iterator[pa.Table]:
        """Yields all rows, in the order of their starts."""
        slot_file = SlotFile(scratch, self._cuts_ns)
        for rows in self._parts(_half(progress, 0)):
            slot_file.add(rows)
        for slot in slot_file.slots(_half(progress, 1)):
            yield slot.rows.sort_by("start_ns")

    def _database_rows(self, progress: Progress) -> Iterator[tuple[object, ...]]:
        for rows in self._parts(progress):
            for batch in rows.select(list(trace_database.COLUMNS)).to_batches(_ROWS_AT_ONCE):
                yield from zip(*map(_to_list, batch.columns), strict=True)


def _no_rows() -> pa.Table:
    return with_plain_args(SCHEMA.empty_table())


def _to_list(column: pa.Array) -> list[object]:
    is_dictionary = pa.types.is_dictionary(column.type)
    return list((column.dictionary_decode() if is_dictionary else column).to_pylist())


def _half(progress: Progress, which: int) -> Progress:
    """Reports the progress of the first or the second of two passes as that of both."""
    return lambda done, total: progress(
        which * _PROGRESS_UNITS + done * _PROGRESS_UNITS // total, 2 * _PROGRESS_UNITS
    )


def streams_to_draw(
    attempt: Attempt, ranks: selectors.Ranges, captures: Collection[str] | None, with_hosts: bool
) -> list[StreamStatus]:
    """The streams of these ranks, and the samples of the hosts that they are on."""
    streams = [
        stream
        for stream in attempt.streams
        if stream.role != "host" and selectors.selects(ranks, stream.rank)
        if stream.role != "capture" or captures is None or stream.stream in captures
    ]
    hosts = {stream.host for stream in streams} if with_hosts else set()
    return streams + [
        each for each in attempt.streams if each.role == "host" and each.host in hosts
    ]


def kineto_base_ns(attempt: Attempt) -> int:
    """One base for all ranks' files, since Holistic Trace Analysis ignores it."""
    streams = [stream for stream in attempt.streams if stream.role != "host"]
    earliest_ns = min((s.seen_ns if s.imported else s.started_ns for s in streams), default=0)
    return earliest_ns // _KINETO_BASE_NS * _KINETO_BASE_NS
