"""Recognises a file by its content, and publishes it as one stream."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ticktrace_importers import (
    archives,
    calibration,
    chrome,
    files,
    folders,
    minddata,
    msprobe,
    op_range,
)
from ticktrace_importers.json_stream import JsonReader
from ticktrace_importers.recording import Position, Recording
from ticktrace_importers.sources import Source
from ticktrace_importers.values import field, located
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadInput

_HEAD = 1 << 16
_KNOWN = "a Chrome trace, MindSpore's operator ranges, a MindData profile or an msprobe dump"
# The protobuf XSpace: the length of its first plane, perhaps that plane's id, and then its name.
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_XPLANE = re.compile(
    rb"\x0a%s(?:\x08%s)?\x12%s(?:/host:|/device:|/custom:|Task Environment)" % ((_VARINT,) * 3)
)
_JSON_FIELDS = {key.lower() for key in (*chrome.FIELDS, *msprobe.FIELDS, *minddata.FIELDS)}


class OtherJson(BadInput):
    """The file is sound JSON of a kind that has nothing to import."""


@dataclass(frozen=True)
class Summary:
    rank: int
    events: int
    skipped: Counter[str]
    position: Position
    fault: str  # if only the file's beginning was imported
    warning: str  # of what was mended in the file


def import_file(
    source: Source,
    job: str,
    attempt: str,
    publish: Callable[[Batch], None],
    progress: Callable[[int], None] = lambda position: None,
) -> Summary:
    """Raises BadInput having published nothing.

    A part of a faulty file would stay in the store beside the mended file, which is another stream.
    """
    path, before = source.path, source.before
    with closing(Recording(source.rank or 0, folders.host(path), before)) as recording:
        with located(path):
            _read(path, recording, progress)
        if source.given_rank is not None:
            recording.rank = source.given_rank
        for batch in recording.batches(job, attempt):
            publish(batch)
    rows, fault = recording.rows, recording.fault and f"{path}: {recording.fault}"
    position = Position(
        recording.stream(job, attempt), recording.entries, rows.count, rows.flow_ends
    )
    events = rows.count - (before.events if before else 0)
    return Summary(recording.rank, events, recording.skipped, position, fault, recording.warning)


def _read(path: Path, recording: Recording, progress: Callable[[int], None]) -> None:
    if op_range.is_one(head := files.head(path, _HEAD)):
        return op_range.read(path, recording, progress)
    if archives.has_magic(head):
        raise BadInput(f"{path}: it is an archive inside an archive; unpack the outer one first")
    if _XPLANE.match(head) or path.name.lower().endswith(".xplane.pb"):
        raise BadInput(
            f"{path}: it is an XPlane profile of JAX, TensorFlow or XLA, which is not read; import"
            " the JSON instead: the HOST.trace.json.gz that the profiler writes beside it, or the"
            " perfetto_trace.json.gz of jax.profiler.trace(create_perfetto_trace=True)"
        )
    if not (text := files.as_text(head).lstrip()):
        raise BadInput(f"{path}: is empty")
    if calibration.is_start_log(text):
        calibration.anchor(path)
        raise BadInput(f"{path}: it is a calibration; import the folder with its operator ranges")
    if text[0] in "[{":
        return _read_json(path, recording, progress)
    if not minddata.read_text(path, text, recording):
        raise BadInput(f"{path}: its format is unknown: it begins {text[:20]!r}, expected {_KNOWN}")


def _read_json(path: Path, recording: Recording, progress: Callable[[int], None]) -> None:
    with files.opened(path) as file:
        reader = JsonReader(file, str(path), progress, _JSON_FIELDS)
        is_trace = chrome.read(path, reader, recording)
    recording.content = reader.digest.digest()
    recording.warning = reader.warning
    about = reader.fields
    if (
        is_trace
        or msprobe.read(path, about, recording)
        or minddata.read_json(path, about, recording)
    ):
        return
    if field(about, "traceEvents") is not None:
        raise BadInput(f'{path}: expected an array named "traceEvents", in just that letter case')
    raise OtherJson(f'{path}: it is JSON with no "traceEvents" and no "ph", expected {_KNOWN}')
