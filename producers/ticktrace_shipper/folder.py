"""A ring folder as a whole: who ships it, what is in it, and whether it is shipped yet."""

import fcntl
import os
import shutil
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

from ticktrace._shared import layout, ring_folder
from ticktrace_shipper import spool
from ticktrace_shipper.ring_file import RingFile, is_locked

_ID = "[0-9a-f]" * 16
_LEFTOVER_SECONDS, _UNREADABLE_SECONDS, _UNUSED_SECONDS = 60, 7 * 86_400, 86_400


def ring_names(folder: Path) -> set[str]:
    return _names(folder, ".ring")


def capture_names(folder: Path) -> set[str]:
    return _names(folder, ".capture")


def _names(folder: Path, suffix: str) -> set[str]:
    try:
        return {name for name in os.listdir(folder) if name.endswith(suffix)}
    except FileNotFoundError:
        return set()


class Election:
    """One shipper for a folder: whichever holds the lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._fd: int | None = None

    def stand(self) -> bool:
        if self._fd is not None and os.fstat(self._fd).st_nlink == 0:  # The folder was cleared.
            self.close()
        if self._fd is None:
            ring_folder.prepare(str(self._folder))
            fd = ring_folder.create(str(self._folder), ring_folder.SHIPPER_LOCK)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(fd)
                return False
            self._fd = fd
            with suppress(OSError):  # For people alone: it means nothing in another pod.
                os.ftruncate(fd, os.write(fd, b"%d\n" % os.getpid()))
            (self._folder / ring_folder.SHIPPER_STARTING).unlink(missing_ok=True)
            note_outage(self._folder, None)
        return True

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def note_outage(folder: Path, cause: str | None) -> None:
    """Tells `run` and `doctor` why the shipper cannot reach the log, or that it can."""
    with suppress(OSError):
        if cause is None:
            (folder / ring_folder.SHIPPER_OUTAGE).unlink()
        else:
            with open(ring_folder.create(str(folder), ring_folder.SHIPPER_OUTAGE), "wb") as file:
                file.truncate(file.write(cause.encode(errors="replace")))


def outage(folder: Path) -> str:
    with suppress(OSError):
        return (folder / ring_folder.SHIPPER_OUTAGE).read_text(errors="replace")
    return ""


def holder(folder: Path) -> str:
    """The folder's shipper, in words."""
    with suppress(OSError, ValueError):
        return (
            f"the shipper of {folder} (pid {int((folder / ring_folder.SHIPPER_LOCK).read_text())})"
        )
    return f"the shipper of {folder}"


def last_words(folder: Path) -> str:
    """Of the shippers that the library has started."""
    with suppress(OSError, IndexError):
        return (folder / ring_folder.SHIPPER_LOG).read_text(errors="replace").splitlines()[-1]
    return ""


def room_for_ended_rings(folder: Path) -> int:
    try:
        return min(shutil.disk_usage(folder).total // 4, 1 << 30)
    except OSError:
        return 0


def tidy(folder: Path, spool_folder: Path, unreadable: Iterable[str]) -> None:
    """Removes what nobody will ship, and this user's default folders that are long out of use."""
    for lock in folder.glob(f"{_ID}.lock"):  # Its process died before its ring was whole.
        with suppress(OSError):
            if _abandoned(lock, _LEFTOVER_SECONDS) and not lock.with_suffix(".ring").exists():
                lock.with_suffix(".new").unlink(missing_ok=True)
                lock.unlink()
    for suffix, seconds in ((".new", _UNUSED_SECONDS), (".bad", _UNREADABLE_SECONDS)):  # captures
        for path in folder.glob(_ID + suffix):
            with suppress(OSError):
                if _abandoned(path, seconds):
                    path.unlink()
    for ring in (folder / name for name in unreadable):
        with suppress(OSError):
            if ring.match(f"{_ID}.ring") and _abandoned(ring, _UNREADABLE_SECONDS):
                ring.unlink()
    if ring_folder.is_default(str(folder)):
        for other in folder.parent.glob(f"{folder.name.rpartition('-')[0]}-{_ID}"):
            with suppress(OSError):
                _remove_if_unused(other)
    with suppress(OSError):
        for unfinished in spool_folder.glob("*.tmp"):
            if _abandoned(unfinished, _LEFTOVER_SECONDS):
                unfinished.unlink()
        spool_folder.rmdir()


def _abandoned(path: Path, seconds: float) -> bool:
    old = time.time() - path.lstat().st_mtime > seconds
    return old and not is_locked(path.with_suffix(".lock"))


def _remove_if_unused(folder: Path) -> None:
    if time.time() - folder.lstat().st_mtime > _UNUSED_SECONDS and not ring_names(folder):
        ring_folder.prepare(str(folder))  # This refuses another user's, and a link.
        if not ring_folder.has_shipper(str(folder)):
            for path in folder.glob("shipper.*"):
                path.unlink()
            folder.rmdir()


class Backlog:
    """What the rings, captures and spool hold now. Asks their shipper to hurry."""

    def __init__(self, folder: Path, spool_folder: Path) -> None:
        self._token, self._rings = time.monotonic_ns(), []
        self._spool_folder = spool_folder
        self.captures = [folder / name for name in capture_names(folder)]
        self._spooled: list[spool.SpoolFile] | None = None
        for name in ring_names(folder):
            with suppress(OSError, ValueError):  # The shipper reports a ring that it cannot read.
                self._rings.append(RingFile(folder / name))

    def shipped(self, ignored: Container[str] = ()) -> bool:
        """Whether it is all in the log."""
        self._rings = [r for r in self._rings if r.path.name not in ignored and not self._ask(r)]
        self.captures = [path for path in self.captures if path.exists()]
        if self._rings or self.captures:
            return False
        if self._spooled is None:  # Only now: the rings may have gone there.
            self._spooled = spool.waiting(self._spool_folder)
        return not (self._spooled and self._spooled[-1].path.exists())

    def _ask(self, ring: RingFile) -> bool:
        header = ring.header
        header[layout.FLUSH_ASKED] = max(self._token, header[layout.FLUSH_ASKED])
        return not ring.path.exists() or (header[layout.FLUSH_DONE] >= self._token and ring.alive())
