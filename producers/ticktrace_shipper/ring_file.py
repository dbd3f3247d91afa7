"""The reader's side of a ring file. `ticktrace/_native.c` describes the format."""

import errno
import json
import mmap
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ticktrace._shared import layout, tick_source
from ticktrace_schemas import rows
from ticktrace_schemas.rows import Array
from ticktrace_shipper.anchors import RING_ANCHOR

RING_EVENT = np.dtype(
    [
        ("start", "u8"),
        ("payload", "u8"),
        ("step", "i8"),
        ("name", "u4"),
        ("category", "u4"),
        ("tid", "u4"),
        ("text_at", "u4"),
        ("text_size", "u4"),
        ("kind", "u1"),
        ("flags", "u1"),
        ("check", "u2"),
    ]
)
# Where the writer shows a span while it is open. A slot whose serial is 0 is free.
_SLOT = np.dtype(
    [
        ("serial", "u8"),
        ("published", "u8"),
        ("event", RING_EVENT),
        ("text", f"V{layout.SLOT_TEXT_SIZE}"),
    ]
)
_TEXT_POSITION_MASK = 0xFFFFFFFF  # Positions in the text have 32 bits, and wrap around.
_STAT_BLOCK_BYTES = 512


@dataclass(frozen=True)
class RingSnapshot:
    """A copy of a ring's unshipped events and open spans, all as of one moment."""

    first_index: int  # the index of events[0]
    events: Array
    texts: dict[int, bytes]  # by position in `events`, for those that have any
    open_spans: Array
    open_texts: list[bytes]
    held_starts: Array  # the start tick of every span that a later snapshot may have as finished


class RingFile:
    """One process's ring, mapped into memory while that process may still be writing to it.

    Raises ValueError for a file that is not a ring of a known version.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stream_id = int(path.stem, 16)  # the stream's id
        self._lock_path = str(path.with_suffix(".lock"))
        with open(path, "r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        if len(self._memory) < layout.EVENTS_AT:
            raise ValueError("it is cut short")
        self.header = memoryview(self._memory)[: layout.HEADER_SIZE].cast("q")
        self.capacity = self.header[layout.CAPACITY]
        self.text_capacity = self.header[layout.TEXT_CAPACITY]
        self._check_header()

        self.anchors = np.frombuffer(
            self._memory, RING_ANCHOR, layout.ANCHOR_COUNT, layout.ANCHORS_AT
        )
        self._slots = np.frombuffer(self._memory, _SLOT, layout.SLOT_COUNT, layout.SLOTS_AT)
        self._events = np.frombuffer(self._memory, RING_EVENT, self.capacity, layout.EVENTS_AT)
        self._text_offset = layout.file_size(self.capacity, 0)
        self._text_end = layout.file_size(self.capacity, self.text_capacity)
        self._groups: dict[int, str] = {}  # by their offsets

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

    def unshipped_share(self) -> float:
        """Returns the share of the ring that is not shipped yet: of events or of text, if more."""
        head = self.header[layout.HEAD]
        tail = self.header[layout.TAIL]
        if head <= tail:
            return 0.0
        text_head = int(self._event_before(head)["text_at"])
        text_bytes = (text_head - self.header[layout.TEXT_TAIL]) & _TEXT_POSITION_MASK
        return max((head - tail) / self.capacity, text_bytes / self.text_capacity)

    def last_tick(self) -> int:
        """Returns the tick at which the newest event was published, or 0 if there is none."""
        head = self.header[layout.HEAD]
        if not head:
            return 0
        event = self._event_before(head)
        return int(event["payload"] if event["kind"] == layout.SPAN else event["start"])

    def last_step(self) -> int:
        """Returns the training step of the newest event, or NO_STEP."""
        head = self.header[layout.HEAD]
        return int(self._event_before(head)["step"]) if head else layout.NO_STEP

    def snapshot(self, is_alive: bool) -> RingSnapshot:
        """Copies what is not shipped yet, without stopping the writer. A span is in it only once.

        The order of the reads matters. Raises ValueError for a ring that is inconsistent.
        """
        serials = self._slots["serial"].copy()
        used_slots = np.flatnonzero(serials)
        _fence()
        slots = self._slots.take(used_slots)
        head = self.header[layout.HEAD]
        tail = self.header[layout.TAIL]
        _fence()
        if not 0 <= tail <= head <= tail + self.capacity:
            raise ValueError(f"its head {head} and tail {tail} do not fit")
        published = self._slots["published"][used_slots]
        _fence()
        # A slot's copy is whole if its serial has not changed since. Its span is still open unless
        # it was published up to `head`, and so is among the events.
        is_unchanged = self._slots["serial"][used_slots] == serials[used_slots]
        is_unpublished = (published == 0) | (published > head)
        open_slots = slots[is_unchanged & is_unpublished]

        events = self._copy_events(tail, head)
        texts = self._copy_texts(events)
        if is_alive and self.header[layout.CHECKSUMMED]:
            count = _count_intact(tail, events, texts)
            events = events[:count]
            texts = {position: text for position, text in texts.items() if position < count}
        self._read_new_names()
        return RingSnapshot(
            first_index=tail,
            events=events,
            texts=texts,
            open_spans=open_slots["event"].copy(),
            open_texts=[bytes(slot["text"])[: slot["event"]["text_size"]] for slot in open_slots],
            held_starts=slots["event"]["start"],
        )

    def group(self, offset: int) -> str:
        """Returns the JSON of the group at this offset. Raises ValueError if there is none."""
        if offset not in self._groups:
            try:
                self._groups[offset] = self._read_group(offset)
            except FileNotFoundError:  # The folder was cleared, and only the mapping is left.
                return "{}"
        return self._groups[offset]

    def free(self, snapshot: RingSnapshot) -> None:
        """Gives the room of a snapshot's events, and of their text, back to the writer."""
        _fence()
        tail = snapshot.first_index + len(snapshot.events)
        self.header[layout.TAIL] = tail
        if len(snapshot.events):
            last = snapshot.events[-1]
        elif tail > 0 and tail == self.header[layout.HEAD]:
            # An earlier shipper may have been killed between the stores of the two tails.
            last = self._event_before(tail)
        else:
            return
        text_end = int(last["text_at"]) + int(last["text_size"])
        self.header[layout.TEXT_TAIL] = text_end & _TEXT_POSITION_MASK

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
        # The last event stays: to read a freed page of a full tmpfs would be a SIGBUS.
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

    def _event_before(self, index: int) -> Any:
        return self._events[(index - 1) % self.capacity]

    def _copy_events(self, tail: int, head: int) -> Array:
        start = tail % self.capacity
        end = start + head - tail
        wrapped_count = max(end - self.capacity, 0)
        return rows.concat_rows([self._events[start:end], self._events[:wrapped_count]])

    def _copy_texts(self, events: Array) -> dict[int, bytes]:
        """Returns the text of each event that has any, by the event's position."""
        positions = np.flatnonzero(events["text_size"])
        sizes = events["text_size"][positions].astype(np.int64)
        if sizes.sum() > self.text_capacity:
            raise ValueError("its events have more text than it holds")
        text_positions = events["text_at"][positions].astype(np.int64)
        starts = self._text_offset + text_positions % self.text_capacity
        ends = starts + sizes
        memory = self._memory
        extents = zip(positions.tolist(), starts.tolist(), ends.tolist(), strict=True)
        texts = {position: memory[start:end] for position, start, end in extents}
        # A text that passes the end of the text area goes on at its beginning.
        for wrapping in np.flatnonzero(ends > self._text_end).tolist():
            rest_end = self._text_offset + int(ends[wrapping]) - self._text_end
            before_wrap = memory[int(starts[wrapping]) : self._text_end]
            texts[int(positions[wrapping])] = before_wrap + memory[self._text_offset : rest_end]
        return texts

    def _read_group(self, offset: int) -> str:
        """Reads from the file, which may have grown since it was mapped."""
        with open(self.path, "rb") as file:
            file.seek(self._text_end + offset)
            size = int.from_bytes(file.read(layout.GROUP.size), sys.byteorder)
            if not 0 < size <= layout.GROUPS_CAPACITY - offset:
                raise ValueError(f"it has no group at offset {offset}")
            return file.read(size).decode(errors="replace")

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
        os.lockf(fd, os.F_TEST, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return True
        raise
    finally:
        os.close(fd)
    return False


def _count_intact(first_index: int, events: Array, texts: dict[int, bytes]) -> int:
    """Counts the leading events that pass their checksum. The rest have not reached this core."""
    packed = events.tobytes()
    event_size = RING_EVENT.itemsize
    checked_size = event_size - RING_EVENT["check"].itemsize
    for position, expected in enumerate(events["check"].tolist()):
        start = position * event_size
        checked = packed[start : start + checked_size]
        actual = layout.event_checksum(first_index + position, checked, texts.get(position, b""))
        if actual != expected:
            return position
    return len(events)


def _fence() -> None:
    """Keeps the accesses before it ahead of those after it. x86-64 would by itself; aarch64 not."""
    tick_source.fence()
