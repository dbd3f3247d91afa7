"""The shipper's loop. Ring space is freed only once its events are in the log or in the spool."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from ticktrace._shared import layout, ring_folder
from ticktrace_schemas import codec, metrics
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.topics import Topic
from ticktrace_shipper import spool
from ticktrace_shipper.anchors import TickCounter
from ticktrace_shipper.backlog import Backlog
from ticktrace_shipper.batching import to_batch
from ticktrace_shipper.captures import CaptureShipper
from ticktrace_shipper.cleanup import max_bytes_of_ended_rings, remove_leftovers
from ticktrace_shipper.folder import FolderWatch, capture_names, ring_names
from ticktrace_shipper.host import HostSampler
from ticktrace_shipper.links import LinkCounters
from ticktrace_shipper.lock import ShipperLock, describe_shipper
from ticktrace_shipper.oom_kills import OomKills
from ticktrace_shipper.outage import note_outage, outage_cause
from ticktrace_shipper.outbox import Outbox
from ticktrace_shipper.redaction import without_credentials
from ticktrace_shipper.requests.router import CaptureRequestRouter, RequestSources
from ticktrace_shipper.ring_file import RingFile
from ticktrace_shipper.stream import RingStream, Shipment
from ticktrace_transport.log import Log
from ticktrace_transport.stats import WorkerStats, WorkerStopped, logger

HEARTBEAT_SECONDS = 1.0
_POLL_SECONDS = 0.05
_IDLE_SECONDS = 1.0  # with no ring and no capture, before a shipper that may exit does so
_CLEANUP_INTERVAL_SECONDS = 60.0
_STOPPING_SECONDS = 20
_MAX_SPOOL_WAIT_SECONDS = 86_400
_SPOOL_POLL_SECONDS = 0.2
_SEND_AT_BYTES = 8 << 20  # of rings
# All that reading a damaged ring can raise. ImportError is for a ring that needs the C extension.
_UNREADABLE_RING_ERRORS = (
    ValueError,
    ArithmeticError,
    LookupError,
    TypeError,
    AttributeError,
    ImportError,
)


class Shipper:
    """Sends one folder's rings, captures and host samples to `raw`, and routes capture requests.

    `host_seconds` is the period of host samples, and `spool_bytes` the spool's cap.
    """

    def __init__(
        self,
        log: Log,
        folder: Path,
        spool_folder: Path,
        spool_bytes: int,
        sources: RequestSources,
        host_seconds: float,
        exit_when_idle: bool = False,
    ) -> None:
        self.stats = WorkerStats("ship")
        self._folder = folder
        self._exit_when_idle = exit_when_idle
        self._outbox = Outbox(log, folder, spool_folder, spool_bytes, self.stats)
        self._election = ShipperLock(folder)
        self._request_router = CaptureRequestRouter(sources, self.stats)
        self._host_sampler = HostSampler(host_seconds)
        self._capture_shipper = CaptureShipper(folder, self.stats)
        self._folder_watch = FolderWatch(folder)
        self._counters: dict[int, TickCounter] = {}  # by clock
        self._oom_kills = OomKills()
        self._links = LinkCounters()

        self._streams: dict[str, RingStream] = {}  # by the ring's file name
        self._unreadable_rings: set[str] = set()
        self._is_elected = False
        self._has_capture_work = False
        self._dropped_by_ended_streams = 0
        self._noted_outage: str | None = None
        self._next_heartbeat_at = 0.0
        self._next_cleanup_at = 0.0
        self._last_busy_at = time.monotonic()
        self._other_shipper_worked_at = time.monotonic()

    def samples(self) -> Iterator[Sample]:
        """Yields the shipper's metrics. It is called from another thread."""
        dropped = sum(stream.dropped for stream in list(self._streams.values()))
        yield Sample(metrics.SHIP_DROPPED, (), self._dropped_by_ended_streams + dropped)
        yield from self.stats.samples()
        yield from self._outbox.samples()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Blocks until `stop` is set, or with `drain` until all that waits now is in the log.

        It stands by while another shipper serves the folder, and ships once more as it stops.
        Raises WorkerStopped if it has to end while the log is away.
        """
        backlog = Backlog(self._folder, self._outbox.spool_folder) if drain else None
        with closing(self._election), closing(self._outbox), closing(self._request_router):
            while not stop.is_set():
                self._take_turn(force_heartbeat=False)
                if backlog and backlog.is_shipped(ignored=self._unreadable_rings):
                    return
                if self._resign_if_idle():
                    self._wait_for_spool(stop)
                    return
                self._raise_if_failing_for(self.stats.max_retry_seconds)
                if not self._has_capture_work:
                    stop.wait(_POLL_SECONDS)
                    while not (drain or self._has_work() or stop.is_set()):
                        time.sleep(_POLL_SECONDS)
            self._ship_the_rest()

    def _has_work(self) -> bool:
        """Returns whether to take a turn. This runs at every poll, so it only looks."""
        outbox = self._outbox
        if not (self._is_elected and self._streams) or time.monotonic() >= self._next_heartbeat_at:
            return True
        if bool(outbox.error) != bool(self._noted_outage):
            return True
        for counter in self._counters.values():
            counter.update()
        try:
            for stream in self._streams.values():
                if stream.is_urgent() or stream.has_flush_to_confirm(outbox.delivered_sequence):
                    return True
        except _UNREADABLE_RING_ERRORS:
            return True
        return (
            self._folder_watch.has_changed()
            or self._request_router.is_due()
            or self._host_sampler.is_due(self._rings())
        )

    def _ship_the_rest(self) -> None:
        """Ships all that is left, and waits a bounded time for the log to take it."""
        outbox = self._outbox
        deadline = time.monotonic() + _STOPPING_SECONDS
        self._take_turn(force_heartbeat=True)
        while not outbox.is_empty or outbox.is_full or self._has_capture_work:
            self._raise_if_failing_for(seconds=0)
            if time.monotonic() >= deadline:
                raise self._stopped(f"the log has not taken everything in {_STOPPING_SECONDS} s")
            time.sleep(_POLL_SECONDS)
            if outbox.is_full or self._has_capture_work:
                self._take_turn(force_heartbeat=True)

    def _take_turn(self, force_heartbeat: bool) -> None:
        """Does one round of work: as the folder's shipper, or as a standby."""
        outbox = self._outbox
        was_elected = self._is_elected
        self._is_elected = self._election.try_acquire()
        if self._is_elected:
            if not was_elected:
                outbox.adopt_spool()
            self._open_new_rings()
            self._read_oom_kills()
            self._clean_up_if_due()
            self._ship_rings(force_heartbeat)
            self._ship_captures()
            self._note_outage()
        else:
            self._streams.clear()
            self._has_capture_work = False
            if not outage_cause(self._folder):
                self._other_shipper_worked_at = time.monotonic()
        self.stats.is_ready = not outbox.error
        log_works = self.stats.is_ready and outbox.delivered_sequence > 0
        self._request_router.route(self._rings(), log_works)
        self.stats.mark_alive()

    def _open_new_rings(self) -> None:
        names = ring_names(self._folder)
        self._unreadable_rings &= names
        for name in names - self._streams.keys() - self._unreadable_rings:
            try:
                ring = RingFile(self._folder / name)
                clock = ring.header[layout.CLOCK]
                if clock not in self._counters:
                    self._counters[clock] = TickCounter(clock)
                self._streams[name] = RingStream(ring, self._counters[clock], self._oom_kills)
            except (OSError, *_UNREADABLE_RING_ERRORS) as error:
                self._give_up_ring(name, error)

    def _give_up_ring(self, name: str, error: Exception) -> None:
        """Stops reading a ring. The file stays where it is, for a shipper that can read it."""
        reason = "it needs the C extension" if isinstance(error, ImportError) else error
        logger.error("%s: cannot be shipped: %s", self._folder / name, reason)
        self.stats.counts[metrics.BAD_RECORDS] += 1
        self._unreadable_rings.add(name)
        self._streams.pop(name, None)

    def _read_oom_kills(self) -> None:
        if self._streams:
            files = (stream.observer.cgroup_file for stream in self._streams.values())
            self._oom_kills.update(set(filter(None, files)))

    def _clean_up_if_due(self) -> None:
        now = time.monotonic()
        if now >= self._next_cleanup_at:
            self._next_cleanup_at = now + _CLEANUP_INTERVAL_SECONDS
            remove_leftovers(self._folder, self._outbox.spool_folder, self._unreadable_rings)

    def _ship_rings(self, force_heartbeat: bool) -> None:
        """Ships the rings that are urgent, and at a heartbeat every ring and the host's samples."""
        now = time.monotonic()
        is_heartbeat = force_heartbeat
        if now >= self._next_heartbeat_at:
            is_heartbeat = True
            self._next_heartbeat_at = now + HEARTBEAT_SECONDS
            self._links.post(self._rings())

        for counter in self._counters.values():
            counter.update()
        unread = deque(self._streams)
        while True:
            with self.stats.timing("read"):
                shipments = self._read_rings(unread, is_heartbeat, force_heartbeat)
            if not unread:
                break
            self._send(shipments)
        self._send_with_host_samples(shipments, is_heartbeat)

    def _read_rings(
        self, unread: deque[str], is_heartbeat: bool, is_forced: bool
    ) -> dict[str, Shipment]:
        """Takes names from `unread` and reads the rings that are due, until it has enough."""
        shipments = {}
        size = 0
        while unread and size < _SEND_AT_BYTES:
            name = unread.popleft()
            stream = self._streams[name]
            try:
                if stream.is_provisional and not is_forced:
                    continue
                if stream.is_retracted:
                    self._streams.pop(name).ring.remove()
                    continue
                stream.confirm_flushes(self._outbox.delivered_sequence)
                if self._outbox.has_just_refused:
                    stream.is_urgent()  # It notes that the process is alive.
                elif is_heartbeat or stream.is_urgent():
                    shipments[name] = stream.read()
                    size += len(shipments[name].events) + len(shipments[name].text)
            except _UNREADABLE_RING_ERRORS as error:
                self._give_up_ring(name, error)
        return shipments

    def _send_with_host_samples(self, shipments: dict[str, Shipment], is_heartbeat: bool) -> None:
        # A job's last samples go with its last events, for which `run` waits.
        ending_rings = [
            self._streams[name].ring for name, shipment in shipments.items() if shipment.is_last
        ]
        rings = [stream.ring for stream in self._streams.values() if not stream.is_provisional]
        self._host_sampler.update([ring for ring in rings if ring not in ending_rings])
        samples = [] if self._outbox.has_just_refused else self._host_sampler.batches(is_heartbeat)
        is_sent = self._send(shipments, samples)
        if is_sent and samples:
            self._host_sampler.acknowledge(is_heartbeat)

    def _ship_captures(self) -> None:
        if self._outbox.has_just_refused:
            self._has_capture_work = False
        else:
            self._has_capture_work = self._capture_shipper.ship_some(self._send_batch)

    def _send_batch(self, batch: Batch) -> bool:
        return self._send(shipments={}, other_batches=[batch])

    def _send(self, shipments: dict[str, Shipment], other_batches: Sequence[Batch] = ()) -> bool:
        """Puts batches in the outbox, and then frees their ring space.

        Returns False if neither the log nor the spool has taken them.
        """
        if not shipments and not other_batches:
            return True
        with self.stats.timing("process"):
            batches = [*self._ring_batches(shipments), *other_batches]
            if not batches:
                return True
            batch = concat(batches)
            sequence = self._outbox.put(codec.encode(Topic.RAW, without_credentials(batch)))
        if sequence is None:
            self._free_shared_memory()
            return False
        self.stats.counts[metrics.WORKER_EVENTS] += len(batch.events)
        for name, shipment in shipments.items():
            self._streams[name].acknowledge(shipment, sequence)
            if shipment.is_last:
                self._dropped_by_ended_streams += self._streams.pop(name).dropped
        return True

    def _ring_batches(self, shipments: dict[str, Shipment]) -> list[Batch]:
        """Returns one batch for all, unless a ring is damaged. That one leaves `shipments`."""
        with suppress(*_UNREADABLE_RING_ERRORS):
            return [to_batch(list(shipments.values()))] if shipments else []
        batches = []
        for name, shipment in list(shipments.items()):
            try:
                batches.append(to_batch([shipment]))
            except _UNREADABLE_RING_ERRORS as error:
                self._give_up_ring(name, error)
                del shipments[name]
        return batches

    def _free_shared_memory(self) -> None:
        """Drops the events of ended processes beyond a limit, when there is nowhere to ship to.

        Their rings would otherwise crowd the job's data loaders out of shared memory.
        """
        remaining_bytes = max_bytes_of_ended_rings(self._folder)
        for ring in self._rings():
            if not ring.is_writer_alive():
                remaining_bytes -= ring.allocated_bytes()
                if remaining_bytes < 0:
                    ring.drop_events()

    def _rings(self) -> list[RingFile]:
        return [stream.ring for stream in self._streams.values()]

    def _note_outage(self) -> None:
        """Keeps the folder's outage note in line with the outbox's last error."""
        error = self._outbox.error
        cause = str(error) if error else None
        if cause != self._noted_outage:
            note_outage(self._folder, cause)
            self._noted_outage = cause

    def _resign_if_idle(self) -> bool:
        """Gives up the folder if this shipper is to exit when idle, and is. Returns whether so."""
        if self._streams or (self._is_elected and capture_names(self._folder)):
            self._last_busy_at = time.monotonic()
        if not self._exit_when_idle or time.monotonic() - self._last_busy_at < _IDLE_SECONDS:
            return False
        # The lock goes first. A ring that appears now finds no shipper and starts one, or is seen
        # here.
        self._election.close()
        has_new_rings = bool(ring_names(self._folder) - self._unreadable_rings)
        return not (has_new_rings and self._election.try_acquire())

    def _wait_for_spool(self, stop: threading.Event) -> None:
        """Stays until the spool is sent, or until another shipper takes over.

        It holds no lock meanwhile, so that the next job starts a shipper with its own settings.
        """
        deadline = time.monotonic() + _MAX_SPOOL_WAIT_SECONDS
        # It watches the last file and not the outbox: another shipper may come, send it and go.
        files = spool.waiting(self._outbox.spool_folder)
        while files and files[-1].path.exists() and time.monotonic() < deadline:
            if stop.wait(_SPOOL_POLL_SECONDS):
                break
            if not self._folder.exists() or ring_folder.has_shipper(str(self._folder)):
                return
            self._note_outage()
        if self._noted_outage:
            note_outage(self._folder, cause=None)

    def _raise_if_failing_for(self, seconds: float) -> None:
        """Raises WorkerStopped if whichever shipper has the folder has long not reached its log."""
        error = self._outbox.error
        if isinstance(error, BadInput):
            raise error
        if error and time.monotonic() - self._outbox.failing_since >= seconds:
            raise self._stopped(error)
        if not self._is_elected and time.monotonic() - self._other_shipper_worked_at > seconds:
            cause = outage_cause(self._folder)
            raise WorkerStopped(f"{describe_shipper(self._folder)} cannot reach its log: {cause}")

    def _stopped(self, cause: object) -> WorkerStopped:
        """Makes the error with which the shipper gives up, which says where the events are."""
        places = str(self._outbox.spool_folder)
        if self._outbox.is_full:
            places += f" and {self._folder}"
        return WorkerStopped(f"{cause}; events wait in {places} for the next shipper")
