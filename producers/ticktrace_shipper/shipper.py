"""The shipper's loop. Ring space is freed only once its events are in the log or in the spool."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

from ticktrace._shared import layout, ring_folder
from ticktrace_schemas import codec, metrics
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.topics import Topic
from ticktrace_shipper import folder as folder_state
from ticktrace_shipper import spool
from ticktrace_shipper.anchors import Counter
from ticktrace_shipper.captures import Captures
from ticktrace_shipper.folder import Backlog, Election, capture_names, ring_names
from ticktrace_shipper.host import HostSamples
from ticktrace_shipper.outbox import Outbox
from ticktrace_shipper.redaction import without_credentials
from ticktrace_shipper.requests.desk import Desk, Sources
from ticktrace_shipper.ring_file import RingFile
from ticktrace_shipper.stream import Shipment, Stream
from ticktrace_transport.log import Log
from ticktrace_transport.stats import Stats, Stopped, logger

HEARTBEAT_SECONDS = 1.0
_POLL_SECONDS, _IDLE_SECONDS, _TIDY_SECONDS = 0.05, 1.0, 60.0
_STOPPING_SECONDS, _IDLE_WITH_SPOOL_SECONDS = 20, 86_400
_BYTES_PER_PARCEL = 16 << 20
_UNREADABLE = (ValueError, ArithmeticError, LookupError, TypeError, AttributeError, ImportError)


class Shipper:
    def __init__(
        self,
        log: Log,
        folder: Path,
        spool_folder: Path,
        spool_bytes: int,
        sources: Sources,
        host_seconds: float,
        exit_when_idle: bool = False,
    ) -> None:
        self.stats = Stats("ship")
        self._folder, self._exit_when_idle = folder, exit_when_idle
        self._outbox = Outbox(log, folder, spool_folder, spool_bytes, self.stats)
        self._election, self._counter = Election(folder), cache(Counter)
        self._desk, self._host = Desk(sources, self.stats), HostSamples(host_seconds)
        self._captures, self._has_more = Captures(folder, self.stats), False
        self._streams: dict[str, Stream] = {}
        self._unreadable: set[str] = set()
        self._elected, self._dropped_by_ended = False, 0
        self._heartbeat_at = self._tidy_at = 0.0
        self._busy_at = self._other_worked_at = time.monotonic()
        self._noted: str | None = None

    def samples(self) -> Iterator[Sample]:
        dropped = sum(stream.dropped for stream in list(self._streams.values()))
        yield Sample(metrics.SHIP_DROPPED, (), self._dropped_by_ended + dropped)
        yield from self.stats.samples()
        yield from self._outbox.samples()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Blocks until `stop` is set, or with `drain` until all that waits now is in the log.

        It stands by while another shipper serves the folder, and ships once more as it stops.
        """
        backlog = Backlog(self._folder, self._outbox.folder) if drain else None
        with closing(self._election), closing(self._outbox), closing(self._desk):
            while not stop.is_set():
                self._turn(everything=False)
                if backlog and backlog.shipped(self._unreadable):
                    return
                if self._resigns():
                    self._see_spool_off(stop)
                    return
                self._raise_if_failing_for(self.stats.patience_seconds)
                stop.wait(0 if self._has_more else _POLL_SECONDS)
            self._ship_the_rest()

    def _ship_the_rest(self) -> None:
        outbox, deadline = self._outbox, time.monotonic() + _STOPPING_SECONDS
        self._turn(everything=True)
        while not outbox.empty or outbox.full or self._has_more:
            self._raise_if_failing_for(0)
            if time.monotonic() >= deadline:
                raise self._stopped(f"the log has not taken everything in {_STOPPING_SECONDS} s")
            time.sleep(_POLL_SECONDS)
            if outbox.full or self._has_more:
                self._turn(everything=True)

    def _turn(self, everything: bool) -> None:
        was_elected, self._elected = self._elected, self._election.stand()
        if self._elected:
            if not was_elected:
                self._outbox.adopt_spool()
            self._find_rings()
            self._ship(everything)
            self._has_more = not self._outbox.refusing and self._captures.turn(self._put)
            self._note_outage()
        else:
            self._streams.clear()
            self._has_more = False
            if not folder_state.outage(self._folder):
                self._other_worked_at = time.monotonic()
        self.stats.ready = not self._outbox.error
        self._desk.turn(self._rings(), self.stats.ready and self._outbox.delivered > 0)
        self.stats.beat()

    def _rings(self) -> list[RingFile]:
        return [stream.ring for stream in self._streams.values()]

    def _note_outage(self) -> None:
        error = self._outbox.error
        if (cause := str(error) if error else None) != self._noted:
            folder_state.note_outage(self._folder, cause)
            self._noted = cause

    def _resigns(self) -> bool:
        if self._streams or (self._elected and capture_names(self._folder)):
            self._busy_at = time.monotonic()
        if not self._exit_when_idle or time.monotonic() - self._busy_at < _IDLE_SECONDS:
            return False
        # A ring that appears now finds no shipper and starts one, or is seen here.
        self._election.close()
        return not ring_names(self._folder) - self._unreadable or not self._election.stand()

    def _see_spool_off(self, stop: threading.Event) -> None:
        """Without the lock, so that the next job starts a shipper with its own settings."""
        deadline, folder = time.monotonic() + _IDLE_WITH_SPOOL_SECONDS, self._folder
        last = spool.waiting(self._outbox.folder)[-1:]  # Another shipper may come, send it and go.
        while last and last[0].path.exists() and time.monotonic() < deadline and not stop.wait(0.2):
            if not folder.exists() or ring_folder.has_shipper(str(folder)):
                return
            self._note_outage()
        if self._noted:
            folder_state.note_outage(folder, None)

    def _raise_if_failing_for(self, seconds: float) -> None:
        outbox, error = self._outbox, self._outbox.error
        if isinstance(error, BadInput):
            raise error
        if error and time.monotonic() - outbox.failing_since >= seconds:
            raise self._stopped(error)
        if not self._elected and time.monotonic() - self._other_worked_at > seconds:
            cause = folder_state.outage(self._folder)
            raise Stopped(f"{folder_state.holder(self._folder)} cannot reach its log: {cause}")

    def _stopped(self, cause: object) -> Stopped:
        places = f"{self._outbox.folder}" + f" and {self._folder}" * self._outbox.full
        return Stopped(f"{cause}; events wait in {places} for the next shipper")

    def _ship(self, everything: bool) -> None:
        now, outbox = time.monotonic(), self._outbox
        if now >= self._heartbeat_at:
            everything, self._heartbeat_at = True, now + HEARTBEAT_SECONDS
        if now >= self._tidy_at:
            self._tidy_at = now + _TIDY_SECONDS
            folder_state.tidy(self._folder, outbox.folder, self._unreadable)
        shipments: dict[str, Shipment] = {}
        size = 0
        for name, stream in list(self._streams.items()):
            try:
                with self.stats.timing("read"):
                    stream.confirm(outbox.delivered)
                    if not (stream.urgent() or everything) or outbox.refusing:
                        continue
                    shipments[name] = stream.read()
            except _UNREADABLE as error:
                self._give_up(name, error)
                continue
            size += shipments[name].batch.size()
            if size >= _BYTES_PER_PARCEL:
                self._send(shipments)
                shipments, size = {}, 0
        # A job's last samples go with its last events, for which `run` waits.
        ended = [self._streams[name].ring for name, s in shipments.items() if s.last]
        self._host.turn([ring for ring in self._rings() if ring not in ended])
        samples = [] if outbox.refusing else self._host.batches(everything)
        if self._send(shipments, samples) and samples:
            self._host.acknowledge(everything)

    def _put(self, batch: Batch) -> bool:
        return self._send({}, [batch])

    def _send(self, shipments: dict[str, Shipment], others: Sequence[Batch] = ()) -> bool:
        """False if neither the log nor the spool has taken them."""
        if not shipments and not others:
            return True
        with self.stats.timing("process"):
            batch = concat([*(shipment.batch for shipment in shipments.values()), *others])
            ticket = self._outbox.put(codec.encode(Topic.RAW, without_credentials(batch)))
        if ticket is None:
            self._free_shared_memory()
            return False
        self.stats.counts[metrics.WORKER_EVENTS] += len(batch.events)
        for name, shipment in shipments.items():
            self._streams[name].acknowledge(shipment, ticket)
            if shipment.last:
                self._dropped_by_ended += self._streams.pop(name).dropped
        return True

    def _free_shared_memory(self) -> None:
        """With nowhere to ship to, ended processes' rings would crowd out the job's loaders."""
        room = folder_state.room_for_ended_rings(self._folder)
        for stream in self._streams.values():
            if not stream.ring.alive() and (room := room - stream.ring.allocated()) < 0:
                stream.ring.drop_events()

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
