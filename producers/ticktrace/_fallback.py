"""The interface and the file layout of `_native`, in pure Python, on CLOCK_MONOTONIC.

Python has no release store, so each event carries a checksum that the shipper waits for.
"""

from __future__ import annotations

import mmap
import os
import struct
import sys
from _thread import RLock, _local
from time import monotonic_ns

from ticktrace._shared import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_hooks: Any = None
_ring: _Ring | None = None
_off = False
_collection_start, _SHORTEST_COLLECTION_NS = 0, 200_000
_inherited: list[object] = []


class _Event:
    __slots__ = ("fields", "flags", "frame", "is_published", "ring", "slot", "start", "text")

    def __init__(self, ring: _Ring, span: Span, flags: int) -> None:
        self.ring, self.flags, self.slot, self.text = ring, flags, -1, span._args
        refs = []
        for name in (span._category, span._name):
            ref = _hooks.intern(name)
            if isinstance(ref, bytes):
                self.text, ref = ref + self.text, layout.INLINE_NAME
            refs.append(ref)
        self.frame = 0
        self.is_published = False
        self.fields = (ring.header[layout.STEP], refs[1], refs[0], ring.tid())
        self.start = monotonic_ns()

    def pack(self, kind: int, payload: int, text_at: int) -> bytes:
        return layout.EVENT.pack(
            self.start, payload, *self.fields, text_at, len(self.text), kind, self.flags
        )


class _Ring:
    def __init__(self, fd: int, size: int) -> None:
        self.file = mmap.mmap(fd, size)
        # A word of this view is stored whole; `struct.pack_into` would zero it first.
        self.words = self.header = memoryview(self.file).cast("q")
        self.capacity = self.header[layout.CAPACITY]
        self.text_capacity = self.header[layout.TEXT_CAPACITY]
        self.text_head = self.flow_ends = self.serial = self.tend_at = 0
        self.free_slots = list(reversed(range(layout.SLOTS)))
        self.lock, self.busy, self.thread = RLock(), False, _local()

    def tid(self) -> int:
        if not hasattr(self.thread, "tid"):
            self.thread.tid = _hooks.register_thread()
        tid: int = self.thread.tid
        return tid

    def open(self, event: _Event) -> None:
        with self.lock:
            kept = layout.SLOTS_KEPT_FROM_RANGES if event.flags & layout.RANGE else 0
            # One spare, for a signal handler that takes a slot between this check and the pop.
            if len(self.free_slots) <= kept + 1:
                self.header[layout.HIDDEN] += 1
                return
            event.slot = self.free_slots.pop()
            at = layout.SLOTS_AT + event.slot * layout.SLOT_SIZE
            body = bytes(8) + event.pack(layout.SPAN, 0, 0) + bytes(2)
            body += event.text[: layout.SLOT_TEXT_SIZE]
            self.file[at + 8 : at + 8 + len(body)] = body
            self.serial += 1
            self.words[at // 8] = self.serial

    def close(self, event: _Event, keep: bool) -> None:
        """It may be called again, if a signal handler's exception has cut it short."""
        if keep and not event.is_published:
            self.publish(event, layout.SPAN, monotonic_ns())
        slot = event.slot
        if slot >= 0:
            self.words[(layout.SLOTS_AT + slot * layout.SLOT_SIZE) // 8] = 0
            event.slot = -1
            self.free_slots.append(slot)

    def publish(self, event: _Event, kind: int, payload: int) -> None:
        with self.lock:
            if self.busy:  # A signal handler or a finalizer interrupted this thread's write.
                self.header[layout.DROPPED] += 1
                return
            try:
                self.busy = True
                self._write(event, kind, self.flow_ends if kind == layout.FLOW_END else payload)
            finally:
                self.busy = False

    def _write(self, event: _Event, kind: int, payload: int) -> None:
        header, text, head = self.header, event.text, self.header[layout.HEAD]
        text_used = (self.text_head - header[layout.TEXT_TAIL]) & 0xFFFFFFFF
        if (
            head - header[layout.TAIL] >= self.capacity
            or text_used + len(text) > self.text_capacity
        ):
            header[layout.DROPPED] += 1
            return
        if text:
            base = layout.file_size(self.capacity, 0)
            at = self.text_head % self.text_capacity
            first, rest = text[: self.text_capacity - at], text[self.text_capacity - at :]
            self.file[base + at : base + at + len(first)] = first
            self.file[base : base + len(rest)] = rest
        body = event.pack(kind, payload, self.text_head)
        at = layout.EVENTS_AT + head % self.capacity * layout.EVENT_SIZE
        self.file[at : at + layout.EVENT_SIZE] = body + struct.pack(
            "=H", layout.event_checksum(head, body, text)
        )
        if event.slot >= 0:
            self.words[(layout.SLOTS_AT + event.slot * layout.SLOT_SIZE) // 8 + 1] = head + 1
        self.text_head = (self.text_head + len(text)) & 0xFFFFFFFF
        self.flow_ends += kind == layout.FLOW_END
        event.is_published = True
        header[layout.HEAD] = head + 1


class Span:
    __slots__ = ("_args", "_category", "_entries", "_name")

    def __init__(self, name: str, category: str, args: bytes) -> None:
        self._name, self._category, self._args = name, category, args
        self._entries: list[_Event] = []

    def __enter__(self) -> Span:
        return self._begin(0)

    def __exit__(self, *exception: object) -> None:
        self._end(keep=True)

    def __call__(self, function: Callable[..., object]) -> object:
        return _hooks.decorate(self, function)

    def _range(self) -> Span:
        return self._begin(layout.RANGE)

    def _cancel(self) -> None:
        self._end(keep=False)

    def _copy(self) -> Span:
        return Span(self._name, self._category, self._args)

    def _parts(self) -> tuple[str, str, bytes]:
        return self._name, self._category, self._args

    def _instant(self, kind: int, flags: int, value: float) -> None:
        if event := _new_event(self, flags):
            (bits,) = struct.unpack("=Q", struct.pack("=d", value))
            event.ring.publish(event, kind, bits)

    def _record(
        self, start: int, end: int, step: int, tid: int = 0, kind: int = layout.SPAN, flags: int = 0
    ) -> None:
        if event := _new_event(self, flags):
            _, name, category, own_tid = event.fields
            event.start, event.fields = start, (step, name, category, tid or own_tid)
            event.ring.publish(event, kind, end)

    def _begin(self, flags: int) -> Span:
        if event := _new_event(self, flags):
            event.frame = id(sys._getframe(1).f_back)
            self._entries.append(event)
            event.ring.open(event)
        return self

    def _end(self, keep: bool) -> None:
        ring = _ring
        if ring is None:
            return
        with ring.lock:
            if not self._entries:
                return
            event = self._entries[0]
            if len(self._entries) > 1:  # Threads or tasks share it; each leaves from its own frame.
                frame = id(sys._getframe(1).f_back)
                event = next((e for e in reversed(self._entries) if e.frame == frame), event)
            if event.ring is ring:
                ring.close(event, keep)
            if event in self._entries:  # A signal handler may have ended it meanwhile.
                self._entries.remove(event)


def _new_event(span: Span, flags: int) -> _Event | None:
    if _ring is None and not _off:
        _hooks.start()
    while ring := _ring:
        if monotonic_ns() >= ring.tend_at:
            ring.tend_at = monotonic_ns() + 10**9
            _hooks.tend()
        event = _Event(ring, span, flags)
        if ring is _ring:  # If init() has replaced it meanwhile, the names are another ring's.
            return event
    return None


def span(*given: object, **args: object) -> object:
    """Time a block (`with`) or every call of a function (as a decorator)."""
    return _hooks.span(*given, **args)


make_span, now = Span, monotonic_ns


def time_collection(keep: Callable[[object], object], phase: str, info: object) -> None:
    global _collection_start
    if phase == "start":
        _collection_start = now()
    elif _collection_start and now() - _collection_start >= _SHORTEST_COLLECTION_NS:
        keep((_collection_start, now(), info))


def set_hooks(hooks: object) -> None:
    global _hooks
    _hooks = hooks


def attach(fd: int, size: int) -> None:
    global _ring
    _ring = _Ring(fd, size)


def detach(for_good: bool) -> None:
    global _ring, _off
    _ring, _off = None, for_good


def _after_fork() -> None:
    _inherited.append(_ring)  # Releasing it would close a descriptor that may not be ours any more.
    detach(False)


os.register_at_fork(after_in_child=_after_fork)
