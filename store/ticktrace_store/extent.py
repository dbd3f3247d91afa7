"""The ranks, times and steps that some rows may have, so that a reader can skip them unread."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

COLUMNS = ["rank", "start_ns", "duration_ns", "step"]


class Extent(NamedTuple):
    """The bounds of COLUMNS in a row group, a file, or a run of files."""

    bounds: dict[str, tuple[int, int]]  # the minimum and maximum of each column that has a value
    has_stepless: bool  # whether a sink wrote any of it as a row group in which no row has a step

    @property
    def max_end_ns(self) -> int:
        """A time after which none of the rows ends. There have to be rows."""
        _, max_start_ns = self.bounds["start_ns"]
        _, max_duration_ns = self.bounds["duration_ns"]
        return max_start_ns + max_duration_ns

    @classmethod
    def of_rows(cls, rows: pa.Table) -> "Extent":
        """Measures rows that are to be one row group."""
        bounds = {}
        for name in COLUMNS:
            extremes = pc.min_max(rows[name]).as_py()
            if extremes["min"] is not None:
                bounds[name] = extremes["min"], extremes["max"]
        return cls(bounds, has_stepless="step" not in bounds)

    @classmethod
    def of_row_group(cls, group: pq.RowGroupMetaData, column_indexes: dict[str, int]) -> "Extent":
        """Reads a stored row group's extent from Parquet's own statistics."""
        bounds = {}
        for name, index in column_indexes.items():
            statistics = group.column(index).statistics
            if statistics and statistics.has_min_max:
                bounds[name] = statistics.min, statistics.max
        return cls(bounds, has_stepless="step" not in bounds)

    @classmethod
    def union(cls, extents: Iterable["Extent"]) -> "Extent":
        """Returns the smallest extent that includes all of these."""
        bounds: dict[str, tuple[int, int]] = {}
        has_stepless = False
        for extent in extents:
            has_stepless |= extent.has_stepless
            for name, (low, high) in extent.bounds.items():
                known_low, known_high = bounds.get(name, (low, high))
                bounds[name] = min(low, known_low), max(high, known_high)
        return cls(bounds, has_stepless)


class Cover(NamedTuple):
    """The extent of a run of a partition's commits, from `first` to the one whose footer has it.

    Commit n covers as many as the lowest set bit of n says, as in a Fenwick tree. So a reader finds
    a stretch of steps or time in a number of footers that grows with the logarithm of the files.
    """

    first: int
    extent: Extent


def covers_before(covers: list[Cover], number: int) -> list[Cover]:
    """Returns the covers for the footer of a commit, from those of the commit before it.

    The last is the commit's own, so far without its rows.
    """
    wanted_first = (number & (number - 1)) + 1  # That clears the lowest set bit.
    earlier = [cover for cover in covers if cover.first < wanted_first]
    included = covers[len(earlier) :]
    first = min((cover.first for cover in included), default=number)
    return [*earlier, Cover(first, Extent.union(cover.extent for cover in included))]


def columns_of(metadata: pq.FileMetaData) -> pq.ParquetSchema:
    """As `metadata.schema`, whose cycle would keep the footer in memory until a collection."""
    return pq.ParquetSchema(metadata)
