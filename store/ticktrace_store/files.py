"""The few operations that the store needs, on a local folder or an fsspec URL."""

import errno
import os
import posixpath
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ticktrace_schemas.access import Access
from ticktrace_schemas.errors import BadInput, RetryLater

_SCRATCH, _SCRATCH_SECONDS = "tmp", 86_400
_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV)
_UNREADABLE = (errno.EACCES, errno.EISDIR, errno.EIO, errno.EBADMSG, errno.EUCLEAN)


class Damaged(BadInput):
    """This one file cannot be read, now or later. Go on without it."""

    def __init__(self, files: "Files", path: str, cause: object) -> None:
        super().__init__(f"{files.describe(path)}: {cause}")
        self.path = path


OnDamage = Callable[[Damaged], None]


def ignore(damage: Damaged) -> None:
    """For a reader that has nobody to tell."""


class Gone(RetryLater):
    """The file was listed, and has since expired or been replaced by a newer one."""


class Files:
    """Paths are relative to the store. A file appears whole or not at all."""

    def __init__(self, location: str, data_dir: Path | None = None) -> None:
        """A local store that is made inside `data_dir` gets that folder's rights."""
        self.location = location
        self._data_dir = data_dir
        try:
            if "://" in location:
                self._fs, self._root = fsspec.url_to_fs(location, use_listings_cache=False)
            else:  # Not through the URL parser, which gives "::" and "~" a meaning.
                self._fs, self._root = LocalFileSystem(), os.path.abspath(location)
        except (ValueError, ImportError) as error:
            raise BadInput(f"store {location}: {error}") from None

    def check(self) -> None:
        """Raises BadInput unless the store can create a file only if it is absent."""
        refusal = BadInput(
            f"store {self.location}: it cannot create a file only if that is absent, so events"
            " could be lost or doubled; use a file system with hard links, or an S3 service that"
            " honours If-None-Match"
        )
        # fsspec's own stand-in looks first and then writes, which two writers can both do.
        write = getattr(self._fs.pipe_file, "__func__", None)
        is_stand_in = write is fsspec.AbstractFileSystem.pipe_file
        if "::" in self.location or (is_stand_in and not self._is_local):
            raise refusal
        try:
            with self._probe() as path:
                if self.create(path, b"again"):
                    raise refusal
        except RetryLater as error:
            cause = error.__cause__
            unsupported = isinstance(cause, OSError) and cause.errno in _UNSUPPORTED
            if unsupported or isinstance(cause, NotImplementedError | TypeError):
                raise refusal from error
            raise
        before = self.now() - _SCRATCH_SECONDS
        for name, at in self.modified(_SCRATCH).items():
            if at < before and name.endswith(".ticktrace"):  # Its writer was killed.
                self.remove(f"{_SCRATCH}/{name}")

    def now(self) -> float:
        """By the store's own clock, which is the one that dates its files."""
        with self._probe() as path, self._errors():
            return _modified(self._fs.info(self._full(path)))

    def create(self, path: str, data: bytes) -> bool:
        """False if the file exists. After a lost answer it may be this call's own."""
        try:
            with self._errors():
                if self._is_local:
                    self._write_local(path, data, os.link)
                else:
                    self._fs.pipe_file(self._full(path), data, mode="create")
        except RetryLater:  # Services differ in how they say that the file exists.
            with suppress(RetryLater):
                if self.exists(path):
                    return False
            raise
        return True

    def replace(self, path: str, data: bytes) -> None:
        with self._errors():
            if self._is_local:
                self._write_local(path, data, os.replace)
            else:
                self._fs.pipe_file(self._full(path), data)

    def remove(self, path: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            self._fs.rm_file(self._full(path))

    def exists(self, path: str) -> bool:
        with self._errors():
            return bool(self._fs.exists(self._full(path)))

    def names(self, folder: str) -> list[str]:
        with self._errors():
            try:
                if self._is_local:
                    return sorted(os.listdir(self._full(folder)))
                return sorted(map(_name, self._fs.ls(self._full(folder), detail=False)))
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error.__cause__):
                    raise
                return []

    def modified(self, folder: str) -> dict[str, float]:
        """When each of the folder's files was written, in Unix seconds."""
        with self._errors(), suppress(FileNotFoundError):
            found = self._fs.ls(self._full(folder), detail=True)
            return {_name(one["name"]): _modified(one) for one in found if one["type"] == "file"}
        return {}

    @contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        try:
            with self._fs.open(self._full(path), "rb") as file:
                yield file
        except BadInput:
            raise
        except Exception as error:
            code = error.errno if isinstance(error, OSError) else None
            is_dead_link = code == errno.ENOENT and os.path.islink(self._full(path))
            if self._is_local and code and (code in _UNREADABLE or is_dead_link):
                raise Damaged(self, path, os.strerror(code)) from error
            # s3fs says EBUSY of a file that is replaced while it is read.
            is_gone = code == errno.EBUSY or isinstance(error, FileNotFoundError)
            raise (Gone if is_gone else RetryLater)(f"{self.describe(path)}: {error}") from error

    def check_end(self, path: str, end: bytes) -> None:
        """Raises Damaged for a file that ends otherwise. An object on S3 is never cut short."""
        if self._is_local:
            with self.open(path) as file:
                file.seek(max(file.seek(0, os.SEEK_END) - len(end), 0))
                if file.read() != end:
                    raise Damaged(self, path, "it is cut short")

    def describe(self, path: str) -> str:
        return posixpath.join(self.location, path)

    @property
    def _is_local(self) -> bool:
        return isinstance(self._fs, LocalFileSystem)

    def _full(self, path: str) -> str:
        return posixpath.join(self._root, path)

    @contextmanager
    def _probe(self) -> Iterator[str]:
        self.create(path := _scratch_name(), b"probe")
        try:
            yield path
        finally:
            self.remove(path)

    def _access(self) -> Access:
        root = Path(self._root)
        is_new_in_data_dir = self._data_dir in root.parents and not root.exists()
        return Access.of(self._data_dir if self._data_dir and is_new_in_data_dir else root)

    def _write_local(self, path: str, data: bytes, publish: Callable[[Path, Path], None]) -> None:
        target, temporary = Path(self._full(path)), Path(self._full(_scratch_name()))
        new_folders = [folder for folder in target.parents if not folder.exists()]
        access = self._access()
        for folder in (target.parent, temporary.parent):
            access.make_folder(folder)
        try:
            with open(access.open(temporary), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            publish(temporary, target)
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
        except Exception as error:  # Each of fsspec's back ends has its own kinds.
            raise RetryLater(f"store {self.location}: {error}") from error


def _scratch_name() -> str:
    return f"{_SCRATCH}/{uuid.uuid4().hex}.ticktrace"


def _name(path: str) -> str:
    return posixpath.basename(path.rstrip("/"))


def _modified(info: dict[str, Any]) -> float:
    at = info.get("mtime") or info.get("LastModified") or info["created"]
    return at.timestamp() if isinstance(at, datetime) else float(at)
