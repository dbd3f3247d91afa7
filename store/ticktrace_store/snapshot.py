"""A chain as it was at one moment. It can still be read when compaction has moved its rows."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from ticktrace_store.chain import FileChain
from ticktrace_store.datafile import Footer, row_group_extents
from ticktrace_store.extent import Cover, Extent
from ticktrace_store.files import FileGone
from ticktrace_store.layout import DataFile
from ticktrace_store.table import with_all_columns

_T = TypeVar("_T")


class Part(NamedTuple):
    """Some rows of a listed file. They are in one row group, also of any file it is merged into."""

    file: DataFile
    first_row: int  # within `file`
    row_count: int
    extent: Extent


class OpenFile(NamedTuple):
    """The file that has a listed file's rows now: that one, or one that it was merged into."""

    listed: DataFile
    parquet: pq.ParquetFile
    footer: Footer
    rows: range  # those of the listed file
    is_as_listed: bool

    def parts(self) -> list[Part]:
        """Returns the listed file's rows, by row group."""
        parts = []
        extents = row_group_extents(self.parquet, self.footer)
        for group, extent in zip(self._row_groups(), extents, strict=True):
            start = max(group.start, self.rows.start)
            stop = min(group.stop, self.rows.stop)
            if start < stop:
                parts.append(Part(self.listed, start - self.rows.start, stop - start, extent))
        return parts

    def locate(self, part: Part) -> tuple[int, slice]:
        """Returns the row group that has a part, and the part's place in it."""
        first_row = self.rows.start + part.first_row
        for index, group in enumerate(self._row_groups()):
            if first_row in group:
                start = first_row - group.start
                return index, slice(start, start + part.row_count)
        raise FileGone(f"{self.listed.name} has been replaced")

    def read(self, part: Part, columns: list[str]) -> pa.Table:
        """Reads some columns of a part of a table of events."""
        group, rows = self.locate(part)
        return with_all_columns(self.parquet.read_row_group(group, columns), columns)[rows]

    def _row_groups(self) -> Iterator[range]:
        metadata = self.parquet.metadata
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        starts = accumulate(sizes, initial=0)
        return (range(start, start + size) for start, size in zip(starts, sizes, strict=False))


class Snapshot:
    """The files that a chain had, and all that it had stored.

    A file that has expired since, or is damaged, seems to have no rows.
    """

    def __init__(self, chain: FileChain, listed: list[DataFile]) -> None:
        self.chain = chain
        self.files, footer = chain.newest_footer(listed)
        self.seen = footer.seen
        self._listed = set(self.files)
        self._latest_files = self.files
        self._indexes: dict[DataFile, tuple[Cover | None, list[Part]]] = {}

    def with_open(self, file: DataFile, use: Callable[[OpenFile], _T]) -> _T | None:
        """Calls `use`, and again whenever the file is merged away under it.

        Returns None if the file has expired, is missing or is damaged.
        """
        with self.chain.skip_if_unreadable():
            while True:
                holder = self._holder_of(file)
                try:
                    with self.chain.open(holder) as (parquet, footer):
                        return use(_opened(file, holder, parquet, footer))
                except FileGone:
                    self._latest_files = self.chain.live_files()
                    if self._holder_of(file) == holder:
                        raise
        return None

    def parts(self, file: DataFile) -> list[Part]:
        """Returns a file's rows, by row group."""
        _, parts = self._index(file)
        return parts

    def read(self, part: Part, columns: list[str]) -> pa.Table | None:
        """Reads some columns of a part of a table of events."""
        return self.with_open(part.file, lambda opened: opened.read(part, columns))

    def matching_parts(self, may_match: Callable[[Extent], bool]) -> list[Part]:
        """Finds the parts that may have matching rows, in the order of writing."""
        matches: list[Part] = []
        skip_from = float("inf")  # A cover has ruled out the commits from this number on.
        for file in reversed(self.files):
            if file.first >= skip_from:
                continue
            cover, parts = self._index(file)
            if cover and not may_match(cover.extent):
                skip_from = cover.first
            else:
                matches += (part for part in reversed(parts) if may_match(part.extent))
        return matches[::-1]

    def _index(self, file: DataFile) -> tuple[Cover | None, list[Part]]:
        if file not in self._indexes:
            self._indexes[file] = self.with_open(file, _read_index) or (None, [])
        return self._indexes[file]

    def _holder_of(self, file: DataFile) -> DataFile:
        if self._latest_files is self.files and file in self._listed:
            return file
        for holder in self._latest_files:
            if holder == file or (holder.includes(file) and not holder.is_expiry_mark):
                return holder
        raise FileGone(f"{self.chain.path(file)} has expired")


def _opened(
    listed: DataFile, holder: DataFile, parquet: pq.ParquetFile, footer: Footer
) -> OpenFile:
    rows = range(parquet.metadata.num_rows)
    if holder != listed:
        if not footer.merge:
            raise ValueError("its name is that of a merged file, and its footer is not")
        first_rows = list(accumulate(footer.merge.rows, initial=0))
        start = first_rows[listed.first - holder.first]
        rows = range(start, first_rows[listed.last + 1 - holder.first])
    return OpenFile(listed, parquet, footer, rows, is_as_listed=holder == listed)


def _read_index(opened: OpenFile) -> tuple[Cover | None, list[Part]]:
    covers = opened.footer.covers
    return covers[-1] if covers else None, opened.parts()
