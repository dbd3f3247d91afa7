"""`ticktrace topics`."""

from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_cli.commands.flags import option, with_settings
from ticktrace_settings.settings import Settings

app = typer.Typer(help="Manage the log's topics.", no_args_is_help=True)


@app.command()
@with_settings
def create(
    settings: Settings,
    partitions: Annotated[
        int | None,
        option("partitions", "Fixed for good. Default: 8, or 1 when embedded.", min=1, max=4096),
    ] = None,
    replicas: Annotated[
        int | None, option("replication-factor", "Default: the broker's.", min=1, max=32)
    ] = None,
) -> None:
    """Create the topics that are missing. Those that exist stay as they are, and are checked."""
    from ticktrace_cli.workers.topics import create_topics

    topics = create_topics(settings, partitions, replicas)
    for topic, count in topics.partitions.items():
        state = "created" if topic in topics.created else "exists"
        print(f"{settings.prefix}.{topic}: {state}, partitions: {count}")
    console.warn(topics.warnings)
    for wrong_setting in topics.wrong_settings:
        console.say(wrong_setting)
    if topics.wrong_settings:
        raise typer.Exit(1)
