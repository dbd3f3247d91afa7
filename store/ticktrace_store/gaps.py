"""Finds the data files that are gone from a chain or damaged, and counts the events they had."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import pyarrow.compute as pc
import pyarrow.parquet as pq

from ticktrace_schemas.seen import SeenEvents
from ticktrace_store.layout import DataFile
from ticktrace_store.snapshot import OpenFile, Snapshot


class Gap(NamedTuple):
    """Consecutive commits of one partition whose rows cannot be read."""

    first_path: str
    commit_count: int
    events: Counter[str]  # how many they had, by stream
    is_expired: bool  # Retention has taken them, so they are not lost.


class _GapEnd(NamedTuple):
    last: int  # the number of its last commit
    events: Counter[str]  # of all commits up to that one, by stream
    is_expired: bool


def find(snapshot: Snapshot, readable: list[DataFile]) -> Iterator[Gap]:
    """Yields the gaps in a chain. `readable` has its files that are not known to be damaged.

    A footer counts all that its partition has stored. So a gap had what the footer after it
    counts, less that file's own rows and what the footer before it counts.
    """
    expired_up_to = 0
    for previous, file in zip([None, *readable], readable, strict=False):
        if previous and file.first <= previous.last + 1:
            continue
        is_at_start = not previous or previous.last == expired_up_to
        gap_end = snapshot.with_open(file, partial(_gap_before, is_at_start=is_at_start))
        if gap_end:
            expired_up_to = gap_end.last if gap_end.is_expired else expired_up_to
            yield _make_gap(snapshot, previous, gap_end)
    last_readable = readable[-1] if readable else None
    if snapshot.files and last_readable != snapshot.files[-1]:
        gap_end = _GapEnd(snapshot.files[-1].last, _event_counts(snapshot.seen), is_expired=False)
        yield _make_gap(snapshot, last_readable, gap_end)


def _gap_before(opened: OpenFile, is_at_start: bool) -> _GapEnd | None:
    """Describes the gap that ends before a file, or with it if expiry has left it without rows."""
    file = opened.listed
    is_empty = not opened.rows
    if file.first == 1 and not is_empty:
        return None
    events = _event_counts(opened.footer.seen) - _event_counts_in_file(opened.parquet)
    is_expired = is_empty or (is_at_start and not opened.footer.marks_expiry)
    return _GapEnd(file.last if is_empty else file.first - 1, events, is_expired)


def _make_gap(snapshot: Snapshot, previous: DataFile | None, end: _GapEnd) -> Gap:
    """Describes the commits after `previous`."""
    events = end.events
    first = 1
    if previous:
        before = snapshot.with_open(previous, lambda opened: _event_counts(opened.footer.seen))
        events = events - (before or Counter())
        first = previous.last + 1
    chain = snapshot.chain
    # A damaged file is still there, under a name that may be a merged file's.
    paths = (chain.path(file) for file in snapshot.files if file.first == first)
    path = next(paths, chain.path_of_commit(first))
    return Gap(chain.files.describe(path), end.last + 1 - first, events, end.is_expired)


def _event_counts(seen: SeenEvents) -> Counter[str]:
    return Counter({stream: seen.count(stream) for stream in seen.streams()})


def _event_counts_in_file(parquet: pq.ParquetFile) -> Counter[str]:
    streams = parquet.read(["stream", "kind"]).filter(pc.field("kind") != "flow")["stream"]
    return Counter({row["values"]: row["counts"] for row in pc.value_counts(streams).to_pylist()})
