"""The log in one SQLite file, for one machine. A worker owns a partition by a file lock."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zstandard

from ticktrace_schemas.access import Access
from ticktrace_schemas.errors import BadInput, BadRecord, RetryLater
from ticktrace_schemas.topics import Topic
from ticktrace_transport.expansion import expand
from ticktrace_transport.log import (
    POLL_BYTES,
    POLL_RECORDS,
    Checkpoint,
    Entry,
    LogReplaced,
    Polled,
    Record,
)
from ticktrace_transport.one_host import STALE_SECONDS, Presence

FORMAT_VERSION = 1
_POLL_SECONDS = 0.02
_RENEW_SECONDS = 5
_KEEP_COMMITTED_MS, _KEEP_OTHER_MS, _TRIM_SECONDS = 10 * 60_000, 7 * 86_400_000, 60
_TABLES = (
    "CREATE TABLE partitions (topic TEXT, part INTEGER, next INTEGER, PRIMARY KEY (topic, part))",
    "CREATE TABLE records (topic TEXT, part INTEGER, offset INTEGER, time_ms INTEGER, key BLOB,"
    " zstd BLOB, PRIMARY KEY (topic, part, offset))",
    "CREATE TABLE commits (grp TEXT, topic TEXT, part INTEGER, offset INTEGER, progress INTEGER,"
    " PRIMARY KEY (grp, topic, part))",
)


class EmbeddedLog:
    def __init__(self, home: Path, prefix: str) -> None:
        self._home = home
        self.path = home / "log" / f"{prefix}.sqlite"
        self._generation = 0
        self._connection: sqlite3.Connection | None = None
        self._presence: Presence | None = None
        self._renewed_at = 0.0
        self._compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self._trim_at, self._inode = 0.0, 0

    def create_topics(self, partitions: int | None, replicas: int | None) -> list[Topic]:
        with self._transaction():
            known = {topic for (topic,) in self.query("SELECT topic FROM partitions")}
            missing = [topic for topic in Topic if topic not in known]
            for topic in missing:
                single = topic in (Topic.CONTROL, Topic.DEAD_LETTERS)
                for part in range(1 if single else partitions or 1):
                    self.query(
                        "INSERT INTO partitions (topic, part, next) VALUES (?, ?, 0)", topic, part
                    )
        return missing

    def misconfigurations(self, topics: Sequence[Topic] = tuple(Topic)) -> list[str]:
        return []

    def partitions(self, topic: Topic) -> int:
        return len(self.ends(topic))

    def ends(self, topic: Topic) -> list[int]:
        sql = "SELECT next FROM partitions WHERE topic = ? ORDER BY part"
        if not (found := self.query(sql, topic)):
            self.create_topics(None, None)
        return [end for (end,) in found or self.query(sql, topic)]

    def bounds(self, topic: Topic) -> list[range]:
        sql = "SELECT coalesce(min(offset), ?) FROM records WHERE topic = ? AND part = ?"
        return [
            range(self.query(sql, end, topic, part)[0][0], end)
            for part, end in enumerate(self.ends(topic))
        ]

    def append(self, entries: Sequence[Entry]) -> None:
        if not entries:
            return
        self.generation()
        self.ends(entries[0].topic)
        values = [self._compressor.compress(entry.value) for entry in entries]
        with self._transaction():
            now_ms = time.time_ns() // 1_000_000
            for (topic, part, _, key), value in zip(entries, values, strict=True):
                where = "WHERE topic = ? AND part = ?"
                self.query(f"UPDATE partitions SET next = next + 1 {where}", topic, part)
                ((end,),) = self.query(f"SELECT next FROM partitions {where}", topic, part)
                self.query(
                    "INSERT INTO records (topic, part, offset, time_ms, key, zstd)"
                    " VALUES (?, ?, ?, ?, ?, ?)",
                    *(topic, part, end - 1, now_ms, key, value),
                )

    def checkpoints(self, group: str, topic: Topic) -> list[Checkpoint]:
        found = [Checkpoint(0, 0)] * self.partitions(topic)
        sql = "SELECT part, offset, progress FROM commits WHERE grp = ? AND topic = ?"
        for part, offset, progress in self.query(sql, group, topic):
            found[part] = Checkpoint(offset, progress)
        return found

    def join(self, group: str, topic: Topic) -> "_Consumer":
        return _Consumer(self, topic, group, {})

    def read(self, topic: Topic, offsets: Sequence[int]) -> "_Consumer":
        return _Consumer(self, topic, None, dict(enumerate(offsets)))

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
        if self._presence:
            self._presence.withdraw()
            self._presence = None

    def commit(self, group: str, topic: Topic, checkpoints: Mapping[int, Checkpoint]) -> None:
        with self._transaction():
            for part, checkpoint in checkpoints.items():
                self.query(
                    "INSERT OR REPLACE INTO commits (grp, topic, part, offset, progress)"
                    " VALUES (?, ?, ?, ?, ?)",
                    *(group, topic, part, *checkpoint),
                )
            if time.monotonic() >= self._trim_at:
                self._trim(topic)
                self._trim_at = time.monotonic() + _TRIM_SECONDS

    def _trim(self, topic: Topic) -> None:
        """A record goes only when every group is done with it, however long that takes."""
        now_ms = time.time_ns() // 1_000_000
        sql = "SELECT part, min(offset) FROM commits WHERE topic = ? GROUP BY part"
        for part, offset in self.query(sql, topic):
            self.query(
                "DELETE FROM records WHERE topic = ? AND part = ? AND offset < ? AND time_ms < ?",
                *(topic, part, offset, now_ms - _KEEP_COMMITTED_MS),
            )
        sql = "DELETE FROM records WHERE topic = ? AND time_ms < ?"
        self.query(sql, Topic.CONTROL, now_ms - _KEEP_OTHER_MS)

    def fetch(
        self, topic: Topic, part: int, offset: int, most_bytes: int = POLL_BYTES
    ) -> list[Record]:
        records, size = [], 0
        sql = (
            "SELECT offset, time_ms, zstd FROM records"
            " WHERE topic = ? AND part = ? AND offset >= ? ORDER BY offset LIMIT ?"
        )
        with self._errors():
            cursor = self._open().execute(sql, (topic, part, offset, POLL_RECORDS))
            for found, time_ms, value in cursor:
                try:
                    records.append(Record(part, found, time_ms, expand("zstd", value)))
                except BadRecord as error:
                    records.append(Record(part, found, time_ms, value, str(error)))
                size += len(records[-1].value)
                if size >= most_bytes:
                    break
            cursor.close()
        return records

    def lock(self, group: str, part: int) -> int | None:
        """The kernel drops the lock with its process, so a standby takes over at once."""
        with self._errors():
            path = self.path.with_suffix(f".{group}.{part}.lock")
            fd = Access.of(self._home).open(path)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return None
        return fd

    def query(self, sql: str, *parameters: object) -> list[Any]:
        with self._errors():
            return self._open().execute(sql, parameters).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._errors(), self._open() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise RetryLater(f"{self.path}: {error}") from error
        except sqlite3.DatabaseError as error:
            raise BadInput(f"{self.path}: {error}") from error

    def generation(self) -> int:
        """Rises when the file is found removed. What was written to that one would be lost."""
        with self._errors():
            if self._inode and not (self.path.exists() and self.path.stat().st_ino == self._inode):
                self.close()
                self._inode = 0
                self._generation += 1
        return self._generation

    def _open(self) -> sqlite3.Connection:
        if self._connection and self._connection.in_transaction:
            return self._connection
        idle_seconds = time.monotonic() - self._renewed_at
        if idle_seconds >= _RENEW_SECONDS:
            self.generation()
        if idle_seconds >= STALE_SECONDS - _RENEW_SECONDS:  # Another host may have had it since.
            self.close()
        if idle_seconds >= _RENEW_SECONDS or not self._presence:
            self._presence = self._presence or Presence(self.path, self._home)
            self._renew(self._presence)
        if self._connection is None:
            access = Access.of(self._home)
            # SQLite does not wait for other connections while it switches a new file to WAL.
            with open(access.open(self.path.with_suffix(".lock"))) as setting_up:
                fcntl.flock(setting_up, fcntl.LOCK_EX)
                if not self.path.exists():  # SQLite gives its other files this one's mode.
                    os.close(access.open(self.path))
                self._connection, self._inode = self._connect(), self.path.stat().st_ino
        return self._connection

    def _renew(self, presence: Presence) -> None:
        try:
            presence.renew()
        except BaseException:
            self.close()
            raise
        self._renewed_at = time.monotonic()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, 30, isolation_level=None, check_same_thread=False)
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            connection.close()
            raise BadInput(f"{self.path}: log format {version} needs a newer ticktrace")
        if version == 0:
            connection.executescript(
                "PRAGMA page_size = 16384; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;"
                f"BEGIN; {';'.join(_TABLES)}; PRAGMA user_version = {FORMAT_VERSION}; COMMIT"
            )
        connection.execute("PRAGMA synchronous = FULL")
        return connection


class _Consumer:
    def __init__(
        self, log: EmbeddedLog, topic: Topic, group: str | None, positions: dict[int, int]
    ) -> None:
        self._log, self._topic, self._group = log, topic, group
        self._positions = positions
        self._assigned = {part: Checkpoint(offset, offset) for part, offset in positions.items()}
        self._generation = log.generation()
        self._ends: list[int] = []
        self._locks: dict[int, int] = {}

    def poll(self, timeout: float) -> Polled:
        deadline = time.monotonic() + timeout
        while True:
            self._check_generation()
            self._ends = self._log.ends(self._topic)
            self._take_free_partitions()
            behind = {n: offset for n, offset in self._positions.items() if offset < self._ends[n]}
            records = [
                record
                for part, offset in behind.items()
                for record in self._log.fetch(self._topic, part, offset, POLL_BYTES // len(behind))
            ]
            if records or self._assigned or time.monotonic() >= deadline:
                self._positions.update((r.partition, r.offset + 1) for r in records)
                assigned, self._assigned = self._assigned, {}
                return Polled([], assigned, records)
            time.sleep(_POLL_SECONDS)

    def _check_generation(self) -> None:
        if self._log.generation() != self._generation:
            raise LogReplaced(f"{self._log.path} was removed, with the events that were in it")

    def _take_free_partitions(self) -> None:
        if self._group is None:
            return
        for part in set(range(len(self._ends))) - set(self._positions):
            if part not in self._locks and (fd := self._log.lock(self._group, part)) is not None:
                self._locks[part] = fd
            if part in self._locks:
                self._assigned[part] = self._log.checkpoints(self._group, self._topic)[part]
                self._positions[part] = self._assigned[part].offset

    def end(self, partition: int) -> int:
        return self._ends[partition]

    def commit(self, checkpoints: Mapping[int, Checkpoint]) -> None:
        assert self._group is not None
        self._check_generation()
        self._log.commit(self._group, self._topic, checkpoints)

    def close(self) -> None:
        while self._locks:
            os.close(self._locks.popitem()[1])
