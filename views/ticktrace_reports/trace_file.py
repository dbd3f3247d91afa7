"""Writes the selected part of a job as one trace file."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow.compute as pc

from ticktrace._shared import trace_database
from ticktrace_analysis.model import clocks
from ticktrace_analysis.model.clocks import Clock
from ticktrace_cli import console
from ticktrace_query import _alignment, _source
from ticktrace_schemas.access import Access
from ticktrace_schemas.errors import BadInput
from ticktrace_store import selection
from ticktrace_store.reader import JobReader, Query
from ticktrace_store.selection import Patterns
from ticktrace_store.traces import WRITERS, Writer
from ticktrace_store.traces.trace import Trace

HOW_TO_OPEN = (
    "Open it at https://ui.perfetto.dev (Open trace file); the file stays on your machine."
)
# PyTorch's profiler counts from a multiple of this, and the same base gives its files' own numbers.
_KINETO_BASE_NS = 7_889_238 * 10**9


def _write_database(trace: Trace, file: BinaryIO) -> None:
    batches = trace.rows.select(list(trace_database.COLUMNS)).to_batches(65_536)
    trace_database.write(file.name, (tuple(row.values()) for b in batches for row in b.to_pylist()))


_WRITERS = WRITERS | {".db": _write_database}


def writer_for(path: Path) -> Writer:
    for suffix, writer in _WRITERS.items():
        if path.name.lower().endswith(suffix):
            return writer
    raise BadInput(f"{path}: expected a name that ends in {', '.join(_WRITERS)}")


class _Empty(Exception):
    """The rank gets no file."""


class Drawn(NamedTuple):
    counts: dict[str, int]  # of rows, by kind
    clocks: dict[str, Clock]


def write(
    path: Path,
    reader: JobReader,
    query: Query,
    patterns: Patterns,
    align: bool = True,
    access: Access | None = None,
) -> dict[str, int]:
    """The number of rows of each kind."""
    with console.writing(path, access) as file:
        drawn = draw(file, writer_for(path), reader, query, patterns, align)
    _alignment.announce(drawn.clocks)
    return drawn.counts


def write_each_rank(folder: Path, reader: JobReader, query: Query, patterns: Patterns) -> int:
    """The number of files. All count from one base, since Holistic Trace Analysis ignores it."""
    streams = [stream for stream in query.streams if stream.role != "host"]
    earliest_ns = min((s.seen_ns if s.imported else s.started_ns for s in streams), default=0)
    base_ns, written = earliest_ns // _KINETO_BASE_NS * _KINETO_BASE_NS, 0

    def writer(trace: Trace, file: BinaryIO) -> None:
        if not len(trace.rows):
            raise _Empty
        WRITERS[".json.gz"](replace(trace, given_base_ns=min(base_ns, trace.base_ns)), file)

    for rank in sorted({stream.rank for stream in streams}):
        own = replace(query, streams=[stream for stream in streams if stream.rank == rank])
        with suppress(_Empty), console.writing(folder / f"rank-{rank}.json.gz") as file:
            draw(file, writer, reader, own, patterns, align=False)
            written += 1
    if not written:
        raise BadInput("nothing matches the selection, so no file was written")
    return written


def draw(
    file: BinaryIO,
    writer: Writer,
    reader: JobReader,
    query: Query,
    patterns: Patterns,
    align: bool = True,
) -> Drawn:
    with console.progress("Exporting") as progress:
        rows = selection.read(reader, query)
        missing = {stream.stream: reader.missing(stream) for stream in query.streams}
        found = clocks.estimate(rows) if align else {}
        rows = selection.narrow(rows, patterns)
        moved = _alignment.apply(rows, found) if found and len(rows) else rows
        writer(Trace(moved, reader.streams, missing, progress), file)
    _alignment.warn_of_unaligned(found)
    _source.warn_of_damage(reader.inventory)
    if lost := sum(missing.values()) + sum(stream.dropped for stream in query.streams):
        console.say(f'warning: {lost:,} events were lost; see the "events lost" marks')
    kinds = pc.value_counts(rows["kind"]).to_pylist()
    return Drawn({row["values"]: row["counts"] for row in kinds}, found)


def announce(path: Path, origin: object, counts: dict[str, int]) -> None:
    kinds = {"span": "spans", "mark": "marks", "counter": "counter values", "flow": "flows"}
    told = ", ".join(f"{words}: {counts.get(kind, 0):,}" for kind, words in kinds.items())
    print(console.printable(f"Wrote {path} from {origin}; {told}"))
    if not counts:
        console.say("warning: nothing matches the selection, so the trace is empty")
    elif writer_for(path) is not _write_database:
        print(HOW_TO_OPEN)
