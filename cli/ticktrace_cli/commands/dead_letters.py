import base64
import json
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated, Any

import typer

from ticktrace._shared import selectors
from ticktrace_cli import console
from ticktrace_cli.workers import wiring
from ticktrace_schemas.errors import BadInput, BadRecord
from ticktrace_schemas.messages import EVERY_JOB, DeadLetter
from ticktrace_schemas.topics import Topic
from ticktrace_settings import log_choice, notation
from ticktrace_settings.settings import Settings, with_settings
from ticktrace_transport import tail
from ticktrace_transport.log import Entry, Log, Record

app = typer.Typer(help="List and replay the records that were set aside.", no_args_is_help=True)
Ids = Annotated[str | None, typer.Option(help="Such as 0-3,8, from the list. Default: all.")]
_COLUMNS = ["id", "time", "topic", "partition", "offset", "bytes", "stage", "reason"]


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
    rows: list[dict[str, Any]] = []
    with closing(log_choice.find(settings).open_log()) as log:
        for record, letter in _letters(log, ids):
            row = {"id": record.offset, "time": console.rfc3339(record.time_ms * 10**6)}
            row |= {"bytes": len(letter.value)}
            rows.append({name: row.get(name, getattr(letter, name, None)) for name in _COLUMNS})
            if values:
                rows[-1]["value"] = base64.b64encode(letter.value).decode()
    if as_json or values:
        print(json.dumps(rows, indent=2))
    elif rows:
        cells = [[str(cell) for cell in row.values()] for row in rows]
        console.print_table([name.upper() for name in _COLUMNS], cells, len(_COLUMNS), sys.stdout)
    else:
        console.say("there are no dead letters")


@app.command()
@with_settings
def replay(settings: Settings, ids: Ids = None) -> None:
    """Send the dead letters that this version can read back to their topics.

    Replaying one twice stores nothing twice. Without brokers this returns when all is stored.
    """
    from ticktrace_cli.workers.pipeline import Pipeline

    replayed = refused = 0
    with log_choice.claimed(settings) as own, closing(own.open_log()) as log:
        for record, letter in _letters(log, ids):
            try:
                log.append(_entries(log, letter))
                replayed += 1
            except BadRecord as error:
                console.say(f"dead letter {record.offset} still cannot be read: {error}")
                refused += 1
        if replayed:
            with closing(Pipeline(own, wiring.RollingFormat.CHROME)) as pipeline:
                pipeline.flush([EVERY_JOB], wait=not settings.brokers)
    print(f"replayed: {replayed}, still unreadable: {refused}")


def _letters(log: Log, ids: str | None) -> Iterator[tuple[Record, DeadLetter]]:
    """A worker that is killed before its commit writes a letter twice; it is given once."""
    wanted, given = notation.ranges("--ids", ids), set()
    for record, letter in tail.messages(log, Topic.DEAD_LETTERS, [0]):
        assert isinstance(letter, DeadLetter)
        place = letter.topic, letter.partition, letter.offset
        if selectors.selects(wanted, record.offset) and place not in given:
            given.add(place)
            yield record, letter
    if wanted and not given:
        raise BadInput(f"no dead letter has an id in {ids}")


def _entries(log: Log, letter: DeadLetter) -> list[Entry]:
    """Raises BadRecord for one that would only come back as another letter."""
    from ticktrace_processors.convert import Convert
    from ticktrace_schemas import codec
    from ticktrace_schemas.stage import Delivery
    from ticktrace_transport.kafka_log import batches

    if letter.topic not in (Topic.RAW, Topic.HALVES, Topic.TIMELINE):
        raise BadRecord(f"no worker reads a topic {letter.topic!r}")
    topic = Topic(letter.topic)
    if not 0 <= letter.partition < log.partitions(topic):
        raise BadRecord(f"{topic} has no partition {letter.partition}")
    values = batches.values_in(letter.value) or [letter.value]
    for value in values:
        message = codec.decode(topic, value)
        if topic == Topic.RAW:
            Convert(*wiring.partition_counts(log)).process([Delivery(0, 0, 0, message)])
    return [Entry(topic, letter.partition, value) for value in values]
