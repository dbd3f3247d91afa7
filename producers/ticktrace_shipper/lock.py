"""The lock file that makes one process the shipper of a ring folder."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from ticktrace._shared import ring_folder
from ticktrace_shipper.outage import note_outage


class ShipperLock:
    """Chooses one shipper for a folder: whichever holds its lock file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock_fd: int | None = None

    def try_acquire(self) -> bool:
        """Takes the lock if it is free, and returns whether this shipper holds it."""
        if self._lock_fd is not None:
            if os.fstat(self._lock_fd).st_nlink:
                return True
            self.close()  # The folder was cleared, and the lock file with it.
        ring_folder.prepare(str(self._folder))
        fd = ring_folder.open_private(str(self._folder), ring_folder.SHIPPER_LOCK)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return False
        self._lock_fd = fd
        with suppress(OSError):  # The pid is for people alone: it means nothing in another pod.
            size = os.write(fd, b"%d\n" % os.getpid())
            os.ftruncate(fd, size)
        (self._folder / ring_folder.SHIPPER_STARTING).unlink(missing_ok=True)
        note_outage(self._folder, cause=None)
        return True

    def close(self) -> None:
        """Releases the lock, if this shipper holds it."""
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None


def describe_shipper(folder: Path) -> str:
    """Names the folder's shipper for a message, with its pid if that is known."""
    with suppress(OSError, ValueError):
        pid = int((folder / ring_folder.SHIPPER_LOCK).read_text())
        return f"the shipper of {folder} (pid {pid})"
    return f"the shipper of {folder}"
