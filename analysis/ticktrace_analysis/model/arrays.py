"""Columns of the store's table as NumPy arrays, and the few statistics that the rules share."""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Array

INT64_MIN = -(1 << 63)
INT64_MAX = (1 << 63) - 1
# With so few ranks and so many steps, comparing whole columns beats sorting each row.
_MAX_NETWORK_SIZE = 16
_MIN_NETWORK_ROWS = 1000
_MAX_SPREAD = 8  # Up to so many possible values for each actual one, counting beats sorting.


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
    distinct_keys, key_index = distinct(keys)
    greatest = np.full(len(distinct_keys), INT64_MIN)
    np.maximum.at(greatest, key_index, values)
    return dict(zip(distinct_keys.tolist(), greatest.tolist(), strict=True))


def distinct(values: Array) -> tuple[Array, Array]:
    """The distinct integers in rising order, and each value's index among them.

    It is `np.unique`, without the sorting where the values lie close together.
    """
    if not len(values):
        return values, np.zeros(0, np.intp)
    lowest = values.min()
    width = int(values.max()) - int(lowest) + 1
    if width == 1:
        return values[:1], np.zeros(len(values), np.intp)
    if width > _MAX_SPREAD * len(values):
        return np.unique(values, return_inverse=True)
    offsets = (values - lowest).astype(np.intp, copy=False)
    is_present = np.zeros(width, bool)
    is_present[offsets] = True
    present = np.flatnonzero(is_present)
    indexes = offsets if len(present) == width else (np.cumsum(is_present) - 1).take(offsets)
    return present.astype(values.dtype) + lowest, indexes


def number_distinct(first: Array, *others: Array) -> Array:
    """Numbers rows from 0, in order, so that those with equal values have the same number."""
    _, ids = distinct(first)
    for column in others:
        if not len(ids):
            break
        # Within each number so far, the next column's values usually lie close together.
        lowest = np.full(ids.max() + 1, INT64_MAX)
        np.minimum.at(lowest, ids, column.astype(np.int64, copy=False))
        values, offsets = distinct(column - lowest.take(ids))
        if len(values) > 1:
            _, ids = distinct(ids * len(values) + offsets)
    return ids


def run_starts(*columns: Array) -> Array:
    """Whether each row differs from the one before it in any of these columns."""
    differs = np.zeros(len(columns[0]), bool)
    differs[:1] = True
    for column in columns:
        differs[1:] |= column[1:] != column[:-1]
    return differs


def memory_order(steps: int, ranks: int) -> Literal["C", "F"]:
    """How to lay out a grid. NumPy is slow along a short axis whose values are neighbours."""
    return "F" if ranks < steps else "C"


@cache
def _sorting_network(size: int) -> list[tuple[int, int]]:
    """The pairs of positions to put in order, one after another: Batcher's merge exchange."""
    pairs = []
    for merged in (1 << power for power in range((size - 1).bit_length())):
        for gap in (merged >> power for power in range(merged.bit_length())):
            for first in range(gap % merged, size - gap, 2 * gap):
                lows = range(first, min(first + gap, size - gap))
                pairs += [
                    (i, i + gap) for i in lows if i // (2 * merged) == (i + gap) // (2 * merged)
                ]
    return pairs


def _sorted_columns(values: Array) -> list[Array]:
    """Sorts each of many short rows, and returns the columns. A NaN spreads to its whole row."""
    columns = list(values.T)
    for low, high in _sorting_network(len(columns)):
        pair = columns[low], columns[high]
        columns[low], columns[high] = np.minimum(*pair), np.maximum(*pair)
    return columns


def quantile(values: Array, share: float, axis: int = -1) -> Array:
    """The quantile as one of the values: the lower, if it falls between two. NaN is left out."""
    is_narrow = values.ndim == 2 and axis != 0 and 0 < values.shape[1] <= _MAX_NETWORK_SIZE
    if is_narrow and len(values) >= _MIN_NETWORK_ROWS:
        found = _sorted_columns(values)[int((values.shape[1] - 1) * share)]
        if not np.isnan(found).any():
            return found.copy()
    ordered = np.sort(values, axis)
    if not np.isnan(ordered.take(-1, axis)).any():  # NaN is sorted last.
        return np.asarray(ordered.take(int((ordered.shape[axis] - 1) * share), axis))
    last = np.maximum((~np.isnan(ordered)).sum(axis, keepdims=True) - 1, 0)
    return np.take_along_axis(ordered, (last * share).astype(int), axis).squeeze(axis)


def median(values: Array, axis: int = -1) -> Array:
    """The lower median, so that of two ranks the faster is the measure. NaN is left out."""
    return quantile(values, 0.5, axis)


def mean(values: Array, axis: int = -1) -> Array:
    """The mean without NaN. That of no values is 0."""
    sums = values.sum(axis, np.float64)
    if not np.isnan(sums).any():
        return np.asarray(sums / max(values.shape[axis], 1))
    counts = np.maximum((~np.isnan(values)).sum(axis), 1)
    return np.asarray(np.nansum(values, axis, np.float64) / counts)


def noise(values: Array) -> float:
    """The standard deviation, estimated from the lower half of the values, which delays spare."""
    ordered = np.sort(values, axis=None)
    last = max(int(np.searchsorted(ordered, np.nan)) - 1, 0)
    return float(np.nan_to_num(ordered[int(last * 0.4)] - ordered[int(last * 0.1)]))
