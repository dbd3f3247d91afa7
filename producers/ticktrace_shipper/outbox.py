"""Stands between the rings and the log, so that a slow or absent log never holds up a ring."""

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ticktrace_schemas import metrics
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.topics import Topic, partition_of
from ticktrace_shipper import spool
from ticktrace_transport.log import Entry, Log
from ticktrace_transport.stats import Stats, logger

_PATIENCE_SECONDS = 0.5  # for the log's answer, before the spool takes the records
_TRY_SPOOL_SECONDS, _LONGEST_BACKOFF = 1.0, 2.0
_PASSING = errno.EMFILE, errno.ENFILE, errno.ENOMEM
_APPEND_BYTES, _APPEND_PARCELS = 8 << 20, 500


@dataclass(eq=False)
class _Parcel:
    ticket: int
    values: list[bytes]  # empty once they are in the file
    file: spool.SpoolFile | None = None


class Outbox:
    """A queue, in order. The shipper's thread fills it, and a thread of its own empties it."""

    def __init__(self, log: Log, rings: Path, folder: Path, max_bytes: int, stats: Stats) -> None:
        self.folder, self.delivered = folder, 0  # the last ticket that the log has
        self.error: Exception | None = None  # why the last append failed
        self.failing_since = 0.0
        self._log, self._rings, self._max_bytes, self._stats = log, rings, max_bytes, stats
        self._parcels: deque[_Parcel] = deque()
        self._changed = threading.Condition()
        self._tickets = self._bytes = 0
        self._refused_at: float | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="outbox", daemon=True)
        self._thread.start()

    def adopt_spool(self) -> None:
        """Takes on what earlier shippers have left."""
        with self._changed:
            known = {parcel.file for parcel in self._parcels}
            for file in spool.waiting(self.folder):
                if file not in known:
                    self._add([]).file = file
                    self._bytes += file.size

    @property
    def empty(self) -> bool:
        return not self._parcels

    @property
    def full(self) -> bool:
        """The last records that were put found no place."""
        return self._refused_at is not None

    @property
    def refusing(self) -> bool:
        """The spool has just had no room, so that reading a ring for it would be wasted."""
        at = self._refused_at
        return at is not None and time.monotonic() - at < _TRY_SPOOL_SECONDS

    def put(self, values: list[bytes]) -> int | None:
        """A ticket, once the values are in the log or on disk. None if neither takes them."""
        with self._changed:
            before = self._parcels[-1].file if self._parcels else None
            parcel = self._add(values)
            if not before and not self.error:
                self._changed.wait_for(lambda: self.empty or self.error, _PATIENCE_SECONDS)
            try:
                if not self.empty:
                    room = self._max_bytes - self._bytes
                    parcel.file = spool.write(self.folder, values, room, before and before.path)
                    parcel.values, self._bytes = [], self._bytes + parcel.file.size
            except OSError as error:
                if not before:  # The log is then the only way, and worth a longer wait.
                    self._changed.wait_for(lambda: self.empty or self.error)
                if not self.empty:
                    self._parcels.pop()
                    self._refused_at = time.monotonic()
                    told = (
                        f"spool {self.folder}: {error}; events wait in the rings until those fill"
                    )
                    self._stats.warn("spool", told)
                    return None
            self._refused_at = None
            return parcel.ticket

    def close(self) -> None:
        """What is spooled stays for the next shipper."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(_PATIENCE_SECONDS)

    def samples(self) -> Iterator[Sample]:
        yield Sample(metrics.SPOOL_BYTES, (), self._bytes)
        yield Sample(metrics.SPOOL_FULL, (), self.full)

    def _add(self, values: list[bytes]) -> _Parcel:
        self._tickets += 1
        self._parcels.append(_Parcel(self._tickets, values))
        self._changed.notify_all()
        return self._parcels[-1]

    def _run(self) -> None:
        delay = 0.1
        with closing(self._log):
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._parcels or self._closed or self.error)
                    if self._closed:
                        return
                    first = [
                        (p.ticket, p.values, p.file) for p in islice(self._parcels, _APPEND_PARCELS)
                    ]
                try:
                    with self._stats.timing("write"):
                        self._settle(self._append(first))
                    delay = 0.1
                except Exception as error:  # The rings must go on emptying, whatever it is.
                    self._failed(error)
                    with self._changed:
                        self._changed.wait_for(lambda: self._closed, delay)
                    delay = min(2 * delay, _LONGEST_BACKOFF)

    def _append(self, parcels: list[tuple[int, list[bytes], spool.SpoolFile | None]]) -> int:
        """Sends the leading parcels, and gives the last one's ticket."""
        key = f"{os.uname().nodename}:{self._rings}"
        partition = partition_of(key, self._log.partitions(Topic.RAW))
        if self.error:
            self._log.bounds(Topic.RAW)  # Reading the spool for a log that is still away is waste.
        entries, size, last = list[Entry](), 0, self.delivered
        for ticket, held, file in parcels:
            values = self._load(file.path) if file else held
            entries += (Entry(Topic.RAW, partition, value) for value in values)
            size, last = size + sum(map(len, values)), ticket
            if size >= _APPEND_BYTES:
                break
        if entries:
            self._log.append(entries)
        self._stats.counts.update({metrics.RECORDS: len(entries), metrics.BYTES: size})
        return last

    def _load(self, path: Path) -> list[bytes]:
        try:
            return spool.read(path)
        except FileNotFoundError:
            return []
        except (ValueError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _PASSING:
                raise
            logger.error("%s: cannot be shipped, and is kept as .bad: %s", path, error)
            self._stats.counts[metrics.BAD_RECORDS] += 1
            with suppress(OSError):
                path.rename(path.with_suffix(".bad"))
            return []

    def _settle(self, ticket: int) -> None:
        with self._changed:
            while self._parcels and self._parcels[0].ticket <= ticket:
                if file := self._parcels.popleft().file:
                    self._bytes -= file.size
                    with suppress(OSError):
                        file.path.unlink()
            if self.error:
                logger.warning("ship: the log answers again")
            self.delivered, self.error = ticket, None
            self._changed.notify_all()

    def _failed(self, error: Exception) -> None:
        is_ours = isinstance(error, RetryLater | BadInput)
        self._stats.note_failure(RetryLater(str(error) if is_ours else repr(error)))
        with self._changed:
            if not self.error:
                self.failing_since = time.monotonic()
            self.error = error
            self._changed.notify_all()
