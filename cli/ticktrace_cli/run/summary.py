"""What `run` prints when its command has ended: the reports, or how to get them."""

import shlex
import sys
from itertools import groupby

from ticktrace_cli import console
from ticktrace_reports.text import printable
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_settings.settings import Settings

_MAX_REPORTS = 16  # of one job


def summarise(settings: Settings, run_id: str, last_attempts: dict[str, str]) -> None:
    """Prints the reports of a run's attempts.

    With brokers the store may be far away, so it only suggests commands for `last_attempts`.
    """
    if settings.brokers:
        for job, attempt in sorted(last_attempts.items()):
            _suggest("report", _command(settings, "report", job, attempt))
            _suggest_export(settings, job, attempt)
        return
    try:
        _print_reports(settings, run_id)
    except (BadInput, RetryLater) as error:
        console.say(str(error))


def _print_reports(settings: Settings, run_id: str) -> None:
    """Reports on the attempts of this run, whatever else has run under their jobs' names."""
    from ticktrace_query import Traces
    from ticktrace_reports import report_text

    of_run = Traces(settings).attempts_of_run(run_id)
    if not of_run:
        console.say("no events were recorded: tracing was off, or the command makes none")
    for _, of_job in groupby(of_run, lambda job: job.name):
        attempts = list(of_job)
        unreported = len(attempts) - _MAX_REPORTS
        if unreported > 0:
            console.say(f"`ticktrace jobs --all` lists the {unreported:,} attempts before these")
        for job in attempts[-_MAX_REPORTS:]:
            with console.progress("Reading") as progress:
                report = job.report(progress=progress)
            console.warn(report.warnings)
            report_text.show(report, sys.stderr)
            _suggest_export(settings, job.name, job.attempt)
            if job is not attempts[-1]:
                print(file=sys.stderr)


def _suggest_export(settings: Settings, job: str, attempt: str) -> None:
    _suggest("trace", [*_command(settings, "export", job, attempt), "-o", "trace.pftrace"])


def _command(settings: Settings, name: str, job: str, attempt: str) -> list[str]:
    return ["ticktrace", name, *settings.flags(), f"--job={job}", f"--attempt={attempt}"]


def _suggest(what: str, command: list[str]) -> None:
    print(f"\nFor its {what}: {printable(shlex.join(command))}", file=sys.stderr)
