"""Creates a ring file, and writes its slow parts: the header and the names table."""

from __future__ import annotations

import fcntl
import mmap
import os
from itertools import compress

from ticktrace import _writer
from ticktrace._shared import layout, ring_folder, tick_source
from ticktrace._shared.text import encode
from ticktrace._shared.warn import warn_once

_DEFAULT_EVENTS, _SMALL_EVENTS, _FEWEST_EVENTS, _MOST_EVENTS = 102_400, 8192, 16, 1 << 24
_TEXT_PER_EVENT, _LEAST_TEXT = 32, 1 << 18
_FIRST_SLOTS, _NAME_IN_SLOT = 24, layout.SLOT_EVENT_AT + 24


class Ring:
    """Appears under its final name only when it is whole and its lock is held."""

    def __init__(self, folder: str, identity: dict[str, object], small: bool) -> None:
        ring_folder.prepare(folder)
        self.folder = folder
        stream = os.urandom(8).hex()
        path = os.path.join(folder, stream)
        self.path = f"{path}.ring"
        # The kernel drops a lockf when its process dies, and children do not inherit it.
        self._lock = ring_folder.create(folder, f"{stream}.lock", os.O_EXCL)
        try:
            self._lock_file = os.fstat(self._lock)
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fd = ring_folder.create(folder, f"{stream}.new", os.O_EXCL)
            try:
                size = self._format(fd, identity, _SMALL_EVENTS if small else _DEFAULT_EVENTS)
                os.rename(f"{path}.new", self.path)
                _writer.backend.attach(fd, size)
            finally:
                os.close(fd)
        except BaseException:
            os.close(self._lock)
            for leftover in (f"{path}.new", f"{path}.lock"):
                if os.path.exists(leftover):
                    os.unlink(leftover)
            raise

    def _format(self, fd: int, identity: dict[str, object], events: int) -> int:
        capacity, text_capacity = _capacities(self.folder, events)
        size = layout.file_size(capacity, text_capacity)
        # A store into a page that a full tmpfs cannot supply would be a SIGBUS.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(fd, 0, size)
        elif os.write(fd, bytes(size)) < size:
            raise OSError("no space left for a ring")
        self._file = mmap.mmap(fd, layout.EVENTS_AT)
        self.header = header = memoryview(self._file).cast("q")
        header[layout.MAGIC], header[layout.VERSION] = layout.MAGIC_VALUE, layout.VERSION_VALUE
        header[layout.CAPACITY], header[layout.TEXT_CAPACITY] = capacity, text_capacity
        header[layout.CLOCK] = clock = tick_source.best_clock()
        header[layout.CHECKSUMMED] = not _writer.native
        header[layout.STEP], header[layout.STATE] = layout.NO_STEP, layout.RUNNING
        self.first_anchor = tick_source.read_anchor(clock)
        layout.ANCHOR.pack_into(self._file, layout.ANCHORS_AT, 0, *self.first_anchor)
        slots = memoryview(self._file)[layout.SLOTS_AT :][: _FIRST_SLOTS * layout.SLOT_SIZE]
        self._serials = slots.cast("Q")[:: layout.SLOT_SIZE // 8]
        self._open_names = slots.cast("I")[_NAME_IN_SLOT // 4 :: layout.SLOT_SIZE // 4]
        self.add_name(encode({**identity, "boot": tick_source.boot_id()}))
        return size

    def add_name(self, name: str, tid: int = 0) -> int | None:
        """The entry's offset, or None if the table is full. One caller at a time."""
        text = name.encode()
        entry, at = layout.NAME.pack(len(text), tid) + text, self.header[layout.NAMES_SIZE]
        # The last quarter is kept for threads, whose names cannot travel with the event.
        if at + len(entry) > layout.NAMES_CAPACITY * (4 if tid else 3) // 4:
            return None
        self._file[layout.NAMES_AT + at : layout.NAMES_AT + at + len(entry)] = entry
        self.header[layout.NAMES_SIZE] = at + len(entry)
        return at

    def is_open(self, name: int) -> bool:
        """Whether a span of this name is open in the first slots, which are used first."""
        return name in compress(self._open_names, self._serials)

    def abandon(self) -> None:
        """Tells the shipper that nothing more will be written."""
        try:
            # The program may have closed the descriptor, and opened a file of its own there.
            if os.path.samestat(os.fstat(self._lock), self._lock_file):
                os.close(self._lock)
        except OSError:
            pass


def _capacities(folder: str, events: int) -> tuple[int, int]:
    wanted = os.environ.get("TICKTRACE_RING_EVENTS", "")
    if wanted.isdecimal() and len(wanted) < 10 and _FEWEST_EVENTS <= int(wanted) <= _MOST_EVENTS:
        events = int(wanted)
    elif wanted:
        warn_once(
            "ring events",
            f"TICKTRACE_RING_EVENTS is {wanted!r}, expected {_FEWEST_EVENTS} to {_MOST_EVENTS};"
            f" using {events}",
        )
    # The job's data loaders need the same shared memory. So a ring takes a quarter at most, rings
    # get smaller as they near half of it together, and none is made beyond two thirds.
    disk, taken, asked = os.statvfs(folder), _taken(folder), events
    free = disk.f_bavail * disk.f_frsize if disk.f_blocks else 1 << 62
    while True:
        text = max(_LEAST_TEXT, 1 << (events * _TEXT_PER_EVENT - 1).bit_length())
        size, is_least = layout.file_size(events, text), text == _LEAST_TEXT
        if size <= min(free // 4, (2 * free - taken) // 3 if is_least else (free - taken) // 6):
            if events < asked:
                warn_once(
                    "small ring", f"{folder} is short of space, so this process has a smaller ring"
                )
            return events, text
        if is_least:
            raise OSError(f"{folder} has {free} bytes free, and its rings take {taken}")
        events //= 2


def _taken(folder: str) -> int:
    total = 0
    for name in os.listdir(folder):
        try:  # noqa: SIM105 - contextlib is not worth its import time
            total += name.endswith(".ring") and os.stat(f"{folder}/{name}").st_blocks * 512
        except OSError:  # It has just been shipped.
            pass
    return total
