"""Saves a trace or a table for `export` and `capture`, and tells the user of it."""

from pathlib import Path
from typing import Any

from ticktrace._shared.selectors import Ranges
from ticktrace_cli import console
from ticktrace_query import Job, JobTrace
from ticktrace_reports import trace_file


def export_file(job: Job, path: Path, **selection: Any) -> None:
    """Writes one trace. The selection is that of `Job.trace`."""
    on_too_large = _warn if trace_file.is_for_viewer(path) else None
    with console.progress("Reading") as progress:
        trace = job.trace(**selection, progress=progress, on_too_large=on_too_large)
    save_trace(trace, job, [path])


def export_steps(job: Job, path: Path, **selection: Any) -> None:
    """Writes the table of steps. The selection is that of `Job.save_steps`."""
    with console.progress("Exporting") as progress:
        saved = job.save_steps(path, **selection, progress=progress)
    console.warn(saved.warnings + trace_file.spreadsheet_warnings(path, saved.row_count))
    if not saved.row_count:
        _warn("no finished step matches the selection, so the table is empty")
    console.print_line(f"Wrote {path} from {job}; rows: {saved.row_count:,}")


def export_each_rank(job: Job, folder: Path, ranks: Ranges, selection: dict[str, Any]) -> None:
    """Writes a trace for each of these ranks."""
    with console.progress("Exporting") as progress:
        count, warnings = trace_file.write_each_rank(job, folder, ranks, selection, progress)
    console.warn(warnings)
    console.print_line(f"Wrote {folder} from {job}; ranks: {count:,}")


def save_trace(trace: JobTrace, job: Job, paths: list[Path]) -> None:
    """Writes each of these files, and says what it has."""
    console.warn(trace.warnings)
    if not trace.counts:
        _warn("nothing matches the selection, so the trace is empty")
    for path in paths:
        console.warn(trace_file.spreadsheet_warnings(path, sum(trace.counts.values())))
        with console.progress("Exporting") as progress:
            trace.save(path, progress)
        print(*trace_file.written_lines(trace, job, path), sep="\n")


def _warn(warning: str) -> None:
    console.warn([warning])
