"""Finds stored events by their identities."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_schemas.rows import Array
from ticktrace_schemas.seen import SeenEvents
from ticktrace_store.layout import DataFile
from ticktrace_store.snapshot import OpenFile, Part, Snapshot

_IDENTITY_COLUMNS = ["stream", "index", "kind"]
_FEW_PER_FILE = 0.25  # Below this share of a file's rows, it pays to look for where they end.


def is_among(rows: pa.Table, seen: SeenEvents) -> Array:
    """Whether the stream and the index of each of these rows is in those ranges."""
    if not len(rows):
        return np.zeros(0, bool)
    streams = rows["stream"].combine_chunks()
    return seen.has_each(
        streams.dictionary.to_pylist(), np.asarray(streams.indices), np.asarray(rows["index"])
    )


def is_event_among(rows: pa.Table, wanted: SeenEvents) -> Array:
    """As `is_among`, but never true of a flow, whose index is of another series."""
    return np.asarray(is_among(rows, wanted) & ~np.asarray(pc.equal(rows["kind"], "flow"), bool))


def parts_with(snapshot: Snapshot, wanted: SeenEvents) -> Iterator[Part]:
    """Yields the parts that may have any of these events, newest first, as the footers tell."""

    def count_up_to(opened: OpenFile) -> tuple[int, bool]:
        return opened.footer.seen.count_among(wanted), opened.is_as_listed

    later: DataFile | None = None
    later_count = 0
    for file in reversed(snapshot.files):
        counted = snapshot.with_open(file, count_up_to)
        if counted is None:
            continue
        # The footer of a file that it has been merged into counts later commits too.
        count, is_exact = counted
        if later:
            max_count = later_count - count if is_exact else later_count
            yield from _last_parts_with(snapshot, later, wanted, max_count)
        if not count:
            return
        later = file
        later_count = count
    if later:
        yield from _last_parts_with(snapshot, later, wanted, later_count)


def read_among(
    snapshot: Snapshot, part: Part, wanted: SeenEvents, columns: list[str]
) -> pa.Table | None:
    """Reads those of the events that a part has, or returns None if it has none."""

    def read(opened: OpenFile) -> pa.Table | None:
        is_wanted = is_event_among(opened.read(part, _IDENTITY_COLUMNS), wanted)
        if not is_wanted.any():
            return None
        return opened.read(part, columns).select(columns).filter(is_wanted)

    return snapshot.with_open(part.file, read)


def _last_parts_with(
    snapshot: Snapshot, file: DataFile, wanted: SeenEvents, max_count: int
) -> Iterator[Part]:
    """Yields a file's parts from its end, until they have as many of the events as it can have."""
    parts = snapshot.parts(file) if max_count > 0 else []
    if len(parts) == 1 or max_count > _FEW_PER_FILE * sum(part.row_count for part in parts):
        yield from reversed(parts)
        return
    for part in reversed(parts):
        identities = snapshot.read(part, _IDENTITY_COLUMNS)
        count = 0 if identities is None else int(is_event_among(identities, wanted).sum())
        if count:
            yield part
        max_count -= count
        if max_count <= 0:
            return
