"""Finds this process's control groups, of version 1 or 2, as far as its mounts show them."""

from __future__ import annotations

import os

_MEMBERSHIP_FILE = b"/proc/self/cgroup"
_MOUNTS_FILE = b"/proc/self/mountinfo"
_HOST_PRESSURE_FOLDER = b"/proc/pressure"
_UNIFIED = b""  # in the place of a controller's name, for version 2
_ESCAPES = {b"\\040": b" ", b"\\011": b"\t", b"\\012": b"\n", b"\\134": b"\\"}


class Cgroups:
    """Where the limits of this process are now.

    Attributes:
        membership: The text that names its groups. If that changes, the rest is out of date.
        cpu: Whether it is of version 2, and the folders of its group and of that one's ancestors.
        memory: The same, for memory.
        pressure: The files of the pressure on CPU, storage and memory.
    """

    def __init__(self) -> None:
        self.membership = _read(_MEMBERSHIP_FILE)
        self._groups: dict[bytes, bytes] = {}  # by controller
        for line in self.membership.splitlines():
            _, controllers, group = line.split(b":", 2)
            self._groups.update(dict.fromkeys(controllers.split(b","), group))
        self._mounts = [line for line in _read(_MOUNTS_FILE).splitlines() if b" - cgroup" in line]

        self.cpu = self._hierarchy(b"cpu")
        self.memory = self._hierarchy(b"memory")
        self.pressure = self._pressure(b"cpu"), self._pressure(b"io"), self._pressure(b"memory")

    def _hierarchy(self, controller: bytes) -> tuple[bool, list[bytes]]:
        is_unified = controller not in self._groups
        return is_unified, self._folders(_UNIFIED if is_unified else controller)

    def _pressure(self, resource: bytes) -> bytes:
        for folder in self._folders(_UNIFIED)[:1]:
            path = os.path.join(folder, resource + b".pressure")
            if _read(path):
                return path
        return os.path.join(_HOST_PRESSURE_FOLDER, resource)

    def _folders(self, controller: bytes) -> list[bytes]:
        """From its own group up. A container's mount may have any of them as its root."""
        if controller not in self._groups:
            return []
        group = _parts(self._groups[controller])
        longest: list[bytes] = []
        for line in self._mounts:
            fields = line.split(b" ")
            kind, _, options = fields[-3:]
            controllers = [_UNIFIED] if kind == b"cgroup2" else options.split(b",")
            root = _parts(_unescape(fields[3]))
            below = group[len(root) :]
            if controller not in controllers or group[: len(root)] != root or b".." in below:
                continue
            point = _unescape(fields[4])
            folders = [os.path.join(point, *below[:depth]) for depth in range(len(below), -1, -1)]
            if len(folders) > len(longest) and os.path.isdir(folders[0]):
                longest = folders
        return longest


def _read(path: bytes) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _parts(path: bytes) -> list[bytes]:
    return [part for part in path.split(b"/") if part]


def _unescape(path: bytes) -> bytes:
    for escaped, plain in _ESCAPES.items():
        path = path.replace(escaped, plain)
    return path
