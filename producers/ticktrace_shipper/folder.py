"""Lists the rings and the finished captures in a ring folder."""

import os
from pathlib import Path


def ring_names(folder: Path) -> set[str]:
    """Returns the file names of a folder's rings. A folder that does not exist has none."""
    return _names_ending_in(folder, ".ring")


def capture_names(folder: Path) -> set[str]:
    """Returns the names of a folder's finished capture files."""
    return _names_ending_in(folder, ".capture")


class FolderWatch:
    """Tells whether a folder may have other files than before, without listing it."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._modified_ns: int | None = None
        self._has_just_changed = False

    def has_changed(self) -> bool:
        """Each change is told twice: a file's time is coarse, and may stand for a second change."""
        try:
            modified_ns = os.stat(self._folder).st_mtime_ns
        except OSError:
            return True
        had_changed = self._has_just_changed
        self._has_just_changed = modified_ns != self._modified_ns
        self._modified_ns = modified_ns
        return had_changed or self._has_just_changed


def _names_ending_in(folder: Path, suffix: str) -> set[str]:
    try:
        return {name for name in os.listdir(folder) if name.endswith(suffix)}
    except FileNotFoundError:
        return set()
