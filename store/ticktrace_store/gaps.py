"""Data files that are gone from a chain or damaged, and how many events went with them."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow.compute as pc
import pyarrow.parquet as pq

from ticktrace_schemas.seen import Seen
from ticktrace_store.chain import Chain


class Gap(NamedTuple):
    """Consecutive files of one partition."""

    first_path: str
    files: int
    events: Counter[str]  # by stream
    is_expired: bool  # Retention has taken them, so they are not lost.


def find(chain: Chain, readable: list[int], newest: int, seen: Seen) -> Iterator[Gap]:
    """`readable` has the numbers of the good files, in order. `seen` is all that was ever stored.

    A footer counts all that its partition has stored. So a gap had what the footer after it
    counts, less that file's own rows and what the footer before it counts.
    """
    for before, after in zip([0, *readable], readable, strict=False):
        if before and after == before + 1:
            continue
        with chain.open(after) as (parquet, footer):
            is_empty = not parquet.metadata.num_rows  # Expiry leaves one behind what it removes.
            if after == before + 1 and not is_empty:
                continue
            events = _counted(footer.seen) - _own(parquet)
        is_expired = is_empty or not (before or footer.marks_expiry)
        yield _gap(chain, before, after + is_empty, events, is_expired)
    last = max(readable, default=0)
    if last < newest:
        yield _gap(chain, last, newest + 1, _counted(seen), is_expired=False)


def _gap(chain: Chain, before: int, after: int, events: Counter[str], is_expired: bool) -> Gap:
    if before:
        events -= _counted(chain.seen_up_to(before))
    return Gap(chain.describe(before + 1), after - before - 1, events, is_expired)


def _counted(seen: Seen) -> Counter[str]:
    return Counter({stream: seen.count(stream) for stream in seen.streams()})


def _own(parquet: pq.ParquetFile) -> Counter[str]:
    streams = parquet.read(["stream", "kind"]).filter(pc.field("kind") != "flow")["stream"]
    return Counter({row["values"]: row["counts"] for row in pc.value_counts(streams).to_pylist()})
