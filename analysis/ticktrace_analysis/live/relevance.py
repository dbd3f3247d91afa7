"""Picks the events of a batch that diagnosis can use, so that a live job holds few."""

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.parts import Part, classify
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array, EventFlag, EventKind


def relevant_events(batch: Batch, new: Array) -> Array:
    """The positions of the open spans, and of those among the `new` events that matter.

    Most spans are no part of a step and only show progress, for which a thread's last is enough.
    """
    events = batch.events
    is_new = np.zeros(len(events), bool)
    is_new[new] = True
    is_kept = (is_new & (events["kind"] <= EventKind.PROBE)) | (events["kind"] == EventKind.OPEN)

    is_finished = (events["kind"] == EventKind.SPAN) & (events["flags"] & EventFlag.UNFINISHED == 0)
    is_streams_first = events["index"] == 0
    spans = np.flatnonzero(is_kept & is_finished & ~is_streams_first)
    progress_only = spans[_parts(batch, spans) == Part.NONE]
    next_is_on_same_thread = np.diff(events["thread"][progress_only]) == 0
    is_kept[progress_only[:-1][next_is_on_same_thread]] = False
    return np.flatnonzero(is_kept)


def _parts(batch: Batch, spans: Array) -> Array:
    """The `Part` of each of these spans. Each distinct category and name is classified once."""
    categories = batch.events["category"][spans].astype(np.int64)
    pairs = pa.array(categories << 32 | batch.events["name"][spans]).dictionary_encode()
    parts = [
        classify(batch.strings[pair >> 32], batch.strings[pair & 0xFFFFFFFF])[0]
        for pair in pairs.dictionary.to_pylist()
    ]
    return np.array(parts, np.uint8).take(np.asarray(pairs.indices))
