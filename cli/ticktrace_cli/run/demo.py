"""`ticktrace demo`: runs the demo's job traced, and shows its report."""

import sys

from ticktrace_cli import console
from ticktrace_cli.run import launch
from ticktrace_cli.run.tracer import TracePlan
from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_schemas import atomic_file
from ticktrace_schemas.access import Access
from ticktrace_settings.settings import Settings

_JOB = "demo"


def run_demo(settings: Settings, steps: int) -> int:
    """Returns the exit code. Unlike `run`, it fails if tracing does."""
    run_id = launch.new_run_id()
    command = [sys.executable, "-m", "ticktrace_cli.demo_job", str(steps)]
    plan = TracePlan(run_id, _JOB, RollingFormat.CHROME, waits_for_store=True)
    outcome = launch.launch(settings, command, plan)
    if outcome.code or not outcome.is_traced:
        return outcome.code or 1
    _show(settings, run_id)
    return 0


def _show(settings: Settings, run_id: str) -> None:
    from ticktrace_query import Traces
    from ticktrace_reports import report_page, report_text, trace_file

    job = Traces(settings).job(_JOB, run_id)
    report = job.report()
    trace = job.trace()
    console.warn(report.warnings + trace.warnings)
    print()
    report_text.show(report, sys.stdout)

    access = Access.of(settings.data_dir)
    page_path = settings.data_dir / "demo.html"
    trace_path = settings.data_dir / "demo.pftrace"
    report_page.write(report, page_path, access)
    with atomic_file.writing(trace_path, access) as file:
        trace.write(file, "pftrace")
    print(f"\nThis report as a page: {page_path}\nTrace: {trace_path}\n{trace_file.HOW_TO_OPEN}")
