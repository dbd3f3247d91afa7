"""Decompression with a limit. A few bytes from a stranger can stand for gigabytes."""

import zlib

import zstandard

from ticktrace_schemas.errors import BadRecord

MAX_EXPANDED_BYTES = 4 << 20


def expand(codec: str, data: bytes) -> bytes:
    try:
        if codec == "zstd":
            reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
            parts, size = [], 0
            while size <= MAX_EXPANDED_BYTES and (part := reader.read(1 << 17)):
                parts.append(part)
                size += len(part)
            expanded = b"".join(parts)
        elif codec == "gzip":
            expanded = zlib.decompressobj(wbits=31).decompress(data, MAX_EXPANDED_BYTES + 1)
        else:
            raise BadRecord(f"it is compressed with {codec}, and only zstd and gzip are read")
    except (zstandard.ZstdError, zlib.error) as error:
        raise BadRecord(f"it is not whole {codec}: {error}") from None
    if len(expanded) > MAX_EXPANDED_BYTES:
        raise BadRecord(f"it expands past the limit of {MAX_EXPANDED_BYTES} bytes")
    return expanded
