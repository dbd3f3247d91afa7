"""Each stream's last report, kept under `streams/` so that it outlives the log."""

import dataclasses
import json
import uuid
from collections.abc import Iterable

from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.status import OpenSpan, Status, merge
from ticktrace_store import layout
from ticktrace_store.files import Files


def update(files: Files, job: str, partition: int, reports: Iterable[Status]) -> dict[str, Status]:
    """Stores these reports beside the partition's earlier ones, and gives them all.

    It writes a new file and removes only those that it has read, so a writer that was stalled
    cannot undo its successor's work. Readers merge whatever files there are.
    """
    folder = layout.streams_folder(job)
    known, read = _merged(files, folder, f"{partition:04d}-")
    merge(known, reports)
    streams = [dataclasses.asdict(status) for status in known.values()]
    content = json.dumps({"version": layout.FORMAT_VERSION, "streams": streams})
    files.create(f"{folder}/{partition:04d}-{uuid.uuid4().hex}.json", content.encode())
    for path in read:
        files.remove(path)
    return known


def load(files: Files, job: str | None) -> dict[str, Status]:
    """The streams of one job, or of all."""
    if job is not None:
        return _merged(files, layout.streams_folder(job))[0]
    folders = (f"streams/{name}" for name in files.names("streams"))
    return {key: status for f in folders for key, status in _merged(files, f)[0].items()}


def _merged(files: Files, folder: str, prefix: str = "") -> tuple[dict[str, Status], set[str]]:
    """The latest reports in the folder's files, and the paths of those."""
    known: dict[str, Status] = {}
    read: set[str] = set()
    while True:
        names = [n for n in files.names(folder) if n.startswith(prefix) and n.endswith(".json")]
        try:
            for path in {f"{folder}/{name}" for name in names} - read:
                merge(known, _read(files, path))
                read.add(path)
        except RetryLater:
            if files.exists(path):  # If not, a newer file has just taken its place.
                raise
        else:
            return known, read


def _read(files: Files, path: str) -> list[Status]:
    with files.open(path) as file:
        try:
            content = json.load(file)
            layout.check_version(content, files.describe(path))
            return [
                Status(**stream | {"open_spans": [OpenSpan(**s) for s in stream["open_spans"]]})
                for stream in content["streams"]
            ]
        except (ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{files.describe(path)}: not a list of streams: {error}") from None
