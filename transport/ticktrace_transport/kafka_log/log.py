"""Topics, offsets and appends on Kafka."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import kafka
from kafka.admin import ConfigResource, ConfigResourceType
from kafka.errors import MessageSizeTooLargeError, RecordListTooLargeError, TopicAlreadyExistsError

from ticktrace_schemas import codec
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.topics import Topic
from ticktrace_transport.kafka_log.clients import WAIT_MS, Clients
from ticktrace_transport.kafka_log.consumer import Consumer, committed
from ticktrace_transport.log import Checkpoint, Entry, MissingTopic
from ticktrace_transport.security import Security

DEFAULT_PARTITIONS = 8
_MOST_UNACKNOWLEDGED = 16 << 20  # The producer's own queue has no bound.
_LARGEST_REQUEST, _LARGEST_BATCH, _SMALLEST_SPLIT = 2 << 20, 512 << 10, 1024

# Grace and window run on the broker's clock, not on a host's.
_TIMESTAMPS = {"message.timestamp.type": "LogAppendTime"}
_KEEPS_ALL = {"cleanup.policy": "delete"}  # A compacted topic refuses records without a key.
_NEW_TOPIC = _TIMESTAMPS | _KEEPS_ALL | {"compression.type": "producer"}
_SINGLE_PARTITION = {
    Topic.CONTROL: {"cleanup.policy": "compact,delete"},
    Topic.DEAD_LETTERS: {"retention.ms": str(30 * 86_400_000)},
}


class KafkaLog:
    """Connects on first use, and again after a failure."""

    def __init__(
        self, brokers: str, prefix: str, security: Security, session_seconds: float
    ) -> None:
        self._clients, self._prefix = Clients(brokers, security), prefix
        self._session_ms = round(session_seconds * 1000)
        self._producer: Any = None
        self._lookup: Any = None
        self._partitions: dict[Topic, int] = {}
        self._limits: dict[Topic, int] = {}  # learnt from what the broker has refused

    def create_topics(self, partitions: int | None, replicas: int | None) -> list[Topic]:
        # With one copy in sync, an acknowledged record would be lost with a single disk.
        settings = _NEW_TOPIC | ({"min.insync.replicas": "2"} if (replicas or 0) >= 3 else {})
        with self._calling(), self._clients.make(kafka.KafkaAdminClient) as admin:
            known = set(admin.list_topics())
            missing = [topic for topic in Topic if self._name(topic) not in known]
            for topic in missing:
                single = topic in _SINGLE_PARTITION
                wanted = {
                    "num_partitions": 1 if single else partitions or DEFAULT_PARTITIONS,
                    "replication_factor": replicas or -1,
                    "configs": settings | _SINGLE_PARTITION.get(topic, {}),
                }
                with suppress(TopicAlreadyExistsError):
                    admin.create_topics({self._name(topic): wanted})
            admin.wait_for_topics([self._name(topic) for topic in Topic])
        return missing

    def misconfigurations(self, topics: Sequence[Topic] = tuple(Topic)) -> list[str]:
        if not topics:
            return []
        resources = [ConfigResource(ConfigResourceType.TOPIC, self._name(t)) for t in topics]
        with self._calling(), self._clients.make(kafka.KafkaAdminClient) as admin:
            found = admin.describe_configs(resources, config_filter="all").get("topic", {})
        faults = []
        for name, settings in found.items():
            needed = _TIMESTAMPS if name == self._name(Topic.CONTROL) else _TIMESTAMPS | _KEEPS_ALL
            for key, wanted in needed.items():
                if key in settings and settings[key]["value"] != wanted:
                    faults.append(
                        f"topic {name} has {key}={settings[key]['value']}; set it to {wanted}"
                    )
        return faults

    def partitions(self, topic: Topic) -> int:
        if topic not in self._partitions:
            with self._calling():
                lookup, name = self._lookups(), self._name(topic)
                count = name in lookup.topics() and len(lookup.partitions_for_topic(name))
            if not count:
                raise MissingTopic(name)
            self._partitions[topic] = count
        return self._partitions[topic]

    def bounds(self, topic: Topic) -> list[range]:
        parts = self._topic_partitions(topic)
        with self._calling():
            first = self._lookups().beginning_offsets(parts, timeout_ms=WAIT_MS)
            end = self._lookups().end_offsets(parts, timeout_ms=WAIT_MS)
            return [range(first[part], end[part]) for part in parts]

    def append(self, entries: Sequence[Entry]) -> None:
        for topic in {entry.topic for entry in entries}:
            self.partitions(topic)
        while refused := self._append(self._within_limits(entries)):
            limit = len(refused.value) // 2
            if limit < _SMALLEST_SPLIT or limit >= self._limits.get(refused.topic, limit + 1):
                self._limits.clear()
                raise RetryLater(
                    f"topic {self._name(refused.topic)} refuses a record of {len(refused.value)}"
                    " bytes that cannot be split; raise its max.message.bytes"
                )
            self._limits[refused.topic] = limit

    def checkpoints(self, group: str, topic: Topic) -> list[Checkpoint]:
        parts = self._topic_partitions(topic)
        with self._calling(), closing(self._consumer(group)) as consumer:
            return [committed(consumer, part) for part in parts]

    def join(self, group: str, topic: Topic) -> Consumer:
        self.partitions(topic)
        with self._calling():
            return Consumer(self._clients, self._consumer(group), self._name(topic), None)

    def read(self, topic: Topic, offsets: Sequence[int]) -> Consumer:
        with self._calling():
            return Consumer(self._clients, self._consumer(None), self._name(topic), offsets)

    def close(self) -> None:
        producer, lookup, self._producer, self._lookup = self._producer, self._lookup, None, None
        if producer:
            with suppress(RetryLater), self._clients.calling():
                # With undeliverable records queued, close() gives up and leaves its thread running.
                producer._sender.force_close()
                producer.close(timeout=0)
        if lookup:
            with suppress(RetryLater), self._clients.calling():
                lookup.close(timeout_ms=1000)

    def _within_limits(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        for entry in entries:
            if limit := self._limits.get(entry.topic):
                values = codec.split(entry.topic, entry.value, limit)
                yield from (entry._replace(value=value) for value in values)
            else:
                yield entry

    def _append(self, entries: Iterator[Entry]) -> Entry | None:
        """The first entry that the broker finds too large, if any. All are then sent again."""
        sent, size = [], 0
        for entry in entries:
            topic, partition, value, key = entry
            with self._calling():
                future = self._producers().send(self._name(topic), value, key, None, partition)
            sent.append((entry, future))
            size += len(value)
            if size >= _MOST_UNACKNOWLEDGED:
                if refused := self._wait(sent):
                    return refused
                sent, size = [], 0
        return self._wait(sent)

    def _wait(self, sent: list[tuple[Entry, Any]]) -> Entry | None:
        # flush() only logs failures; the futures have them.
        deadline = time.monotonic() + 3 * WAIT_MS / 1000
        with self._calling():
            for entry, future in sent:
                try:
                    future.get(timeout=max(deadline - time.monotonic(), 0.001))
                except (MessageSizeTooLargeError, RecordListTooLargeError):
                    self.close()  # The refusal leaves a gap in the producer's sequence numbers.
                    return entry
        return None

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            with self._clients.calling():
                yield
        except RetryLater:
            self.close()
            raise

    def _name(self, suffix: str) -> str:
        return f"{self._prefix}.{suffix}"

    def _topic_partitions(self, topic: Topic) -> list[Any]:
        return [kafka.TopicPartition(self._name(topic), n) for n in range(self.partitions(topic))]

    def _producers(self) -> Any:
        if self._producer is None:
            self._producer = self._clients.make(
                kafka.KafkaProducer,
                compression_type="zstd",
                batch_size=min([_LARGEST_BATCH, *self._limits.values()]),
                linger_ms=2,
                max_request_size=_LARGEST_REQUEST,
                max_block_ms=WAIT_MS,
                request_timeout_ms=WAIT_MS,
                delivery_timeout_ms=2 * WAIT_MS,
                allow_auto_create_topics=False,
                metrics_enabled=False,
            )
        return self._producer

    def _lookups(self) -> Any:
        if self._lookup is None:
            self._lookup = self._consumer(None)
        return self._lookup

    def _consumer(self, group: str | None) -> Any:
        return self._clients.make(
            kafka.KafkaConsumer,
            group_id=group and self._name(group),
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            allow_auto_create_topics=False,
            session_timeout_ms=self._session_ms,
            heartbeat_interval_ms=1000,
            fetch_max_wait_ms=200,
            fetch_max_bytes=4 << 20,
            metrics_enabled=False,
        )
