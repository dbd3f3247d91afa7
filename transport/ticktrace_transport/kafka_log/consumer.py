"""A consumer on Kafka: in a group, or from given offsets."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import kafka
from kafka.errors import KafkaError

from ticktrace_schemas.errors import RetryLater
from ticktrace_transport.kafka_log import internals
from ticktrace_transport.kafka_log.clients import TIMEOUT_MS, KafkaClients
from ticktrace_transport.log import (
    MAX_POLL_BYTES,
    MAX_POLL_RECORDS,
    Checkpoint,
    PollResult,
    Record,
)

_JOIN_TIMEOUT_MS = 30_000
_RECORDS_AT_ONCE = 16  # The client counts records, and each may expand to megabytes.


def committed_checkpoint(client: Any, topic_partition: Any) -> Checkpoint:
    """Reads the commit of a kafka-python consumer's group. Its metadata holds the progress."""
    commit = client.committed(topic_partition, metadata=True, timeout_ms=TIMEOUT_MS)
    if commit is None or commit.offset < 0:
        return Checkpoint(offset=0, progress=0)
    metadata = commit.metadata or ""  # An operator's reset of the offsets leaves none.
    progress = int(metadata) if metadata.isdecimal() else 0
    return Checkpoint(commit.offset, max(progress, commit.offset))


class _RebalanceListener(kafka.ConsumerRebalanceListener):  # type: ignore[misc]
    """Notes which partitions the group has taken away and given.

    It is called on the client's I/O thread, where most calls are forbidden, so it does no more.
    """

    def __init__(self) -> None:
        self.revoked: set[int] = set()
        self.assigned: set[int] = set()

    def on_partitions_revoked(self, revoked: Any) -> None:
        self.revoked |= {topic_partition.partition for topic_partition in revoked}
        self.assigned -= self.revoked

    def on_partitions_assigned(self, assigned: Any) -> None:
        self.assigned |= {topic_partition.partition for topic_partition in assigned}


class KafkaLogConsumer:
    """A Consumer on one of kafka-python's. It reads from `offsets`, or with None in a group."""

    def __init__(
        self, clients: KafkaClients, client: Any, topic: str, offsets: Sequence[int] | None
    ) -> None:
        self._clients = clients
        self._client = client
        self._topic = topic
        self._in_group = offsets is None
        self._rebalances = _RebalanceListener()
        # Outside a group, the first poll reports these as assigned.
        self._unreported_starts = {
            partition: Checkpoint(offset, progress=offset)
            for partition, offset in enumerate(offsets or ())
        }
        if self._in_group:
            client.subscribe([topic], listener=self._rebalances)
        else:
            client.assign(list(map(self._topic_partition, self._unreported_starts)))
            self._seek(self._unreported_starts)

    def poll(self, timeout: float) -> PollResult:
        """Returns either a change of partitions, or the records that come within `timeout`."""
        with self._clients.guard():
            if self._has_rebalanced():
                return self._apply_rebalance()
            if self._unreported_starts:
                result = PollResult(assigned=self._unreported_starts)
                self._unreported_starts = {}
                return result
            records = self._fetch(timeout)
            if self._has_rebalanced():
                return self._apply_rebalance()  # This seeks back, so `records` come again.
        return PollResult(records=records)

    def seek(self, partition: int, offset: int) -> None:
        """Makes the next poll read one of its partitions from this offset."""
        with suppress(KafkaError, AssertionError):  # It has just been revoked.
            self._client.seek(self._topic_partition(partition), offset)

    def end(self, partition: int) -> int:
        """Returns the partition's end offset as the last fetch saw it, or 0."""
        try:
            return self._client.highwater(self._topic_partition(partition)) or 0
        except KafkaError:  # It has just been revoked.
            return 0

    def commit(self, checkpoints: Mapping[int, Checkpoint]) -> None:
        """Commits each checkpoint's offset, with its progress as the metadata."""
        offsets = {
            self._topic_partition(partition): kafka.OffsetAndMetadata(
                offset=offset, metadata=str(progress), leader_epoch=-1
            )
            for partition, (offset, progress) in checkpoints.items()
        }
        with self._clients.guard():
            self._client.commit(offsets, timeout_ms=TIMEOUT_MS)

    def close(self) -> None:
        """Leaves the group, without committing."""
        with suppress(RetryLater), self._clients.guard():
            self._client.close(autocommit=False, timeout_ms=2000)

    def _fetch(self, timeout: float) -> list[Record]:
        """Waits for the first records, and adds those that are here already, up to the limits."""
        records: list[Record] = []
        size = 0
        by_partition = self._client.poll(
            timeout_ms=int(timeout * 1000), max_records=_RECORDS_AT_ONCE
        )
        while by_partition:
            for fetched in chain.from_iterable(by_partition.values()):
                fault = fetched.key.decode() if isinstance(fetched.key, internals.FaultKey) else ""
                value = fetched.value or b""
                place = fetched.partition, fetched.offset, fetched.timestamp
                records.append(Record(*place, value, fault, fetched.key or b""))
                size += len(value)
            if size >= MAX_POLL_BYTES or len(records) >= MAX_POLL_RECORDS:
                break
            by_partition = internals.take_fetched_records(self._client, _RECORDS_AT_ONCE)
        if len(records) >= _RECORDS_AT_ONCE:
            internals.prefetch(self._client)
        return records

    def _has_rebalanced(self) -> bool:
        """Finishes any join in progress, and returns whether the partitions have changed."""
        if not self._in_group:
            return False
        if not internals.finish_group_join(self._client, _JOIN_TIMEOUT_MS):
            raise RetryLater(f"the consumer group of {self._topic} is not forming")
        return bool(self._rebalances.revoked or self._rebalances.assigned)

    def _apply_rebalance(self) -> PollResult:
        """Seeks each assigned partition to its commit, and reports the changes."""
        rebalances = self._rebalances
        starts = {
            partition: committed_checkpoint(self._client, self._topic_partition(partition))
            for partition in sorted(rebalances.assigned)
        }
        self._seek(starts)
        result = PollResult(revoked=sorted(rebalances.revoked), assigned=starts)
        rebalances.revoked = set()
        rebalances.assigned = set()
        return result

    def _seek(self, starts: Mapping[int, Checkpoint]) -> None:
        for partition, start in starts.items():
            self._client.seek(self._topic_partition(partition), start.offset)

    def _topic_partition(self, partition: int) -> Any:
        return kafka.TopicPartition(self._topic, partition)
