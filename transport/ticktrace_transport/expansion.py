"""Decompression with a limit. A few bytes from a stranger can stand for gigabytes."""

import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress

import zstandard

from ticktrace_schemas.errors import BadRecord

MAX_EXPANDED_BYTES = 4 << 20
_TOO_LARGE = f"it expands past the limit of {MAX_EXPANDED_BYTES} bytes"
_ZSTD_READ_BYTES = 128 << 10
_GZIP_WBITS = 16 + zlib.MAX_WBITS  # This tells zlib to expect a gzip header.
_LZ4_MAX_RATIO = 255
# Java's snappy writes this magic, two version numbers, and then blocks that each follow their size.
_XERIAL_MAGIC = b"\x82SNAPPY\0"
_XERIAL_HEADER_SIZE = 16
_XERIAL_BLOCK_SIZE = struct.Struct(">I")


class _PerThread(threading.local):
    """Making a decompressor costs as much as a small record, and one serves only one thread."""

    def __init__(self) -> None:
        self.zstd = zstandard.ZstdDecompressor()


_per_thread = _PerThread()


def expand(codec: str, data: bytes) -> bytes:
    """Decompresses data. Raises BadRecord if it is damaged, too large, or of an unknown codec."""
    if codec not in _CODECS:
        raise BadRecord(f"it is compressed with {codec}, and only {', '.join(_CODECS)} are read")
    parts = []
    size = 0
    try:
        for part in _CODECS[codec](data):
            parts.append(part)
            size += len(part)
            if size > MAX_EXPANDED_BYTES:
                raise BadRecord(_TOO_LARGE)
    except (zstandard.ZstdError, zlib.error, struct.error) as error:
        raise BadRecord(f"it is not whole {codec}: {error}") from None
    return b"".join(parts)


def _zstd(data: bytes) -> Iterator[bytes]:
    with suppress(zstandard.ZstdError):  # Our producers write one frame, which states its size.
        if 0 < zstandard.frame_content_size(data) <= MAX_EXPANDED_BYTES:
            yield _per_thread.zstd.decompress(data, allow_extra_data=False)
            return
    reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
    while part := reader.read(_ZSTD_READ_BYTES):
        yield part


def _gzip(data: bytes) -> Iterator[bytes]:
    yield zlib.decompressobj(_GZIP_WBITS).decompress(data, max_length=MAX_EXPANDED_BYTES + 1)


def _lz4(data: bytes) -> Iterator[bytes]:
    import cramjam  # Few topics need it, and it would take 1.6 MB of each host's shipper.

    buffer = bytearray(min(_LZ4_MAX_RATIO * len(data), MAX_EXPANDED_BYTES + 1))
    try:
        size = cramjam.lz4.decompress_into(data, buffer)
    except cramjam.DecompressionError as error:
        raise BadRecord(f"it is not whole lz4, or {_TOO_LARGE}: {error}") from None
    yield bytes(buffer[:size])


def _snappy(data: bytes) -> Iterator[bytes]:
    import cramjam

    blocks = _xerial_blocks(data) if data.startswith(_XERIAL_MAGIC) else [data]
    try:
        for block in blocks:
            if cramjam.snappy.decompress_raw_len(block) > MAX_EXPANDED_BYTES:
                raise BadRecord(_TOO_LARGE)
            yield bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise BadRecord(f"it is not whole snappy: {error}") from None


def _xerial_blocks(data: bytes) -> Iterator[bytes]:
    position = _XERIAL_HEADER_SIZE
    while position < len(data):
        (size,) = _XERIAL_BLOCK_SIZE.unpack_from(data, position)
        position += _XERIAL_BLOCK_SIZE.size
        yield data[position : position + size]
        position += size


# Each yields the expanded data in parts, none of which is much larger than the limit.
_CODECS: dict[str, Callable[[bytes], Iterator[bytes]]] = {
    "zstd": _zstd,
    "gzip": _gzip,
    "lz4": _lz4,
    "snappy": _snappy,
}
