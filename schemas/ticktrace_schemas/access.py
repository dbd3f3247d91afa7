"""Who may use the log, the store and the data folder: their user, or the group they were made for.

The umask has no say. The usual one would let every user of the host read every trace.
"""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_PRIVATE = stat.S_IRWXU
_LIKE_TMP = stat.S_IWOTH | stat.S_ISVTX


@dataclass(frozen=True)
class Access:
    """The rights of all that is made below `root`, a folder that the user has named."""

    root: Path
    group_bits: int
    group: int

    @classmethod
    def of(cls, root: Path) -> "Access":
        """A new root is shared only if the folder above it was made for a group."""
        nearest = next(folder for folder in (root, *root.parents) if folder.exists())
        found = nearest.stat()
        bits = found.st_mode & stat.S_IRWXG
        is_writable = bool(bits & stat.S_IWGRP) and found.st_mode & _LIKE_TMP != _LIKE_TMP
        is_closed_to_others = not found.st_mode & stat.S_IRWXO
        if nearest == root:
            is_shared = is_writable or is_closed_to_others
        else:  # A umask of 002 alone makes a folder writable for the user's own group.
            is_meant = bool(found.st_mode & stat.S_ISGID) or found.st_gid != os.getegid()
            is_shared = is_writable and (is_meant or is_closed_to_others)
        return cls(root, bits if is_shared else 0, found.st_gid)

    def make_folder(self, folder: Path) -> None:
        """With those above it. Below the root, those that this user owns get these rights too."""
        mode = _PRIVATE | self.group_bits | (stat.S_ISGID if self.group_bits else 0)
        for each in reversed((folder, *folder.parents)):
            is_new = not each.exists()
            if is_new:
                each.mkdir(_PRIVATE, exist_ok=True)
            if is_new or self.root in each.parents:
                self._grant(each, mode)

    def open(self, path: Path) -> int:
        """A descriptor for reading and writing the file, which is created if it is absent."""
        mode = (_PRIVATE | self.group_bits) & 0o660
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._grant(fd, mode)
        return fd

    def _grant(self, target: Path | int, mode: int) -> None:
        found = os.stat(target)
        with suppress(OSError):  # It is another user's, or its file system has no modes.
            if self.group_bits and found.st_gid != self.group:
                os.chown(target, -1, self.group)
            if stat.S_IMODE(found.st_mode) != mode and found.st_uid == os.geteuid():
                os.chmod(target, mode)
