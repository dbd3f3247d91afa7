"""Writes traces as files, and says what was written."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ticktrace._shared import selectors
from ticktrace_query import Job, JobTrace
from ticktrace_reports.text import printable
from ticktrace_schemas.errors import BadInput

HOW_TO_OPEN = (
    "Open it at https://ui.perfetto.dev (Open trace file); the file stays on your machine."
)
_MAX_SPREADSHEET_ROWS = 1 << 20  # with the heading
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
    if trace.counts and is_for_viewer(path):
        yield HOW_TO_OPEN


def is_for_viewer(path: Path) -> bool:
    """Whether a file of this name is a trace for Perfetto, and not a table."""
    return JobTrace.format_of(path) in JobTrace.FORMATS


def spreadsheet_warnings(path: Path, row_count: int) -> list[str]:
    """A warning for a CSV file that has more rows than a spreadsheet shows."""
    if JobTrace.format_of(path) != "csv" or row_count < _MAX_SPREADSHEET_ROWS:
        return []
    return [f"a spreadsheet shows {_MAX_SPREADSHEET_ROWS:,} rows, and {path} has more"]


def write_each_rank(
    job: Job,
    folder: Path,
    ranks: selectors.Ranges,
    selection: dict[str, Any],
    progress: Callable[[int, int], None],
) -> tuple[int, list[str]]:
    """Writes a file for each rank that has events. Returns how many, and the warnings."""
    written = 0
    warnings = []
    chosen = [rank for rank in job.ranks if selectors.selects(ranks, rank)]
    for done, rank in enumerate(chosen, 1):
        trace = job.trace(ranks=rank, align=False, like_kineto=True, **selection)
        if trace.counts:
            trace.save(folder / f"rank-{rank}.json.gz")
            written += 1
            warnings += trace.warnings
        progress(done, len(chosen))
    if not written:
        raise BadInput("nothing matches the selection, so no file was written")
    return written, warnings
