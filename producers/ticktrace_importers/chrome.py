"""Imports Chrome traces: PyTorch's, MindSpore's `trace_view.json`, msprof's and our own."""

from contextlib import closing
from pathlib import Path
from typing import Any

from ticktrace_importers import calibration
from ticktrace_importers.chrome_events import ChromeEvents
from ticktrace_importers.json_stream import JsonReader
from ticktrace_importers.recording import ParsedFile
from ticktrace_importers.values import BadValue, to_int, to_ns, to_text
from ticktrace_schemas.errors import BadInput

TOP_LEVEL_KEYS = ("traceEvents", "distributedInfo", "baseTimeNanoseconds", "host_name")
"""The top-level keys that are read. Others, such as `stackFrames`, can be most of a file."""


def read(path: Path, reader: JsonReader, recording: ParsedFile) -> bool:
    """Reads a Chrome trace into the recording.

    Returns False for JSON of another kind, whose content is then in `reader.fields`.
    """
    with closing(ChromeEvents(recording)) as events:
        for chunk in reader.chunks():
            try:
                events.add(chunk)
            except BadValue as error:
                raise reader.error_at(error.entry_index, str(error)) from None
            except RecursionError:
                raise reader.error_at(0, "a value from here on is too deep") from None
        if not reader.has_entries or (recording.entry_count and not events.is_trace):
            return False
        events.finish()
    if not recording.resume_from:  # In a later piece of a growing file, steps would restart at 0.
        recording.steps.infer()
    _read_top_level_fields(reader.fields, recording)
    if not recording.origin_ns:
        recording.origin_ns = calibration.origin_ns(path, recording.last_ns)
    if recording.origin_ns + recording.last_ns >= 1 << 63:
        raise BadInput(f'{path}: "baseTimeNanoseconds" makes it end after the year 2262')
    return True


def _read_top_level_fields(fields: dict[str, Any], recording: ParsedFile) -> None:
    info = fields.get("distributedInfo")
    if type(info) is dict:
        recording.rank = _distributed_number(info, "rank", default=recording.rank)
        recording.world_size = _distributed_number(info, "world_size", default=recording.world_size)
    base_time = fields.get("baseTimeNanoseconds") or 0
    recording.origin_ns = to_ns("baseTimeNanoseconds", base_time, digits=0)
    recording.host = to_text(fields.get("host_name")) or recording.host


def _distributed_number(info: dict[str, Any], key: str, default: int) -> int:
    if info.get(key) is None:
        return default
    number = to_int(info[key])
    if number is None or number >= 1 << 31:
        raise BadValue(f"distributedInfo.{key}", info[key], "a whole number")
    return number if number >= 0 else default  # Kineto writes -1 outside a process group.
