"""The numbered data files of one job and partition. Creating the next one is the commit."""

import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ticktrace_schemas.batch import Batch, concat, in_chunks
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.rows import Array, EventKind
from ticktrace_schemas.seen import SeenEvents
from ticktrace_store import datafile, layout, step_table
from ticktrace_store.datafile import Footer
from ticktrace_store.extent import Cover, Extent
from ticktrace_store.files import DamagedFile, FileGone, OnDamage, StoreFiles, ignore_damage
from ticktrace_store.layout import Table
from ticktrace_store.table import SCHEMA, to_table, with_all_columns

_ROW_GROUP_EVENTS = 100_000

# Yields the row groups of what is not among the stored ranges, and adds to those.
NewRows = Callable[[SeenEvents], Iterable[pa.Table]]


class Commit(NamedTuple):
    """The outcome of `FileChain.commit`."""

    rows: int  # how many were new
    number: int  # the file that has them, or the newest file if none were new
    seen: SeenEvents  # all that the partition has stored, these rows included
    row_groups: list[pa.Table]  # the new rows, if they were to be kept


class FileChain:
    """Writes, opens and expires the data files of one table, job and partition.

    It is safe with any number of writers, however long one of them has been stopped. A writer reads
    the newest footer, leaves out what that lists, and creates the next file only if it is absent.
    Whoever wins has written a true continuation, and whoever loses starts again.

    Expiry frees a number, which a writer that was stopped for long enough could take again. So a
    writer first claims its number and then looks once more, and expiry empties a claimed file
    instead of removing it. Either the writer sees the newer files, or expiry sees the claim.

    A damaged file keeps its number, and the chain goes on from the last footer that can be read.
    """

    def __init__(
        self,
        files: StoreFiles,
        job: str,
        partition: int,
        on_damage: OnDamage = ignore_damage,
        table: Table = Table.EVENTS,
    ) -> None:
        self._table = table
        self._schema = step_table.SCHEMA if table == Table.STEPS else SCHEMA
        self._files = files
        self._job = job
        self._partition = partition
        self._on_damage = on_damage

    def numbers(self) -> list[int]:
        """Lists the numbers of the files, in order. They count from 1."""
        names = self._files.list_names(layout.data_folder(self._job, self._table))
        data_files = layout.parse_data_files(names)
        return [file.number for file in data_files if file.partition == self._partition]

    def newest(self) -> int:
        """Returns the number of the newest file, or 0 if there is none."""
        return max(self.numbers(), default=0)

    def path(self, number: int) -> str:
        """Returns a file's path within the store."""
        return layout.data_file(self._job, self._partition, number, self._table)

    def describe(self, number: int) -> str:
        """Returns a file's full path or URL, for a message."""
        return self._files.describe(self.path(number))

    def missing(self, number: int) -> DamagedFile:
        """Returns the error for a file that should be there."""
        return DamagedFile(self._files, self.path(number), "it is missing")

    def open(self, number: int) -> AbstractContextManager[tuple[pq.ParquetFile, Footer]]:
        """Opens a file and parses its footer. Raises DamagedFile, FileGone or RetryLater."""
        return datafile.open_file(self._files, self.path(number))

    def read(self, number: int) -> pa.Table:
        """Reads all the rows of a file."""
        with self.open(number) as (parquet, _):
            return with_all_columns(parquet.read(SCHEMA.names), SCHEMA.names)

    @contextmanager
    def skip_if_unreadable(self) -> Iterator[None]:
        """Ends the block quietly at a file that has just expired, or at one that is damaged.

        The damaged one is reported to `on_damage`.
        """
        try:
            yield
        except DamagedFile as damage:
            self._on_damage(damage)
        except FileGone:
            pass

    def seen(self) -> tuple[int, SeenEvents]:
        """Returns the newest file's number, and all that is stored up to it."""
        while True:
            numbers = self.numbers()
            try:
                return max(numbers, default=0), self.newest_seen(numbers)
            except FileGone:
                if numbers == self.numbers():
                    raise

    def newest_seen(self, numbers: Sequence[int]) -> SeenEvents:
        """Returns what is stored up to the last of these files that is not damaged."""
        for number in reversed(numbers):
            try:
                return self.seen_up_to(number)
            except DamagedFile as damage:
                self._on_damage(damage)
        return SeenEvents()

    def seen_up_to(self, number: int) -> SeenEvents:
        """Returns what is stored in this file and all before it, as its footer lists it."""
        with self.open(number) as (_, footer):
            return footer.seen

    def commit(self, batches: Sequence[Batch], offset: int, keeps_rows: bool = False) -> Commit:
        """Stores the events that are new. `offset` is the log's first one that is not read yet."""
        return self.append(lambda seen: _new_row_groups(batches, seen), offset, keeps_rows)

    def append(self, new_rows: NewRows, offset: int, keeps_rows: bool = False) -> Commit:
        """Makes the next file, unless `new_rows` has neither rows nor ranges to add."""
        while True:
            newest, seen = self.seen()
            size_before = seen.total()
            number = newest + 1
            cover = self._cover_before(number)
            kept = list(new_rows(seen)) if keeps_rows else []
            row_groups = kept if keeps_rows else new_rows(seen)
            data, row_count = datafile.encode(row_groups, seen, offset, cover, self._schema)
            if not row_count and seen.total() == size_before:
                return Commit(0, newest, seen, kept)
            if self._try_append(number, data):
                return Commit(row_count, number, seen, kept)

    def expire(self, old_numbers: Container[int]) -> int:
        """Removes the rows of the leading files that are old. Returns how many files had rows.

        The last of them stays without its rows. That keeps the newest footer, and tells readers
        that the files before it are not missing.
        """

        def can_expire(number: int) -> bool:
            return number in old_numbers or self._is_empty(number)

        numbers = self.numbers()
        expiring = list(takewhile(can_expire, numbers))
        with_rows = [number for number in expiring if not self._is_empty(number)]
        if not with_rows and len(expiring) < 2:
            return 0
        last = expiring[-1]
        if last in with_rows and last == numbers[-1]:
            # The newest file has rows, so its footer moves on to a new file that has none.
            if not self._try_append(last + 1, self._encode_without_rows(last)):
                return 0  # A writer has come first, and the next pass will do.
        else:
            self._drop_rows(expiring.pop())
        claims = self._files.list_names(layout.claims_folder(self._job))
        for number in reversed(expiring):  # so that an empty file follows the gap at every moment
            prefix = layout.claim_prefix(self._partition, number, self._table)
            if any(claim.startswith(prefix) for claim in claims):
                self._drop_rows(number)
            else:
                self._files.remove(self.path(number))
        return len(with_rows)

    def _cover_before(self, number: int) -> Cover:
        """Gathers the earlier files that this file's cover is to include.

        The cover is shorter than it should be if one of their footers cannot be read.
        """
        wanted_first = (number & (number - 1)) + 1  # That clears the lowest set bit.
        first = number
        extents = []
        with suppress(RetryLater, BadInput):
            while first > wanted_first:
                with self.open(first - 1) as (_, footer):
                    if not footer.cover:
                        break
                first = footer.cover.first
                extents.append(footer.cover.extent)
        return Cover(first, Extent.union(extents))

    def _try_append(self, number: int, data: bytes) -> bool:
        """Claims a number and creates its file. Returns False if another writer has come first."""
        claim_name = layout.claim_prefix(self._partition, number, self._table) + uuid.uuid4().hex
        claim = f"{layout.claims_folder(self._job)}/{claim_name}"
        self._files.create(claim, b"")
        try:
            if self.newest() != number - 1:
                return False
            return self._files.create(self.path(number), data)
        finally:
            self._files.remove(claim)

    def _is_empty(self, number: int) -> bool:
        with suppress(DamagedFile), self.open(number) as (parquet, _):
            return not parquet.metadata.num_rows
        return False

    def _drop_rows(self, number: int) -> None:
        if not self._is_empty(number):
            self._files.replace(self.path(number), self._encode_without_rows(number))

    def _encode_without_rows(self, number: int) -> bytes:
        """Makes an empty file with this file's footer, or the last good one's if it is damaged."""
        with suppress(DamagedFile), self.open(number) as (parquet, _):
            return datafile.encode_without_rows(parquet, self._schema)
        seen = self.newest_seen([earlier for earlier in self.numbers() if earlier < number])
        data, _ = datafile.encode([], seen, 0, Cover(number, Extent.union([])), self._schema)
        return data


def _new_row_groups(batches: Sequence[Batch], seen: SeenEvents) -> Iterator[pa.Table]:
    """Yields the events that `seen` lacks, and adds them to it.

    A row group is a stretch of time, so readers can skip by step or by time.
    """
    for group in in_chunks(batches, lambda batch: len(batch.events), _ROW_GROUP_EVENTS):
        batch = concat(group)
        new_positions = seen.admit(batch)
        if len(new_positions):
            yield to_table(batch, _sorted_by_stream(batch, new_positions))


def _sorted_by_stream(batch: Batch, positions: Array) -> Array:
    """Puts each stream's events together, and then its flows, which have their own numbering.

    Neighbouring indexes and times then differ by little, and compress well.
    """
    ids = batch.streams["id"]
    _, first_rows, distinct = np.unique(ids, return_index=True, return_inverse=True)
    # In order of first appearance, which for large batches often leaves every row in its place.
    stream_keys = (2 * first_rows[distinct]).astype(np.min_scalar_type(2 * len(ids)))
    keys = batch.per_event(stream_keys)
    keys += batch.events["kind"] == EventKind.FLOW
    return positions.take(np.argsort(keys.take(positions), kind="stable"))
