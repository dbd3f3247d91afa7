"""The records that are not batches. Their `.avsc` files describe each field."""

from dataclasses import dataclass
from typing import TypeAlias

from ticktrace_schemas.batch import Batch
from ticktrace_schemas.packing import Packed

EVERY_JOB = ""


@dataclass(frozen=True, slots=True)
class Flush:
    id: str
    job: str
    part: int
    parts: int


@dataclass(frozen=True, slots=True)
class Flushed:
    id: str
    job: str
    partition: int


@dataclass(frozen=True, slots=True)
class Tick:
    pass


@dataclass(frozen=True, slots=True)
class DeadLetter:
    topic: str
    partition: int
    offset: int
    stage: str
    reason: str
    value: bytes


Message: TypeAlias = Batch | Packed | Flush | Flushed | Tick | DeadLetter


class FlushCount:
    """Tells when a partition has had a flush from every partition before it."""

    _MOST_WAITING = 4096

    def __init__(self) -> None:
        self._parts: dict[str, set[int]] = {}

    def completes(self, flush: Flush) -> bool:
        parts = self._parts.setdefault(flush.id, set())
        parts.add(flush.part)
        if len(parts) >= flush.parts:
            del self._parts[flush.id]
            return True
        if len(self._parts) > self._MOST_WAITING:
            del self._parts[next(iter(self._parts))]
        return False
