"""A job's stored summaries: the rows of its steps, and the evidence beside them.

Each table's footers list the ranges of events that it stands for. So a repeat is never stored, and
a reader knows which events it has to sum up by itself.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ticktrace_schemas import seen_summaries
from ticktrace_schemas.batch import concat, in_chunks
from ticktrace_schemas.rows import positions_by_key
from ticktrace_schemas.seen import SeenEvents
from ticktrace_schemas.steps import Steps
from ticktrace_schemas.summary import Summary
from ticktrace_store import listing, step_table
from ticktrace_store.chain import FileChain
from ticktrace_store.extent import Extent
from ticktrace_store.files import DamagedFile, DamagedFiles, OnDamage, StoreFiles
from ticktrace_store.layout import Table
from ticktrace_store.lookup import is_among
from ticktrace_store.snapshot import OpenFile, Part, Snapshot
from ticktrace_store.table import ROW_GROUP_EVENTS, to_table

_T = TypeVar("_T")
_PARTITION = 0  # A job's summaries are all on one partition of the log, whichever that is.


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
    group_rows = len(positions) // (values // step_table.ROW_GROUP_VALUES + 1) + 1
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
    for group in in_chunks(with_events, lambda batch: len(batch.events), ROW_GROUP_EVENTS):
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


class StoredTable:
    """One of the two tables, as it was when this was made.

    Once one of its files has turned out damaged or missing, it seems empty, so that readers go to
    the events. If it is the only copy, its other files are read.
    """

    def __init__(self, files: StoreFiles, job: str, table: Table, on_damage: OnDamage) -> None:
        self.is_only_copy = False  # Set it if events have expired that the table stands for.
        self._on_damage = on_damage
        self._damaged = DamagedFiles()
        self._parts: list[Part] | None = None
        self.chain = FileChain(files, job, _PARTITION, self._damaged.note, table)
        self._snapshot = Snapshot(self.chain, self.chain.live_files())
        self.has_files = bool(self._snapshot.files)

    @property
    def covered(self) -> SeenEvents:
        """The events that its rows stand for."""
        return self._snapshot.seen if self._is_usable() else SeenEvents()

    @property
    def damaged_paths(self) -> list[str]:
        """Its files that have turned out damaged or missing."""
        return [self.chain.files.describe(path) for path in self._damaged]

    @property
    def row_count(self) -> int:
        """How many rows it has."""
        return sum(part.row_count for part in self._read_parts())

    @property
    def expired_streams(self) -> set[str]:
        """The streams that had rows in the files that have expired. Ask the steps alone."""
        files = self._snapshot.files
        if not (files and files[0].is_expiry_mark):
            return set()
        return self._snapshot.with_open(files[0], lambda mark: mark.footer.seen.streams()) or set()

    def pieces(
        self, may_match: Callable[[Extent], bool], read: Callable[[OpenFile, Part], _T]
    ) -> list[Piece[_T]]:
        """The row groups that may have matching rows. Reading one may raise DamagedFile."""
        parts = self._read_parts() if self._is_usable() else []
        return [
            Piece(part.extent.bounds["start_ns"][0], partial(self._read, read, part))
            for part in parts
            if may_match(part.extent)
        ]

    def _read_parts(self) -> list[Part]:
        """Opens each file once, and so notes those that are damaged or missing."""
        if self._parts is not None:
            return self._parts
        files = self._snapshot.files
        for file in listing.after_holes(files):
            path = self.chain.path_of_commit(file.first - 1)
            self._damaged.note(DamagedFile(self.chain.files, path, "it is missing"))
        self._parts = [part for file in files for part in self._snapshot.parts(file)]
        return self._parts

    def _is_usable(self) -> bool:
        """Reports the first file that is known to be damaged or missing."""
        self._read_parts()
        if self._damaged:
            self._on_damage(next(iter(self._damaged.values())))
        return not self._damaged or self.is_only_copy

    def _read(self, read: Callable[[OpenFile, Part], _T], part: Part) -> _T | None:
        result = self._snapshot.with_open(part.file, lambda opened: read(opened, part))
        if not self._is_usable():
            raise next(iter(self._damaged.values()))
        return result
