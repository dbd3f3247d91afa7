"""Everything that reaches into kafka-python's private parts. They hold its version below 3.1.

Each function says why no public API will do. To try a newer version, run
`tests/transport/test_kafka_internals.py`, which names each part that has moved.
"""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import kafka
from kafka.errors import CorruptRecordError
from kafka.record import default_records, memory_records

from ticktrace_schemas.errors import BadRecord
from ticktrace_transport.expansion import expand

_CONNECTION_LOGGER = "kafka.net.manager"
_REQUEST_LOGGERS = ("kafka.net.connection", "kafka.protocol.parser")
_CODEC_NAMES = {1: "gzip", 2: "snappy", 3: "lz4", 4: "zstd"}  # by their numbers in the protocol
_BATCH_MAGIC = 2  # the version of the format of record batches


def event_loop(client: Any) -> Any:
    """Returns the event loop of a producer, a consumer or an admin client, for `stop_event_loop`.

    No client exposes its loop.
    """
    if isinstance(client, kafka.KafkaProducer):
        return client._sender._client._manager._net
    return client._manager._net


def stop_event_loop(loop: Any, timeout_ms: int) -> None:
    """Stops a client's event loop from another thread, which makes a call that waits on it raise.

    Some calls wait without a timeout, and there is no public way to interrupt one.
    """
    loop.stop(timeout_ms=timeout_ms)


def abort_sending(producer: Any) -> None:
    """Makes a producer's thread drop what is queued, and end.

    With undeliverable records queued, the public `close()` gives up and leaves that thread running.
    """
    producer._sender.force_close()


def finish_group_join(consumer: Any, timeout_ms: int) -> bool:
    """Stays inside the client from a join's beginning to its end. Returns False on a timeout.

    kafka-python 3.0 discards a join that completes between two polls, and can hang with its
    heartbeats off if a poll times out during one. A long public `poll()` would avoid both, but on
    an idle topic it would also wait out its whole timeout after the join.
    """
    return bool(consumer._coordinator.poll(timeout_ms=timeout_ms))


def take_fetched_records(consumer: Any, max_records: int) -> dict[Any, list[Any]]:
    """Returns records that a consumer has already received, by partition, without any I/O.

    The public `poll()` limits the number of records and not their size, so they have to be taken
    a few at a time. Each call of it also polls the group and the network, which is slow and could
    begin a rebalance in the middle of the records.
    """
    records, _ = consumer._fetcher.fetched_records(max_records)
    return dict(records)


def prefetch(consumer: Any) -> None:
    """Asks the brokers for the next records, so that they arrive while the last ones are handled.

    Only `poll()` does so in public, and `take_fetched_records` goes around it.
    """
    consumer._fetcher.send_fetches()


def divert_connection_log(on_record: Callable[[logging.LogRecord], bool]) -> None:
    """Puts a filter on the client's warnings about connections, whose arguments hold the errors.

    A client whose credentials are refused at its start only logs that, and then raises a timeout.
    So the log is the only place where the cause can be had.
    """
    logger = logging.getLogger(_CONNECTION_LOGGER)
    logger.setLevel(logging.WARNING)
    logger.addFilter(on_record)


def keep_requests_out_of_logs() -> None:
    """Drops the client's debug lines that have whole requests, with their passwords and tokens.

    A program that uses the query API may log at any level, and the client has no setting for this.
    """
    for name in _REQUEST_LOGGERS:
        logging.getLogger(name).addFilter(_is_above_debug)


def _is_above_debug(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG


def broker_message(error: Exception) -> str | None:
    """Returns the broker's own sentence in an admin client's error, or None if it has none.

    The error has no attribute for it, and prints its whole request and response around it.
    """
    match = re.search(r"error_message=(['\"])(.+?)\1", str(error))
    return match[2] if match else None


def without_error_names(text: str) -> str:
    """Returns an error's text without the class names that the client puts before its cause."""
    return text.rpartition("Error: ")[2]


def limit_batch_expansion() -> None:
    """Makes every consumer in this process survive a batch that is damaged or expands without end.

    The client has no limit and no hook for this: it would run out of memory, or raise at the same
    offset for ever. Now such a batch becomes one record at its last offset, whose value is the
    whole batch and whose key is a FaultKey.
    """
    memory_records.DefaultRecordBatch = _BoundedRecordBatch


def parse_record_batch(data: bytes) -> list[Any] | None:
    """Returns the records of one whole Kafka batch, or None if the data is something else.

    A batch that cannot be read gives one record with a FaultKey. In public, the client parses only
    what it has fetched itself.
    """
    if len(data) < _BoundedRecordBatch.HEADER_STRUCT.size:
        return None
    batch = _BoundedRecordBatch(data)
    if batch.magic != _BATCH_MAGIC or not batch.validate_crc():
        return None
    return list(batch)


class FaultKey(bytes):
    """The key of a record that stands for an unreadable batch. It holds the reason, in UTF-8.

    No key that comes from a broker has this type.
    """


class _BoundedRecordBatch(default_records.DefaultRecordBatch):  # type: ignore[misc]
    """The client's record batch, with our own limited decompression."""

    _buffer: bytes | bytearray
    _pos: int  # where the next record begins in the buffer

    def __iter__(self) -> Iterator[Any]:
        whole_batch = self._buffer
        try:
            if self.compression_type:
                codec = _CODEC_NAMES.get(self.compression_type, "an unknown codec")
                self._buffer = expand(codec, bytes(whole_batch[self._pos :]))
                self._pos = 0
            self._decompressed = True
            return iter([next(self) for _ in range(self.records_count)])
        except (BadRecord, CorruptRecordError) as error:
            reason = f"a Kafka batch of {self.records_count} records: {error}"
            stand_in = default_records.DefaultRecord(
                size_in_bytes=0,
                offset=self.last_offset,
                timestamp=self.max_timestamp,
                timestamp_type=self.timestamp_type,
                key=FaultKey(reason.encode()),
                value=bytes(whole_batch),
                headers=[],
            )
            return iter([stand_in])
