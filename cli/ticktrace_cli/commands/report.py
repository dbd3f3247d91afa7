import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_schemas.errors import BadInput
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings, option, with_settings


class Severity(StrEnum):
    WARNING = "warning"
    CRITICAL = "critical"


@with_settings
def report(
    settings: Settings,
    job: Annotated[str, option("job", "The job to diagnose.")],
    attempt: Annotated[str | None, typer.Option(help="Default: the latest.")] = None,
    steps: Annotated[str | None, typer.Option(help="Such as 100-200, both included.")] = None,
    last: Annotated[
        int | None, typer.Option(help="Only so many of the newest steps.", min=1)
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write a page to this file.")] = None,
    fail_on: Annotated[
        Severity | None,
        typer.Option(
            help="Exit with 1 if a finding is this severe, or more.", case_sensitive=False
        ),
    ] = None,
) -> None:
    """Say which rank is slow or stuck, and why."""
    from ticktrace_query import _report, _source
    from ticktrace_reports import report_page, report_text
    from ticktrace_store.reader import Query

    if steps is not None and last:
        raise BadInput("--steps and --last both choose the steps; give one of them")
    chosen = notation.ranges("--steps", steps)
    opened = _source.open_job(settings, notation.job_name(job), attempt)
    made = _report.of_store(settings, *opened, Query([], chosen), last)
    if as_json:
        print(json.dumps(made.as_json(), indent=2))
    else:
        report_text.show(made, sys.stdout)
    if html:
        report_page.write(made, html)
        console.say(f"wrote {html}")
    if any(fail_on in (Severity.WARNING, finding.severity) for finding in made.findings):
        raise typer.Exit(1)
