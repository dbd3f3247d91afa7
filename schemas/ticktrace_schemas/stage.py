"""What a processor or a sink is: records in, records out. Only the worker loop sees the log."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ticktrace_schemas.messages import Message
from ticktrace_schemas.metrics import Sample
from ticktrace_schemas.topics import Topic


@dataclass(slots=True)
class Delivery:
    """A decoded message for a stage, and where it was read."""

    partition: int
    offset: int
    time_ms: int  # Unix, by the log's clock when it appended the record
    message: Message
    is_repeat: bool = False  # It is read again to rebuild state: an earlier worker has handled it.


@dataclass(slots=True)
class Output:
    """A message that a stage wants appended to the log."""

    topic: Topic
    partition: int
    message: Message
    key: bytes | None = None


class Stage:
    """A processor or a sink, which a worker feeds with the records of one topic.

    The worker calls it from one thread, and commits nothing until the log has acknowledged the
    outputs. A subclass sets the first two attributes and implements `process`.
    """

    # Its name in metrics and dead letters, which is also the name of its consumer group.
    name: ClassVar[str]
    # The topic that it reads.
    topic: ClassVar[Topic]
    # With None, replicas share the partitions and commit. With a number, each replica reads every
    # partition, from that many records before its end, and commits nothing.
    lookback_records: ClassVar[int | None] = None
    # A group that has never committed begins so many records before the end, unless it drains.
    first_lookback_records: ClassVar[int | None] = None
    # Of the stages that read one topic, one makes a dead letter of a record that cannot be read.
    writes_dead_letters: ClassVar[bool] = True
    # Of the replicas that name the same lease, one is active at a time, once it has read back.
    lease_name: str | None = None
    # Whether this replica is the active one. The worker sets it before it calls `samples`.
    is_active = True

    def process(self, deliveries: Sequence[Delivery]) -> list[Output]:
        """Handles records, which are in order within each partition.

        It may raise BadRecord, but only before it changes any state. The worker then delivers the
        same records in smaller groups, until it has found the bad one.
        """
        raise NotImplementedError

    def poll(self) -> list[Output]:
        """Does the work that is due, after every read of the log. May raise RetryLater."""
        return []

    def drain(self) -> list[Output]:
        """Finishes what can be finished without waiting, because the input is complete."""
        return []

    def close(self) -> list[Output]:
        """Makes durable what it can, before the worker's consumer ends. May raise RetryLater.

        If the worker replaces a broken consumer, the stage is used and closed again.
        """
        return []

    def oldest_held_offset(self, partition: int) -> int | None:
        """Returns the oldest offset that a successor has to read again, or None for none."""
        return None

    def revoke(self, partition: int) -> None:
        """Forgets a partition. Its next owner starts from the last commit."""

    def samples(self) -> Iterable[Sample]:
        """Returns the stage's own metrics. It is called from another thread."""
        return ()
