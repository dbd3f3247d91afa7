"""Finds the data files that are gone from a chain or damaged, and counts the events they had."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import pyarrow.compute as pc
import pyarrow.parquet as pq

from ticktrace_schemas.seen import SeenEvents
from ticktrace_store.chain import FileChain


class Gap(NamedTuple):
    """Consecutive files of one partition whose rows cannot be read."""

    first_path: str
    file_count: int
    events: Counter[str]  # how many they had, by stream
    is_expired: bool  # Retention has taken them, so they are not lost.


def find(chain: FileChain, readable: list[int], newest: int, seen: SeenEvents) -> Iterator[Gap]:
    """Yields the gaps in a chain whose last file, readable or not, has the number `newest`.

    `readable` has the numbers of the good files, in order. `seen` is all that was ever stored.

    A footer counts all that its partition has stored. So a gap had what the footer after it
    counts, less that file's own rows and what the footer before it counts.
    """
    for previous, number in pairwise([0, *readable]):
        is_at_start = previous == 0
        is_adjacent = number == previous + 1
        if is_adjacent and not is_at_start:
            continue
        with chain.open(number) as (parquet, footer):
            is_empty = not parquet.metadata.num_rows  # Expiry leaves one behind what it removes.
            if is_adjacent and not is_empty:
                continue
            events_until_end = _event_counts(footer.seen) - _event_counts_in_file(parquet)
        is_expired = is_empty or (is_at_start and not footer.marks_expiry)
        last = number if is_empty else number - 1
        yield _make_gap(chain, previous, last, events_until_end, is_expired)
    last_readable = max(readable, default=0)
    if last_readable < newest:
        yield _make_gap(chain, last_readable, newest, _event_counts(seen), is_expired=False)


def _make_gap(
    chain: FileChain, previous: int, last: int, events_until_end: Counter[str], is_expired: bool
) -> Gap:
    """Describes the files after `previous`, up to and including `last`."""
    events = events_until_end
    if previous:
        events = events - _event_counts(chain.seen_up_to(previous))
    return Gap(chain.describe(previous + 1), last - previous, events, is_expired)


def _event_counts(seen: SeenEvents) -> Counter[str]:
    return Counter({stream: seen.count(stream) for stream in seen.streams()})


def _event_counts_in_file(parquet: pq.ParquetFile) -> Counter[str]:
    streams = parquet.read(["stream", "kind"]).filter(pc.field("kind") != "flow")["stream"]
    return Counter({row["values"]: row["counts"] for row in pc.value_counts(streams).to_pylist()})
