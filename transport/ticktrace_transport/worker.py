"""The one loop that runs a stage on the log. Every turn has the same order:

1. Poll the log.
2. Give up the partitions that were revoked, and take on those that were assigned.
3. Have the stage process the records, and do the work that is due.
4. Append the outputs and the dead letters, and wait until the log has acknowledged them.
5. Append the barriers, which vouch for all that came before them.
6. Commit the offsets, up to the oldest record that the stage still holds.

A worker that dies anywhere in a turn has not committed that turn, so its successor does it again.
Delivery is therefore at least once, and the sinks drop the repeats.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from typing import TypeVar

from ticktrace_schemas import codec, metrics, timeline_keys
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.messages import Barrier
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.stage import Output, Stage
from ticktrace_schemas.topics import Topic
from ticktrace_transport.delivery import Deliverer
from ticktrace_transport.lease import Lease
from ticktrace_transport.log import Checkpoint, Consumer, Log, LogEntry, LogReplaced, PollResult
from ticktrace_transport.offsets import OffsetTracker
from ticktrace_transport.stats import WorkerStats, WorkerStopped, logger
from ticktrace_transport.watchdog import Watchdog

_T = TypeVar("_T")
_POLL_SECONDS = 0.1
_COMMIT_INTERVAL_SECONDS = 0.5
_DRAIN_CHECK_INTERVAL_SECONDS = 0.5
_RESTART_DELAY_SECONDS = 1
# A worker that is stopped or cut off cannot know that it has lost its lease, so it counts as active
# for only this long after it last held it.
_ACTIVE_SECONDS = 5
_LINGER_SECONDS = 0.3
_LINGER_ABOVE_RECORDS_PER_SECOND = 24


class Worker:
    """Runs one stage on a log, and replaces its consumer whenever that breaks.

    `make_stage` may ask the log for partition counts, and is retried while the log is away.
    """

    # Constant columns take no room in a record, so a small poll can hold any number of events.
    # The stage gets about this many at a time, which bounds its memory.
    events_at_once = 100_000

    def __init__(self, log: Log, stage_name: str, make_stage: Callable[[], Stage]) -> None:
        self.stats = WorkerStats(stage_name)
        self._log = log
        self._make_stage = make_stage
        # These three are placeholders until `run`, since `samples` may be called before it.
        self._stage = Stage()
        self._offsets = OffsetTracker(self._stage, bounds_at_start=[])
        self._stop = threading.Event()
        self._linger = _Linger()
        self._next_commit_at = 0.0
        self._next_drain_check_at = 0.0
        self._active_until = 0.0
        self._failing_since: float | None = None

    def samples(self) -> Iterator[Sample]:
        """Yields the worker's metrics and its stage's. It is called from another thread."""
        yield from self.stats.samples()
        if self._stage.lease_name:
            self._stage.is_active = time.monotonic() < self._active_until
        yield from self._stage.samples()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Blocks until `stop` is set, or with `drain` until what is in the log now is handled.

        Raises WorkerStopped if it has to end while the log or the store is away.
        """
        self._stop = stop
        with closing(self._log):
            self._stage = self._retry(self._make_stage)
            self._reset_offsets()
            self._warn_of_misconfigurations()
            while not self._run_on_new_consumer(drain):
                self.stats.counts[metrics.RESTARTS] += 1
                self._offsets.revoke_all()
                if stop.wait(_RESTART_DELAY_SECONDS):
                    return

    def _run_on_new_consumer(self, drain: bool) -> bool:
        """Takes turns until the work is done. Returns False if the consumer broke before that."""
        watchdog = Watchdog(self._log, self._stage)
        consumer = self._retry(self._open_consumer)
        is_idle = True
        with closing(consumer), closing(Lease(self._log)) as lease:
            while not self._stop.is_set():
                try:
                    with self.stats.timing("read"):
                        watchdog.check(self._offsets.positions, is_idle)
                        self._renew_lease(lease)
                        polled = consumer.poll(_POLL_SECONDS)
                except RetryLater as error:
                    self._abandon_consumer(error)
                    return False
                is_idle = not polled.records
                if polled.records:
                    self._failing_since = None

                if not drain:
                    self._pass_over_the_past(consumer, polled)
                self._take_turn(consumer, polled)
                has_lag = any(self.stats.lag.values())
                self._linger.wait(self._stop, len(polled.records), has_lag)
                if drain and self._is_drained():
                    self._append(self._stage.drain())
                    break
            self._append(self._retry(self._stage.close))
            self._commit(consumer)
        return True

    def _pass_over_the_past(self, consumer: Consumer, polled: PollResult) -> None:
        """Moves the start of each partition that a new group is not to read whole."""
        for partition, checkpoint in list(polled.assigned.items()):
            start = self._offsets.late_start(partition, checkpoint)
            if start:
                consumer.seek(partition, start)
                polled.assigned[partition] = Checkpoint(start, progress=start)
                polled.records[:] = [each for each in polled.records if each.partition != partition]

    def _take_turn(self, consumer: Consumer, polled: PollResult) -> None:
        """Does all that follows a poll, in the order that the module's docstring gives."""
        for partition in polled.revoked:
            self._offsets.revoke(partition)
        for partition, checkpoint in polled.assigned.items():
            self._offsets.assign(partition, checkpoint)

        deliverer = Deliverer(self._stage, self._offsets, self.stats)
        records = iter(polled.records)
        has_more = True
        while has_more:
            with self.stats.timing("process"):
                outputs, has_more = deliverer.deliver(records, self.events_at_once)
                outputs += self._retry(self._stage.poll)
            with self.stats.timing("write"):
                self._append(outputs)
                if time.monotonic() >= self._next_commit_at:
                    self._commit(consumer)
            self.stats.mark_alive()

        self.stats.lag = {
            partition: max(consumer.end(partition) - position, 0)
            for partition, position in self._offsets.positions.items()
        }
        self.stats.is_ready = True

    def _append(self, outputs: Sequence[Output]) -> None:
        """Appends outputs durably. Barriers go last: they vouch for the rest, on every topic."""
        data = [output for output in outputs if not isinstance(output.message, Barrier)]
        barriers = [output for output in outputs if isinstance(output.message, Barrier)]
        self._append_together(data)
        self._append_together(barriers)

    def _append_together(self, outputs: Sequence[Output]) -> None:
        entries = [entry for output in outputs for entry in _entries(output)]
        if entries:
            self._retry(lambda: self._log.append(entries))

    def _commit(self, consumer: Consumer) -> None:
        if self._stage.lookback_records is not None:
            return
        checkpoints = self._offsets.uncommitted()
        if not checkpoints:
            return
        self._next_commit_at = time.monotonic() + _COMMIT_INTERVAL_SECONDS
        try:
            consumer.commit(checkpoints)
        except RetryLater as error:  # The next turn commits, or finds that the group has moved on.
            self.stats.note_failure(error)
        else:
            self._offsets.mark_committed(checkpoints)

    def _reset_offsets(self) -> None:
        """Starts the bookkeeping afresh, from what the topic holds now."""
        bounds = self._retry(lambda: self._log.bounds(self._stage.topic))
        self._offsets = OffsetTracker(self._stage, bounds_at_start=bounds)

    def _warn_of_misconfigurations(self) -> None:
        """Logs the topic's wrong settings. To stop for one would lose more than any setting can."""
        with suppress(RetryLater):  # This user may have no right to see them.
            for problem in self._log.misconfigurations([self._stage.topic]):
                logger.warning("%s: %s", self.stats.stage_name, problem)
                self.stats.misconfigurations += 1

    def _open_consumer(self) -> Consumer:
        stage = self._stage
        if stage.lookback_records is None:
            return self._log.join(stage.name, stage.topic)
        return self._log.read(stage.topic, self._offsets.start_offsets(stage.lookback_records))

    def _renew_lease(self, lease: Lease) -> None:
        """Keeps this replica active while it holds its stage's lease and has read back."""
        if not self._stage.lease_name:
            return
        if lease.poll(self._stage.lease_name) and not self._offsets.unreached_ends():
            self._active_until = time.monotonic() + _ACTIVE_SECONDS
        else:
            self._active_until = 0.0
        self._stage.is_active = bool(self._active_until)

    def _abandon_consumer(self, error: RetryLater) -> None:
        """Prepares for a new consumer. Raises WorkerStopped if polls have failed for too long."""
        self.stats.note_failure(error)
        is_log_replaced = isinstance(error, LogReplaced)
        if is_log_replaced:
            # Whoever removes the folder may not have finished.
            self._stop.wait(_RESTART_DELAY_SECONDS)
        self._retry(self._stage.close)  # What a sink holds need not wait for the log to come back.
        if is_log_replaced:
            self._offsets.revoke_all()
            self._reset_offsets()
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        if time.monotonic() - self._failing_since > self.stats.max_retry_seconds:
            raise WorkerStopped(str(error)) from error

    def _is_drained(self) -> bool:
        """Returns whether all that the log held at the start is handled, here or by its owner."""
        unreached_ends = self._offsets.unreached_ends()
        if not unreached_ends:
            return True
        has_own_left = bool(self._offsets.positions.keys() & unreached_ends)
        if has_own_left or time.monotonic() < self._next_drain_check_at:
            return False
        self._next_drain_check_at = time.monotonic() + _DRAIN_CHECK_INTERVAL_SECONDS
        stage = self._stage
        checkpoints = self._retry(lambda: self._log.checkpoints(stage.name, stage.topic))
        return all(
            checkpoints[partition].progress >= end for partition, end in unreached_ends.items()
        )

    def _retry(self, call: Callable[[], _T]) -> _T:
        return self.stats.retry(call, self._stop)


def _entries(output: Output) -> list[LogEntry]:
    values = codec.encode(output.topic, output.message)
    key = output.key
    if output.topic == Topic.TIMELINE and isinstance(output.message, Batch):
        key = timeline_keys.key_of(output.message, is_split=len(values) > 1)
    return [LogEntry(output.topic, output.partition, value, key) for value in values]


class _Linger:
    """Lets a steady trickle of records gather between turns.

    A turn costs much the same for one small record as for many.
    """

    def __init__(self) -> None:
        self._records_per_second = 0.0  # a count that fades within about a second
        self._counted_at = 0.0
        self._last_poll_at = 0.0

    def wait(self, stop: threading.Event, record_count: int, has_lag: bool) -> None:
        """Counts the last poll's records, and waits before the next if that is worth it."""
        now = time.monotonic()
        self._records_per_second *= math.exp(self._counted_at - now)
        self._records_per_second += record_count
        self._counted_at = now
        is_steady = self._records_per_second > _LINGER_ABOVE_RECORDS_PER_SECOND
        if record_count and is_steady and not has_lag:
            stop.wait(self._last_poll_at + _LINGER_SECONDS - now)
        self._last_poll_at = time.monotonic()
