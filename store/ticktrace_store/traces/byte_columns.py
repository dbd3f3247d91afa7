"""Builds a file's records by the column, from pieces that are each made once."""

from collections.abc import Callable, Iterable
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Array


def table(pieces: Iterable[bytes | str]) -> pa.Array:
    return pa.array(
        [piece.encode(errors="replace") if type(piece) is str else piece for piece in pieces],
        pa.large_binary(),
    )


def by_value(values: Array, piece: Callable[[int], bytes | str]) -> pa.Array:
    """`piece` is called once for each distinct value."""
    coded = pa.array(values).dictionary_encode()
    return table(map(piece, coded.dictionary.to_pylist())).take(coded.indices)


def by_values(first: Array, second: Array, piece: Callable[[int, int], bytes | str]) -> pa.Array:
    """Likewise for each distinct pair. The second is a small number from 0."""
    coded, count = pa.array(first).dictionary_encode(), int(second.max()) + 1
    firsts, keys = (
        coded.dictionary.to_pylist(),
        np.asarray(coded.indices, np.int64) * count + second,
    )
    return by_value(keys, lambda key: piece(firsts[key // count], key % count))


def lengths(pieces: pa.Array) -> Array:
    return np.asarray(pc.binary_length(pieces))


def joined(*columns: pa.Array | bytes) -> pa.Array:
    kind = pa.large_binary()
    parts = (pa.scalar(c, kind) if type(c) is bytes else c for c in (*columns, b""))
    return pc.binary_join_element_wise(*parts)


def write(file: BinaryIO, records: pa.Array) -> None:
    """They are just as `joined` gave them."""
    _, offsets, data = records.buffers()
    file.write(data[: np.frombuffer(offsets, np.int64)[len(records)]])
