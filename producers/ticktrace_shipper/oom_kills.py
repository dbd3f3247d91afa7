"""Counts the kills of the kernel's out-of-memory killer around a process's death."""

import re
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CGROUPS = Path("/sys/fs/cgroup")
_HOST_COUNTER = Path("/proc/vmstat")
_COUNT = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)
_READ_EVERY_SECONDS = 1.0
# A process that has much memory takes seconds to die after its kill is counted.
_WINDOW_SECONDS = 15.0


class _Reading(NamedTuple):
    at: float
    kills: int


class _Counter:
    """The last readings of one file that has a line `oom_kill`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._readings: deque[_Reading] = deque()

    def update(self) -> None:
        now = time.monotonic()
        if not self._readings or now - self._readings[-1].at >= _READ_EVERY_SECONDS:
            self._read(now)

    def recent_kills(self) -> int | None:
        """Returns how many kills it has counted lately, or None if the file cannot be read."""
        if not self._read(time.monotonic()):
            return None
        return self._readings[-1].kills - self._readings[0].kills

    def _read(self, now: float) -> bool:
        try:
            match = _COUNT.search(self._path.read_text())
        except OSError:
            return False
        while self._readings and now - self._readings[0].at > _WINDOW_SECONDS:
            self._readings.popleft()
        if match:
            self._readings.append(_Reading(now, int(match[1])))
        return match is not None


class OomKills:
    """The counters of one host. Processes that share a cgroup share its counter."""

    def __init__(self) -> None:
        self._host = _Counter(_HOST_COUNTER)
        self._cgroups: dict[Path, _Counter] = {}

    def update(self, cgroup_files: set[Path]) -> None:
        """Reads the counters that are due: the host's, and these, which replace the last ones."""
        self._cgroups = {path: self._cgroups.get(path) or _Counter(path) for path in cgroup_files}
        for counter in (self._host, *self._cgroups.values()):
            counter.update()

    def recent(self, cgroup_file: Path | None) -> dict[str, int]:
        """Returns the recent kills in a cgroup, or on the host where that cannot be read.

        A sidecar sees no other container's cgroup, and a scheduler removes that of an ended job.
        """
        cgroup = self._cgroups.get(cgroup_file) if cgroup_file else None
        kills = cgroup.recent_kills() if cgroup else None
        if kills is not None:
            return {"cgroup": kills} if kills else {}
        kills = self._host.recent_kills()
        return {"host": kills} if kills else {}


def cgroup_file(pid: int) -> Path | None:
    """Returns the file that counts the kills in a process's memory cgroup, of version 1 or 2."""
    with suppress(OSError, ValueError):
        for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if "memory" in controllers.split(","):
                return _nearest(_CGROUPS / "memory", name, "memory.oom_control")
            if not controllers:
                return _nearest(_CGROUPS, name, "memory.events")
    return None


def _nearest(root: Path, cgroup: str, file_name: str) -> Path | None:
    """A cgroup may lack the memory controller, and a container may have its own as the root."""
    folder = Path(cgroup.lstrip("/"))
    if ".." in folder.parts:  # It is outside this process's cgroup namespace.
        return None
    files = (root / each / file_name for each in (folder, *folder.parents))
    return next((file for file in files if file.exists()), None)
