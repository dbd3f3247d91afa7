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

MAX_RATIO = 200  # Profiles shrink about 30 times.
ALWAYS_ALLOWED_BYTES = 256 << 20
MAX_MEMBERS = 100_000
_MAX_DEPTH = 64  # Python walks and removes folders by recursion.
_PIECE = 1 << 20
_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
_TAR_MAGICS = (b"ustar\x0000", b"ustar  \x00")
_TAR_MAGIC_AT = 257
_SUFFIX = re.compile(r"\.(tar\.gz|tgz|tar|zip)$", re.IGNORECASE)
# zipfile raises RuntimeError for a member with a password, and ValueError for a garbled name.
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


@dataclass
class Unpacked:
    """An archive, and the temporary folder that has its files."""

    archive: Path
    folder: Path
    left_out: list[str] = field(default_factory=list)  # each member's name, with the reason

    def shown(self, text: object) -> str:
        """A path or a message, with the archive's name in place of the temporary folder's."""
        return str(text).replace(str(self.folder), str(self.archive))


def is_one(path: Path) -> bool:
    """Whether this is a zip or a tar archive, gzipped or not. False if it cannot be read."""
    with suppress(BadInput):
        return has_magic(files.head(path, tarfile.BLOCKSIZE))
    return False


def has_magic(head: bytes) -> bool:
    """Whether a file that begins with these bytes, once gunzipped, is an archive."""
    return head.startswith(_ZIP_STARTS) or head.startswith(_TAR_MAGICS, _TAR_MAGIC_AT)


@contextmanager
def unpacked(path: Path) -> Iterator[Unpacked]:
    """The archive's files, until the block ends. Raises BadInput if it is damaged or too large."""
    with tempfile.TemporaryDirectory(prefix="ticktrace-") as scratch:
        # The folder has the archive's name, which may tell the rank and the host.
        name = _SUFFIX.sub("", path.name).strip(".") or "archive"
        result = Unpacked(path, Path(scratch, "unpacked", name))
        result.folder.mkdir(parents=True)
        with files.opened(path) as file:
            try:
                _Unpacker(result).unpack(file)
            except (*_DAMAGE, OSError) as error:
                raise BadInput(f"{path}: it cannot be unpacked: {result.shown(error)}") from None
        yield result


class _Unpacker:
    """Writes one archive's files. It counts a member's size before it writes any of it."""

    def __init__(self, result: Unpacked) -> None:
        self._result = result
        self._max_bytes = max(MAX_RATIO * result.archive.stat().st_size, ALWAYS_ALLOWED_BYTES)
        self._room = shutil.disk_usage(result.folder).free // 2
        self._bytes = 0
        self._members = 0

    def unpack(self, file: BufferedReader) -> None:
        if file.peek().startswith(_ZIP_STARTS):
            self._unpack_zip(file)
        else:
            self._unpack_tar(_TarStream(files.content(file)))

    def _unpack_zip(self, file: BufferedReader) -> None:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                self._count_member(member.file_size)
            for member in archive.infolist():
                # zipfile does not bound what one read expands to under its other methods.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile(f"{member.filename} is neither stored nor deflated")
                name = member.filename.replace("\\", "/")  # as some tools of Windows write it
                is_link = stat.S_ISLNK(member.external_attr >> 16)
                if not name.endswith("/") and (target := self._target(name, not is_link)):
                    with archive.open(member.filename) as content:
                        self._write(content, target)

    def _unpack_tar(self, stream: "_TarStream") -> None:
        with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:") as archive:
            for member in archive:
                self._count_member(member.offset_data - member.offset + max(member.size, 0))
                if not member.isdir() and (target := self._target(member.name, member.isfile())):
                    self._write(cast(IO[bytes], archive.extractfile(member)), target)
        # tarfile takes a header that it cannot read for the archive's end.
        if stream.last_read != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short, or a member's header is damaged")
        while padding := stream.read(_PIECE):  # gzip checks its checksum at the very end.
            self._count_bytes(len(padding))

    def _target(self, name: str, is_regular: bool) -> Path | None:
        """Where a member is to be written, or None. An absolute name loses its first slash."""
        parts = PurePosixPath(name.lstrip("/")).parts
        if not is_regular:
            self._result.left_out.append(f"{name}: it is a link or a special file")
        elif ".." in parts:
            self._result.left_out.append(f'{name}: its path has ".."')
        elif len(parts) > _MAX_DEPTH:
            self._result.left_out.append(f"{name}: its path has over {_MAX_DEPTH} parts")
        elif "__MACOSX" not in parts:
            return self._result.folder.joinpath(*parts)
        return None

    def _write(self, content: IO[bytes], target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file, _PIECE)
        # A member that is no gzip has no more to count. A damaged one fails when it is imported.
        with suppress(gzip.BadGzipFile, zlib.error, EOFError), gzip.open(target) as expanded:
            while piece := expanded.read(_PIECE):
                self._count_bytes(len(piece))

    def _count_member(self, size: int) -> None:
        self._members += 1
        self._room -= size
        self._count_bytes(size)
        if self._members > MAX_MEMBERS:
            raise self._refusal(f"it has over {MAX_MEMBERS:,} members")
        if self._room < 0:
            raise self._refusal(
                f"it would take over half the free space of {tempfile.gettempdir()}"
            )

    def _count_bytes(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._max_bytes:
            raise self._refusal(
                f"it expands to over {self._max_bytes:,} bytes, and the limit is {MAX_RATIO} times"
                f" its size, or {ALWAYS_ALLOWED_BYTES >> 20} MiB if that is more"
            )

    def _refusal(self, cause: str) -> BadInput:
        advice = "if you trust it, unpack it and import the folder"
        return BadInput(f"{self._result.archive}: {cause}; {advice}")


class _TarStream:
    """What tarfile reads from. It refuses a huge header, which tarfile would hold in memory."""

    def __init__(self, content: BufferedIOBase) -> None:
        self.last_read = b""
        self.seek = content.seek
        self.tell = content.tell
        self.seekable = content.seekable
        self._content = content

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 2 * _PIECE:
            raise tarfile.ReadError(f"a member's header claims {size:,} bytes")
        self.last_read = self._content.read(size)
        return self.last_read
