"""Builds a file's records a column at a time, as Arrow arrays of bytes.

A record is the concatenation of one fragment from each column. Python makes each distinct fragment
once, and Arrow does all the work that is per record.
"""

from collections.abc import Callable, Iterable
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Array

_BYTES_IN_CACHE = 1 << 18


def from_fragments(fragments: Iterable[bytes | str]) -> pa.Array:
    """Makes a column of these fragments. Text is encoded as UTF-8."""
    encoded = [
        fragment.encode(errors="replace") if type(fragment) is str else fragment
        for fragment in fragments
    ]
    return pa.array(encoded, pa.large_binary())


def from_matrix(matrix: Array) -> pa.Array:
    """Makes a column with a fragment for each row of a two-dimensional array of bytes."""
    row_count, width = matrix.shape
    offsets = np.arange(row_count + 1) * width
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(np.ascontiguousarray(matrix))]
    return pa.Array.from_buffers(pa.large_binary(), row_count, buffers)


def map_values(values: Array, encode: Callable[[int], bytes | str]) -> pa.Array:
    """Makes a column of `encode(value)`, calling it once for each distinct value."""
    coded = pa.array(values).dictionary_encode()
    return from_fragments(map(encode, coded.dictionary.to_pylist())).take(coded.indices)


def map_pairs(firsts: Array, seconds: Array, encode: Callable[[int, int], bytes | str]) -> pa.Array:
    """Makes a column of `encode(first, second)`, calling it once for each distinct pair.

    The second of a pair has to be a small number from 0.
    """
    coded = pa.array(firsts).dictionary_encode()
    distinct_firsts = coded.dictionary.to_pylist()
    radix = int(seconds.max()) + 1
    keys = np.asarray(coded.indices, np.int64) * radix + seconds
    return map_values(keys, lambda key: encode(distinct_firsts[key // radix], key % radix))


def lengths(column: pa.Array) -> Array:
    """Returns the length of each fragment, in bytes."""
    return np.asarray(pc.binary_length(column))


def join(*columns: pa.Array | bytes) -> pa.Array:
    """Concatenates columns row by row. Plain bytes stand for the same fragment in every row."""
    parts = [
        pa.scalar(column, pa.large_binary()) if type(column) is bytes else column
        for column in columns
    ]
    separator = pa.scalar(b"", pa.large_binary())
    return pc.binary_join_element_wise(*parts, separator)


def has_byte(column: pa.Array, byte: bytes) -> Array:
    """Returns whether each fragment has this byte. It is quick for a byte that few have."""
    offsets, data = _offsets_and_data(column)
    values = np.frombuffer(data, np.uint8)
    has_it = np.zeros(len(column), bool)
    for start in range(0, len(values), _BYTES_IN_CACHE):
        positions = np.flatnonzero(values[start : start + _BYTES_IN_CACHE] == ord(byte))
        has_it[np.searchsorted(offsets, offsets[0] + start + positions, "right") - 1] = True
    return has_it


def split_off_last_bytes(column: pa.Array) -> pa.Array:
    """Makes two fragments of each, without copying: all but its last byte, and then that byte."""
    offsets, data = _offsets_and_data(column)
    bounds = np.repeat(offsets - offsets[0], 2)[1:]
    bounds[1::2] = np.maximum(
        bounds[1::2] - 1, bounds[:-1:2]
    )  # An empty fragment has no last byte.
    buffers = [None, pa.py_buffer(bounds), data]
    return pa.Array.from_buffers(pa.large_binary(), 2 * len(column), buffers)


def to_buffer(column: pa.Array) -> pa.Buffer:
    """Returns all the fragments, one after another, without copying them."""
    _, data = _offsets_and_data(column)
    return data


def write(file: BinaryIO, records: pa.Array) -> None:
    """Writes records straight from their buffer."""
    file.write(to_buffer(records))


def _offsets_and_data(column: pa.Array) -> tuple[Array, pa.Buffer]:
    _, offsets_buffer, data = column.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int64)[column.offset :][: len(column) + 1]
    return offsets, data[offsets[0] : offsets[-1]]
