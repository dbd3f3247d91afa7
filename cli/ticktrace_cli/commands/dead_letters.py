"""`ticktrace dead-letters`."""

import json
import sys
from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_cli.commands.flags import with_settings
from ticktrace_reports.text import print_table
from ticktrace_settings.settings import Settings

app = typer.Typer(help="List and replay the records that were set aside.", no_args_is_help=True)

Ids = Annotated[str | None, typer.Option(help="Such as 0-3,8, from the list. Default: all.")]


@app.command("list")
@with_settings
def list_(
    settings: Settings,
    ids: Ids = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
    values: Annotated[
        bool, typer.Option("--values", help="As JSON, with each record in Base64.")
    ] = False,
) -> None:
    """List the dead letters with their reasons, oldest first."""
    from ticktrace_cli.publishing import dead_letters

    rows = dead_letters.describe(settings, ids, with_values=values)
    if as_json or values:
        print(json.dumps(rows, indent=2))
    elif rows:
        header = [name.upper() for name in rows[0]]
        cells = [[str(cell) for cell in row.values()] for row in rows]
        print_table(header, cells, numbers=range(0), file=sys.stdout)
    else:
        console.say("there are no dead letters")


@app.command()
@with_settings
def replay(settings: Settings, ids: Ids = None) -> None:
    """Send the dead letters that this version can read back to their topics.

    Replaying one twice stores nothing twice. Without brokers this returns when all is stored.
    """
    from ticktrace_cli.publishing import dead_letters

    replayed = dead_letters.replay(settings, ids)
    for letter_id, reason in replayed.unreadable.items():
        console.say(f"dead letter {letter_id} still cannot be read: {reason}")
    print(f"replayed: {replayed.letters}, still unreadable: {len(replayed.unreadable)}")
