"""Turns one ring's contents into a raw batch."""

import json
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from ticktrace._shared import layout, tick_source
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, Strings
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Array, Flag, Kind, State
from ticktrace_schemas.status import STACK_SAMPLE
from ticktrace_shipper.anchors import Anchors, Counter
from ticktrace_shipper.ring_file import EVENT, RingFile, Snapshot
from ticktrace_shipper.stacks import Watch

_SHIP_EARLY_AT = 0.25


@dataclass(frozen=True)
class Shipment:
    batch: Batch
    snapshot: Snapshot
    flush: int
    last: bool


class Stream:
    def __init__(self, ring: RingFile, counter: Counter) -> None:
        self.ring, self._counter = ring, counter
        self._anchors, self._watch = Anchors(ring.anchors, counter), Watch(ring)
        self._other_boot = ring.identity.get("boot") != tick_source.boot_id()
        self._alive_tick = np.frombuffer(ring.header, np.uint64)[layout.ALIVE_TICK :]
        self._flushes: deque[tuple[int, int]] = deque()  # (ticket, token) of those on their way

    @property
    def dropped(self) -> int:
        return self.ring.header[layout.DROPPED]

    def urgent(self) -> bool:
        """Whether the ring should not wait for the next heartbeat."""
        header = self.ring.header
        return (
            not self._check_alive()
            or header[layout.FLUSH_ASKED] > self._last_flush()
            or self.ring.waiting() >= _SHIP_EARLY_AT
        )

    def read(self) -> Shipment:
        """Changes nothing but anchors, so a shipment that is not acknowledged is read again."""
        ring = self.ring
        flush, alive = ring.header[layout.FLUSH_ASKED], self._check_alive()
        snapshot = self._with_stack_sample(ring.snapshot(alive), alive)
        self._anchors.extend(rebooted=self._other_boot and not alive)
        known = [int(self._alive_tick[0]), *snapshot.open_spans["start"].tolist()]
        known += [int(ring.anchors["tick"][0])] + ([] if alive else [ring.last_tick()])
        seen_tick, seen_ns = self._anchors.latest([tick for tick in known if tick])

        strings, finished = Strings(), len(snapshot.events)
        source = rows.join([snapshot.events, snapshot.open_spans])
        events = np.zeros(len(source), rows.RAW_EVENT)
        for column in ("start", "payload", "step", "kind", "flags"):
            events[column] = source[column]
        events["index"] = snapshot.first + np.arange(len(source))
        if alive:
            events["kind"][finished:], events["index"][finished:] = Kind.OPEN, 0
        else:  # The ring no longer changes, so every reading gives these the same indexes.
            events["payload"][finished:] = seen_tick
            events["flags"][finished:] |= Flag.UNFINISHED
        self._fill_text(events, source, snapshot, strings)
        threads = self._fill_threads(events, source, strings)
        lines = self._fill_anchors(events)
        count = snapshot.first + (finished if alive else len(source))
        report = self._report(strings, alive, count, seen_ns)
        batch = Batch(strings.table(), report, threads, Columns.of(events), lines)
        return Shipment(batch, snapshot, flush, last=not alive)

    def acknowledge(self, shipment: Shipment, ticket: int) -> None:
        """The shipment is safe, and is in the log once `confirm` has its ticket."""
        if shipment.last:
            self.ring.remove()
            return
        self.ring.free(shipment.snapshot)
        if shipment.flush > self._last_flush():
            self._flushes.append((ticket, shipment.flush))
        self._anchors.prune(shipment.snapshot.held_starts)

    def confirm(self, ticket: int) -> None:
        while self._flushes and self._flushes[0][0] <= ticket:
            self.ring.header[layout.FLUSH_DONE] = self._flushes.popleft()[1]

    def _with_stack_sample(self, snapshot: Snapshot, alive: bool) -> Snapshot:
        """As the last open span, so that the others' indexes are the same with or without it."""
        header = self.ring.header
        if alive:
            self._watch.turn(int(self._alive_tick[0]))
        sample = self._watch.sample
        if not sample or (not alive and header[layout.STATE] == layout.FINISHED):
            return snapshot
        fields = {
            "start": sample.tick,
            "step": header[layout.STEP],
            "tid": self.ring.identity["pid"],
        }
        fields |= {"kind": Kind.SPAN, "flags": Flag.RANGE}
        span = rows.one(EVENT, fields | dict.fromkeys(("name", "category"), layout.INLINE_NAME))
        text = layout.INLINE_END.join([STACK_SAMPLE.encode(), b"ticktrace", sample.args])
        return replace(
            snapshot,
            open_spans=rows.join([snapshot.open_spans, span]),
            open_texts=[*snapshot.open_texts, text],
            held_starts=np.r_[snapshot.held_starts, span["start"]],
        )

    def _last_flush(self) -> int:
        return self._flushes[-1][1] if self._flushes else self.ring.header[layout.FLUSH_DONE]

    def _check_alive(self) -> bool:
        tick = self._counter.read()[0]
        alive = self.ring.alive()
        if alive:
            self._alive_tick[0] = tick
        return alive

    def _fill_text(
        self, events: Array, source: Array, snapshot: Snapshot, strings: Strings
    ) -> None:
        for column in ("name", "category"):
            refs, places = np.unique(source[column], return_inverse=True)
            numbers = [strings(self.ring.names.get(ref, "")) for ref in refs.tolist()]
            events[column] = np.array(numbers, np.uint32)[places]
        finished = len(snapshot.events)
        texts = snapshot.texts | dict(enumerate(snapshot.open_texts, finished))
        inline = {column: source[column] == layout.INLINE_NAME for column in ("name", "category")}
        for column, is_inline in inline.items():
            for at in np.flatnonzero(is_inline).tolist():
                name, _, texts[at] = texts.get(at, b"").partition(layout.INLINE_END)
                events[column][at] = strings(name.decode(errors="ignore"))
        cut = np.flatnonzero(snapshot.open_spans["text_size"] > layout.SLOT_TEXT_SIZE) + finished
        texts.update((at, _leading_members(texts[at])) for at in cut.tolist())
        args = {text: strings(text.decode(errors="replace")) for text in set(texts.values())}
        events["args"][list(texts)] = [args[text] for text in texts.values()]
        is_half = (events["kind"] == Kind.FLOW_START) | (events["kind"] == Kind.FLOW_END)
        events["key"] = events["args"] * is_half  # A half's only argument is its key.

    def _fill_threads(self, events: Array, source: Array, strings: Strings) -> Array:
        tids, events["thread"] = np.unique(source["tid"], return_inverse=True)
        threads = np.zeros(len(tids), rows.THREAD)
        threads["pid"], threads["tid"] = self.ring.identity["pid"], tids
        threads["name"] = [strings(self.ring.thread_names.get(tid, "")) for tid in tids.tolist()]
        return threads

    def _fill_anchors(self, events: Array) -> Array:
        starts = events["start"].copy()
        ends = np.where(events["kind"] == Kind.SPAN, events["payload"], starts)
        end_lines = self._anchors.locate(ends)
        start_lines = self._anchors.locate(starts, (end_lines, ends))
        used, places = np.unique(np.r_[start_lines, end_lines], return_inverse=True)
        events["start_anchor"], events["end_anchor"] = np.split(places, 2)
        return self._anchors.lines(used)

    def _report(self, strings: Strings, alive: bool, events: int, seen_ns: int) -> Array:
        header = self.ring.header
        # A process can record more after its exit handler, so only the lock says that it has ended.
        ended = {layout.FINISHED: State.FINISHED, layout.FAILED: State.FAILED}
        values = {
            "id": self.ring.stream,
            "events": events,
            "dropped": header[layout.DROPPED],
            "hidden": header[layout.HIDDEN],
            "step": header[layout.STEP],
            "role": self.ring.is_trainer,
            "state": State.RUNNING if alive else ended.get(header[layout.STATE], State.DEAD),
            "started_ns": self._anchors.started_ns,
            "seen_ns": seen_ns,
            "origin_ns": self._anchors.origin_ns,
            **rows.identity_columns(self.ring.identity, strings),
        }
        return rows.one(rows.STREAM, values)


def _leading_members(text: bytes) -> bytes:
    """The whole members of a JSON object that is cut short."""
    while text := text.rpartition(b",")[0]:
        try:
            json.loads(text + b"}")
        except ValueError:
            continue
        return text + b"}"
    return b""
