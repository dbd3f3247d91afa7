"""Damages the stored files of a second job, which must cost it those files and no more."""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import duckdb

JOB = "victim"
# By the fault's name: the store's folder whose newest file is damaged, and what damages it.
FAULTS: dict[str, tuple[str, Callable[[Path], object]]] = {
    "cut": ("events", lambda path: path.write_bytes(path.read_bytes()[:1000])),
    "remove": ("events", Path.unlink),
    "empty": ("streams", lambda path: path.write_bytes(b"")),
}


class FileDamager:
    """Damages the job's files, and remembers which steps that has destroyed."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._damaged_files: set[Path] = set()  # those that the fault has not removed
        self._destroyed_steps: set[int] = set()

    def damage_newest_file(self, fault: str) -> bool:
        """Applies one of FAULTS. Returns False if there is no new file to damage yet."""
        folder, damage = FAULTS[fault]
        # There may be no file yet, and a heartbeat file is soon replaced.
        with suppress(FileNotFoundError, ValueError):
            paths = self._store.glob(f"{folder}/{JOB}/*")
            newest = max(paths, key=lambda path: path.stat().st_mtime)
            if newest in self._damaged_files:
                return False
            if folder == "events":
                self._destroyed_steps |= _steps_in([newest])
            damage(newest)
            if newest.exists():
                self._damaged_files.add(newest)
            return True
        return False

    def count_unexplained(self, step_count: int) -> int:
        """Counts the job's steps that are not stored, and were in no damaged file."""
        intact_files = set(self._store.glob(f"events/{JOB}/*")) - self._damaged_files
        missing_steps = set(range(step_count)) - _steps_in(intact_files)
        return len(missing_steps - self._destroyed_steps)


def _steps_in(paths: Collection[Path]) -> set[int]:
    if not paths:
        return set()
    query = "SELECT step FROM read_parquet($files) WHERE name = 'step'"
    with duckdb.connect() as database:
        rows = database.execute(query, {"files": [str(path) for path in paths]}).fetchall()
    return {step for (step,) in rows}
