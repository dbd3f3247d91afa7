"""The numbered data files of one job and partition. Creating the next one is the commit."""

import uuid
from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ticktrace_schemas.batch import Batch, concat, in_chunks
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.rows import Array, Kind
from ticktrace_schemas.seen import Seen
from ticktrace_store import datafile, layout
from ticktrace_store.datafile import Footer
from ticktrace_store.extent import Cover, Extent
from ticktrace_store.files import Damaged, Files, Gone, OnDamage, ignore
from ticktrace_store.table import SCHEMA, to_table

_ROW_GROUP = 100_000


class Commit(NamedTuple):
    rows: int  # that were new
    number: int  # of the file that has them, or of the newest if there were none
    seen: Seen


class Chain:
    """Safe with any number of writers, however long one of them has been stopped.

    A writer reads the newest footer, leaves out what that lists, and creates the next file only if
    it is absent. Whoever wins has written a true continuation, and whoever loses starts again.

    Expiry frees a number, which a writer that was stopped for long enough could take again. So a
    writer first claims its number and then looks once more, and expiry empties a claimed file
    instead of removing it. Either the writer sees the newer files, or expiry sees the claim.

    A damaged file keeps its number, and the chain goes on from the last footer that can be read.
    """

    def __init__(
        self,
        files: Files,
        job: str,
        partition: int,
        on_damage: OnDamage = ignore,
    ) -> None:
        self._files, self._job, self._partition = files, job, partition
        self._on_damage = on_damage

    def numbers(self) -> list[int]:
        """Those of the files, in order. They count from 1."""
        found = layout.data_files(self._files.names(layout.events_folder(self._job)))
        return [number for partition, number in found if partition == self._partition]

    def newest(self) -> int:
        return max(self.numbers(), default=0)

    def seen(self) -> tuple[int, Seen]:
        """The newest file's number, and all that is stored up to it."""
        while True:
            numbers = self.numbers()
            try:
                return max(numbers, default=0), self.newest_seen(numbers)
            except Gone:
                if numbers == self.numbers():
                    raise

    def newest_seen(self, numbers: Sequence[int]) -> Seen:
        """From the last of these files that is not damaged."""
        for number in reversed(numbers):
            try:
                return self.seen_up_to(number)
            except Damaged as damage:
                self._on_damage(damage)
        return Seen()

    def seen_up_to(self, number: int) -> Seen:
        with self.open(number) as (_, footer):
            return footer.seen

    def open(self, number: int) -> AbstractContextManager[tuple[pq.ParquetFile, Footer]]:
        return datafile.open_file(self._files, self.path(number))

    @contextmanager
    def passing_over_damage(self) -> Iterator[None]:
        """Ends the block at a file that is damaged, or has just expired."""
        try:
            yield
        except Damaged as damage:
            self._on_damage(damage)
        except Gone:
            pass

    def commit(self, batches: Sequence[Batch], offset: int) -> Commit:
        """Stores the events that are new. `offset` is the first that is not read yet."""
        while True:
            number, seen = self.seen()
            data, rows = datafile.encode(
                _row_groups(batches, seen), seen, offset, self._before(number + 1)
            )
            if not rows or self._append(number + 1, data):
                return Commit(rows, number + bool(rows), seen)

    def expire(self, old: Container[int]) -> int:
        """Removes the rows of the leading files that are old, and says of how many files.

        The last of them stays without its rows. That keeps the newest footer, and tells readers
        that the files before it are not missing.
        """
        numbers = self.numbers()
        leading = list(takewhile(lambda number: number in old or self._is_empty(number), numbers))
        with_rows = [number for number in leading if not self._is_empty(number)]
        if not with_rows:
            return 0
        last = leading[-1]
        if last in with_rows and last == numbers[-1]:
            if not self._append(last + 1, self._emptied(last)):
                return 0  # A writer has come first, and the next pass will do.
        else:
            self._empty(leading.pop())
        claims = self._files.names(layout.claims_folder(self._job))
        for number in reversed(leading):  # so that an empty file follows the gap at every moment
            prefix = layout.claim_prefix(self._partition, number)
            if any(claim.startswith(prefix) for claim in claims):
                self._empty(number)
            else:
                self._files.remove(self.path(number))
        return len(with_rows)

    def _before(self, number: int) -> Cover:
        """What this file is to cover besides itself. It ends early at one that cannot be read."""
        first, extents = number, []
        with suppress(RetryLater, BadInput):
            while first > (number & (number - 1)) + 1:
                with self.open(first - 1) as (_, footer):
                    if not footer.cover:
                        break
                first = footer.cover.first
                extents.append(footer.cover.extent)
        return Cover(first, Extent.union(extents))

    def _append(self, number: int, data: bytes) -> bool:
        name = layout.claim_prefix(self._partition, number) + uuid.uuid4().hex
        self._files.create(claim := f"{layout.claims_folder(self._job)}/{name}", b"")
        try:
            return self.newest() == number - 1 and self._files.create(self.path(number), data)
        finally:
            self._files.remove(claim)

    def _is_empty(self, number: int) -> bool:
        with suppress(Damaged), self.open(number) as (parquet, _):
            return not parquet.metadata.num_rows
        return False

    def _empty(self, number: int) -> None:
        if not self._is_empty(number):
            self._files.replace(self.path(number), self._emptied(number))

    def _emptied(self, number: int) -> bytes:
        with suppress(Damaged), self.open(number) as (parquet, _):
            return datafile.emptied(parquet)
        seen = self.newest_seen([earlier for earlier in self.numbers() if earlier < number])
        return datafile.encode([], seen, 0, Cover(number, Extent.union([])))[0]

    def read(self, number: int) -> pa.Table:
        with self.open(number) as (parquet, _):
            return parquet.read(SCHEMA.names)

    def describe(self, number: int) -> str:
        return self._files.describe(self.path(number))

    def path(self, number: int) -> str:
        return layout.data_file(self._job, self._partition, number)


def _row_groups(batches: Sequence[Batch], seen: Seen) -> Iterator[pa.Table]:
    """The new events. A row group is a stretch of time, so readers can skip by step or by time."""
    for group in in_chunks(batches, lambda batch: len(batch.events), _ROW_GROUP):
        batch = concat(group)
        if len(new := seen.admit(batch)):
            yield to_table(batch, _by_stream(batch, new))


def _by_stream(batch: Batch, positions: Array) -> Array:
    """Each stream's rows stand together, so that its indexes and times differ by little."""
    _, firsts, streams = np.unique(batch.streams["id"], return_index=True, return_inverse=True)
    # In order of first appearance, which for large batches often leaves every row in its place.
    keys = (2 * firsts[streams]).astype(np.min_scalar_type(2 * len(streams)))
    keys = batch.for_each_event(keys)
    keys += batch.events["kind"] == Kind.FLOW
    return positions.take(np.argsort(keys.take(positions), kind="stable"))
