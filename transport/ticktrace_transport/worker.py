"""The one loop that polls, runs a step, sends its outputs and commits."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

from ticktrace_schemas import codec, columns, metrics
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord, RetryLater
from ticktrace_schemas.messages import DeadLetter, Flush, Message
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.packing import Packed
from ticktrace_schemas.step import Delivery, Output, Step
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import Checkpoint, Consumer, Entry, Log, Polled, Record
from ticktrace_transport.stats import Stats, logger

_T = TypeVar("_T")
_POLL_SECONDS, _COMMIT_SECONDS, _DRAIN_CHECK_SECONDS = 0.1, 0.5, 0.5
_PROBE_SECONDS = 10
_LARGEST_DEAD_VALUE = 4_000_000


class Worker:
    """Delivery is at least once: offsets are committed only after the outputs are durable."""

    def __init__(self, log: Log, stage: str, make_step: Callable[[], Step]) -> None:
        """`make_step` may ask the log for partition counts, and is retried while that is away."""
        self.stats = Stats(stage)
        self._log, self._make_step = log, make_step
        self._step = Step()
        self._stop = threading.Event()
        self._positions: dict[int, int] = {}
        self._committed: dict[int, Checkpoint] = {}
        self._resume: dict[int, int] = {}
        self._at_start: list[range] = []
        self._probe_at = time.monotonic() + _PROBE_SECONDS
        self._commit_at = self._check_others_at = 0.0

    def samples(self) -> Iterator[Sample]:
        yield from self.stats.samples()
        yield from self._step.samples()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Blocks until `stop` is set, or with `drain` until what is in the log now is handled."""
        self._stop = stop
        with closing(self._log):
            self._step = self._retry(self._make_step)
            self._at_start = self._retry(lambda: self._log.bounds(self._step.topic))
            while not self._session(drain):
                for partition in list(self._positions):
                    self._revoke(partition)
                if stop.wait(1):
                    return

    def _session(self, drain: bool) -> bool:
        """Runs on one consumer. False if that broke, and a new one has to take its place."""
        with closing(self._retry(self._open)) as consumer:
            while not self._stop.is_set():
                try:
                    with self.stats.timing("read"):
                        polled = consumer.poll(_POLL_SECONDS)
                except RetryLater as error:
                    self.stats.failed(error)
                    return False
                self._turn(consumer, polled)
                if drain and self._caught_up():
                    self._send(self._step.drain())
                    break
            self._send(self._retry(self._step.close))
            self._commit(consumer)
        return True

    def _turn(self, consumer: Consumer, polled: Polled) -> None:
        for partition in polled.revoked:
            self._revoke(partition)
        for partition, checkpoint in polled.assigned.items():
            self._positions[partition], self._committed[partition] = checkpoint.offset, checkpoint
        with self.stats.timing("process"):
            outputs = self._process(polled.records) + self._retry(self._step.poll)
        with self.stats.timing("write"):
            self._send(outputs)
            if time.monotonic() >= self._commit_at:
                self._commit(consumer)
        self.stats.lag = {n: max(consumer.end(n) - at, 0) for n, at in self._positions.items()}
        if polled.records:
            self._probe_at = time.monotonic() + _PROBE_SECONDS
        elif time.monotonic() >= self._probe_at:  # A poll is silent about a broker that is gone.
            self._retry(partial(self._log.bounds, self._step.topic))
            self._probe_at = time.monotonic() + _PROBE_SECONDS
        self.stats.ready = True
        self.stats.beat()

    def _open(self) -> Consumer:
        step = self._step
        if step.reads_back is None:
            return self._log.join(step.stage, step.topic)
        starts = [
            max(bound.start, self._resume.get(n, bound.stop - step.reads_back))
            for n, bound in enumerate(self._at_start)
        ]
        return self._log.read(step.topic, starts)

    def _revoke(self, partition: int) -> None:
        if partition in self._positions:
            self._resume[partition] = self._positions.pop(partition)
            self._step.revoke(partition)

    def _process(self, records: list[Record]) -> list[Output]:
        outputs: list[Output] = []
        deliveries: list[tuple[Delivery, Record]] = []
        counts, size, events = self.stats.counts, 0, 0
        for record in records:
            partition, offset, time_ms, value = record
            if offset > self._positions[partition]:
                self._count_expired(partition, offset)
            self._positions[partition] = offset + 1
            size += len(value)
            try:
                message = codec.decode(self._step.topic, value)
            except BadRecord as error:
                outputs += self._set_aside(record, error)
                continue
            events += _event_count(message)
            delivery = Delivery(partition, offset, time_ms, message, self._is_repeat(record))
            deliveries.append((delivery, record))
        counts.update({metrics.RECORDS: len(records), metrics.BYTES: size})
        counts[metrics.WORKER_EVENTS] += events
        return outputs + self._deliver(deliveries) if deliveries else outputs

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
        step, (partition, offset, _, value) = self._step, record
        if self._is_repeat(record):
            return []
        self.stats.counts[metrics.BAD_RECORDS] += 1
        logger.warning("%s: %s/%d offset %d: %s", step.stage, step.topic, partition, offset, error)
        if step.reads_back is not None:  # The worker that commits this topic writes the letter.
            return []
        reason = str(error)
        if len(value) > _LARGEST_DEAD_VALUE:
            reason += f" (only the first {_LARGEST_DEAD_VALUE} of {len(value)} bytes are kept)"
        letter = DeadLetter(
            step.topic, partition, offset, step.stage, reason, value[:_LARGEST_DEAD_VALUE]
        )
        return [Output(Topic.DEAD_LETTERS, 0, letter)]

    def _count_expired(self, partition: int, offset: int) -> None:
        lost = offset - self._positions[partition]
        self.stats.counts[metrics.EXPIRED] += lost
        logger.warning(
            "%s: %d records of %s/%d expired before they were read",
            *(self.stats.stage, lost, self._step.topic, partition),
        )

    def _send(self, outputs: Sequence[Output]) -> None:
        """A flush vouches for all that came before it, on any topic, so it waits for the rest."""
        for flushes in (False, True):
            entries = [
                Entry(output.topic, output.partition, value, output.key)
                for output in outputs
                if isinstance(output.message, Flush) == flushes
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
        goal = {n: bound.stop for n, bound in enumerate(self._at_start) if bound}
        behind = [n for n, end in goal.items() if self._positions.get(n, -1) < end]
        if not behind:
            return True
        if self._positions.keys() & behind or time.monotonic() < self._check_others_at:
            return False
        self._check_others_at = time.monotonic() + _DRAIN_CHECK_SECONDS
        others = self._retry(lambda: self._log.checkpoints(self._step.stage, self._step.topic))
        return all(others[n].progress >= goal[n] for n in behind)

    def _retry(self, call: Callable[[], _T]) -> _T:
        return self.stats.retry(call, self._stop)


def _event_count(message: Message) -> int:
    if isinstance(message, Packed):
        return min(columns.row_count(message.events), columns.MAX_ROWS)
    return len(message.events) if isinstance(message, Batch) else 0
