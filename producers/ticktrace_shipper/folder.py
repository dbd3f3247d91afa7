"""A ring folder as a whole: who ships it, what is in it, and whether it is shipped yet."""

import fcntl
import os
import time
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from ticktrace import _folder
from ticktrace import _layout as layout
from ticktrace_shipper.ring_file import RingFile, is_locked

_LEFTOVER_SECONDS = 60


def ring_names(folder: Path) -> set[str]:
    try:
        return {name for name in os.listdir(folder) if name.endswith(".ring")}
    except FileNotFoundError:
        return set()


class Election:
    """One shipper for a folder: whichever holds the lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._fd: int | None = None

    def stand(self) -> bool:
        if self._fd is not None and os.fstat(self._fd).st_nlink == 0:  # The folder was cleared.
            self.resign()
        if self._fd is None:
            _folder.prepare(str(self._folder))
            fd = _folder.create(str(self._folder), _folder.SHIPPER_LOCK)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(fd)
                return False
            self._fd = fd
            (self._folder / _folder.SHIPPER_STARTING).unlink(missing_ok=True)
        return True

    def resign(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def remove_leftovers(folder: Path) -> None:
    """Removes the files of processes that died before their ring was whole."""
    for lock in folder.glob("????????????????.lock"):
        with suppress(OSError):
            old = time.time() - lock.stat().st_mtime > _LEFTOVER_SECONDS
            if old and not is_locked(lock) and not lock.with_suffix(".ring").exists():
                lock.with_suffix(".new").unlink(missing_ok=True)
                lock.unlink()


class Backlog:
    """What the folder's rings hold now. Asks the shipper, whichever that is, to ship it at once."""

    def __init__(self, folder: Path) -> None:
        self._token, self._rings = time.monotonic_ns(), []
        for name in ring_names(folder):
            with suppress(OSError, ValueError):  # The shipper reports a ring that it cannot read.
                self._rings.append(RingFile(folder / name))

    def shipped(self, ignored: Container[str] = ()) -> bool:
        self._rings = [r for r in self._rings if r.path.name not in ignored and not self._ask(r)]
        return not self._rings

    def _ask(self, ring: RingFile) -> bool:
        header = ring.header
        header[layout.FLUSH_ASKED] = max(self._token, header[layout.FLUSH_ASKED])
        return not ring.path.exists() or (header[layout.FLUSH_DONE] >= self._token and ring.alive())
