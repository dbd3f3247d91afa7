"""`ticktrace jobs`."""

import json
import sys
from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_cli.commands.flags import with_settings
from ticktrace_settings.settings import Settings


@with_settings
def jobs(
    settings: Settings,
    all_attempts: Annotated[
        bool, typer.Option("--all", help="Every attempt, not just the latest and those that run.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
) -> None:
    """List the jobs, oldest first."""
    from ticktrace_query import Traces, warnings_of
    from ticktrace_reports import job_list

    table = Traces(settings).jobs(all_attempts)
    console.warn(warnings_of(table))
    rows = job_list.to_rows(table)
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        job_list.show(rows, sys.stdout)
    else:
        console.say(f"no jobs in {settings.store}; try `ticktrace demo`")
