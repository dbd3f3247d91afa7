import json
import sys
from typing import Annotated

import typer

from ticktrace_schemas.errors import BadInput
from ticktrace_settings import notation
from ticktrace_settings.settings import Settings, with_settings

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
    from ticktrace_analysis.model.attempts import attempts
    from ticktrace_query import _source
    from ticktrace_reports import comparison

    chosen = notation.ranges("--steps", steps)
    reader, attempt = second = _source.open_job(settings, notation.job_name(b), attempt_b)
    if a == b and attempt_a is None:
        earlier = [
            x for x in attempts(reader.streams.values()) if x.started_ns < attempt.started_ns
        ]
        if not earlier:
            raise BadInput(f"job {a!r} has no attempt before {attempt.name!r} to compare it with")
        attempt_a = earlier[-1].name
    first = _source.open_job(settings, notation.job_name(a), attempt_a)
    compared = comparison.compare(settings, first, second, chosen, rtol)
    if as_json:
        print(json.dumps(compared, indent=2))
    else:
        comparison.show(compared, sys.stdout)
