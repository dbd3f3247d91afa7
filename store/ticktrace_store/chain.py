"""The numbered data files of one job and partition. Creating the next one is the commit."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ticktrace_schemas.batch import Batch, concat, in_chunks
from ticktrace_schemas.rows import Array, Kind
from ticktrace_schemas.seen import Seen
from ticktrace_store import datafile, layout
from ticktrace_store.files import Files
from ticktrace_store.table import to_table

_ROW_GROUP = 100_000


class Chain:
    """Safe with any number of writers, however long one of them has been stopped.

    A writer reads the newest footer, leaves out what that lists, and creates the next file only if
    it is absent. Whoever wins has written a true continuation, and whoever loses starts again.
    """

    def __init__(self, files: Files, job: str, partition: int) -> None:
        self._files, self._job, self._partition = files, job, partition

    def newest(self) -> int:
        """The number of the newest file. They count from 1."""
        found = layout.data_files(self._files.names(layout.events_folder(self._job)))
        return max(
            (number for partition, number in found if partition == self._partition), default=0
        )

    def commit(self, batches: Sequence[Batch], offset: int) -> int:
        """Stores the events that are new, and says how many. `offset` is the first not read yet."""
        while True:
            number, seen = self.newest(), Seen()
            if number:
                with datafile.open_file(self._files, self.path(number)) as (_, seen):
                    pass
            data, rows = datafile.encode(_row_groups(batches, seen), seen, offset)
            if not rows or self._files.create(self.path(number + 1), data):
                return rows

    def read(self, number: int) -> pa.Table:
        with datafile.open_file(self._files, self.path(number)) as (parquet, _):
            return parquet.read()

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
