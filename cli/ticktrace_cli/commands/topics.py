from contextlib import closing
from typing import Annotated

import typer

from ticktrace_cli import console
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.topics import Topic
from ticktrace_settings.settings import Settings, option, with_settings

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
    with closing(settings.open_log()) as log:
        created = log.create_topics(partitions, replicas)
        for topic in Topic:
            done = "created" if topic in created else "exists"
            print(f"{settings.prefix}.{topic}: {done}, partitions: {log.partitions(topic)}")
        if partitions not in (None, log.partitions(Topic.TIMELINE)):
            console.say("warning: the partition count is not changed; use another --topic-prefix")
        try:
            faults = log.misconfigurations([topic for topic in Topic if topic not in created])
        except RetryLater as error:
            console.say(f"warning: the topics' settings are not checked: {error}")
            return
    for fault in faults:
        console.say(fault)
    if faults:
        raise typer.Exit(1)
