"""Columns of the store's table as arrays, and the few statistics that the rules share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Array


def numbers(column: pa.ChunkedArray, missing: float = -1) -> Array:
    return np.asarray(pc.fill_null(column, missing) if column.null_count else column)


def coded(column: pa.ChunkedArray | pa.Array) -> tuple[Array, pa.Array]:
    """Each row's place among the column's distinct texts, and those."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if not pa.types.is_dictionary(column.type):
        column = column.dictionary_encode()
    return np.asarray(column.indices), column.dictionary


def mapped(column: pa.ChunkedArray, function: Callable[[str], Any], kind: type = bool) -> Array:
    """The function is called once for each distinct text."""
    codes, texts = coded(column)
    return np.array([function(text) for text in texts.to_pylist()], kind)[codes]


def greatest_by(keys: Array, values: Array) -> dict[int, int]:
    distinct, places = np.unique(keys, return_inverse=True)
    greatest = np.full(len(distinct), np.iinfo(np.int64).min)
    np.maximum.at(greatest, places, values)
    return dict(zip(distinct.tolist(), greatest.tolist(), strict=True))


def quantile(values: Array, share: float, axis: int = -1) -> Array:
    """One of the values, the lower where it falls between two. NaN is left out."""
    ordered = np.sort(values, axis)
    last = np.maximum((~np.isnan(ordered)).sum(axis, keepdims=True) - 1, 0)
    return np.take_along_axis(ordered, (last * share).astype(int), axis).squeeze(axis)


def median(values: Array, axis: int = -1) -> Array:
    """The lower one, so that of two ranks the faster is the measure."""
    return quantile(values, 0.5, axis)


def mean(values: Array, axis: int = -1) -> Array:
    """NaN is left out, and the mean of nothing is 0."""
    counts = np.maximum((~np.isnan(values)).sum(axis), 1)
    return np.asarray(np.nansum(values, axis, np.float64) / counts)


def spread(values: Array) -> float:
    """The standard deviation that the lower half shows: delays leave that half alone."""
    flat = values.ravel()
    return float(np.nan_to_num(quantile(flat, 0.4) - quantile(flat, 0.1)))
