"""Saves a trace for `export` and `capture`, and tells the user of it."""

from pathlib import Path

from ticktrace_cli import console
from ticktrace_query import Job, JobTrace
from ticktrace_reports import trace_file


def save_trace(trace: JobTrace, job: Job, paths: list[Path]) -> None:
    """Writes each of these files, and says what it has."""
    console.warn(trace.warnings)
    if not trace.counts:
        console.warn(["nothing matches the selection, so the trace is empty"])
    for path in paths:
        with console.progress("Exporting") as progress:
            trace.save(path, progress)
        print(*trace_file.written_lines(trace, job, path), sep="\n")
