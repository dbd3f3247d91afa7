"""Waits for what a ring folder holds to reach the log."""

import time
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from ticktrace._shared import layout
from ticktrace_shipper import spool
from ticktrace_shipper.folder import capture_names, ring_names
from ticktrace_shipper.ring_file import RingFile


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
