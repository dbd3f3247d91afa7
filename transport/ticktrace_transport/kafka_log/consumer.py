"""A consumer on Kafka: in a group, or from given offsets."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import kafka
from kafka.errors import KafkaError

from ticktrace_schemas.errors import RetryLater
from ticktrace_transport.kafka_log.batches import Fault
from ticktrace_transport.kafka_log.clients import WAIT_MS, Clients
from ticktrace_transport.log import POLL_BYTES, POLL_RECORDS, Checkpoint, Polled, Record

_JOIN_MS = 30_000
_RECORDS_AT_ONCE = 16  # The client counts records, and each may expand to megabytes.


def committed(consumer: Any, partition: Any) -> Checkpoint:
    found = consumer.committed(partition, metadata=True, timeout_ms=WAIT_MS)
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


class Consumer:
    def __init__(self, clients: Clients, client: Any, topic: str, offsets: Sequence[int] | None):
        self._clients, self._client, self._topic = clients, client, topic
        self._in_group, self._changes = offsets is None, _Rebalances()
        self._starts = {n: Checkpoint(offset, offset) for n, offset in enumerate(offsets or ())}
        if self._in_group:
            client.subscribe([topic], listener=self._changes)
        else:
            client.assign([self._partition(n) for n in self._starts])
            for number, start in self._starts.items():
                client.seek(self._partition(number), start.offset)

    def poll(self, timeout: float) -> Polled:
        with self._clients.calling():
            if self._in_group:
                self._finish_joining()
                if self._changes.revoked or self._changes.assigned:
                    return self._rebalanced()
            if self._starts:
                starts, self._starts = self._starts, {}
                return Polled([], starts, [])
            records = self._fetch(timeout)
            if self._in_group:
                self._finish_joining()
                if self._changes.revoked or self._changes.assigned:
                    return self._rebalanced()  # This seeks back, so `records` come again.
        return Polled(records=records)

    def _fetch(self, timeout: float) -> list[Record]:
        records, size, fetcher = list[Record](), 0, self._client._fetcher
        fetched = self._client.poll(int(timeout * 1000), _RECORDS_AT_ONCE)
        while fetched:
            for found in (found for partition in fetched.values() for found in partition):
                fault = found.key.decode() if isinstance(found.key, Fault) else ""
                value = found.value or b""
                records.append(Record(found.partition, found.offset, found.timestamp, value, fault))
                size += len(value)
            if size >= POLL_BYTES or len(records) >= POLL_RECORDS:
                break
            fetched, _ = fetcher.fetched_records(_RECORDS_AT_ONCE)
        if len(records) >= _RECORDS_AT_ONCE:
            fetcher.send_fetches()  # The next ones arrive while these are handled.
        return records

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
        starts = {n: committed(self._client, self._partition(n)) for n in sorted(changes.assigned)}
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
        with self._clients.calling():
            self._client.commit(offsets, timeout_ms=WAIT_MS)

    def close(self) -> None:
        with suppress(RetryLater), self._clients.calling():
            self._client.close(autocommit=False, timeout_ms=2000)

    def _partition(self, number: int) -> Any:
        return kafka.TopicPartition(self._topic, number)
