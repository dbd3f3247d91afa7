"""`ticktrace delete`."""

import sys
from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_cli.commands.flags import with_settings
from ticktrace_schemas.errors import BadInput
from ticktrace_settings.settings import Settings


@with_settings
def delete(
    settings: Settings,
    job: Annotated[str, typer.Option(help="The job to remove, with all its attempts.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Remove a job's events, summaries, incidents and trace files from the store, for good."""
    from ticktrace_cli.store import deleting

    deleting.delete(settings, job, confirm=(lambda question: None) if yes else _ask)


def _ask(question: str) -> None:
    """Returns only for a yes. The answer may come from a pipe."""
    try:
        is_wanted = typer.confirm(question, err=True)
    except typer.Abort:
        print(file=sys.stderr)
        raise BadInput("there is no answer, so nothing is deleted; give --yes not to ask") from None
    if not is_wanted:
        console.say("nothing is deleted")
        raise typer.Exit(1)
