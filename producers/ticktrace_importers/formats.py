"""Recognises a file by its content, and publishes it as one stream."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from ticktrace_importers import (
    archives,
    calibration,
    chrome,
    files,
    flight_dump,
    flight_recorder,
    folders,
    minddata,
    msprobe,
    op_range,
)
from ticktrace_importers.json_stream import JsonReader
from ticktrace_importers.recording import ImportPosition, ParsedFile
from ticktrace_importers.sources import SourceFile
from ticktrace_importers.values import errors_at, get_field
from ticktrace_schemas import encoding
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import BadInput

_HEAD_BYTES = 1 << 16
_KNOWN_FORMATS = (
    "a Chrome trace, MindSpore's operator ranges, a MindData profile, an msprobe dump"
    " or a Flight Recorder dump"
)
# The protobuf XSpace: the length of its first plane, perhaps that plane's id, and then its name.
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_XPLANE_START = re.compile(
    rb"\x0a%s(?:\x08%s)?\x12%s(?:/host:|/device:|/custom:|Task Environment)"
    % (_VARINT, _VARINT, _VARINT)
)
_TOP_LEVEL_KEYS = {
    key.lower()
    for reader in (chrome, msprobe, minddata, flight_dump)
    for key in reader.TOP_LEVEL_KEYS
}


class UnrelatedJson(BadInput):
    """The file is valid JSON of a kind that has nothing to import."""


@dataclass(frozen=True)
class ImportSummary:
    """The outcome of importing one file."""

    rank: int
    events: int  # how many this import has published
    skipped: Counter[str]  # how many entries were left out, by reason
    position: ImportPosition  # where to go on if the file grows
    fault: str  # why only the file's beginning was imported, or ""
    warning: str  # what had to be repaired in the file, or ""


def import_file(
    source: SourceFile,
    job: str,
    attempt: str,
    publish: Callable[[Batch], None],
    progress: Callable[[int], None] = lambda position: None,
) -> ImportSummary:
    """Reads a file, and then passes its events to `publish` as raw batches.

    `progress` is called with the number of bytes of the file that have been read.

    If it raises BadInput, nothing has been published. A part of a faulty file would stay in the
    store beside the repaired file, which is another stream.
    """
    path = source.path
    recording = ParsedFile(
        rank=source.rank or 0, host=folders.host(path), resume_from=source.resume_from
    )
    with closing(recording):
        with errors_at(path):
            _read(source, recording, progress)
        if source.rank_override is not None:
            recording.rank = source.rank_override
        for batch in recording.batches(job, attempt):
            publish(batch)
    position = recording.position(job, attempt)
    earlier_events = source.resume_from.events if source.resume_from else 0
    return ImportSummary(
        rank=recording.rank,
        events=position.events - earlier_events,
        skipped=recording.skipped,
        position=position,
        fault=f"{path}: {recording.fault}" if recording.fault else "",
        warning=recording.warning,
    )


def _read(source: SourceFile, recording: ParsedFile, progress: Callable[[int], None]) -> None:
    path = source.path
    head = files.read_head(path, _HEAD_BYTES)
    if op_range.has_magic(head):
        op_range.read(path, recording, progress)
        return
    if flight_dump.is_pickle(head):
        flight_recorder.read_pickle(source, recording)
        progress(path.stat().st_size)
        return
    if archives.has_magic(head):
        raise BadInput(f"{path}: it is an archive inside an archive; unpack the outer one first")
    if _XPLANE_START.match(head) or path.name.lower().endswith(".xplane.pb"):
        raise BadInput(
            f"{path}: it is an XPlane profile of JAX, TensorFlow or XLA, which is not read; import"
            " the JSON instead: the HOST.trace.json.gz that the profiler writes beside it, or the"
            " perfetto_trace.json.gz of jax.profiler.trace(create_perfetto_trace=True)"
        )
    text = encoding.decode(head, errors="replace").lstrip()
    if not text:
        raise BadInput(f"{path}: is empty")
    if calibration.is_start_log(text):
        calibration.read_anchor(path)  # If it is faulty, its own error is the more useful one.
        raise BadInput(f"{path}: it is a calibration; import the folder with its operator ranges")
    if text[0] in "[{":
        _read_json(source, recording, progress)
    elif not minddata.read_text(path, text, recording):
        raise BadInput(
            f"{path}: its format is unknown: it begins {text[:20]!r}, expected {_KNOWN_FORMATS}"
        )


def _read_json(source: SourceFile, recording: ParsedFile, progress: Callable[[int], None]) -> None:
    path = source.path
    with files.open_file(path) as file:
        reader = JsonReader(file, str(path), progress, wanted_keys=_TOP_LEVEL_KEYS)
        is_trace = chrome.read(path, reader, recording)
    recording.fingerprint = reader.digest.digest()
    recording.warning = reader.warning
    if is_trace:
        return
    if flight_dump.has_dump_keys(reader.fields):
        flight_recorder.read(source, reader.fields, recording)
        return
    if msprobe.read(path, reader.fields, recording):
        return
    if minddata.read_json(path, reader.fields, recording):
        return
    if get_field(reader.fields, "traceEvents") is not None:
        raise BadInput(f'{path}: expected an array named "traceEvents", in just that letter case')
    raise UnrelatedJson(
        f'{path}: it is JSON with no "traceEvents" and no "ph", expected {_KNOWN_FORMATS}'
    )
