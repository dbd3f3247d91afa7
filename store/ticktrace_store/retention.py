"""Removes what is older than the retention. Any number of processes may do so at once."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile

from ticktrace_store import datafile, heartbeats, incidents, layout
from ticktrace_store.chain import FileChain
from ticktrace_store.compaction import DatedFile
from ticktrace_store.datafile import Footer
from ticktrace_store.extent import Cover, Extent, covers_before
from ticktrace_store.files import DamagedFile, StoreFiles
from ticktrace_store.inventory import Inventory
from ticktrace_store.layout import DataFile, Table


@dataclass(frozen=True)
class Retention:
    """How long the store keeps things, in seconds."""

    events: float = math.inf  # and the trace files
    summaries: float = math.inf  # and the incidents and heartbeats

    def of_table(self, table: Table) -> float:
        """Returns how long a table's rows are kept."""
        return self.events if table == Table.EVENTS else self.summaries


def expiring(chain: FileChain, dated: Sequence[DatedFile], cutoff_seconds: float) -> list[DataFile]:
    """Returns a chain's leading files that are old. A newest one without rows stays."""
    files = [each for each in dated if not each.file.is_expiry_mark]
    old = [each.file for each in takewhile(lambda each: each.last_seconds < cutoff_seconds, files)]
    if old and len(old) == len(files) and not _has_rows(chain, old[-1]):
        old.pop()
    return old


def mark_expired(chain: FileChain, dated: Sequence[DatedFile], cutoff_seconds: float) -> int:
    """Puts a mark in the place of the files that are `expiring`, and returns how many those are.

    The mark has their last footer, and tells readers that they are not missing.
    """
    old = expiring(chain, dated, cutoff_seconds)
    if not old:
        return 0
    last = old[-1].last
    footer = replace(
        chain.last_good_footer([each.file for each in dated if each.file.last <= last]), merge=None
    )
    if old[-1] == dated[-1].file:
        # Writers go on from the newest commit's own file, so there has to be one.
        empty_commit = replace(footer, covers=covers_before([], last + 1))
        if not chain.try_append(last + 1, _without_rows(chain, empty_commit)):
            return 0  # A writer has come first, and the next pass will do.
    data = _without_rows(chain, replace(footer, covers=[Cover(0, Extent.union([]))]))
    is_created = chain.files.create(chain.path(DataFile(chain.partition, 0, last)), data)
    return len(old) if is_created else 0


def expire_trace_files(files: StoreFiles, job: str, cutoff_seconds: float) -> int:
    """Removes a job's old trace files, and returns how many."""
    folder = layout.traces_folder(job)
    names = list(filter(layout.is_trace_file, _old_names(files, folder, cutoff_seconds)))
    for name in names:
        files.remove(f"{folder}/{name}")
    return len(names)


def expire_heartbeats_and_incidents(files: StoreFiles, job: str, cutoff_seconds: float) -> None:
    """Removes a job's old heartbeats with their incidents, and the incidents that are long over."""
    cutoff_ns = round(cutoff_seconds * 1e9)
    # A merged file may outlast the heartbeats that were written with its first rows.
    with_rows = Inventory(files, job).streams_with_rows()
    expired_streams = heartbeats.expire(files, job, cutoff_ns, with_rows)
    if not files.list_names(layout.streams_folder(job)):
        incidents.remove(
            files, job, _old_names(files, layout.incidents_folder(job), cutoff_seconds)
        )
    incidents.update(files, job, lambda kept: kept.without(expired_streams, cutoff_ns))


def _has_rows(chain: FileChain, file: DataFile) -> bool:
    with suppress(DamagedFile), chain.open(file) as (parquet, _):
        return bool(parquet.metadata.num_rows)
    return True


def _without_rows(chain: FileChain, footer: Footer) -> bytes:
    data, _ = datafile.encode([], footer, chain.schema)
    return data


def _old_names(files: StoreFiles, folder: str, cutoff_seconds: float) -> list[str]:
    infos = files.list_files(folder)
    return [name for name, info in infos.items() if info.written_seconds < cutoff_seconds]
