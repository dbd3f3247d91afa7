"""Unpacks a tar or zip archive into a temporary folder, within limits on its expansion.

Only regular files are written, and only below that folder. No link is ever made, so none can lead
a later member out of it.
"""

import gzip
import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from io import BufferedIOBase, BufferedReader
from pathlib import Path, PurePosixPath
from typing import IO, cast

from ticktrace_importers import files
from ticktrace_schemas.errors import BadInput

MAX_EXPANSION_RATIO = 200  # Profiles shrink about 30 times.
ALWAYS_ALLOWED_BYTES = 256 << 20
MAX_MEMBERS = 100_000
_MAX_DEPTH = 64  # Python walks and removes folders by recursion.
_READ_BYTES = 1 << 20
_MAX_TAR_HEADER_BYTES = 2 * _READ_BYTES
_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_TAR_MAGICS = (b"ustar\x0000", b"ustar  \x00")
_TAR_MAGIC_OFFSET = 257
_SUFFIX = re.compile(r"\.(tar\.gz|tgz|tar|zip)$", re.IGNORECASE)
# zipfile raises RuntimeError for a member with a password, and ValueError for a garbled name.
_DAMAGE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    ValueError,
    OSError,
)


@dataclass
class UnpackedArchive:
    """An archive, and the temporary folder that has its files."""

    archive: Path
    folder: Path
    skipped_members: list[str] = field(default_factory=list)  # each member's name, with the reason

    def with_archive_path(self, text: object) -> str:
        """Rewrites a path or a message to name the archive instead of the temporary folder."""
        return str(text).replace(str(self.folder), str(self.archive))


def is_archive(path: Path) -> bool:
    """Whether this is a zip or a tar archive, gzipped or not. False if it cannot be read."""
    with suppress(BadInput):
        return has_magic(files.read_head(path, tarfile.BLOCKSIZE))
    return False


def has_magic(head: bytes) -> bool:
    """Whether a file that begins with these bytes, once gunzipped, is an archive."""
    return head.startswith(_ZIP_MAGICS) or head.startswith(_TAR_MAGICS, _TAR_MAGIC_OFFSET)


@contextmanager
def unpacked(path: Path) -> Iterator[UnpackedArchive]:
    """Unpacks an archive until the block ends. Raises BadInput if it is damaged or too large."""
    with tempfile.TemporaryDirectory(prefix="ticktrace-") as scratch:
        # The folder has the archive's name, which may tell the rank and the host.
        name = _SUFFIX.sub("", path.name).strip(".") or "archive"
        result = UnpackedArchive(path, Path(scratch, "unpacked", name))
        result.folder.mkdir(parents=True)
        with files.open_file(path) as file:
            try:
                _Unpacker(result).unpack(file)
            except _DAMAGE_ERRORS as error:
                raise BadInput(
                    f"{path}: it cannot be unpacked: {result.with_archive_path(error)}"
                ) from None
        yield result


class _Unpacker:
    """Writes one archive's files. It counts a member's size before it writes any of it."""

    def __init__(self, result: UnpackedArchive) -> None:
        self._result = result
        archive_bytes = result.archive.stat().st_size
        self._max_bytes = max(MAX_EXPANSION_RATIO * archive_bytes, ALWAYS_ALLOWED_BYTES)
        self._disk_bytes_left = shutil.disk_usage(result.folder).free // 2
        self._expanded_bytes = 0
        self._member_count = 0

    def unpack(self, file: BufferedReader) -> None:
        """Unpacks a zip, or a tar that may be gzipped."""
        if file.peek().startswith(_ZIP_MAGICS):
            self._unpack_zip(file)
        else:
            self._unpack_tar(_TarStream(files.decompressed(file)))

    def _unpack_zip(self, file: BufferedReader) -> None:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                self._count_member(member.file_size)
            for member in archive.infolist():
                # zipfile does not bound what one read expands to under its other methods.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile(f"{member.filename} is neither stored nor deflated")
                name = member.filename.replace("\\", "/")  # as some tools of Windows write it
                if name.endswith("/"):
                    continue
                unix_mode = member.external_attr >> 16
                target = self._target_path(name, is_regular=not stat.S_ISLNK(unix_mode))
                if target:
                    with archive.open(member.filename) as content:
                        self._write(content, target)

    def _unpack_tar(self, stream: "_TarStream") -> None:
        with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:") as archive:
            for member in archive:
                header_bytes = member.offset_data - member.offset
                self._count_member(header_bytes + max(member.size, 0))
                if member.isdir():
                    continue
                target = self._target_path(member.name, is_regular=member.isfile())
                if target:
                    self._write(cast(IO[bytes], archive.extractfile(member)), target)
        # tarfile takes a header that it cannot read for the archive's end.
        if stream.last_read != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short, or a member's header is damaged")
        while padding := stream.read(_READ_BYTES):  # gzip checks its checksum at the very end.
            self._count_bytes(len(padding))

    def _target_path(self, name: str, is_regular: bool) -> Path | None:
        """Returns where to write a member, or None to skip it. Leading slashes are dropped."""
        parts = PurePosixPath(name.lstrip("/")).parts
        if not is_regular:
            self._result.skipped_members.append(f"{name}: it is a link or a special file")
        elif ".." in parts:
            self._result.skipped_members.append(f'{name}: its path has ".."')
        elif len(parts) > _MAX_DEPTH:
            self._result.skipped_members.append(f"{name}: its path has over {_MAX_DEPTH} parts")
        elif "__MACOSX" not in parts:
            return self._result.folder.joinpath(*parts)
        return None

    def _write(self, content: IO[bytes], target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file, _READ_BYTES)
        # A gzipped member also counts with what it expands to. If it is damaged, its import fails.
        with suppress(gzip.BadGzipFile, zlib.error, EOFError), gzip.open(target) as expanded:
            while piece := expanded.read(_READ_BYTES):
                self._count_bytes(len(piece))

    def _count_member(self, size: int) -> None:
        self._member_count += 1
        self._disk_bytes_left -= size
        self._count_bytes(size)
        if self._member_count > MAX_MEMBERS:
            raise self._limit_error(f"it has over {MAX_MEMBERS:,} members")
        if self._disk_bytes_left < 0:
            raise self._limit_error(
                f"it would take over half the free space of {tempfile.gettempdir()}"
            )

    def _count_bytes(self, size: int) -> None:
        self._expanded_bytes += size
        if self._expanded_bytes > self._max_bytes:
            raise self._limit_error(
                f"it expands to over {self._max_bytes:,} bytes, and the limit is"
                f" {MAX_EXPANSION_RATIO} times its size, or {ALWAYS_ALLOWED_BYTES >> 20} MiB"
                " if that is more"
            )

    def _limit_error(self, cause: str) -> BadInput:
        advice = "if you trust it, unpack it and import the folder"
        return BadInput(f"{self._result.archive}: {cause}; {advice}")


class _TarStream:
    """A file for tarfile that refuses a huge header, which tarfile would hold in memory."""

    def __init__(self, content: BufferedIOBase) -> None:
        self.last_read = b""
        self.seek = content.seek
        self.tell = content.tell
        self.seekable = content.seekable
        self._content = content

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_TAR_HEADER_BYTES:
            raise tarfile.ReadError(f"a member's header claims {size:,} bytes")
        self.last_read = self._content.read(size)
        return self.last_read
