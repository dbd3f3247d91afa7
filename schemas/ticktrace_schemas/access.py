"""Who may use the log, the store and the data folder: their user, or the group they were made for.

The umask is ignored, because the usual one would let every user of the host read every trace.
"""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_OWNER_BITS = stat.S_IRWXU
_WORLD_WRITABLE_STICKY = stat.S_IWOTH | stat.S_ISVTX  # as /tmp is
_FILE_MODE_MASK = 0o660  # A file is never executable.


@dataclass(frozen=True)
class Access:
    """The permissions of everything that is created below `root`, a folder that the user named."""

    root: Path
    group_bits: int  # the group's part of a folder's mode, or 0 if the root is private
    group: int  # the id of that group

    @classmethod
    def of(cls, root: Path) -> "Access":
        """Works out from the root's mode whether it is private, or shared with a group.

        A root that does not exist yet is shared only if the folder above it was made for a group.
        """
        nearest = next(folder for folder in (root, *root.parents) if folder.exists())
        info = nearest.stat()
        group_bits = info.st_mode & stat.S_IRWXG
        is_like_tmp = info.st_mode & _WORLD_WRITABLE_STICKY == _WORLD_WRITABLE_STICKY
        is_group_writable = bool(group_bits & stat.S_IWGRP) and not is_like_tmp
        is_closed_to_others = not info.st_mode & stat.S_IRWXO
        if nearest == root:
            is_shared = is_group_writable or is_closed_to_others
        else:
            # A umask of 002 alone makes a folder writable for the user's own group.
            is_group_chosen = bool(info.st_mode & stat.S_ISGID) or info.st_gid != os.getegid()
            is_shared = is_group_writable and (is_group_chosen or is_closed_to_others)
        return cls(root, group_bits=group_bits if is_shared else 0, group=info.st_gid)

    def make_folder(self, folder: Path) -> None:
        """Creates a folder and its parents with these permissions.

        Below the root, folders that exist already get them too, if this user owns them.
        """
        mode = _OWNER_BITS | self.group_bits
        if self.group_bits:
            mode |= stat.S_ISGID
        for path in reversed((folder, *folder.parents)):
            is_new = not path.exists()
            if is_new:
                path.mkdir(_OWNER_BITS, exist_ok=True)
            if is_new or self.root in path.parents:
                self._grant(path, mode)

    def open(self, path: Path) -> int:
        """Returns a descriptor for reading and writing a file, which is created if it is absent."""
        mode = (_OWNER_BITS | self.group_bits) & _FILE_MODE_MASK
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._grant(fd, mode)
        return fd

    def _grant(self, target: Path | int, mode: int) -> None:
        info = os.stat(target)
        with suppress(OSError):  # It is another user's, or its file system has no modes.
            if self.group_bits and info.st_gid != self.group:
                os.chown(target, -1, self.group)
            if stat.S_IMODE(info.st_mode) != mode and info.st_uid == os.geteuid():
                os.chmod(target, mode)
