"""Opens a dead letter that wraps a whole Kafka batch, which a consumer could not expand."""

from ticktrace_schemas.errors import BadRecord
from ticktrace_transport.kafka_log import internals


def values_in(letter: bytes) -> list[bytes] | None:
    """Returns the records' values if a dead letter's value is a whole batch, and otherwise None.

    Raises BadRecord for a batch that still cannot be read.
    """
    records = internals.parse_record_batch(letter)
    if records is None:
        return None
    if records and isinstance(records[0].key, internals.FaultKey):
        raise BadRecord(records[0].key.decode())
    return [record.value or b"" for record in records]
