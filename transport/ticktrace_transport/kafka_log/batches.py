"""Makes the client survive a batch that it cannot expand, or that expands without end.

By itself it would run out of memory, or raise at the same offset for ever. Here such a batch
becomes one record at its last offset, whose value is the whole batch and whose key is the reason.
"""

from collections.abc import Iterator
from typing import Any

from kafka.errors import CorruptRecordError
from kafka.record import default_records, memory_records

from ticktrace_schemas.errors import BadRecord
from ticktrace_transport.expansion import expand

_CODECS = {1: "gzip", 2: "snappy", 3: "lz4", 4: "zstd"}


class Fault(bytes):
    """A key that no record from the broker can have."""


class _BoundedBatch(default_records.DefaultRecordBatch):  # type: ignore[misc]
    _buffer: bytearray
    _pos: int

    def __iter__(self) -> Iterator[Any]:
        original = self._buffer
        try:
            if self.compression_type:
                codec = _CODECS.get(self.compression_type, "an unknown codec")
                self._buffer = bytearray(expand(codec, bytes(original[self._pos :])))
                self._pos = 0
            self._decompressed = True
            return iter([next(self) for _ in range(self.records_count)])
        except (BadRecord, CorruptRecordError) as error:
            fault = Fault(f"a Kafka batch of {self.records_count} records: {error}".encode())
            place = self.last_offset, self.max_timestamp, self.timestamp_type
            return iter([default_records.DefaultRecord(0, *place, fault, bytes(original), [])])


def values_in(letter: bytes) -> list[bytes] | None:
    """The records of a dead letter that is a whole batch, or None if it is something else."""
    if len(letter) < _BoundedBatch.HEADER_STRUCT.size:
        return None
    batch = _BoundedBatch(letter)
    if batch.magic != 2 or not batch.validate_crc():
        return None
    records = list(batch)
    if records and isinstance(records[0].key, Fault):
        raise BadRecord(records[0].key.decode())
    return [record.value or b"" for record in records]


def install() -> None:
    memory_records.DefaultRecordBatch = _BoundedBatch
