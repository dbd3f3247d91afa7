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

_ID_GLOB = "[0-9a-f]" * 16
# How long each kind of file stays before it is removed.
_KEEP_UNFINISHED_SECONDS = 60
_KEEP_UNUSED_SECONDS = 86_400
_KEEP_UNREADABLE_SECONDS = 7 * 86_400
_MAX_ENDED_RING_BYTES = 1 << 30


def ring_names(folder: Path) -> set[str]:
    """Returns the file names of a folder's rings. A folder that does not exist has none."""
    return _names_ending_in(folder, ".ring")


def capture_names(folder: Path) -> set[str]:
    """Returns the names of a folder's finished capture files."""
    return _names_ending_in(folder, ".capture")


def _names_ending_in(folder: Path, suffix: str) -> set[str]:
    try:
        return {name for name in os.listdir(folder) if name.endswith(suffix)}
    except FileNotFoundError:
        return set()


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


def note_outage(folder: Path, cause: str | None) -> None:
    """Tells `run` and `doctor` why the shipper cannot reach the log, or with None that it can."""
    with suppress(OSError):
        if cause is None:
            (folder / ring_folder.SHIPPER_OUTAGE).unlink()
            return
        with open(ring_folder.open_private(str(folder), ring_folder.SHIPPER_OUTAGE), "wb") as file:
            file.write(cause.encode(errors="replace"))
            file.truncate()


def outage_cause(folder: Path) -> str:
    """Returns why the folder's shipper cannot reach the log, or "" if it has noted no outage."""
    with suppress(OSError):
        return (folder / ring_folder.SHIPPER_OUTAGE).read_text(errors="replace")
    return ""


def describe_shipper(folder: Path) -> str:
    """Names the folder's shipper for a message, with its pid if that is known."""
    with suppress(OSError, ValueError):
        pid = int((folder / ring_folder.SHIPPER_LOCK).read_text())
        return f"the shipper of {folder} (pid {pid})"
    return f"the shipper of {folder}"


def last_log_line(folder: Path) -> str:
    """Returns the last line that a shipper which the library started has logged, or ""."""
    with suppress(OSError, IndexError):
        return (folder / ring_folder.SHIPPER_LOG).read_text(errors="replace").splitlines()[-1]
    return ""


def max_bytes_of_ended_rings(folder: Path) -> int:
    """Returns how much ended processes' rings may take: a quarter of the file system, to 1 GiB."""
    try:
        return min(shutil.disk_usage(folder).total // 4, _MAX_ENDED_RING_BYTES)
    except OSError:
        return 0


def remove_leftovers(folder: Path, spool_folder: Path, unreadable: Iterable[str]) -> None:
    """Removes what nobody will ship, and this user's default folders that are long out of use.

    `unreadable` has the names of the rings that the shipper has given up on.
    """
    _remove_unfinished_rings(folder)
    unreadable_rings = (folder / name for name in unreadable)
    our_unreadable_rings = (path for path in unreadable_rings if path.match(f"{_ID_GLOB}.ring"))
    _remove_abandoned(our_unreadable_rings, _KEEP_UNREADABLE_SECONDS)
    # These are captures that were never finished, and captures that could not be read.
    _remove_abandoned(folder.glob(f"{_ID_GLOB}.new"), _KEEP_UNUSED_SECONDS)
    _remove_abandoned(folder.glob(f"{_ID_GLOB}.bad"), _KEEP_UNREADABLE_SECONDS)
    if ring_folder.is_default(str(folder)):
        prefix, _, _ = folder.name.rpartition("-")
        for sibling in folder.parent.glob(f"{prefix}-{_ID_GLOB}"):
            with suppress(OSError):
                _remove_folder_if_unused(sibling)
    with suppress(OSError):
        _remove_abandoned(spool_folder.glob("*.tmp"), _KEEP_UNFINISHED_SECONDS)
        spool_folder.rmdir()  # This fails unless it is empty.


def _remove_unfinished_rings(folder: Path) -> None:
    """Removes the files of processes that died before their ring was whole."""
    for lock in folder.glob(f"{_ID_GLOB}.lock"):
        with suppress(OSError):
            ring = lock.with_suffix(".ring")
            if _is_abandoned(lock, _KEEP_UNFINISHED_SECONDS) and not ring.exists():
                lock.with_suffix(".new").unlink(missing_ok=True)
                lock.unlink()


def _remove_abandoned(paths: Iterable[Path], min_age_seconds: float) -> None:
    for path in paths:
        with suppress(OSError):
            if _is_abandoned(path, min_age_seconds):
                path.unlink()


def _is_abandoned(path: Path, min_age_seconds: float) -> bool:
    """Returns whether a file is old, and the process that it belongs to is gone."""
    return _age_seconds(path) > min_age_seconds and not is_locked(path.with_suffix(".lock"))


def _age_seconds(path: Path) -> float:
    return time.time() - path.lstat().st_mtime


def _remove_folder_if_unused(folder: Path) -> None:
    if _age_seconds(folder) <= _KEEP_UNUSED_SECONDS or ring_names(folder):
        return
    ring_folder.prepare(str(folder))  # This refuses another user's folder, and a link.
    if not ring_folder.has_shipper(str(folder)):
        for path in folder.glob("shipper.*"):
            path.unlink()
        folder.rmdir()


class Backlog:
    """What a folder's rings, captures and spool hold at this moment, to wait for its shipping."""

    def __init__(self, folder: Path, spool_folder: Path) -> None:
        self._flush_token = time.monotonic_ns()
        self._spool_folder = spool_folder
        self.captures = [folder / name for name in capture_names(folder)]  # those still unshipped
        self._spool_files: list[spool.SpoolFile] | None = None
        self._rings: list[RingFile] = []
        for name in ring_names(folder):
            with suppress(OSError, ValueError):  # The shipper reports a ring that it cannot read.
                self._rings.append(RingFile(folder / name))

    def is_shipped(self, ignored: Container[str] = ()) -> bool:
        """Returns whether it is all in the log, and asks the shipper to hurry with the rest.

        `ignored` has the names of rings that are not to be waited for.
        """
        rings = [ring for ring in self._rings if ring.path.name not in ignored]
        for ring in rings:
            asked = ring.header[layout.FLUSH_REQUESTED]
            ring.header[layout.FLUSH_REQUESTED] = max(asked, self._flush_token)
        self._rings = [ring for ring in rings if not self._has_left(ring)]
        self.captures = [path for path in self.captures if path.exists()]
        if self._rings or self.captures:
            return False
        if self._spool_files is None:  # They are listed only now, as the rings may have gone there.
            self._spool_files = spool.waiting(self._spool_folder)
        return not (self._spool_files and self._spool_files[-1].path.exists())

    def _has_left(self, ring: RingFile) -> bool:
        """Returns whether a ring's events are out of it. A dead process's are once it is gone."""
        if not ring.path.exists():
            return True
        return ring.header[layout.FLUSH_DONE] >= self._flush_token and ring.is_writer_alive()
