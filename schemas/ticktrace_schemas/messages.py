"""The records that are not batches. Their `.avsc` files describe each field."""

from dataclasses import dataclass
from typing import TypeAlias

from ticktrace_schemas.batch import Batch
from ticktrace_schemas.incident import Incident
from ticktrace_schemas.packing import PackedBatch
from ticktrace_schemas.summary import Summary

EVERY_JOB = ""  # as the job of a flush


@dataclass(frozen=True, slots=True)
class Flush:
    """Asks every stage to finish what it holds of a job."""

    id: str
    job: str
    part: int
    parts: int


@dataclass(frozen=True, slots=True)
class Flushed:
    """A sink's answer to a flush: one partition's share of the job is in the store."""

    id: str
    job: str
    partition: int


@dataclass(frozen=True, slots=True)
class CaptureRequest:
    """Asks running processes for a capture."""

    id: str
    job: str
    streams: list[str]
    lifetime_ms: int
    settings: str


@dataclass(frozen=True, slots=True)
class Tick:
    """An empty record, which carries the log's append time to an idle partition of `halves`."""


@dataclass(frozen=True, slots=True)
class Sweep:
    """Goes from `pair` through every partition of `raw`, and back.

    Once it is back, no partner of a half below `offset` is still waiting for `convert`.
    """

    partition: int
    offset: int
    part: int = 0
    parts: int = 1

    @property
    def id(self) -> str:
        """What the parts of this sweep have in common, like the id of a flush."""
        return f"sweep {self.offset}"


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A record that a stage could not handle, with where it was read and the reason."""

    topic: str
    partition: int
    offset: int
    stage: str
    reason: str
    value: bytes


# A barrier vouches for all that came before it, so a stage passes it on behind its data.
Barrier: TypeAlias = Flush | Sweep
Message: TypeAlias = (
    Batch
    | PackedBatch
    | Summary
    | Incident
    | Barrier
    | Flushed
    | CaptureRequest
    | Tick
    | DeadLetter
)


class BarrierTracker:
    """Tells when a partition has had a barrier from every partition of the topic before it."""

    _MAX_INCOMPLETE = 4096  # Beyond this, the oldest incomplete barrier is forgotten.

    def __init__(self) -> None:
        self._parts_by_id: dict[str, set[int]] = {}

    def completes(self, barrier: Barrier) -> bool:
        """Counts this part of a barrier, and returns whether it was the last one missing."""
        parts = self._parts_by_id.setdefault(barrier.id, set())
        parts.add(barrier.part)
        if len(parts) >= barrier.parts:
            del self._parts_by_id[barrier.id]
            return True
        if len(self._parts_by_id) > self._MAX_INCOMPLETE:
            oldest_id = next(iter(self._parts_by_id))
            del self._parts_by_id[oldest_id]
        return False
