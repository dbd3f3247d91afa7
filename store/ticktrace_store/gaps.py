"""Data files that are gone from a job's chains, and how many events went with them."""

from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_store import datafile, layout
from ticktrace_store.files import Files, Gone


class Gap(NamedTuple):
    """Consecutive files of one partition."""

    first_path: str
    files: int
    events: int  # of the streams that were asked about


def find(files: Files, job: str, present: list[tuple[int, int]], streams: list[str]) -> list[Gap]:
    """`present` has the partition and number of each file, in order.

    A footer counts all that its partition has stored. So a gap had what the footer after it
    counts, less that file's own rows and what the footer before it counts.
    """
    found = []
    last: dict[int, int] = {}  # by partition
    for partition, number in present:
        before = last.get(partition, 0)
        last[partition] = number
        if number == before + 1:
            continue
        with suppress(Gone):  # It has just expired.
            stored, own = _counts(files, layout.data_file(job, partition, number), streams)
            if before:
                stored -= _counts(files, layout.data_file(job, partition, before), streams)[0]
            if stored > own:
                path = files.describe(layout.data_file(job, partition, before + 1))
                found.append(Gap(path, number - before - 1, stored - own))
    return found


def _counts(files: Files, path: str, streams: list[str]) -> tuple[int, int]:
    """How many events of these streams are stored up to this file, and how many are in it."""
    with datafile.open_file(files, path) as (parquet, footer):
        if not (stored := sum(map(footer.seen.count, streams))):
            return 0, 0
        is_ours = pc.field("stream").isin(pa.array(streams)) & (pc.field("kind") != "flow")
        return stored, len(parquet.read(["stream", "kind"]).filter(is_ours))
