"""Lists the records that workers have set aside, and sends them back to their topics."""

import base64
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from ticktrace._shared import selectors
from ticktrace_cli.workers import claiming, wiring
from ticktrace_cli.workers.pipeline import Pipeline
from ticktrace_processors.convert import Convert
from ticktrace_schemas import codec
from ticktrace_schemas.errors import BadInput, BadRecord
from ticktrace_schemas.messages import EVERY_JOB, DeadLetter
from ticktrace_schemas.stage import Delivery
from ticktrace_schemas.topics import Topic
from ticktrace_settings import log_choice, notation
from ticktrace_settings.settings import Settings
from ticktrace_transport import tail
from ticktrace_transport.kafka_log import batches
from ticktrace_transport.log import Log, LogEntry, Record


class Replayed(NamedTuple):
    """The outcome of a replay."""

    letters: int
    unreadable: dict[int, str]  # by id, why a letter was left where it is


def describe(settings: Settings, ids: str | None, with_values: bool) -> list[dict[str, Any]]:
    """A row for each dead letter, oldest first."""
    rows = []
    with closing(log_choice.find(settings).open_log()) as log:
        for record, letter in _letters(log, ids):
            row = {
                "id": record.offset,
                "time": notation.rfc3339(record.time_ms * 10**6),
                "topic": letter.topic,
                "partition": letter.partition,
                "offset": letter.offset,
                "bytes": len(letter.value),
                "stage": letter.stage,
                "reason": letter.reason,
            }
            if with_values:
                row["value"] = base64.b64encode(letter.value).decode()
            rows.append(row)
    return rows


def replay(settings: Settings, ids: str | None) -> Replayed:
    """Sends back the letters that this version can read. Without brokers it stores them too."""
    replayed = 0
    unreadable = {}
    with claiming.claimed_for_job(settings) as claimed, closing(claimed.open_log()) as log:
        for record, letter in _letters(log, ids):
            try:
                log.append(_entries(log, letter))
                replayed += 1
            except BadRecord as error:
                unreadable[record.offset] = str(error)
        if replayed:
            with closing(Pipeline(claimed, wiring.RollingFormat.CHROME)) as pipeline:
                pipeline.flush([EVERY_JOB], wait=not settings.brokers)
    return Replayed(replayed, unreadable)


def _letters(log: Log, ids: str | None) -> Iterator[tuple[Record, DeadLetter]]:
    """Each letter once, though a worker that is killed before its commit writes one twice."""
    wanted = notation.ranges("--ids", ids)
    origins = set()
    for record, letter in tail.read_to_end(log, Topic.DEAD_LETTERS, [0]):
        assert isinstance(letter, DeadLetter)
        origin = letter.topic, letter.partition, letter.offset
        if selectors.selects(wanted, record.offset) and origin not in origins:
            origins.add(origin)
            yield record, letter
    if wanted and not origins:
        raise BadInput(f"no dead letter has an id in {ids}")


def _entries(log: Log, letter: DeadLetter) -> list[LogEntry]:
    """The letter's records. Raises BadRecord if they would only come back as another letter."""
    if letter.topic not in (Topic.RAW, Topic.HALVES, Topic.TIMELINE, Topic.STEPS):
        raise BadRecord(f"no worker reads a topic {letter.topic!r}")
    topic = Topic(letter.topic)
    if not 0 <= letter.partition < log.partitions(topic):
        raise BadRecord(f"{topic} has no partition {letter.partition}")
    values = batches.values_in(letter.value) or [letter.value]
    for value in values:
        message = codec.decode(topic, value)
        if topic == Topic.RAW:
            Convert(*wiring.partition_counts(log)).process([Delivery(0, 0, 0, message)])
    return [LogEntry(topic, letter.partition, value) for value in values]
