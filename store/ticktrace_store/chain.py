"""The numbered data files of one job and partition. Creating the next one is the commit."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array, Kind
from ticktrace_schemas.seen import Seen
from ticktrace_store import datafile, layout
from ticktrace_store.files import Files
from ticktrace_store.table import to_table

_ROW_GROUP = 128 * 1024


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

    def commit(self, batch: Batch, offset: int) -> int:
        """Stores the events that are new, and says how many. `offset` is the first not read yet."""
        while True:
            number, seen = self.newest(), Seen()
            if number:
                with datafile.open_file(self._files, self.path(number)) as (_, seen):
                    pass
            new = seen.admit(batch)
            if not len(new):
                return 0
            data = datafile.encode(_row_groups(batch, new), seen, offset)
            if self._files.create(self.path(number + 1), data):
                return len(new)

    def read(self, number: int) -> pa.Table:
        with datafile.open_file(self._files, self.path(number)) as (parquet, _):
            return parquet.read()

    def path(self, number: int) -> str:
        return layout.data_file(self._job, self._partition, number)


def _row_groups(batch: Batch, positions: Array) -> Iterator[pa.Table]:
    """Each stream's rows stand together, so that its indexes and times differ by little."""
    _, streams = np.unique(batch.streams[["rank", "id"]], return_inverse=True)
    keys = (2 * streams).astype(np.min_scalar_type(2 * len(streams))).take(batch.stream_rows())
    keys += batch.events["kind"] == Kind.FLOW
    positions = positions.take(np.argsort(keys.take(positions), kind="stable"))
    for at in range(0, len(positions), _ROW_GROUP):
        yield to_table(batch, positions[at : at + _ROW_GROUP])
