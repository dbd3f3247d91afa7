"""What an importer makes of one file, and the stream that this becomes."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ticktrace_importers.spool import ZERO_TICK, Rows
from ticktrace_importers.steps import Steps
from ticktrace_importers.threads import Threads
from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch, Strings
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import Array, State


class Position(NamedTuple):
    """How far a file has been imported. If it grows, its stream goes on from here."""

    stream: int
    entries: int  # of the file, by its format's own count
    events: int
    flow_ends: int


@dataclass
class Recording:
    rank: int
    host: str = ""
    before: Position | None = None
    rows: Rows = field(default_factory=Rows)
    threads: Threads = field(default_factory=Threads)
    steps: Steps = field(default_factory=Steps)
    skipped: Counter[str] = field(default_factory=Counter)
    anchor: dict[str, int] = field(
        default_factory=lambda: {"tick": ZERO_TICK, "rate_ns": 1, "rate_ticks": 1}
    )
    content: bytes = b""  # what tells it from other files
    entries: int = 0
    origin_ns: int = 0
    last_ns: int = 0  # from the origin
    world_size: int = 0
    is_trainer: bool = False
    fault: str = ""  # that ends the file early, and leaves what came before it sound
    warning: str = ""  # of what was mended in the file

    def __post_init__(self) -> None:
        if self.before:
            self.rows.count, self.rows.flow_ends = self.before.events, self.before.flow_ends

    def is_new(self) -> bool:
        """Counts one entry."""
        self.entries += 1
        return not self.before or self.entries > self.before.entries

    def stream(self, job: str, attempt: str) -> int:
        identity = repr((job.encode(), attempt.encode(), self.rank)).encode()
        digest = hashlib.sha256(identity + self.content).digest()
        return self.before.stream if self.before else int.from_bytes(digest[:8])

    def batches(self, job: str, attempt: str) -> Iterator[Batch]:
        stream = {
            **{"id": self.stream(job, attempt), "rank": self.rank, "world_size": self.world_size},
            **{"origin_ns": self.origin_ns, "seen_ns": self.origin_ns + self.last_ns},
            **{"started_ns": time.time_ns(), "step": rows.NO_STEP, "imported": True},
            "role": self.is_trainer or bool(self.steps.found),
        }
        for chunk, table in self.rows.chunks():
            strings, count = Strings(table), int(chunk["index"][-1]) + 1
            self.steps.assign(chunk, strings)
            threads = self.threads_of(chunk, strings)
            state = State.FINISHED if count == self.rows.count else State.RUNNING
            names = {"job": strings(job), "attempt": strings(attempt), "host": strings(self.host)}
            row = rows.one(rows.STREAM, stream | names | {"events": count, "state": state})
            anchor = rows.one(rows.ANCHOR, self.anchor)
            yield Batch(strings.table(), row, threads, Columns.of(chunk), anchor)

    def threads_of(self, chunk: Array, strings: Strings) -> Array:
        """The chunk's own table, to which it is made to point."""
        numbers, chunk["thread"] = np.unique(chunk["thread"], return_inverse=True)
        return self.threads.table(numbers.tolist(), strings)

    def close(self) -> None:
        self.rows.close()
