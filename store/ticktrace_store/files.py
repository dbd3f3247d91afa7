"""The few operations that the store needs, on a local folder or an fsspec URL."""

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ticktrace_schemas.errors import BadInput, RetryLater


class Files:
    """Paths are relative to the store. A file appears whole or not at all, and never changes."""

    def __init__(self, location: str) -> None:
        self.location = location
        try:
            if "://" in location:
                self._fs, self._root = fsspec.url_to_fs(location, use_listings_cache=False)
            else:  # Not through the URL parser, which gives "::" and "~" a meaning.
                self._fs, self._root = LocalFileSystem(), os.path.abspath(location)
        except (ValueError, ImportError) as error:
            raise BadInput(f"store {location}: {error}") from None

    def create(self, path: str, data: bytes) -> bool:
        """False if the file exists, which then stays as it is."""
        with self._errors():
            try:
                self._write(path, data)
            except FileExistsError:
                if self.exists(path):
                    return False
                raise
        return True

    def remove(self, path: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            self._fs.rm_file(self._full(path))

    def exists(self, path: str) -> bool:
        with self._errors():
            return bool(self._fs.exists(self._full(path)))

    def names(self, folder: str) -> list[str]:
        with self._errors():
            try:
                found = self._fs.ls(self._full(folder), detail=False)
            except FileNotFoundError:
                return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in found)

    @contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        with self._errors(), self._fs.open(self._full(path), "rb") as file:
            yield file

    def describe(self, path: str) -> str:
        return posixpath.join(self.location, path)

    def _full(self, path: str) -> str:
        return posixpath.join(self._root, path)

    def _write(self, path: str, data: bytes) -> None:
        if not isinstance(self._fs, LocalFileSystem):
            self._fs.pipe_file(self._full(path), data, mode="create")
            return
        target, temporary = Path(self._full(path)), Path(self._root, "tmp", uuid.uuid4().hex)
        new_folders = [folder for folder in target.parents if not folder.exists()]
        for folder in (target.parent, temporary.parent):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.link(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
        for entry in (target, *new_folders):
            fd = os.open(entry.parent, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RetryLater(f"store {self.location}: {error}") from error
