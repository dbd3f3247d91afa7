"""Keeps the embedded log to one host. SQLite's WAL mode shares memory, which hosts cannot.

Locks may not reach across hosts, so each connection keeps an empty file, HOST.BOOT.RANDOM, in
`hosts.v1/` beside the log. Its time says when the connection was last used.
"""

import os
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

import psutil

from ticktrace_schemas.access import Access
from ticktrace_schemas.errors import RetryLater

STALE_SECONDS = 30
# Any other kind is taken for shared: there are many, and new ones come.
_LOCAL_FILE_SYSTEMS = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "jfs", "reiserfs"),
    *("tmpfs", "ramfs", "devtmpfs", "rootfs", "overlay", "fuse.fuse-overlayfs", "aufs"),
    *("ecryptfs", "vfat", "exfat", "ntfs3", "fuseblk"),
}


def is_on_local_disk(path: Path) -> bool:
    """The path need not exist yet."""
    real = Path(os.path.realpath(path))
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[folder] for folder in (real, *real.parents) if folder in kinds), None)
    return kind is None or kind in _LOCAL_FILE_SYSTEMS


class Presence:
    """Says that this host uses the log."""

    def __init__(self, log: Path, home: Path) -> None:
        self._log = log
        self._access = Access.of(home)
        self._host = os.uname().nodename
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        name = f"{quote(self._host, safe='')}.{self._boot}.{uuid.uuid4().hex}"
        self._path = log.parent / "hosts.v1" / name

    def renew(self) -> None:
        """Raises RetryLater, and withdraws, while another host uses the log."""
        self._access.make_folder(self._path.parent)
        os.close(self._access.open(self._path))
        self._path.touch()
        now = self._path.stat().st_mtime  # by the clock that has dated the others
        for other in self._path.parent.glob("*.*.*"):
            host, boot, _ = other.name.rsplit(".", 2)
            with suppress(FileNotFoundError):
                if now - other.stat().st_mtime > STALE_SECONDS:
                    other.unlink()
                elif self._is_foreign(unquote(host), boot):
                    self.withdraw()
                    raise RetryLater(
                        f"{self._log} is in use on the host {unquote(host)}, and a log cannot be"
                        " shared by hosts; give each a --log-dir on its own disk, or use Kafka"
                    )

    def withdraw(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def _is_foreign(self, host: str, boot: str) -> bool:
        """Containers of one machine have names of their own, and may share its disk."""
        return host != self._host and not (boot == self._boot and is_on_local_disk(self._log))
