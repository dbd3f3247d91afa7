import sys
from typing import Annotated

import typer

from ticktrace_cli.workers import wiring
from ticktrace_schemas.access import Access
from ticktrace_settings.settings import Settings, with_settings

_JOB = "demo"


@with_settings
def demo(
    settings: Settings,
    steps: Annotated[int, typer.Option(help="Steps to train for.", min=1)] = 40,
) -> None:
    """Train a small model in four processes, one of them slow, and say which and why."""
    from ticktrace_cli.run import launch
    from ticktrace_cli.run.tracer import Plan

    run_id = launch.new_run_id()
    command = [sys.executable, "-m", "ticktrace_cli.demo_job", str(steps)]
    plan = Plan(run_id, _JOB, wiring.RollingFormat.CHROME, True, lambda attempts: None)
    outcome = launch.launch(settings, command, plan)
    if outcome.code or not outcome.is_traced:
        raise typer.Exit(outcome.code or 1)
    _show(settings, run_id)


def _show(settings: Settings, run_id: str) -> None:
    from ticktrace_query import _report, _source
    from ticktrace_reports import report_page, report_text, trace_file
    from ticktrace_store.reader import Query
    from ticktrace_store.selection import Patterns

    reader, attempt = _source.open_job(settings, _JOB, run_id)
    print()
    made = _report.of_store(settings, reader, attempt)
    report_text.show(made, sys.stdout)
    page, trace = settings.data_dir / "demo.html", settings.data_dir / "demo.pftrace"
    access = Access.of(settings.data_dir)
    report_page.write(made, page, access)
    trace_file.write(trace, reader, Query(attempt.streams), Patterns([], []), access=access)
    print(f"\nThis report as a page: {page}\nTrace: {trace}\n{trace_file.HOW_TO_OPEN}")
