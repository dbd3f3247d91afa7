"""Messages to and from Avro's single-object encoding: C3 01, the schema's fingerprint, the body."""

import dataclasses
import io
import json
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import fastavro
import msgspec
from fastavro.schema import fingerprint, to_parsing_canonical_form

from ticktrace_schemas import collectives, columns, rows, summary_packing
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.incident import Incident, check_capture
from ticktrace_schemas.messages import (
    Barrier,
    CaptureRequest,
    DeadLetter,
    Flush,
    Flushed,
    Message,
    Sweep,
    Tick,
)
from ticktrace_schemas.packing import MAX_NAME_CHARACTERS, PackedBatch, pack, unpack
from ticktrace_schemas.summary import Summary
from ticktrace_schemas.topics import Topic

MAX_BATCH_BYTES = 900_000  # leaves room for framing under a broker's default limit of 1 MiB
MAX_RECORD_BYTES = 1_000_000  # A dead letter wraps such a record, and so may be a little more.
_USUAL_PACKING_RATIO = 2
_TRUNCATED_NOTE = " (only its beginning is kept)"
_HINTS_EXTENSION = "hints.v1"
_MARKER = b"\xc3\x01"
_HEADER_SIZE = 10  # the marker and the fingerprint

# The messages that each topic may carry, each with the name of its file in `avro/`.
SCHEMA_FILES: dict[Topic, dict[type, str]] = {
    Topic.RAW: {PackedBatch: "raw.v2", Flush: "flush.v1", Sweep: "sweep.v1"},
    Topic.HALVES: {PackedBatch: "events.v2", Flush: "flush.v1", Sweep: "sweep.v1", Tick: "tick.v1"},
    Topic.TIMELINE: {PackedBatch: "events.v2", Flush: "flush.v1"},
    Topic.STEPS: {Summary: "summary.v1", Incident: "incident.v1"},
    Topic.CONTROL: {Flushed: "flushed.v1", CaptureRequest: "capture.v1"},
    Topic.DEAD_LETTERS: {DeadLetter: "dead-letter.v1"},
}
# The batches of earlier releases, which are read and no longer written.
OLD_SCHEMA_FILES = {Topic.RAW: "raw.v1", Topic.HALVES: "events.v1", Topic.TIMELINE: "events.v1"}


class AvroSchema(NamedTuple):
    """A schema as fastavro takes it, and the bytes that begin each of its records."""

    header: bytes
    parsed: Any


@cache
def schema(name: str) -> AvroSchema:
    """Loads the schema in `avro/NAME.avsc`."""
    path = resources.files("ticktrace_schemas") / "avro" / f"{name}.avsc"
    declared = json.loads(path.read_bytes())
    digest = fingerprint(to_parsing_canonical_form(declared), "CRC-64-AVRO")
    return AvroSchema(_MARKER + bytes.fromhex(digest), fastavro.parse_schema(declared))


def encode(topic: Topic, message: Message) -> list[bytes]:
    """Encodes a message as one record's value, or as several if it is a large batch."""
    if isinstance(message, Batch):
        values = []
        for part in message.split(MAX_BATCH_BYTES):
            fitting = part if len(part.events) > 1 else part.shortened(MAX_BATCH_BYTES)
            values.append(_write(topic, pack(fitting)))
        return values
    if isinstance(message, Summary):
        return _write_summary(topic, message)
    if isinstance(message, DeadLetter):
        message = _truncate(message, MAX_RECORD_BYTES)
    return [_write(topic, message)]


def split(topic: Topic, value: bytes, max_bytes: int) -> list[bytes]:
    """Encodes a value's content again, as values of at most `max_bytes`.

    A single event stays as large as it is. A dead letter cannot be split, so it loses the end of
    the record that it wraps.
    """
    if len(value) <= max_bytes:
        return [value]
    message = decode(topic, value)
    if isinstance(message, PackedBatch):
        message = unpack([message], rows.RAW_EVENT)
    if isinstance(message, Batch):
        return [_write(topic, pack(part)) for part in message.split(max_bytes)]
    if isinstance(message, Summary):
        return [_write(topic, part) for part in message.split(max_bytes)]
    if isinstance(message, DeadLetter):
        return [_write(topic, _truncate(message, max_bytes))]
    return [value]


def decode(topic: Topic, value: bytes) -> Message:
    """Decodes a record's value. A batch comes as a PackedBatch from `raw`, and else as a Batch.

    Raises BadRecord for anything that is not one whole record of this topic.
    """
    message = _read(topic, value)
    if isinstance(message, Barrier):
        job = message.job if isinstance(message, Flush) else ""
        if max(len(message.id), len(job)) > MAX_NAME_CHARACTERS:
            raise BadRecord(f"its id or its job has over {MAX_NAME_CHARACTERS} characters")
    elif isinstance(message, PackedBatch) and topic != Topic.RAW:
        batch = unpack([message], rows.EVENT)
        jobs = {batch.strings[job] for job in batch.streams["job"].tolist()}
        if len(jobs) > 1:
            raise BadRecord(f"a batch on {topic} has several jobs")
        is_old = value.startswith(schema("events.v1").header)
        return collectives.with_columns(batch) if is_old else batch
    return message


def _write_summary(topic: Topic, summary: Summary) -> list[bytes]:
    """Packed, it is usually far smaller than in memory. So it is first split into larger parts."""
    values = []
    for large in summary.split(_USUAL_PACKING_RATIO * MAX_BATCH_BYTES):
        value = _write(topic, large)
        is_too_long = len(value) > MAX_BATCH_BYTES
        values += (
            [_write(topic, part) for part in large.split(MAX_BATCH_BYTES)]
            if is_too_long
            else [value]
        )
    return values


def _truncate(letter: DeadLetter, max_bytes: int) -> DeadLetter:
    if len(letter.value) <= max_bytes:
        return letter
    reason = letter.reason.removesuffix(_TRUNCATED_NOTE) + _TRUNCATED_NOTE
    return dataclasses.replace(letter, reason=reason, value=letter.value[:max_bytes])


def _write(topic: Topic, message: Any) -> bytes:
    header, parsed = schema(SCHEMA_FILES[topic][type(message)])
    if isinstance(message, PackedBatch):
        fields = message._asdict()
    elif isinstance(message, Summary):
        fields = summary_packing.to_fields(message)
    else:
        fields = dataclasses.asdict(message)
    buffer = io.BytesIO()
    buffer.write(header)
    fastavro.schemaless_writer(buffer, parsed, fields)
    return buffer.getvalue()


def _read(topic: Topic, value: bytes) -> Message:
    """Reads the Avro of a value, and does not look into its fields."""
    if len(value) < _HEADER_SIZE or not value.startswith(_MARKER):
        raise BadRecord("not in Avro's single-object encoding")
    reader = _readers_by_header(topic).get(value[:_HEADER_SIZE])
    if reader is None:
        digest = value[len(_MARKER) : _HEADER_SIZE].hex()
        raise BadRecord(f"schema {digest} is not known on {topic}")
    if len(value) > MAX_RECORD_BYTES and topic != Topic.DEAD_LETTERS:
        raise BadRecord(f"it has {len(value)} bytes, and the limit is {MAX_RECORD_BYTES}")

    message_class, parsed = reader
    buffer = io.BytesIO(value)
    buffer.seek(_HEADER_SIZE)
    try:
        fields: Any = fastavro.schemaless_reader(buffer, parsed)
    except (EOFError, IndexError, ValueError, OverflowError) as error:
        raise BadRecord(f"cut short or corrupt: {type(error).__name__} {error}") from None
    if buffer.tell() != len(value):
        raise BadRecord(f"{len(value) - buffer.tell()} bytes follow the end of the record")

    extensions = fields.pop("extensions")
    if message_class is Summary:
        return summary_packing.from_fields(fields)
    if message_class is PackedBatch and "hints" not in fields:
        fields |= _upgraded_fields(topic, fields["events"], extensions)
    if message_class is Incident:
        _check_evidence(fields["evidence"])
        check_capture(fields["capture"])
    message: Message = message_class(**fields)
    return message


def _check_evidence(text: str) -> None:
    try:
        msgspec.json.decode(text, type=dict)
    except (msgspec.DecodeError, RecursionError):
        raise BadRecord("an incident's evidence is not a JSON object") from None


def _upgraded_fields(topic: Topic, events: bytes, extensions: dict[str, bytes]) -> dict[str, bytes]:
    """The fields in which a batch of version 1 differs, as version 2 has them."""
    layout = rows.RAW_EVENT if topic == Topic.RAW else rows.EVENT
    return {
        "events": columns.with_zero_columns(events, layout, len(rows.COLLECTIVE_COLUMNS)),
        "hints": extensions.get(_HINTS_EXTENSION, b""),
    }


@cache
def _readers_by_header(topic: Topic) -> dict[bytes, tuple[type, Any]]:
    """Returns the class and the parsed schema of each message that a topic may carry."""
    readers = {}
    old = [(PackedBatch, OLD_SCHEMA_FILES[topic])] if topic in OLD_SCHEMA_FILES else []
    for message_class, name in [*SCHEMA_FILES[topic].items(), *old]:
        header, parsed = schema(name)
        readers[header] = (message_class, parsed)
    return readers
