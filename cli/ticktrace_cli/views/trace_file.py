"""Writes the selected part of a job as one trace file."""

from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow.compute as pc

from ticktrace._capture import database
from ticktrace_analysis import clocks
from ticktrace_analysis.clocks import Clock
from ticktrace_cli import console
from ticktrace_cli.views import alignment
from ticktrace_schemas.errors import BadInput
from ticktrace_store import selection
from ticktrace_store.reader import JobReader, Query
from ticktrace_store.selection import Patterns
from ticktrace_store.traces import WRITERS, Writer
from ticktrace_store.traces.tracks import Trace

HOW_TO_OPEN = (
    "Open it at https://ui.perfetto.dev (Open trace file); the file stays on your machine."
)


def _write_database(trace: Trace, file: BinaryIO) -> None:
    batches = trace.rows.select(list(database.COLUMNS)).to_batches(65_536)
    database.write(file.name, (tuple(row.values()) for b in batches for row in b.to_pylist()))


_WRITERS = WRITERS | {".db": _write_database}


def writer_for(path: Path) -> Writer:
    for suffix, writer in _WRITERS.items():
        if path.name.lower().endswith(suffix):
            return writer
    raise BadInput(f"{path}: expected a name that ends in {', '.join(_WRITERS)}")


class Drawn(NamedTuple):
    counts: dict[str, int]  # of rows, by kind
    clocks: dict[str, Clock]


def write(
    path: Path, reader: JobReader, query: Query, patterns: Patterns, align: bool = True
) -> dict[str, int]:
    """The number of rows of each kind."""
    with console.writing(path) as file:
        drawn = draw(file, writer_for(path), reader, query, patterns, align)
    alignment.announce(drawn.clocks)
    return drawn.counts


def draw(
    file: BinaryIO,
    writer: Writer,
    reader: JobReader,
    query: Query,
    patterns: Patterns,
    align: bool = True,
) -> Drawn:
    missing = {stream.stream: reader.missing(stream) for stream in query.streams}
    with console.progress("Exporting") as progress:
        rows = selection.read(reader, query)
        found = clocks.estimate(rows) if align else {}
        rows = selection.narrow(rows, patterns)
        moved = alignment.apply(rows, found) if found and len(rows) else rows
        writer(Trace(moved, reader.streams, missing, progress), file)
    alignment.warn_of_unaligned(found)
    if lost := sum(missing.values()) + sum(stream.dropped for stream in query.streams):
        console.say(f'warning: {lost:,} events were lost; see the "events lost" marks')
    kinds = pc.value_counts(rows["kind"]).to_pylist()
    return Drawn({row["values"]: row["counts"] for row in kinds}, found)


def announce(path: Path, source: object, counts: dict[str, int]) -> None:
    kinds = {"span": "spans", "mark": "marks", "counter": "counter values", "flow": "flows"}
    told = ", ".join(f"{words}: {counts.get(kind, 0):,}" for kind, words in kinds.items())
    print(console.printable(f"Wrote {path} from {source}; {told}"))
    if not counts:
        console.say("warning: nothing matches the selection, so the trace is empty")
    elif writer_for(path) is not _write_database:
        print(HOW_TO_OPEN)
