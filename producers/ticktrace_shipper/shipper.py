"""The shipper's loop. Ring space is freed only after the log has acknowledged its events."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path

from ticktrace import _layout as layout
from ticktrace_schemas import codec, metrics
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.topics import Topic, partition_of
from ticktrace_shipper.anchors import Counter
from ticktrace_shipper.folder import Backlog, Election, remove_leftovers, ring_names
from ticktrace_shipper.ring_file import RingFile
from ticktrace_shipper.stream import Shipment, Stream
from ticktrace_transport.log import Entry, Log
from ticktrace_transport.stats import Stats, logger

HEARTBEAT_SECONDS = 1.0
_POLL_SECONDS, _IDLE_SECONDS, _TIDY_SECONDS = 0.05, 1.0, 60.0
_EVENTS_PER_APPEND = 250_000
_UNREADABLE = (ValueError, OverflowError, LookupError, TypeError, AttributeError, ImportError)


class Shipper:
    def __init__(self, log: Log, folder: Path, exit_when_idle: bool = False) -> None:
        self.stats = Stats("ship")
        self._log, self._folder, self._exit_when_idle = log, folder, exit_when_idle
        self._election, self._counter = Election(folder), cache(Counter)
        self._streams: dict[str, Stream] = {}
        self._unreadable: set[str] = set()
        self._stop = threading.Event()
        self._heartbeat_at = self._tidy_at = 0.0

    def samples(self) -> Iterator[Sample]:
        return self.stats.samples()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Blocks until `stop` is set, or with `drain` until what the rings hold now is shipped.

        It stands by while another shipper serves the folder, and ships once more as it stops.
        """
        self._stop, busy_at = stop, time.monotonic()
        backlog = Backlog(self._folder) if drain else None
        with closing(self._log):
            try:
                while True:
                    stopping = stop.is_set()
                    if self._election.stand():
                        self._ship(everything=stopping)
                    else:
                        self._streams.clear()
                    self.stats.ready = True
                    self.stats.beat()
                    if stopping or (backlog and backlog.shipped(self._unreadable)):
                        return
                    if self._streams:
                        busy_at = time.monotonic()
                    elif self._exit_when_idle and time.monotonic() - busy_at > _IDLE_SECONDS:
                        # A ring that appears now finds no shipper and starts one, or is seen here.
                        self._election.resign()
                        if not ring_names(self._folder) - self._unreadable:
                            return
                        if not self._election.stand():
                            return
                    stop.wait(_POLL_SECONDS)
            finally:
                self._election.resign()

    def _ship(self, everything: bool) -> None:
        self._find_rings()
        now = time.monotonic()
        if now >= self._heartbeat_at:
            everything, self._heartbeat_at = True, now + HEARTBEAT_SECONDS
        if now >= self._tidy_at:
            self._tidy_at = now + _TIDY_SECONDS
            remove_leftovers(self._folder)
        shipments: dict[str, Shipment] = {}
        events = 0
        for name, stream in list(self._streams.items()):
            try:
                with self.stats.timing("read"):
                    if not (everything or stream.urgent()):
                        continue
                    shipments[name] = stream.read()
            except _UNREADABLE as error:
                self._give_up(name, error)
                continue
            events += len(shipments[name].batch.events)
            if events >= _EVENTS_PER_APPEND:
                self._send(shipments)
                shipments, events = {}, 0
        self._send(shipments)

    def _send(self, shipments: dict[str, Shipment]) -> None:
        if not shipments:
            return
        with self.stats.timing("write"):
            self._append(concat([shipment.batch for shipment in shipments.values()]))
        for name, shipment in shipments.items():
            self._streams[name].acknowledge(shipment)
            if shipment.last:
                del self._streams[name]

    def _append(self, batch: Batch) -> None:
        values, key = codec.encode(Topic.RAW, batch), f"{os.uname().nodename}:{self._folder}"

        def append() -> None:
            partition = partition_of(key, self._log.partitions(Topic.RAW))
            self._log.append([Entry(Topic.RAW, partition, value) for value in values])

        self.stats.retry(append, self._stop)
        self.stats.counts.update(
            {
                metrics.RECORDS: len(values),
                metrics.BYTES: sum(map(len, values)),
                metrics.WORKER_EVENTS: len(batch.events),
            }
        )

    def _find_rings(self) -> None:
        names = ring_names(self._folder)
        self._unreadable &= names
        for name in names - self._streams.keys() - self._unreadable:
            try:
                ring = RingFile(self._folder / name)
                self._streams[name] = Stream(ring, self._counter(ring.header[layout.CLOCK]))
            except (OSError, *_UNREADABLE) as error:
                self._give_up(name, error)

    def _give_up(self, name: str, error: Exception) -> None:
        """The file stays where it is, for a shipper that can read it."""
        reason = "it needs the C extension" if isinstance(error, ImportError) else error
        logger.error("%s: cannot be shipped: %s", self._folder / name, reason)
        self.stats.counts[metrics.BAD_RECORDS] += 1
        self._unreadable.add(name)
        self._streams.pop(name, None)
