"""A job's stored summaries: the rows of its steps, and the evidence beside them.

Each table's footers list the ranges of events that it stands for. So a repeat is never stored, and
a reader knows which events it has to sum up by itself.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ticktrace_schemas import seen_summaries
from ticktrace_schemas.batch import concat, in_chunks
from ticktrace_schemas.rows import Array, positions_by_key
from ticktrace_schemas.seen import SeenEvents
from ticktrace_schemas.steps import Steps
from ticktrace_schemas.summary import Summary
from ticktrace_store import step_table
from ticktrace_store.chain import FileChain
from ticktrace_store.extent import Extent, row_group_extents
from ticktrace_store.files import DamagedFile, FileGone, OnDamage, StoreFiles
from ticktrace_store.layout import Table
from ticktrace_store.table import to_table

_T = TypeVar("_T")
_PARTITION = 0  # A job's summaries are all on one partition of the log, whichever that is.
_ROW_GROUP_VALUES = 250_000  # rows and their collectives
_ROW_GROUP_EVENTS = 100_000


class Piece(NamedTuple, Generic[_T]):
    """A row group that is yet to be read."""

    from_ns: int  # None of its rows starts earlier.
    read: Callable[[], _T | None]  # None: it has expired meanwhile.


def chains(files: StoreFiles, job: str, on_damage: OnDamage) -> tuple[FileChain, FileChain]:
    """Those of the job's steps, and of its evidence."""
    steps = FileChain(files, job, _PARTITION, on_damage, Table.STEPS)
    return steps, FileChain(files, job, _PARTITION, on_damage, Table.EVIDENCE)


def new_steps(job: str, steps: Steps, seen: SeenEvents) -> Iterator[pa.Table]:
    """Yields the rows that `seen` lacks, and adds them to it. A row group is a stretch of time."""
    positions = seen_summaries.admit_steps(seen, steps.rows)
    if not len(positions):
        return
    values = len(positions) + int(steps.rows["collectives"][positions].sum())
    starts_ns = steps.rows["start_ns"][positions]
    group_rows = len(positions) // (values // _ROW_GROUP_VALUES + 1) + 1
    groups = np.searchsorted(np.sort(starts_ns)[group_rows::group_rows], starts_ns, "right")
    for group in positions_by_key(groups).values():
        yield step_table.to_table(job, steps.take(positions[group]))


def new_evidence(summaries: Iterable[Summary], seen: SeenEvents) -> Iterator[pa.Table]:
    """Yields the summaries' events that `seen` lacks, and adds to it all that they stand for."""
    batches = []
    for summary in summaries:
        if summary.evidence:
            batches.append(summary.evidence.select(seen.admit(summary.evidence)))
        runs = summary.tally.runs
        seen_summaries.admit_runs(seen, runs.where(runs["is_flow"] == 0))
    with_events = [batch for batch in batches if len(batch.events)]
    for group in in_chunks(with_events, lambda batch: len(batch.events), _ROW_GROUP_EVENTS):
        batch = concat(group)
        yield to_table(batch, np.arange(len(batch.events)))


def new_rebuilt_evidence(rows: pa.Table, read: SeenEvents, seen: SeenEvents) -> Iterator[pa.Table]:
    """As `new_evidence`, for the evidence among the stored events that were `read`."""
    is_new = ~is_among(rows, seen)
    for key in read.bounds:
        for low, high in read.ranges(key):
            seen.add(key, low, high)
    if is_new.any():
        yield rows.filter(is_new)


def is_among(rows: pa.Table, seen: SeenEvents) -> Array:
    """Whether each of these events is in those ranges."""
    if not len(rows):
        return np.zeros(0, bool)
    streams = rows["stream"].combine_chunks()
    return seen.has_each(
        streams.dictionary.to_pylist(), np.asarray(streams.indices), np.asarray(rows["index"])
    )


class StoredTable:
    """One of the two tables, as it was when this was made.

    Once one of its files has turned out damaged or missing, it seems empty.
    """

    def __init__(self, chain: FileChain, on_damage: OnDamage) -> None:
        self.chain = chain
        self._on_damage = on_damage
        self._unopened = chain.numbers()
        self._covered = SeenEvents()
        self._row_count = 0
        self._expired = SeenEvents()
        self._extents: dict[int, list[Extent]] = {}  # of each file's row groups

    @property
    def covered(self) -> SeenEvents:
        """The events that its rows stand for."""
        self._read_footers()
        return self._covered

    @property
    def row_count(self) -> int:
        """How many rows it has."""
        self._read_footers()
        return self._row_count

    @property
    def expired_streams(self) -> set[str]:
        """The streams that had rows in the files that have expired. Ask the steps alone."""
        self._read_footers()
        return self._expired.streams()

    def pieces(
        self, may_match: Callable[[Extent], bool], read: Callable[[pq.ParquetFile, int], _T]
    ) -> list[Piece[_T]]:
        """The row groups that may have matching rows. Reading one may raise DamagedFile."""
        self._read_footers()
        return [
            Piece(extent.bounds["start_ns"][0], partial(self._read, read, number, row_group))
            for number, extents in self._extents.items()
            for row_group, extent in enumerate(extents)
            if may_match(extent)
        ]

    def _read_footers(self) -> None:
        numbers, self._unopened = self._unopened, []
        for previous, number in pairwise([0, *numbers]):
            try:
                with suppress(FileGone), self.chain.open(number) as (parquet, footer):
                    self._covered = footer.seen
                    self._row_count += parquet.metadata.num_rows
                    if not self._row_count:
                        self._expired = footer.seen
                    self._extents[number] = row_group_extents(parquet)
                    # Expiry leaves an empty file behind those that it removes.
                    is_after_loss = number != previous + 1 and parquet.metadata.num_rows
                    if is_after_loss:
                        raise self.chain.missing(number - 1)
            except DamagedFile as damage:
                self._give_up(damage)
                return

    def _read(
        self, read: Callable[[pq.ParquetFile, int], _T], number: int, group: int
    ) -> _T | None:
        try:
            with suppress(FileGone), self.chain.open(number) as (parquet, _):
                if group < parquet.num_row_groups:  # Expiry may have emptied the file.
                    return read(parquet, group)
        except DamagedFile as damage:
            self._give_up(damage)
            raise
        return None

    def _give_up(self, damage: DamagedFile) -> None:
        self._covered = SeenEvents()
        self._extents = {}
        self._on_damage(damage)
