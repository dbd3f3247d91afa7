"""Lists the rings and the finished captures in a ring folder."""

import os
from pathlib import Path


def ring_names(folder: Path) -> set[str]:
    """Returns the file names of a folder's rings. A folder that does not exist has none."""
    return _names_ending_in(folder, ".ring")


def capture_names(folder: Path) -> set[str]:
    """Returns the names of a folder's finished capture files."""
    return _names_ending_in(folder, ".capture")


def _names_ending_in(folder: Path, suffix: str) -> set[str]:
    try:
        return {name for name in os.listdir(folder) if name.endswith(suffix)}
    except FileNotFoundError:
        return set()
