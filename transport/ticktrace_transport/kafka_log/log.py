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
from ticktrace_transport.kafka_log import internals
from ticktrace_transport.kafka_log.clients import TIMEOUT_MS, KafkaClients
from ticktrace_transport.kafka_log.consumer import KafkaLogConsumer, committed_checkpoint
from ticktrace_transport.log import Checkpoint, LogEntry, MissingTopic
from ticktrace_transport.security import KafkaSecurity

DEFAULT_PARTITIONS = 8
_BROKER_DEFAULT = -1  # as a replication factor
_MAX_UNACKNOWLEDGED_BYTES = 16 << 20  # The producer's own queue has no bound.
_MAX_REQUEST_BYTES = 2 << 20
_MAX_KAFKA_BATCH_BYTES = 512 << 10
_MIN_SPLIT_BYTES = 1024
# For so long the broker holds a fetch that finds nothing. It answers as soon as a record comes.
_FETCH_WAIT_MS = 200
_QUIET_FETCH_WAIT_MS = 5000
_DELIVERY_TIMEOUT_MS = 2 * TIMEOUT_MS
_ACKNOWLEDGEMENT_SECONDS = (_DELIVERY_TIMEOUT_MS + TIMEOUT_MS) / 1000

# Grace and window run on the broker's clock, not on a host's.
_BROKER_TIMESTAMPS = {"message.timestamp.type": "LogAppendTime"}
_NO_COMPACTION = {"cleanup.policy": "delete"}  # A compacted topic refuses records without a key.
_NEW_TOPIC_SETTINGS = _BROKER_TIMESTAMPS | _NO_COMPACTION | {"compression.type": "producer"}
# The topics that always have one partition, with the settings that they have of their own.
_SINGLE_PARTITION_TOPICS = {
    Topic.CONTROL: {"cleanup.policy": "compact,delete"},
    Topic.DEAD_LETTERS: {"retention.ms": str(30 * 86_400_000)},
}


class KafkaLog:
    """A Log on Kafka, whose topics and groups are named `PREFIX.NAME`.

    It connects on first use, and again after a failure.
    """

    def __init__(
        self, brokers: str, prefix: str, security: KafkaSecurity, session_seconds: float
    ) -> None:
        self._clients = KafkaClients(brokers, security)
        self._prefix = prefix
        self._session_ms = round(session_seconds * 1000)
        self._producer: Any = None
        self._metadata_consumer: Any = None  # It only asks for topics and offsets.
        self._partition_counts: dict[Topic, int] = {}
        self._max_value_bytes: dict[Topic, int] = {}  # learnt from what the broker has refused

    def create_topics(self, partitions: int | None, replicas: int | None) -> list[Topic]:
        """Creates the topics that are missing, waits until all can be used, and returns the new."""
        settings = dict(_NEW_TOPIC_SETTINGS)
        if replicas and replicas >= 3:
            # With one copy in sync, an acknowledged record would be lost with a single disk.
            settings["min.insync.replicas"] = "2"
        with self._guard(), self._clients.make(kafka.KafkaAdminClient) as admin:
            existing = set(admin.list_topics())
            missing = [topic for topic in Topic if self._prefixed(topic) not in existing]
            for topic in missing:
                is_single = topic in _SINGLE_PARTITION_TOPICS
                new_topic = {
                    "num_partitions": 1 if is_single else partitions or DEFAULT_PARTITIONS,
                    "replication_factor": replicas or _BROKER_DEFAULT,
                    "configs": settings | _SINGLE_PARTITION_TOPICS.get(topic, {}),
                }
                with suppress(TopicAlreadyExistsError):
                    admin.create_topics({self._prefixed(topic): new_topic})
            admin.wait_for_topics([self._prefixed(topic) for topic in Topic])
        return missing

    def misconfigurations(self, topics: Sequence[Topic] = tuple(Topic)) -> list[str]:
        """Describes each topic that has the wrong timestamps or is compacted, with the fix."""
        if not topics:
            return []
        resources = [
            ConfigResource(ConfigResourceType.TOPIC, self._prefixed(topic)) for topic in topics
        ]
        with self._guard(), self._clients.make(kafka.KafkaAdminClient) as admin:
            by_topic = admin.describe_configs(resources, config_filter="all").get("topic", {})
        problems = []
        for name, settings in by_topic.items():
            required = dict(_BROKER_TIMESTAMPS)
            if name != self._prefixed(Topic.CONTROL):
                required |= _NO_COMPACTION
            for key, expected in required.items():
                if key in settings and settings[key]["value"] != expected:
                    actual = settings[key]["value"]
                    problems.append(f"topic {name} has {key}={actual}; set it to {expected}")
        return problems

    def partitions(self, topic: Topic) -> int:
        """Returns how many partitions a topic had when first asked. May raise MissingTopic."""
        if topic not in self._partition_counts:
            name = self._prefixed(topic)
            with self._guard():
                consumer = self._get_metadata_consumer()
                count = len(consumer.partitions_for_topic(name)) if name in consumer.topics() else 0
            if not count:
                raise MissingTopic(name)
            self._partition_counts[topic] = count
        return self._partition_counts[topic]

    def bounds(self, topic: Topic) -> list[range]:
        """Returns the offsets that each partition holds."""
        partitions = self._topic_partitions(topic)
        with self._guard():
            consumer = self._get_metadata_consumer()
            starts = consumer.beginning_offsets(partitions, timeout_ms=TIMEOUT_MS)
            ends = consumer.end_offsets(partitions, timeout_ms=TIMEOUT_MS)
            return [range(starts[partition], ends[partition]) for partition in partitions]

    def append(self, entries: Sequence[LogEntry]) -> None:
        """Appends entries in order, and returns when all are acknowledged.

        If the broker finds one too large, all are sent again, split to half that one's size.
        """
        for topic in {entry.topic for entry in entries}:
            self.partitions(topic)  # This raises for a topic that is missing.
        while refused := self._send(self._split_to_fit(entries)):
            max_bytes = len(refused.value) // 2
            previous_max_bytes = self._max_value_bytes.get(refused.topic)
            is_no_smaller = previous_max_bytes is not None and max_bytes >= previous_max_bytes
            if max_bytes < _MIN_SPLIT_BYTES or is_no_smaller:
                self._max_value_bytes.clear()
                raise RetryLater(
                    f"topic {self._prefixed(refused.topic)} refuses a record of"
                    f" {len(refused.value)} bytes that cannot be split; raise its max.message.bytes"
                )
            self._max_value_bytes[refused.topic] = max_bytes

    def checkpoints(self, group: str, topic: Topic) -> list[Checkpoint]:
        """Returns the group's commit for each partition, with zeros where it has made none."""
        partitions = self._topic_partitions(topic)
        with self._guard(), closing(self._new_consumer(group)) as consumer:
            return [committed_checkpoint(consumer, partition) for partition in partitions]

    def join(self, group: str, topic: Topic) -> KafkaLogConsumer:
        """Returns a consumer that shares the topic's partitions with the group's other members."""
        self.partitions(topic)  # This raises for a topic that is missing.
        with self._guard():
            client = self._new_consumer(group)
            return KafkaLogConsumer(self._clients, client, self._prefixed(topic), offsets=None)

    def read(
        self, topic: Topic, offsets: Sequence[int], is_quiet: bool = False
    ) -> KafkaLogConsumer:
        """Returns a consumer of every partition from these offsets, outside any group."""
        with self._guard():
            wait_ms = _QUIET_FETCH_WAIT_MS if is_quiet else _FETCH_WAIT_MS
            client = self._new_consumer(group=None, fetch_wait_ms=wait_ms)
            return KafkaLogConsumer(self._clients, client, self._prefixed(topic), offsets)

    def close(self) -> None:
        """Closes the log's own clients, and drops what is unsent. Its consumers stay open."""
        producer = self._producer
        metadata_consumer = self._metadata_consumer
        self._producer = None
        self._metadata_consumer = None
        if producer:
            with suppress(RetryLater), self._clients.guard():
                internals.abort_sending(producer)
                producer.close(timeout=0)
        if metadata_consumer:
            with suppress(RetryLater), self._clients.guard():
                metadata_consumer.close(timeout_ms=1000)

    def _split_to_fit(self, entries: Sequence[LogEntry]) -> Iterator[LogEntry]:
        for entry in entries:
            max_bytes = self._max_value_bytes.get(entry.topic)
            if max_bytes is None:
                yield entry
                continue
            for value in codec.split(entry.topic, entry.value, max_bytes):
                yield entry._replace(value=value)

    def _send(self, entries: Iterator[LogEntry]) -> LogEntry | None:
        """Sends entries and waits for them. Returns the first that the broker finds too large."""
        in_flight = []
        size = 0
        for entry in entries:
            with self._guard():
                future = self._get_producer().send(
                    self._prefixed(entry.topic),
                    value=entry.value,
                    key=entry.key,
                    partition=entry.partition,
                )
            in_flight.append((entry, future))
            size += len(entry.value)
            if size >= _MAX_UNACKNOWLEDGED_BYTES:
                refused = self._await_acknowledgements(in_flight)
                if refused:
                    return refused
                in_flight = []
                size = 0
        return self._await_acknowledgements(in_flight)

    def _await_acknowledgements(self, in_flight: list[tuple[LogEntry, Any]]) -> LogEntry | None:
        """Waits for each entry's future. Returns the first entry that is too large, if any.

        The producer's `flush()` would only log failures.
        """
        deadline = time.monotonic() + _ACKNOWLEDGEMENT_SECONDS
        with self._guard():
            for entry, future in in_flight:
                try:
                    future.get(timeout=max(deadline - time.monotonic(), 0.001))
                except (MessageSizeTooLargeError, RecordListTooLargeError):
                    self.close()  # The refusal leaves a gap in the producer's sequence numbers.
                    return entry
        return None

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Guards calls to the clients, and closes them after a failure, to start afresh."""
        try:
            with self._clients.guard():
                yield
        except RetryLater:
            self.close()
            raise

    def _prefixed(self, name: str) -> str:
        return f"{self._prefix}.{name}"

    def _topic_partitions(self, topic: Topic) -> list[Any]:
        name = self._prefixed(topic)
        partitions = range(self.partitions(topic))
        return [kafka.TopicPartition(name, partition) for partition in partitions]

    def _get_producer(self) -> Any:
        if self._producer is None:
            self._producer = self._clients.make(
                kafka.KafkaProducer,
                compression_type="zstd",
                batch_size=min([_MAX_KAFKA_BATCH_BYTES, *self._max_value_bytes.values()]),
                linger_ms=2,
                max_request_size=_MAX_REQUEST_BYTES,
                max_block_ms=TIMEOUT_MS,
                request_timeout_ms=TIMEOUT_MS,
                delivery_timeout_ms=_DELIVERY_TIMEOUT_MS,
                allow_auto_create_topics=False,
                metrics_enabled=False,
            )
        return self._producer

    def _get_metadata_consumer(self) -> Any:
        if self._metadata_consumer is None:
            self._metadata_consumer = self._new_consumer(group=None)
        return self._metadata_consumer

    def _new_consumer(self, group: str | None, fetch_wait_ms: int = _FETCH_WAIT_MS) -> Any:
        return self._clients.make(
            kafka.KafkaConsumer,
            group_id=self._prefixed(group) if group else None,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            allow_auto_create_topics=False,
            session_timeout_ms=self._session_ms,
            heartbeat_interval_ms=1000,
            fetch_max_wait_ms=fetch_wait_ms,
            fetch_max_bytes=4 << 20,
            metrics_enabled=False,
        )
