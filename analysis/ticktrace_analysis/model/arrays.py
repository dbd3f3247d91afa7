"""Columns of the store's table as NumPy arrays, and the few statistics that the rules share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Array

INT64_MIN = -(1 << 63)
INT64_MAX = (1 << 63) - 1


def numbers(column: pa.ChunkedArray, missing: float = -1) -> Array:
    """A numeric column as an array, with `missing` in the place of nulls."""
    return np.asarray(pc.fill_null(column, missing) if column.null_count else column)


def dictionary_codes(column: pa.ChunkedArray | pa.Array) -> tuple[Array, pa.Array]:
    """A text column as each row's index into its distinct texts, and those texts."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if not pa.types.is_dictionary(column.type):
        column = column.dictionary_encode()
    return np.asarray(column.indices), column.dictionary


def map_texts(column: pa.ChunkedArray, function: Callable[[str], Any], dtype: type = bool) -> Array:
    """The function's result for each row. It is called once for each distinct text."""
    codes, texts = dictionary_codes(column)
    return np.array([function(text) for text in texts.to_pylist()], dtype)[codes]


def equals(column: pa.ChunkedArray, text: str) -> Array:
    """Whether each row of a text column is this text."""
    return map_texts(column, text.__eq__)


def max_by_key(keys: Array, values: Array) -> dict[int, int]:
    """For each distinct key, the greatest of the values beside it."""
    distinct, key_index = np.unique(keys, return_inverse=True)
    greatest = np.full(len(distinct), INT64_MIN)
    np.maximum.at(greatest, key_index, values)
    return dict(zip(distinct.tolist(), greatest.tolist(), strict=True))


def quantile(values: Array, share: float, axis: int = -1) -> Array:
    """The quantile as one of the values: the lower, if it falls between two. NaN is left out."""
    ordered = np.sort(values, axis)
    last = np.maximum((~np.isnan(ordered)).sum(axis, keepdims=True) - 1, 0)
    return np.take_along_axis(ordered, (last * share).astype(int), axis).squeeze(axis)


def median(values: Array, axis: int = -1) -> Array:
    """The lower median, so that of two ranks the faster is the measure. NaN is left out."""
    return quantile(values, 0.5, axis)


def mean(values: Array, axis: int = -1) -> Array:
    """The mean without NaN. That of no values is 0."""
    counts = np.maximum((~np.isnan(values)).sum(axis), 1)
    return np.asarray(np.nansum(values, axis, np.float64) / counts)


def noise(values: Array) -> float:
    """The standard deviation, estimated from the lower half of the values, which delays spare."""
    flat = values.ravel()
    return float(np.nan_to_num(quantile(flat, 0.4) - quantile(flat, 0.1)))
