"""A table of numbers by column, in which a column of zeros takes no memory and no time."""

from collections.abc import Mapping, Sequence

import numpy as np

from ticktrace_schemas import columns
from ticktrace_schemas.columns import Columns, Layout
from ticktrace_schemas.rows import Array


class SparseTable:
    """It is indexed by column name. Tables share their arrays, so never change one."""

    __slots__ = ("_length", "arrays", "layout")

    def __init__(self, layout: Layout, length: int = 0, /, **arrays: Array) -> None:
        """The columns that are not given are zero."""
        self.layout = layout
        self.arrays = {
            name: array.astype(layout[name], copy=False) for name, array in arrays.items()
        }
        self._length = length

    @classmethod
    def of(cls, layout: Layout, arrays: Mapping[str, Array]) -> "SparseTable":
        """Makes a table of at least one array, and leaves out those that are all zeros."""
        length = len(next(iter(arrays.values())))
        return cls(layout, length, **{name: array for name, array in arrays.items() if array.any()})

    @classmethod
    def join(cls, parts: Sequence["SparseTable"]) -> "SparseTable":
        """Concatenates one or more tables of one layout."""
        filled = [part for part in parts if len(part)]
        if len(filled) <= 1:
            return (filled or parts)[0]
        names = dict.fromkeys(name for part in filled for name in part.arrays)
        arrays = {name: np.concatenate([part[name] for part in filled]) for name in names}
        return cls(parts[0].layout, sum(map(len, filled)), **arrays)

    @classmethod
    def unpack(cls, packed: bytes, layout: Layout) -> "SparseTable":
        """Reads what `pack` has made. Raises BadRecord for anything else."""
        if not packed:
            return cls(layout)
        table, _ = columns.unpack([packed], layout)
        return cls.of(layout, {name: table[name] for name in layout.names or ()})

    def pack(self) -> bytes:
        """The table for a record: as `Columns` packs it, or nothing if it has no rows."""
        if not self._length:
            return b""
        return Columns(
            self.layout, {name: self[name] for name in self.layout.names or ()}
        ).tobytes()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, name: str) -> Array:
        if name in self.arrays:
            return self.arrays[name]
        return np.zeros(self._length, self.layout[name])

    def size_bytes(self) -> int:
        """What its arrays take in memory, which is never much less than in a record."""
        return sum(array.nbytes for array in self.arrays.values())

    def take(self, positions: Array) -> "SparseTable":
        """The rows at these positions."""
        arrays = {name: array.take(positions) for name, array in self.arrays.items()}
        return SparseTable(self.layout, len(positions), **arrays)

    def where(self, is_chosen: Array) -> "SparseTable":
        """The rows for which this mask is true."""
        return self if is_chosen.all() else self.take(np.flatnonzero(is_chosen))

    def replace(self, **arrays: Array) -> "SparseTable":
        """The table with these columns replaced."""
        return SparseTable(self.layout, self._length, **self.arrays | arrays)
