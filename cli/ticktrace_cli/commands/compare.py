"""`ticktrace compare`."""

import json
import sys
from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_cli.commands.flags import with_settings
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings

_ATTEMPT = "Default: the latest, or the one before it if both jobs are the same."


@with_settings
def compare(
    settings: Settings,
    a: Annotated[str, typer.Argument(metavar="A", help="A job.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The job to compare with it.")],
    attempt_a: Annotated[str | None, typer.Option(help=_ATTEMPT)] = None,
    attempt_b: Annotated[str | None, typer.Option(help="Default: the latest.")] = None,
    steps: Annotated[str | None, typer.Option(help="Such as 100-200, both included.")] = None,
    rtol: Annotated[
        float, typer.Option(help="Probes that are this close, relatively, agree.", min=0)
    ] = 1e-6,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object.")] = False,
) -> None:
    """Compare two jobs' step times by phase, and find the first probe that differs."""
    from ticktrace_query import Traces
    from ticktrace_reports import comparison

    notation.ranges("--steps", steps)
    traces = Traces(settings)
    job_b = traces.job(b, attempt_b)
    job_a = job_b.previous_attempt() if a == b and attempt_a is None else traces.job(a, attempt_a)
    compared = job_a.compare(job_b, steps, rtol)
    console.warn(job_b.warnings + job_a.warnings)
    if as_json:
        print(json.dumps(compared, indent=2))
    else:
        comparison.show(compared, sys.stdout)
