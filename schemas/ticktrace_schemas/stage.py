"""What a processor or a sink is: records in, records out. Only the worker loop sees the log."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ticktrace_schemas.messages import Message
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.topics import Topic


@dataclass(slots=True)
class Delivery:
    partition: int
    offset: int
    time_ms: int  # Unix, by the log's clock when it appended the record
    message: Message
    repeat: bool = False  # Read again to rebuild state: an earlier worker has handled it.


@dataclass(slots=True)
class Output:
    topic: Topic
    partition: int
    message: Message
    key: bytes | None = None


class Stage:
    """Called from one thread. Outputs are acknowledged by the log before anything is committed."""

    stage: ClassVar[str]
    topic: ClassVar[Topic]
    # None: replicas share the partitions and commit. A number: this one reads every partition,
    # from so many records before its end, and commits nothing.
    reads_back: ClassVar[int | None] = None
    # Of the replicas that name the same lease, one is active at a time, once it has read back.
    lease: str | None = None
    active = True

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        """May raise BadRecord, before it changes any state; each record is then given alone."""
        raise NotImplementedError

    def poll(self) -> list[Output]:
        """Work that is due, after every read of the log. May raise RetryLater."""
        return []

    def drain(self) -> list[Output]:
        """The input is complete: finish what can be finished, without waiting for more."""
        return []

    def close(self) -> list[Output]:
        """The last call before a consumer ends. May raise RetryLater."""
        return []

    def held(self, partition: int) -> int | None:
        """The oldest offset that a successor has to read again."""
        return None

    def revoke(self, partition: int) -> None:
        """Forget a partition. Its next owner starts from the last commit."""

    def samples(self) -> Iterable[Sample]:
        """The step's own metrics. Called from another thread."""
        return ()
