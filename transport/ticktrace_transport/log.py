"""What the pipeline needs from a log. One contract suite holds both back ends to this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ticktrace_schemas import codec
from ticktrace_schemas.errors import BadRecord, RetryLater
from ticktrace_schemas.messages import Message
from ticktrace_schemas.topics import Topic

POLL_BYTES, POLL_RECORDS = 8 << 20, 4000  # A poll stops soon after either, whatever is waiting.


class MissingTopic(RetryLater):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"topic {name} does not exist, or this user has no ACL on it;"
            " run `ticktrace topics create`"
        )


class LogReplaced(RetryLater):
    """The log was removed, and a new one has its place. No offset of the old one holds."""


class Entry(NamedTuple):
    topic: Topic
    partition: int
    value: bytes
    key: bytes | None = None


class Record(NamedTuple):
    partition: int
    offset: int
    time_ms: int  # Unix, when the log appended it
    value: bytes
    fault: str = ""  # why the log could not expand it; the value is then as it is stored

    def decode(self, topic: Topic) -> Message:
        if self.fault:
            raise BadRecord(self.fault)
        return codec.decode(topic, self.value)


class Checkpoint(NamedTuple):
    offset: int  # where a successor starts to read
    progress: int  # the first offset that no worker has handled; above `offset` while state is held


@dataclass
class Polled:
    """In the order that they happened. A partition may be both revoked and assigned."""

    revoked: list[int] = field(default_factory=list)
    assigned: dict[int, Checkpoint] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)


class Consumer(Protocol):
    """For one thread."""

    def poll(self, timeout: float) -> Polled:
        """Waits up to `timeout` seconds for records, and longer while a group is forming."""

    def end(self, partition: int) -> int:
        """The partition's end as the last poll saw it. Never blocks."""

    def commit(self, checkpoints: Mapping[int, Checkpoint]) -> None:
        """Raises RetryLater if the log is away or the partitions have gone to another member."""

    def close(self) -> None:
        """Hands the partitions back."""


class Log(Protocol):
    """For one thread. Calls block for a bounded time, then raise RetryLater; none needs cleanup."""

    def create_topics(self, partitions: int | None, replicas: int | None) -> list[Topic]:
        """Creates those that are missing, and lists them. None takes the back end's default."""

    def misconfigurations(self, topics: Sequence[Topic] = tuple(Topic)) -> list[str]:
        """Settings of the topics that the pipeline cannot rely on, each with its fix."""

    def partitions(self, topic: Topic) -> int: ...

    def bounds(self, topic: Topic) -> list[range]:
        """The offsets that each partition holds."""

    def append(self, entries: Sequence[Entry]) -> None:
        """Returns when all are acknowledged, in order. After a failure some may be there."""

    def checkpoints(self, group: str, topic: Topic) -> list[Checkpoint]:
        """The group's commit for each partition; zeros where it has made none."""

    def join(self, group: str, topic: Topic) -> Consumer:
        """Shares the topic's partitions with the group's other members."""

    def read(self, topic: Topic, offsets: Sequence[int]) -> Consumer:
        """Reads every partition from these offsets, outside any group."""

    def close(self) -> None: ...
