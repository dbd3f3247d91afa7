"""Limits what dead processes leave behind in ring and spool folders."""

import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ticktrace._shared import ring_folder
from ticktrace_shipper.folder import ring_names
from ticktrace_shipper.ring_file import is_locked

_ID_GLOB = "[0-9a-f]" * 16
# How long each kind of file stays before it is removed.
_KEEP_UNFINISHED_SECONDS = 60
_KEEP_UNUSED_SECONDS = 86_400
_KEEP_UNREADABLE_SECONDS = 7 * 86_400
_MAX_ENDED_RING_BYTES = 1 << 30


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
        spool_folder.rmdir()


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
