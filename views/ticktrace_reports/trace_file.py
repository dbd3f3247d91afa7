"""Writes traces as files, and says what was written."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ticktrace._shared import selectors
from ticktrace_query import Job, JobTrace
from ticktrace_reports.text import printable
from ticktrace_schemas.errors import BadInput

HOW_TO_OPEN = (
    "Open it at https://ui.perfetto.dev (Open trace file); the file stays on your machine."
)
_KIND_NAMES = {"span": "spans", "mark": "marks", "counter": "counter values", "flow": "flows"}


def alignment_lines(trace: JobTrace) -> Iterator[str]:
    """A line that says how well the hosts' clocks were aligned, if any were."""
    errors_ns = trace.clock_errors_ns
    if len(errors_ns) > 1:
        reference = next(iter(errors_ns))
        yield printable(
            f"Aligned {len(errors_ns) - 1} clocks to that of {reference},"
            f" each to within {max(errors_ns.values()) / 1e6:.3f} ms"
        )


def written_lines(trace: JobTrace, job: Job, path: Path) -> Iterator[str]:
    """The lines that say what a file has, and how to open it."""
    yield from alignment_lines(trace)
    counts = (f"{name}: {trace.counts.get(kind, 0):,}" for kind, name in _KIND_NAMES.items())
    yield printable(f"Wrote {path} from {job}; {', '.join(counts)}")
    if trace.counts and JobTrace.format_of(path) in JobTrace.FORMATS:
        yield HOW_TO_OPEN


def write_each_rank(
    job: Job, folder: Path, ranks: selectors.Ranges, selection: dict[str, Any]
) -> tuple[int, list[str]]:
    """Writes a file for each rank that has events. Returns how many, and the warnings."""
    written = 0
    warnings = []
    for rank in job.ranks:
        if selectors.selects(ranks, rank):
            trace = job.trace(ranks=rank, align=False, like_kineto=True, **selection)
            if trace.counts:
                trace.save(folder / f"rank-{rank}.json.gz")
                written += 1
                warnings += trace.warnings
    if not written:
        raise BadInput("nothing matches the selection, so no file was written")
    return written, warnings
