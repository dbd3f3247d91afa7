"""Control groups of version 1, made beneath those that the benchmark is in."""

import errno
import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

CONTROLLERS = ("cpu", "cpuacct", "memory", "blkio")
_MOUNTS = Path("/sys/fs/cgroup")


class ControlGroup:
    """A group in each of the controllers."""

    def __init__(self, folders):
        self._folders = folders

    @classmethod
    def own(cls):
        """Returns the group of this process. It lacks the controllers that are not mounted."""
        folders = {}
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for controller in set(controllers.split(",")) & set(CONTROLLERS):
                folders[controller] = (_MOUNTS / controller / path.lstrip("/")).resolve()
        return cls(folders)

    @property
    def member_files(self):
        """The files to which a process writes 0 to join."""
        return sorted({str(folder / "cgroup.procs") for folder in self._folders.values()})

    def is_writable(self, controller):
        return controller in self._folders and os.access(self._folders[controller], os.W_OK)

    @contextmanager
    def child(self, name):
        """Makes a group beneath this one. At the end, kills what is left in it and removes it."""
        group = ControlGroup({key: folder / name for key, folder in self._folders.items()})
        try:
            for folder in set(group._folders.values()):
                folder.mkdir()
            yield group
        finally:
            group._remove()

    def command(self, *command):
        """Returns a command that joins the group first."""
        joins = 'while [ "$1" != -- ]; do echo 0 > "$1" || exit; shift; done; shift; exec "$@"'
        return ["sh", "-c", joins, "sh", *self.member_files, "--", *map(str, command)]

    def write(self, name, value):
        self._file(name).write_text(str(value))

    def read(self, name):
        return int(self._file(name).read_text())

    def _file(self, name):
        return self._folders[name.partition(".")[0]] / name

    def _remove(self):
        for folder in filter(Path.exists, set(self._folders.values())):
            while not _try_to_remove(folder):
                for pid in (folder / "cgroup.procs").read_text().split():
                    with suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
                time.sleep(0.02)


def _try_to_remove(folder):
    """Removes a group, unless it still has a process, which may be one that is exiting."""
    try:
        folder.rmdir()
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True
