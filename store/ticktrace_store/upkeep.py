"""Expires and merges a job's files. It may stop at any moment, and run beside any other process."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby

from ticktrace_schemas import metrics
from ticktrace_schemas.metrics import Metric
from ticktrace_schemas.seen import SeenEvents
from ticktrace_store import compaction, deletion, incidents, layout, listing, retention
from ticktrace_store.chain import FileChain
from ticktrace_store.compaction import DatedFile, MergeLimits, Unmergeable
from ticktrace_store.files import DamagedFile, FileGone, FileInfo, OnDamage, StoreFiles
from ticktrace_store.layout import DataFile, Table
from ticktrace_store.retention import Retention

_DAY_SECONDS = 86_400
_SPANS_PER_RETENTION = 10  # A merged file keeps its first rows for a tenth longer, at most.
_MAX_REMEMBERED_FILES = 100_000


class Upkeep:
    """Looks after the files of one job at a time."""

    def __init__(
        self,
        files: StoreFiles,
        keep: Retention,
        on_damage: OnDamage,
        merges_all: bool = False,
        sum_up: Callable[[str, SeenEvents], None] = lambda job, events: None,
    ) -> None:
        """`merges_all` also merges the newest files, without waiting for more to join them.

        Where summaries are kept longer, `sum_up` is given a job and its events before they expire.
        """
        self.counts: Counter[Metric] = Counter()
        self._files = files
        self._keep = keep
        self._on_damage = on_damage
        self._merges_all = merges_all
        self._sum_up = sum_up
        # These two go by a file's path and listing, so a file that is restored is tried again.
        self._merged_times: dict[tuple[str, FileInfo], tuple[float, float]] = {}
        self._unmergeable: set[tuple[str, int, float]] = set()
        self._last_merged_path = ""

    def tidy(self, job: str, now_seconds: float, on_progress: Callable[[], None]) -> None:
        """Does all that is due at this time, by the store's clock."""
        if len(self._merged_times) > _MAX_REMEMBERED_FILES:
            self._merged_times.clear()
        if deletion.remove_leftovers(self._files, job, now_seconds):
            return
        if self._keep.events < self._keep.summaries:
            old_events = self._old_events(job, now_seconds)
            if old_events.bounds:
                self._sum_up(job, old_events)
        for table in Table:
            infos = self._files.list_files(layout.data_folder(job, table))
            for partition in listing.live_files(layout.parse_data_files(infos)):
                chain = FileChain(self._files, job, partition, self._on_damage, table)
                with suppress(FileGone):  # Another process is at the same chain.
                    self._tidy_chain(chain, infos, now_seconds, on_progress)
        incidents.remove_replaced(self._files, job)
        if self._keep.events < math.inf:
            expired = retention.expire_trace_files(
                self._files, job, now_seconds - self._keep.events
            )
            self.counts[metrics.FILES_EXPIRED] += expired
        if self._keep.summaries < math.inf:
            cutoff_seconds = now_seconds - self._keep.summaries
            retention.expire_heartbeats_and_incidents(self._files, job, cutoff_seconds)

    def _old_events(self, job: str, now_seconds: float) -> SeenEvents:
        """Returns all events up to the last that are to expire now, or none if none are."""
        events = SeenEvents()
        infos = self._files.list_files(layout.data_folder(job))
        for partition, live in listing.live_files(layout.parse_data_files(infos)).items():
            chain = FileChain(self._files, job, partition)
            dated = [self._dated(chain, file, infos[file.name]) for file in live]
            old = retention.expiring(chain, dated, now_seconds - self._keep.events)
            events.bounds |= chain.last_good_footer(old).seen.bounds
        return events

    def _tidy_chain(
        self,
        chain: FileChain,
        infos: dict[str, FileInfo],
        now_seconds: float,
        on_progress: Callable[[], None],
    ) -> None:
        """Takes one step after another, each from a new listing, which first clears up the last."""
        keep_seconds = self._keep.of_table(chain.table)
        span_seconds = min(keep_seconds / _SPANS_PER_RETENTION, _DAY_SECONDS)
        settled_seconds = math.inf if self._merges_all else now_seconds - span_seconds
        limits = MergeLimits(span_seconds, settled_seconds)
        while True:
            live = self._remove_replaced(chain, infos)
            dated = [self._dated(chain, file, infos[file.name]) for file in live]
            expired = retention.mark_expired(chain, dated, now_seconds - keep_seconds)
            self.counts[metrics.FILES_EXPIRED] += expired
            if not expired and not self._merge_next(chain, dated, limits, on_progress):
                return
            infos = self._files.list_files(chain.folder)

    def _remove_replaced(self, chain: FileChain, infos: dict[str, FileInfo]) -> list[DataFile]:
        """Removes the files that others include, and returns the rest."""
        listed = [f for f in layout.parse_data_files(infos) if f.partition == chain.partition]
        live = listing.live_files(listed).get(chain.partition, [])
        replaced = sorted(set(listed) - set(live))
        for file in live if replaced else []:
            included = list(filter(file.includes, replaced))
            if included and self._is_intact(chain, file):
                chain.remove_replaced(included)
        return live

    def _is_intact(self, chain: FileChain, file: DataFile) -> bool:
        """Reads a file back, unless it has just been made here. Its sources may be a backup's."""
        if file.is_expiry_mark or chain.path(file) == self._last_merged_path:
            self._last_merged_path = ""
            return True
        try:
            with chain.open(file) as (parquet, _):
                for group in range(parquet.num_row_groups):
                    parquet.read_row_group(group, use_threads=False)
        except DamagedFile as damage:
            self._on_damage(damage)
            return False
        return True

    def _dated(self, chain: FileChain, file: DataFile, info: FileInfo) -> DatedFile:
        times = info.written_seconds, info.written_seconds
        if not file.is_expiry_mark and file.first < file.last:
            key = chain.path(file), info
            if key not in self._merged_times:
                with suppress(DamagedFile, FileGone):
                    merge = chain.footer(file).merge
                    if merge:
                        times = merge.first_written_seconds, merge.last_written_seconds
                self._merged_times[key] = times
            times = self._merged_times[key]
        return DatedFile(file, info.size, *times)

    def _merge_next(
        self,
        chain: FileChain,
        dated: list[DatedFile],
        limits: MergeLimits,
        on_progress: Callable[[], None],
    ) -> bool:
        """Tries to merge the first block that is due. Returns False if there is none."""
        blocks = (
            block for run in self._runs(chain, dated) for block in compaction.plan(run, limits)
        )
        block = next(blocks, None)
        if not block:
            return False
        try:
            merged = compaction.merge(chain, block, on_progress)
            if not merged:
                return False  # Another process is at the same chain.
            self._last_merged_path = chain.path(merged)
            self.counts[metrics.FILES_MERGED] += len(block)
        except DamagedFile as damage:
            (culprit,) = (each for each in block if chain.path(each.file) == damage.path)
            self._unmergeable.add(_identity(chain, culprit))
            if not isinstance(damage, Unmergeable):
                self._on_damage(damage)
        return True

    def _runs(self, chain: FileChain, dated: list[DatedFile]) -> Iterator[list[DatedFile]]:
        """Yields the stretches of files that may be merged.

        The newest file stays, for writers. So does one after a hole, whose footer explains that.
        """
        after_holes = set(listing.after_holes([each.file for each in dated]))

        def may_merge(each: DatedFile) -> bool:
            is_special = each.file.is_expiry_mark or each.file in after_holes
            return not is_special and _identity(chain, each) not in self._unmergeable

        return (list(run) for is_run, run in groupby(dated[:-1], may_merge) if is_run)


def _identity(chain: FileChain, dated: DatedFile) -> tuple[str, int, float]:
    return chain.path(dated.file), dated.size, dated.last_seconds
