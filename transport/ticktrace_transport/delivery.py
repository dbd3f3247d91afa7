"""Decodes records and hands them to a stage. A record that fails either becomes a dead letter."""

from collections.abc import Iterator

from ticktrace_schemas import columns, metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.messages import DeadLetter, Message
from ticktrace_schemas.packing import PackedBatch
from ticktrace_schemas.stage import Delivery, Output, Stage
from ticktrace_schemas.summary import Summary
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import Record
from ticktrace_transport.offsets import OffsetTracker
from ticktrace_transport.stats import WorkerStats


class Deliverer:
    """Feeds one stage, and moves the worker's positions on. It never calls the log."""

    def __init__(self, stage: Stage, offsets: OffsetTracker, stats: WorkerStats) -> None:
        self._stage = stage
        self._offsets = offsets
        self._stats = stats

    def deliver(self, records: Iterator[Record], max_events: int) -> tuple[list[Output], bool]:
        """Takes records until they hold `max_events`, and has the stage process them.

        Returns the outputs with the dead letters, and whether `records` may have more.
        """
        positions = self._offsets.positions
        outputs: list[Output] = []
        decoded: list[tuple[Delivery, Record]] = []
        record_count = 0
        byte_count = 0
        event_count = 0
        for record in records:
            partition, offset, time_ms, value, fault, _ = record
            # An unreadable Kafka batch comes as one record at its last offset, which is no gap.
            if offset > positions[partition] and not fault:
                self._count_expired(partition, offset - positions[partition])
            positions[partition] = offset + 1
            record_count += 1
            byte_count += len(value)
            try:
                message = record.decode(self._stage.topic)
            except BadRecord as error:
                outputs += self._dead_letters(record, error)
                continue
            is_repeat = self._offsets.is_repeat(record)
            decoded.append((Delivery(partition, offset, time_ms, message, is_repeat), record))
            event_count += _count_events(message)
            if event_count >= max_events:
                break

        self._stats.counts[metrics.RECORDS] += record_count
        self._stats.counts[metrics.BYTES] += byte_count
        self._stats.counts[metrics.WORKER_EVENTS] += event_count
        if decoded:
            outputs += self._process(decoded)
        return outputs, event_count >= max_events

    def _process(self, decoded: list[tuple[Delivery, Record]]) -> list[Output]:
        """Gives the stage all the records at once. A record that it refuses is found by halving."""
        try:
            return self._stage.process([delivery for delivery, _ in decoded])
        except BadRecord as error:
            if len(decoded) == 1:
                _, record = decoded[0]
                return self._dead_letters(record, error)
        middle = len(decoded) // 2
        return self._process(decoded[:middle]) + self._process(decoded[middle:])

    def _dead_letters(self, record: Record, error: BadRecord) -> list[Output]:
        """Returns the dead letter for a bad record, unless that is another worker's to write."""
        if self._offsets.is_repeat(record):
            return []
        stage = self._stage
        self._stats.counts[metrics.BAD_RECORDS] += 1
        place = f"{stage.topic}/{record.partition} offset {record.offset}"
        self._stats.warn("bad", f"{place} is a dead letter: {error}")
        if not stage.writes_dead_letters:
            return []
        letter = DeadLetter(
            topic=stage.topic,
            partition=record.partition,
            offset=record.offset,
            stage=stage.name,
            reason=str(error),
            value=record.value,
        )
        return [Output(Topic.DEAD_LETTERS, partition=0, message=letter)]

    def _count_expired(self, partition: int, count: int) -> None:
        self._stats.counts[metrics.EXPIRED] += count
        place = f"{self._stage.topic}/{partition}"
        self._stats.warn("expired", f"{count} records of {place} expired before they were read")


def _count_events(message: Message) -> int:
    if isinstance(message, PackedBatch):
        # Its header is not checked yet, and may claim any number.
        return min(columns.row_count(message.events), columns.MAX_ROWS)
    if isinstance(message, Batch):
        return len(message.events)
    if isinstance(message, Summary):  # the rows that take its memory
        return len(message.steps) + len(message.steps.collectives) + len(message.tally.runs)
    return 0
