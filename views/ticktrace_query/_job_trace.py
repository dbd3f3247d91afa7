"""A part of a job as one trace, ready to be written."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import pyarrow.compute as pc

from ticktrace._shared import selectors, trace_database
from ticktrace_analysis.model import clocks
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_query import _alignment
from ticktrace_query._arguments import Progress, no_progress
from ticktrace_query._stored_job import StoredJob
from ticktrace_schemas import atomic_file
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.status import StreamStatus
from ticktrace_store import selection
from ticktrace_store.reader import Query
from ticktrace_store.selection import NamePatterns
from ticktrace_store.traces import WRITERS
from ticktrace_store.traces.trace import Trace

# PyTorch's profiler counts from a multiple of this, and the same base gives its files' own numbers.
_KINETO_BASE_NS = 7_889_238 * 10**9
_DATABASE = ".db"
_ROWS_AT_ONCE = 65_536


class JobTrace:
    """Events that have been read for a trace viewer. `Job.trace` makes it.

    Attributes:
        FORMATS: The formats that `write` takes.
        counts: How many rows it has of each kind, such as "span". Empty if nothing matched.
        clock_errors_ns: For each aligned clock, the reference first, a bound of its error.
        warnings: Why it may be incomplete.

    Example:
        >>> trace = job.trace(steps=[10, 11])
        >>> print(trace.counts, trace.warnings)
    """

    FORMATS = tuple(suffix.removeprefix(".") for suffix in WRITERS)

    def __init__(
        self,
        stored: StoredJob,
        query: Query,
        patterns: NamePatterns,
        align: bool,
        base_ns: int | None,
        warnings: list[str],
    ) -> None:
        reader = stored.reader
        rows = selection.read(reader, query)
        by_name = clocks.estimate(rows) if align else {}
        rows = selection.filter_by_patterns(rows, patterns)
        kinds = pc.value_counts(rows["kind"]).to_pylist()
        self.counts: dict[str, int] = {kind["values"]: kind["counts"] for kind in kinds}
        self.clock_errors_ns = {
            name: clock.error_bound_ns
            for name, clock in by_name.items()
            if clock.error_bound_ns is not None
        }
        self.warnings = stored.warnings + warnings + _alignment.unaligned_warnings(by_name)
        lost = stored.lost_events(query.streams)
        if lost:
            self.warnings.append(f'{lost:,} events were lost; see the "events lost" marks')

        self._rows = _alignment.align(rows, by_name) if by_name and len(rows) else rows
        self._streams = reader.streams
        self._missing = {stream.stream: reader.count_missing(stream) for stream in query.streams}
        self._base_ns = base_ns

    @staticmethod
    def format_of(path: str | os.PathLike[str]) -> str:
        """The format that `save` takes from a file's name. Raises `BadInput` if there is none.

        Example:
            >>> ticktrace_query.JobTrace.format_of("trace.json.gz")
        """
        suffixes = [*WRITERS, _DATABASE]
        for suffix in suffixes:
            if Path(path).name.lower().endswith(suffix):
                return suffix.removeprefix(".")
        raise BadInput(f"{path}: expected a name that ends in {', '.join(suffixes)}")

    def save(self, path: str | os.PathLike[str], progress: Progress = no_progress) -> None:
        """Writes a file, whose name ends in .json or .pftrace and maybe .gz, or in .db for SQLite.

        The file appears whole, or not at all.

        Example:
            >>> job.trace(ranks=0).save("rank-0.json.gz")
        """
        format = self.format_of(path)
        with atomic_file.writing(Path(path)) as file:
            if f".{format}" == _DATABASE:
                self._write_database(file.name)
            else:
                self.write(file, format, progress)

    def write(self, file: BinaryIO, format: str, progress: Progress = no_progress) -> None:
        """Writes to an open binary file, in one of `FORMATS`.

        Example:
            >>> import io
            >>> job.trace(steps=10).write(io.BytesIO(), "pftrace")
        """
        if format not in self.FORMATS:
            raise BadInput(f"format is {format!r}, expected one of {', '.join(self.FORMATS)}")
        trace = Trace(self._rows, self._streams, self._missing, progress)
        if self._base_ns is not None:
            trace = replace(trace, base_ns_override=min(self._base_ns, trace.base_ns))
        WRITERS[f".{format}"](trace, file)

    def _write_database(self, path: str) -> None:
        batches = self._rows.select(list(trace_database.COLUMNS)).to_batches(_ROWS_AT_ONCE)
        rows = (tuple(row.values()) for batch in batches for row in batch.to_pylist())
        trace_database.write(path, rows)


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
