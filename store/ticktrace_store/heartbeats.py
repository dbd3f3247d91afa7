"""Each stream's last report, kept under `streams/` so that it outlives the log."""

import json
import posixpath
import time
import uuid
from collections.abc import Container, Iterable
from contextlib import suppress

import msgspec

from ticktrace_schemas.seen import SeenEvents
from ticktrace_schemas.status import StreamStatus, merge_reports
from ticktrace_store import layout
from ticktrace_store.files import DamagedFile, FileGone, OnDamage, StoreFiles, ignore_damage


def update(
    files: StoreFiles,
    job: str,
    partition: int,
    reports: Iterable[StreamStatus],
    seen: SeenEvents,
    on_damage: OnDamage = ignore_damage,
) -> None:
    """Stores these reports with the partition's earlier ones.

    It writes a new file and removes only those that it has read, so a writer that was stalled
    cannot undo its successor's work. Readers merge whatever files there are.
    """
    now_ns = time.time_ns()
    folder = layout.streams_folder(job)
    prefix = f"{partition:04d}-"
    statuses, paths_read = _read_all(files, folder, prefix, on_damage)
    updates: dict[str, StreamStatus] = {}
    merge_reports(updates, reports)
    merge_reports(statuses, updates.values())
    for stream in updates:
        missing = seen.count_missing(stream, statuses[stream].events)
        statuses[stream] = statuses[stream].as_stored(now_ns, missing)
    _replace_files(files, f"{folder}/{prefix}", list(statuses.values()), paths_read)


def expire(files: StoreFiles, job: str, before_ns: int, spared: Container[str]) -> set[str]:
    """Removes a job's reports, and its damaged report files, that were stored before this time.

    Those of the `spared` streams stay. Returns the streams of the others.
    """
    folder = layout.streams_folder(job)
    damaged: list[DamagedFile] = []
    expired: set[str] = set()
    partition_prefixes = {name.partition("-")[0] + "-" for name in files.list_names(folder)}
    for prefix in partition_prefixes:
        statuses, paths_read = _read_all(files, folder, prefix, damaged.append)
        kept = [
            status
            for status in statuses.values()
            if (status.stored_ns or status.started_ns) >= before_ns or status.stream in spared
        ]
        if len(kept) < len(statuses):
            _replace_files(files, f"{folder}/{prefix}", kept, paths_read)
            expired |= statuses.keys() - {status.stream for status in kept}
    infos = files.list_files(folder) if damaged else {}
    for damage in damaged:
        name = posixpath.basename(damage.path)
        if name in infos and infos[name].written_seconds * 1e9 < before_ns:
            files.remove(damage.path)
    return expired


def load(
    files: StoreFiles, job: str, on_damage: OnDamage = ignore_damage, partition: int | None = None
) -> dict[str, StreamStatus]:
    """Returns the last stored report of each stream of a job, or of one of its partitions."""
    prefix = "" if partition is None else f"{partition:04d}-"
    statuses, _ = _read_all(files, layout.streams_folder(job), prefix, on_damage)
    return statuses


def _replace_files(
    files: StoreFiles, path_prefix: str, statuses: list[StreamStatus], old_paths: set[str]
) -> None:
    """Writes the reports to a new file, and only then removes the old ones."""
    if statuses:
        content = {"version": layout.FORMAT_VERSION, "streams": statuses}
        files.create(f"{path_prefix}{uuid.uuid4().hex}.json", msgspec.json.encode(content))
    for path in old_paths:
        files.remove(path)


def _read_all(
    files: StoreFiles, folder: str, prefix: str, on_damage: OnDamage
) -> tuple[dict[str, StreamStatus], set[str]]:
    """Merges the files whose names have this prefix. Also returns the paths that could be read."""
    statuses: dict[str, StreamStatus] = {}
    paths_tried: set[str] = set()
    paths_read: set[str] = set()
    while True:
        paths = {
            f"{folder}/{name}"
            for name in files.list_names(folder)
            if name.startswith(prefix) and name.endswith(".json")
        }
        with suppress(
            FileGone
        ):  # A newer file has just taken its place, so the listing is repeated.
            for path in paths - paths_tried:
                paths_tried.add(path)
                try:
                    merge_reports(statuses, _read_file(files, path))
                    paths_read.add(path)
                except DamagedFile as damage:
                    on_damage(damage)
            return statuses, paths_read


def _read_file(files: StoreFiles, path: str) -> list[StreamStatus]:
    with files.open(path) as file:
        try:
            content = json.load(file)
            layout.check_version(content, files.describe(path))
            # Fields that a later release has added are ignored.
            return msgspec.convert(content["streams"], list[StreamStatus])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedFile(files, path, f"not a list of streams: {error}") from None
