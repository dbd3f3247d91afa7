"""Chrome traces: PyTorch's, MindSpore's `trace_view.json`, msprof's timelines and our own."""

from contextlib import closing
from pathlib import Path
from typing import Any

from ticktrace_importers import calibration
from ticktrace_importers.chrome_events import ChromeEvents
from ticktrace_importers.json_stream import JsonReader
from ticktrace_importers.recording import Recording
from ticktrace_importers.values import BadValue, to_ns, to_text, whole_number
from ticktrace_schemas.errors import BadInput

FIELDS = ("traceEvents", "distributedInfo", "baseTimeNanoseconds", "host_name")
"""The top-level keys that are read. Others, such as `stackFrames`, can be most of a file."""


def read(path: Path, reader: JsonReader, recording: Recording) -> bool:
    """False for JSON of another kind, which is then in the reader's fields."""
    with closing(ChromeEvents(recording)) as events:
        for chunk in reader.chunks():
            try:
                events.add(chunk)
            except BadValue as error:
                raise reader.error_at(error.entry, str(error)) from None
            except RecursionError:
                raise reader.error_at(0, "a value from here on is too deep") from None
        if not reader.has_entries or (recording.entries and not events.is_trace):
            return False
        events.finish()
    if not recording.before:  # The later pieces of a growing file would count from 0 again.
        recording.steps.infer()
    _describe(reader.fields, recording)
    if not recording.origin_ns:
        recording.origin_ns = calibration.origin_ns(path, recording.last_ns)
    if recording.origin_ns + recording.last_ns >= 1 << 63:
        raise BadInput(f'{path}: "baseTimeNanoseconds" makes it end after the year 2262')
    return True


def _describe(fields: dict[str, Any], recording: Recording) -> None:
    told = fields.get("distributedInfo")
    for key in ("rank", "world_size"):
        if type(told) is dict and told.get(key) is not None:
            number = whole_number(told[key])
            if number is None or number >= 1 << 31:
                raise BadValue(f"distributedInfo.{key}", told[key], "a whole number")
            if number >= 0:  # Kineto writes -1 outside a process group.
                setattr(recording, key, number)
    recording.origin_ns = to_ns("baseTimeNanoseconds", fields.get("baseTimeNanoseconds") or 0, 0)
    recording.host = to_text(fields.get("host_name")) or recording.host
