"""The numbered data files of one job and partition. Creating the next one is the commit."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ticktrace_schemas.batch import Batch, concat, in_chunks
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_schemas.rows import Array, Kind
from ticktrace_schemas.seen import Seen
from ticktrace_store import datafile, layout
from ticktrace_store.extent import Cover, Extent
from ticktrace_store.files import Files, Gone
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
    """

    def __init__(self, files: Files, job: str, partition: int) -> None:
        self._files, self._job, self._partition = files, job, partition

    def newest(self) -> int:
        """The number of the newest file. They count from 1."""
        found = layout.data_files(self._files.names(layout.events_folder(self._job)))
        return max(
            (number for partition, number in found if partition == self._partition), default=0
        )

    def seen(self) -> tuple[int, Seen]:
        """The newest file's number, and all that is stored up to it."""
        while number := self.newest():
            with suppress(Gone):
                return number, self.seen_up_to(number)
            if number == self.newest():
                raise Gone(f"{self._files.describe(self.path(number))} is listed but not there")
        return 0, Seen()

    def seen_up_to(self, number: int) -> Seen:
        with datafile.open_file(self._files, self.path(number)) as (_, footer):
            return footer.seen

    def commit(self, batches: Sequence[Batch], offset: int) -> Commit:
        """Stores the events that are new. `offset` is the first that is not read yet."""
        while True:
            number, seen = self.seen()
            data, rows = datafile.encode(
                _row_groups(batches, seen), seen, offset, self._before(number + 1)
            )
            if not rows or self._append(number + 1, data):
                return Commit(rows, number + bool(rows), seen)

    def expire(self, numbers: Sequence[int]) -> int:
        """Removes these files' rows, and says of how many files. The newest footer always stays."""
        if (newest := self.newest()) in numbers:
            if empty := self._emptied(newest):
                self._append(newest + 1, empty)
            else:
                numbers = [number for number in numbers if number != newest]
        claims, count = self._files.names(layout.claims_folder(self._job)), 0
        for number in numbers:
            prefix = layout.claim_prefix(self._partition, number)
            if not any(claim.startswith(prefix) for claim in claims):
                self._files.remove(self.path(number))
                count += 1
            elif empty := self._emptied(number):
                self._files.replace(self.path(number), empty)
                count += 1
        return count

    def _before(self, number: int) -> Cover:
        """What this file is to cover besides itself. It ends early at one that cannot be read."""
        first, extents = number, []
        with suppress(RetryLater, BadInput):
            while first > (number & (number - 1)) + 1:
                with datafile.open_file(self._files, self.path(first - 1)) as (_, footer):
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

    def _emptied(self, number: int) -> bytes | None:
        with datafile.open_file(self._files, self.path(number)) as (parquet, _):
            return datafile.emptied(parquet) if parquet.metadata.num_rows else None

    def read(self, number: int) -> pa.Table:
        with datafile.open_file(self._files, self.path(number)) as (parquet, _):
            return parquet.read(SCHEMA.names)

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
