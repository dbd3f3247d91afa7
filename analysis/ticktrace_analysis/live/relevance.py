"""Picks the events of a batch that diagnosis can use, so that a live job holds few."""

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.parts import START_UP, Part, classify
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
    progress_only = spans[_shows_only_progress(batch, spans)]
    next_is_on_same_thread = np.diff(events["thread"][progress_only]) == 0
    is_kept[progress_only[:-1][next_is_on_same_thread]] = False
    return np.flatnonzero(is_kept)


def _shows_only_progress(batch: Batch, spans: Array) -> Array:
    """Whether each span is no part of a step or of start-up. Each kind is looked at once."""
    categories = batch.events["category"][spans].astype(np.int64)
    pairs = pa.array(categories << 32 | batch.events["name"][spans]).dictionary_encode()
    answers = []
    for pair in pairs.dictionary.to_pylist():
        category = batch.strings[pair >> 32]
        part, _ = classify(category, batch.strings[pair & 0xFFFFFFFF])
        answers.append(part == Part.NONE and category != START_UP)
    return np.array(answers, bool).take(np.asarray(pairs.indices))
