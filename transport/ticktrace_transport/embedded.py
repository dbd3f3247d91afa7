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
    MAX_POLL_BYTES,
    MAX_POLL_RECORDS,
    Checkpoint,
    LogEntry,
    LogReplaced,
    PollResult,
    Record,
)
from ticktrace_transport.one_host import STALE_SECONDS, HostPresence

FORMAT_VERSION = 1
_POLL_INTERVAL_SECONDS = 0.02
_QUIET_POLL_INTERVAL_SECONDS = 0.3
_RENEW_INTERVAL_SECONDS = 5
_TRIM_INTERVAL_SECONDS = 60
_BUSY_TIMEOUT_SECONDS = 30
_COMMITTED_RETENTION_MS = 10 * 60_000
_CONTROL_RETENTION_MS = 7 * 86_400_000
_TABLES = (
    "CREATE TABLE partitions (topic TEXT, part INTEGER, next INTEGER, PRIMARY KEY (topic, part))",
    "CREATE TABLE records (topic TEXT, part INTEGER, offset INTEGER, time_ms INTEGER, key BLOB,"
    " zstd BLOB, PRIMARY KEY (topic, part, offset))",
    "CREATE TABLE commits (grp TEXT, topic TEXT, part INTEGER, offset INTEGER, progress INTEGER,"
    " PRIMARY KEY (grp, topic, part))",
)


class EmbeddedLog:
    """A Log in the file `HOME/log/PREFIX.sqlite`. The file and its topics are made on first use."""

    def __init__(self, home: Path, prefix: str) -> None:
        self.path = home / "log" / f"{prefix}.sqlite"
        self._home = home
        self._compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self._connection: sqlite3.Connection | None = None
        self._inode = 0  # of the file that was last opened
        self._generation = 0
        self._presence: HostPresence | None = None
        self._renewed_at = 0.0
        self._next_trim_at = 0.0

    def create_topics(self, partitions: int | None, replicas: int | None) -> list[Topic]:
        """Creates the missing topics, by default with one partition, and returns them."""
        with self._transaction():
            existing = {topic for (topic,) in self.query("SELECT topic FROM partitions")}
            missing = [topic for topic in Topic if topic not in existing]
            sql = "INSERT INTO partitions (topic, part, next) VALUES (?, ?, 0)"
            for topic in missing:
                count = 1 if topic in (Topic.CONTROL, Topic.DEAD_LETTERS) else partitions or 1
                for partition in range(count):
                    self.query(sql, topic, partition)
        return missing

    def misconfigurations(self, topics: Sequence[Topic] = tuple(Topic)) -> list[str]:
        """Returns none, because these topics have no settings."""
        return []

    def partitions(self, topic: Topic) -> int:
        """Returns how many partitions a topic has."""
        return len(self.end_offsets(topic))

    def end_offsets(self, topic: Topic) -> list[int]:
        """Returns the next offset of each partition. Creates the topics if they are missing."""
        sql = "SELECT next FROM partitions WHERE topic = ? ORDER BY part"
        rows = self.query(sql, topic)
        if not rows:
            self.create_topics(partitions=None, replicas=None)
            rows = self.query(sql, topic)
        return [end for (end,) in rows]

    def bounds(self, topic: Topic) -> list[range]:
        """Returns the offsets that each partition holds."""
        sql = "SELECT coalesce(min(offset), ?) FROM records WHERE topic = ? AND part = ?"
        bounds = []
        for partition, end in enumerate(self.end_offsets(topic)):
            ((start,),) = self.query(sql, end, topic, partition)
            bounds.append(range(start, end))
        return bounds

    def append(self, entries: Sequence[LogEntry]) -> None:
        """Appends the entries in one transaction."""
        if not entries:
            return
        self.check_generation()
        self.end_offsets(entries[0].topic)  # This creates the topics of a new file.
        values = [self._compressor.compress(entry.value) for entry in entries]
        where = "WHERE topic = ? AND part = ?"
        insert = (
            "INSERT INTO records (topic, part, offset, time_ms, key, zstd)"
            " VALUES (?, ?, ?, ?, ?, ?)"
        )
        with self._transaction():
            now_ms = _now_ms()
            for (topic, partition, _, key), value in zip(entries, values, strict=True):
                self.query(f"UPDATE partitions SET next = next + 1 {where}", topic, partition)
                ((end,),) = self.query(f"SELECT next FROM partitions {where}", topic, partition)
                self.query(insert, topic, partition, end - 1, now_ms, key, value)

    def checkpoints(self, group: str, topic: Topic) -> list[Checkpoint]:
        """Returns the group's commit for each partition, with zeros where it has made none."""
        checkpoints = [Checkpoint(offset=0, progress=0)] * self.partitions(topic)
        sql = "SELECT part, offset, progress FROM commits WHERE grp = ? AND topic = ?"
        for partition, offset, progress in self.query(sql, group, topic):
            checkpoints[partition] = Checkpoint(offset, progress)
        return checkpoints

    def join(self, group: str, topic: Topic) -> "_EmbeddedConsumer":
        """Returns a consumer that takes each partition which no other member has locked."""
        return _EmbeddedConsumer(self, topic, group, positions={})

    def read(
        self, topic: Topic, offsets: Sequence[int], is_quiet: bool = False
    ) -> "_EmbeddedConsumer":
        """Returns a consumer of every partition from these offsets, outside any group."""
        interval_seconds = _QUIET_POLL_INTERVAL_SECONDS if is_quiet else _POLL_INTERVAL_SECONDS
        return _EmbeddedConsumer(self, topic, None, dict(enumerate(offsets)), interval_seconds)

    def close(self) -> None:
        """Closes the file, and lets other hosts use it. The next call opens it again."""
        if self._connection:
            self._connection.close()
            self._connection = None
        if self._presence:
            self._presence.withdraw()
            self._presence = None

    def commit(self, group: str, topic: Topic, checkpoints: Mapping[int, Checkpoint]) -> None:
        """Stores a group's checkpoints, and now and then deletes the records that are done with."""
        sql = (
            "INSERT OR REPLACE INTO commits (grp, topic, part, offset, progress)"
            " VALUES (?, ?, ?, ?, ?)"
        )
        with self._transaction():
            for partition, (offset, progress) in checkpoints.items():
                self.query(sql, group, topic, partition, offset, progress)
            if time.monotonic() >= self._next_trim_at:
                self._trim(topic)
                self._next_trim_at = time.monotonic() + _TRIM_INTERVAL_SECONDS

    def fetch(
        self, topic: Topic, partition: int, offset: int, max_bytes: int = MAX_POLL_BYTES
    ) -> list[Record]:
        """Returns a partition's records from an offset, up to the one that reaches `max_bytes`."""
        sql = (
            "SELECT offset, time_ms, key, zstd FROM records"
            " WHERE topic = ? AND part = ? AND offset >= ? ORDER BY offset LIMIT ?"
        )
        records = []
        size = 0
        with self._translated_errors():
            cursor = self._open().execute(sql, (topic, partition, offset, MAX_POLL_RECORDS))
            for record_offset, time_ms, key, compressed in cursor:
                place = partition, record_offset, time_ms
                try:
                    record = Record(*place, expand("zstd", compressed), key=key or b"")
                except BadRecord as error:
                    record = Record(*place, compressed, str(error))
                records.append(record)
                size += len(record.value)
                if size >= max_bytes:
                    break
            cursor.close()
        return records

    def try_lock(self, group: str, partition: int) -> int | None:
        """Locks a partition for a group's member. Returns the descriptor, or None if it is taken.

        The kernel drops the lock with its process, so a standby takes over at once.
        """
        with self._translated_errors():
            path = self.path.with_suffix(f".{group}.{partition}.lock")
            fd = Access.of(self._home).open(path)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return None
        return fd

    def query(self, sql: str, *parameters: object) -> list[Any]:
        """Runs one SQL statement, and returns its rows."""
        with self._translated_errors():
            return self._open().execute(sql, parameters).fetchall()

    def check_generation(self) -> int:
        """Closes the file if it has been removed, and returns how often that has happened.

        Whatever was written to a removed file would be lost.
        """
        with self._translated_errors():
            if self._inode and not (self.path.exists() and self.path.stat().st_ino == self._inode):
                self.close()
                self._inode = 0
                self._generation += 1
        return self._generation

    def _trim(self, topic: Topic) -> None:
        """Deletes old records, but only once every group is done with them, however late."""
        now_ms = _now_ms()
        # `timeline` has two groups, and the trace sink may not have made its first commit yet.
        lowest_commits = (
            "SELECT part, min(offset) FROM commits WHERE topic = ? GROUP BY part"
            " HAVING max(grp != 'summarize')"
        )
        delete = "DELETE FROM records WHERE topic = ? AND part = ? AND offset < ? AND time_ms < ?"
        for partition, offset in self.query(lowest_commits, topic):
            self.query(delete, topic, partition, offset, now_ms - _COMMITTED_RETENTION_MS)
        # Nobody commits `control`, so its records go by age alone.
        delete_by_age = "DELETE FROM records WHERE topic = ? AND time_ms < ?"
        self.query(delete_by_age, Topic.CONTROL, now_ms - _CONTROL_RETENTION_MS)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._translated_errors(), self._open() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        """Turns an error that may pass into RetryLater, and a damaged file's into BadInput."""
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise RetryLater(f"{self.path}: {error}") from error
        except sqlite3.DatabaseError as error:
            raise BadInput(f"{self.path}: {error}") from error

    def _open(self) -> sqlite3.Connection:
        """Returns the connection, once it is sure that this host may still use the file."""
        if self._connection and self._connection.in_transaction:
            return self._connection
        seconds_since_renewal = time.monotonic() - self._renewed_at
        is_renewal_due = seconds_since_renewal >= _RENEW_INTERVAL_SECONDS
        if is_renewal_due:
            self.check_generation()
        if seconds_since_renewal >= STALE_SECONDS - _RENEW_INTERVAL_SECONDS:
            self.close()  # Another host may have used the file in the meantime.
        if is_renewal_due or not self._presence:
            self._renew_presence()
        if self._connection is None:
            access = Access.of(self._home)
            # SQLite does not wait for other connections while it switches a new file to WAL.
            with open(access.open(self.path.with_suffix(".lock"))) as setup_lock:
                fcntl.flock(setup_lock, fcntl.LOCK_EX)
                if not self.path.exists():  # SQLite gives its other files this one's mode.
                    os.close(access.open(self.path))
                connection = self._connect()
                self._inode = self.path.stat().st_ino
                self._connection = connection
        return self._connection

    def _renew_presence(self) -> None:
        if self._presence is None:
            self._presence = HostPresence(self.path, self._home)
        try:
            self._presence.renew()
        except BaseException:
            self.close()
            raise
        self._renewed_at = time.monotonic()

    def _connect(self) -> sqlite3.Connection:
        """Connects to the file, and creates its tables if it is new."""
        connection = sqlite3.connect(
            self.path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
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


class _EmbeddedConsumer:
    """A Consumer of the embedded log. In a group, it keeps each partition until it is closed."""

    def __init__(
        self,
        log: EmbeddedLog,
        topic: Topic,
        group: str | None,
        positions: dict[int, int],
        poll_interval_seconds: float = _POLL_INTERVAL_SECONDS,
    ) -> None:
        self._poll_interval_seconds = poll_interval_seconds
        self._log = log
        self._topic = topic
        self._group = group
        self._positions = positions  # the next offset to read, by partition
        self._newly_assigned = {
            partition: Checkpoint(offset, progress=offset)
            for partition, offset in positions.items()
        }
        self._generation = log.check_generation()
        self._end_offsets: list[int] = []
        self._lock_fds: dict[int, int] = {}  # by partition

    def poll(self, timeout: float) -> PollResult:
        deadline = time.monotonic() + timeout
        while True:
            self._raise_if_replaced()
            self._end_offsets = self._log.end_offsets(self._topic)
            self._take_free_partitions()
            records = self._fetch()
            if records or self._newly_assigned or time.monotonic() >= deadline:
                break
            time.sleep(self._poll_interval_seconds)
        for record in records:
            self._positions[record.partition] = record.offset + 1
        result = PollResult(assigned=self._newly_assigned, records=records)
        self._newly_assigned = {}
        return result

    def seek(self, partition: int, offset: int) -> None:
        self._positions[partition] = offset

    def end(self, partition: int) -> int:
        return self._end_offsets[partition]

    def commit(self, checkpoints: Mapping[int, Checkpoint]) -> None:
        assert self._group is not None
        self._raise_if_replaced()
        self._log.commit(self._group, self._topic, checkpoints)

    def close(self) -> None:
        while self._lock_fds:
            _, fd = self._lock_fds.popitem()
            os.close(fd)

    def _fetch(self) -> list[Record]:
        """Reads the partitions that have new records, giving each an equal share of the poll."""
        unread = {
            partition: offset
            for partition, offset in self._positions.items()
            if offset < self._end_offsets[partition]
        }
        records = []
        for partition, offset in unread.items():
            max_bytes = MAX_POLL_BYTES // len(unread)
            records += self._log.fetch(self._topic, partition, offset, max_bytes)
        return records

    def _raise_if_replaced(self) -> None:
        if self._log.check_generation() != self._generation:
            raise LogReplaced(f"{self._log.path} was removed, with the events that were in it")

    def _take_free_partitions(self) -> None:
        if self._group is None:
            return
        for partition in set(range(len(self._end_offsets))) - set(self._positions):
            if partition not in self._lock_fds:
                fd = self._log.try_lock(self._group, partition)
                if fd is None:
                    continue
                self._lock_fds[partition] = fd
            checkpoint = self._log.checkpoints(self._group, self._topic)[partition]
            self._newly_assigned[partition] = checkpoint
            self._positions[partition] = checkpoint.offset


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
