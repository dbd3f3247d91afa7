"""`import --follow`: which files of a folder are due, and how far each has been imported.

The journal, version 1, is a JSON object with `version` and `files`. That has, by path, the file's
`version` (its size and time, or nothing if it failed), its `beginning` (a length and a SHA-256),
and the `position` up to which it is imported.
"""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ticktrace_importers import files, op_range, sources
from ticktrace_importers.recording import ImportPosition
from ticktrace_importers.sources import SourceFile
from ticktrace_schemas import atomic_file
from ticktrace_schemas.access import Access
from ticktrace_schemas.errors import BadInput

FORMAT_VERSION = 1

_QUIET_SECONDS = 2.0
_MAX_RETRY_SECONDS = 300.0
_CLOSING_BYTES = 16  # A writer that adds to a JSON file first takes its last brackets away.


@dataclass
class _PendingFile:
    version: list[int]  # its size, and when it was changed
    due_at: float
    retry_seconds: float = _QUIET_SECONDS  # after its next failure


class FolderWatcher:
    """Finds the files that are new or have grown, and keeps the journal of what is imported.

    The journal is written after the events. Only a file that has grown depends on it.
    """

    def __init__(
        self, folders: list[Path], journal: Path, access: Access, warn: Callable[[str], None]
    ) -> None:
        self._folders = folders
        self._journal = journal
        self._access = access
        self._warn = warn
        self._pending: dict[Path, _PendingFile] = {}
        self._beginnings: dict[Path, list[Any]] = {}
        self._entries = _read_journal(journal)

    def due(self) -> list[SourceFile]:
        """The files to import now, each with the position to go on from."""
        present = []
        for folder in self._folders:
            if folder.is_dir():
                present += sources.find(folder)
        imported = {source.path for source in present if _key(source) in self._entries}
        duplicates = sources.find_duplicates(present, imported)
        due = []
        for source in present:
            with suppress(OSError, BadInput):  # It is gone again, or not readable yet.
                if source.path not in duplicates and self._is_due(source):
                    due.append(self._with_position(source))
        return due

    def note_result(
        self, source: SourceFile, position: ImportPosition | None, is_whole: bool
    ) -> None:
        """Records an import. A file that failed is retried, as its calibration may yet come."""
        pending = self._pending[source.path]
        pending.due_at = time.monotonic() + pending.retry_seconds
        pending.retry_seconds = min(2 * pending.retry_seconds, _MAX_RETRY_SECONDS)
        if not (is_whole or position):
            return
        self._entries[_key(source)] = {
            "version": pending.version if is_whole else [],
            "beginning": self._beginnings[source.path],
            "position": position,
        }
        with atomic_file.writing(self._journal, self._access) as file:
            file.write(json.dumps({"version": FORMAT_VERSION, "files": self._entries}).encode())

    def _is_due(self, source: SourceFile) -> bool:
        """Operator ranges are read as they come, and any other file once it is quiet."""
        stat = source.path.stat()
        version = [stat.st_size, stat.st_mtime_ns]
        if not stat.st_size or self._entries.get(_key(source), {}).get("version") == version:
            return False
        pending = self._pending.get(source.path)
        if pending and pending.version == version:
            return time.monotonic() >= pending.due_at
        self._pending[source.path] = _PendingFile(version, time.monotonic() + _QUIET_SECONDS)
        return op_range.has_magic(files.read_head(source.path, 128))

    def _with_position(self, source: SourceFile) -> SourceFile:
        path = source.path
        size, _ = self._pending[path].version
        self._beginnings[path] = _beginning(path, size - _CLOSING_BYTES)
        entry = self._entries.get(_key(source), {})
        if not entry.get("position"):
            return source
        known_size, _ = entry["beginning"]
        if _beginning(path, known_size) == entry["beginning"]:
            return replace(source, resume_from=ImportPosition(*entry["position"]))
        self._warn(f"warning: {path} has been written anew, and is stored beside what it had")
        del self._entries[_key(source)]
        return source


def _read_journal(journal: Path) -> dict[str, dict[str, Any]]:
    try:
        content = json.loads(journal.read_bytes())
        version = content["version"]
        entries: dict[str, dict[str, Any]] = content["files"]
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{journal}: not a journal of --follow: {error}") from None
    if version > FORMAT_VERSION:
        raise BadInput(f"{journal}: journal format {version} needs a newer ticktrace")
    return entries


def _key(source: SourceFile) -> str:
    return str(source.path.resolve())


def _beginning(path: Path, size: int) -> list[Any]:
    """A length, and the hash of so many of a file's first bytes."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while data := file.read(min(max(size - file.tell(), 0), 1 << 20)):
            digest.update(data)
    return [size, digest.hexdigest()]
