"""Raw records on disk, while the log is away.

Spool file, version 1: the 8 bytes `TICKSPOL`, the version (u32), then one zstd frame with a
checksum. In it each record's value follows its size (u32). Numbers are little-endian. Names sort
in the order of writing, and a file gets its name only when it is whole.
"""

import math
import os
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import zstandard

from ticktrace._shared import ring_folder

FORMAT_VERSION = 1
_MAGIC = b"TICKSPOL"
_HEADER = struct.Struct("<8sI")
_VALUE_SIZE = struct.Struct("<I")
_BLOCK_BYTES = 4096
# The spool leaves the lesser of these free, since the job writes its checkpoints to the same disk.
_RESERVED_DISK_SHARE = 0.05
_MAX_RESERVED_BYTES = 1e9


class SpoolFile(NamedTuple):
    """A whole file in the spool."""

    path: Path
    size: int  # bytes, rounded up to whole blocks as the disk counts them


def waiting(folder: Path) -> list[SpoolFile]:
    """Returns the files in a spool, oldest first."""
    files = []
    with suppress(OSError):
        for path in sorted(folder.glob("*.spool")):
            with suppress(FileNotFoundError):
                files.append(SpoolFile(path, _round_up_to_blocks(path.stat().st_size)))
    return files


def write(folder: Path, values: Sequence[bytes], max_bytes: int, after: Path | None) -> SpoolFile:
    """Writes record values to a new spool file, whose name sorts behind that of `after`.

    Raises OSError if it would take more than `max_bytes`, or the last of the disk.
    """
    content = b"".join(_VALUE_SIZE.pack(len(value)) + value for value in values)
    data = _HEADER.pack(_MAGIC, FORMAT_VERSION)
    data += zstandard.ZstdCompressor(level=1, write_checksum=True).compress(content)
    size = _round_up_to_blocks(len(data))
    if size > max_bytes:
        raise OSError("it is at its cap, --spool-megabytes")
    ring_folder.prepare(str(folder))
    if not _disk_has_room(folder, size):
        raise OSError("its disk is nearly full")

    number = time.time_ns()
    if after and after.stem.isdecimal():  # The wall clock may have stepped back since that file.
        number = max(number, int(after.stem) + 1)
    path = folder / f"{number:020d}.spool"
    unfinished = path.with_suffix(".tmp")
    try:
        with open(ring_folder.open_private(str(folder), unfinished.name, os.O_EXCL), "wb") as file:
            file.write(data)
        unfinished.rename(path)
    finally:
        unfinished.unlink(missing_ok=True)
    return SpoolFile(path, size)


def read(path: Path) -> list[bytes]:
    """Returns a spool file's values. Raises ValueError if it is damaged or of a later version."""
    data = path.read_bytes()
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ValueError("it is not a spool file")
    _, version = _HEADER.unpack_from(data)
    if version != FORMAT_VERSION:
        raise ValueError(f"spool format {version} needs a newer ticktrace")
    try:
        decompressor = zstandard.ZstdDecompressor().decompressobj()  # It trusts no stated size.
        content = decompressor.decompress(data[_HEADER.size :])
        if not content or not decompressor.eof:
            raise ValueError("it is cut short")
        return _split_values(content)
    except (zstandard.ZstdError, struct.error) as error:
        raise ValueError(f"it is damaged: {error}") from None


def _split_values(content: bytes) -> list[bytes]:
    values = []
    position = 0
    while position < len(content):
        (size,) = _VALUE_SIZE.unpack_from(content, position)
        position += _VALUE_SIZE.size
        values.append(content[position : position + size])
        position += size
    return values


def _disk_has_room(folder: Path, size: int) -> bool:
    disk = os.statvfs(folder)
    if not disk.f_blocks:  # Some file systems report no size.
        return True
    reserved_bytes = min(_RESERVED_DISK_SHARE * disk.f_blocks * disk.f_frsize, _MAX_RESERVED_BYTES)
    free_bytes = disk.f_bavail * disk.f_frsize
    return free_bytes - size >= reserved_bytes


def _round_up_to_blocks(size: int) -> int:
    return math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES
