"""The one loop that polls, runs a step, sends its outputs and commits."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import TypeVar

from ticktrace_schemas import codec, columns, metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord, RetryLater
from ticktrace_schemas.messages import Barrier, DeadLetter, Message
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.packing import PackedBatch
from ticktrace_schemas.stage import Delivery, Output, Stage
from ticktrace_schemas.topics import Topic
from ticktrace_transport.lease import Lease
from ticktrace_transport.log import Checkpoint, Consumer, Entry, Log, LogReplaced, Polled, Record
from ticktrace_transport.stats import Stats, Stopped, logger
from ticktrace_transport.watchdog import Watchdog

_T = TypeVar("_T")
_POLL_SECONDS, _COMMIT_SECONDS, _DRAIN_CHECK_SECONDS = 0.1, 0.5, 0.5
_ACTIVE_SECONDS = 5  # A worker that is stopped or cut off cannot know that it has lost its lease.
# A turn costs much the same for one small record as for many, so a trickle is left to gather.
_GATHER_SECONDS, _TRICKLE_RECORDS = 0.3, 24


class Worker:
    """Delivery is at least once: offsets are committed only after the outputs are durable."""

    # Constant columns take no room in a record, so a small poll can hold any number of events.
    events_at_once = 100_000

    def __init__(self, log: Log, stage: str, make_step: Callable[[], Stage]) -> None:
        """`make_step` may ask the log for partition counts, and is retried while that is away."""
        self.stats = Stats(stage)
        self._log, self._make_step = log, make_step
        self._step = Stage()
        self._stop = threading.Event()
        self._positions: dict[int, int] = {}
        self._committed: dict[int, Checkpoint] = {}
        self._resume: dict[int, int] = {}
        self._at_start: list[range] = []
        self._commit_at = self._check_others_at = self._active_until = 0.0
        self._failing_since: float | None = None
        self._gathered_at = self._counted_at = 0.0
        self._recent_records = 0.0  # The count fades within about a second.

    def samples(self) -> Iterator[Sample]:
        yield from self.stats.samples()
        if self._step.lease:
            self._step.active = time.monotonic() < self._active_until
        yield from self._step.samples()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Blocks until `stop` is set, or with `drain` until what is in the log now is handled."""
        self._stop = stop
        with closing(self._log):
            self._step = self._retry(self._make_step)
            self._at_start = self._retry(lambda: self._log.bounds(self._step.topic))
            self._check_settings()
            while not self._session(drain):
                self.stats.counts[metrics.RESTARTS] += 1
                self._revoke_all()
                if stop.wait(1):
                    return

    def _check_settings(self) -> None:
        """It goes on whatever it finds: to stop would lose more than any setting can."""
        with suppress(RetryLater):  # This user may have no right to see them.
            for fault in self._log.misconfigurations([self._step.topic]):
                logger.warning("%s: %s", self.stats.stage, fault)
                self.stats.misconfigurations += 1

    def _session(self, drain: bool) -> bool:
        """Runs on one consumer. False if that broke, and a new one has to take its place."""
        step, watchdog, polled = self._step, Watchdog(self._log, self._step), Polled()
        with closing(self._retry(self._open)) as consumer, closing(Lease(self._log)) as lease:
            while not self._stop.is_set():
                try:
                    with self.stats.timing("read"):
                        watchdog.check(self._positions, idle=not polled.records)
                        if step.lease:
                            is_active = lease.held(step.lease) and not self._behind()
                            self._active_until = time.monotonic() + _ACTIVE_SECONDS * is_active
                        polled = consumer.poll(_POLL_SECONDS)
                except RetryLater as error:
                    self._give_up_consumer(error)
                    return False
                if polled.records:
                    self._failing_since = None
                self._turn(consumer, polled)
                self._gather(len(polled.records))
                if drain and self._caught_up():
                    self._send(self._step.drain())
                    break
            self._send(self._retry(self._step.close))
            self._commit(consumer)
        return True

    def _gather(self, records: int) -> None:
        now = time.monotonic()
        self._recent_records = self._recent_records * math.exp(self._counted_at - now) + records
        self._counted_at = now
        if records and self._recent_records > _TRICKLE_RECORDS and not any(self.stats.lag.values()):
            self._stop.wait(self._gathered_at + _GATHER_SECONDS - now)
        self._gathered_at = time.monotonic()

    def _give_up_consumer(self, error: RetryLater) -> None:
        self.stats.failed(error)
        if isinstance(error, LogReplaced):
            self._stop.wait(1)  # Whoever removes the folder may not have finished.
        self._retry(self._step.close)  # What a sink holds need not wait for the log to come back.
        if isinstance(error, LogReplaced):
            self._revoke_all()
            self._resume.clear()
            self._at_start = self._retry(lambda: self._log.bounds(self._step.topic))
        self._failing_since = self._failing_since or time.monotonic()
        if time.monotonic() - self._failing_since > self.stats.patience_seconds:
            raise Stopped(str(error)) from error

    def _turn(self, consumer: Consumer, polled: Polled) -> None:
        for partition in polled.revoked:
            self._revoke(partition)
        for partition, checkpoint in polled.assigned.items():
            self._positions[partition], self._committed[partition] = checkpoint.offset, checkpoint
        records = iter(polled.records)
        while True:
            with self.stats.timing("process"):
                outputs, more = self._process(records)
                outputs += self._retry(self._step.poll)
            with self.stats.timing("write"):
                self._send(outputs)
                if time.monotonic() >= self._commit_at:
                    self._commit(consumer)
            self.stats.beat()
            if not more:
                break
        self.stats.lag = {n: max(consumer.end(n) - at, 0) for n, at in self._positions.items()}
        self.stats.ready = True

    def _open(self) -> Consumer:
        step = self._step
        if step.reads_back is None:
            return self._log.join(step.stage, step.topic)
        starts = [
            max(bound.start, self._resume.get(n, bound.stop - step.reads_back))
            for n, bound in enumerate(self._at_start)
        ]
        return self._log.read(step.topic, starts)

    def _revoke_all(self) -> None:
        for partition in list(self._positions):
            self._revoke(partition)

    def _revoke(self, partition: int) -> None:
        if partition in self._positions:
            self._resume[partition] = self._positions.pop(partition)
            self._step.revoke(partition)

    def _process(self, records: Iterator[Record]) -> tuple[list[Output], bool]:
        """Takes as many records as fit in memory, and also says whether there may be more."""
        outputs: list[Output] = []
        deliveries: list[tuple[Delivery, Record]] = []
        count = size = events = 0
        for record in records:
            partition, offset, time_ms, value, fault = record
            if offset > self._positions[partition] and not fault:
                self._count_expired(partition, offset)
            self._positions[partition] = offset + 1
            count, size = count + 1, size + len(value)
            try:
                message = record.decode(self._step.topic)
            except BadRecord as error:
                outputs += self._set_aside(record, error)
                continue
            delivery = Delivery(partition, offset, time_ms, message, self._is_repeat(record))
            deliveries.append((delivery, record))
            events += _event_count(message)
            if events >= self.events_at_once:
                break
        counted = {metrics.RECORDS: count, metrics.BYTES: size, metrics.WORKER_EVENTS: events}
        self.stats.counts.update(counted)
        outputs += self._deliver(deliveries) if deliveries else []
        return outputs, events >= self.events_at_once

    def _deliver(self, deliveries: list[tuple[Delivery, Record]]) -> list[Output]:
        """A step takes a whole poll at once, so a record that it refuses is found by halving."""
        try:
            return self._step.process([delivery for delivery, _ in deliveries])
        except BadRecord as error:
            if len(deliveries) == 1:
                return self._set_aside(deliveries[0][1], error)
        half = len(deliveries) // 2
        return self._deliver(deliveries[:half]) + self._deliver(deliveries[half:])

    def _is_repeat(self, record: Record) -> bool:
        if self._step.reads_back is not None:
            return record.offset < self._at_start[record.partition].stop
        return record.offset < self._committed[record.partition].progress

    def _set_aside(self, record: Record, error: BadRecord) -> list[Output]:
        step, (partition, offset, _, value, _) = self._step, record
        if self._is_repeat(record):
            return []
        self.stats.counts[metrics.BAD_RECORDS] += 1
        self.stats.warn(
            "bad", f"{step.topic}/{partition} offset {offset} is a dead letter: {error}"
        )
        if step.reads_back is not None:  # The worker that commits this topic writes the letter.
            return []
        letter = DeadLetter(step.topic, partition, offset, step.stage, str(error), value)
        return [Output(Topic.DEAD_LETTERS, 0, letter)]

    def _count_expired(self, partition: int, offset: int) -> None:
        lost, place = offset - self._positions[partition], f"{self._step.topic}/{partition}"
        self.stats.counts[metrics.EXPIRED] += lost
        self.stats.warn("expired", f"{lost} records of {place} expired before they were read")

    def _send(self, outputs: Sequence[Output]) -> None:
        """A barrier vouches for all that came before it, on any topic, so it waits for the rest."""
        for barriers in (False, True):
            entries = [
                Entry(output.topic, output.partition, value, output.key)
                for output in outputs
                if isinstance(output.message, Barrier) == barriers
                for value in codec.encode(output.topic, output.message)
            ]
            if entries:
                self._retry(partial(self._log.append, entries))

    def _commit(self, consumer: Consumer) -> None:
        if self._step.reads_back is not None:
            return
        changed = {}
        for partition, position in self._positions.items():
            held, last = self._step.held(partition), self._committed[partition]
            checkpoint = Checkpoint(
                position if held is None else held, max(position, last.progress)
            )
            if checkpoint != last:
                changed[partition] = checkpoint
        if not changed:
            return
        self._commit_at = time.monotonic() + _COMMIT_SECONDS
        try:
            consumer.commit(changed)
        except RetryLater as error:  # The next turn commits, or finds that the group has moved on.
            self.stats.failed(error)
        else:
            self._committed |= changed

    def _caught_up(self) -> bool:
        """All that the log held at the start is handled, by this worker or by its owner."""
        behind = self._behind()
        if not behind:
            return True
        if self._positions.keys() & behind or time.monotonic() < self._check_others_at:
            return False
        self._check_others_at = time.monotonic() + _DRAIN_CHECK_SECONDS
        others = self._retry(lambda: self._log.checkpoints(self._step.stage, self._step.topic))
        return all(others[n].progress >= end for n, end in behind.items())

    def _behind(self) -> dict[int, int]:
        """Each partition's end at the start, where this worker has not read that far."""
        ends = {n: bound.stop for n, bound in enumerate(self._at_start) if bound}
        return {n: end for n, end in ends.items() if self._positions.get(n, -1) < end}

    def _retry(self, call: Callable[[], _T]) -> _T:
        return self.stats.retry(call, self._stop)


def _event_count(message: Message) -> int:
    if isinstance(message, PackedBatch):
        return min(columns.row_count(message.events), columns.MAX_ROWS)
    return len(message.events) if isinstance(message, Batch) else 0
