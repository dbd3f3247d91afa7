"""The data files of one table, job and partition. Creating the next one is the commit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ticktrace_schemas.batch import Batch
from ticktrace_schemas.seen import SeenEvents
from ticktrace_store import datafile, layout, listing, step_table
from ticktrace_store.datafile import Footer
from ticktrace_store.extent import covers_before
from ticktrace_store.files import DamagedFile, FileGone, OnDamage, StoreFiles, ignore_damage
from ticktrace_store.heads import Head
from ticktrace_store.layout import DataFile, Table
from ticktrace_store.new_events import new_row_groups
from ticktrace_store.table import SCHEMA

# Yields the row groups of what is not among the stored ranges, and adds to those.
NewRows = Callable[[SeenEvents], Iterable[pa.Table]]


class Commit(NamedTuple):
    """The outcome of `FileChain.commit`."""

    rows: int  # how many were new
    number: int  # of the commit that has them, or of the newest if none were new
    seen: SeenEvents  # all that the partition has stored, these rows included


class FileChain:
    """Writes and opens the data files of one table, job and partition.

    It is safe with any number of writers, however long one of them has been stopped. A writer reads
    the newest footer, leaves out what that lists, and creates the next file only if it is absent.
    Whoever wins has written a true continuation, and whoever loses starts again.

    Compaction and expiry free names, which a writer that was stopped for long enough could take
    again. They raise the head first, so a writer looks at the head once it has created its file.
    If that has reached its number and another file includes it, it takes its own back.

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
        self.files = files
        self.table = table
        self.partition = partition
        self.schema = step_table.SCHEMA if table == Table.STEPS else SCHEMA
        self.on_damage = on_damage
        self.folder = layout.data_folder(job, table)
        self._job = job
        self._head = Head(files, job, partition, table)

    def live_files(self) -> list[DataFile]:
        """Lists the files that count, in order."""
        return listing.list_chains(self.files, self._job, self.table).get(self.partition, [])

    def path(self, file: DataFile) -> str:
        """Returns a file's path within the store."""
        return f"{self.folder}/{file.name}"

    def path_of_commit(self, number: int) -> str:
        """Returns the path that a commit's file has until it is merged."""
        return self.path(DataFile.of_commit(self.partition, number))

    def open(self, file: DataFile) -> AbstractContextManager[tuple[pq.ParquetFile, Footer]]:
        """Opens a file and parses its footer. Raises DamagedFile, FileGone or RetryLater."""
        return datafile.open_file(self.files, self.path(file))

    def footer(self, file: DataFile) -> Footer:
        """Reads a file's footer. Raises as `open` does."""
        with self.open(file) as (_, footer):
            return footer

    @contextmanager
    def skip_if_unreadable(self) -> Iterator[None]:
        """Ends the block quietly at a file that has expired, or at one that is damaged.

        The damaged one is reported to `on_damage`.
        """
        try:
            yield
        except DamagedFile as damage:
            self.on_damage(damage)
        except FileGone:
            pass

    def newest_footer(self, listed: list[DataFile]) -> tuple[list[DataFile], Footer]:
        """Returns these files and their last good footer; or, if that one is gone, later ones."""
        while True:
            try:
                return listed, self.last_good_footer(listed)
            except FileGone:
                earlier, listed = listed, self.live_files()
                if listed == earlier:
                    raise

    def last_good_footer(self, listed: Sequence[DataFile]) -> Footer:
        """Returns the footer of the last of these files that is not damaged."""
        for file in reversed(listed):
            try:
                footer = self.footer(file)
            except DamagedFile as damage:
                self.on_damage(damage)
                continue
            if file != listed[-1]:
                footer.covers = []  # They lack the damaged files, which may yet be restored.
            return footer
        return Footer(SeenEvents(), offset=0, covers=[])

    def commit(self, batches: Sequence[Batch], offset: int) -> Commit:
        """Stores the events that are new. `offset` is the log's first one that is not read yet."""
        return self.append(lambda seen: new_row_groups(batches, seen), offset)

    def append(self, new_rows: NewRows, offset: int) -> Commit:
        """Makes the next file, unless `new_rows` has neither rows nor ranges to add."""
        newest, before = self._newest_by_head() or self._newest_by_listing()
        while True:
            seen = before.seen
            size_before = seen.total()
            number = newest + 1
            footer = Footer(seen, offset, covers_before(before.covers, number))
            data, row_count = datafile.encode(new_rows(seen), footer, self.schema)
            if row_count or seen.total() > size_before:
                if self.try_append(number, data):
                    return Commit(row_count, number, seen)
            elif self._head.read() <= newest:
                return Commit(0, newest, seen)
            newest, before = self._newest_by_listing()

    def try_append(self, number: int, data: bytes) -> bool:
        """Creates a commit's file. Returns False if another writer may have come first."""
        file = DataFile.of_commit(self.partition, number)
        if self._head.read() >= number or not self.files.create(self.path(file), data):
            return False
        if self._head.read() < number:
            self._head.replace_with(number)
        elif file not in self.live_files():
            self.files.remove(self.path(file))
            return False
        return True

    def remove_replaced(self, replaced: Sequence[DataFile]) -> None:
        """Removes files whose commits a merged file or an expiry mark includes."""
        if replaced:
            self._head.raise_to(max(file.last for file in replaced))
        for file in replaced:
            self.files.remove(self.path(file))

    def _newest_by_head(self) -> tuple[int, Footer] | None:
        """Returns the newest commit's number and footer, unless the head or that file is lost."""
        number = self._head.read()
        if not number:
            return None
        while self.files.exists(self.path_of_commit(number + 1)):
            number += 1
        try:
            return number, self.footer(DataFile.of_commit(self.partition, number))
        except (DamagedFile, FileGone):
            return None

    def _newest_by_listing(self) -> tuple[int, Footer]:
        """Returns the newest commit's number and the last good footer, and corrects the head."""
        self._head.read()
        listed, footer = self.newest_footer(self.live_files())
        number = listed[-1].last if listed else 0
        self._head.replace_with(number)
        return number, footer
