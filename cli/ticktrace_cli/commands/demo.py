import sys
from typing import Annotated

import typer

from ticktrace_cli import wiring
from ticktrace_cli.settings import Settings, with_settings

_JOB, _TIMEOUT_SECONDS = "demo", 60


@with_settings
def demo(
    settings: Settings,
    steps: Annotated[int, typer.Option(help="Steps to train for.", min=1)] = 40,
) -> None:
    """Train a small model in four processes, one of them slow, and say which and why."""
    from ticktrace_cli.launch import launch
    from ticktrace_cli.views import report, report_page, report_text, source, trace_file
    from ticktrace_store.reader import Query
    from ticktrace_store.selection import Patterns

    command = [sys.executable, "-m", "ticktrace_cli.demo_job", str(steps)]
    outcome = launch(settings, command, _JOB, wiring.TraceFiles.CHROME, _TIMEOUT_SECONDS)
    if outcome.code or not outcome.stored:
        raise typer.Exit(outcome.code or 1)
    reader, attempt = source.open_job(settings, _JOB, outcome.run_id)
    print()
    made = report.of_store(settings, reader, attempt)
    report_text.show(made, sys.stdout)
    page, trace = settings.data_dir / "demo.html", settings.data_dir / "demo.pftrace"
    report_page.write(made, page)
    trace_file.write(trace, reader, Query(attempt.streams), Patterns([], []))
    print(f"\nThis report as a page: {page}\nTrace: {trace}\n{trace_file.HOW_TO_OPEN}")
