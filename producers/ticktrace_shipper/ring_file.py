"""The reader's side of a ring file. `ticktrace/_native.c` describes the format."""

import errno
import json
import mmap
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ticktrace._shared import layout, tick_source
from ticktrace_schemas import rows
from ticktrace_schemas.rows import Array
from ticktrace_shipper import anchors

EVENT = np.dtype(
    [("start", "u8"), ("payload", "u8"), ("step", "i8")]
    + [(name, "u4") for name in ("name", "category", "tid", "text_at", "text_size")]
    + [("kind", "u1"), ("flags", "u1"), ("check", "u2")]
)
_SLOT = np.dtype(
    [("serial", "u8"), ("published", "u8"), ("event", EVENT), ("text", f"V{layout.SLOT_TEXT_SIZE}")]
)


@dataclass(frozen=True)
class Snapshot:
    first: int  # the index of events[0]
    events: Array
    texts: dict[int, bytes]  # by position in `events`, for those that have any
    open_spans: Array
    open_texts: list[bytes]
    held_starts: Array  # of every span that a later snapshot may have as finished


class RingFile:
    """Raises ValueError for a file that is not a ring of a known version."""

    def __init__(self, path: Path) -> None:
        self.path, self.stream = path, int(path.stem, 16)
        self._lock = str(path.with_suffix(".lock"))
        with open(path, "r+b") as file:
            self._file = mmap.mmap(file.fileno(), 0)
        if len(self._file) < layout.EVENTS_AT:
            raise ValueError("it is cut short")
        self.header = header = memoryview(self._file)[: layout.HEADER_SIZE].cast("q")
        if header[layout.MAGIC] != layout.MAGIC_VALUE:
            raise ValueError("it is not a ring")
        if header[layout.VERSION] != layout.VERSION_VALUE:
            raise ValueError(f"ring format {header[layout.VERSION]} needs a newer ticktrace")
        self.capacity, self.text_capacity = header[layout.CAPACITY], header[layout.TEXT_CAPACITY]
        size = layout.file_size(self.capacity, self.text_capacity)
        if min(self.capacity, self.text_capacity) <= 0 or len(self._file) != size:
            raise ValueError("its size is not the one in its header")
        self.anchors = np.frombuffer(self._file, anchors.ENTRY, layout.ANCHORS, layout.ANCHORS_AT)
        self._slots = np.frombuffer(self._file, _SLOT, layout.SLOTS, layout.SLOTS_AT)
        self._events = np.frombuffer(self._file, EVENT, self.capacity, layout.EVENTS_AT)
        self._text_at = layout.file_size(self.capacity, 0)
        self.names: dict[int, str] = {}
        self.thread_names: dict[int, str] = {}
        self._names_read = 0
        self._read_names()
        self.identity: dict[str, Any] = json.loads(self.names.get(0, ""))

    @property
    def is_trainer(self) -> bool:
        return self.header[layout.ROLE] == layout.TRAINER

    def alive(self) -> bool:
        return is_locked(self._lock)

    def waiting(self) -> float:
        """The share of the ring that is not shipped yet: of its events or its text, if more."""
        head, tail = self.header[layout.HEAD], self.header[layout.TAIL]
        if head <= tail:
            return 0.0
        text_head = int(self._events["text_at"][(head - 1) % self.capacity])
        text = (text_head - self.header[layout.TEXT_TAIL]) & 0xFFFFFFFF
        return max((head - tail) / self.capacity, text / self.text_capacity)

    def last_tick(self) -> int:
        """When the newest event was published, or 0."""
        head = self.header[layout.HEAD]
        event = self._events[(head - 1) % self.capacity]
        return int(event["payload" if event["kind"] == layout.SPAN else "start"]) if head else 0

    def last_step(self) -> int:
        """Of the newest event."""
        head = self.header[layout.HEAD]
        return int(self._events["step"][(head - 1) % self.capacity]) if head else layout.NO_STEP

    def snapshot(self, alive: bool) -> Snapshot:
        serials = self._slots["serial"].copy()
        used = np.flatnonzero(serials)
        _fence()
        slots = self._slots.take(used)
        head, tail = self.header[layout.HEAD], self.header[layout.TAIL]
        _fence()
        if not 0 <= tail <= head <= tail + self.capacity:
            raise ValueError(f"its head {head} and tail {tail} do not fit")
        published = self._slots["published"][used]
        _fence()
        is_open = (self._slots["serial"][used] == serials[used]) & (
            (published == 0) | (published > head)
        )
        at = tail % self.capacity
        wrapped = max(at + head - tail - self.capacity, 0)
        events = rows.join([self._events[at : at + head - tail], self._events[:wrapped]])
        texts = self._texts(events)
        if alive and self.header[layout.CHECKSUMMED]:
            events = events[: _whole(tail, events, texts)]
            texts = {at: text for at, text in texts.items() if at < len(events)}
        self._read_names()
        still_open = slots[is_open]
        open_texts = [bytes(slot["text"])[: slot["event"]["text_size"]] for slot in still_open]
        return Snapshot(
            tail, events, texts, still_open["event"].copy(), open_texts, slots["event"]["start"]
        )

    def free(self, snapshot: Snapshot) -> None:
        _fence()
        self.header[layout.TAIL] = tail = snapshot.first + len(snapshot.events)
        if len(snapshot.events):
            text_at, text_size = snapshot.events[["text_at", "text_size"]][-1].tolist()
        elif tail == self.header[layout.HEAD] > 0:  # mends a kill between these two stores
            last = self._events[["text_at", "text_size"]][(tail - 1) % self.capacity]
            text_at, text_size = last.tolist()
        else:
            return
        self.header[layout.TEXT_TAIL] = (text_at + text_size) & 0xFFFFFFFF

    def allocated(self) -> int:
        try:
            return self.path.stat().st_blocks * 512
        except FileNotFoundError:
            return 0

    def drop_events(self) -> None:
        """Once the writer is dead: counts what is not shipped as dropped, and frees its memory."""
        header = self.header
        waiting, header[layout.HEAD] = (
            header[layout.HEAD] - header[layout.TAIL],
            header[layout.TAIL],
        )
        header[layout.DROPPED] += waiting
        # The last event stays: to read a freed page of a full tmpfs would be a SIGBUS.
        last = layout.file_size((header[layout.HEAD] - 1) % self.capacity, 0)
        page = mmap.PAGESIZE
        for start, end in ((layout.EVENTS_AT, last), (last + layout.EVENT_SIZE, len(self._file))):
            start, end = start + -start % page, end - end % page
            with suppress(OSError, ValueError, AttributeError):  # Not every file system can.
                self._file.madvise(mmap.MADV_REMOVE, start, end - start)

    def remove(self) -> None:
        for suffix in (".requests", ".ring", ".lock"):
            self.path.with_suffix(suffix).unlink(missing_ok=True)

    def _texts(self, events: Array) -> dict[int, bytes]:
        positions = np.flatnonzero(events["text_size"])
        sizes = events["text_size"][positions].astype(np.int64)
        if sizes.sum() > self.text_capacity:
            raise ValueError("its events have more text than it holds")
        starts = self._text_at + events["text_at"][positions].astype(np.int64) % self.text_capacity
        ends, file = starts + sizes, self._file
        spans = zip(positions.tolist(), starts.tolist(), ends.tolist(), strict=True)
        texts = {at: file[start:end] for at, start, end in spans}
        for wraps in np.flatnonzero(ends > len(file)).tolist():
            rest = int(ends[wraps]) - len(file)
            texts[int(positions[wraps])] += file[self._text_at : self._text_at + rest]
        return texts

    def _read_names(self) -> None:
        size = min(self.header[layout.NAMES_SIZE], layout.NAMES_CAPACITY)
        _fence()
        while (at := self._names_read) + layout.NAME.size <= size:
            length, tid = layout.NAME.unpack_from(self._file, layout.NAMES_AT + at)
            self._names_read = min(at + layout.NAME.size + length, size)
            text = self._file[
                layout.NAMES_AT + at + layout.NAME.size : layout.NAMES_AT + self._names_read
            ]
            (self.thread_names if tid else self.names)[tid or at] = text.decode(errors="replace")


def is_locked(path: Path | str) -> bool:
    """Whether another process holds the file's lockf. A pid would mean nothing across pods."""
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


def _whole(first: int, events: Array, texts: dict[int, bytes]) -> int:
    """How many leading events pass their checksum. The rest have not reached this core yet."""
    packed, size = events.tobytes(), EVENT.itemsize
    for at, expected in enumerate(events["check"].tolist()):
        if (
            layout.event_checksum(
                first + at, packed[at * size : (at + 1) * size - 2], texts.get(at, b"")
            )
            != expected
        ):
            return at
    return len(events)


def _fence() -> None:
    """x86-64 keeps loads in order by itself; aarch64 does not."""
    tick_source.fence()
