"""Raw records on disk, while the log is away.

Spool file, version 1: the 8 bytes `TICKSPOL`, the version (u32), then one zstd frame with a
checksum. In it each record's value follows its size (u32). Numbers are little-endian. Names sort
in the order of writing, and a file gets its name only when it is whole.
"""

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
_MAGIC, _HEADER, _SIZE = b"TICKSPOL", struct.Struct("<8sI"), struct.Struct("<I")
_BLOCK = 4096
_KEPT_FREE = 0.05  # The job writes its checkpoints to the same disk.


class SpoolFile(NamedTuple):
    path: Path
    size: int  # in whole blocks, as the disk counts


def waiting(folder: Path) -> list[SpoolFile]:
    """Oldest first."""
    found = []
    with suppress(OSError):
        for path in sorted(folder.glob("*.spool")):
            with suppress(FileNotFoundError):
                found.append(SpoolFile(path, _in_blocks(path.stat().st_size)))
    return found


def write(folder: Path, values: Sequence[bytes], room: int, after: Path | None) -> SpoolFile:
    """Raises OSError if it takes more than `room` bytes, or the last of the disk."""
    content = b"".join(_SIZE.pack(len(value)) + value for value in values)
    data = _HEADER.pack(_MAGIC, FORMAT_VERSION)
    data += zstandard.ZstdCompressor(level=1, write_checksum=True).compress(content)
    size = _in_blocks(len(data))
    if size > room:
        raise OSError("it is at its cap, --spool-megabytes")
    ring_folder.prepare(str(folder))
    disk = os.statvfs(folder)
    kept_free = min(_KEPT_FREE * disk.f_blocks * disk.f_frsize, 1e9)
    if disk.f_blocks and disk.f_bavail * disk.f_frsize - size < kept_free:
        raise OSError("its disk is nearly full")
    # The wall clock may have stepped back since the last file.
    number = max(time.time_ns(), int(after.stem) + 1 if after and after.stem.isdecimal() else 0)
    path, unfinished = folder / f"{number:020d}.spool", folder / f"{number:020d}.tmp"
    try:
        with open(ring_folder.create(str(folder), unfinished.name, os.O_EXCL), "wb") as file:
            file.write(data)
        unfinished.rename(path)
    finally:
        unfinished.unlink(missing_ok=True)
    return SpoolFile(path, size)


def read(path: Path) -> list[bytes]:
    """Raises ValueError for a file that is damaged or of a later version."""
    data = path.read_bytes()
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ValueError("it is not a spool file")
    if (version := _HEADER.unpack_from(data)[1]) != FORMAT_VERSION:
        raise ValueError(f"spool format {version} needs a newer ticktrace")
    frame, values, at = data[_HEADER.size :], [], 0
    try:
        expander = zstandard.ZstdDecompressor().decompressobj()  # It trusts no stated size.
        if not (content := expander.decompress(frame)) or not expander.eof:
            raise ValueError("it is cut short")
        while at < len(content):
            start = at + _SIZE.size
            at = start + _SIZE.unpack_from(content, at)[0]
            values.append(content[start:at])
    except (zstandard.ZstdError, struct.error) as error:
        raise ValueError(f"it is damaged: {error}") from None
    return values


def _in_blocks(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
