"""Damages the stored files of a second job, which must cost it those files and no more."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import duckdb

JOB = "victim"
# By name: the folder whose newest file it strikes, and how.
FAULTS: dict[str, tuple[str, Callable[[Path], object]]] = {
    "cut": ("events", lambda path: path.write_bytes(path.read_bytes()[:1000])),
    "remove": ("events", Path.unlink),
    "empty": ("streams", lambda path: path.write_bytes(b"")),
}


class Damage:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._struck: set[Path] = set()  # and still there
        self._steps_taken: set[int] = set()

    def strike(self, fault: str) -> bool:
        """False if there is no file to strike yet."""
        folder, harm = FAULTS[fault]
        with suppress(FileNotFoundError, ValueError):  # A heartbeat file is soon replaced.
            path = max(self._store.glob(f"{folder}/{JOB}/*"), key=lambda p: p.stat().st_mtime)
            if path not in self._struck:
                self._steps_taken |= _steps([path]) if folder == "events" else set()
                harm(path)
                self._struck |= {path} if path.exists() else set()
                return True
        return False

    def unexplained(self, steps: int) -> int:
        """How many of the job's steps are neither stored nor were in a file that was struck."""
        whole = set(self._store.glob(f"events/{JOB}/*")) - self._struck
        return len(set(range(steps)) - _steps(list(whole)) - self._steps_taken)


def _steps(paths: list[Path]) -> set[int]:
    if not paths:
        return set()
    with duckdb.connect() as database:
        query = "SELECT step FROM read_parquet($files) WHERE name = 'step'"
        return {
            step for (step,) in database.execute(query, {"files": [*map(str, paths)]}).fetchall()
        }
