"""Each stream's last report, kept under `streams/` so that it outlives the log."""

import dataclasses
import json
from collections.abc import Iterable

from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.status import OpenSpan, Status, merge
from ticktrace_store import layout
from ticktrace_store.files import Files


def update(files: Files, job: str, partition: int, reports: Iterable[Status]) -> dict[str, Status]:
    """Stores these reports beside the partition's earlier ones, and gives them all."""
    path, known = layout.streams_file(job, partition), dict[str, Status]()
    if files.exists(path):
        merge(known, _read(files, path))
    merge(known, reports)
    streams = [dataclasses.asdict(status) for status in known.values()]
    files.replace(path, json.dumps({"version": layout.FORMAT_VERSION, "streams": streams}).encode())
    return known


def load(files: Files, job: str | None) -> dict[str, Status]:
    """The streams of one job, or of all."""
    known: dict[str, Status] = {}
    for folder in files.names("streams") if job is None else [layout.job_folder(job)]:
        for name in files.names(f"streams/{folder}"):
            if name.endswith(".json"):
                merge(known, _read(files, f"streams/{folder}/{name}"))
    return known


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
