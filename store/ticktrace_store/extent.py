"""What a row group or a run of files may hold, so that a reader can pass over it."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

COLUMNS = ["rank", "start_ns", "duration_ns", "step"]


class Extent(NamedTuple):
    bounds: dict[str, tuple[int, int]]  # by column: its least and greatest, if it has any value
    has_stepless: bool  # a row group in which no row has a step

    @classmethod
    def of_rows(cls, rows: pa.Table) -> "Extent":
        found = {name: pc.min_max(rows[name]).as_py() for name in COLUMNS}
        bounds = {name: (v["min"], v["max"]) for name, v in found.items() if v["min"] is not None}
        return cls(bounds, "step" not in bounds)

    @classmethod
    def of_group(cls, group: pq.RowGroupMetaData, places: dict[str, int]) -> "Extent":
        found = {name: group.column(place).statistics for name, place in places.items()}
        bounds = {name: (s.min, s.max) for name, s in found.items() if s and s.has_min_max}
        return cls(bounds, "step" not in bounds)

    @classmethod
    def union(cls, extents: Iterable["Extent"]) -> "Extent":
        bounds, has_stepless = dict[str, tuple[int, int]](), False
        for extent in extents:
            has_stepless |= extent.has_stepless
            for name, (low, high) in extent.bounds.items():
                least, greatest = bounds.get(name, (low, high))
                bounds[name] = min(low, least), max(high, greatest)
        return cls(bounds, has_stepless)


class Cover(NamedTuple):
    """Of a partition's files, from the first to the one whose footer has it.

    File n covers as many as the lowest set bit of n says, as in a Fenwick tree. So a reader finds a
    stretch of steps or time in a number of footers that grows with the logarithm of the files.
    """

    first: int
    extent: Extent


def of_groups(parquet: pq.ParquetFile) -> list[Extent]:
    metadata, names = parquet.metadata, parquet.schema.names
    places = {name: names.index(name) for name in COLUMNS}
    return [Extent.of_group(metadata.row_group(n), places) for n in range(metadata.num_row_groups)]
