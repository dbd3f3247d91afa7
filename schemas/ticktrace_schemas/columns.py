"""Events as one array for each column, in memory and in a record.

In a record, a header gives the number of rows (u32) and each column's minimum (8 bytes) and
width (u8: 0, 1, 2, 4 or 8). The columns follow, each as unsigned differences from its minimum.
Most columns of a batch are constant or nearly so, and take no room and no time.
"""

import struct
from collections.abc import Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from ticktrace_schemas.errors import BadRecord
from ticktrace_schemas.rows import Array

Layout: TypeAlias = np.dtype[np.void]
MAX_ROWS = 1 << 15  # in one record
_UNSIGNED_BY_WIDTH = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}
_WIDTH_BY_BYTES = (0, 1, 2, 4, 4, 8, 8, 8, 8)  # the narrowest that has so many bytes
_ROW_COUNT = struct.Struct("<I")
_MINIMUM_AND_WIDTH = struct.Struct("<QB")


class Columns:
    """A table of events that is indexed by column name, like a structured array.

    Tables share their arrays, so never change one.
    """

    __slots__ = ("_arrays", "dtype")

    def __init__(self, dtype: Layout, arrays: dict[str, Array]) -> None:
        self.dtype = dtype
        self._arrays = {
            name: np.ascontiguousarray(arrays[name], column_type)
            for name, column_type in _column_types(dtype)
        }

    @classmethod
    def of(cls, rows: Array) -> "Columns":
        """Makes a table of a structured array."""
        return cls(rows.dtype, {name: rows[name] for name, _ in _column_types(rows.dtype)})

    @classmethod
    def join(cls, parts: Sequence["Columns"]) -> "Columns":
        """Concatenates tables of one layout, into new arrays."""
        first = parts[0]
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in first._arrays}
        return cls(first.dtype, arrays)

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    @property
    def nbytes(self) -> int:
        """The size of the arrays in memory."""
        return len(self) * self.dtype.itemsize

    def take(self, positions: Array) -> "Columns":
        """Returns the rows at these positions. Consecutive rows are not copied."""
        count = len(positions)
        if count and positions[-1] - positions[0] == count - 1 and (np.diff(positions) == 1).all():
            run = slice(positions[0], positions[0] + count)
            arrays = {name: array[run] for name, array in self._arrays.items()}
        else:
            arrays = {name: array.take(positions) for name, array in self._arrays.items()}
        return Columns(self.dtype, arrays)

    def replace(self, dtype: Layout | None = None, /, **arrays: Array) -> "Columns":
        """Returns a table with these columns replaced or added, in another layout if given."""
        return Columns(dtype or self.dtype, self._arrays | arrays)

    def tobytes(self) -> bytes:
        """Packs the table for a record, as the module's docstring describes."""
        header = [_ROW_COUNT.pack(len(self))]
        bodies = []
        for array in self._arrays.values():
            numbers = array.view(np.uint64) if array.dtype.kind == "f" else array
            minimum = int(np.minimum.reduce(numbers)) if len(numbers) else 0
            maximum = int(np.maximum.reduce(numbers)) if len(numbers) else 0
            width = _WIDTH_BY_BYTES[((maximum - minimum).bit_length() + 7) // 8]
            header.append(_MINIMUM_AND_WIDTH.pack(minimum % (1 << 64), width))
            if width:
                differences = numbers.astype(_UNSIGNED_BY_WIDTH[width])
                differences -= minimum % 256**width  # Both wrap around alike.
                bodies.append(differences.data)
        return b"".join([*header, *bodies])


def row_count(packed: bytes) -> int:
    """Returns the number of rows that a packed table claims to have, without checking it."""
    return int.from_bytes(packed[: _ROW_COUNT.size], "little")


def with_zero_columns(packed: bytes, dtype: Layout, count: int) -> bytes:
    """Takes a packed table that lacks a layout's last `count` columns, and adds them as zeros."""
    added = bytes(count * _MINIMUM_AND_WIDTH.size)
    header_size = _header_layout(dtype).itemsize - len(added)
    return b"".join([packed[:header_size], added, packed[header_size:]])


def unpack(records: Sequence[bytes], dtype: Layout) -> tuple[Columns, Array]:
    """Unpacks several records' tables into one, and also returns how many rows each had.

    The work is done column by column, so that many small records cost little more than one large.
    """
    header = _header_layout(dtype)
    record_sizes = list(map(len, records))
    if min(record_sizes) < header.itemsize:
        raise BadRecord("events has no whole header")
    headers = np.frombuffer(b"".join([record[: header.itemsize] for record in records]), header)
    counts = headers["rows"].astype(np.int64)

    # These have a row for each record, and a column for each column of the layout.
    minimums = headers["columns"]["minimum"]
    widths = headers["columns"]["width"].astype(np.int64)
    body_sizes = widths * counts[:, None]
    ends = header.itemsize + body_sizes.cumsum(axis=1)
    starts = ends - body_sizes
    if counts.max() > MAX_ROWS:
        raise BadRecord(f"events has {counts.max()} rows, and the limit is {MAX_ROWS}")
    if ends[:, -1].tolist() != record_sizes:
        raise BadRecord("events is not as long as its header says")

    by_column = zip(
        _column_types(dtype),
        minimums.T,
        widths.T.tolist(),
        starts.T.tolist(),
        ends.T.tolist(),
        strict=True,
    )
    arrays = {}
    for (name, column_type), column_minimums, column_widths, body_starts, body_ends in by_column:
        values = column_minimums.astype(_UNSIGNED_BY_WIDTH[column_type.itemsize]).repeat(counts)
        distinct_widths = set(column_widths)
        for width in distinct_widths - {0}:
            if width not in _UNSIGNED_BY_WIDTH or width > column_type.itemsize:
                raise BadRecord(f"column {name} is {width} bytes wide")
            by_record = zip(records, column_widths, body_starts, body_ends, strict=True)
            bodies = [
                record[start:end]
                for record, its_width, start, end in by_record
                if its_width == width
            ]
            differences = np.frombuffer(b"".join(bodies), _UNSIGNED_BY_WIDTH[width])
            if len(distinct_widths) == 1:
                values += differences
            else:
                has_this_width = np.repeat(np.equal(column_widths, width), counts)
                values[has_this_width] += differences
        arrays[name] = values.view(column_type)
    return Columns(dtype, arrays), counts


@cache
def _column_types(dtype: Layout) -> list[tuple[str, np.dtype[np.generic]]]:
    return [(name, dtype[name]) for name in dtype.names or ()]


@cache
def _header_layout(dtype: Layout) -> Layout:
    column = [("minimum", "<u8"), ("width", "u1")]
    return np.dtype([("rows", "<u4"), ("columns", column, len(_column_types(dtype)))])
