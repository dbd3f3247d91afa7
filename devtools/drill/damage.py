"""Damages the stored files of a second job, which must cost it those files and no more."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from devtools.drill.store import Store

JOB = "victim"
# By the fault's name: the store's folder whose newest file is damaged, and what is left of it.
FAULTS: dict[str, tuple[str, Callable[[bytes], bytes | None]]] = {
    "cut": ("events", lambda content: content[:1000]),
    "remove": ("events", lambda content: None),
    "empty": ("streams", lambda content: b""),
}


class FileDamager:
    """Damages the job's files, and remembers which steps that has destroyed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._damaged_paths: set[str] = set()  # those that the fault has not removed
        self._destroyed_steps: set[int] = set()

    def damage_newest_file(self, fault: str) -> bool:
        """Applies one of FAULTS. Returns False if there is no new file to damage yet."""
        folder, damage = FAULTS[fault]
        written_seconds = self._store.written_seconds(f"{folder}/{JOB}")
        newest = max(written_seconds, key=written_seconds.__getitem__, default=None)
        if not newest or newest in self._damaged_paths:
            return False
        with suppress(FileNotFoundError):  # A heartbeat file is soon replaced.
            content = self._store.read(newest)
            if folder == "events":
                self._destroyed_steps |= _steps_in(content)
            self._store.overwrite(newest, damage(content))
            if damage(content) is not None:
                self._damaged_paths.add(newest)
            return True
        return False

    def count_unexplained(self, final_store: Path, step_count: int) -> int:
        """Counts the job's steps that are not stored, and were in no damaged file."""
        missing_steps = set(range(step_count)) - self._destroyed_steps
        for path in final_store.glob(f"events/{JOB}/*"):
            if path.relative_to(final_store).as_posix() not in self._damaged_paths:
                missing_steps -= _steps_in(path.read_bytes())
        return len(missing_steps)


def _steps_in(content: bytes) -> set[int]:
    # A thread of Arrow's that still holds Python's bytes as the drill exits would abort it.
    parquet = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False)
    rows = parquet.read(["name", "step"], use_threads=False).to_pylist()
    return {row["step"] for row in rows if row["name"] == "step"}
