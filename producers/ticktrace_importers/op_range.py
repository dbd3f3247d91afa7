"""MindSpore's binary operator ranges. Their counter values are published as they are.

A record is a type (u16) and a length (u32), then `_FIXED`, then strings that each have a tag (u16)
and a length (u32). All is little-endian.
"""

import struct
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache
from io import BufferedReader
from pathlib import Path

from ticktrace_importers import calibration, files
from ticktrace_importers.op_range_names import EVENTS, MODULES, STAGES
from ticktrace_importers.recording import Recording
from ticktrace_importers.spool import Row
from ticktrace_importers.values import to_json, to_text
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import NO_STEP, Flag, Kind

_HEADER, _FIXED = struct.Struct("<HI"), struct.Struct("<5Qi3Hb3?")
_TIMES = struct.Struct("<5Q")  # thread, flow, step, start, end
_NAME, _FULL_NAME, _MODULE, _EVENT, _CUSTOM = _TAGS = range(13, 18)
_NO_FLOW, _PID, _LONGEST, _INDEXES_AT = (1 << 64) - 1, 1, 1 << 20, 44
_FLOW = "mindspore_to_self", "async_mindspore"


def is_one(head: bytes) -> bool:
    if len(head) < 2 * _HEADER.size + _FIXED.size:
        return False
    kind, length = _HEADER.unpack_from(head)
    tag, _ = _HEADER.unpack_from(head, _HEADER.size + _FIXED.size)
    return kind == 0 and _FIXED.size < length <= _LONGEST and tag in _TAGS


def read(path: Path, recording: Recording, progress: Callable[[int], None]) -> None:
    """The file only grows, so its first record tells it from others, and any part is sound."""
    anchor = recording.anchor = calibration.anchor_for(path)
    rate = Fraction(anchor["rate_ns"], anchor["rate_ticks"])
    latest = min(anchor["tick"] + int(((1 << 62) - anchor["monotonic_ns"]) / rate), _NO_FLOW)
    earliest, last = anchor["tick"] - int(anchor["monotonic_ns"] / rate), anchor["tick"]
    with files.opened(path) as file, files.reading(path, file):
        for at, record in _records(file, recording, progress):
            recording.content = recording.content or record
            if not recording.is_new():
                continue
            for row in _rows(record, recording):
                last = max(last, row.start, row.payload)
                if last > latest or row.start < earliest:
                    raise BadInput(f"{path}: byte {at}: the counter is not within 1970 to 2116")
                recording.rows.add(row)
    recording.last_ns = anchor["monotonic_ns"] + int((last - anchor["tick"]) * rate)


def _records(
    file: BufferedReader, recording: Recording, progress: Callable[[int], None]
) -> Iterator[tuple[int, bytes]]:
    read, at = files.content(file).read, 0
    while header := read(_HEADER.size):
        kind, length = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        if kind or length > _LONGEST:
            recording.fault = f"byte {at}: no record begins here"
            return
        if len(record := read(length)) < length or len(header) < _HEADER.size:
            recording.fault = f"byte {at}: the file is cut short"
            return
        yield at, record
        at += _HEADER.size + length
        if recording.entries % 4096 == 0:
            progress(file.tell())


def _rows(record: bytes, recording: Recording) -> list[Row]:
    if len(record) < _FIXED.size:
        recording.skipped["records that are too short"] += 1
        return []
    tid, flow, step, start, end = _TIMES.unpack_from(record)
    if not start:
        recording.skipped["records with no start"] += 1
        return []
    name, category, args = _described(record[_INDEXES_AT:])
    thread = recording.threads.named(_PID, "MindSpore (CPU)", tid, f"Thread {tid}")
    step = step if step < 1 << 62 else NO_STEP
    if start == end:
        return [Row(Kind.MARK, start, 0, thread, name, category, args, step)]
    half = start, 0, thread, *_FLOW, f'{{"key":"{flow}"}}', step, Flag.STREAM_SCOPE, str(flow)
    if name == "flow":  # Its end is below its start, and means nothing.
        return [Row(Kind.FLOW_START, *half)]
    span = Row(Kind.SPAN, start, max(end, start), thread, name, category, args, step)
    return [span] if flow == _NO_FLOW else [span, Row(Kind.FLOW_END, *half)]


@lru_cache(maxsize=4096)
def _described(rest: bytes) -> tuple[str, str, str]:
    """A record's name, category and arguments, from its indexes on."""
    module, event, stage, _, is_graph, is_stage, is_stack = struct.unpack_from("<3Hb3?", rest)
    texts, at = dict.fromkeys(_TAGS, ""), _FIXED.size - _INDEXES_AT
    while at + _HEADER.size <= len(rest):
        tag, length = _HEADER.unpack_from(rest, at)
        at += _HEADER.size + length
        texts[tag] = to_text(rest[at - length : at].decode(errors="replace"))
    if is_stack:
        name = texts[_NAME]
    elif is_graph:
        name = f"{texts[_MODULE]}::{texts[_EVENT]}::{texts[_NAME]}"
    elif is_stage:
        name = STAGES.get(stage, "Default")
    elif texts[_NAME] == "flow":
        name = texts[_FULL_NAME]
    else:
        name = (
            f"{MODULES.get(module, 'Default')}::{EVENTS.get(event, 'Default')}::{texts[_FULL_NAME]}"
        )
    custom = dict(pair.partition(":")[::2] for pair in texts[_CUSTOM].split(";") if pair)
    return to_text(name), "python_function" * is_stack, to_json(custom)
