"""Messages to and from Avro's single-object encoding: C3 01, the schema's fingerprint, the body."""

import dataclasses
import io
import json
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import fastavro
from fastavro.schema import fingerprint, to_parsing_canonical_form

from ticktrace_schemas import rows
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadRecord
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
from ticktrace_schemas.packing import LONGEST_NAME, Packed, pack, unpack
from ticktrace_schemas.topics import Topic

MAX_BATCH_BYTES = 900_000  # leaves room for framing under a broker's default limit of 1 MiB
MAX_RECORD_BYTES = 1_000_000  # A dead letter wraps such a record, and so may be a little more.
_CUT = " (only its beginning is kept)"
_HINTS = "hints.v1"
_MARKER, _HEADER_SIZE = b"\xc3\x01", 10

SCHEMA_FILES: dict[Topic, dict[type, str]] = {
    Topic.RAW: {Packed: "raw.v1", Flush: "flush.v1", Sweep: "sweep.v1"},
    Topic.HALVES: {Packed: "events.v1", Flush: "flush.v1", Sweep: "sweep.v1", Tick: "tick.v1"},
    Topic.TIMELINE: {Packed: "events.v1", Flush: "flush.v1"},
    Topic.CONTROL: {Flushed: "flushed.v1", CaptureRequest: "capture.v1"},
    Topic.DEAD_LETTERS: {DeadLetter: "dead-letter.v1"},
}


class Schema(NamedTuple):
    header: bytes
    parsed: Any


@cache
def schema(name: str) -> Schema:
    path = resources.files("ticktrace_schemas") / "avro" / f"{name}.avsc"
    declared = json.loads(path.read_bytes())
    digest = fingerprint(to_parsing_canonical_form(declared), "CRC-64-AVRO")
    return Schema(_MARKER + bytes.fromhex(digest), fastavro.parse_schema(declared))


@cache
def _readers(topic: Topic) -> dict[bytes, tuple[type, Any]]:
    found = {kind: schema(name) for kind, name in SCHEMA_FILES[topic].items()}
    return {header: (kind, parsed) for kind, (header, parsed) in found.items()}


def encode(topic: Topic, message: Message) -> list[bytes]:
    """One value, or several for a batch that is too large for one."""
    if isinstance(message, Batch):
        parts = (
            part if len(part.events) > 1 else part.shortened(MAX_BATCH_BYTES)
            for part in message.split(MAX_BATCH_BYTES)
        )
        return [_write(topic, pack(part)) for part in parts]
    if isinstance(message, DeadLetter):
        message = _cut(message, MAX_RECORD_BYTES)
    return [_write(topic, message)]


def split(topic: Topic, value: bytes, limit: int) -> list[bytes]:
    """Values of at most `limit` bytes for the same content. A single event stays as large as it is.

    A dead letter cannot be split, so it loses the end of the record that it wraps.
    """
    message = decode(topic, value) if len(value) > limit else None
    if isinstance(message, Packed):
        message = unpack([message], rows.RAW_EVENT)
    if isinstance(message, Batch):
        return [_write(topic, pack(part)) for part in message.split(limit)]
    return [_write(topic, _cut(message, limit)) if isinstance(message, DeadLetter) else value]


def _cut(letter: DeadLetter, limit: int) -> DeadLetter:
    if len(letter.value) <= limit:
        return letter
    reason = letter.reason.removesuffix(_CUT) + _CUT
    return dataclasses.replace(letter, reason=reason, value=letter.value[:limit])


def _write(topic: Topic, message: Any) -> bytes:
    header, parsed = schema(SCHEMA_FILES[topic][type(message)])
    fields = message._asdict() if isinstance(message, Packed) else dataclasses.asdict(message)
    if fields.get("hints"):
        fields["extensions"] = {_HINTS: fields["hints"]}
    buffer = io.BytesIO()
    buffer.write(header)
    fastavro.schemaless_writer(buffer, parsed, fields)
    return buffer.getvalue()


def decode(topic: Topic, value: bytes) -> Message:
    """Raises BadRecord for anything that is not one whole record of this topic."""
    if len(value) < _HEADER_SIZE or not value.startswith(_MARKER):
        raise BadRecord("not in Avro's single-object encoding")
    reader = _readers(topic).get(value[:_HEADER_SIZE])
    if reader is None:
        raise BadRecord(f"schema {value[2:_HEADER_SIZE].hex()} is not known on {topic}")
    if len(value) > MAX_RECORD_BYTES and topic != Topic.DEAD_LETTERS:
        raise BadRecord(f"it has {len(value)} bytes, and the limit is {MAX_RECORD_BYTES}")
    kind, parsed = reader
    buffer = io.BytesIO(value)
    buffer.seek(_HEADER_SIZE)
    try:
        fields: Any = fastavro.schemaless_reader(buffer, parsed)
    except (EOFError, IndexError, ValueError, OverflowError) as error:
        raise BadRecord(f"cut short or corrupt: {type(error).__name__} {error}") from None
    if buffer.tell() != len(value):
        raise BadRecord(f"{len(value) - buffer.tell()} bytes follow the end of the record")
    extensions = fields.pop("extensions")
    if kind is Packed:
        fields["hints"] = extensions.get(_HINTS, b"")
    message: Message = kind(**fields)
    if isinstance(message, Barrier):
        if len(message.id) > LONGEST_NAME or len(getattr(message, "job", "")) > LONGEST_NAME:
            raise BadRecord(f"its id or its job has over {LONGEST_NAME} characters")
    elif isinstance(message, Packed) and topic != Topic.RAW:
        message = unpack([message], rows.EVENT)
        if len({message.strings[job] for job in message.streams["job"].tolist()}) > 1:
            raise BadRecord(f"a batch on {topic} has several jobs")
    return message
