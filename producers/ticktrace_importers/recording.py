"""What an importer makes of one file, and the stream that this becomes."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ticktrace_importers.spool import ZERO_TICK, EventSpool
from ticktrace_importers.steps import StepAssigner
from ticktrace_importers.threads import ThreadTable
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, StringTable
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Array, StreamRole, StreamState

_STREAM_ID_BYTES = 8


class ImportPosition(NamedTuple):
    """How far a file has been imported. If it grows, its stream goes on from here."""

    stream: int
    entries: int  # how many of the format's own units were read: objects, records or lines
    events: int
    flow_ends: int


@dataclass
class ParsedFile:
    """The events of one file, and what is known about their process.

    A format's reader fills it in, and `batches` then turns it into one stream. Close it afterwards.
    """

    rank: int
    host: str = ""
    resume_from: ImportPosition | None = None  # where an earlier import of this file stopped
    spool: EventSpool = field(default_factory=EventSpool)
    threads: ThreadTable = field(default_factory=ThreadTable)
    steps: StepAssigner = field(default_factory=StepAssigner)
    skipped: Counter[str] = field(default_factory=Counter)  # entries left out, by reason
    # A row of ANCHOR, which converts ticks to nanoseconds.
    anchor: dict[str, int] = field(
        default_factory=lambda: {"tick": ZERO_TICK, "rate_ns": 1, "rate_ticks": 1}
    )
    fingerprint: bytes = b""  # what tells this file from others; it goes into the stream's id
    entry_count: int = 0
    origin_ns: int = 0  # the Unix time of the file's time 0
    last_ns: int = 0  # the latest time in the file, counted from the origin
    world_size: int = 0
    is_trainer: bool = False
    fault: str = ""  # what ended the file early, if the events before it are sound
    warning: str = ""  # what had to be repaired in the file

    def __post_init__(self) -> None:
        if self.resume_from:
            self.spool.event_count = self.resume_from.events
            self.spool.flow_end_count = self.resume_from.flow_ends

    def next_entry_is_new(self) -> bool:
        """Counts one more entry of the file, and returns False if an earlier import had it."""
        self.entry_count += 1
        return not self.resume_from or self.entry_count > self.resume_from.entries

    def position(self, job: str, attempt: str) -> ImportPosition:
        """Returns where a later import is to go on. Call it after `batches`."""
        return ImportPosition(
            stream=self._stream_id(job, attempt),
            entries=self.entry_count,
            events=self.spool.event_count,
            flow_ends=self.spool.flow_end_count,
        )

    def batches(self, job: str, attempt: str) -> Iterator[Batch]:
        """Yields the events as raw batches, of which the last reports the stream as finished."""
        stream = {
            "id": self._stream_id(job, attempt),
            "rank": self.rank,
            "world_size": self.world_size,
            "origin_ns": self.origin_ns,
            "seen_ns": self.origin_ns + self.last_ns,
            "started_ns": time.time_ns(),
            "step": rows.NO_STEP,
            "imported": True,
            "role": StreamRole.TRAINER
            if self.is_trainer or self.steps.has_steps
            else StreamRole.WORKER,
        }
        for chunk, string_table in self.spool.chunks():
            strings = StringTable(string_table)
            self.steps.assign(chunk, strings)
            threads = self.extract_threads(chunk, strings)
            events_so_far = int(chunk["index"][-1]) + 1
            is_last = events_so_far == self.spool.event_count
            report = {
                "job": strings(job),
                "attempt": strings(attempt),
                "host": strings(self.host),
                "events": events_so_far,
                "state": StreamState.FINISHED if is_last else StreamState.RUNNING,
            }
            streams = rows.single_row(rows.STREAM, stream | report)
            anchors = rows.single_row(rows.ANCHOR, self.anchor)
            yield Batch(strings.table(), streams, threads, Columns.of(chunk), anchors)

    def extract_threads(self, chunk: Array, strings: StringTable) -> Array:
        """Returns the THREAD rows that a chunk uses, and repoints its `thread` column to them."""
        numbers, positions = np.unique(chunk["thread"], return_inverse=True)
        chunk["thread"] = positions
        return self.threads.to_rows(numbers.tolist(), strings)

    def close(self) -> None:
        self.spool.close()

    def _stream_id(self, job: str, attempt: str) -> int:
        """Derives the id from the file, so that importing it again adds no events to the store."""
        if self.resume_from:
            return self.resume_from.stream
        identity = repr((job.encode(), attempt.encode(), self.rank)).encode()
        digest = hashlib.sha256(identity + self.fingerprint).digest()
        return int.from_bytes(digest[:_STREAM_ID_BYTES])
