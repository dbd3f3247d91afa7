"""Each stream's last report, kept under `streams/` so that it outlives the log."""

import dataclasses
import json
import math
import posixpath
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from ticktrace_schemas.seen import Seen
from ticktrace_schemas.status import Status, merge
from ticktrace_store import layout
from ticktrace_store.files import Damaged, Files, Gone, OnDamage, ignore


def update(
    files: Files,
    job: str,
    partition: int,
    reports: Iterable[Status],
    seen: Seen,
    on_damage: OnDamage = ignore,
) -> dict[str, Status]:
    """Stores these reports beside the partition's earlier ones, and gives them all.

    It writes a new file and removes only those that it has read, so a writer that was stalled
    cannot undo its successor's work. Readers merge whatever files there are.
    """
    folder, prefix, now_ns = layout.streams_folder(job), f"{partition:04d}-", time.time_ns()
    known, read = _merged(files, folder, prefix, on_damage)
    merge(latest := dict[str, Status](), reports)
    merge(known, latest.values())
    for stream in latest:
        missing = seen.missing(stream, known[stream].events)
        known[stream] = dataclasses.replace(known[stream], stored_ns=now_ns, missing=missing)
    _rewrite(files, f"{folder}/{prefix}", list(known.values()), read)
    return known


def expire(files: Files, job: str, before_ns: int) -> None:
    folder = layout.streams_folder(job)
    damaged: list[Damaged] = []
    for prefix in {name.partition("-")[0] + "-" for name in files.names(folder)}:
        known, read = _merged(files, folder, prefix, damaged.append)
        kept = [s for s in known.values() if (s.stored_ns or s.started_ns) >= before_ns]
        if len(kept) < len(known):
            _rewrite(files, f"{folder}/{prefix}", kept, read)
    written = files.modified(folder) if damaged else {}
    for damage in damaged:
        if written.get(posixpath.basename(damage.path), math.inf) * 1e9 < before_ns:
            files.remove(damage.path)


def load(files: Files, job: str, on_damage: OnDamage = ignore) -> dict[str, Status]:
    return _merged(files, layout.streams_folder(job), "", on_damage)[0]


def _rewrite(files: Files, prefix: str, streams: list[Status], replaced: set[str]) -> None:
    if streams:
        content = {"version": layout.FORMAT_VERSION, "streams": streams}
        files.create(f"{prefix}{uuid.uuid4().hex}.json", msgspec.json.encode(content))
    for path in replaced:
        files.remove(path)


def _merged(
    files: Files, folder: str, prefix: str, on_damage: OnDamage
) -> tuple[dict[str, Status], set[str]]:
    """The latest reports in the folder's files, and the paths of those that could be read."""
    known: dict[str, Status] = {}
    tried: set[str] = set()
    read: set[str] = set()
    while True:
        names = [n for n in files.names(folder) if n.startswith(prefix) and n.endswith(".json")]
        with suppress(Gone):  # A newer file has just taken its place.
            for path in {f"{folder}/{name}" for name in names} - tried:
                tried.add(path)
                try:
                    merge(known, _read(files, path))
                    read.add(path)
                except Damaged as damage:
                    on_damage(damage)
            return known, read


def _read(files: Files, path: str) -> list[Status]:
    with files.open(path) as file:
        try:
            content = json.load(file)
            layout.check_version(content, files.describe(path))
            return msgspec.convert(content["streams"], list[Status])  # It ignores later fields.
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(files, path, f"not a list of streams: {error}") from None
