"""The table of step times that `run` and `demo` end with."""

from typing import TextIO

from ticktrace_analysis import steps
from ticktrace_analysis.attempts import Attempt
from ticktrace_analysis.steps import RankSummary
from ticktrace_cli import console
from ticktrace_store.reader import JobReader, Query

_RECENT_NS, _MOST_RANKS = 600 * 10**9, 32


def show(reader: JobReader, attempt: Attempt, file: TextIO) -> list[RankSummary]:
    streams = [s for s in attempt.streams if s.role != "capture"] or attempt.streams
    title = f"{attempt}, {attempt.state}: {attempt.events:,} events, {attempt.dropped:,} dropped"
    print(console.printable(title), file=file)
    since_ns = max(stream.seen_ns for stream in streams) - _RECENT_NS
    ranks = steps.summarise(reader.read(Query(streams, since_ns=since_ns, columns=steps.COLUMNS)))
    if not ranks:
        return ranks
    parts = [
        p for p in ("step", *steps.PHASES, "collective") if any(p in r.median_ns for r in ranks)
    ]
    rows = [
        [f"rank {r.rank}", str(r.steps), *(f"{r.median_ns.get(p, 0) / 1e6:.1f}" for p in parts)]
        for r in ranks[:_MOST_RANKS]
    ]
    recent = ", over the last 10 minutes" if attempt.started_ns < since_ns else ""
    print(f"\nMedian time in a step{recent}:", file=file)
    console.print_table(["", "steps", *(f"{part} ms" for part in parts)], rows, 1, file)
    if len(ranks) > _MOST_RANKS:
        print(f"and {len(ranks) - _MOST_RANKS} more ranks", file=file)
    return ranks
