"""Reads one ring again and again, and frees its space as that is shipped."""

import json
import time
from collections import deque
from typing import NamedTuple

import msgspec

from ticktrace._shared import layout, tick_source
from ticktrace_schemas.rows import EventFlag, EventKind, StreamRole, StreamState
from ticktrace_schemas.status import OBSERVATION
from ticktrace_shipper.anchors import Anchors, TickCounter
from ticktrace_shipper.observer import Observation, ProcessObserver
from ticktrace_shipper.oom_kills import OomKills
from ticktrace_shipper.ring_file import RingEvent, RingFile, RingSnapshot

_URGENT_SHARE = 0.25  # A ring that is this full does not wait for the next heartbeat.
_PROVISIONAL_NS = 5 * 10**9  # For so long, a process that is starting may still rename itself.
_NO_CHECKSUM = bytes(layout.EVENT_SIZE - layout.EVENT.size)


class Shipment(NamedTuple):
    """One reading of a ring: what `batching` makes a batch of, and what acknowledges it."""

    ring: RingFile
    anchors: Anchors
    report: dict[str, int]  # the stream's heartbeat: its row of STREAM, without its identity
    first_index: int
    events: bytes  # in the ring's layout, with the open spans last
    text: bytes
    text_at: int  # where `text` begins, counted as in an event

    snapshot: RingSnapshot
    flush_token: int  # of the last flush that had been asked for before the reading
    is_last: bool  # The process has ended, so nothing follows.


class _PendingFlush(NamedTuple):
    """A flush that is done once the log has the outbox's records up to `sequence`."""

    sequence: int
    token: int


class RingStream:
    """Reads one ring into shipments, and frees the ring's space as they are acknowledged."""

    def __init__(self, ring: RingFile, counter: TickCounter, kills: OomKills | None = None) -> None:
        self.ring = ring
        self.observer = ProcessObserver(ring, kills or OomKills())
        self._counter = counter
        self._anchors = Anchors(ring.anchors, ring.copy_anchors(), counter)
        self._first_tick = int(ring.anchors["tick"][0])
        self._is_from_other_boot = ring.identity.get("boot") != tick_source.boot_id()
        self._pending_flushes: deque[_PendingFlush] = deque()
        self._has_shipped = False

    @property
    def dropped(self) -> int:
        """How many events have found no room in the ring."""
        return self.ring.header[layout.DROPPED]

    @property
    def is_provisional(self) -> bool:
        """Whether it is too early to ship a ring that has only start-up: it may be retracted."""
        header = self.ring.header
        if header[layout.PROVISIONAL] <= header[layout.HEAD]:
            return False
        is_young = 0 <= time.time_ns() - self._anchors.started_ns < _PROVISIONAL_NS
        return is_young and not header[layout.FLUSH_REQUESTED] and self._check_alive()

    @property
    def is_retracted(self) -> bool:
        """Whether its process has given it up for another name, before any of it was shipped."""
        header = self.ring.header
        is_unshipped = not (self._has_shipped or header[layout.TAIL])
        return header[layout.PROVISIONAL] == layout.RETRACTED and is_unshipped

    def is_urgent(self) -> bool:
        """Returns whether the ring should not wait for the next heartbeat.

        It notes that the process is alive, as of the counter's last `update`.
        """
        ring = self.ring
        if not ring.has_lock_holder():
            return True
        ring.unsigned_header[layout.ALIVE_TICK] = self._counter.recent_tick
        flush_token = ring.header[layout.FLUSH_REQUESTED]
        if flush_token and flush_token > self._last_flush_token():
            return True
        return ring.unshipped_share() >= _URGENT_SHARE

    def read(self) -> Shipment:
        """Returns the unshipped events, the open spans and the stream's report.

        It changes nothing but anchors, so a shipment that is not acknowledged is read again.
        """
        flush_token = self.ring.header[layout.FLUSH_REQUESTED]
        is_alive = self._check_alive()
        snapshot = self.ring.snapshot(is_alive)
        alive_tick = self.ring.unsigned_header[layout.ALIVE_TICK] or self._first_tick
        observations = self.observer.observe(snapshot, is_alive, alive_tick)
        self._anchors.extend(rebooted=self._is_from_other_boot and not is_alive)

        # The last moment at which the process is known to have been alive.
        ticks = [alive_tick, self._first_tick]
        ticks += [span.start for span, _ in snapshot.open_spans]
        ticks += [observation.tick for observation in observations]
        if not is_alive:
            ticks.append(self.ring.last_tick())
        seen_tick, seen_ns = self._anchors.latest([tick for tick in ticks if tick])

        events = [snapshot.events]
        texts = [snapshot.text]
        text_at = snapshot.text_at + len(snapshot.text)
        # Observations go last, so that the others' indexes are the same with or without them.
        spans = [_own_span(*span, is_alive, seen_tick) for span in snapshot.open_spans]
        for span, text in (*spans, *map(self._observed_span, observations)):
            *leading, _, _, kind, flags = span
            text_at &= layout.UINT32_MASK
            events.append(layout.EVENT.pack(*leading, text_at, len(text), kind, flags))
            events.append(_NO_CHECKSUM)
            texts.append(text)
            text_at += len(text)
        snapshot.held_starts.extend([observation.tick for observation in observations])

        event_count = snapshot.first_index + snapshot.event_count
        if not is_alive:
            event_count += len(snapshot.open_spans)
        return Shipment(
            self.ring,
            self._anchors,
            self._report(is_alive, event_count, seen_ns),
            snapshot.first_index,
            b"".join(events),
            b"".join(texts),
            snapshot.text_at,
            snapshot,
            flush_token,
            is_last=not is_alive,
        )

    def acknowledge(self, shipment: Shipment, sequence: int) -> None:
        """Frees a shipment's ring space, now that the outbox has it under this sequence number.

        After the last shipment, it removes the ring.
        """
        if shipment.is_last:
            self.ring.remove()
            return
        self._has_shipped = True
        self.ring.free(shipment.snapshot)
        if shipment.flush_token > self._last_flush_token():
            self._pending_flushes.append(_PendingFlush(sequence, shipment.flush_token))
        self._anchors.prune(shipment.snapshot.held_starts)

    def has_flush_to_confirm(self, delivered_sequence: int) -> bool:
        """Returns whether a flush's shipment is in the log, and the process has not been told."""
        pending = self._pending_flushes
        return bool(pending) and pending[0].sequence <= delivered_sequence

    def confirm_flushes(self, delivered_sequence: int) -> None:
        """Tells the process of the flushes whose shipments are in the log, and not just spooled."""
        while self.has_flush_to_confirm(delivered_sequence):
            self.ring.header[layout.FLUSH_DONE] = self._pending_flushes.popleft().token

    def _last_flush_token(self) -> int:
        """Returns the token of the last flush that is done, or on its way."""
        if self._pending_flushes:
            return self._pending_flushes[-1].token
        return self.ring.header[layout.FLUSH_DONE]

    def _check_alive(self) -> bool:
        """Returns whether the process is alive, and if so notes the present tick in the ring."""
        tick, _, _ = self._counter.read()
        is_alive = self.ring.is_writer_alive()
        if is_alive:
            self.ring.unsigned_header[layout.ALIVE_TICK] = tick
        return is_alive

    def _observed_span(self, observation: Observation) -> tuple[RingEvent, bytes]:
        """Returns an observation as an open span, and its text."""
        name, tick, args = observation
        text = [name.encode(), OBSERVATION.encode(), msgspec.json.encode(args)]
        span = RingEvent(
            start=tick,
            payload=0,
            step=self.ring.header[layout.STEP],
            name=layout.INLINE_NAME,
            category=layout.INLINE_NAME,
            tid=self.ring.identity["pid"] & layout.UINT32_MASK,
            text_at=0,
            text_size=0,
            kind=EventKind.OPEN,
            flags=EventFlag.RANGE,
        )
        return span, layout.INLINE_END.join(text)

    def _report(self, is_alive: bool, event_count: int, seen_ns: int) -> dict[str, int]:
        header = self.ring.header
        # A process can record more after its exit handler, so only the lock says that it has ended.
        state = StreamState.RUNNING if is_alive else self.observer.final_state
        return {
            "id": self.ring.stream_id,
            "events": event_count,
            "dropped": header[layout.DROPPED],
            "hidden": header[layout.HIDDEN],
            "step": header[layout.STEP],
            "role": StreamRole.TRAINER if self.ring.is_trainer else StreamRole.WORKER,
            "state": state,
            "imported": False,
            "started_ns": self._anchors.started_ns,
            "seen_ns": seen_ns,
            "origin_ns": self._anchors.origin_ns,
        }


def _own_span(
    span: RingEvent, text: bytes, is_alive: bool, seen_tick: int
) -> tuple[RingEvent, bytes]:
    """Returns a span of a slot, and its text, as they are shipped.

    An ended process's open spans become events. Every reading of its ring numbers them alike.
    """
    if span.text_size > len(text):
        text = _without_cut_argument(span, text)
    if is_alive:
        return span._replace(kind=EventKind.OPEN), text
    return span._replace(payload=seen_tick, flags=span.flags | EventFlag.UNFINISHED), text


def _without_cut_argument(span: RingEvent, text: bytes) -> bytes:
    """Takes the beginning of a span's text, and leaves out the argument in which that ends."""
    arguments = text
    for name in (span.name, span.category):
        if name == layout.INLINE_NAME:
            _, _, arguments = arguments.partition(layout.INLINE_END)
    names = text[: len(text) - len(arguments)]
    size = layout.COLLECTIVE.size
    if len(arguments) < size or arguments[0] != layout.COLLECTIVE_MARK:
        return names + _leading_members(arguments)
    return names + arguments[:size] + _leading_members(b"{" + arguments[size + 1 :])


def _leading_members(text: bytes) -> bytes:
    """Returns a JSON object with the whole members of one that is cut short, or b"" for none."""
    while text := text.rpartition(b",")[0]:
        try:
            json.loads(text + b"}")
        except ValueError:
            continue
        return text + b"}"
    return b""
