"""Imports MindSpore's binary operator ranges. Their counter values are published as they are.

A record is a header with its type and length, then `_NUMBERS`, `_NAME_INDEXES`, and strings that
each have a header with their tag and length. All is little-endian.
"""

import struct
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache
from io import BufferedReader
from pathlib import Path

from ticktrace_importers import calibration, files
from ticktrace_importers.op_range_names import EVENTS, MODULES, STAGES
from ticktrace_importers.recording import ParsedFile
from ticktrace_importers.spool import EventRow
from ticktrace_importers.values import args_to_json, to_text
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import NO_STEP, EventFlag, EventKind

_HEADER = struct.Struct("<HI")  # type or tag, length
_NUMBERS = struct.Struct("<5Q4x")  # thread, flow, step, start, end, and an unused int
_NAME_INDEXES = struct.Struct("<3Hx3?")  # module, event, stage, an unused byte, and three flags
_FIXED_BYTES = _NUMBERS.size + _NAME_INDEXES.size
_MAX_RECORD_BYTES = 1 << 20
_RECORD_TYPE = 0

_NAME_TAG = 13
_FULL_NAME_TAG = 14
_MODULE_TAG = 15
_EVENT_TAG = 16
_CUSTOM_TAG = 17
_TAGS = (_NAME_TAG, _FULL_NAME_TAG, _MODULE_TAG, _EVENT_TAG, _CUSTOM_TAG)

_PID = 1
_NO_FLOW = (1 << 64) - 1
_MAX_TICK = (1 << 64) - 1
_MAX_STEP = (1 << 62) - 1
_MAX_UNIX_NS = 1 << 62
_FLOW_NAME = "mindspore_to_self"
_FLOW_CATEGORY = "async_mindspore"
_RECORDS_PER_PROGRESS = 4096


def has_magic(head: bytes) -> bool:
    """Whether a file that begins with these bytes has operator ranges."""
    if len(head) < 2 * _HEADER.size + _FIXED_BYTES:
        return False
    record_type, length = _HEADER.unpack_from(head)
    tag, _ = _HEADER.unpack_from(head, _HEADER.size + _FIXED_BYTES)
    is_record = record_type == _RECORD_TYPE and _FIXED_BYTES < length <= _MAX_RECORD_BYTES
    return is_record and tag in _TAGS


def read(path: Path, recording: ParsedFile, progress: Callable[[int], None]) -> None:
    """Reads a file of operator ranges into the recording.

    The file only ever grows. So its first record is its fingerprint, and the records before a
    fault are sound.
    """
    anchor = calibration.find_anchor(path)
    recording.anchor = anchor
    anchor_tick = anchor["tick"]
    anchor_ns = anchor["monotonic_ns"]
    ns_per_tick = Fraction(anchor["rate_ns"], anchor["rate_ticks"])
    min_tick = anchor_tick - int(anchor_ns / ns_per_tick)
    max_tick = min(anchor_tick + int((_MAX_UNIX_NS - anchor_ns) / ns_per_tick), _MAX_TICK)

    last_tick = anchor_tick
    with files.open_file(path) as file, files.read_errors(path, file):
        for offset, record in _records(file, recording, progress):
            if not recording.fingerprint:
                recording.fingerprint = record
            if not recording.next_entry_is_new():
                continue
            for row in _to_rows(record, recording):
                last_tick = max(last_tick, row.start, row.payload)
                if last_tick > max_tick or row.start < min_tick:
                    raise BadInput(f"{path}: byte {offset}: the counter is not within 1970 to 2116")
                recording.spool.add(row)
    recording.last_ns = anchor_ns + int((last_tick - anchor_tick) * ns_per_tick)


def _records(
    file: BufferedReader, recording: ParsedFile, progress: Callable[[int], None]
) -> Iterator[tuple[int, bytes]]:
    """Yields each record's offset and content. At a fault, it sets `recording.fault` and stops."""
    read_bytes = files.decompressed(file).read
    offset = 0
    while header := read_bytes(_HEADER.size):
        record_type, length = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        if record_type != _RECORD_TYPE or length > _MAX_RECORD_BYTES:
            recording.fault = f"byte {offset}: no record begins here"
            return
        record = read_bytes(length)
        if len(record) < length or len(header) < _HEADER.size:
            recording.fault = f"byte {offset}: the file is cut short"
            return
        yield offset, record
        offset += _HEADER.size + length
        if recording.entry_count % _RECORDS_PER_PROGRESS == 0:
            progress(file.tell())


def _to_rows(record: bytes, recording: ParsedFile) -> list[EventRow]:
    """Turns a record into a mark, a flow's start, or a span that may also end a flow."""
    if len(record) < _FIXED_BYTES:
        recording.skipped["records that are too short"] += 1
        return []
    tid, flow, step, start, end = _NUMBERS.unpack_from(record)
    if not start:
        recording.skipped["records with no start"] += 1
        return []
    name, category, args = _parse_labels(record[_NUMBERS.size :])
    thread = recording.threads.named(_PID, "MindSpore (CPU)", tid, f"Thread {tid}")
    if step > _MAX_STEP:
        step = NO_STEP
    if start == end:
        return [EventRow(EventKind.MARK, start, 0, thread, name, category, args, step)]

    rows = []
    if name == "flow":  # Its end is below its start, and means nothing.
        half_kind: int = EventKind.FLOW_START
    else:
        rows.append(
            EventRow(EventKind.SPAN, start, max(end, start), thread, name, category, args, step)
        )
        if flow == _NO_FLOW:
            return rows
        half_kind = EventKind.FLOW_END
    half = EventRow(
        half_kind,
        start,
        payload=0,
        thread=thread,
        name=_FLOW_NAME,
        category=_FLOW_CATEGORY,
        args=f'{{"key":"{flow}"}}',
        step=step,
        flags=EventFlag.STREAM_SCOPE,
        key=str(flow),
    )
    rows.append(half)
    return rows


@lru_cache(maxsize=4096)
def _parse_labels(data: bytes) -> tuple[str, str, str]:
    """Returns the name, category and arguments in what follows a record's `_NUMBERS`."""
    module, event, stage, is_graph, is_stage, is_stack = _NAME_INDEXES.unpack_from(data)
    texts = dict.fromkeys(_TAGS, "")
    offset = _NAME_INDEXES.size
    while offset + _HEADER.size <= len(data):
        tag, length = _HEADER.unpack_from(data, offset)
        offset += _HEADER.size
        texts[tag] = to_text(data[offset : offset + length].decode(errors="replace"))
        offset += length

    if is_stack:
        name = texts[_NAME_TAG]
    elif is_graph:
        name = f"{texts[_MODULE_TAG]}::{texts[_EVENT_TAG]}::{texts[_NAME_TAG]}"
    elif is_stage:
        name = STAGES.get(stage, "Default")
    elif texts[_NAME_TAG] == "flow":
        name = texts[_FULL_NAME_TAG]
    else:
        module_name = MODULES.get(module, "Default")
        event_name = EVENTS.get(event, "Default")
        name = f"{module_name}::{event_name}::{texts[_FULL_NAME_TAG]}"

    args = {}
    for pair in texts[_CUSTOM_TAG].split(";"):
        if pair:
            key, _, value = pair.partition(":")
            args[key] = value
    category = "python_function" if is_stack else ""
    return to_text(name), category, args_to_json(args)
