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
class CaptureRequest:
    id: str
    job: str
    streams: list[str]
    lifetime_ms: int
    settings: str


@dataclass(frozen=True, slots=True)
class Tick:
    pass


@dataclass(frozen=True, slots=True)
class Sweep:
    partition: int
    offset: int
    part: int = 0
    parts: int = 1

    @property
    def id(self) -> str:
        return f"sweep {self.offset}"


@dataclass(frozen=True, slots=True)
class DeadLetter:
    topic: str
    partition: int
    offset: int
    stage: str
    reason: str
    value: bytes


# Each vouches for all that came before it, so a stage passes it on behind its data.
Barrier: TypeAlias = Flush | Sweep
Message: TypeAlias = Batch | Packed | Barrier | Flushed | CaptureRequest | Tick | DeadLetter


class Barriers:
    """Tells when a partition has had a barrier from every partition before it."""

    _MOST_WAITING = 4096

    def __init__(self) -> None:
        self._parts: dict[str, set[int]] = {}

    def completes(self, barrier: Barrier) -> bool:
        parts = self._parts.setdefault(barrier.id, set())
        parts.add(barrier.part)
        if len(parts) >= barrier.parts:
            del self._parts[barrier.id]
            return True
        if len(self._parts) > self._MOST_WAITING:
            del self._parts[next(iter(self._parts))]
        return False
