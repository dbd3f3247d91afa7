"""The few operations that the store needs, on a local folder or an fsspec URL."""

import errno
import io
import os
import posixpath
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ticktrace_schemas.access import Access
from ticktrace_schemas.errors import BadInput, RetryLater

_SCRATCH_FOLDER = "tmp"
_SCRATCH_SUFFIX = ".ticktrace"
_MAX_SCRATCH_AGE_SECONDS = 86_400
_UNSUPPORTED_ERRNOS = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV)
_UNSUPPORTED_ERRORS = (NotImplementedError, io.UnsupportedOperation, TypeError, KeyError)
_TIME_KEYS = ("mtime", "LastModified", "last_modified")  # a folder's or Google's, S3's, Azure's
_UNREADABLE_ERRNOS = (errno.EACCES, errno.EISDIR, errno.EIO, errno.EBADMSG, errno.EUCLEAN)


class DamagedFile(BadInput):
    """This one file cannot be read, now or later. Go on without it."""

    def __init__(self, files: "StoreFiles", path: str, cause: object) -> None:
        super().__init__(f"{files.describe(path)}: {cause}")
        self.path = path


OnDamage = Callable[[DamagedFile], None]


def ignore_damage(damage: DamagedFile) -> None:
    """Does nothing. It is the `OnDamage` of a caller that has nobody to report to."""


class DamagedFiles(dict[str, DamagedFile]):
    """By path. An owner's own method as `OnDamage` would keep it in memory until a collection."""

    def note(self, damage: DamagedFile) -> None:
        """Keeps the first damage of each file."""
        self.setdefault(damage.path, damage)


class FileGone(RetryLater):
    """The file was listed, and has since expired, been merged, or been replaced by a newer one."""


class FileInfo(NamedTuple):
    """What a listing says of a file."""

    size: int
    written_seconds: float  # in Unix time, by the store's clock


class StoreFiles:
    """The store's file system: a local folder, or whatever an fsspec URL names.

    Paths are relative to the store. A file appears whole or not at all, and never changes. An
    operation that fails raises RetryLater, unless it says otherwise.
    """

    def __init__(self, location: str, data_dir: Path | None = None) -> None:
        """A local store that is made inside `data_dir` gets that folder's permissions."""
        self.location = location
        self._data_dir = data_dir
        try:
            if "://" in location:
                self._fs, self._root = fsspec.url_to_fs(location, use_listings_cache=False)
            else:  # Not through the URL parser, which gives "::" and "~" a meaning.
                self._fs = LocalFileSystem()
                self._root = os.path.abspath(location)
        except (ValueError, ImportError) as error:
            raise BadInput(f"store {location}: {error}") from None

    def check(self) -> None:
        """Checks that the store can do all that its writers need, and clears out old scratch files.

        Raises BadInput, which names the file system, if it cannot.
        """
        unsafe_store = self._refusal(
            "cannot create a file only if that is absent, so events could be lost or doubled; use a"
            " file system with hard links, or an S3 service that honours If-None-Match"
        )
        # fsspec's own fallback looks first and then writes, which two writers can both do.
        pipe_file = getattr(self._fs.pipe_file, "__func__", None)
        is_fallback = pipe_file is fsspec.AbstractFileSystem.pipe_file
        if "::" in self.location or (is_fallback and not self.is_local):
            raise unsafe_store
        with self._refusing(unsafe_store):
            path = _new_scratch_path()
            self.create(path, b"probe")
            is_unsafe = self.create(path, b"again")
        with self._refusing(self._refusal("cannot list, read or remove a file")):
            is_listed = posixpath.basename(path) in self.list_names(_SCRATCH_FOLDER)
            with self.open(path) as file:
                file.seek(-1, os.SEEK_END)
                file.read()
            self.remove(path)
        if is_unsafe:
            raise unsafe_store
        if not is_listed:
            raise self._refusal("does not list a file as soon as that is written")
        with self._refusing(self._refusal("does not tell a file's size, or when it was written")):
            self._remove_old_scratch_files()

    def now(self) -> float:
        """Returns the Unix time in seconds by the store's own clock, which dates its files."""
        path = _new_scratch_path()
        self.create(path, b"probe")
        try:
            with self._as_retry_later():
                return self._file_info(self._fs.info(self._full_path(path))).written_seconds
        finally:
            self.remove(path)

    def create(self, path: str, data: bytes) -> bool:
        """Creates a file only if it is absent, and returns whether it did.

        If the service's answer is lost, it may return False for a file that this call has made.
        """
        try:
            with self._as_retry_later():
                if self.is_local:
                    self._create_local(path, data)
                else:
                    self._fs.pipe_file(self._full_path(path), data, mode="create")
        except RetryLater as error:
            if isinstance(error.__cause__, FileExistsError):
                return False
            # Services differ in how they say that the file exists.
            with suppress(RetryLater):
                if self.exists(path):
                    return False
            raise
        return True

    def remove(self, path: str) -> None:
        """Removes a file, if it exists."""
        with self._as_retry_later(), suppress(FileNotFoundError):
            self._fs.rm_file(self._full_path(path))

    def remove_folder(self, folder: str) -> None:
        """Removes a folder with all that is in it, if it exists."""
        with self._as_retry_later(), suppress(FileNotFoundError):
            if self.is_local:
                shutil.rmtree(self._full_path(folder))
            else:  # One by one, since `rm` would take a part of the store's own path for a pattern.
                for path in self._fs.find(self._full_path(folder)):
                    self._fs.rm_file(path)

    def exists(self, path: str) -> bool:
        with self._as_retry_later():
            return bool(self._fs.exists(self._full_path(path)))

    def list_names(self, folder: str) -> list[str]:
        """Lists a folder in order. A missing folder is empty, but a missing bucket fails."""
        with self._as_retry_later():
            try:
                if self.is_local:
                    return sorted(os.listdir(self._full_path(folder)))
                return sorted(map(_base_name, self._fs.ls(self._full_path(folder), detail=False)))
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error.__cause__):
                    raise
                return []

    def list_files(self, folder: str) -> dict[str, FileInfo]:
        """Describes each file of a folder, by name."""
        with self._as_retry_later(), suppress(FileNotFoundError):
            infos = self._fs.ls(self._full_path(folder), detail=True)
            return {
                _base_name(info["name"]): self._file_info(info)
                for info in infos
                if info["type"] != "directory"
            }
        return {}

    @contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        """Opens a file to read.

        Raises DamagedFile, FileGone or RetryLater, also for the block's reads.
        """
        try:
            with self._fs.open(self._full_path(path), "rb") as file:
                yield file
        except BadInput:
            raise
        except Exception as error:
            code = error.errno if isinstance(error, OSError) else None
            is_dead_link = code == errno.ENOENT and os.path.islink(self._full_path(path))
            if self.is_local and code and (code in _UNREADABLE_ERRNOS or is_dead_link):
                raise DamagedFile(self, path, os.strerror(code)) from error
            # NFS says ESTALE of a file that is removed while it is read, and s3fs may say EBUSY.
            if code in (errno.ESTALE, errno.EBUSY) or isinstance(error, FileNotFoundError):
                raise FileGone(f"{self.describe(path)}: {error}") from error
            raise RetryLater(f"{self.describe(path)}: {error}") from error

    def check_end(self, path: str, end: bytes) -> None:
        """Raises DamagedFile if a local file does not end with these bytes."""
        if not self.is_local:  # An object on S3 is never cut short.
            return
        with self.open(path) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - len(end), 0))
            if file.read() != end:
                raise DamagedFile(self, path, "it is cut short")

    def describe(self, path: str) -> str:
        """Returns a file's path or URL as the user knows it, for a message."""
        return posixpath.join(self.location, path)

    @property
    def is_local(self) -> bool:
        """Whether it is a folder, and not a service whose every answer takes a while."""
        return isinstance(self._fs, LocalFileSystem)

    def _full_path(self, path: str) -> str:
        return posixpath.join(self._root, path)

    def _file_info(self, info: dict[str, Any]) -> FileInfo:
        """Takes the time from the listing where that has it, since asking costs a request."""
        listed_times = (info[key] for key in _TIME_KEYS if info.get(key) is not None)
        time = next(listed_times, None)
        if not isinstance(time, datetime | int | float):
            time = self._fs.modified(info["name"])
        return FileInfo(int(info["size"]), time.timestamp() if isinstance(time, datetime) else time)

    def _refusal(self, cause: str) -> BadInput:
        protocol = fsspec.utils.get_protocol(self.location) if "://" in self.location else "local"
        return BadInput(f"store {self.location}: its file system ({protocol}) {cause}")

    @contextmanager
    def _refusing(self, refusal: BadInput) -> Iterator[None]:
        """Raises `refusal` for a failure that would come again, however often it were tried."""
        try:
            yield
        except RetryLater as error:
            cause = error.__cause__
            is_unsupported = isinstance(cause, OSError) and cause.errno in _UNSUPPORTED_ERRNOS
            if is_unsupported or isinstance(cause, _UNSUPPORTED_ERRORS):
                raise refusal from error
            raise

    def _remove_old_scratch_files(self) -> None:
        """Removes what writers have left behind when they were killed."""
        path = _new_scratch_path()
        self.create(path, b"probe")
        try:
            scratch_files = self.list_files(_SCRATCH_FOLDER)
        finally:
            self.remove(path)
        now_seconds = max((info.written_seconds for info in scratch_files.values()), default=0)
        for name, info in scratch_files.items():
            is_old = info.written_seconds < now_seconds - _MAX_SCRATCH_AGE_SECONDS
            if is_old and name.endswith(_SCRATCH_SUFFIX):
                self.remove(f"{_SCRATCH_FOLDER}/{name}")

    def _access(self) -> Access:
        """Returns the permissions that new local files and folders are to get."""
        root = Path(self._root)
        if self._data_dir and self._data_dir in root.parents and not root.exists():
            return Access.of(self._data_dir)
        return Access.of(root)

    def _create_local(self, path: str, data: bytes) -> None:
        """Writes a scratch file durably, and links it to its place."""
        target = Path(self._full_path(path))
        temporary = Path(self._full_path(_new_scratch_path()))
        new_folders = [folder for folder in target.parents if not folder.exists()]
        access = self._access()
        for folder in (target.parent, temporary.parent):
            access.make_folder(folder)
        try:
            with open(access.open(temporary), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.link(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
        for entry in (target, *new_folders):
            _sync_folder(entry.parent)

    @contextmanager
    def _as_retry_later(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each of fsspec's back ends has its own kinds.
            raise RetryLater(f"store {self.location}: {error}") from error


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _new_scratch_path() -> str:
    return f"{_SCRATCH_FOLDER}/{uuid.uuid4().hex}{_SCRATCH_SUFFIX}"


def _base_name(path: str) -> str:
    return posixpath.basename(path.rstrip("/"))
