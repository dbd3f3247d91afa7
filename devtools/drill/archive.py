"""Copies the job's data files as they appear, so that what has expired can still be counted."""

import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from devtools.drill.store import Store

_TABLES = ("events", "steps")
_NAME = re.compile(r"(\d+)-(?:(\d+|expired)-)?(\d+)\.parquet")
_CLOCK_SLACK_SECONDS = 1


class _Commits(NamedTuple):
    """What a file stands for, by its name as the docs give it. An expiry's mark begins at 0."""

    partition: int
    first: int
    last: int

    @classmethod
    def of(cls, path: str | Path) -> "_Commits":
        match = _NAME.fullmatch(Path(path).name)
        assert match, path
        partition, first, last = match.groups()
        return cls(int(partition), 0 if first == "expired" else int(first or last), int(last))

    def includes(self, other: "_Commits") -> bool:
        is_within = self.first <= other.first and other.last <= self.last
        return self.partition == other.partition and is_within and self != other


class Archive:
    """It also counts what compaction and retention have done."""

    def __init__(self, store: Store, job: str, folder: Path, retention_seconds: float) -> None:
        self.merges = 0
        self.expiries = 0
        self.early_expiries = 0  # of commits that were younger than the retention
        self._store = store
        self._job = job
        self._folder = folder
        self._retention_seconds = retention_seconds
        self._written_seconds: dict[tuple[str, _Commits], float] = {}  # by table and file

    def copy_until(self, is_over: threading.Event) -> None:
        """Looks for new files twice a second."""
        while not is_over.wait(0.5):
            for table in _TABLES:
                for path, seconds in self._store.written_seconds(f"{table}/{self._job}").items():
                    if (table, _Commits.of(path)) not in self._written_seconds:
                        self._take(table, path, seconds)

    def all_files(self, final_store: Path, table: str) -> list[str]:
        """Every file that the documented query reads, and the copies of the commits before them."""
        stored = list(final_store.glob(f"{table}/{self._job}/*.parquet"))
        live = [commits for commits in map(_Commits.of, stored) if commits.first]
        copies = {_Commits.of(path): path for path in self._folder.glob(f"{table}/*")}
        expired = [
            path
            for commits, path in copies.items()
            if all(
                commits.last < each.first for each in live if each.partition == commits.partition
            )
            if not any(other.includes(commits) for other in copies)
        ]
        return list(map(str, stored + expired))

    def _take(self, table: str, path: str, seconds: float) -> None:
        commits = _Commits.of(path)
        if commits.first:
            with suppress(FileNotFoundError):  # Then the file that replaces it is copied.
                content = self._store.read(path)
                (self._folder / table).mkdir(parents=True, exist_ok=True)
                (self._folder / table / Path(path).name).write_bytes(content)
            self.merges += commits.first < commits.last
        else:
            self.expiries += 1
            last_commit = commits._replace(first=commits.last)
            age_seconds = time.time() - self._written_seconds.get((table, last_commit), 0)
            self.early_expiries += age_seconds < self._retention_seconds - _CLOCK_SLACK_SECONDS
        self._written_seconds[table, commits] = seconds
