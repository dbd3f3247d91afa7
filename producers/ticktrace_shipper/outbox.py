"""Stands between the rings and the log, so that a slow or absent log never holds up a ring."""

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from ticktrace_schemas import metrics
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.topics import Topic, partition_of
from ticktrace_shipper import spool
from ticktrace_transport.log import Log, LogEntry
from ticktrace_transport.stats import WorkerStats, logger

_LOG_WAIT_SECONDS = 0.5  # for the log's answer, before the spool takes the records
_SPOOL_RETRY_SECONDS = 1.0
_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 2.0
_TRANSIENT_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
# One append to the log takes queued items up to either limit.
_MAX_APPEND_BYTES = 8 << 20
_MAX_APPEND_ITEMS = 500


@dataclass(eq=False)
class _OutboxItem:
    """The record values of one `put`, in memory or in a spool file."""

    sequence: int
    values: list[bytes]  # empty once they are in the file
    file: spool.SpoolFile | None = None


class Outbox:
    """An ordered queue of records for `raw`, which spills to the spool while the log is slow.

    The shipper's thread fills it, and a thread of its own empties it. Each `put` gets a sequence
    number, by which the shipper can tell when its records have reached the log.
    """

    def __init__(
        self,
        log: Log,
        ring_folder: Path,
        spool_folder: Path,
        max_spool_bytes: int,
        stats: WorkerStats,
    ) -> None:
        self.spool_folder = spool_folder
        self.delivered_sequence = 0  # the last one that the log has
        self.error: Exception | None = None  # why the last append failed
        self.failing_since = 0.0
        self._log = log
        self._ring_folder = ring_folder
        self._max_spool_bytes = max_spool_bytes
        self._stats = stats
        self._queue: deque[_OutboxItem] = deque()
        self._changed = threading.Condition()  # It guards the queue, the error and the counts.
        self._last_sequence = 0
        self._spool_bytes = 0
        self._refused_at: float | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="outbox", daemon=True)
        self._thread.start()

    def adopt_spool(self) -> None:
        """Queues the spool files that earlier shippers have left."""
        with self._changed:
            queued_files = {item.file for item in self._queue}
            for file in spool.waiting(self.spool_folder):
                if file not in queued_files:
                    self._enqueue(values=[], file=file)
                    self._spool_bytes += file.size

    @property
    def is_empty(self) -> bool:
        """Whether all that was accepted is in the log."""
        return not self._queue

    @property
    def is_full(self) -> bool:
        """Whether the last `put` was refused."""
        return self._refused_at is not None

    @property
    def has_just_refused(self) -> bool:
        """Whether a `put` was refused so recently that reading a ring for another is wasted."""
        refused_at = self._refused_at
        return refused_at is not None and time.monotonic() - refused_at < _SPOOL_RETRY_SECONDS

    def put(self, values: list[bytes]) -> int | None:
        """Returns a sequence number once the values are in the log or on disk.

        Returns None if neither takes them.
        """
        with self._changed:
            previous_file = self._queue[-1].file if self._queue else None
            item = self._enqueue(values)
            if not previous_file and not self.error:
                self._changed.wait_for(self._is_empty_or_failing, _LOG_WAIT_SECONDS)
            try:
                if not self.is_empty:
                    self._move_to_spool(item, previous_file)
            except OSError as error:
                if not previous_file:  # The log is then the only way, and worth a longer wait.
                    self._changed.wait_for(self._is_empty_or_failing)
                if not self.is_empty:
                    self._refuse_last(error)
                    return None
            self._refused_at = None
            return item.sequence

    def close(self) -> None:
        """Stops sending. What is spooled stays for the next shipper."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(_LOG_WAIT_SECONDS)

    def samples(self) -> Iterator[Sample]:
        """Yields the spool's size, and whether it is full."""
        yield Sample(metrics.SPOOL_BYTES, (), self._spool_bytes)
        yield Sample(metrics.SPOOL_FULL, (), self.is_full)

    def _is_empty_or_failing(self) -> bool:
        return self.is_empty or self.error is not None

    def _enqueue(self, values: list[bytes], file: spool.SpoolFile | None = None) -> _OutboxItem:
        self._last_sequence += 1
        item = _OutboxItem(self._last_sequence, values, file)
        self._queue.append(item)
        self._changed.notify_all()
        return item

    def _move_to_spool(self, item: _OutboxItem, previous_file: spool.SpoolFile | None) -> None:
        item.file = spool.write(
            self.spool_folder,
            item.values,
            max_bytes=self._max_spool_bytes - self._spool_bytes,
            after=previous_file.path if previous_file else None,
        )
        item.values = []
        self._spool_bytes += item.file.size

    def _refuse_last(self, error: OSError) -> None:
        self._queue.pop()
        self._refused_at = time.monotonic()
        message = f"spool {self.spool_folder}: {error}; events wait in the rings until those fill"
        self._stats.warn("spool", message)

    # The methods below run on the outbox's own thread.

    def _run(self) -> None:
        backoff_seconds = _FIRST_BACKOFF_SECONDS
        with closing(self._log):
            while True:
                with self._changed:
                    # After an error it goes on with an empty queue too, to learn when that is over.
                    self._changed.wait_for(lambda: self._queue or self._is_closed or self.error)
                    if self._is_closed:
                        return
                    # These are copies, since `put` may move an item to the spool meanwhile.
                    items = [replace(item) for item in islice(self._queue, _MAX_APPEND_ITEMS)]
                try:
                    with self._stats.timing("write"):
                        sequence = self._append(items)
                        self._mark_delivered(sequence)
                    backoff_seconds = _FIRST_BACKOFF_SECONDS
                except Exception as error:  # The rings must go on emptying, whatever it is.
                    self._note_failure(error)
                    with self._changed:
                        self._changed.wait_for(lambda: self._is_closed, backoff_seconds)
                    backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def _append(self, items: list[_OutboxItem]) -> int:
        """Appends the leading items to the log, and returns the last one's sequence number."""
        key = f"{os.uname().nodename}:{self._ring_folder}"
        partition = partition_of(key, self._log.partitions(Topic.RAW))
        if not self.delivered_sequence:
            self._log.close()  # On Kafka, that frees a client which only counts the partitions.
        if self.error:
            self._log.bounds(Topic.RAW)  # This raises if it is still away, before a file is read.
        entries: list[LogEntry] = []
        size = 0
        sequence = self.delivered_sequence
        for item in items:
            values = self._read_spool_file(item.file.path) if item.file else item.values
            entries += [LogEntry(Topic.RAW, partition, value) for value in values]
            size += sum(map(len, values))
            sequence = item.sequence
            if size >= _MAX_APPEND_BYTES:
                break
        if entries:
            self._log.append(entries)
        self._stats.counts[metrics.RECORDS] += len(entries)
        self._stats.counts[metrics.BYTES] += size
        return sequence

    def _read_spool_file(self, path: Path) -> list[bytes]:
        """Returns a file's values, or none if it is gone or damaged. A damaged one is kept."""
        try:
            return spool.read(path)
        except FileNotFoundError:
            return []
        except (ValueError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
                raise
            logger.error("%s: cannot be shipped, and is kept as .bad: %s", path, error)
            self._stats.counts[metrics.BAD_RECORDS] += 1
            with suppress(OSError):
                path.rename(path.with_suffix(".bad"))
            return []

    def _mark_delivered(self, sequence: int) -> None:
        """Removes the items up to this sequence number, with their files."""
        with self._changed:
            while self._queue and self._queue[0].sequence <= sequence:
                file = self._queue.popleft().file
                if file:
                    self._spool_bytes -= file.size
                    with suppress(OSError):
                        file.path.unlink()
            if self.error:
                logger.warning("ship: the log answers again")
            self.delivered_sequence = sequence
            self.error = None
            self._changed.notify_all()

    def _note_failure(self, error: Exception) -> None:
        explains_itself = isinstance(error, RetryLater | BadInput)
        self._stats.note_failure(RetryLater(str(error) if explains_itself else repr(error)))
        with self._changed:
            if not self.error:
                self.failing_since = time.monotonic()
            self.error = error
            self._changed.notify_all()
