"""Saves a trace for `export` and `capture`, and tells the user of it."""

from pathlib import Path
from typing import Any

from ticktrace._shared.selectors import Ranges
from ticktrace_cli import console
from ticktrace_query import Job, JobTrace
from ticktrace_reports import trace_file


def export_file(job: Job, path: Path, **selection: Any) -> None:
    """Writes one trace. The selection is that of `Job.trace`."""
    with console.progress("Reading"):
        trace = job.trace(**selection)
    save_trace(trace, job, [path])


def export_each_rank(job: Job, folder: Path, ranks: Ranges, selection: dict[str, Any]) -> None:
    """Writes a trace for each of these ranks."""
    with console.progress("Exporting"):
        count, warnings = trace_file.write_each_rank(job, folder, ranks, selection)
    console.warn(warnings)
    console.print_line(f"Wrote {folder} from {job}; ranks: {count:,}")


def save_trace(trace: JobTrace, job: Job, paths: list[Path]) -> None:
    """Writes each of these files, and says what it has."""
    console.warn(trace.warnings)
    if not trace.counts:
        console.warn(["nothing matches the selection, so the trace is empty"])
    for path in paths:
        with console.progress("Exporting") as progress:
            trace.save(path, progress)
        print(*trace_file.written_lines(trace, job, path), sep="\n")
