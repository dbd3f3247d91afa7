"""What the pipeline needs from a log. One contract suite holds both back ends to this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ticktrace_schemas import codec
from ticktrace_schemas.errors import BadRecord, RetryLater
from ticktrace_schemas.messages import Message
from ticktrace_schemas.topics import Topic

# A poll stops soon after it has reached either, however much is waiting.
MAX_POLL_BYTES = 8 << 20
MAX_POLL_RECORDS = 4000


class MissingTopic(RetryLater):
    """The broker shows no topic of this name to this user."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"topic {name} does not exist, or this user has no ACL on it;"
            " run `ticktrace topics create`"
        )


class LogReplaced(RetryLater):
    """The log was removed, and a new one has its place. No offset of the old one holds."""


class LogEntry(NamedTuple):
    """An encoded message that is to be appended to a partition."""

    topic: Topic
    partition: int
    value: bytes
    key: bytes | None = None


class Record(NamedTuple):
    """An encoded message that has been read from a partition."""

    partition: int
    offset: int
    time_ms: int  # Unix, when the log appended it
    value: bytes
    fault: str = ""  # why the log could not expand it; the value is then as it is stored
    key: bytes = b""

    def decode(self, topic: Topic) -> Message:
        """Returns the message. Raises BadRecord if the record cannot be read."""
        if self.fault:
            raise BadRecord(self.fault)
        return codec.decode(topic, self.value)


class Checkpoint(NamedTuple):
    """What a group commits for one partition."""

    offset: int  # where a successor starts to read
    progress: int  # the first offset that no worker has handled; above `offset` while state is held


@dataclass
class PollResult:
    """What one poll brought, with the fields in the order in which they happened.

    A partition may be both revoked and assigned.
    """

    revoked: list[int] = field(default_factory=list)
    assigned: dict[int, Checkpoint] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)


class Consumer(Protocol):
    """Reads the partitions of one topic. Use it from one thread."""

    def poll(self, timeout: float) -> PollResult:
        """Waits up to `timeout` seconds for records, and longer while a group is forming."""

    def seek(self, partition: int, offset: int) -> None:
        """Makes the next poll read one of its partitions from this offset."""

    def end(self, partition: int) -> int:
        """Returns the partition's end offset as the last poll saw it. Never blocks."""

    def commit(self, checkpoints: Mapping[int, Checkpoint]) -> None:
        """Stores the group's checkpoints for these partitions.

        Raises RetryLater if the log is away, or if the partitions have gone to another member.
        """

    def close(self) -> None:
        """Hands the partitions back to the group."""


class Log(Protocol):
    """Topics of partitions of records. Use it from one thread.

    A call blocks for a bounded time and then raises RetryLater. It can simply be made again.
    """

    def create_topics(self, partitions: int | None, replicas: int | None) -> list[Topic]:
        """Creates the topics that are missing, and returns them. None is the back end's default."""

    def misconfigurations(self, topics: Sequence[Topic] = tuple(Topic)) -> list[str]:
        """Describes each setting of the topics that the pipeline cannot rely on, with its fix."""

    def partitions(self, topic: Topic) -> int:
        """Returns how many partitions a topic has."""

    def bounds(self, topic: Topic) -> list[range]:
        """Returns the offsets that each partition holds."""

    def append(self, entries: Sequence[LogEntry]) -> None:
        """Appends entries in order, and returns when all are acknowledged.

        After a failure, some of them may be in the log.
        """

    def checkpoints(self, group: str, topic: Topic) -> list[Checkpoint]:
        """Returns the group's commit for each partition, with zeros where it has made none."""

    def join(self, group: str, topic: Topic) -> Consumer:
        """Returns a consumer that shares the topic's partitions with the group's other members."""

    def read(self, topic: Topic, offsets: Sequence[int], is_quiet: bool = False) -> Consumer:
        """Returns a consumer of every partition from these offsets, outside any group.

        With `is_quiet` it costs little to wait long for rare records, and takes longer to close.
        """

    def close(self) -> None:
        """Closes the log's connections. A later call opens them again."""
