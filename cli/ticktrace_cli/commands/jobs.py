import json
import sys
from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_settings.settings import Settings, with_settings


@with_settings
def jobs(
    settings: Settings,
    every: Annotated[
        bool, typer.Option("--all", help="Every attempt, not just the latest and those that run.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
) -> None:
    """List the jobs, oldest first."""
    from ticktrace_query import _job_list

    rows, columns = _job_list.rows(settings, every), _job_list.TEXTS + _job_list.NUMBERS
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        header = [column.upper().replace("_", " ") for column in columns]
        cells = [[str(row[column]) for column in columns] for row in rows]
        console.print_table(header, cells, len(_job_list.TEXTS), sys.stdout)
    else:
        console.say(f"no jobs in {settings.store}; try `ticktrace demo`")
