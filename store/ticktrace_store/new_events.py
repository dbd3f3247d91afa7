"""Turns batches into the row groups of a commit."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ticktrace_schemas.batch import Batch, concat, in_chunks
from ticktrace_schemas.rows import Array, EventKind
from ticktrace_schemas.seen import SeenEvents
from ticktrace_store.table import ROW_GROUP_EVENTS, to_table


def new_row_groups(batches: Sequence[Batch], seen: SeenEvents) -> Iterator[pa.Table]:
    """Yields the events that `seen` lacks, and adds them to it.

    A row group is a stretch of time, so readers can skip by step or by time.
    """
    for group in in_chunks(batches, lambda batch: len(batch.events), ROW_GROUP_EVENTS):
        batch = concat(group)
        new_positions = seen.admit(batch)
        if len(new_positions):
            yield to_table(batch, _sorted_by_stream(batch, new_positions))


def _sorted_by_stream(batch: Batch, positions: Array) -> Array:
    """Puts each stream's events together, and then its flows, which have their own numbering.

    Neighbouring indexes and times then differ by little, and compress well.
    """
    ids = batch.streams["id"]
    _, first_rows, distinct = np.unique(ids, return_index=True, return_inverse=True)
    # In order of first appearance, which for large batches often leaves every row in its place.
    stream_keys = (2 * first_rows[distinct]).astype(np.min_scalar_type(2 * len(ids)))
    keys = batch.per_event(stream_keys)
    keys += batch.events["kind"] == EventKind.FLOW
    return positions.take(np.argsort(keys.take(positions), kind="stable"))
