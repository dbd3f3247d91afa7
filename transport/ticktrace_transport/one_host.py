"""Keeps the embedded log to one host. SQLite's WAL mode shares memory, which hosts cannot.

Locks may not reach across hosts, so each connection keeps an empty file, HOST.BOOT.RANDOM, in
`hosts.v1/` beside the log. Its time says when the connection was last used.
"""

import os
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

import psutil

from ticktrace_schemas.access import Access
from ticktrace_schemas.errors import RetryLater

STALE_SECONDS = 30  # A file that has not been renewed for this long no longer counts.
# Any other kind is assumed to be shared: there are many, and new ones come.
_DISK_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "jfs"}
_RARE_DISK_FILE_SYSTEMS = {"reiserfs", "vfat", "exfat", "ntfs3", "fuseblk"}
_MEMORY_FILE_SYSTEMS = {"tmpfs", "ramfs", "devtmpfs", "rootfs"}
_STACKED_FILE_SYSTEMS = {"overlay", "fuse.fuse-overlayfs", "aufs", "ecryptfs"}
_LOCAL_FILE_SYSTEMS = (
    _DISK_FILE_SYSTEMS | _RARE_DISK_FILE_SYSTEMS | _MEMORY_FILE_SYSTEMS | _STACKED_FILE_SYSTEMS
)


def is_on_local_disk(path: Path) -> bool:
    """Returns whether a path is on a file system that no other host sees. It need not exist."""
    real_path = Path(os.path.realpath(path))
    mounts = psutil.disk_partitions(all=True)
    file_systems = {Path(mount.mountpoint): mount.fstype for mount in mounts}
    for folder in (real_path, *real_path.parents):
        if folder in file_systems:
            return file_systems[folder] in _LOCAL_FILE_SYSTEMS
    return True


class HostPresence:
    """The file that tells other hosts that this one uses the log."""

    def __init__(self, log_path: Path, home: Path) -> None:
        self._log_path = log_path
        self._access = Access.of(home)
        self._host = os.uname().nodename
        self._boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        name = f"{quote(self._host, safe='')}.{self._boot_id}.{uuid.uuid4().hex}"
        self._path = log_path.parent / "hosts.v1" / name
        weakref.finalize(self, _remove, self._path)  # A daemon thread may have the log at exit.

    def renew(self) -> None:
        """Creates or touches the file, and removes stale ones.

        While another host uses the log, it withdraws and raises RetryLater.
        """
        self._access.make_folder(self._path.parent)
        os.close(self._access.open(self._path))
        self._path.touch()
        now = self._path.stat().st_mtime  # by the clock that has dated the others
        for other in self._path.parent.glob("*.*.*"):
            quoted_host, boot_id, _ = other.name.rsplit(".", 2)
            host = unquote(quoted_host)
            with suppress(FileNotFoundError):
                if now - other.stat().st_mtime > STALE_SECONDS:
                    other.unlink()
                elif self._is_other_machine(host, boot_id):
                    self.withdraw()
                    raise RetryLater(
                        f"{self._log_path} is in use on the host {host}, and a log cannot be"
                        " shared by hosts; give each a --log-dir on its own disk, or use Kafka"
                    )

    def withdraw(self) -> None:
        """Removes the file, so that another host may use the log at once."""
        _remove(self._path)

    def _is_other_machine(self, host: str, boot_id: str) -> bool:
        if host == self._host:
            return False
        # Containers of one machine have names of their own, and may share its disk.
        is_container_here = boot_id == self._boot_id and is_on_local_disk(self._log_path)
        return not is_container_here


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
