"""Encodes the few kinds of protobuf field that a Perfetto trace needs, with no protobuf runtime."""

import struct
from functools import lru_cache

import numpy as np
import pyarrow as pa

from ticktrace_schemas.rows import Array
from ticktrace_store.traces import byte_columns

WIDE_VARINT_BYTES = 9
"""The length of a varint that is padded to hold any number of 63 bits."""

# A field begins with its key, which is `number << 3 | wire type`.
_VARINT_TYPE = 0
_FIXED64_TYPE = 1
_LENGTH_DELIMITED_TYPE = 2
# A varint has seven bits of the number in each byte. The eighth says that more bytes follow.
_LOW_BITS = 0x7F
_MORE_BYTES = 0x80


def _varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    encoded = bytearray()
    while number > _LOW_BITS:
        encoded.append(number & _LOW_BITS | _MORE_BYTES)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


_cached_varint = lru_cache(maxsize=4096)(_varint)  # for keys and lengths, which repeat


def int_field(field: int, number: int) -> bytes:
    """Encodes an integer, a boolean or an enum."""
    return _cached_varint(field << 3 | _VARINT_TYPE) + _varint(number)


def double_field(field: int, number: float) -> bytes:
    """Encodes a double."""
    return _cached_varint(field << 3 | _FIXED64_TYPE) + struct.pack("<d", number)


def message_field(field: int, *parts: bytes) -> bytes:
    """Encodes a nested message, from its encoded fields."""
    data = b"".join(parts)
    return _cached_varint(field << 3 | _LENGTH_DELIMITED_TYPE) + _cached_varint(len(data)) + data


def string_field(field: int, text: str) -> bytes:
    """Encodes a string. What UTF-8 cannot hold is written as an escape."""
    return message_field(field, text.encode("utf-8", "backslashreplace"))


def int_key(field: int) -> bytes:
    """Encodes the start of an integer field, for the caller to add a varint."""
    return _cached_varint(field << 3 | _VARINT_TYPE)


def double_key(field: int) -> bytes:
    """Encodes the start of a double field, for the caller to add its eight bytes."""
    return _cached_varint(field << 3 | _FIXED64_TYPE)


def message_header(field: int, size: int) -> bytes:
    """Encodes the start of a nested message, for the caller to add its `size` bytes."""
    return _cached_varint(field << 3 | _LENGTH_DELIMITED_TYPE) + _varint(size)


def double_column(numbers: Array) -> pa.Array:
    """Encodes a column of doubles, without keys."""
    return byte_columns.from_matrix(numbers.astype("<f8").view(np.uint8).reshape(-1, 8))


def wide_varint_column(numbers: Array, key: bytes = b"") -> pa.Array:
    """Encodes a column of numbers from 0, each as `key` and a varint of WIDE_VARINT_BYTES.

    The format allows the padding, and Unix nanoseconds need that width anyway.
    """
    encoded = np.empty((len(numbers), len(key) + WIDE_VARINT_BYTES), np.uint8)
    encoded[:, : len(key)] = np.frombuffer(key, np.uint8)
    for i in range(WIDE_VARINT_BYTES):
        more_bytes = _MORE_BYTES if i < WIDE_VARINT_BYTES - 1 else 0
        encoded[:, len(key) + i] = (numbers >> (7 * i)) & _LOW_BITS | more_bytes
    return byte_columns.from_matrix(encoded)
