"""Saves a trace or a table for `export` and `capture`, and tells the user of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ticktrace._shared.selectors import Ranges
from ticktrace_cli import console
from ticktrace_query import Job, JobTrace, RetryLater
from ticktrace_reports import trace_file
from ticktrace_reports.viewer_memory import ViewerMemory


def export_file(job: Job, path: Path, **selection: Any) -> None:
    """Writes one trace. The selection is that of `Job.trace`."""
    is_for_viewer = trace_file.is_for_viewer(path)
    on_rows = ViewerMemory(JobTrace.format_of(path), _warn).add if is_for_viewer else None
    with _working("Reading", path) as progress:
        trace = job.trace(**selection, progress=progress, on_rows=on_rows)
    save_trace(trace, job, [path])


def export_steps(job: Job, path: Path, **selection: Any) -> None:
    """Writes the table of steps. The selection is that of `Job.save_steps`."""
    with _working("Exporting", path) as progress:
        saved = job.save_steps(path, **selection, progress=progress)
    console.warn(saved.warnings + trace_file.spreadsheet_warnings(path, saved.row_count))
    if not saved.row_count:
        _warn("no finished step matches the selection, so the table is empty")
    console.print_line(f"Wrote {path} from {job}; rows: {saved.row_count:,}")


def export_each_rank(job: Job, folder: Path, ranks: Ranges, selection: dict[str, Any]) -> None:
    """Writes a trace for each of these ranks."""
    with _working("Exporting", folder) as progress:
        count, warnings = trace_file.write_each_rank(job, folder, ranks, selection, progress)
    console.warn(warnings)
    console.print_line(f"Wrote {folder} from {job}; ranks: {count:,}")


def save_trace(trace: JobTrace, job: Job, paths: list[Path]) -> None:
    """Writes each of these files, and says what it has."""
    console.warn(trace.warnings)
    if not trace.counts:
        _warn("nothing matches the selection, so the trace is empty")
    for path in paths:
        warning_count = len(trace.warnings)
        console.warn(trace_file.spreadsheet_warnings(path, sum(trace.counts.values())))
        with _working("Exporting", path) as progress:
            trace.save(path, progress)
        console.warn(trace.warnings[warning_count:])
        print(*trace_file.written_lines(trace, job, path), sep="\n")


@contextmanager
def _working(label: str, path: Path) -> Iterator[Callable[[int, int], None]]:
    """Shows a progress bar, and turns a lack of memory into an error that says so."""
    try:
        with console.progress(label) as progress:
            yield progress
    except (MemoryError, RetryLater) as error:
        # The store takes any failed read for an outage.
        if isinstance(error, RetryLater) and not isinstance(error.__cause__, MemoryError):
            raise
        raise OSError(
            f"cannot write {path}: out of memory; an export of any size needs up to 1 GB,"
            " and more under `ulimit -v`"
        ) from None


def _warn(warning: str) -> None:
    console.warn([warning])
