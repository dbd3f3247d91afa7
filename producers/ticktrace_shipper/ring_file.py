"""The reader's side of a ring file. `ticktrace/_native.c` describes the format."""

import errno
import json
import mmap
import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ticktrace._shared import layout, tick_source
from ticktrace_schemas.rows import Array
from ticktrace_shipper.anchors import RING_ANCHOR

_STAT_BLOCK_BYTES = 512
_TEXT_POSITION_SIZE = 4
_SLOT_WORDS = layout.SLOT_SIZE // layout.WORD_SIZE
_SLOT_TEXT_AT = layout.SLOT_EVENT_AT + layout.EVENT_SIZE


class RingEvent(NamedTuple):
    """The fields of `layout.EVENT`."""

    start: int
    payload: int
    step: int
    name: int
    category: int
    tid: int
    text_at: int
    text_size: int
    kind: int
    flags: int


class RingSnapshot(NamedTuple):
    """A copy of a ring's unshipped events and open spans, all as of one moment."""

    first_index: int  # the index of the first of `events`
    events: bytes
    text: bytes  # of the events
    text_at: int  # where that begins, counted as in an event
    open_spans: list[tuple[RingEvent, bytes]]  # each with as much of its text as its slot holds
    held_starts: list[int]  # the start tick of each span that a later snapshot may have as finished

    @property
    def event_count(self) -> int:
        """How many events it has."""
        return len(self.events) // layout.EVENT_SIZE

    def has_event_of(self, tid: int) -> bool:
        """Returns whether any of its events is this thread's."""
        words = memoryview(self.events).cast("I")
        step = layout.EVENT_SIZE // words.itemsize
        return tid in words[layout.EVENT_TID_AT // words.itemsize :: step]


class RingFile:
    """One process's ring, which that process may still be writing to.

    Only its beginning is read through the mapping. A page that is read so stays resident in this
    process, which with events and text would in time be all of every ring.
    Raises ValueError for a file that is not a ring of a known version.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stream_id = int(path.stem, 16)  # the stream's id
        self._lock_path = str(path.with_suffix(".lock"))
        self._lock_fd: int | None = None
        self._fd = self._open(path)
        self._memory = mmap.mmap(self._fd, 0)
        if len(self._memory) < layout.EVENTS_AT:
            raise ValueError("it is cut short")
        memory = memoryview(self._memory)
        self.header = memory[: layout.HEADER_SIZE].cast("q")
        self.unsigned_header = memory[: layout.HEADER_SIZE].cast("Q")  # A tick needs all 64 bits.
        self.capacity = self.header[layout.CAPACITY]
        self.text_capacity = self.header[layout.TEXT_CAPACITY]
        self._check_header()

        self.anchors = np.frombuffer(
            self._memory, RING_ANCHOR, layout.ANCHOR_COUNT, layout.ANCHORS_AT
        )
        slot_words = memory[layout.SLOTS_AT : layout.NAMES_AT].cast("Q")
        self._serials = slot_words[::_SLOT_WORDS]  # A slot whose serial is 0 is free.
        self._published = slot_words[1::_SLOT_WORDS]
        self._text_offset = layout.file_size(self.capacity, 0)
        self._text_end = layout.file_size(self.capacity, self.text_capacity)
        self._groups: dict[int, str] = {}  # by their offsets
        self._polled_head = 0
        self._text_head = 0  # where the text of the event before that head begins

        self.names: dict[int, str] = {}  # by their offsets, which is how events refer to them
        self.thread_names: dict[int, str] = {}  # by thread id
        self._name_bytes_read = 0
        self._read_new_names()
        self.identity: dict[str, Any] = json.loads(self.names.get(0, ""))

    @property
    def is_trainer(self) -> bool:
        """Whether the process trains, and is not a worker such as a data loader's."""
        return self.header[layout.ROLE] == layout.TRAINER

    def is_writer_alive(self) -> bool:
        """Returns whether the ring's process still holds its lock."""
        return is_locked(self._lock_path)

    def has_lock_holder(self) -> bool:
        """As `is_writer_alive`, but quicker. It may not notice that the lock's file is removed."""
        if self._lock_fd is None:
            try:
                self._lock_fd = self._open(self._lock_path)
            except FileNotFoundError:
                return False
        return _has_holder(self._lock_fd)

    def copy_anchors(self) -> Array:
        """Returns a copy of the table of anchors, most of which is never used."""
        return np.frombuffer(
            os.pread(self._fd, self.anchors.nbytes, layout.ANCHORS_AT), RING_ANCHOR
        )

    def unshipped_share(self) -> float:
        """Returns the share of the ring that is not shipped yet: of events or of text, if more."""
        head = self.header[layout.HEAD]
        tail = self.header[layout.TAIL]
        if head <= tail:
            return 0.0
        if head != self._polled_head:
            position = layout.EVENTS_AT + (head - 1) % self.capacity * layout.EVENT_SIZE
            text_at = os.pread(
                self._fd, _TEXT_POSITION_SIZE, position + layout.EVENT_TEXT_POSITION_AT
            )
            self._text_head = int.from_bytes(text_at, sys.byteorder)
            self._polled_head = head
        text_bytes = (self._text_head - self.header[layout.TEXT_TAIL]) & layout.UINT32_MASK
        return max((head - tail) / self.capacity, text_bytes / self.text_capacity)

    def last_tick(self) -> int:
        """Returns the tick at which the newest event was published, or 0 if there is none."""
        head = self.header[layout.HEAD]
        if not head:
            return 0
        event = self._event_before(head)
        return event.payload if event.kind == layout.SPAN else event.start

    def last_step(self) -> int:
        """Returns the training step of the newest event, or NO_STEP."""
        head = self.header[layout.HEAD]
        return self._event_before(head).step if head else layout.NO_STEP

    def snapshot(self, is_alive: bool) -> RingSnapshot:
        """Copies what is not shipped yet, without stopping the writer. A span is in it only once.

        The order of the reads matters. Raises ValueError for a ring that is inconsistent.
        """
        slot_count = self.unsigned_header[layout.SLOTS_REACHED] or layout.SLOT_COUNT
        serials = self._serials[:slot_count].tolist()
        _fence()
        slots = self._memory[layout.SLOTS_AT : layout.SLOTS_AT + len(serials) * layout.SLOT_SIZE]
        head = self.header[layout.HEAD]
        tail = self.header[layout.TAIL]
        _fence()
        if not 0 <= tail <= head <= tail + self.capacity:
            raise ValueError(f"its head {head} and tail {tail} do not fit")
        published = self._published[:slot_count].tolist()
        _fence()
        open_spans = []
        held_starts = []
        for index, serial in enumerate(serials):
            if not serial:
                continue
            slot = slots[index * layout.SLOT_SIZE : (index + 1) * layout.SLOT_SIZE]
            span = _unpack_event(slot, layout.SLOT_EVENT_AT)
            held_starts.append(span.start)
            # A slot's copy is whole if its serial has not changed since. Its span is still open
            # unless it was published up to `head`, and so is among the events.
            if self._serials[index] == serial and not 0 < published[index] <= head:
                open_spans.append((span, slot[_SLOT_TEXT_AT : _SLOT_TEXT_AT + span.text_size]))

        events = self._read_circular(
            layout.EVENTS_AT,
            self._text_offset,
            start=tail * layout.EVENT_SIZE,
            size=(head - tail) * layout.EVENT_SIZE,
        )
        text_at, text = self._read_text(events)
        if is_alive and self.header[layout.CHECKSUMMED]:
            events = events[: _count_intact(tail, events, text, text_at) * layout.EVENT_SIZE]
        self._read_new_names()
        return RingSnapshot(tail, events, text, text_at, open_spans, held_starts)

    def group(self, offset: int) -> str:
        """Returns the JSON of the group at this offset. Raises ValueError if there is none."""
        if offset not in self._groups:
            position = self._text_end + offset
            size = int.from_bytes(os.pread(self._fd, layout.GROUP.size, position), sys.byteorder)
            if not 0 < size <= layout.GROUPS_CAPACITY - offset:
                raise ValueError(f"it has no group at offset {offset}")
            text = os.pread(self._fd, size, position + layout.GROUP.size)
            self._groups[offset] = text.decode(errors="replace")
        return self._groups[offset]

    def free(self, snapshot: RingSnapshot) -> None:
        """Gives the room of a snapshot's events, and of their text, back to the writer."""
        _fence()
        tail = snapshot.first_index + snapshot.event_count
        self.header[layout.TAIL] = tail
        if snapshot.events:
            last = _unpack_event(snapshot.events, len(snapshot.events) - layout.EVENT_SIZE)
        elif tail > 0 and tail == self.header[layout.HEAD]:
            # An earlier shipper may have been killed between the stores of the two tails.
            last = self._event_before(tail)
        else:
            return
        self.header[layout.TEXT_TAIL] = (last.text_at + last.text_size) & layout.UINT32_MASK

    def allocated_bytes(self) -> int:
        """Returns how much of its file system the ring takes up."""
        try:
            return self.path.stat().st_blocks * _STAT_BLOCK_BYTES
        except FileNotFoundError:
            return 0

    def drop_events(self) -> None:
        """Counts the unshipped events as dropped, and frees their memory. Only for a dead ring."""
        tail = self.header[layout.TAIL]
        unshipped_count = self.header[layout.HEAD] - tail
        self.header[layout.HEAD] = tail
        self.header[layout.DROPPED] += unshipped_count
        # The last shipped event stays, for `last_tick`.
        last_event_offset = layout.EVENTS_AT + (tail - 1) % self.capacity * layout.EVENT_SIZE
        self._free_pages(layout.EVENTS_AT, last_event_offset)
        self._free_pages(last_event_offset + layout.EVENT_SIZE, self._text_end)

    def remove(self) -> None:
        """Deletes the ring, with its lock and its request file."""
        for suffix in (".requests", ".ring", ".lock"):
            self.path.with_suffix(suffix).unlink(missing_ok=True)

    def _check_header(self) -> None:
        if self.header[layout.MAGIC] != layout.MAGIC_VALUE:
            raise ValueError("it is not a ring")
        version = self.header[layout.VERSION]
        if version not in layout.READABLE_VERSIONS:
            raise ValueError(f"ring format {version} needs a newer ticktrace")
        size = layout.file_size(self.capacity, self.text_capacity)
        if min(self.capacity, self.text_capacity) <= 0 or len(self._memory) < size:
            raise ValueError("its size is not the one in its header")

    def _open(self, path: Path | str) -> int:
        """Opens a file for as long as this object lives."""
        fd = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, fd).atexit = False
        return fd

    def _event_before(self, head: int) -> RingEvent:
        position = layout.EVENTS_AT + (head - 1) % self.capacity * layout.EVENT_SIZE
        return _unpack_event(self._read(position, layout.EVENT_SIZE), 0)

    def _read_text(self, events: bytes) -> tuple[int, bytes]:
        """Returns where the text of these events begins, and all of it."""
        if not events:
            return 0, b""
        text_at = _unpack_event(events, 0).text_at
        last = _unpack_event(events, len(events) - layout.EVENT_SIZE)
        size = (last.text_at + last.text_size - text_at) & layout.UINT32_MASK
        size = min(size, self.text_capacity)
        return text_at, self._read_circular(self._text_offset, self._text_end, text_at, size)

    def _read_circular(self, area_at: int, area_end: int, start: int, size: int) -> bytes:
        """Reads from an area of the file in which the beginning follows the end."""
        if not size:
            return b""
        position = area_at + start % (area_end - area_at)
        room = area_end - position
        if size <= room:
            return self._read(position, size)
        return self._read(position, room) + self._read(area_at, size - room)

    def _read(self, position: int, size: int) -> bytes:
        data = os.pread(self._fd, size, position)
        if len(data) < size:
            raise ValueError("it is cut short")
        return data

    def _read_new_names(self) -> None:
        """Reads the names that the writer has added since the last call."""
        size = min(self.header[layout.NAMES_SIZE], layout.NAMES_CAPACITY)
        _fence()
        while self._name_bytes_read + layout.NAME.size <= size:
            offset = self._name_bytes_read
            length, tid = layout.NAME.unpack_from(self._memory, layout.NAMES_AT + offset)
            start = offset + layout.NAME.size
            end = min(start + length, size)
            encoded = self._memory[layout.NAMES_AT + start : layout.NAMES_AT + end]
            name = encoded.decode(errors="replace")
            if tid:
                self.thread_names[tid] = name
            else:
                self.names[offset] = name
            self._name_bytes_read = end

    def _free_pages(self, start: int, end: int) -> None:
        """Gives the whole pages between two offsets back to the file system."""
        start += -start % mmap.PAGESIZE
        end -= end % mmap.PAGESIZE
        with suppress(OSError, ValueError, AttributeError):  # Not every file system can.
            self._memory.madvise(mmap.MADV_REMOVE, start, end - start)


def is_locked(path: Path | str) -> bool:
    """Returns whether another process holds the file's lockf. A pid means nothing across pods."""
    try:
        fd = os.open(path, os.O_RDWR)
    except FileNotFoundError:
        return False
    try:
        return _has_holder(fd)
    finally:
        os.close(fd)


def _has_holder(fd: int) -> bool:
    try:
        os.lockf(fd, os.F_TEST, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return True
        raise
    return False


def _unpack_event(data: bytes, offset: int) -> RingEvent:
    return RingEvent._make(layout.EVENT.unpack_from(data, offset))


def _count_intact(first_index: int, events: bytes, text: bytes, text_at: int) -> int:
    """Counts the leading events that pass their checksum. The rest have not reached this core."""
    for count, offset in enumerate(range(0, len(events), layout.EVENT_SIZE)):
        event = _unpack_event(events, offset)
        text_start = (event.text_at - text_at) & layout.UINT32_MASK
        own_text = text[text_start : text_start + event.text_size]
        checksum_at = offset + layout.EVENT.size
        actual = layout.event_checksum(first_index + count, events[offset:checksum_at], own_text)
        expected = events[checksum_at : offset + layout.EVENT_SIZE]
        if actual != int.from_bytes(expected, sys.byteorder):
            return count
    return len(events) // layout.EVENT_SIZE


# It keeps the accesses before it ahead of those after it. x86-64 would by itself; aarch64 not.
_fence = tick_source.fence
