"""Creates a ring file, and writes its slow parts: the header, the names and the groups."""

from __future__ import annotations

import fcntl
import mmap
import os
import time

from ticktrace import _writer
from ticktrace._shared import layout, ring_folder, tick_source
from ticktrace._shared.text import encode
from ticktrace._shared.warn import warn_once

_DEFAULT_EVENTS = 102_400
_SMALL_RING_EVENTS = 8192
_MIN_EVENTS = 16
_MAX_EVENTS = 1 << 24
_MAX_SETTING_DIGITS = 9
_TEXT_BYTES_PER_EVENT = 32
_MIN_TEXT_BYTES = 1 << 18
_UNLIMITED_BYTES = 1 << 62
_STAT_BLOCK_BYTES = 512
_MAX_AWAIT_SECONDS = 3
_AWAIT_POLL_SECONDS = 0.01

# The last quarter of the names table is kept for threads, whose names cannot travel with an event.
_EVENT_NAMES_CAPACITY = layout.NAMES_CAPACITY * 3 // 4


class ProcessRing:
    """The ring file of this process, which the writer is attached to when it is made.

    The file appears under its final name only when it is whole and its lock is held.
    """

    def __init__(
        self, folder: str, identity: dict[str, object], is_small: bool, groups: bytes
    ) -> None:
        """`groups` is the beginning of its table of groups."""
        ring_folder.prepare(folder)
        self.folder = folder
        stream_id = os.urandom(8).hex()
        stem = os.path.join(folder, stream_id)
        self.path = f"{stem}.ring"
        self.lock_path = f"{stem}.lock"
        # The kernel drops a lockf when its process dies, and children do not inherit it.
        self._lock_fd = ring_folder.open_private(folder, f"{stream_id}.lock", os.O_EXCL)
        try:
            self._lock_status = os.fstat(self._lock_fd)
            fcntl.lockf(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fd = ring_folder.open_private(folder, f"{stream_id}.new", os.O_EXCL)
            try:
                wanted_events = _SMALL_RING_EVENTS if is_small else _DEFAULT_EVENTS
                size = self._format(fd, identity, wanted_events)
                self._groups_at = size
                _write_whole(fd, groups, self._groups_at)
                os.rename(f"{stem}.new", self.path)
                _writer.backend.attach(fd, size)
            finally:
                os.close(fd)
        except BaseException:
            os.close(self._lock_fd)
            for leftover in (f"{stem}.new", f"{stem}.lock"):
                if os.path.exists(leftover):
                    os.unlink(leftover)
            raise

    def _format(self, fd: int, identity: dict[str, object], wanted_events: int) -> int:
        """Allocate the file, and write its header, first anchor and identity. Returns its size."""
        capacity, text_capacity = _fit_capacities(self.folder, _configured_events(wanted_events))
        size = layout.file_size(capacity, text_capacity)
        # A store into a page that a full tmpfs cannot supply would be a SIGBUS.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(fd, 0, size)
        elif os.write(fd, bytes(size)) < size:
            raise OSError("no space left for a ring")
        self._mapping = mmap.mmap(fd, layout.EVENTS_AT)

        clock = tick_source.best_clock()
        self.header = memoryview(self._mapping).cast("q")
        self.header[layout.MAGIC] = layout.MAGIC_VALUE
        self.header[layout.VERSION] = layout.VERSION_VALUE
        self.header[layout.CAPACITY] = capacity
        self.header[layout.TEXT_CAPACITY] = text_capacity
        self.header[layout.CLOCK] = clock
        self.header[layout.CHECKSUMMED] = not tick_source.uses_extension
        self.header[layout.STEP] = layout.NO_STEP
        self.header[layout.STATE] = layout.RUNNING
        self.header[layout.SLOTS_REACHED] = 1
        self.first_anchor = tick_source.read_anchor(clock)
        layout.ANCHOR.pack_into(self._mapping, layout.ANCHORS_AT, 0, *self.first_anchor)

        self.add_name(encode({**identity, "boot": tick_source.boot_id()}))
        return size

    def add_name(self, name: str, tid: int = 0) -> int | None:
        """Append to the names table, and return the entry's offset, or None if the table is full.

        With a `tid`, the entry names that thread. Only one caller may be in here at a time.
        """
        text = name.encode()
        entry = layout.NAME.pack(len(text), tid) + text
        start = self.header[layout.NAMES_SIZE]
        end = start + len(entry)
        if end > (layout.NAMES_CAPACITY if tid else _EVENT_NAMES_CAPACITY):
            return None
        self._mapping[layout.NAMES_AT + start : layout.NAMES_AT + end] = entry
        self.header[layout.NAMES_SIZE] = end
        return start

    def add_group(self, entry: bytes, offset: int) -> None:
        """Write an entry at the end of the table of groups. Raises OSError."""
        # No descriptor is kept for this, since the program may close it and use it again.
        fd = os.open(self.path, os.O_WRONLY | os.O_NOFOLLOW)
        try:
            _write_whole(fd, entry, self._groups_at + offset)
        finally:
            os.close(fd)

    @property
    def lock_fd(self) -> int | None:
        """The lock file's descriptor, or None if the program has closed it or used it again."""
        try:
            is_ours = os.path.samestat(os.fstat(self._lock_fd), self._lock_status)
        except OSError:
            return None
        return self._lock_fd if is_ours else None

    def abandon(self) -> None:
        """Release the lock, which tells the shipper that nothing more will be written.

        A ring that has only start-up is retracted: it was made under a name that did not last.
        """
        if self.header[layout.PROVISIONAL] > self.header[layout.HEAD]:
            self.header[layout.ROLE] = layout.WORKER
            self.header[layout.PROVISIONAL] = layout.RETRACTED
        fd = self.lock_fd
        if fd is not None:
            os.close(fd)

    def await_shipper(self) -> None:
        """End the ring, and give the shipper a few seconds to ship and remove it."""
        fd = self.lock_fd
        if fd is not None:
            os.close(fd)
        deadline = time.monotonic() + _MAX_AWAIT_SECONDS
        while os.path.exists(self.lock_path) and time.monotonic() < deadline:
            time.sleep(_AWAIT_POLL_SECONDS)


def _write_whole(fd: int, data: bytes, offset: int) -> None:
    if os.pwrite(fd, data, offset) < len(data):
        raise OSError("no space left for a group's members")


def _configured_events(default: int) -> int:
    """Return TICKTRACE_RING_EVENTS if it is set and valid, or else the default."""
    text = os.environ.get("TICKTRACE_RING_EVENTS", "")
    if not text:
        return default
    is_number = text.isdecimal() and len(text) <= _MAX_SETTING_DIGITS
    if is_number and _MIN_EVENTS <= int(text) <= _MAX_EVENTS:
        return int(text)
    warn_once(
        "ring events",
        f"TICKTRACE_RING_EVENTS is {text!r}, expected {_MIN_EVENTS} to {_MAX_EVENTS};"
        f" using {default}",
    )
    return default


def _fit_capacities(folder: str, wanted_events: int) -> tuple[int, int]:
    """Return the events and the bytes of text that a new ring can hold. Raises OSError if none.

    The job's data loaders need the same shared memory. So a ring takes a quarter of it at most,
    rings get smaller as they near half of it together, and none is made beyond two thirds.
    """
    disk = os.statvfs(folder)
    free_bytes = disk.f_bavail * disk.f_frsize if disk.f_blocks else _UNLIMITED_BYTES
    ring_bytes = _bytes_in_rings(folder)
    events = wanted_events
    while True:
        next_power_of_two = 1 << (events * _TEXT_BYTES_PER_EVENT - 1).bit_length()
        text_bytes = max(_MIN_TEXT_BYTES, next_power_of_two)
        is_smallest = text_bytes == _MIN_TEXT_BYTES
        if is_smallest:
            allowed_bytes = (2 * free_bytes - ring_bytes) // 3
        else:
            allowed_bytes = (free_bytes - ring_bytes) // 6
        if layout.file_size(events, text_bytes) <= min(free_bytes // 4, allowed_bytes):
            break
        if is_smallest:
            raise OSError(f"{folder} has {free_bytes} bytes free, and its rings take {ring_bytes}")
        events //= 2
    if events < wanted_events:
        warn_once("small ring", f"{folder} is short of space, so this process has a smaller ring")
    return events, text_bytes


def _bytes_in_rings(folder: str) -> int:
    total = 0
    for name in os.listdir(folder):
        if not name.endswith(".ring"):
            continue
        try:
            total += os.stat(f"{folder}/{name}").st_blocks * _STAT_BLOCK_BYTES
        except OSError:  # It has just been shipped.
            continue
    return total
