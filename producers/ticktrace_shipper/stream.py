"""Turns one ring's contents into a raw batch."""

import json
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from ticktrace._shared import layout, tick_source
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, StringTable
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Array, EventFlag, EventKind, StreamRole, StreamState
from ticktrace_schemas.status import OBSERVATION
from ticktrace_shipper.anchors import Anchors, TickCounter
from ticktrace_shipper.observer import Observation, ProcessObserver
from ticktrace_shipper.oom_kills import OomKills
from ticktrace_shipper.ring_file import RING_EVENT, RingFile, RingSnapshot

_URGENT_SHARE = 0.25  # A ring that is this full does not wait for the next heartbeat.
_PROVISIONAL_NS = 5 * 10**9  # For so long, a process that is starting may still rename itself.


@dataclass(frozen=True)
class Shipment:
    """One reading of a ring: its batch, and what is needed to acknowledge it."""

    batch: Batch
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
        self._anchors = Anchors(ring.anchors, counter)
        self._is_from_other_boot = ring.identity.get("boot") != tick_source.boot_id()
        self._unsigned_header = np.frombuffer(ring.header, np.uint64)  # A tick needs all 64 bits.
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
        """Returns whether the ring should not wait for the next heartbeat."""
        return (
            not self._check_alive()
            or self.ring.header[layout.FLUSH_REQUESTED] > self._last_flush_token()
            or self.ring.unshipped_share() >= _URGENT_SHARE
        )

    def read(self) -> Shipment:
        """Returns the unshipped events, the open spans and the stream's report.

        It changes nothing but anchors, so a shipment that is not acknowledged is read again.
        """
        flush_token = self.ring.header[layout.FLUSH_REQUESTED]
        is_alive = self._check_alive()
        snapshot = self.ring.snapshot(is_alive)
        own_count = len(snapshot.events) + len(snapshot.open_spans)
        alive_tick = self._alive_tick() or int(self.ring.anchors["tick"][0])
        observations = self.observer.observe(snapshot, is_alive, alive_tick)
        snapshot = self._with_observations(snapshot, observations)
        self._anchors.extend(rebooted=self._is_from_other_boot and not is_alive)
        seen_tick, seen_ns = self._last_sign_of_life(snapshot, is_alive)

        ring_events = rows.concat_rows([snapshot.events, snapshot.open_spans])
        events = np.zeros(len(ring_events), rows.RAW_EVENT)
        for column in ("start", "payload", "step", "kind", "flags"):
            events[column] = ring_events[column]
        events["index"] = snapshot.first_index + np.arange(len(events))
        # An ended process's open spans become events. Every reading of its ring numbers them alike.
        new_count = len(snapshot.events) if is_alive else own_count
        unfinished = events[len(snapshot.events) : new_count]
        unfinished["payload"] = seen_tick
        unfinished["flags"] |= EventFlag.UNFINISHED
        events["kind"][new_count:] = EventKind.OPEN
        events["index"][new_count:] = 0
        event_count = snapshot.first_index + new_count

        strings = StringTable()
        self._fill_text(events, ring_events, snapshot, strings)
        threads = self._fill_threads(events, ring_events, strings)
        anchors = self._fill_anchors(events)
        report = self._report(strings, is_alive, event_count, seen_ns)
        batch = Batch(strings.table(), report, threads, Columns.of(events), anchors)
        return Shipment(batch, snapshot, flush_token, is_last=not is_alive)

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

    def confirm_flushes(self, delivered_sequence: int) -> None:
        """Tells the process of the flushes whose shipments are in the log, and not just spooled."""
        while self._pending_flushes and self._pending_flushes[0].sequence <= delivered_sequence:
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
            self._unsigned_header[layout.ALIVE_TICK] = tick
        return is_alive

    def _alive_tick(self) -> int:
        """Returns the last tick at which any shipper found the process alive, or 0."""
        return int(self._unsigned_header[layout.ALIVE_TICK])

    def _last_sign_of_life(self, snapshot: RingSnapshot, is_alive: bool) -> tuple[int, int]:
        """Returns the last moment at which the process was alive, as a tick and in Unix ns."""
        first_tick = int(self.ring.anchors["tick"][0])
        ticks = [self._alive_tick(), first_tick, *snapshot.open_spans["start"].tolist()]
        if not is_alive:
            ticks.append(self.ring.last_tick())
        return self._anchors.latest([tick for tick in ticks if tick])

    def _with_observations(
        self, snapshot: RingSnapshot, observations: list[Observation]
    ) -> RingSnapshot:
        """Adds these to the snapshot's open spans.

        They go last, so that the others' indexes are the same with or without them.
        """
        if not observations:
            return snapshot
        spans = np.zeros(len(observations), RING_EVENT)
        spans["start"] = np.array([each.tick for each in observations], np.uint64)
        spans["step"] = self.ring.header[layout.STEP]
        spans["tid"] = self.ring.identity["pid"]
        spans["flags"] = EventFlag.RANGE
        spans["name"] = layout.INLINE_NAME
        spans["category"] = layout.INLINE_NAME
        texts = [
            layout.INLINE_END.join([name.encode(), OBSERVATION.encode(), msgspec.json.encode(args)])
            for name, _, args in observations
        ]
        return replace(
            snapshot,
            open_spans=rows.concat_rows([snapshot.open_spans, spans]),
            open_texts=[*snapshot.open_texts, *texts],
            held_starts=np.r_[snapshot.held_starts, spans["start"]],
        )

    def _fill_text(
        self, events: Array, ring_events: Array, snapshot: RingSnapshot, strings: StringTable
    ) -> None:
        """Sets the events' names, categories, arguments and keys."""
        for column in ("name", "category"):
            offsets, inverse = np.unique(ring_events[column], return_inverse=True)
            numbers = [strings(self.ring.names.get(offset, "")) for offset in offsets.tolist()]
            events[column] = np.array(numbers, np.uint32)[inverse]

        # A name that is not in the ring's table of names leads its event's text.
        first_open = len(snapshot.events)
        texts = snapshot.texts | dict(enumerate(snapshot.open_texts, first_open))
        for column in ("name", "category"):
            for position in np.flatnonzero(ring_events[column] == layout.INLINE_NAME).tolist():
                name, _, rest = texts.get(position, b"").partition(layout.INLINE_END)
                events[column][position] = strings(name.decode(errors="ignore"))
                texts[position] = rest

        for position, text in texts.items():
            if len(text) >= layout.COLLECTIVE.size and text[0] == layout.COLLECTIVE_MARK:
                _, offset, seq, size = layout.COLLECTIVE.unpack_from(text)
                events["group"][position] = strings(self.ring.group(offset))
                events["seq"][position] = seq
                events["bytes"][position] = size
                events["flags"][position] |= EventFlag.SHORT_ARGS
                members = text[layout.COLLECTIVE.size + 1 :]
                texts[position] = b"{%s}" % members if members else b""

        # What is left is the arguments, of which an open span's slot may hold only the beginning.
        is_cut = snapshot.open_spans["text_size"] > layout.SLOT_TEXT_SIZE
        for position in (first_open + np.flatnonzero(is_cut)).tolist():
            texts[position] = _leading_members(texts[position])
        number_of = {text: strings(text.decode(errors="replace")) for text in set(texts.values())}
        events["args"][list(texts)] = [number_of[text] for text in texts.values()]
        is_half = (events["kind"] == EventKind.FLOW_START) | (events["kind"] == EventKind.FLOW_END)
        events["key"] = np.where(is_half, events["args"], 0)  # A half's only argument is its key.

    def _fill_threads(self, events: Array, ring_events: Array, strings: StringTable) -> Array:
        """Returns the table of the events' threads, and points the events into it."""
        tids, thread_rows = np.unique(ring_events["tid"], return_inverse=True)
        events["thread"] = thread_rows
        threads = np.zeros(len(tids), rows.THREAD)
        threads["pid"] = self.ring.identity["pid"]
        threads["tid"] = tids
        threads["name"] = [strings(self.ring.thread_names.get(tid, "")) for tid in tids.tolist()]
        return threads

    def _fill_anchors(self, events: Array) -> Array:
        """Returns the table of the lines that the events need, and points the events into it."""
        start_ticks = events["start"].copy()
        end_ticks = np.where(events["kind"] == EventKind.SPAN, events["payload"], start_ticks)
        end_lines = self._anchors.locate(end_ticks)
        start_lines = self._anchors.locate(start_ticks, ends=(end_lines, end_ticks))
        used_lines, anchor_rows = np.unique(np.r_[start_lines, end_lines], return_inverse=True)
        events["start_anchor"] = anchor_rows[: len(events)]
        events["end_anchor"] = anchor_rows[len(events) :]
        return self._anchors.lines(used_lines)

    def _report(
        self, strings: StringTable, is_alive: bool, event_count: int, seen_ns: int
    ) -> Array:
        """Returns the stream's row for the batch, which is its heartbeat."""
        header = self.ring.header
        # A process can record more after its exit handler, so only the lock says that it has ended.
        state = StreamState.RUNNING if is_alive else self.observer.final_state
        values = {
            "id": self.ring.stream_id,
            "events": event_count,
            "dropped": header[layout.DROPPED],
            "hidden": header[layout.HIDDEN],
            "step": header[layout.STEP],
            "role": StreamRole.TRAINER if self.ring.is_trainer else StreamRole.WORKER,
            "state": state,
            "started_ns": self._anchors.started_ns,
            "seen_ns": seen_ns,
            "origin_ns": self._anchors.origin_ns,
            **rows.identity_columns(self.ring.identity, strings),
        }
        return rows.single_row(rows.STREAM, values)


def _leading_members(text: bytes) -> bytes:
    """Returns a JSON object with the whole members of one that is cut short, or b"" for none."""
    while text := text.rpartition(b",")[0]:
        try:
            json.loads(text + b"}")
        except ValueError:
            continue
        return text + b"}"
    return b""
