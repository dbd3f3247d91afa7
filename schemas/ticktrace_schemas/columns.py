"""Events as one array for each column, in memory and in a record.

In a record, a header gives the number of rows (u32) and each column's least value (8 bytes) and
width (u8: 0, 1, 2, 4 or 8). The columns follow, each as unsigned differences from its least value.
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
MAX_ROWS = 1 << 15
_UNSIGNED = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}


class Columns:
    """Indexed by column name, like a structured array. Arrays are shared: never change one."""

    __slots__ = ("_arrays", "dtype")

    def __init__(self, dtype: Layout, arrays: dict[str, Array]) -> None:
        self.dtype = dtype
        self._arrays = {name: np.ascontiguousarray(arrays[name], kind) for name, kind in _of(dtype)}

    @classmethod
    def of(cls, rows: Array) -> "Columns":
        return cls(rows.dtype, {name: rows[name] for name, _ in _of(rows.dtype)})

    @classmethod
    def join(cls, parts: Sequence["Columns"]) -> "Columns":
        names = parts[0]._arrays
        return cls(parts[0].dtype, {n: np.concatenate([part[n] for part in parts]) for n in names})

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __len__(self) -> int:
        return len(self._arrays["index"])

    @property
    def nbytes(self) -> int:
        return len(self) * self.dtype.itemsize

    def take(self, positions: Array) -> "Columns":
        count = len(positions)
        if count and positions[-1] - positions[0] == count - 1 and (np.diff(positions) == 1).all():
            run = slice(positions[0], positions[0] + count)
            return Columns(self.dtype, {name: a[run] for name, a in self._arrays.items()})
        return Columns(self.dtype, {name: a.take(positions) for name, a in self._arrays.items()})

    def replace(self, dtype: Layout | None = None, /, **arrays: Array) -> "Columns":
        return Columns(dtype or self.dtype, self._arrays | arrays)

    def tobytes(self) -> bytes:
        header, bodies = [struct.pack("<I", len(self))], []
        for array in self._arrays.values():
            numbers = array.view(np.uint64) if array.dtype.kind == "f" else array
            least, most = (int(numbers.min()), int(numbers.max())) if len(numbers) else (0, 0)
            width = next(width for width in (0, *_UNSIGNED) if most - least < 256**width)
            header.append(struct.pack("<QB", least % (1 << 64), width))
            if width:
                bodies.append(
                    (numbers - numbers.dtype.type(least)).astype(_UNSIGNED[width]).tobytes()
                )
        return b"".join(header + bodies)


def row_count(packed: bytes) -> int:
    return int.from_bytes(packed[:4], "little")


def unpack(records: Sequence[bytes], dtype: Layout) -> tuple[Columns, Array]:
    """All the records' rows, and how many each has. The work is by column, not by record."""
    header = _header(dtype)
    if min(map(len, records)) < header.itemsize:
        raise BadRecord("events has no whole header")
    headers = np.frombuffer(b"".join([record[: header.itemsize] for record in records]), header)
    counts = headers["rows"].astype(np.int64)
    widths = headers["columns"]["width"].astype(np.int64)
    ends = header.itemsize + np.cumsum(widths * counts[:, None], axis=1)
    if counts.max() > MAX_ROWS:
        raise BadRecord(f"events has {counts.max()} rows, and the limit is {MAX_ROWS}")
    if (ends[:, -1] != [*map(len, records)]).any():
        raise BadRecord("events is not as long as its header says")

    arrays, views, total = {}, [memoryview(record) for record in records], int(counts.sum())
    tables = headers["columns"]["least"], widths, ends - widths * counts[:, None], ends
    for (name, kind), *places in zip(_of(dtype), *(t.T.tolist() for t in tables), strict=True):
        least, column_widths, starts, stops = places
        unsigned, found = _UNSIGNED[kind.itemsize], set(column_widths)
        bases = np.array(least, np.uint64).astype(unsigned)
        values = np.full(total, bases[0]) if len(set(least)) == 1 else np.repeat(bases, counts)
        for width in found - {0}:
            if width not in _UNSIGNED or width > kind.itemsize:
                raise BadRecord(f"column {name} is {width} bytes wide")
            parts = zip(views, column_widths, starts, stops, strict=True)
            body = b"".join([view[start:stop] for view, w, start, stop in parts if w == width])
            if len(found) == 1:
                values += np.frombuffer(body, _UNSIGNED[width])
            else:
                chosen = np.repeat(np.equal(column_widths, width), counts)
                values[chosen] += np.frombuffer(body, _UNSIGNED[width])
        arrays[name] = values.view(kind)
    return Columns(dtype, arrays), counts


@cache
def _of(dtype: Layout) -> list[tuple[str, np.dtype[np.generic]]]:
    return [(name, dtype[name]) for name in dtype.names or ()]


@cache
def _header(dtype: Layout) -> Layout:
    column = [("least", "<u8"), ("width", "u1")]
    return np.dtype([("rows", "<u4"), ("columns", column, len(_of(dtype)))])
