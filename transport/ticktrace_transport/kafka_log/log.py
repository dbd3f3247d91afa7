"""The log on Kafka, through kafka-python."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import kafka
from kafka.errors import KafkaError, TopicAlreadyExistsError

from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import Checkpoint, Entry, MissingTopic, Polled, Record

DEFAULT_PARTITIONS = 8
_WAIT_MS, _SESSION_MS, _JOIN_MS = 10_000, 15_000, 30_000
_MOST_UNACKNOWLEDGED = 16 << 20  # The producer's own queue has no bound.
_LARGEST_DEAD_LETTER = 4 << 20

_TOPIC_SETTINGS = {
    Topic.CONTROL: {"cleanup.policy": "compact,delete"},
    Topic.DEAD_LETTERS: {"max.message.bytes": str(_LARGEST_DEAD_LETTER)},
}


class KafkaLog:
    """Connects on first use, and again after a failure."""

    def __init__(self, brokers: str, prefix: str) -> None:
        self._brokers, self._prefix = brokers, prefix
        self._producer: Any = None
        self._lookup: Any = None
        self._partitions: dict[Topic, int] = {}

    def name(self, suffix: str) -> str:
        return f"{self._prefix}.{suffix}"

    def create_topics(self, partitions: int | None, replicas: int | None) -> list[Topic]:
        with self.errors(), self._client(kafka.KafkaAdminClient) as admin:
            known = set(admin.list_topics())
            missing = [topic for topic in Topic if self.name(topic) not in known]
            for topic in missing:
                single = topic in _TOPIC_SETTINGS
                wanted = {
                    "num_partitions": 1 if single else partitions or DEFAULT_PARTITIONS,
                    "replication_factor": replicas or -1,
                    # Grace and window run on the broker's clock, not on a host's.
                    "configs": {"message.timestamp.type": "LogAppendTime"}
                    | _TOPIC_SETTINGS.get(topic, {}),
                }
                with suppress(TopicAlreadyExistsError):
                    admin.create_topics({self.name(topic): wanted})
            admin.wait_for_topics([self.name(topic) for topic in Topic])
        return missing

    def partitions(self, topic: Topic) -> int:
        if topic not in self._partitions:
            with self.errors():
                lookup = self._lookups()
                found = self.name(topic) in lookup.topics()
                if not found:
                    raise MissingTopic(self.name(topic))
                self._partitions[topic] = len(lookup.partitions_for_topic(self.name(topic)))
        return self._partitions[topic]

    def bounds(self, topic: Topic) -> list[range]:
        parts = self._topic_partitions(topic)
        with self.errors():
            first = self._lookups().beginning_offsets(parts, timeout_ms=_WAIT_MS)
            end = self._lookups().end_offsets(parts, timeout_ms=_WAIT_MS)
        return [range(first[part], end[part]) for part in parts]

    def append(self, entries: Sequence[Entry]) -> None:
        for topic in {entry.topic for entry in entries}:
            self.partitions(topic)
        with self.errors():
            futures, size = [], 0
            for topic, partition, value, key in entries:
                futures.append(
                    self._producers().send(self.name(topic), value, key, None, partition)
                )
                size += len(value)
                if size >= _MOST_UNACKNOWLEDGED:
                    self._wait(futures)
                    futures, size = [], 0
            self._wait(futures)

    def checkpoints(self, group: str, topic: Topic) -> list[Checkpoint]:
        parts = self._topic_partitions(topic)
        with self.errors(), self._consumer(group) as consumer:
            return [_committed(consumer, part) for part in parts]

    def join(self, group: str, topic: Topic) -> "_Consumer":
        self.partitions(topic)
        with self.errors():
            return _Consumer(self, self._consumer(group), self.name(topic), None)

    def read(self, topic: Topic, offsets: Sequence[int]) -> "_Consumer":
        with self.errors():
            return _Consumer(self, self._consumer(None), self.name(topic), offsets)

    def close(self) -> None:
        producer, lookup, self._producer, self._lookup = self._producer, self._lookup, None, None
        if producer:
            # With undeliverable records queued, close() gives up and leaves its thread running.
            producer._sender.force_close()
            with suppress(KafkaError):
                producer.close(timeout=0)
        if lookup:
            lookup.close(timeout_ms=1000)

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except (KafkaError, OSError) as error:
            self.close()
            # An admin error prints its whole request and response around the broker's sentence.
            told = re.search(r"error_message=(['\"])(.+?)\1", str(error))
            raise RetryLater(f"Kafka at {self._brokers}: {told[2] if told else error}") from error

    def _wait(self, futures: list[Any]) -> None:
        # flush() only logs failures; the futures have them.
        deadline = time.monotonic() + 3 * _WAIT_MS / 1000
        for future in futures:
            future.get(timeout=max(deadline - time.monotonic(), 0.001))

    def _topic_partitions(self, topic: Topic) -> list[Any]:
        return [kafka.TopicPartition(self.name(topic), n) for n in range(self.partitions(topic))]

    def _client(self, kind: Any, **settings: object) -> Any:
        return kind(
            bootstrap_servers=[broker.strip() for broker in self._brokers.split(",")],
            client_id="ticktrace",
            bootstrap_timeout_ms=_WAIT_MS,
            reconnect_backoff_max_ms=2000,
            **settings,
        )

    def _producers(self) -> Any:
        if self._producer is None:
            self._producer = self._client(
                kafka.KafkaProducer,
                compression_type="zstd",
                batch_size=512 << 10,
                linger_ms=2,
                max_request_size=_LARGEST_DEAD_LETTER,
                max_block_ms=_WAIT_MS,
                request_timeout_ms=_WAIT_MS,
                delivery_timeout_ms=2 * _WAIT_MS,
                allow_auto_create_topics=False,
                metrics_enabled=False,
            )
        return self._producer

    def _lookups(self) -> Any:
        if self._lookup is None:
            self._lookup = self._consumer(None)
        return self._lookup

    def _consumer(self, group: str | None) -> Any:
        return self._client(
            kafka.KafkaConsumer,
            group_id=group and self.name(group),
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            allow_auto_create_topics=False,
            session_timeout_ms=_SESSION_MS,
            heartbeat_interval_ms=1000,
            fetch_max_wait_ms=200,
            fetch_max_bytes=4 << 20,
            max_poll_records=4000,
            metrics_enabled=False,
        )


def _committed(consumer: Any, partition: Any) -> Checkpoint:
    found = consumer.committed(partition, metadata=True, timeout_ms=_WAIT_MS)
    if found is None or found.offset < 0:
        return Checkpoint(0, 0)
    # An operator's reset of the offsets leaves no metadata.
    progress = int(found.metadata) if (found.metadata or "").isdecimal() else 0
    return Checkpoint(found.offset, max(progress, found.offset))


class _Rebalances(kafka.ConsumerRebalanceListener):  # type: ignore[misc]
    """Called on the client's IO thread, where most calls are forbidden, so it only takes notes."""

    def __init__(self) -> None:
        self.revoked: set[int] = set()
        self.assigned: set[int] = set()

    def on_partitions_revoked(self, revoked: Any) -> None:
        self.revoked |= {part.partition for part in revoked}
        self.assigned -= self.revoked

    def on_partitions_assigned(self, assigned: Any) -> None:
        self.assigned |= {part.partition for part in assigned}


class _Consumer:
    def __init__(self, log: KafkaLog, client: Any, topic: str, offsets: Sequence[int] | None):
        self._log, self._client, self._topic = log, client, topic
        self._in_group, self._changes = offsets is None, _Rebalances()
        self._starts = {n: Checkpoint(offset, offset) for n, offset in enumerate(offsets or ())}
        if self._in_group:
            client.subscribe([topic], listener=self._changes)
        else:
            client.assign([self._partition(n) for n in self._starts])
            for number, start in self._starts.items():
                client.seek(self._partition(number), start.offset)

    def poll(self, timeout: float) -> Polled:
        with self._log.errors():
            if self._in_group:
                self._finish_joining()
                if self._changes.revoked or self._changes.assigned:
                    return self._rebalanced()
            if self._starts:
                starts, self._starts = self._starts, {}
                return Polled([], starts, [])
            fetched = self._client.poll(timeout_ms=int(timeout * 1000))
            if self._in_group:
                self._finish_joining()
                if self._changes.revoked or self._changes.assigned:
                    return self._rebalanced()  # This seeks back, so `fetched` comes again.
        records = [
            Record(record.partition, record.offset, record.timestamp, record.value or b"")
            for partition in fetched.values()
            for record in partition
        ]
        return Polled(records=records)

    def _finish_joining(self) -> None:
        """Stays inside the client from a join's beginning to its end.

        kafka-python 3.0 discards a join that completes between two polls, and can hang with its
        heartbeats off if a poll times out during one. A long `poll()` would avoid both, but on an
        idle topic it would also wait out its whole timeout after the join.
        """
        if not self._client._coordinator.poll(timeout_ms=_JOIN_MS):
            raise RetryLater(f"the consumer group of {self._topic} is not forming")

    def _rebalanced(self) -> Polled:
        changes = self._changes
        starts = {n: _committed(self._client, self._partition(n)) for n in sorted(changes.assigned)}
        for number, start in starts.items():
            self._client.seek(self._partition(number), start.offset)
        revoked, changes.revoked, changes.assigned = sorted(changes.revoked), set(), set()
        return Polled(revoked, starts, [])

    def end(self, partition: int) -> int:
        try:
            return self._client.highwater(self._partition(partition)) or 0
        except KafkaError:  # It has just been revoked.
            return 0

    def commit(self, checkpoints: Mapping[int, Checkpoint]) -> None:
        offsets = {
            self._partition(number): kafka.OffsetAndMetadata(offset, str(progress), -1)
            for number, (offset, progress) in checkpoints.items()
        }
        try:
            self._client.commit(offsets, timeout_ms=_WAIT_MS)
        except KafkaError as error:
            raise RetryLater(f"commit on {self._topic}: {error}") from error

    def close(self) -> None:
        with suppress(KafkaError):
            self._client.close(autocommit=False, timeout_ms=2000)

    def _partition(self, number: int) -> Any:
        return kafka.TopicPartition(self._topic, number)
