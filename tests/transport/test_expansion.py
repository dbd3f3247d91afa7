import gzip
import struct

import cramjam
import pytest
import zstandard

from ticktrace_schemas.errors import BadRecord
from ticktrace_transport.expansion import MAX_EXPANDED_BYTES, expand


def snappy(data):
    return bytes(cramjam.snappy.compress_raw(data))


def snappy_as_java_writes_it(data):
    blocks = (snappy(data[at : at + 32_768]) for at in range(0, len(data), 32_768))
    header = b"\x82SNAPPY\0" + struct.pack(">ii", 1, 1)
    return header + b"".join(struct.pack(">i", len(block)) + block for block in blocks)


@pytest.mark.parametrize(
    ("codec", "compress"),
    [
        ("zstd", zstandard.compress),
        ("gzip", gzip.compress),
        ("lz4", lambda data: bytes(cramjam.lz4.compress(data))),
        ("snappy", snappy),
        ("snappy", snappy_as_java_writes_it),
    ],
)
def test_every_codec_expands_up_to_the_same_limit_and_refuses_nonsense(codec, compress):
    for size in (1, 100_000, MAX_EXPANDED_BYTES):
        assert expand(codec, compress(bytes(size))) == bytes(size)
    for size in (MAX_EXPANDED_BYTES + 1, 10 * MAX_EXPANDED_BYTES):
        with pytest.raises(BadRecord, match="expands past the limit"):
            expand(codec, compress(bytes(size)))
    with pytest.raises(BadRecord):
        expand(codec, compress(b"x" * 100)[:3] + b"\xff" * 30)


def test_zstd_of_several_frames_or_of_no_stated_size_expands_whole_and_up_to_the_limit():
    sizeless = zstandard.ZstdCompressor(write_content_size=False).compress
    for first in (zstandard.compress(b"ab"), sizeless(b"ab")):
        assert expand("zstd", first) == b"ab"
        assert expand("zstd", first + zstandard.compress(b"c")) == b"abc"
        with pytest.raises(BadRecord, match="expands past the limit"):
            expand("zstd", first + zstandard.compress(bytes(MAX_EXPANDED_BYTES)))
