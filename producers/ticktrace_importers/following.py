"""`import --follow`: which files of a folder are due, and how far each has been imported."""

import hashlib
import json
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ticktrace_cli import console
from ticktrace_importers import files, op_range, sources
from ticktrace_importers.recording import Position
from ticktrace_importers.sources import Source
from ticktrace_schemas.access import Access
from ticktrace_schemas.errors import BadInput

FORMAT_VERSION = 1
_QUIET_SECONDS, _LONGEST_WAIT = 2.0, 300.0
_CLOSING_BYTES = 16  # A writer that adds to a JSON file first takes its last brackets away.


@dataclass
class _Seen:
    version: list[int]  # its size, and when it was changed
    due_at: float
    wait: float = _QUIET_SECONDS  # after its next failure


class FolderWatcher:
    """The journal is written after the events. Only a file that has grown depends on it."""

    def __init__(self, folders: list[Path], journal: Path, access: Access) -> None:
        self._folders, self._journal = folders, journal
        self._access = access
        self._seen: dict[Path, _Seen] = {}
        self._beginnings: dict[Path, list[Any]] = {}
        self._done: dict[str, dict[str, Any]] = {}
        with suppress(FileNotFoundError):
            try:
                content = json.loads(journal.read_bytes())
                version, self._done = content["version"], content["files"]
            except (ValueError, KeyError, TypeError) as error:
                raise BadInput(f"{journal}: not a journal of --follow: {error}") from None
            if version > FORMAT_VERSION:
                raise BadInput(f"{journal}: journal format {version} needs a newer ticktrace")

    def due(self) -> list[Source]:
        found = [s for folder in self._folders if folder.is_dir() for s in sources.find(folder)]
        covered = sources.covered(found, {s.path for s in found if _key(s) in self._done})
        due = []
        for source in (source for source in found if source.path not in covered):
            with suppress(OSError, BadInput):  # It is gone again, or not readable yet.
                if self._is_due(source):
                    due.append(self._resumed(source))
        return due

    def note(self, source: Source, position: Position | None, is_whole: bool) -> None:
        """One that has failed is tried again, ever more rarely: its calibration may yet come."""
        seen = self._seen[source.path]
        seen.due_at, seen.wait = time.monotonic() + seen.wait, min(2 * seen.wait, _LONGEST_WAIT)
        if is_whole or position:
            version, beginning = seen.version * is_whole, self._beginnings[source.path]
            about = {"version": version, "beginning": beginning, "position": position}
            self._done[_key(source)] = about
            with console.writing(self._journal, self._access) as file:
                file.write(json.dumps({"version": FORMAT_VERSION, "files": self._done}).encode())

    def _is_due(self, source: Source) -> bool:
        """Operator ranges are read as they come, and any other file once it is quiet."""
        stat, now = source.path.stat(), time.monotonic()
        version, seen = [stat.st_size, stat.st_mtime_ns], self._seen.get(source.path)
        if self._done.get(_key(source), {}).get("version") == version or not stat.st_size:
            return False
        if not seen or seen.version != version:
            seen = self._seen[source.path] = _Seen(version, now + _QUIET_SECONDS)
            return op_range.is_one(files.head(source.path, 128))
        return now >= seen.due_at

    def _resumed(self, source: Source) -> Source:
        path, done = source.path, self._done.get(_key(source), {})
        self._beginnings[path] = _beginning(path, self._seen[path].version[0] - _CLOSING_BYTES)
        if not done.get("position"):
            return source
        if _beginning(path, done["beginning"][0]) == done["beginning"]:
            return replace(source, before=Position(*done["position"]))
        console.say(f"warning: {path} has been written anew, and is stored beside what it had")
        del self._done[_key(source)]
        return source


def _key(source: Source) -> str:
    return str(source.path.resolve())


def _beginning(path: Path, size: int) -> list[Any]:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while (rest := size - file.tell()) > 0 and (data := file.read(min(rest, 1 << 20))):
            digest.update(data)
    return [size, digest.hexdigest()]
